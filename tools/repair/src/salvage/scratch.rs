//! The temporary db that a salvage writes its rows to. It commits in batches, so that a large db takes little
//! memory.

use std::path::Path;
use std::sync::Arc;

use retcd_bolt::{BucketMut, Db, Options, WriteTx};
use retcd_formats::schema::{EtcdBucket, FixedKey};
use retcd_mvcc::{CommittedDb, OfflineStore};

use crate::{DirContents, Result};

/// How much is written between commits, which bounds the memory taken.
const BATCH_BYTES: usize = 16 << 20;

/// A db that is being pieced together.
pub(super) struct ScratchDb {
    db: Db,
    tx: Option<WriteTx>,
    batch_bytes: usize,
}

impl ScratchDb {
    pub fn create(dir_contents: &DirContents, path: &Path) -> Result<ScratchDb> {
        let db = Db::open_on(
            &**dir_contents.dir.disk(),
            path,
            Options::default().create(true).store_freelist(false),
        )?;
        let mut scratch = ScratchDb { db, tx: None, batch_bytes: 0 };
        for bucket in EtcdBucket::ALL {
            scratch.bucket(bucket)?;
        }
        Ok(scratch)
    }

    pub fn put(&mut self, bucket: EtcdBucket, key: &[u8], value: &[u8]) -> Result<()> {
        self.bucket(bucket)?.put(key, value)?;
        self.commit_if_full(key.len() + value.len())
    }

    pub fn set(&mut self, slot: FixedKey, value: &[u8]) -> Result<()> {
        self.put(slot.bucket, slot.key, value)
    }

    pub fn delete(&mut self, bucket: EtcdBucket, key: &[u8]) -> Result<()> {
        self.bucket(bucket)?.delete(key)?;
        self.commit_if_full(key.len())
    }

    /// Commits, and returns all that has been written so far.
    pub fn committed_db(&mut self) -> Result<Arc<CommittedDb>> {
        self.commit()?;
        Ok(Arc::new(CommittedDb::of(self.db.read(), self.db.path())?))
    }

    pub fn offline_store(&mut self) -> Result<OfflineStore> {
        Ok(OfflineStore::new(self.committed_db()?, None)?)
    }

    /// Opens a bucket for writing. It begins a transaction and creates the bucket if need be.
    fn bucket(&mut self, bucket: EtcdBucket) -> Result<BucketMut<'_>> {
        let tx = match self.tx.take() {
            Some(tx) => tx,
            None => self.db.write()?,
        };
        Ok(self.tx.insert(tx).create_bucket_if_missing(bucket.name().as_bytes())?)
    }

    fn commit_if_full(&mut self, added_bytes: usize) -> Result<()> {
        self.batch_bytes += added_bytes;
        if self.batch_bytes >= BATCH_BYTES { self.commit() } else { Ok(()) }
    }

    fn commit(&mut self) -> Result<()> {
        self.batch_bytes = 0;
        if let Some(tx) = self.tx.take() {
            tx.commit()?;
        }
        Ok(())
    }
}
