//! Rows that are applied, and durable in the WAL, but not yet in the B+tree.

use std::sync::Arc;

use retcd_formats::{KeyValueRef, Revision, RowKey};

/// The rows of one applied batch, in revision order, encoded as they will be stored.
#[derive(Clone, Debug, Default)]
pub(crate) struct Rows {
    values: Vec<u8>,
    /// Each row's key, and where its value ends.
    keys: Vec<(RowKey, usize)>,
}

impl Rows {
    pub fn push(&mut self, key: RowKey, value: &KeyValueRef<'_>) {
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
    pub fn from(&self, revision: Revision) -> impl Iterator<Item = (RowKey, &[u8])> {
        (self.keys.partition_point(|(key, _)| key.revision < revision)..self.keys.len()).map(|at| {
            let start = at.checked_sub(1).map_or(0, |before| self.keys[before].1);
            (self.keys[at].0, &self.values[start..self.keys[at].1])
        })
    }

    pub fn ends_before(&self, revision: Revision) -> bool {
        self.keys.last().is_none_or(|(last, _)| last.revision < revision)
    }
}

/// Batches in order. They are grouped so that a clone stays cheap when a lone client makes thousands.
#[derive(Clone, Debug, Default)]
pub(crate) struct Overlay {
    groups: Vec<Arc<[Arc<Rows>; GROUP_LEN]>>,
    tail: Vec<Arc<Rows>>,
}

const GROUP_LEN: usize = 16;

impl Overlay {
    pub fn push(&mut self, rows: Arc<Rows>) {
        self.tail.push(rows);
        if self.tail.len() == GROUP_LEN {
            self.groups.extend(std::mem::take(&mut self.tail).try_into().map(Arc::new));
        }
    }

    pub fn drop_before(&mut self, revision: Revision) {
        self.groups.drain(..self.first_group(revision));
        self.tail.retain(|rows| !rows.ends_before(revision));
    }

    /// The rows at or after `revision`.
    pub fn from(&self, revision: Revision) -> impl Iterator<Item = (RowKey, &[u8])> {
        let groups =
            self.groups[self.first_group(revision)..].iter().map(|group| &group[..]).chain([&self.tail[..]]);
        groups
            .flat_map(move |batches| &batches[batches.partition_point(|rows| rows.ends_before(revision))..])
            .flat_map(move |rows| rows.from(revision))
    }

    fn first_group(&self, revision: Revision) -> usize {
        self.groups.partition_point(|group| group[GROUP_LEN - 1].ends_before(revision))
    }
}
