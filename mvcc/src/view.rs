//! A view is the store at one revision: the index, the db as of one commit, and the overlay of newer rows.
//! The index says which row a read needs, and the view finds it in the db or in the overlay.

use std::ops::ControlFlow;
use std::sync::Arc;

use retcd_formats::{KeyRange, Refusal, Revision, RowKey, RowRevision};

use crate::hash::KvHasher;
use crate::index::{Index, IndexRecord, ReadPoint};
use crate::overlay::{BatchRows, Overlay};
use crate::row::{Row, stored_rows};
use crate::{CommittedDb, KvHash, Result, StoreFault};

/// An immutable state of the store. It should be held only briefly, since it keeps pages of the db from being
/// reused.
#[derive(Clone)]
pub struct View {
    pub(crate) index: Index,
    /// The last commit. Rows up to its revision are read from the db, and later ones from the overlay.
    pub(crate) base: Arc<CommittedDb>,
    pub(crate) overlay: Overlay,
    /// The batch being applied. Empty in every view but the writer's own.
    pub(crate) open: BatchRows,
    pub(crate) revision: Revision,
    pub(crate) compacted: Revision,
    /// The oldest revision from which physical compaction has removed nothing. It trails `compacted` while
    /// slow readers finish.
    pub(crate) floor: Revision,
}

impl View {
    pub fn revision(&self) -> Revision {
        self.revision
    }

    /// The revision of the last compaction, or -1.
    pub fn compacted(&self) -> Revision {
        self.compacted
    }

    pub fn key_count(&self) -> i64 {
        self.index.count(KeyRange::From(b"\0"), self.revision)
    }

    /// The last commit of the db, which this view may be ahead of.
    pub fn committed_db(&self) -> &CommittedDb {
        &self.base
    }

    /// The hash of the history up to `revision`, where 0 is the current one.
    pub fn hash_kv(&self, revision: Revision) -> Result<KvHash> {
        if let Some(known) = self.base.compaction_hashes.iter().find(|known| known.revision == revision) {
            return Ok(*known);
        }
        let revision = if revision < Revision::ZERO { revision } else { self.resolve(revision)? };
        let mut hasher = KvHasher::new(revision, self.compacted);
        // See `KvHasher::add` for why the last compaction decides if no key is live at `revision`.
        let kept_at = if self.index.count(KeyRange::ALL, revision) > 0 { revision } else { self.compacted };
        for row in self.rows(RowRevision::default()) {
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

    /// The revision that a request for `wanted` reads.
    pub(crate) fn resolve(&self, wanted: Revision) -> Result<Revision, Refusal> {
        resolve(wanted, self.compacted, self.revision)
    }

    /// The key as it was at `main`, if it existed.
    pub(crate) fn get(&self, key: &[u8], main: Revision) -> Result<Option<Row<'_>>, StoreFault> {
        self.index.get(key, main).map(|record| self.row(key, record)).transpose()
    }

    /// Reads the row that one of `key`'s records refers to.
    #[inline]
    pub(crate) fn row(&self, key: &[u8], record: IndexRecord) -> Result<Row<'_>, StoreFault> {
        self.read_row(record.row_key()).map_err(|fault| fault.of_key(key, record.revision.main))
    }

    /// Reads a row that the index has for some key in `range`. That key is searched for only if a fault must
    /// name it.
    pub(crate) fn row_in(&self, range: KeyRange<'_>, row_key: RowKey) -> Result<Row<'_>, StoreFault> {
        self.read_row(row_key).map_err(|fault| match self.index.key_of(range, row_key.revision) {
            Some(key) => fault.of_key(&key, row_key.revision.main),
            None => fault,
        })
    }

    /// Whether the row is still there. Physical compaction may have removed it.
    pub(crate) fn has_row(&self, row_key: RowKey) -> Result<bool, StoreFault> {
        Ok(self.encoded_row(row_key)?.is_some())
    }

    /// Every row at or after `revision`, in order.
    pub(crate) fn rows(&self, revision: RowRevision) -> impl Iterator<Item = Result<Row<'_>, StoreFault>> {
        let reader = &self.base.reader;
        let stored = (revision.main <= self.base.revision).then(|| stored_rows(&self.base, revision));
        let recent = self.recent_rows(revision.max(RowRevision::first_of(self.base.revision.next())));
        stored.into_iter().flatten().chain(recent.map(|(key, encoded)| Row::parse(reader, key, encoded)))
    }

    /// Visits the keys that existed at `point`, until `visit` returns false.
    pub(crate) fn scan(
        &self,
        range: KeyRange<'_>,
        point: impl Into<ReadPoint>,
        mut visit: impl FnMut(&[u8], IndexRecord) -> Result<bool, StoreFault>,
    ) -> Result<(), StoreFault> {
        let stopped = self.index.scan(range, point, |key, record| match visit(key, record) {
            Ok(true) => ControlFlow::Continue(()),
            Ok(false) => ControlFlow::Break(Ok(())),
            Err(fault) => ControlFlow::Break(Err(fault)),
        });
        stopped.break_value().unwrap_or(Ok(()))
    }

    fn read_row(&self, row_key: RowKey) -> Result<Row<'_>, StoreFault> {
        let reader = &self.base.reader;
        let Some(encoded) = self.encoded_row(row_key)? else {
            return Err(StoreFault::MissingRow {
                path: reader.path().to_owned(),
                revision: row_key.revision,
            });
        };
        Row::parse(reader, row_key, encoded)
    }

    /// Finds one row, without reading any page of the db but those that lead to it.
    #[inline]
    fn encoded_row(&self, row_key: RowKey) -> Result<Option<&[u8]>, StoreFault> {
        if row_key.revision.main <= self.base.revision {
            return self.base.reader.encoded_row(row_key);
        }
        let first = self.recent_rows(row_key.revision).next();
        Ok(first.filter(|(found, _)| *found == row_key).map(|(_, encoded)| encoded))
    }

    /// The rows at or after `revision` that are in memory: those of the overlay, then those of the open
    /// batch.
    fn recent_rows(&self, revision: RowRevision) -> impl Iterator<Item = (RowKey, &[u8])> {
        self.overlay.from(revision).chain(self.open.from(revision))
    }
}

/// The revision that a request for `wanted` reads. Zero and negative numbers stand for the current one.
pub(crate) fn resolve(wanted: Revision, compacted: Revision, current: Revision) -> Result<Revision, Refusal> {
    match wanted {
        _ if wanted <= Revision::CURRENT => Ok(current),
        _ if wanted > current => Err(Refusal::FutureRevision),
        _ if wanted < compacted => Err(Refusal::Compacted),
        _ => Ok(wanted),
    }
}
