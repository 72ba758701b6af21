//! Reads and decodes single pages, whether or not a tree refers to them, for the tools that explain a file.

use std::borrow::Cow;

use crate::page::{BucketHeader, FileLocation, Header, Meta, Page, PageId, freelist, read_at};
use crate::{Entry, ReadTx, Result};

/// A page with its overflow, as it is in the file. Nothing says that a tree refers to it.
pub struct StoredPage<'tx> {
    bytes: Cow<'tx, [u8]>,
    location: FileLocation<'tx>,
}

/// The four kinds of page that the format has.
#[derive(Debug, PartialEq, Eq)]
pub enum PageContent<'a> {
    /// The record of a commit. Pages 0 and 1 hold the last two.
    #[expect(missing_docs, reason = "these are the format's own fields")]
    Meta {
        version: u32,
        page_size: u32,
        flags: u32,
        root: u64,
        freelist: Option<u64>,
        high_water: u64,
        txid: u64,
        checksum: u64,
    },
    /// Each child's first key and page.
    Branch(Vec<(&'a [u8], u64)>),
    /// Each element. For a nested bucket the value is its stored form, and the pair beside it holds the
    /// bucket's root page (0 if it is inline) and its sequence.
    Leaf(Vec<(Entry<'a>, Option<(u64, u64)>)>),
    /// The ids of the free pages.
    Freelist(Vec<u64>),
}

impl ReadTx {
    /// Reads any page that begins with its own id, without verifying its checksum. The two metas are read as
    /// they are in the file now, so they may be newer than this transaction.
    pub fn page(&self, id: u64) -> Result<StoredPage<'_>> {
        let snapshot = &self.pages.snapshot;
        let id = PageId(id);
        let location = snapshot.location(id);
        if id >= PageId::FIRST_DATA {
            return Ok(StoredPage { bytes: self.pages.read_unverified(id)?, location });
        }
        let mut bytes = vec![0; snapshot.page_size()];
        snapshot.file.read_exact_at(&mut bytes, location.offset)?;
        Ok(StoredPage { bytes: bytes.into(), location })
    }

    /// How many pages there are below the high-water mark. Fewer, if the file is cut short.
    pub fn pages_present(&self) -> u64 {
        self.pages.snapshot.end.0
    }

    /// The ids of the free pages, ascending. This walks the whole file, and fails at the first damage.
    pub fn free_pages(&self) -> Result<Vec<u64>> {
        Ok(self.page_usage()?.free.into_iter().map(|id| id.0).collect())
    }
}

impl StoredPage<'_> {
    /// The bytes of the page and its overflow pages, from the header on.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Decodes the page. Fails if it is damaged.
    pub fn content(&self) -> Result<PageContent<'_>> {
        let StoredPage { bytes, location } = self;
        if location.page < PageId::FIRST_DATA {
            let meta =
                Meta::decode(bytes).map_err(|flaw| location.corrupt(format_args!("the meta page {flaw}")))?;
            return Ok(PageContent::Meta {
                version: meta.version,
                page_size: meta.page_size,
                flags: meta.flags,
                root: meta.root.root.0,
                freelist: meta.freelist().map(|id| id.0),
                high_water: meta.high_water.0,
                txid: meta.txid,
                checksum: meta.checksum(),
            });
        }
        if read_at::<Header>(bytes, 0).is_some_and(|header| header.kind == Header::FREELIST) {
            let (_, ids) = freelist::decode(bytes, *location)?;
            return Ok(PageContent::Freelist(ids.map(|id| id.0).collect()));
        }
        let page = Page::parse(bytes, *location)?;
        if !page.is_leaf() {
            let mut children = Vec::new();
            for index in 0..page.len() {
                children.push((page.key(index)?, page.child(index).0));
            }
            return Ok(PageContent::Branch(children));
        }
        let mut entries = Vec::new();
        for index in 0..page.len() {
            let entry = page.entry(index)?;
            let header = if entry.is_bucket { read_at::<BucketHeader>(entry.value, 0) } else { None };
            entries.push((entry, header.map(|header| (header.root.0, header.sequence))));
        }
        Ok(PageContent::Leaf(entries))
    }
}
