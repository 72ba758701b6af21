//! One transaction's access to the pages of its snapshot.
//!
//! A page is returned only if it carries the id that was asked for, and lies with all its overflow pages
//! among the snapshot's data pages. The soundness of the memory map depends on that check.

use std::borrow::Cow;
use std::sync::Arc;

use super::CommitSnapshot;
use super::cache::PageCache;
use super::map::Map;
use crate::page::{HEADER_BYTES, Header, Page, PageId};
use crate::{Error, Result};

pub(crate) struct Pages {
    pub snapshot: Arc<CommitSnapshot>,
    cache: PageCache,
}

impl Pages {
    pub fn new(snapshot: Arc<CommitSnapshot>) -> Pages {
        Pages { snapshot, cache: PageCache::default() }
    }

    /// Reads a branch or leaf, which stays in memory until the transaction ends.
    #[inline(always)]
    pub fn node(&self, id: PageId) -> Result<Page<'_>> {
        self.require_in_file(id)?;
        let bytes = match &self.snapshot.map {
            Some(map) => self.mapped(map, id)?,
            None => self.cache.get_or_read(id, self.snapshot.end, || self.read(id))?,
        };
        Page::parse(bytes, self.snapshot.location(id))
    }

    /// Reads a page with its overflow. The transaction keeps no copy, so a walk of the whole file takes
    /// bounded memory.
    pub fn read_uncached(&self, id: PageId) -> Result<Cow<'_, [u8]>> {
        self.require_in_file(id)?;
        match &self.snapshot.map {
            Some(map) => self.mapped(map, id).map(Cow::Borrowed),
            None => self.read(id).map(Cow::Owned),
        }
    }

    /// Prefetches a page that will be read soon. The id need not be valid.
    #[inline]
    pub fn prefetch(&self, id: PageId) {
        if let Some(map) = &self.snapshot.map {
            map.prefetch_head(self.snapshot.meta.offset_of(id));
        }
    }

    /// Whether `id` is one of the snapshot's data pages.
    #[inline]
    pub fn holds(&self, id: PageId) -> bool {
        (PageId::FIRST_DATA..self.snapshot.end).contains(&id)
    }

    #[inline(always)]
    fn mapped<'a>(&self, map: &'a Map, id: PageId) -> Result<&'a [u8]> {
        let offset = self.snapshot.meta.offset_of(id);
        map.prefetch_head(offset);
        let len = self.extent(id, map.slice(offset, HEADER_BYTES))?;
        Ok(map.slice(offset, len))
    }

    fn read(&self, id: PageId) -> Result<Vec<u8>> {
        let CommitSnapshot { file, meta, copies, .. } = &*self.snapshot;
        if let Some(bytes) = copies.get().and_then(|copies| copies.get(id)) {
            return Ok(bytes.to_vec());
        }
        let offset = meta.offset_of(id);
        let page_size = self.snapshot.page_size();
        let mut bytes = vec![0; page_size];
        file.read_exact_at(&mut bytes, offset)?;
        let len = self.extent(id, &bytes[..HEADER_BYTES])?;
        if len > page_size {
            bytes.resize(len, 0);
            file.read_exact_at(&mut bytes[page_size..], offset + page_size as u64)?;
        }
        Ok(bytes)
    }

    /// Checks the header of page `id`, and returns how many bytes the page takes with its overflow.
    #[inline(always)]
    fn extent(&self, id: PageId, header: &[u8]) -> Result<usize> {
        let run = bytemuck::pod_read_unaligned::<Header>(header).run();
        if run.first != id || run.count > self.snapshot.end.0 - id.0 {
            return Err(self.bad_header(id, header));
        }
        Ok(run.count as usize * self.snapshot.page_size())
    }

    #[inline(always)]
    fn require_in_file(&self, id: PageId) -> Result<()> {
        if self.holds(id) {
            return Ok(());
        }
        let location = self.snapshot.location(id);
        Err(location.corrupt("the tree refers to this page, which is not among the file's data pages"))
    }

    #[cold]
    fn bad_header(&self, id: PageId, bytes: &[u8]) -> Error {
        let header: Header = bytemuck::pod_read_unaligned(bytes);
        self.snapshot.location(id).corrupt(if bytes == [0; HEADER_BYTES] {
            "a page in use begins with zeros".to_owned()
        } else if header.id != id {
            format!("the page calls itself page {}", header.id.0)
        } else {
            format!("the page's {} overflow pages run past the last page", header.overflow)
        })
    }
}
