//! The `check perf` and `check datascale` commands, with etcdctl's loads and thresholds. A check refuses a
//! prefix that already has keys, and deletes its own keys afterwards, also when it is interrupted.

use std::time::Duration;

use clap::{Args, Subcommand};
use retcd_client::pb::CompactionRequest;
use retcd_client::{Client, Get, Keys};
use retcd_config::parse_duration;

use super::args::choose;
use super::load::{Load, Measurement, random_bytes};
use super::terminal::catch_interrupt;
use super::{Context, metrics, print};
use crate::{Exit, Result};

const SIZES: [(&str, usize); 8] =
    [("s", 0), ("m", 1), ("l", 2), ("xl", 3), ("small", 0), ("medium", 1), ("large", 2), ("xLarge", 3)];
// These three tables are indexed by the numbers in `SIZES`.
const CLIENTS: [usize; 4] = [50, 200, 500, 1000];
const PUTS_PER_SECOND: [u64; 4] = [150, 1000, 8000, 15_000];
const KEYS: [u64; 4] = [10_000, 100_000, 1_000_000, 3_000_000];

const THROUGHPUT_SHARE_MIN: f64 = 0.9;
const SLOWEST_SECS_MAX: f64 = 0.5;
const DEVIATION_SECS_MAX: f64 = 0.1;
const CLEAN_UP_TIMEOUT: Duration = Duration::from_secs(120);
const MEMORY_METRIC: &str = "process_resident_memory_bytes";

/// Puts a load on the cluster, and judges how it copes. The keys are deleted afterwards
#[derive(Subcommand)]
pub(super) enum LoadCheck {
    /// Checks that it keeps up with a steady rate of puts
    Perf {
        #[command(flatten)]
        trial: LoadCheckFlags,
        /// Where the keys go
        #[arg(long, default_value = "/etcdctl-check-perf/")]
        prefix: String,
        /// For how long
        #[arg(long, default_value = "60s", value_parser = parse_duration, value_name = "TIME")]
        duration: Duration,
    },
    /// Measures how much memory the first endpoint takes for many keys
    Datascale {
        #[command(flatten)]
        trial: LoadCheckFlags,
        /// Where the keys go
        #[arg(long, default_value = "/etcdctl-check-datascale/")]
        prefix: String,
    },
}

#[derive(Args)]
pub(super) struct LoadCheckFlags {
    /// s, m, l or xl: 150, 1,000, 8,000 or 15,000 puts a second; or 10,000, 100,000, 1 or 3 million keys
    #[arg(long, default_value = "s", value_name = "SIZE")]
    load: String,
    /// Afterwards, discard the history of all keys
    #[arg(long)]
    auto_compact: bool,
    /// Afterwards, defragment the endpoints
    #[arg(long)]
    auto_defrag: bool,
}

impl LoadCheck {
    pub async fn run(self, context: &Context) -> Result {
        let (LoadCheck::Perf { trial, prefix, .. } | LoadCheck::Datascale { trial, prefix }) = &self;
        let size = choose("load", Some(&trial.load), &SIZES)?;
        let client = context.client()?;
        if client.send(Get::new(Keys::prefix(prefix)).count_only()).await?.count > 0 {
            return Err(Exit::InvalidInput.because(format_args!(
                "prefix {prefix:?} has keys, which this check would delete; give another --prefix"
            )));
        }
        let connections = Load::connect(context, CLIENTS[size]).await?;
        let connections = connections.iter().map(|client| client.namespace(prefix)).collect();
        let load = Load {
            connections,
            workers: CLIENTS[size],
            total: KEYS[size],
            rate: None,
            time_max: Duration::MAX,
        };
        let checking = async {
            match self {
                LoadCheck::Perf { duration, .. } => perf(load, PUTS_PER_SECOND[size], duration).await,
                LoadCheck::Datascale { .. } => datascale(context, load).await,
            }
        };
        let verdict = tokio::select! {
            verdict = checking => verdict,
            () = catch_interrupt()? => Err(Exit::Interrupted.because("interrupted")),
        };
        trial.clean_up(&client.with_timeout(CLEAN_UP_TIMEOUT), prefix).await?;
        let LoadCheckResult { lines, has_passed } = verdict?;
        for line in &lines {
            print::line(line)?;
        }
        if has_passed { Ok(()) } else { Err(Exit::Error.silently()) }
    }
}

impl LoadCheckFlags {
    async fn clean_up(&self, client: &Client, prefix: &str) -> Result {
        let revision = client.delete(Keys::prefix(prefix)).await?.header.unwrap_or_default().revision;
        if self.auto_compact {
            print::line(format_args!("Compacting with revision {revision}"))?;
            client.send(CompactionRequest { revision, physical: true }).await?;
            print::line(format_args!("Compacted with revision {revision}"))?;
        }
        if self.auto_defrag {
            for endpoint in client.endpoints().iter() {
                print::line(format_args!("Defragmenting {endpoint:?}"))?;
                client.at(endpoint)?.defragment().await?;
                print::line(format_args!("Defragmented {endpoint:?}"))?;
            }
        }
        Ok(())
    }
}

/// The lines to print, and whether the check has passed.
struct LoadCheckResult {
    lines: Vec<String>,
    has_passed: bool,
}

async fn perf(load: Load, rate: u64, duration: Duration) -> Result<LoadCheckResult> {
    let total = (duration.as_secs_f64() * rate as f64).ceil() as u64;
    let measured =
        put_randomly(&Load { total, rate: Some(rate), time_max: duration, ..load }, 256, 1024).await;
    let throughput = measured.per_second();
    let latency = &measured.latency_micros;
    let slowest = latency.max() as f64 / 1e6;
    let deviation = latency.stdev() / 1e6;
    let mut lines = error_lines(&measured);

    let is_fast = throughput > THROUGHPUT_SHARE_MIN * rate as f64;
    let label = if is_fast { "PASS: Throughput is" } else { "FAIL: Throughput too low:" };
    lines.push(format!("{label} {throughput:.0} writes/s"));

    let is_prompt = slowest <= SLOWEST_SECS_MAX;
    let label = if is_prompt { "PASS: Slowest request took" } else { "Slowest request took too long:" };
    lines.push(format!("{label} {slowest:.6}s"));

    let is_steady = deviation <= DEVIATION_SECS_MAX;
    let label = if is_steady { "PASS: Stddev is" } else { "Stddev too high:" };
    lines.push(format!("{label} {deviation:.6}s"));

    let has_passed = measured.errors.is_empty() && is_fast && is_prompt && is_steady;
    lines.push((if has_passed { "PASS" } else { "FAIL" }).into());
    Ok(LoadCheckResult { lines, has_passed })
}

async fn datascale(context: &Context, load: Load) -> Result<LoadCheckResult> {
    let before = resident_bytes(context).await?;
    print::line(format_args!(
        "Start data scale check for work load [{} key-value pairs, 1024 bytes per key-value, {} concurrent clients].",
        load.total, load.workers
    ))?;
    let measured = put_randomly(&load, 512, 512).await;
    if !measured.errors.is_empty() {
        return Ok(LoadCheckResult { lines: error_lines(&measured), has_passed: false });
    }
    let megabytes = (resident_bytes(context).await? - before) / f64::from(1 << 20);
    let lines = vec![format!("PASS: Approximate system memory used : {megabytes:.2} MB.")];
    Ok(LoadCheckResult { lines, has_passed: true })
}

async fn put_randomly(load: &Load, key_bytes: usize, value_bytes: usize) -> Measurement {
    load.run(move |client, _| async move {
        client.put(random_bytes(key_bytes), vec![0; value_bytes]).await.map(drop)
    })
    .await
}

fn error_lines(measured: &Measurement) -> Vec<String> {
    let mut lines = Vec::new();
    if !measured.errors.is_empty() {
        lines.push("FAIL: too many errors".into());
    }
    for (error, count) in &measured.errors {
        lines.push(format!("FAIL: ERROR({error}) -> {count}"));
    }
    lines
}

async fn resident_bytes(context: &Context) -> Result<f64> {
    let endpoint = &context.connector.endpoints[0];
    let metrics = metrics::fetch(context, endpoint).await;
    let bytes =
        metrics.and_then(|metrics| metrics.value(MEMORY_METRIC).ok_or("it is not in /metrics".into()));
    bytes.map_err(|cause| {
        Exit::Error.because(format_args!("cannot read {MEMORY_METRIC} from {endpoint}: {cause}"))
    })
}
