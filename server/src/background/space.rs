//! Warns in the log when the data nears the quota, and names the key prefixes that take the most room.

use std::time::Duration;

use retcd_mvcc::{PrefixUsage, StoreFault};
use tokio::time::{Instant, sleep};

use crate::runtime::MemberHandle;

const CHECK_INTERVAL: Duration = Duration::from_secs(1);
const LEVELS_PERCENT: [u64; 4] = [70, 80, 90, 95];
/// How long after a warning the same level is reported again. A higher level is reported at once.
const REMINDER: Duration = Duration::from_secs(1800);
/// How many rows are read under one view, so that none is held for long.
const ROWS_PER_VIEW: usize = 10_000;
const PREFIXES_NAMED: usize = 5;

pub async fn warn_near_quota(handle: MemberHandle) {
    let quota = handle.quota;
    let mut last_warning: Option<(u64, Instant)> = None;
    loop {
        sleep(CHECK_INTERVAL).await;
        if handle.shared.is_fenced() {
            continue;
        }
        let in_use = handle.state().view.committed_db().reader.in_use_bytes();
        let Some(level) = LEVELS_PERCENT.into_iter().rfind(|&level| in_use >= quota.percent(level)) else {
            continue;
        };
        if last_warning.is_some_and(|(reported, time)| level <= reported && time.elapsed() < REMINDER) {
            continue;
        }
        last_warning = Some((level, Instant::now()));
        let Some(largest) = largest_prefixes(&handle).await else { return };
        tracing::warn!(
            "db-size-in-use-bytes" = in_use,
            "quota-size-bytes" = quota.bytes,
            "largest-prefixes" = largest.unwrap_or_else(|fault| fault.to_string()),
            "the db is at {level}% of its quota, where writes will stop; delete keys and run `retcdctl space \
             reclaim`, or raise --quota-backend-bytes"
        );
    }
}

/// Lists the largest key prefixes with their sizes. Returns `None` if the member is stopping.
async fn largest_prefixes(handle: &MemberHandle) -> Option<Result<String, StoreFault>> {
    let mut usage = PrefixUsage::default();
    let mut is_done = false;
    while !is_done {
        let handle = handle.clone();
        let added =
            move || usage.add_rows(&handle.state().view, ROWS_PER_VIEW).map(|is_done| (usage, is_done));
        match tokio::task::spawn_blocking(added).await.ok()? {
            Ok(next) => (usage, is_done) = next,
            Err(fault) => return Some(Err(fault)),
        }
    }
    let mut descriptions = Vec::new();
    for (prefix, bytes) in usage.largest(PREFIXES_NAMED) {
        if prefix.is_empty() {
            descriptions.push(format!("other keys: {bytes} bytes"));
        } else {
            descriptions.push(format!("{}: {bytes} bytes", prefix.escape_ascii()));
        }
    }
    Some(Ok(descriptions.join(", ")))
}
