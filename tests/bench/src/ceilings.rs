//! Measures rates that no server could beat on this machine: that of a server which does nothing, and, for a
//! single client's puts, that of one such call plus one fdatasync.

use std::fs::File;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use rustix::fs::{FallocateFlags, fallocate};

use crate::report::{BenchReport, medians};
use crate::rows::EMPTY;
use crate::servers::Site;
use crate::trial::{CROWD, LONE, Trial};
use crate::workloads::NullCalls;

const SEGMENT_BYTES: u64 = 64 << 20;
/// About what one put adds to the WAL.
const RECORD: [u8; 400] = [1; 400];

pub fn measure(site: &mut Site, runs: u64, time: Duration, report: &mut BenchReport) -> io::Result<()> {
    let servers = site.start(&std::env::current_exe()?, EMPTY)?;
    let trial = Trial { site, servers: &servers, time, etcd_puts_per_sec: None };
    let calls_per_sec = |clients| {
        let runs =
            (0..runs).map(|_| trial.closed_loop(clients, NullCalls)).collect::<io::Result<Vec<_>>>()?;
        io::Result::Ok(medians(&runs)[0].value())
    };
    let crowd = calls_per_sec(CROWD)?;
    for row in ["get", "put"] {
        report.add_ceiling("A server that does nothing".into(), row, crowd);
    }
    let call_secs = calls_per_sec(LONE)?.recip();
    let sync_secs = mean_sync(site, time)?.as_secs_f64();
    let what =
        format!("One such call, {:.0} µs, and one fdatasync, {:.0} µs", call_secs * 1e6, sync_secs * 1e6);
    report.add_ceiling(what, "lone-put", (call_secs + sync_secs).recip());
    Ok(())
}

/// The mean time to append a record to a preallocated file and sync it, as the WAL does.
fn mean_sync(site: &Site, time: Duration) -> io::Result<Duration> {
    let dir = site.scratch()?;
    let mut file = File::create(dir.path().join("log"))?;
    fallocate(&file, FallocateFlags::empty(), 0, SEGMENT_BYTES)?;
    file.sync_all()?;
    let start = Instant::now();
    let mut syncs = 0;
    while start.elapsed() < time {
        file.write_all(&RECORD)?;
        file.sync_data()?;
        syncs += 1;
    }
    Ok(start.elapsed() / syncs)
}
