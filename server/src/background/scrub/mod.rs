//! The scrub: a slow, periodic check of the db and then of the log, read from the device and not from the
//! page cache. It finds damage that no request has met yet, while the member can still make up for it.
//!
//! The scrub only reads and reports. The core decides what to do about the damage.

mod db;
mod log;

use std::io;
use std::time::{Duration, Instant, SystemTime};

use retcd_telemetry::metrics::events as metrics;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::runtime::MemberHandle;

/// The pause before each read. It limits a scrub to 250 reads, or 16 MB, a second.
const READ_PAUSE: Duration = Duration::from_millis(4);
/// A scrub that was put off, or that found damage, is repeated after the interval divided by this.
const RETRY_DIVISOR: u32 = 24;

pub async fn run(handle: MemberHandle, interval: Duration) {
    let stopping = CancellationToken::new();
    let _stops_with_this_task = stopping.clone().drop_guard();
    // The first delay is random, so that members which start together scrub at different times, and one that
    // restarts daily still gets to scrub.
    sleep(interval.mul_f64(0.1 + 0.9 * fastrand::f64())).await;
    loop {
        let start = Instant::now();
        let of_db = db::scrub(&handle, &stopping).await;
        let of_log = log::scrub(&handle, &stopping).await;
        if let (ScrubOutcome::Checked { problems }, ScrubOutcome::Checked { problems: log_problems }) =
            (of_db, of_log)
        {
            let size = handle.state().view.committed_db().reader.size_bytes();
            metrics::LAST_SCRUB.set(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() as i64);
            tracing::info!(
                problems,
                "log-problems" = log_problems,
                "size-bytes" = size,
                took = ?start.elapsed(),
                "finished scrub"
            );
        }
        let is_repeated_soon = of_db.is_repeated_soon() || of_log.is_repeated_soon();
        sleep(if is_repeated_soon { interval / RETRY_DIVISOR } else { interval }).await;
    }
}

/// How the scrub of the db, or that of the log, has ended.
#[derive(Clone, Copy)]
enum ScrubOutcome {
    Checked {
        problems: usize,
    },
    /// It was skipped or stopped early, for a reason that will pass.
    PutOff,
    /// Something other than damage kept it from reading.
    Failed,
}

impl ScrubOutcome {
    /// Damage is looked at again soon, so that the metrics do not show it for long after it has healed.
    fn is_repeated_soon(self) -> bool {
        matches!(self, ScrubOutcome::PutOff | ScrubOutcome::Checked { problems: 1.. })
    }
}

/// Waits before a read from the device, and fails if the member is stopping.
fn pause(stopping: &CancellationToken) -> io::Result<()> {
    std::thread::sleep(READ_PAUSE);
    if stopping.is_cancelled() { Err(io::ErrorKind::Interrupted.into()) } else { Ok(()) }
}
