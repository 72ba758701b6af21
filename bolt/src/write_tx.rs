//! Write transactions. A transaction collects its changes in a draft, and nothing reaches the file before the
//! commit.

use std::fmt;
use std::sync::Arc;

use crate::store::{CommitSnapshot, Pages};
use crate::tree::{BucketId, Draft};
use crate::write::{Durability, Editor, WriterState};
use crate::{Bucket, BucketMut, ChecksumFile, Db, Result};

/// The one transaction that may change the database. Its changes stay in memory until
/// [`commit`](WriteTx::commit), and dropping it forgets them.
pub struct WriteTx {
    db: Db,
    pages: Pages,
    draft: Draft,
    /// `None` once a commit has failed in a way that rules out another.
    writer: Option<Box<WriterState>>,
}

impl WriteTx {
    pub(crate) fn new(db: Db, snapshot: Arc<CommitSnapshot>, mut writer: Box<WriterState>) -> WriteTx {
        let draft = Draft::new(snapshot.meta.root, std::mem::take(&mut writer.spare_arena));
        WriteTx { db, pages: Pages::new(snapshot), draft, writer: Some(writer) }
    }

    /// Looks up a top-level bucket.
    pub fn bucket(&mut self, name: &[u8]) -> Result<Option<BucketMut<'_>>> {
        self.root_mut().into_bucket(name)
    }

    /// Creates a top-level bucket. Fails if it exists.
    pub fn create_bucket(&mut self, name: &[u8]) -> Result<BucketMut<'_>> {
        self.root_mut().into_new_bucket(name)
    }

    /// Returns a top-level bucket, creating it if it does not exist.
    pub fn create_bucket_if_missing(&mut self, name: &[u8]) -> Result<BucketMut<'_>> {
        self.root_mut().into_bucket_if_missing(name)
    }

    /// Deletes a bucket with all that is in it, and says whether it existed.
    pub fn delete_bucket(&mut self, name: &[u8]) -> Result<bool> {
        self.root_mut().delete_bucket(name)
    }

    /// The bucket whose entries are the top-level buckets, with the changes made so far.
    pub fn root(&self) -> Bucket<'_> {
        self.draft.view(&self.pages, BucketId::ROOT)
    }

    /// Makes the changes durable, then visible to new readers.
    ///
    /// If pages cannot be written, as on a full disk, nothing has changed and a later commit may
    /// succeed. After a failure from the first sync on, only opening the file again tells whether
    /// the commit happened, and until then writing fails with [`Error::Poisoned`](crate::Error::Poisoned).
    pub fn commit(self) -> Result<()> {
        self.finish(Durability::Synced)
    }

    /// Makes the changes visible without waiting for the disk, for filling a new file.
    ///
    /// Until a later [`commit`](WriteTx::commit) returns, a power cut may damage **all** of the file.
    pub fn commit_unsynced(self) -> Result<()> {
        self.finish(Durability::Unsynced)
    }

    fn finish(mut self, durability: Durability) -> Result<()> {
        // While the writer is out of `self`, an early return or a panic poisons the database.
        let mut writer = self.writer.take().expect("only a commit takes the writer");
        let written = match writer.write_pages(&self.pages, &mut self.draft) {
            Ok(written) => written,
            Err(error) => {
                // No meta refers to the pages that were written, so a later commit may still succeed.
                self.writer = Some(writer);
                return Err(error);
            }
        };
        let snapshot = writer.write_meta(&self.pages.snapshot, written, durability)?;
        self.db.publish(snapshot);
        self.writer = Some(writer);
        Ok(())
    }

    pub(crate) fn keep_checksums_in(&mut self, file: ChecksumFile) {
        let writer = self.writer.as_mut().expect("only a commit takes the writer");
        writer.keep_checksums_in(file, &self.pages.snapshot);
    }

    pub(crate) fn root_mut(&mut self) -> BucketMut<'_> {
        BucketMut(Editor { pages: &self.pages, draft: &mut self.draft, bucket: BucketId::ROOT })
    }

    /// Roughly the memory that the changes take.
    pub(crate) fn draft_bytes(&self) -> usize {
        self.draft.arena.len()
    }
}

impl Drop for WriteTx {
    fn drop(&mut self) {
        if let Some(writer) = &mut self.writer {
            writer.spare_arena = std::mem::take(&mut self.draft.arena).recycled();
        }
        self.db.return_writer(self.writer.take());
    }
}

impl fmt::Debug for WriteTx {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WriteTx").field("db", &self.db).finish_non_exhaustive()
    }
}
