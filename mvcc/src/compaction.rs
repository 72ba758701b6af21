//! Physical compaction: deleting compacted rows from the db, a bounded number per commit. The same pass over
//! the rows computes the hash of the history up to the compaction's revision.

use retcd_formats::{KeyRange, Revision, RowKey, RowRevision};

use crate::hash::KvHasher;
use crate::index::Index;
use crate::row::{Row, stored_rows};
use crate::{CommittedDb, KvHash, Result, StoreFault};

/// What the committer needs to know in order to delete the rows of one compaction.
#[derive(Clone)]
pub(crate) struct CompactionJob {
    pub revision: Revision,
    /// The revision of the compaction before this one. `None` if this one is resumed after a restart or a
    /// halt: the db is then not as that compaction has left it, so no hash can be computed.
    pub previous: Option<Revision>,
    /// Whether tombstones at exactly `revision` are kept. etcd 3.4 deletes them.
    pub keeps_tombstone: bool,
    /// The index as it was before it was pruned for this compaction.
    pub index: Index,
}

/// A physical compaction under way. Its position is not stored: after a crash it starts over, on the rows
/// that are left.
pub(crate) struct PhysicalCompaction {
    compaction: CompactionJob,
    /// The first row that has not been examined.
    next: RowRevision,
    hasher: Option<KvHasher>,
    /// Whether the compaction keeps any row at all. The hash depends on that: see [`KvHasher::add`].
    anything_survives: bool,
    pub rows_deleted: u64,
}

impl PhysicalCompaction {
    /// `db` must hold every row up to the compaction's revision.
    pub fn new(compaction: CompactionJob, db: &CommittedDb) -> Result<PhysicalCompaction, StoreFault> {
        let revision = compaction.revision;
        let mut anything_survives = compaction.index.count(KeyRange::ALL, revision) > 0;
        if !anything_survives && compaction.keeps_tombstone {
            // With no live key, only a tombstone at exactly the compaction's revision can survive.
            let first = stored_rows(db, RowRevision::first_of(revision)).next().transpose()?;
            anything_survives = first.is_some_and(|row| row.main() == revision);
        }
        // Nobody can ask for the hash at revision 0, as that stands for the current one.
        let previous = compaction.previous.filter(|_| revision != Revision::CURRENT);
        let hasher = previous.map(|previous| KvHasher::new(revision, previous));
        Ok(PhysicalCompaction {
            compaction,
            next: RowRevision::default(),
            hasher,
            anything_survives,
            rows_deleted: 0,
        })
    }

    pub fn revision(&self) -> Revision {
        self.compaction.revision
    }

    /// Gives up the progress so far.
    pub fn into_job(self) -> CompactionJob {
        self.compaction
    }

    /// Examines up to `rows_max` more rows and deletes the compacted ones. Returns true once it has finished.
    pub fn step(
        &mut self,
        db: &CommittedDb,
        rows_max: usize,
        mut delete: impl FnMut(RowKey) -> Result<(), StoreFault>,
    ) -> Result<bool, StoreFault> {
        for (seen, row) in stored_rows(db, self.next).enumerate() {
            let row = row?;
            if row.main() > self.compaction.revision {
                break;
            }
            if seen == rows_max {
                self.next = row.key.revision;
                return Ok(false);
            }
            let survives = self.survives(&row);
            if let Some(hasher) = &mut self.hasher {
                // The previous compaction has finished, so every row that is still here is one that it kept.
                hasher.add(&row, || survives || !self.anything_survives);
            }
            if !survives {
                delete(row.key)?;
                self.rows_deleted += 1;
            }
        }
        Ok(true)
    }

    pub fn hash(&self) -> Option<KvHash> {
        self.hasher.as_ref().map(KvHasher::finish)
    }

    /// Whether the row is its key's newest at the compaction's revision, and is not a tombstone to delete.
    fn survives(&self, row: &Row<'_>) -> bool {
        let CompactionJob { revision, keeps_tombstone, ref index, .. } = self.compaction;
        let newest = index.record(row.fields.key, revision);
        let is_newest = newest.is_some_and(|record| record.revision == row.key.revision);
        is_newest && (!row.key.tombstone || (keeps_tombstone && row.main() == revision))
    }
}
