//! The store as the offline tools read it. Each query is answered by passes over the rows, so no index has to
//! be built first, and nothing is written.

use std::collections::BTreeMap;
use std::sync::Arc;

use retcd_formats::schema::{self, EtcdBucket};
use retcd_formats::{KeyRange, Refusal, Revision, RowKey, RowRevision};

use crate::committed::compaction_revision;
use crate::hash::KvHasher;
use crate::view::resolve;
use crate::{Batch, CommittedDb, DbReader, KeyMap, KvHash, Result, Row, StoreFault};

/// On a db that is not mapped, a transaction keeps every page that a lookup has read. To bound that memory,
/// the transaction is replaced after this many lookups.
const LOOKUPS_PER_TX: usize = 128;

/// A db, and optionally the changes that the log adds to it. Its memory grows with the keys, never with the
/// values.
pub struct OfflineStore {
    base: Arc<CommittedDb>,
    later: Option<Batch>,
    compacted: Revision,
}

impl OfflineStore {
    /// `later` is what a store that was loaded from `base` has applied since.
    pub fn new(base: Arc<CommittedDb>, later: Option<Batch>) -> Result<OfflineStore, StoreFault> {
        let slot = schema::SCHEDULED_COMPACTION;
        let mut compacted = compaction_revision(&base.reader, slot)?.max(base.finished_compaction);
        for edit in later.iter().flat_map(|batch| &batch.edits.0) {
            if edit.bucket == slot.bucket
                && edit.key == slot.key
                && let Some(value) = &edit.value
            {
                compacted = RowKey::parse(value).expect("the store has just encoded it").revision.main;
            }
        }
        Ok(OfflineStore { base, later, compacted })
    }

    /// The db by itself, without the changes from the log.
    pub fn reader(&self) -> &DbReader {
        &self.base.reader
    }

    pub fn revision(&self) -> Revision {
        self.later.as_ref().map_or(self.base.revision, |batch| batch.revision)
    }

    /// The revision of the last compaction, or -1.
    pub fn compacted(&self) -> Revision {
        self.compacted
    }

    /// The revision that a request for `wanted` reads. The methods below take only such revisions.
    pub fn resolve(&self, wanted: Revision) -> Result<Revision, Refusal> {
        resolve(wanted, self.compacted, self.revision())
    }

    /// The rows of a bucket other than `key`.
    pub fn table(&self, bucket: EtcdBucket) -> Result<BTreeMap<Vec<u8>, Vec<u8>>, StoreFault> {
        let stored = self.reader().rows(bucket, |key, value| Ok((key.to_vec(), value.to_vec())))?;
        let mut rows = BTreeMap::from_iter(stored);
        for edit in self.later.iter().flat_map(|batch| &batch.edits.0).filter(|edit| edit.bucket == bucket) {
            match &edit.value {
                Some(value) => rows.insert(edit.key.clone(), value.clone()),
                None => rows.remove(&edit.key),
            };
        }
        Ok(rows)
    }

    /// Visits every row, oldest first, also those that a compaction has yet to remove.
    pub fn for_each_row<E: From<StoreFault>>(
        &self,
        mut visit: impl FnMut(&Row<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        self.reader().for_each_row(&mut visit)?;
        for (key, encoded) in self.later_rows(RowRevision::default()) {
            visit(&Row::parse(self.reader(), key, encoded)?)?;
        }
        Ok(())
    }

    /// Visits the keys that existed at `revision`, in their order.
    pub fn for_each_key<E: From<StoreFault>>(
        &self,
        range: KeyRange<'_>,
        revision: Revision,
        mut visit: impl FnMut(&Row<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        let newest = self.describe_keys(range, revision, |row| row.key.revision)?;
        let mut live: Vec<_> =
            newest.iter().filter_map(|(key, revision)| Some((key, (*revision)?))).collect();
        live.sort_unstable();
        for chunk in live.chunks(LOOKUPS_PER_TX) {
            let reader = self.reader().clone();
            for &(key, revision) in chunk {
                let row = self.row(&reader, revision).map_err(|fault| fault.of_key(key, revision.main))?;
                visit(&row)?;
            }
        }
        Ok(())
    }

    /// Maps each key to the result of `describe` for its row at `revision`, or to `None` if the key was
    /// deleted by then.
    pub fn describe_keys<V>(
        &self,
        range: KeyRange<'_>,
        revision: Revision,
        describe: impl Fn(&Row<'_>) -> V,
    ) -> Result<KeyMap<Option<V>>, StoreFault> {
        let mut keys = KeyMap::default();
        self.for_each_row(|row| {
            if row.main() <= revision && range.contains(row.fields.key) {
                keys.insert(row.fields.key, (!row.key.tombstone).then(|| describe(row)));
            }
            Ok::<(), StoreFault>(())
        })?;
        Ok(keys)
    }

    /// Visits every row, with a flag that says whether the row holds its key's value at `revision`.
    pub fn for_each_row_with_liveness(
        &self,
        revision: Revision,
        visit: impl FnMut(&Row<'_>, bool),
    ) -> Result<(), StoreFault> {
        self.for_each_row_marking(&self.live_rows(revision)?, visit)
    }

    /// What HashKV answers on a member that has just started.
    pub fn hash_kv(&self, revision: Revision) -> Result<KvHash, StoreFault> {
        // The hasher asks only of compacted rows whether they are live. If no key is live at `revision`, the
        // last compaction decides: see `KvHasher::add`.
        let mut live = Vec::new();
        if self.compacted >= Revision::ZERO {
            live = self.live_rows(revision)?;
            if live.is_empty() {
                live = self.live_rows(self.compacted)?;
            }
        }
        let mut hasher = KvHasher::new(revision, self.compacted);
        self.for_each_row_marking(&live, |row, is_live| {
            if row.main() <= revision {
                hasher.add(row, || is_live);
            }
        })?;
        Ok(hasher.finish())
    }

    /// The revisions of the rows that hold the keys' values at `revision`, in ascending order.
    fn live_rows(&self, revision: Revision) -> Result<Vec<RowRevision>, StoreFault> {
        let keys = self.describe_keys(KeyRange::ALL, revision, |row| row.key.revision)?;
        let mut live: Vec<_> = keys.iter().filter_map(|(_, revision)| *revision).collect();
        live.sort_unstable();
        Ok(live)
    }

    fn for_each_row_marking(
        &self,
        live: &[RowRevision],
        mut visit: impl FnMut(&Row<'_>, bool),
    ) -> Result<(), StoreFault> {
        let mut live = live.iter().peekable();
        self.for_each_row(|row| {
            let is_live = live.next_if_eq(&&row.key.revision).is_some();
            visit(row, is_live);
            Ok(())
        })
    }

    fn row<'a>(&'a self, reader: &'a DbReader, revision: RowRevision) -> Result<Row<'a>, StoreFault> {
        let key = RowKey { revision, tombstone: false };
        let encoded = if revision.main <= self.base.revision {
            reader.encoded_row(key)?
        } else {
            let first = self.later_rows(revision).next();
            first.filter(|(found, _)| *found == key).map(|(_, encoded)| encoded)
        };
        let encoded =
            encoded.ok_or_else(|| StoreFault::MissingRow { path: reader.path().to_owned(), revision })?;
        Row::parse(reader, key, encoded)
    }

    fn later_rows(&self, from: RowRevision) -> impl Iterator<Item = (RowKey, &[u8])> {
        self.later.iter().flat_map(move |batch| batch.rows.from(from))
    }
}
