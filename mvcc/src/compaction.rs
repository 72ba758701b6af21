//! Removing compacted rows from the db, a bounded number per commit.

use retcd_formats::{KeyRange, Revision, RowKey};

use crate::hash::KvHasher;
use crate::index::Index;
use crate::view::{Row, stored_rows};
use crate::{Fault, KvHash, Result, Tables};

pub(crate) struct Compaction {
    pub revision: i64,
    /// The compaction before it; `None` if that was cut short by a restart, so no hash can be made.
    pub previous: Option<i64>,
    pub keeps_tombstone: bool,
    /// As it was before being pruned for this compaction.
    pub index: Index,
}

/// A compaction under way. Its place is not stored: after a crash it starts over, on fewer rows.
pub(crate) struct Sweep {
    compaction: Compaction,
    next: Revision,
    hasher: Option<KvHasher>,
    anything_survives: bool,
    pub rows_deleted: u64,
}

impl Sweep {
    /// `tables` must hold every row up to the compaction's revision.
    pub fn new(compaction: Compaction, tables: &Tables) -> Result<Sweep, Fault> {
        let revision = compaction.revision;
        // With no key alive, only a tombstone at the very revision can survive.
        let anything_survives = compaction.index.count(KeyRange::ALL, revision) > 0
            || compaction.keeps_tombstone
                && stored_rows(tables, Revision::first_of(revision))
                    .next()
                    .transpose()?
                    .is_some_and(|row| row.main() == revision);
        // Nobody can ask for the hash at revision 0, as that stands for the current one.
        let previous = compaction.previous.filter(|_| revision != 0);
        let hasher = previous.map(|previous| KvHasher::new(revision, previous));
        Ok(Sweep { compaction, next: Revision::default(), hasher, anything_survives, rows_deleted: 0 })
    }

    pub fn revision(&self) -> i64 {
        self.compaction.revision
    }

    /// Looks at up to `rows_max` more rows, and says whether that was all.
    pub fn step(
        &mut self,
        tables: &Tables,
        rows_max: usize,
        mut delete: impl FnMut(RowKey) -> Result<(), Fault>,
    ) -> Result<bool, Fault> {
        for (seen, row) in stored_rows(tables, self.next).enumerate() {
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
                // The sweep before this one has finished, so it keeps each row that is still here.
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

    fn survives(&self, row: &Row<'_>) -> bool {
        let Compaction { revision, keeps_tombstone, ref index, .. } = self.compaction;
        index.record(row.fields.key, revision).is_some_and(|record| record.revision == row.key.revision)
            && (!row.key.tombstone || keeps_tombstone && row.main() == revision)
    }
}
