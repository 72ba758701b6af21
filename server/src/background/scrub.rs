//! Checking the db's structure as the device holds it, slowly. It only reports: damage that no request
//! has met yet is better replaced at a time of the operator's choosing.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant, SystemTime};

use retcd_disk::Uncached;
use retcd_telemetry::metrics::events as metrics;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::api::Quota;
use crate::runtime::Node;

/// So at most 250 reads, and 16 MB, a second.
const READ_PAUSE: Duration = Duration::from_millis(4);
/// A scrub that was given up is tried again after this part of the interval.
const RETRY_DIVISOR: u32 = 24;
const PROBLEMS_LOGGED: usize = 10;

pub async fn run(node: Node, quota: Quota, interval: Duration) {
    // Members that start together scrub apart, and one that restarts daily still has its turn.
    sleep(interval.mul_f64(0.1 + 0.9 * fastrand::f64())).await;
    loop {
        let (node, quota, stopping) = (node.clone(), quota.clone(), CancellationToken::new());
        let _stops_with_this_task = stopping.clone().drop_guard();
        let outcome = tokio::task::spawn_blocking(move || scrub(node, quota, stopping)).await;
        let gave_up = matches!(outcome, Ok(Outcome::GaveUp));
        sleep(if gave_up { interval / RETRY_DIVISOR } else { interval }).await;
    }
}

enum Outcome {
    Ended,
    GaveUp,
}

fn scrub(node: Node, quota: Quota, stopping: CancellationToken) -> Outcome {
    let (db, start) = (node.state().view.committed().tables.clone(), Instant::now());
    let (size, has_given_up) = (db.size_bytes(), Arc::new(AtomicBool::new(false)));
    let gives_up = Arc::clone(&has_given_up);
    // The pages being checked cannot be reused, so the file grows under writes. That may take half the
    // room that is left below the quota.
    let size_max = size + quota.bytes.saturating_sub(size) / 2;
    let before_read = move || {
        std::thread::sleep(READ_PAUSE);
        let now = node.state().view.committed().tables.size_bytes();
        // A smaller file has replaced this one, which cannot be freed while it is being read.
        let is_in_the_way = now < size || now > size_max;
        if is_in_the_way || stopping.is_cancelled() {
            gives_up.store(true, Ordering::Relaxed);
            return Err(io::ErrorKind::Interrupted.into());
        }
        Ok(())
    };
    let problems = match db.tx().check_through(|file| Ok(Box::new(Uncached::reopen(file, before_read)?))) {
        _ if has_given_up.load(Ordering::Relaxed) => {
            tracing::info!("gave up a scrub, which would have kept space from being reused");
            return Outcome::GaveUp;
        }
        Err(error) => {
            tracing::warn!(%error, "cannot scrub the db");
            return Outcome::Ended;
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
    Outcome::Ended
}
