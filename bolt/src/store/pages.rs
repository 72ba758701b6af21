//! One transaction's access to the pages of its snapshot.
//!
//! A page is returned only if it carries the id that was asked for, and lies with all its overflow pages
//! among the snapshot's data pages. The soundness of the memory map depends on that check.
//!
//! With checksums, a page is verified each time that it is taken from the map or read from the file, because
//! the kernel may have read it from the device again. Its first page is verified before its header is
//! believed.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use super::cache::PageCache;
use super::map::Map;
use super::{CommitSnapshot, MISMATCH, UNREADABLE, is_device_error};
use crate::page::{HEADER_BYTES, Header, Page, PageId};
use crate::{Error, PageChecksums, Result};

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
            Some(map) => self.mapped(map, id, self.checksums())?,
            None => self.cache.get_or_read(id, self.snapshot.end, || self.read(id, self.checksums()))?,
        };
        Page::parse(bytes, self.snapshot.location(id))
    }

    /// Like [`Pages::node`] for an id that may come from a damaged branch, and without verifying a branch. It
    /// gives up, and notes no damage, if anything is amiss or if there is no map or no checksums.
    #[inline(always)]
    pub fn node_verified_if_leaf(&self, id: PageId) -> Option<Page<'_>> {
        let checksums = self.checksums()?;
        let map = self.snapshot.map.as_deref()?;
        let meta = &self.snapshot.meta;
        let offset = meta.offset_of(id);
        map.prefetch_head(offset);
        // A free page may be an old leaf that still matches its checksum, and may be rewritten at any time.
        if !self.holds(id) || !checksums.is_surely_in_use(id, meta) {
            return None;
        }
        let header: Header = bytemuck::pod_read_unaligned(map.slice(offset, HEADER_BYTES));
        let len = self.extent(id, bytemuck::bytes_of(&header)).ok()?;
        let mut overflow = (id.0 + 1..header.run().ids().end).map(PageId);
        if !overflow.all(|id| checksums.is_surely_in_use(id, meta)) {
            return None;
        }
        let page = Page::parse(map.slice(offset, len), self.snapshot.location(id)).ok()?;
        if page.is_leaf() && checksums.find_mismatch(id, page.bytes).is_some() {
            return None;
        }
        Some(page)
    }

    /// Reads a page with its overflow. The transaction keeps no copy, so a walk of the whole file takes
    /// bounded memory.
    pub fn read_uncached(&self, id: PageId) -> Result<Cow<'_, [u8]>> {
        self.read_with(id, self.checksums())
    }

    /// Like [`Pages::read_uncached`], but the page need not match its checksum or have one.
    pub fn read_unverified(&self, id: PageId) -> Result<Cow<'_, [u8]>> {
        self.read_with(id, None)
    }

    /// For a page that has just been copied, to be written under a fresh checksum. A read error could have
    /// turned it into zeros after it was verified.
    pub fn verify_again_after_read_error(&self, id: PageId) -> Result<()> {
        if self.unreadable().is_some() {
            self.read_uncached(id)?;
        }
        Ok(())
    }

    #[inline]
    fn read_with(&self, id: PageId, checksums: Option<&PageChecksums>) -> Result<Cow<'_, [u8]>> {
        self.require_in_file(id)?;
        match &self.snapshot.map {
            Some(map) => self.mapped(map, id, checksums).map(Cow::Borrowed),
            None => self.read(id, checksums).map(Cow::Owned),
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
    fn checksums(&self) -> Option<&PageChecksums> {
        self.snapshot.checksums.as_deref()
    }

    #[inline(always)]
    fn mapped<'a>(&self, map: &'a Map, id: PageId, checksums: Option<&PageChecksums>) -> Result<&'a [u8]> {
        let offset = self.snapshot.meta.offset_of(id);
        map.prefetch_head(offset);
        if let Some(checksums) = checksums {
            return self.mapped_and_verified(map, id, checksums);
        }
        let len = self.extent(id, map.slice(offset, HEADER_BYTES))?;
        Ok(map.slice(offset, len))
    }

    // This is not inlined, so that it adds nothing to the lookups of a database without checksums.
    #[inline(never)]
    fn mapped_and_verified<'a>(
        &self,
        map: &'a Map,
        id: PageId,
        checksums: &PageChecksums,
    ) -> Result<&'a [u8]> {
        let offset = self.snapshot.meta.offset_of(id);
        let first = map.slice(offset, self.snapshot.page_size());
        self.verify(id, first, checksums)?;
        let bytes = map.slice(offset, self.extent(id, &first[..HEADER_BYTES])?);
        self.verify(PageId(id.0 + 1), &bytes[first.len()..], checksums)?;
        Ok(bytes)
    }

    fn read(&self, id: PageId, checksums: Option<&PageChecksums>) -> Result<Vec<u8>> {
        // These were verified as they were copied.
        if let Some(bytes) = self.snapshot.copies.get().and_then(|copies| copies.get(id)) {
            return Ok(bytes.to_vec());
        }
        let page_size = self.snapshot.page_size();
        let mut bytes = vec![0; page_size];
        self.read_into(&mut bytes, id, checksums)?;
        let len = self.extent(id, &bytes[..HEADER_BYTES])?;
        if len > page_size {
            bytes.resize(len, 0);
            self.read_into(&mut bytes[page_size..], PageId(id.0 + 1), checksums)?;
        }
        Ok(bytes)
    }

    /// Fills `buf` with the pages from `first` on.
    fn read_into(&self, buf: &mut [u8], first: PageId, checksums: Option<&PageChecksums>) -> Result<()> {
        let location = self.snapshot.location(first);
        match (self.snapshot.file.read_exact_at(buf, location.offset), checksums) {
            (Ok(()), Some(checksums)) => self.verify(first, buf, checksums),
            (Ok(()), None) => Ok(()),
            (Err(error), _) if !is_device_error(&error) => Err(error.into()),
            (Err(_), Some(_)) => Err(self.snapshot.note_damage(first, UNREADABLE)),
            (Err(_), None) => Err(location.corrupt(UNREADABLE)),
        }
    }

    /// Verifies `bytes`, which are the pages from `first` on.
    #[inline(always)]
    fn verify(&self, first: PageId, bytes: &[u8], checksums: &PageChecksums) -> Result<()> {
        match checksums.find_mismatch(first, bytes) {
            Some(id) => Err(self.mismatch(id)),
            None => Ok(()),
        }
    }

    #[cold]
    fn mismatch(&self, id: PageId) -> Error {
        let start = self.snapshot.meta.offset_of(id);
        let end = start + self.snapshot.page_size() as u64;
        let is_unreadable = self.unreadable().is_some_and(|bytes| bytes.start < end && start < bytes.end);
        self.snapshot.note_damage(id, if is_unreadable { UNREADABLE } else { MISMATCH })
    }

    fn unreadable(&self) -> Option<Range<u64>> {
        self.snapshot.map.as_deref()?.unreadable()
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
