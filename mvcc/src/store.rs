//! The store's single writer. It applies puts, deletes, lease changes and compactions in memory, and never
//! waits for a commit. A transaction that changes any key takes the next revision, and its rows take
//! consecutive sub-revisions.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use prost::Message;
use retcd_formats::schema::{self, EtcdBucket};
use retcd_formats::{EtcdVersion, KeyValueRef, LeaseId, Refusal, Revision, RowKey, RowRevision, leasepb};

use crate::committed::compaction_revision;
use crate::compaction::CompactionJob;
use crate::index::{IndexRecord, ReadPoint};
use crate::load::load_index;
use crate::overlay::{BatchRows, Overlay};
use crate::{Applied, Batch, CommittedDb, Edits, Lessor, Pins, Result, StoreFault, View};

const LEASE_TTL_SECS_MAX: i64 = 9_000_000_000;
/// How long a physical compaction waits for readers of large answers. After that it gives them a view that
/// still has their revision, and goes on.
const READER_GRACE: Duration = Duration::from_secs(30);
/// Keeps one step of index pruning to about a millisecond.
const PRUNE_LEAVES_MAX: usize = 128;

#[derive(Clone, Copy, Debug)]
pub struct StoreOptions {
    /// A shorter TTL is raised to this one, because such a lease could expire during one election.
    pub lease_ttl_secs_min: i64,
    /// How many threads scan the db to build the index.
    pub load_threads: usize,
}

/// What a store has done since it was loaded.
#[derive(Clone, Copy, Debug, Default)]
pub struct StoreCounters {
    pub puts: u64,
    pub put_bytes: u64,
    pub deletes: u64,
    pub txns: u64,
    pub grants: u64,
    pub revocations: u64,
}

/// Applies changes in memory. [`Store::seal`] turns them into a [`Batch`] to commit and a [`View`] to read.
pub struct Store {
    /// The writer's own view, which includes the batch being applied.
    pub(crate) view: View,
    /// The revision of the last finished transaction.
    last_txn_revision: Revision,
    /// How many rows the transaction under way has written.
    changes: i64,
    edits: Edits,
    leases: Lessor,
    /// The lease of each key that has one.
    lease_of: HashMap<Arc<[u8]>, LeaseId>,
    lease_ttl_secs_min: i64,
    pins: Pins,
    /// Compactions whose physical phase has not started, oldest first.
    delayed: VecDeque<DelayedCompaction>,
    /// Physical compactions that go to the committer with the next batch.
    started: Vec<CompactionJob>,
    pub counters: StoreCounters,
}

/// A compaction that already hides its revisions, but may have to wait for readers before it removes them.
struct DelayedCompaction {
    revision: Revision,
    /// The revision of the compaction before this one, or `None` if this one is resumed after a restart.
    previous: Option<Revision>,
    /// When it began to wait for readers.
    since: Option<Duration>,
}

impl Store {
    /// Builds the index and the leases from the db, and resumes a physical compaction that has not finished.
    pub fn load(base: Arc<CommittedDb>, options: StoreOptions) -> Result<Store, StoreFault> {
        let leases = Lessor::default();
        let stored_leases = base
            .reader
            .rows(EtcdBucket::Lease, |_, value| retcd_formats::decode::<leasepb::Lease>("a lease", value))?;
        for lease in stored_leases {
            let ttl = lease.ttl.max(options.lease_ttl_secs_min);
            leases.load(leasepb::Lease { ttl, ..lease });
        }
        let mut lease_of = HashMap::new();
        let index = load_index(&base.reader, options.load_threads, |key, lease| {
            let key: Arc<[u8]> = key.into();
            if leases.attach(lease, Arc::clone(&key)) {
                lease_of.insert(key, lease);
            }
        })?;
        let compacted =
            compaction_revision(&base.reader, schema::SCHEDULED_COMPACTION)?.max(base.finished_compaction);
        let mut delayed = VecDeque::new();
        if compacted > base.finished_compaction {
            delayed.push_back(DelayedCompaction { revision: compacted, previous: None, since: None });
        }
        let revision = base.revision;
        Ok(Store {
            view: View {
                index,
                base,
                overlay: Overlay::default(),
                open: BatchRows::default(),
                revision,
                compacted,
                floor: compacted,
            },
            last_txn_revision: revision,
            changes: 0,
            edits: Edits::default(),
            leases,
            lease_of,
            lease_ttl_secs_min: options.lease_ttl_secs_min,
            pins: Pins::default(),
            delayed,
            started: Vec::new(),
            counters: StoreCounters::default(),
        })
    }

    /// The state including unsealed changes. Clone it only after [`Store::seal`].
    pub fn view(&self) -> &View {
        &self.view
    }

    pub fn leases(&self) -> &Lessor {
        &self.leases
    }

    pub fn pins(&self) -> &Pins {
        &self.pins
    }

    /// The current batch's changes to buckets other than `key`. The code that owns such a bucket adds its
    /// own.
    pub fn edits(&mut self) -> &mut Edits {
        &mut self.edits
    }

    /// Ends the batch: moves its rows to the overlay, and returns all its changes for the committer.
    pub fn seal(&mut self, applied: Applied) -> Batch {
        let rows = Arc::new(std::mem::take(&mut self.view.open));
        if !rows.is_empty() {
            self.view.overlay.push(Arc::clone(&rows));
        }
        let edits = std::mem::take(&mut self.edits);
        let compactions = std::mem::take(&mut self.started);
        Batch { rows, edits, compactions, revision: self.view.revision, applied }
    }

    /// Reads from a newer commit from now on, and drops from the overlay the rows that this commit holds.
    pub fn rebase(&mut self, base: Arc<CommittedDb>) {
        assert!(
            base.revision >= self.view.base.revision,
            "a rebase never goes back to a db that lacks dropped rows"
        );
        assert!(
            base.revision <= self.view.revision,
            "the db holds only revisions that this store has applied"
        );
        self.view.overlay.drop_before(RowRevision::first_of(base.revision.next()));
        self.view.base = base;
    }

    /// Hides the history before `revision` at once. [`Store::advance_compaction`] and the committer then
    /// remove it.
    pub fn compact(&mut self, revision: Revision) -> Result<(), Refusal> {
        if revision <= self.view.compacted {
            return Err(Refusal::Compacted);
        }
        if revision > self.view.revision {
            return Err(Refusal::FutureRevision);
        }
        self.delayed.push_back(DelayedCompaction {
            revision,
            previous: Some(self.view.compacted),
            since: None,
        });
        self.view.compacted = revision;
        self.edits.set(schema::SCHEDULED_COMPACTION, RowRevision::first_of(revision).encode());
        Ok(())
    }

    /// Whether [`Store::advance_compaction`] has work, now or once readers have finished.
    pub fn has_compaction_work(&self) -> bool {
        !self.delayed.is_empty() || self.view.index.is_prunable(self.view.floor)
    }

    /// Prunes a bounded part of the index, or else starts the next physical compaction. Returns whether it
    /// did either.
    ///
    /// Call it between batches, after watchers have been sent their events, because those events may need the
    /// previous values that this removes.
    pub fn advance_compaction(&mut self, now: Duration, version: EtcdVersion) -> bool {
        if self.view.index.is_prunable(self.view.floor) {
            self.view.index.prune(self.view.floor, PRUNE_LEAVES_MAX);
            return true;
        }
        for delayed in &mut self.delayed {
            delayed.since.get_or_insert(now);
        }
        let Some(&DelayedCompaction { revision, previous, since }) = self.delayed.front() else {
            return false;
        };
        assert!(revision >= self.view.floor, "the compacted revision never falls");
        assert!(revision <= self.view.compacted, "only revisions that are already hidden are removed");
        let is_overdue = since <= now.checked_sub(READER_GRACE);
        let may_start = self.pins.raise_floor(revision, &self.view, is_overdue);
        if !may_start {
            return false;
        }
        self.delayed.pop_front();
        let keeps_tombstone = version.keeps_tombstone_at_compaction();
        self.started.push(CompactionJob {
            revision,
            previous,
            keeps_tombstone,
            index: self.view.index.clone(),
        });
        self.view.floor = revision;
        true
    }

    /// Returns the time to live that was granted.
    pub fn grant(&mut self, id: LeaseId, ttl_secs: i64, now: Duration) -> Result<i64, Refusal> {
        if id == LeaseId::NONE {
            return Err(Refusal::LeaseNotFound);
        }
        if ttl_secs > LEASE_TTL_SECS_MAX {
            return Err(Refusal::LeaseTtlTooLarge);
        }
        if self.leases.contains(id) {
            return Err(Refusal::LeaseExists);
        }
        let lease = leasepb::Lease { id: id.0, ttl: ttl_secs.max(self.lease_ttl_secs_min), remaining_ttl: 0 };
        self.edits.put(EtcdBucket::Lease, id.0.to_be_bytes(), lease.encode_to_vec());
        self.leases.insert(lease, now);
        self.counters.grants += 1;
        Ok(lease.ttl)
    }

    /// Deletes the lease's keys in one revision, in key order.
    pub fn revoke(&mut self, id: LeaseId) -> Result<(), Refusal> {
        for key in self.leases.remove(id).ok_or(Refusal::LeaseNotFound)? {
            self.write_tombstone(&key);
        }
        self.edits.delete(EtcdBucket::Lease, id.0.to_be_bytes());
        self.counters.revocations += 1;
        self.end_txn();
        Ok(())
    }

    /// Records how long a lease has left, and writes that to the db if `stored` is set. Clearing a
    /// checkpoint, with 0, is always written, because the row may hold one from a time when checkpoints were
    /// stored.
    pub fn checkpoint(&mut self, id: LeaseId, remaining_secs: i64, stored: bool) {
        let Some(lease) = self.leases.checkpoint(id, remaining_secs) else { return };
        if stored || remaining_secs == 0 {
            self.edits.put(EtcdBucket::Lease, id.0.to_be_bytes(), lease.encode_to_vec());
        }
    }

    pub(crate) fn write_value(&mut self, key: &[u8], value: &[u8], lease: LeaseId) {
        let revision = self.next_change();
        let mut fields = KeyValueRef {
            key,
            create_revision: revision.main,
            mod_revision: revision.main,
            version: 1,
            value,
            lease,
        };
        self.view.index.append(key, |previous| {
            if let Some(previous) = previous.filter(|previous| !previous.tombstone) {
                fields.create_revision = previous.create_revision;
                fields.version = previous.version.wrapping_add(1);
            }
            IndexRecord {
                revision,
                create_revision: fields.create_revision,
                version: fields.version,
                tombstone: false,
            }
        });
        self.view.open.push(RowKey { revision, tombstone: false }, &fields);
        self.set_lease(key, lease);
        self.counters.puts += 1;
        self.counters.put_bytes += (key.len() + value.len()) as u64;
    }

    /// Deletes a key, which must exist.
    pub(crate) fn write_tombstone(&mut self, key: &[u8]) {
        let revision = self.next_change();
        self.view.index.append(key, |previous| {
            assert!(previous.is_some(), "only a key that is in the index is deleted");
            IndexRecord::tombstone(revision)
        });
        let fields = KeyValueRef { key, ..KeyValueRef::default() };
        self.view.open.push(RowKey { revision, tombstone: true }, &fields);
        self.set_lease(key, LeaseId::NONE);
        self.counters.deletes += 1;
    }

    pub(crate) fn end_txn(&mut self) {
        self.last_txn_revision = self.view.revision;
        self.changes = 0;
    }

    /// The point just after the latest change of the transaction under way.
    pub(crate) fn read_point(&self) -> ReadPoint {
        ReadPoint::new(self.last_txn_revision, self.changes)
    }

    /// The revision that the transaction under way has, if it changes anything.
    pub(crate) fn txn_revision(&self) -> Revision {
        self.last_txn_revision.next()
    }

    /// Allocates the revision of the transaction's next row.
    fn next_change(&mut self) -> RowRevision {
        self.view.revision = self.txn_revision();
        self.changes += 1;
        RowRevision { main: self.view.revision, sub: self.changes - 1 }
    }

    fn set_lease(&mut self, key: &[u8], lease: LeaseId) {
        let old = self.lease_of.get(key).copied().unwrap_or(LeaseId::NONE);
        if old == lease {
            return;
        }
        if self.lease_of.remove(key).is_some() {
            self.leases.detach(old, key);
        }
        if lease != LeaseId::NONE {
            let key: Arc<[u8]> = key.into();
            if self.leases.attach(lease, Arc::clone(&key)) {
                self.lease_of.insert(key, lease);
            }
        }
    }
}
