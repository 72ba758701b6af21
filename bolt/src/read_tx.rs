//! Read transactions. Each sees exactly one commit, whatever is committed while it is open.

use std::fmt;
use std::sync::Arc;

use crate::page::PageId;
use crate::store::{CommitSnapshot, Pages};
use crate::tree::{Draft, NodeLink, TreeRoot, VisibleNodes};
use crate::{Bucket, BucketRoot, Result};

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

    /// Reads part of a file that holds exactly this commit, as bbolt's hot backup would write it.
    /// Fills `buf` unless the copy ends first, and returns the count.
    ///
    /// Free pages are copied as they are at that moment, so they may differ between two reads.
    pub fn read_copy_at(&self, buf: &mut [u8], offset: u64) -> Result<usize> {
        self.require_whole_file()?;
        let CommitSnapshot { file, meta, .. } = &*self.pages.snapshot;
        let len = meta.size_bytes().saturating_sub(offset).min(buf.len() as u64) as usize;
        let buf = &mut buf[..len];
        if len > 0 {
            file.read_exact_at(buf, offset)?;
        }
        if offset < meta.offset_of(PageId::FIRST_DATA) {
            // The file's own metas may describe later commits by now, so the copy gets this commit's.
            let mut metas = Vec::new();
            meta.encode(PageId(0), &mut metas);
            meta.with_txid(meta.txid.saturating_sub(1)).encode(PageId(1), &mut metas);
            let metas = &metas[offset as usize..];
            let overlap = metas.len().min(len);
            buf[..overlap].copy_from_slice(&metas[..overlap]);
        }
        Ok(len)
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
