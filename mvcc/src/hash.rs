//! HashKV: a hash of the history that members can compare whatever their pages look like.

use retcd_formats::hash::RowHasher;
use retcd_formats::{KeyRange, Revision};

use crate::view::Row;
use crate::{Result, View};

/// Two of these are comparable only if both revisions are equal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KvHash {
    pub hash: u32,
    pub revision: i64,
    pub compact_revision: i64,
}

impl View {
    /// The hash of the history up to `revision`, where 0 is the current one.
    pub fn hash_kv(&self, revision: i64) -> Result<KvHash> {
        if let Some(known) = self.base.compaction_hashes.iter().find(|known| known.revision == revision) {
            return Ok(*known);
        }
        let revision = if revision < 0 { revision } else { self.resolve(revision)? };
        let mut hasher = KvHasher::new(revision, self.compacted);
        let kept_at = if self.index.count(KeyRange::ALL, revision) > 0 { revision } else { self.compacted };
        for row in self.rows(Revision::default()) {
            let row = row?;
            if row.main() > revision {
                break;
            }
            hasher.add(&row, || {
                self.index.get(row.fields.key, kept_at).is_some_and(|r| r.revision == row.key.revision)
            });
        }
        Ok(hasher.finish())
    }
}

pub(crate) struct KvHasher {
    hasher: RowHasher,
    revision: i64,
    compact_revision: i64,
}

impl KvHasher {
    pub fn new(revision: i64, compact_revision: i64) -> KvHasher {
        KvHasher { hasher: RowHasher::for_key_bucket(), revision, compact_revision }
    }

    /// `survives` says whether a compaction at the hashed revision would keep the row. Compacted rows
    /// count only then, so the hash does not depend on how far their removal has got. If it would keep
    /// no row at all, etcd counts all that it still stores. To agree with an etcd that has finished
    /// removing, `survives` must then say whether the last compaction keeps the row.
    pub fn add(&mut self, row: &Row<'_>, survives: impl FnOnce() -> bool) {
        let hidden = row.main() <= self.compact_revision && !survives();
        // 3.4 drops such a tombstone and later versions keep it.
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
