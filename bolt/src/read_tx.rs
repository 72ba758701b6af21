//! Read transactions. Each sees exactly one commit, whatever is committed while it is open.

use std::fmt;
use std::sync::Arc;

use crate::store::{CommitSnapshot, Pages};
use crate::tree::{Draft, NodeLink, TreeRoot, VisibleNodes};
use crate::{Bucket, BucketRoot, PageChecksums, Result};

/// The database as of one commit, for as long as this lives.
///
/// A read transaction blocks neither the writer nor other readers. But the pages that it can see are not
/// reused meanwhile, so under heavy writing a long-lived reader makes the file grow, by at most the size of
/// its commit. It keeps the file open and locked.
pub struct ReadTx {
    pub(crate) pages: Pages,
}

/// How much room a commit takes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Size {
    /// All pages up to the high-water mark. The file may be longer.
    pub total_bytes: u64,
    /// `total_bytes` without the pages that are free, or will be once their readers are gone.
    pub in_use_bytes: u64,
}

impl ReadTx {
    pub(crate) fn new(snapshot: Arc<CommitSnapshot>) -> ReadTx {
        ReadTx { pages: Pages::new(snapshot) }
    }

    /// Looks up a top-level bucket.
    pub fn bucket(&self, name: &[u8]) -> Result<Option<Bucket<'_>>> {
        self.root().bucket(name)
    }

    /// The bucket whose entries are the top-level buckets.
    pub fn root(&self) -> Bucket<'_> {
        let header = self.pages.snapshot.meta.root;
        let root = TreeRoot::Linked(NodeLink::Stored(header.root));
        Bucket { visible: self.visible(), root, sequence: header.sequence, open: None }
    }

    /// Enters a bucket again without looking up its name.
    ///
    /// # Panics
    ///
    /// If the token is not from a read transaction on the same commit.
    #[inline]
    pub fn bucket_at(&self, token: BucketRoot) -> Bucket<'_> {
        assert!(token.snapshot == Some(self.pages.snapshot.serial), "the token is from another transaction");
        Bucket { visible: self.visible(), root: token.root, sequence: token.sequence, open: None }
    }

    /// The commit's transaction id, which counts up by one.
    pub fn id(&self) -> u64 {
        self.pages.snapshot.meta.txid
    }

    /// The page size in bytes, which is fixed when the file is created.
    pub fn page_size(&self) -> u32 {
        self.pages.snapshot.meta.page_size
    }

    /// The size of all pages up to the high-water mark, which is how much
    /// [`read_copy_at`](Self::read_copy_at) yields.
    pub fn size_bytes(&self) -> u64 {
        self.pages.snapshot.meta.size_bytes()
    }

    /// What [`Db::size`](crate::Db::size) gave while this was the last commit.
    pub fn size(&self) -> Size {
        let count_free = || self.page_usage().map_or(0, |page_usage| page_usage.free.len() as u64);
        let unused_pages = *self.pages.snapshot.unused_pages.get_or_init(count_free);
        let unused_bytes = unused_pages * u64::from(self.page_size());
        Size { total_bytes: self.size_bytes(), in_use_bytes: self.size_bytes() - unused_bytes }
    }

    /// The checksums against which pages are verified. All transactions of a database share them.
    pub fn checksums(&self) -> Option<&PageChecksums> {
        self.pages.snapshot.checksums.as_deref()
    }

    #[inline]
    pub(crate) fn visible(&self) -> VisibleNodes<'_> {
        VisibleNodes { pages: &self.pages, draft: Draft::blank() }
    }
}

/// Another transaction on the same commit, without the pages that this one has kept.
impl Clone for ReadTx {
    fn clone(&self) -> ReadTx {
        ReadTx::new(Arc::clone(&self.pages.snapshot))
    }
}

impl fmt::Debug for ReadTx {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ReadTx").field("id", &self.id()).finish_non_exhaustive()
    }
}
