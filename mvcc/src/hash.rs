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
        let mut hasher =
            KvHasher::new(revision, self.compacted, self.index.count(KeyRange::ALL, revision) > 0);
        for row in self.rows(Revision::default()) {
            let row = row?;
            if row.main() > revision {
                break;
            }
            hasher.add(&row, || {
                self.index.get(row.fields.key, revision).is_some_and(|r| r.revision == row.key.revision)
            });
        }
        Ok(hasher.finish())
    }
}

pub(crate) struct KvHasher {
    hasher: RowHasher,
    revision: i64,
    compact_revision: i64,
    anything_survives: bool,
}

impl KvHasher {
    pub fn new(revision: i64, compact_revision: i64, anything_survives: bool) -> KvHasher {
        KvHasher { hasher: RowHasher::for_key_bucket(), revision, compact_revision, anything_survives }
    }

    /// `survives` says whether a compaction at the hashed revision would keep the row. Compacted rows
    /// count only then, so the hash does not depend on how far their removal has got. etcd makes an
    /// exception when nothing at all survives, and members must agree with it.
    pub fn add(&mut self, row: &Row<'_>, survives: impl FnOnce() -> bool) {
        let hidden = row.main() <= self.compact_revision && self.anything_survives && !survives();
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
