//! The metrics and warnings that come from timing the stages' steps. The core has no clock, so it only says what
//! each step did.

use std::time::{Duration, SystemTime};

use retcd_core::{Counter, Notice, SharedState, StageName, StepReport, Work, request_text};
use retcd_telemetry::metrics::events as metrics;

/// The warning about a slow apply names this many of its requests.
const NAMED_ENTRIES_MAX: usize = 4;

#[derive(Clone, Copy)]
pub(super) struct StepMetrics {
    pub expected_apply_time: Duration,
    pub heartbeat_interval: Duration,
}

impl StepMetrics {
    /// `led_peers` says whether the member had heartbeats to send before the step.
    pub fn record_step(
        &self,
        report: &StepReport<'_>,
        took: Duration,
        led_peers: bool,
        shared: &SharedState,
    ) {
        let notices = report.notices.as_slice();
        for notice in notices {
            match notice {
                Notice::Did(work) => record_work(*work, took),
                Notice::Count(counter) => count(*counter),
                Notice::LeaderChanged(Some(_)) => metrics::LEADER_CHANGES.inc(),
                _ => {}
            }
        }
        match report.stage {
            StageName::Requests => metrics::PROPOSALS_PENDING.set(shared.pending_proposals() as i64),
            StageName::Raft if led_peers && report.overdue > self.heartbeat_interval => {
                warn_of_late_tick(report.overdue)
            }
            StageName::Apply if took > self.expected_apply_time => self.warn_of_slow_apply(notices, took),
            _ => {}
        }
    }

    fn warn_of_slow_apply(&self, notices: &[Notice], took: Duration) {
        let mut entries = Vec::new();
        for notice in notices {
            if let Notice::Applied(batch) = notice {
                entries.extend(batch);
            }
        }
        let named = entries.iter().take(NAMED_ENTRIES_MAX);
        let requests: Vec<_> = named.filter_map(|entry| request_text::of_entry(entry)).collect();
        metrics::SLOW_APPLIES.inc();
        tracing::warn!(
            ?took,
            "expected-duration" = ?self.expected_apply_time,
            entries = entries.len(),
            request = requests.join("; "),
            "apply request took too long"
        );
    }
}

fn warn_of_late_tick(overdue: Duration) {
    metrics::HEARTBEATS_LATE.inc();
    tracing::warn!(
        "exceeded-duration" = ?overdue,
        "leader failed to send out heartbeat on time; the host is short of CPU, or was paused"
    );
}

fn count(counter: Counter) {
    match counter {
        Counter::ProposalsFailed => metrics::PROPOSALS_FAILED.inc(),
        Counter::ReadIndexesFailed => metrics::READ_INDEXES_FAILED.inc(),
        Counter::ReadIndexesSlow => metrics::READ_INDEXES_SLOW.inc(),
        Counter::LeasesExpired => metrics::LEASES_EXPIRED.inc(),
    }
}

fn record_work(work: Work, took: Duration) {
    match work {
        Work::WalSync { bytes } => {
            metrics::WAL_SYNC_SECONDS.observe(took.as_secs_f64());
            metrics::WAL_BYTES.add(bytes as i64);
            if took > Duration::from_secs(1) {
                tracing::warn!(?took, "expected-duration" = "1s", "slow fdatasync");
            }
        }
        Work::DbCommit => metrics::COMMIT_SECONDS.observe(took.as_secs_f64()),
        Work::Apply { operation, succeeded, count } => {
            let success = if succeeded { "true" } else { "false" };
            let series = metrics::APPLY_SECONDS.with_label_values(&["v3", operation, success]);
            for _ in 0..count {
                series.observe(took.as_secs_f64());
            }
        }
        Work::Snapshot => {
            metrics::SNAPSHOT_SECONDS.observe(took.as_secs_f64());
            metrics::SNAPSHOT_SYNC_SECONDS.observe(took.as_secs_f64());
        }
        Work::Compaction(finished) => {
            metrics::COMPACTED_ROWS.inc_by(finished.rows_deleted);
            metrics::LAST_COMPACTION
                .set(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() as i64);
            tracing::info!(
                "compact-revision" = finished.revision.0,
                "number-of-keys-compacted" = finished.rows_deleted,
                "finished scheduled compaction"
            );
        }
    }
}
