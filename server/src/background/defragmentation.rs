//! Giving free pages back unasked.

use std::time::{Duration, SystemTime};

use retcd_config::Config;
use retcd_disk::{Disk, OsDisk};
use retcd_mvcc::Tables;
use tokio::time::{Instant, sleep, timeout};

use crate::api::{Quota, defragment};
use crate::runtime::Node;

const LOOK_INTERVAL: Duration = Duration::from_millis(500);
const LARGE_FILE_BYTES: u64 = 64 << 20;
/// Beyond the copy, for what is written meanwhile.
const SPARE_DISK_BYTES: u64 = 256 << 20;
const RETRY_PAUSE: Duration = Duration::from_secs(300);
/// The members take turns by the clock, since etcd's protocol has no way to agree on more.
const URGENT_TURN: Duration = Duration::from_secs(4);
const TURN: Duration = Duration::from_secs(60);

pub struct Defragmentation {
    node: Node,
    quota: Quota,
    delay: Duration,
    /// Pages that each compaction frees, and the next minutes' writes use again, are no waste.
    mostly_free_since: Option<Instant>,
}

impl Defragmentation {
    pub fn new(node: &Node, config: &Config) -> Defragmentation {
        let (quota, delay) = (Quota::new(node, config), config.auto_defrag_delay);
        Defragmentation { node: node.clone(), quota, delay, mostly_free_since: None }
    }

    pub async fn run(mut self) {
        loop {
            sleep(LOOK_INTERVAL).await;
            let db = self.node.state().view.committed().tables.clone();
            let Some(reason) = self.reason(&db) else { continue };
            let (path, size, in_use) = (db.path().to_owned(), db.size_bytes(), db.in_use_bytes());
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
            let state = self.node.state();
            let db = state.view.committed();
            (db.revision, db.swept, db.tables.size_bytes())
        };
        let (revision_before, swept, size_before) = measure();
        if defragment(&self.node).await.is_err() {
            return self.put_off(sleep(RETRY_PAUSE)).await;
        }
        // A copy has a few free leaves of its own, which large values under a small quota can make a crowd.
        let (revision, _, size) = measure();
        if revision == revision_before && size >= size_before {
            tracing::warn!(
                "db-size-bytes" = size,
                "defragmenting gained nothing; compact, or raise --quota-backend-bytes"
            );
            self.put_off(timeout(RETRY_PAUSE, self.node.wait_for_sweep(swept + 1))).await;
        }
    }

    /// Meanwhile the quota holds to the byte, or writes would fill the disk instead of raising the alarm.
    async fn put_off(&self, until: impl Future) {
        self.node.cannot_defragment.send_replace(true);
        until.await;
        self.node.cannot_defragment.send_replace(false);
    }

    /// Why to begin now, if at all.
    fn reason(&mut self, db: &Tables) -> Option<&'static str> {
        let is_mostly_free = db.size_bytes() >= LARGE_FILE_BYTES && db.in_use_bytes() < db.size_bytes() / 2;
        self.mostly_free_since = is_mostly_free.then(|| self.mostly_free_since.unwrap_or_else(Instant::now));
        let (reason, turn) = match self.mostly_free_since {
            _ if self.quota.is_crowded_by_free_pages(db) => ("free pages near the quota", URGENT_TURN),
            Some(since) if since.elapsed() >= self.delay => ("most of the db is free", TURN),
            _ => return None,
        };
        let peers = self.node.peers();
        let rank = peers.iter().filter(|peer| peer.id < self.node.id()).count();
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        (db.size_bytes() >= self.quota.bytes || may_begin(rank, peers.len() + 1, now, turn)).then_some(reason)
    }
}

/// Only in the first half of its turn, which leaves it at least the second to finish alone.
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
