use std::path::Path;
use std::sync::Arc;

use retcd_bolt::{BucketMut, Db, Options, WriteTx};
use retcd_formats::schema::{Bucket, Slot};
use retcd_mvcc::{Committed, OfflineStore};

use crate::{Evidence, Result};

/// How much is written between commits, which bounds the memory taken.
const BATCH_BYTES: usize = 16 << 20;

/// A db that is being pieced together.
pub(super) struct Scratch {
    db: Db,
    tx: Option<WriteTx>,
    batch_bytes: usize,
}

impl Scratch {
    pub fn create(evidence: &Evidence, path: &Path) -> Result<Scratch> {
        let db =
            Db::open_on(&**evidence.dir.disk(), path, Options::default().create(true).store_freelist(false))?;
        let mut scratch = Scratch { db, tx: None, batch_bytes: 0 };
        Bucket::ALL.into_iter().try_for_each(|bucket| scratch.bucket(bucket).map(drop))?;
        Ok(scratch)
    }

    pub fn put(&mut self, bucket: Bucket, key: &[u8], value: &[u8]) -> Result<()> {
        self.bucket(bucket)?.put(key, value)?;
        self.count(key.len() + value.len())
    }

    pub fn set(&mut self, slot: Slot, value: &[u8]) -> Result<()> {
        self.put(slot.bucket, slot.key, value)
    }

    pub fn delete(&mut self, bucket: Bucket, key: &[u8]) -> Result<()> {
        self.bucket(bucket)?.delete(key)?;
        self.count(key.len())
    }

    /// All that was written so far.
    pub fn committed(&mut self) -> Result<Arc<Committed>> {
        self.commit()?;
        Ok(Arc::new(Committed::of(self.db.read(), self.db.path())?))
    }

    pub fn offline_store(&mut self) -> Result<OfflineStore> {
        Ok(OfflineStore::new(self.committed()?, None)?)
    }

    fn bucket(&mut self, bucket: Bucket) -> Result<BucketMut<'_>> {
        let tx = self.tx.take().map_or_else(|| self.db.write(), Ok)?;
        Ok(self.tx.insert(tx).create_bucket_if_missing(bucket.name().as_bytes())?)
    }

    fn count(&mut self, bytes: usize) -> Result<()> {
        self.batch_bytes += bytes;
        if self.batch_bytes >= BATCH_BYTES { self.commit() } else { Ok(()) }
    }

    fn commit(&mut self) -> Result<()> {
        self.batch_bytes = 0;
        Ok(self.tx.take().map_or(Ok(()), WriteTx::commit)?)
    }
}
