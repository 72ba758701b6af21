//! A view is the store at one revision: the index, the db as of one commit, and the overlay of newer rows.
//! The index says which row a read needs, and the view finds it in the db or in the overlay.

use std::ops::ControlFlow;
use std::sync::Arc;

use retcd_formats::schema::Bucket;
use retcd_formats::{KeyRange, KeyValueRef, Refusal, Revision, RowKey};

use crate::index::{Index, Moment, Record};
use crate::overlay::{Overlay, Rows};
use crate::{Committed, Fault, Result, Tables};

/// An immutable state of the store. It should be held only briefly, since it keeps pages of the db from being
/// reused.
#[derive(Clone)]
pub struct View {
    pub(crate) index: Index,
    /// The last commit. Rows up to its revision are read from the db, and later ones from the overlay.
    pub(crate) base: Arc<Committed>,
    pub(crate) overlay: Overlay,
    /// The batch being applied. Empty in every view but the writer's own.
    pub(crate) open: Rows,
    pub(crate) revision: i64,
    pub(crate) compacted: i64,
    /// The oldest revision from which physical compaction has removed nothing. It trails `compacted` while
    /// slow readers finish.
    pub(crate) floor: i64,
}

/// A row of the `key` bucket whose framing has been checked, so `encoded` can be sent as it is.
#[derive(Clone, Copy)]
pub struct Row<'a> {
    pub key: RowKey,
    pub encoded: &'a [u8],
    pub fields: KeyValueRef<'a>,
}

impl View {
    pub fn revision(&self) -> i64 {
        self.revision
    }

    /// The revision of the last compaction, or -1.
    pub fn compacted(&self) -> i64 {
        self.compacted
    }

    pub fn key_count(&self) -> i64 {
        self.index.count(KeyRange::From(b"\0"), self.revision)
    }

    /// The last commit of the db, which this view may be ahead of.
    pub fn committed(&self) -> &Committed {
        &self.base
    }

    /// The revision that a request for `wanted` reads.
    pub(crate) fn resolve(&self, wanted: i64) -> Result<i64, Refusal> {
        resolve(wanted, self.compacted, self.revision)
    }

    /// The key as it was at `main`, if it existed.
    pub(crate) fn get(&self, key: &[u8], main: i64) -> Result<Option<Row<'_>>, Fault> {
        self.index.get(key, main).map(|record| self.row(record)).transpose()
    }

    /// Reads the row that an index record refers to. The record must not be a tombstone.
    pub(crate) fn row(&self, record: Record) -> Result<Row<'_>, Fault> {
        let revision = record.revision;
        let tables = &self.base.tables;
        let encoded = if revision.main <= self.base.revision {
            tables.encoded_row(revision)?
        } else {
            self.recent_rows(revision)
                .next()
                .filter(|(key, _)| key.revision == revision)
                .map(|(_, value)| value)
        };
        let encoded =
            encoded.ok_or_else(|| Fault::MissingRow { path: tables.path().to_owned(), revision })?;
        Row::parse(tables, RowKey { revision, tombstone: false }, encoded)
    }

    /// The row at exactly `revision`, which may be a tombstone.
    pub(crate) fn row_at(&self, revision: Revision) -> Result<Option<Row<'_>>, Fault> {
        let first = self.rows(revision).next().transpose()?;
        Ok(first.filter(|row| row.key.revision == revision))
    }

    /// Every row at or after `revision`, in order.
    pub(crate) fn rows(&self, revision: Revision) -> impl Iterator<Item = Result<Row<'_>, Fault>> {
        let tables = &self.base.tables;
        let stored = (revision.main <= self.base.revision).then(|| stored_rows(tables, revision));
        let recent = self.recent_rows(revision.max(Revision::first_of(self.base.revision + 1)));
        stored.into_iter().flatten().chain(recent.map(|(key, encoded)| Row::parse(tables, key, encoded)))
    }

    /// Visits the keys that existed at `moment`, until `visit` returns false.
    pub(crate) fn scan(
        &self,
        range: KeyRange<'_>,
        moment: impl Into<Moment>,
        mut visit: impl FnMut(&[u8], Record) -> Result<bool, Fault>,
    ) -> Result<(), Fault> {
        let stopped = self.index.scan(range, moment, |key, record| match visit(key, record) {
            Ok(true) => ControlFlow::Continue(()),
            Ok(false) => ControlFlow::Break(Ok(())),
            Err(fault) => ControlFlow::Break(Err(fault)),
        });
        stopped.break_value().unwrap_or(Ok(()))
    }

    /// The rows at or after `revision` that are in memory: those of the overlay, then those of the open
    /// batch.
    fn recent_rows(&self, revision: Revision) -> impl Iterator<Item = (RowKey, &[u8])> {
        self.overlay.from(revision).chain(self.open.from(revision))
    }
}

/// The revision that a request for `wanted` reads. Zero and negative numbers stand for the current one.
pub(crate) fn resolve(wanted: i64, compacted: i64, current: i64) -> Result<i64, Refusal> {
    match wanted {
        ..=0 => Ok(current),
        _ if wanted > current => Err(Refusal::FutureRevision),
        _ if wanted < compacted => Err(Refusal::Compacted),
        _ => Ok(wanted),
    }
}

/// The db's rows at or after `from`, in order.
pub(crate) fn stored_rows(tables: &Tables, from: Revision) -> impl Iterator<Item = Result<Row<'_>, Fault>> {
    let start = from.encode();
    tables
        .keys()
        .into_iter()
        .flat_map(move |keys| keys.iter_from(&start))
        .map(|entry| Row::stored(tables, entry?))
}

impl<'a> Row<'a> {
    pub(crate) fn stored(tables: &Tables, entry: retcd_bolt::Entry<'a>) -> Result<Row<'a>, Fault> {
        let key = RowKey::parse(entry.key).map_err(|cause| tables.bad_row(Bucket::Key, entry.key, cause))?;
        Row::parse(tables, key, entry.value)
    }

    pub(crate) fn parse(tables: &Tables, key: RowKey, encoded: &'a [u8]) -> Result<Row<'a>, Fault> {
        let fields =
            KeyValueRef::parse(encoded).map_err(|cause| tables.bad_row(Bucket::Key, &key.encode(), cause))?;
        Ok(Row { key, encoded, fields })
    }

    /// The revision of the transaction that wrote this row.
    pub fn main(&self) -> i64 {
        self.key.revision.main
    }
}
