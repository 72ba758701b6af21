//! The overlay holds the rows that are applied, and durable in the WAL, but not yet committed to the db. Its
//! rows ascend by revision, within a batch and from one batch to the next, so a lookup is a binary search.

use std::sync::Arc;

use retcd_formats::{KeyValueRef, Revision, RowKey, RowRevision};

/// The rows of one applied batch, in revision order, encoded as they will be stored.
#[derive(Clone, Debug, Default)]
pub(crate) struct BatchRows {
    values: Vec<u8>,
    /// Each row's key, and where its value ends.
    keys: Vec<(RowKey, usize)>,
}

impl BatchRows {
    pub fn push(&mut self, key: RowKey, value: &KeyValueRef<'_>) {
        assert!(self.ends_before(key.revision), "each row has a higher revision than the one before it");
        value.encode(&mut self.values);
        self.keys.push((key, self.values.len()));
    }

    pub fn is_empty(&self) -> bool {
        self.keys.is_empty()
    }

    pub fn len(&self) -> usize {
        self.keys.len()
    }

    pub fn size_bytes(&self) -> usize {
        self.values.len() + size_of_val(&*self.keys)
    }

    /// The rows at or after `revision`.
    pub fn from(&self, revision: RowRevision) -> impl Iterator<Item = (RowKey, &[u8])> {
        let first = self.keys.partition_point(|(key, _)| key.revision < revision);
        (first..self.keys.len()).map(|at| {
            let start = at.checked_sub(1).map_or(0, |before| self.keys[before].1);
            (self.keys[at].0, &self.values[start..self.keys[at].1])
        })
    }

    /// Whether every row belongs to a revision above `main`.
    pub fn starts_after(&self, main: Revision) -> bool {
        self.keys.first().is_none_or(|(first, _)| first.revision.main > main)
    }

    /// Whether every row is below `revision`.
    pub fn ends_before(&self, revision: RowRevision) -> bool {
        self.keys.last().is_none_or(|(last, _)| last.revision < revision)
    }
}

/// The sealed batches in order, none of them empty. Every view clones the overlay, so batches are shared in
/// groups. That keeps a clone cheap when a single client makes thousands of small batches between commits.
#[derive(Clone, Debug, Default)]
pub(crate) struct Overlay {
    groups: Vec<Arc<[Arc<BatchRows>; GROUP_LEN]>>,
    /// The newest batches, which do not fill a group yet.
    tail: Vec<Arc<BatchRows>>,
}

const GROUP_LEN: usize = 16;

impl Overlay {
    pub fn push(&mut self, rows: Arc<BatchRows>) {
        let (first, _) = rows.keys.first().expect("an empty batch never enters the overlay");
        let newest = self.tail.last().or_else(|| self.groups.last().map(|group| &group[GROUP_LEN - 1]));
        assert!(newest.is_none_or(|newest| newest.ends_before(first.revision)), "the overlay's rows ascend");
        self.tail.push(rows);
        if self.tail.len() == GROUP_LEN {
            let group: [Arc<BatchRows>; GROUP_LEN] =
                std::mem::take(&mut self.tail).try_into().expect("the tail is as long as a group");
            self.groups.push(Arc::new(group));
        }
    }

    /// Drops the batches that end before `revision`. A group stays until all of its batches do.
    pub fn drop_before(&mut self, revision: RowRevision) {
        self.groups.drain(..self.first_group(revision));
        self.tail.retain(|rows| !rows.ends_before(revision));
    }

    /// The rows at or after `revision`.
    pub fn from(&self, revision: RowRevision) -> impl Iterator<Item = (RowKey, &[u8])> {
        let groups =
            self.groups[self.first_group(revision)..].iter().map(|group| &group[..]).chain([&self.tail[..]]);
        groups
            .flat_map(move |batches| &batches[batches.partition_point(|rows| rows.ends_before(revision))..])
            .flat_map(move |rows| rows.from(revision))
    }

    /// The position of the first group that has a row at or after `revision`.
    fn first_group(&self, revision: RowRevision) -> usize {
        self.groups.partition_point(|group| group[GROUP_LEN - 1].ends_before(revision))
    }
}
