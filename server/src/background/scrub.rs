//! The scrub: a slow, periodic check of the db's structure, read from the device and not from the page cache.
//! It only reports what it finds, because a member with damage that no request has met yet is better replaced
//! at a time of the operator's choosing.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant, SystemTime};

use retcd_disk::Uncached;
use retcd_telemetry::metrics::events as metrics;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::runtime::MemberHandle;

/// The pause before each read. It limits a scrub to 250 reads, or 16 MB, a second.
const READ_PAUSE: Duration = Duration::from_millis(4);
/// An abandoned scrub is tried again after the interval divided by this.
const RETRY_DIVISOR: u32 = 24;
const PROBLEMS_LOGGED: usize = 10;

pub async fn run(handle: MemberHandle, interval: Duration) {
    // The first delay is random, so that members which start together scrub at different times, and one that
    // restarts daily still gets to scrub.
    sleep(interval.mul_f64(0.1 + 0.9 * fastrand::f64())).await;
    loop {
        let handle = handle.clone();
        let stopping = CancellationToken::new();
        let _stops_with_this_task = stopping.clone().drop_guard();
        let outcome = tokio::task::spawn_blocking(move || scrub(handle, stopping)).await;
        let gave_up = matches!(outcome, Ok(ScrubOutcome::GaveUp));
        sleep(if gave_up { interval / RETRY_DIVISOR } else { interval }).await;
    }
}

enum ScrubOutcome {
    Ended,
    /// The scrub stopped early, because it kept space from being reused or the member is stopping.
    GaveUp,
}

fn scrub(handle: MemberHandle, stopping: CancellationToken) -> ScrubOutcome {
    let db = handle.state().view.committed_db().reader.clone();
    let start = Instant::now();
    let size = db.size_bytes();
    let has_given_up = Arc::new(AtomicBool::new(false));
    let gives_up = Arc::clone(&has_given_up);
    // The pages being checked cannot be reused, so the file grows under writes. The scrub lets that growth
    // take half of the room that is left below the quota.
    let size_max = size + handle.quota.bytes.saturating_sub(size) / 2;
    let before_read = move || {
        std::thread::sleep(READ_PAUSE);
        let size_now = handle.state().view.committed_db().reader.size_bytes();
        // If the db has shrunk, a new file has replaced this one, which cannot be freed while it is being
        // read.
        let is_in_the_way = size_now < size || size_now > size_max;
        if is_in_the_way || stopping.is_cancelled() {
            gives_up.store(true, Ordering::Relaxed);
            return Err(io::ErrorKind::Interrupted.into());
        }
        Ok(())
    };
    let checked = db.tx().check_through(|file| Ok(Box::new(Uncached::reopen(file, before_read)?)));
    if has_given_up.load(Ordering::Relaxed) {
        tracing::info!("gave up a scrub, which would have kept space from being reused");
        return ScrubOutcome::GaveUp;
    }
    let problems = match checked {
        Err(error) => {
            tracing::warn!(%error, "cannot scrub the db");
            return ScrubOutcome::Ended;
        }
        Ok(problems) => problems,
    };
    for problem in problems.iter().take(PROBLEMS_LOGGED) {
        tracing::error!(
            path = %db.path().display(),
            %problem,
            "the scrub found damage in the db; replace this member, or stop it and run `retcdutl check`"
        );
    }
    metrics::SCRUB_PROBLEMS.set(problems.len() as i64);
    metrics::LAST_SCRUB.set(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() as i64);
    tracing::info!(problems = problems.len(), "size-bytes" = size, took = ?start.elapsed(), "finished scrub");
    ScrubOutcome::Ended
}
