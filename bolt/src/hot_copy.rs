//! Hot copies: the bytes of a file that holds exactly one commit, read while later commits go on.
//!
//! A copy is read with `pread`, because it includes free pages, which a commit may be writing. With checksums
//! it holds no damaged byte: a page that does not match is an error if the commit uses it, and zeros
//! otherwise.

use crate::checksums::{NO_CHECKSUM, page_checksum};
use crate::page::PageId;
use crate::store::{CommitSnapshot, MISMATCH, UNREADABLE, is_device_error};
use crate::{PageChecksums, ReadTx, Result};

impl ReadTx {
    /// Reads part of a file that holds exactly this commit, as bbolt's hot backup would write it.
    /// Fills `buf` unless the copy ends first, and returns the count.
    ///
    /// Free pages are copied as they are at that moment, so they may differ between two reads. With
    /// checksums, each page is verified, and a free page that has no checksum or does not match it is copied
    /// as zeros.
    pub fn read_copy_at(&self, buf: &mut [u8], offset: u64) -> Result<usize> {
        self.require_whole_file()?;
        let CommitSnapshot { file, meta, .. } = &*self.pages.snapshot;
        let len = meta.size_bytes().saturating_sub(offset).min(buf.len() as u64) as usize;
        if len == 0 {
            return Ok(0);
        }
        let buf = &mut buf[..len];
        match self.checksums() {
            Some(checksums) => self.copy_verified(buf, offset, checksums)?,
            None => file.read_exact_at(buf, offset)?,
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

    /// Fills `buf` from `offset` on. Only whole pages can be verified, so one at either end that is wanted in
    /// part is read by itself.
    fn copy_verified(&self, buf: &mut [u8], offset: u64, checksums: &PageChecksums) -> Result<()> {
        let page_size = self.pages.snapshot.page_size();
        let mut filled = 0;
        while filled < buf.len() {
            let position = offset + filled as u64;
            let id = PageId(position / page_size as u64);
            let skipped = (position % page_size as u64) as usize;
            let rest = &mut buf[filled..];
            if skipped == 0 && rest.len() >= page_size {
                let len = rest.len() - rest.len() % page_size;
                self.copy_pages(&mut rest[..len], id, checksums)?;
                filled += len;
            } else {
                let mut page = vec![0; page_size];
                self.copy_pages(&mut page, id, checksums)?;
                let len = rest.len().min(page_size - skipped);
                rest[..len].copy_from_slice(&page[skipped..][..len]);
                filled += len;
            }
        }
        Ok(())
    }

    /// Fills `buf` with the pages from `first` on.
    fn copy_pages(&self, buf: &mut [u8], first: PageId, checksums: &PageChecksums) -> Result<()> {
        let snapshot = &self.pages.snapshot;
        let ids = (first.0..first.0 + (buf.len() / snapshot.page_size()) as u64).map(PageId);
        let checksums_before: Vec<_> = ids.map(|id| (id, checksums.get(id))).collect();
        let is_all_read = self.try_read(buf, first)?;
        for (page, (id, expected)) in buf.chunks_exact_mut(snapshot.page_size()).zip(checksums_before) {
            if expected == NO_CHECKSUM {
                page.fill(0);
                continue;
            }
            let is_read = is_all_read || self.try_read(page, id)?;
            if is_read && page_checksum(id, page) == expected {
                continue;
            }
            // If the checksum has changed during the read, a commit is rewriting the page, so it is free.
            let is_being_rewritten = checksums.get(id) != expected;
            if !is_being_rewritten && self.reaches(id, checksums)? {
                return Err(snapshot.note_damage(id, if is_read { MISMATCH } else { UNREADABLE }));
            }
            page.fill(0);
        }
        Ok(())
    }

    /// Reads the pages from `first` on, and returns false if the device cannot read them all.
    fn try_read(&self, buf: &mut [u8], first: PageId) -> Result<bool> {
        let CommitSnapshot { file, meta, .. } = &*self.pages.snapshot;
        match file.read_exact_at(buf, meta.offset_of(first)) {
            Ok(()) => Ok(true),
            Err(error) if is_device_error(&error) => Ok(false),
            Err(error) => Err(error.into()),
        }
    }

    /// Whether this commit uses the page. Finding out may take one walk of the file, which fails at any
    /// damage.
    fn reaches(&self, id: PageId, checksums: &PageChecksums) -> Result<bool> {
        let CommitSnapshot { meta, unreached, .. } = &*self.pages.snapshot;
        if checksums.is_surely_in_use(id, meta) {
            return Ok(true);
        }
        let ids = match unreached.get() {
            Some(ids) => ids,
            None => {
                let page_usage = self.page_usage()?;
                unreached.get_or_init(|| page_usage.unreached())
            }
        };
        Ok(ids.binary_search(&id).is_err())
    }
}
