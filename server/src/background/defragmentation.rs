//! Automatic defragmentation. It runs when free pages push the file near the quota, or when most of a large
//! file has been free for a while. Members take turns, unless a file has already reached the quota.

use std::time::{Duration, SystemTime};

use retcd_config::MemberConfig;
use retcd_core::AppliedState;
use retcd_disk::{Disk, OsDisk};
use retcd_formats::Revision;
use retcd_mvcc::DbReader;
use tokio::time::{Instant, sleep, timeout};

use crate::api::defragment;
use crate::runtime::MemberHandle;

const CHECK_INTERVAL: Duration = Duration::from_millis(500);
const LARGE_FILE_BYTES: u64 = 64 << 20;
/// The disk space that is needed beyond the copy itself, for what is written meanwhile.
const SPARE_DISK_BYTES: u64 = 256 << 20;
const RETRY_PAUSE: Duration = Duration::from_secs(300);
/// The length of a member's turn when the file is near the quota. Members take turns by the wall clock, since
/// etcd's protocol gives them no way to agree on an order.
const URGENT_TURN: Duration = Duration::from_secs(4);
/// The length of a member's turn otherwise.
const TURN: Duration = Duration::from_secs(60);

pub struct AutoDefragmenter {
    handle: MemberHandle,
    delay: Duration,
    /// Since when most of the db has been free. That must last for `delay`, because pages that a compaction
    /// frees and the next minutes' writes reuse are not wasted.
    mostly_free_since: Option<Instant>,
}

/// The figures by which a defragmentation's gain is measured.
struct DbFigures {
    revision: Revision,
    /// The revision up to which compaction has removed rows from the db.
    finished_compaction: Revision,
    size_bytes: u64,
}

impl AutoDefragmenter {
    pub fn new(handle: &MemberHandle, config: &MemberConfig) -> AutoDefragmenter {
        AutoDefragmenter { handle: handle.clone(), delay: config.auto_defrag_delay, mostly_free_since: None }
    }

    pub async fn run(mut self) {
        loop {
            sleep(CHECK_INTERVAL).await;
            if self.handle.shared.is_fenced() {
                continue;
            }
            let db = self.handle.state().view.committed_db().reader.clone();
            let Some(reason) = self.reason(&db) else { continue };
            let path = db.path().to_owned();
            let size = db.size_bytes();
            let in_use = db.in_use_bytes();
            drop(db);
            let needed = in_use + SPARE_DISK_BYTES;
            let free = tokio::task::spawn_blocking(move || OsDisk.free_bytes(&path)).await;
            if !matches!(free, Ok(Ok(free)) if free >= needed) {
                tracing::warn!(
                    reason,
                    "needed-bytes" = needed,
                    "the disk has no room to defragment the db; make some"
                );
                self.put_off(sleep(RETRY_PAUSE)).await;
                continue;
            }
            tracing::info!(
                reason,
                "db-size-bytes" = size,
                "db-size-in-use-bytes" = in_use,
                "defragmenting unasked"
            );
            retcd_telemetry::metrics::events::AUTO_DEFRAGMENTATIONS.inc();
            self.defragment().await;
        }
    }

    async fn defragment(&self) {
        let measure = || {
            let state = self.handle.state();
            let db = state.view.committed_db();
            DbFigures {
                revision: db.revision,
                finished_compaction: db.finished_compaction,
                size_bytes: db.reader.size_bytes(),
            }
        };
        let before = measure();
        if defragment(&self.handle).await.is_err() {
            return self.put_off(sleep(RETRY_PAUSE)).await;
        }
        // A fresh copy has a few free leaves of its own. With large values and a small quota, those alone can
        // call for another defragmentation, which would gain nothing before the next compaction.
        let after = measure();
        if after.revision == before.revision && after.size_bytes >= before.size_bytes {
            tracing::warn!(
                "db-size-bytes" = after.size_bytes,
                "defragmenting gained nothing; compact, or raise --quota-backend-bytes"
            );
            let has_compacted = |state: &AppliedState| {
                state.view.committed_db().finished_compaction > before.finished_compaction
            };
            self.put_off(timeout(RETRY_PAUSE, self.handle.wait_until(has_compacted))).await;
        }
    }

    /// Postpones defragmentation until `until` resolves. Meanwhile writes may not exceed the quota at all, or
    /// they would fill the disk instead of raising the alarm.
    async fn put_off(&self, until: impl Future) {
        self.handle.shared.set_put_off_defragmenting(true);
        until.await;
        self.handle.shared.set_put_off_defragmenting(false);
    }

    /// Returns the reason to defragment now, or `None` if there is none or it is not this member's turn.
    fn reason(&mut self, db: &DbReader) -> Option<&'static str> {
        let is_mostly_free = db.size_bytes() >= LARGE_FILE_BYTES && db.in_use_bytes() < db.size_bytes() / 2;
        if !is_mostly_free {
            self.mostly_free_since = None;
        } else if self.mostly_free_since.is_none() {
            self.mostly_free_since = Some(Instant::now());
        }
        let (reason, turn) = if self.handle.quota.is_crowded_by_free_pages(db) {
            ("free pages near the quota", URGENT_TURN)
        } else if self.mostly_free_since.is_some_and(|since| since.elapsed() >= self.delay) {
            ("most of the db is free", TURN)
        } else {
            return None;
        };
        let peers = self.handle.peers();
        let rank = peers.iter().filter(|peer| peer.id < self.handle.id()).count();
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        (db.size_bytes() >= self.handle.quota.bytes || may_begin(rank, peers.len() + 1, now, turn))
            .then_some(reason)
    }
}

/// Whether the member with this rank by id may begin now. It may only in the first half of its turn, which
/// leaves it at least the second half to finish alone.
fn may_begin(rank: usize, members: usize, now: Duration, turn: Duration) -> bool {
    let half_turns = now.as_millis() * 2 / turn.as_millis();
    members == 1 || half_turns % (2 * members as u128) == 2 * rank as u128
}

#[test]
fn members_begin_at_least_half_a_turn_apart() {
    let beginner =
        |secs| (0..3).filter(|&rank| may_begin(rank, 3, Duration::from_secs(secs), TURN)).collect();
    let beginners: [Vec<_>; _] = [0, 29, 30, 60, 119, 120, 150, 180].map(beginner);
    assert_eq!(beginners, [&[0][..], &[0], &[], &[1], &[], &[2], &[], &[0]]);
    assert!(may_begin(0, 1, TURN / 2, TURN));
}
