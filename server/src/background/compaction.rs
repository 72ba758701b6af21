//! Automatic compaction, by age or by number of revisions. Every member tracks the schedule, so that a new
//! leader can carry on with it, but only the leader proposes compactions.

use std::collections::VecDeque;
use std::time::Duration;

use retcd_config::AutoCompaction;
use retcd_core::LoggedChange;
use retcd_formats::Revision;
use retcd_formats::etcdserverpb::CompactionRequest;
use retcd_formats::logpb::logged_request::StoreRequest;

use crate::runtime::MemberHandle;

const REVISION_MODE_INTERVAL: Duration = Duration::from_secs(300);
const PERIOD_MAX: Duration = Duration::from_secs(3600);
const SAMPLES_PER_PERIOD: u32 = 10;

pub async fn run(handle: MemberHandle, policy: AutoCompaction) {
    let mut schedule = CompactionSchedule::new(policy, handle.now());
    let mode = match policy {
        AutoCompaction::Periodic(_) => "periodic",
        AutoCompaction::Revision(_) => "revision",
    };
    loop {
        if handle.wait_until_unfenced().await.is_err() {
            return;
        }
        let revision = handle.state().view.revision();
        let compacted = handle.state().view.compacted();
        let due = schedule.observe(handle.now(), revision).filter(|due| *due > compacted.max(Revision::ZERO));
        if let Some(revision) = due
            && let Some(term) = handle.shared.leading_term()
        {
            tracing::info!(revision = revision.0, "starting auto {mode} compaction");
            let request =
                StoreRequest::Compaction(CompactionRequest { revision: revision.0, physical: false });
            match handle.propose_as_leader(LoggedChange::Store(request), term).await {
                Ok(_) => {
                    schedule.compacted(handle.now());
                    tracing::info!(revision = revision.0, "completed auto {mode} compaction");
                }
                Err(error) => {
                    tracing::warn!(revision = revision.0, %error, "retry-interval" = ?schedule.pause(), "failed auto {mode} compaction")
                }
            }
        }
        tokio::time::sleep(schedule.pause()).await;
    }
}

struct CompactionSchedule {
    policy: AutoCompaction,
    /// Samples of the time and the revision then, oldest first. Of those old enough to compact at, only the
    /// newest is kept.
    samples: VecDeque<(Duration, Revision)>,
    last_compaction: Duration,
}

impl CompactionSchedule {
    fn new(policy: AutoCompaction, now: Duration) -> CompactionSchedule {
        CompactionSchedule { policy, samples: VecDeque::new(), last_compaction: now }
    }

    /// Records the current revision, and returns the revision to compact at if a compaction is due.
    fn observe(&mut self, now: Duration, revision: Revision) -> Option<Revision> {
        let due = match self.policy {
            AutoCompaction::Revision(kept) => revision - kept,
            AutoCompaction::Periodic(retention) => {
                self.samples.push_back((now, revision));
                let old_enough = self.samples.partition_point(|(time, _)| now - *time >= retention);
                if old_enough == 0 {
                    return None;
                }
                self.samples.drain(..old_enough - 1);
                self.samples[0].1
            }
        };
        (now - self.last_compaction >= self.period()).then_some(due)
    }

    fn compacted(&mut self, now: Duration) {
        self.last_compaction = now;
    }

    /// The least time between two compactions.
    fn period(&self) -> Duration {
        match self.policy {
            AutoCompaction::Revision(_) => REVISION_MODE_INTERVAL,
            AutoCompaction::Periodic(retention) => retention.min(PERIOD_MAX),
        }
    }

    /// The time between two samples, which is also the pause before a failed compaction is tried again.
    fn pause(&self) -> Duration {
        self.period() / SAMPLES_PER_PERIOD
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The minute and revision of each compaction in four hours, with one revision a minute.
    fn compactions(policy: AutoCompaction) -> Vec<(u64, i64)> {
        let mut schedule = CompactionSchedule::new(policy, Duration::ZERO);
        let mut now = Duration::ZERO;
        let mut seen = Vec::new();
        while now <= Duration::from_secs(4 * 3600) {
            let minute = now.as_secs() / 60;
            if let Some(revision) = schedule.observe(now, Revision(1000 + minute as i64)) {
                schedule.compacted(now);
                seen.push((minute, revision.0));
            }
            now += schedule.pause();
        }
        seen
    }

    #[test]
    fn history_is_kept_for_as_long_as_was_asked() {
        let periodic =
            |minutes: u64| compactions(AutoCompaction::Periodic(Duration::from_secs(60 * minutes)));
        assert_eq!(periodic(30)[..3], [(30, 1000), (60, 1030), (90, 1060)]);
        assert_eq!(periodic(120), [(120, 1000), (180, 1060), (240, 1120)]);
        assert_eq!(compactions(AutoCompaction::Revision(100))[..2], [(5, 905), (10, 910)]);
    }
}
