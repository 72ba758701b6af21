//! The settings of a member's stages, and the timeouts that follow from them.
//!
//! They are fixed at the start, and each stage that needs them keeps a copy.

use std::time::Duration;

use crate::Quota;

/// The settings of all stages. Where etcd has the same setting, the default is etcd's.
#[derive(Clone, Debug)]
pub struct StageSettings {
    /// The time between Raft ticks, and between heartbeats.
    pub tick: Duration,
    /// The election timeout, in ticks. A follower waits for one to two such timeouts before it campaigns.
    pub election_ticks: usize,
    /// Whether a restarted member waits for less than a whole election timeout before its first campaign.
    pub hurries_first_election: bool,
    pub pre_vote: bool,
    pub learners_max: usize,
    /// Whether a leader whose log has not synced for an election timeout passes the lead on.
    pub hands_over_on_stall: bool,
    /// Whether the member replaces a bad db with a peer's, and fences itself when it has diverged.
    pub heals: bool,

    /// A snapshot is due after more than this many entries, and no sooner than `snapshot_gap` after the last.
    pub snapshot_entries: u64,
    pub snapshot_gap: Duration,
    /// How many entries before a snapshot are kept for slow followers, at the least.
    pub catch_up_entries: u64,
    /// How many `.snap` files a purge keeps. With 0 it keeps all.
    pub snap_files_max: usize,
    /// How many WAL segments a purge keeps, unless more are still needed. With 0 it keeps all.
    pub wal_files_max: usize,
    pub wal_segment_bytes: u64,

    /// How long an applied batch may wait before the backend commits it to the db.
    pub commit_interval: Duration,
    /// The backend commits at once when this many rows are staged.
    pub commit_rows_max: usize,
    /// How many rows one step of a physical compaction examines.
    pub compaction_rows_max: usize,
    /// The time between two steps of a physical compaction.
    pub compaction_pause: Duration,
    pub defragment_piece_bytes: usize,
    /// How many threads scan the db to build the index.
    pub load_threads: usize,

    pub quota: Quota,
    /// Whether a renewal waits only for revocations of its lease, and not for all of apply to catch up.
    pub renews_ahead_of_apply: bool,
    /// How often the leader checkpoints the leases that have been idle for that long. It is `None` unless the
    /// operator has asked for checkpoints, since an etcd member without them applies one but never clears it.
    pub lease_checkpoint_interval: Option<Duration>,
    /// Whether checkpoints are written to the db in a cluster older than 3.6.
    pub stores_lease_checkpoints: bool,
    pub bcrypt_cost: u32,
    pub token_ttl: Duration,
}

impl Default for StageSettings {
    fn default() -> StageSettings {
        StageSettings {
            tick: Duration::from_millis(100),
            election_ticks: 10,
            hurries_first_election: true,
            pre_vote: true,
            learners_max: 1,
            hands_over_on_stall: true,
            heals: true,
            snapshot_entries: 10_000,
            snapshot_gap: Duration::from_secs(5),
            catch_up_entries: 5000,
            snap_files_max: 5,
            wal_files_max: 5,
            wal_segment_bytes: retcd_wal::WalOptions::default().segment_bytes,
            commit_interval: Duration::from_millis(100),
            commit_rows_max: 10_000,
            compaction_rows_max: 1000,
            compaction_pause: Duration::from_millis(10),
            defragment_piece_bytes: 2 << 20,
            load_threads: 1,
            quota: Quota { bytes: 2 << 30, defragments_itself: false },
            renews_ahead_of_apply: true,
            lease_checkpoint_interval: None,
            stores_lease_checkpoints: false,
            bcrypt_cost: 10,
            token_ttl: Duration::from_secs(300),
        }
    }
}

impl StageSettings {
    pub fn election_timeout(&self) -> Duration {
        self.tick * self.election_ticks as u32
    }

    /// How long a call waits for the cluster. It is long enough for a slow disk and two elections.
    pub fn request_timeout(&self) -> Duration {
        Duration::from_secs(5) + 2 * self.election_timeout()
    }

    pub(crate) fn store_options(&self) -> retcd_mvcc::StoreOptions {
        // As in etcd, a lease lasts for at least one and a half election timeouts, rounded up to seconds.
        let lease_ttl_min = self.tick * (self.election_ticks as u32 * 3 / 2);
        let lease_ttl_secs_min = lease_ttl_min.as_millis().div_ceil(1000) as i64;
        retcd_mvcc::StoreOptions { lease_ttl_secs_min, load_threads: self.load_threads }
    }

    pub(crate) fn wal_options(&self) -> retcd_wal::WalOptions {
        retcd_wal::WalOptions { segment_bytes: self.wal_segment_bytes }
    }
}
