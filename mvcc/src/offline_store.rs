//! The store as the offline tools read it: in passes over its rows, with no index to build first.

use std::collections::BTreeMap;
use std::sync::Arc;

use retcd_formats::schema::{self, Bucket};
use retcd_formats::{KeyRange, Refusal, Revision, RowKey};

use crate::committer::compaction_revision;
use crate::hash::KvHasher;
use crate::view::resolve;
use crate::{Batch, Committed, Fault, KeyMap, KvHash, Result, Row, Tables};

/// Without a map, a transaction keeps each page that a lookup reads. So it is renewed this often.
const LOOKUPS_PER_TX: usize = 128;

/// A db, and perhaps what the log adds to it. Memory grows with the keys, never with the values.
pub struct OfflineStore {
    base: Arc<Committed>,
    later: Option<Batch>,
    compacted: i64,
}

impl OfflineStore {
    /// `later` is what a store that was loaded from `base` has applied since.
    pub fn new(base: Arc<Committed>, later: Option<Batch>) -> Result<OfflineStore, Fault> {
        let slot = schema::SCHEDULED_COMPACTION;
        let mut compacted = compaction_revision(&base.tables, slot)?.max(base.swept);
        for edit in later.iter().flat_map(|batch| &batch.edits.0) {
            if let Some(value) =
                edit.value.as_ref().filter(|_| edit.bucket == slot.bucket && edit.key == slot.key)
            {
                compacted = RowKey::parse(value).expect("the store has just encoded it").revision.main;
            }
        }
        Ok(OfflineStore { base, later, compacted })
    }

    /// The db alone.
    pub fn tables(&self) -> &Tables {
        &self.base.tables
    }

    pub fn revision(&self) -> i64 {
        self.later.as_ref().map_or(self.base.revision, |batch| batch.revision)
    }

    /// The revision of the last compaction, or -1.
    pub fn compacted(&self) -> i64 {
        self.compacted
    }

    /// The revision that a request for `wanted` reads. The methods below take only such revisions.
    pub fn resolve(&self, wanted: i64) -> Result<i64, Refusal> {
        resolve(wanted, self.compacted, self.revision())
    }

    /// The rows of a bucket other than `key`.
    pub fn table(&self, bucket: Bucket) -> Result<BTreeMap<Vec<u8>, Vec<u8>>, Fault> {
        let stored = self.tables().rows(bucket, |key, value| Ok((key.to_vec(), value.to_vec())))?;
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
    pub fn for_each_row<E>(&self, mut visit: impl FnMut(&Row<'_>) -> Result<(), E>) -> Result<(), E>
    where
        E: From<Fault> + From<retcd_bolt::Error>,
    {
        self.tables().for_each_row(&mut visit)?;
        self.later_rows(Revision::default())
            .try_for_each(|(key, encoded)| visit(&Row::parse(self.tables(), key, encoded)?))
    }

    /// Visits the keys that existed at `revision`, in their order.
    pub fn for_each_key<E: From<Fault>>(
        &self,
        range: KeyRange<'_>,
        revision: i64,
        mut visit: impl FnMut(&Row<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        let newest = self.describe_keys(range, revision, |row| row.key.revision)?;
        let mut live: Vec<_> =
            newest.iter().filter_map(|(key, revision)| Some((key, (*revision)?))).collect();
        live.sort_unstable();
        live.chunks(LOOKUPS_PER_TX).try_for_each(|chunk| {
            let tables = self.tables().clone();
            chunk.iter().try_for_each(|(_, revision)| visit(&self.row(&tables, *revision)?))
        })
    }

    /// What `describe` makes of each key's row at `revision`; `None` for a key that was deleted by then.
    pub fn describe_keys<V>(
        &self,
        range: KeyRange<'_>,
        revision: i64,
        describe: impl Fn(&Row<'_>) -> V,
    ) -> Result<KeyMap<Option<V>>, Fault> {
        let mut keys = KeyMap::default();
        self.for_each_row(|row| {
            if row.main() <= revision && range.contains(row.fields.key) {
                keys.insert(row.fields.key, (!row.key.tombstone).then(|| describe(row)));
            }
            Ok::<(), Fault>(())
        })?;
        Ok(keys)
    }

    /// Visits every row, and says whether it holds its key's value at `revision`.
    pub fn sift(&self, revision: i64, visit: impl FnMut(&Row<'_>, bool)) -> Result<(), Fault> {
        self.sift_by(&self.live_rows(revision)?, visit)
    }

    /// What HashKV answers on a member that has just started.
    pub fn hash_kv(&self, revision: i64) -> Result<KvHash, Fault> {
        // Only a compacted row is ever asked whether it is live.
        let mut live = Vec::new();
        for kept_at in [revision, self.compacted] {
            if live.is_empty() && self.compacted >= 0 {
                live = self.live_rows(kept_at)?;
            }
        }
        let mut hasher = KvHasher::new(revision, self.compacted);
        self.sift_by(&live, |row, is_live| {
            if row.main() <= revision {
                hasher.add(row, || is_live);
            }
        })?;
        Ok(hasher.finish())
    }

    /// Ascending.
    fn live_rows(&self, revision: i64) -> Result<Vec<Revision>, Fault> {
        let keys = self.describe_keys(KeyRange::ALL, revision, |row| row.key.revision)?;
        let mut live: Vec<_> = keys.iter().filter_map(|(_, revision)| *revision).collect();
        live.sort_unstable();
        Ok(live)
    }

    fn sift_by(&self, live: &[Revision], mut visit: impl FnMut(&Row<'_>, bool)) -> Result<(), Fault> {
        let mut live = live.iter().peekable();
        self.for_each_row(|row| {
            visit(row, live.next_if_eq(&&row.key.revision).is_some());
            Ok(())
        })
    }

    fn row<'a>(&'a self, tables: &'a Tables, revision: Revision) -> Result<Row<'a>, Fault> {
        let encoded = match revision.main <= self.base.revision {
            true => tables.keys().map(|keys| keys.get(&revision.encode())).transpose()?.flatten(),
            false => self
                .later_rows(revision)
                .next()
                .filter(|(key, _)| key.revision == revision)
                .map(|(_, encoded)| encoded),
        };
        let encoded =
            encoded.ok_or_else(|| Fault::MissingRow { path: tables.path().to_owned(), revision })?;
        Row::parse(tables, RowKey { revision, tombstone: false }, encoded)
    }

    fn later_rows(&self, from: Revision) -> impl Iterator<Item = (RowKey, &[u8])> {
        self.later.iter().flat_map(move |batch| batch.rows.from(from))
    }
}
