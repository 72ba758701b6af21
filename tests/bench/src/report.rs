//! The figures of a run, and the table that compares them.

use std::time::Duration;
use std::{fmt, io};

use crate::rows::Row;

pub const HEADING: &str = "\
| Row | Clients | etcd, calls/s | retcd, calls/s | Ratio | p99, ms | Server CPU, µs a call | Load's core |
|---|---|---:|---:|---:|---:|---:|---:|";

pub struct Sample {
    calls_per_sec: f64,
    p99_millis: f64,
    server_micros_per_call: f64,
    load_percent: f64,
}

impl Sample {
    pub fn new(
        elapsed: Duration,
        mut latencies: Vec<Duration>,
        server_cpu: Duration,
        load_cpu: Duration,
    ) -> io::Result<Sample> {
        latencies.sort_unstable();
        let p99 =
            latencies.get(latencies.len() * 99 / 100).ok_or(io::Error::other("no call was answered"))?;
        let calls = latencies.len() as f64;
        Ok(Sample {
            calls_per_sec: calls / elapsed.as_secs_f64(),
            p99_millis: p99.as_secs_f64() * 1e3,
            server_micros_per_call: server_cpu.as_secs_f64() * 1e6 / calls,
            load_percent: load_cpu.div_duration_f64(elapsed) * 100.0,
        })
    }

    /// The run with the median throughput.
    pub fn median(mut samples: Vec<Sample>) -> Sample {
        samples.sort_by(|a, b| a.calls_per_sec.total_cmp(&b.calls_per_sec));
        samples.swap_remove(samples.len() / 2)
    }
}

impl fmt::Display for Sample {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Sample { calls_per_sec, p99_millis, server_micros_per_call, load_percent } = self;
        write!(f, "{calls_per_sec:7.0} calls/s, p99 {p99_millis:.2} ms, ")?;
        write!(f, "{server_micros_per_call:.1} µs of CPU a call, load at {load_percent:.0}%")
    }
}

pub fn line(row: &Row, etcd: &Sample, retcd: &Sample) -> String {
    let cells = [
        row.name.to_owned(),
        format!("{} x {}", row.connections, row.in_flight),
        format!("{:.0}", etcd.calls_per_sec),
        format!("{:.0}", retcd.calls_per_sec),
        format!("{:.2}", retcd.calls_per_sec / etcd.calls_per_sec),
        format!("{:.2} / {:.2}", etcd.p99_millis, retcd.p99_millis),
        format!("{:.1} / {:.1}", etcd.server_micros_per_call, retcd.server_micros_per_call),
        format!("{:.0}% / {:.0}%", etcd.load_percent, retcd.load_percent),
    ];
    format!("| {} |", cells.join(" | "))
}
