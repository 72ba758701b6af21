//! Names the keys that have rows on a damaged page, without reading that page.
//!
//! The pages above it tell between which revisions its rows lie, and the index in memory knows which keys
//! were changed between them.

use std::collections::BTreeSet;
use std::ops::{ControlFlow, Range};

use retcd_bolt::Problem;
use retcd_formats::{KeyRange, Revision, RowKey, RowRevision};

use crate::index::{Index, ReadPoint};
use crate::{StoreFault, View};

/// A damaged page of the `key` bucket, and the keys that have a row on it or below it.
#[derive(Clone, Debug)]
pub struct DamagedKeys {
    pub problem: Problem,
    /// The keys, in order. One that existed neither just before those rows nor just after them is left out.
    pub keys: Vec<Vec<u8>>,
    /// Whether there are more keys than were asked for.
    pub has_more: bool,
}

impl View {
    /// Names up to `keys_max` keys for each of the first `pages_max` damaged pages. It reads the whole `key`
    /// bucket, and the whole index for each of those pages.
    pub fn damaged_keys(&self, pages_max: usize, keys_max: usize) -> Result<Vec<DamagedKeys>, StoreFault> {
        let Some(bucket) = self.base.reader.keys() else { return Ok(Vec::new()) };
        let first_row = RowRevision::first_of(Revision::FIRST);
        let end_of_db = RowRevision::first_of(self.base.revision.next());
        let mut pages = Vec::new();
        for range in bucket.damaged_ranges()?.into_iter().take(pages_max) {
            let from = revision_of(range.from.as_deref()).unwrap_or(first_row);
            let before = revision_of(range.before.as_deref()).unwrap_or(end_of_db);
            let mut keys = keys_changed_in(&self.index, from..before, keys_max.saturating_add(1));
            let has_more = keys.len() > keys_max;
            keys.truncate(keys_max);
            pages.push(DamagedKeys { problem: range.problem, keys, has_more });
        }
        Ok(pages)
    }
}

fn revision_of(row_key: Option<&[u8]>) -> Option<RowRevision> {
    Some(RowKey::parse(row_key?).ok()?.revision)
}

/// Keys that have a row among these revisions, in order. The search ends once it has `count_max` of them.
fn keys_changed_in(index: &Index, revisions: Range<RowRevision>, count_max: usize) -> Vec<Vec<u8>> {
    let just_before = |revision: RowRevision| ReadPoint::new(revision.main.previous(), revision.sub);
    let start = just_before(revisions.start);
    let end = just_before(revisions.end);
    let mut keys = BTreeSet::new();
    // A scan visits only the keys that exist at its point. The second finds those that the rows have deleted.
    for point in [end, start] {
        _ = index.scan(KeyRange::ALL, point, |key, _| {
            if keys.len() >= count_max {
                return ControlFlow::Break(());
            }
            if index.record(key, end).is_some_and(|newest| revisions.contains(&newest.revision)) {
                keys.insert(key.to_vec());
            }
            ControlFlow::Continue(())
        });
    }
    Vec::from_iter(keys)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::index::IndexRecord;

    #[test]
    fn the_keys_that_were_put_or_deleted_between_two_rows_are_named() {
        let row = |main, sub| RowRevision { main: Revision(main), sub };
        let put =
            |revision| IndexRecord { revision, create_revision: Revision(2), version: 1, tombstone: false };
        let mut index = Index::default();
        for (key, record) in [
            ("deleted", put(row(2, 0))),
            ("earlier", put(row(3, 0))),
            ("put", put(row(3, 1))),
            ("deleted", IndexRecord::tombstone(row(4, 0))),
            ("rewritten", put(row(5, 0))),
            ("later", put(row(5, 1))),
            ("rewritten", put(row(6, 0))),
        ] {
            index.append(key.as_bytes(), |_| record);
        }
        let rows = row(3, 1)..row(5, 1);
        assert_eq!(
            keys_changed_in(&index, rows.clone(), 9),
            ["deleted", "put", "rewritten"].map(str::as_bytes)
        );
        assert_eq!(keys_changed_in(&index, rows, 2).len(), 2);
    }
}
