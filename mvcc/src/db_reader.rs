//! Reads etcd's buckets through one bolt read transaction. A row that does not parse is reported with its
//! bucket and its position in the file.

use std::path::{Path, PathBuf};

use retcd_bolt::{BucketMut, BucketRoot, Db, PageChecksums, ReadTx, WriteTx};
use retcd_formats::hash::{self, RowHasher};
use retcd_formats::schema::{EtcdBucket, FixedKey};
use retcd_formats::{FormatError, RowKey};

use crate::{Result, StoreFault};

/// How full etcd fills the pages of the `key` bucket, and those of every bucket in a defragmentation.
pub const FILL_PERCENT: f64 = 0.9;

/// The db as of one commit. A missing bucket reads as an empty one.
#[derive(Clone)]
pub struct DbReader {
    tx: ReadTx,
    path: PathBuf,
    keys: Option<BucketRoot>,
}

impl DbReader {
    pub fn new(db: &Db) -> Result<DbReader, StoreFault> {
        DbReader::of(db.read(), db.path())
    }

    /// `path` is that of the file which `tx` reads, for error messages.
    pub fn of(tx: ReadTx, path: &Path) -> Result<DbReader, StoreFault> {
        let keys = tx.bucket(EtcdBucket::Key.name().as_bytes())?.map(|bucket| bucket.root_token());
        Ok(DbReader { tx, path: path.to_owned(), keys })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn size_bytes(&self) -> u64 {
        self.tx.size_bytes()
    }

    pub fn in_use_bytes(&self) -> u64 {
        self.tx.size().in_use_bytes
    }

    /// The checksums against which pages are verified, if the db has any.
    pub fn checksums(&self) -> Option<&PageChecksums> {
        self.tx.checksums()
    }

    /// Describes the first of the pages that have failed verification, in any use of the db.
    pub fn damage(&self) -> Option<String> {
        let checksums = self.checksums().filter(|checksums| checksums.has_damage())?;
        let problem = checksums.known_damage().into_iter().next()?;
        Some(format!("{}: {problem}", self.path.display()))
    }

    pub fn tx(&self) -> &ReadTx {
        &self.tx
    }

    pub fn into_tx(self) -> ReadTx {
        self.tx
    }

    pub fn has(&self, bucket: EtcdBucket) -> Result<bool, StoreFault> {
        Ok(self.bucket(bucket)?.is_some())
    }

    /// Whether the db has buckets that etcd does not create.
    pub fn has_foreign_buckets(&self) -> Result<bool, StoreFault> {
        let mut found = false;
        for entry in self.tx.root().iter() {
            found = found || EtcdBucket::named(entry?.key).is_none();
        }
        Ok(found)
    }

    pub fn get<T>(
        &self,
        slot: FixedKey,
        parse: impl FnOnce(&[u8]) -> Result<T, FormatError>,
    ) -> Result<Option<T>, StoreFault> {
        let Some(bucket) = self.bucket(slot.bucket)? else { return Ok(None) };
        let Some(value) = bucket.get(slot.key)? else { return Ok(None) };
        let parsed = parse(value).map_err(|cause| self.bad_row(slot.bucket, slot.key, cause))?;
        Ok(Some(parsed))
    }

    /// Every row of a bucket, in order.
    pub fn rows<T>(
        &self,
        bucket: EtcdBucket,
        mut parse: impl FnMut(&[u8], &[u8]) -> Result<T, FormatError>,
    ) -> Result<Vec<T>, StoreFault> {
        let entries = self.bucket(bucket)?.into_iter().flat_map(|bucket| bucket.iter());
        entries
            .map(|entry| {
                let entry = entry?;
                parse(entry.key, entry.value).map_err(|cause| self.bad_row(bucket, entry.key, cause))
            })
            .collect()
    }

    /// The answer to the Hash RPC: a hash of every bucket, including those that etcd does not create.
    pub fn hash(&self) -> Result<u32, StoreFault> {
        let mut hasher = RowHasher::default();
        for name in self.tx.root().iter() {
            let name = name?.key;
            hasher.bucket(name);
            for entry in self.tx.bucket(name)?.into_iter().flat_map(|bucket| bucket.iter()) {
                let entry = entry?;
                if !hash::is_local_row(name, entry.key) {
                    hasher.row(entry.key, entry.value);
                }
            }
        }
        Ok(hasher.finish())
    }

    /// The value of one row of the `key` bucket. A row is never rewritten, so only its leaf need be verified.
    #[inline]
    pub(crate) fn encoded_row(&self, key: RowKey) -> Result<Option<&[u8]>, StoreFault> {
        let Some(keys) = self.keys() else { return Ok(None) };
        Ok(keys.get_immutable(&key.encode())?)
    }

    pub(crate) fn keys(&self) -> Option<retcd_bolt::Bucket<'_>> {
        self.keys.map(|root| self.tx.bucket_at(root))
    }

    /// The error for a row that does not parse.
    pub fn bad_row(&self, bucket: EtcdBucket, key: &[u8], cause: FormatError) -> StoreFault {
        let offset = self.locate(bucket, key).unwrap_or(0);
        StoreFault::BadRow { path: self.path.clone(), offset, bucket: bucket.name(), cause }
    }

    /// The byte offset of a row in the file, for an error message.
    pub fn locate(&self, bucket: EtcdBucket, key: &[u8]) -> Option<u64> {
        self.bucket(bucket).ok()??.locate(key).ok()?
    }

    fn bucket(&self, bucket: EtcdBucket) -> Result<Option<retcd_bolt::Bucket<'_>>, StoreFault> {
        Ok(self.tx.bucket(bucket.name().as_bytes())?)
    }
}

/// Opens a bucket for writing, and creates it if it is missing.
pub(crate) fn bucket(tx: &mut WriteTx, bucket: EtcdBucket) -> Result<BucketMut<'_>, StoreFault> {
    Ok(tx.create_bucket_if_missing(bucket.name().as_bytes())?)
}
