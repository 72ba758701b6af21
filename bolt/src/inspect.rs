//! Single pages, for tools that explain a file.

use std::borrow::Cow;

use crate::page::{BucketHeader, Header, Meta, Page, PageId, Place, freelist, read_at};
use crate::{Entry, ReadTx, Result};

/// A page with its overflow, as it is in the file. Nothing says that a tree refers to it.
pub struct StoredPage<'tx> {
    bytes: Cow<'tx, [u8]>,
    place: Place<'tx>,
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
    /// Here a bucket's value is its stored form. With it come its root page, 0 if inline, and its sequence.
    Leaf(Vec<(Entry<'a>, Option<(u64, u64)>)>),
    /// The ids of the free pages.
    Freelist(Vec<u64>),
}

impl ReadTx {
    /// Any page that begins with its own id. The two metas are read as they are now.
    pub fn page(&self, id: u64) -> Result<StoredPage<'_>> {
        let (snapshot, id) = (&self.pages.snapshot, PageId(id));
        let place = snapshot.place(id);
        if id >= PageId::FIRST_DATA {
            return Ok(StoredPage { bytes: self.pages.transient(id)?, place });
        }
        let mut bytes = vec![0; snapshot.page_size()];
        snapshot.file.read_exact_at(&mut bytes, place.offset)?;
        Ok(StoredPage { bytes: bytes.into(), place })
    }

    /// How many pages there are below the high-water mark. Fewer, if the file is cut short.
    pub fn pages_present(&self) -> u64 {
        self.pages.snapshot.end.0
    }

    /// Ascending. It walks the whole file, and fails at the first damage.
    pub fn free_pages(&self) -> Result<Vec<u64>> {
        Ok(self.page_usage()?.free.into_iter().map(|id| id.0).collect())
    }
}

impl StoredPage<'_> {
    /// From its header on.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Fails if the page is damaged.
    pub fn content(&self) -> Result<PageContent<'_>> {
        let StoredPage { bytes, place } = self;
        if place.page < PageId::FIRST_DATA {
            let meta =
                Meta::decode(bytes).map_err(|flaw| place.corrupt(format_args!("the meta page {flaw}")))?;
            return Ok(meta.content());
        }
        if read_at::<Header>(bytes, 0).is_some_and(|header| header.kind == Header::FREELIST) {
            return Ok(PageContent::Freelist(freelist::decode(bytes, *place)?.1.map(|id| id.0).collect()));
        }
        let page = Page::parse(bytes, *place)?;
        let child = |index| Ok((page.key(index)?, page.child(index).0));
        let entry = |index| {
            let entry: Entry = page.entry(index)?;
            let header = read_at::<BucketHeader>(entry.value, 0).filter(|_| entry.is_bucket);
            Ok((entry, header.map(|header| (header.root.0, header.sequence))))
        };
        match page.is_leaf() {
            true => (0..page.len()).map(entry).collect::<Result<_>>().map(PageContent::Leaf),
            false => (0..page.len()).map(child).collect::<Result<_>>().map(PageContent::Branch),
        }
    }
}
