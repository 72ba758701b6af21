//! A batch is the unit of changes that the store hands to the committer. It holds the new rows of the `key`
//! bucket, the edits to the other buckets, and the position in the log that they lead up to.

use std::sync::Arc;

use retcd_formats::schema::{EtcdBucket, FixedKey};
use retcd_formats::{LogIndex, Revision, Term};

use crate::compaction::CompactionJob;
use crate::overlay::BatchRows;

/// Everything that some consecutive log entries changed. A batch is committed atomically, so the db never
/// holds a part of an entry.
pub struct Batch {
    pub(crate) rows: Arc<BatchRows>,
    pub(crate) edits: Edits,
    /// The physical compactions that may start once this batch is committed.
    pub(crate) compactions: Vec<CompactionJob>,
    /// The store's revision at the end of the batch.
    pub(crate) revision: Revision,
    pub(crate) applied: Applied,
}

impl Batch {
    pub fn size_bytes(&self) -> usize {
        let edits = self.edits.0.iter().map(|edit| edit.key.len() + edit.value.as_ref().map_or(0, Vec::len));
        size_of::<Batch>() + self.rows.size_bytes() + edits.sum::<usize>()
    }

    pub fn row_count(&self) -> usize {
        self.rows.len() + self.edits.0.len()
    }
}

/// The last log entry whose effects are included.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Applied {
    pub index: LogIndex,
    /// `None` if the db must not store the term, as for etcd 3.4.
    pub term: Option<Term>,
}

/// Changes to buckets other than `key`, in order. The code that owns such a bucket keeps its contents in
/// memory and never reads these changes back, so they need no overlay.
#[derive(Debug, Default)]
pub struct Edits(pub(crate) Vec<Edit>);

#[derive(Debug)]
pub(crate) struct Edit {
    pub bucket: EtcdBucket,
    pub key: Vec<u8>,
    /// `None` deletes the key.
    pub value: Option<Vec<u8>>,
}

impl Edits {
    pub fn put(&mut self, bucket: EtcdBucket, key: impl Into<Vec<u8>>, value: impl Into<Vec<u8>>) {
        self.0.push(Edit { bucket, key: key.into(), value: Some(value.into()) });
    }

    pub fn delete(&mut self, bucket: EtcdBucket, key: impl Into<Vec<u8>>) {
        self.0.push(Edit { bucket, key: key.into(), value: None });
    }

    pub fn set(&mut self, slot: FixedKey, value: impl Into<Vec<u8>>) {
        self.put(slot.bucket, slot.key, value);
    }

    pub fn clear(&mut self, slot: FixedKey) {
        self.delete(slot.bucket, slot.key);
    }
}
