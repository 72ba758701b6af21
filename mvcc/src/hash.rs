//! HashKV: a hash of the rows of the `key` bucket up to a revision. Members compare it to detect corruption.
//! It depends neither on the layout of their pages nor on how far a physical compaction has got.

use retcd_formats::Revision;
use retcd_formats::hash::RowHasher;

use crate::row::Row;

/// Two hashes are comparable only if they have the same `revision` and the same `compact_revision`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KvHash {
    pub hash: u32,
    pub revision: Revision,
    pub compact_revision: Revision,
}

pub(crate) struct KvHasher {
    hasher: RowHasher,
    revision: Revision,
    compact_revision: Revision,
}

impl KvHasher {
    pub fn new(revision: Revision, compact_revision: Revision) -> KvHasher {
        KvHasher { hasher: RowHasher::for_key_bucket(), revision, compact_revision }
    }

    /// Hashes the next row, if it counts.
    ///
    /// `survives` says whether a compaction at the hashed revision would keep the row. A compacted row counts
    /// only if it survives, so the hash does not depend on how far the physical compaction has got.
    ///
    /// If such a compaction would keep no row at all, etcd counts every row that it still stores. To agree
    /// with an etcd whose physical compaction has finished, `survives` must then say whether the last
    /// compaction keeps the row.
    pub fn add(&mut self, row: &Row<'_>, survives: impl FnOnce() -> bool) {
        let hidden = row.main() <= self.compact_revision && !survives();
        // etcd 3.4 deletes a tombstone at the compaction's revision and later versions keep it, so it never
        // counts.
        let disputed = row.key.tombstone && row.main() == self.compact_revision;
        if !hidden && !disputed {
            self.hasher.row(&row.key.encode(), row.encoded);
        }
    }

    pub fn finish(&self) -> KvHash {
        KvHash {
            hash: self.hasher.finish(),
            revision: self.revision,
            compact_revision: self.compact_revision,
        }
    }
}
