//! Allocates the pages of one commit and writes them, adjacent pages with one call.
//!
//! Pages come from the freelist or from the end of the file, so no page that the previous commit or a reader
//! can see is written.

use super::allocator::Freelist;
use crate::Result;
use crate::page::{PageId, PageRun};
use crate::store::CommitSnapshot;

/// How much is buffered before a write. It is small enough to stay in the processor's cache between encoding
/// and the kernel's copy.
const BUFFER_BYTES: usize = 1 << 18;

pub(super) struct PageWriter<'a> {
    pub freelist: &'a mut Freelist,
    pub high_water: PageId,
    /// The pages that were taken from `freelist` or added at the end of the file.
    pub allocated: Vec<PageRun>,
    /// The commit that the new one builds on.
    base: &'a CommitSnapshot,
    buffer: Vec<u8>,
    buffer_offset: u64,
}

impl<'a> PageWriter<'a> {
    pub fn new(base: &'a CommitSnapshot, freelist: &'a mut Freelist) -> PageWriter<'a> {
        let high_water = base.meta.high_water;
        PageWriter { freelist, high_water, allocated: Vec::new(), base, buffer: Vec::new(), buffer_offset: 0 }
    }

    /// Allocates enough adjacent pages for `bytes`. The caller must then write them, so that the file always
    /// covers the high-water mark.
    pub fn allocate(&mut self, bytes: usize) -> PageRun {
        let count = bytes.div_ceil(self.base.page_size()) as u64;
        let run = match self.freelist.take(count) {
            Some(run) => {
                assert!(
                    run.ids().end <= self.base.meta.high_water.0,
                    "free pages lie below the high-water mark"
                );
                run
            }
            None => {
                let run = PageRun { first: self.high_water, count };
                self.high_water = PageId(run.ids().end);
                run
            }
        };
        assert!(run.first >= PageId::FIRST_DATA, "a meta page is never allocated");
        self.allocated.push(run);
        run
    }

    /// Fills `run`, which has just been allocated, with what `encode` appends and then with zeros.
    pub fn write(&mut self, run: PageRun, encode: impl FnOnce(&mut Vec<u8>)) -> Result<()> {
        assert_eq!(self.allocated.last(), Some(&run), "a commit writes only the pages that it has allocated");
        let offset = self.base.meta.offset_of(run.first);
        if offset != self.buffer_offset + self.buffer.len() as u64 || self.buffer.len() >= BUFFER_BYTES {
            self.flush()?;
            self.buffer_offset = offset;
        }
        let end = self.buffer.len() + run.count as usize * self.base.page_size();
        encode(&mut self.buffer);
        assert!(self.buffer.len() <= end, "a node outgrew the pages allocated for it");
        self.buffer.resize(end, 0);
        Ok(())
    }

    pub fn flush(&mut self) -> Result<()> {
        if !self.buffer.is_empty() {
            assert!(self.buffer.len().is_multiple_of(self.base.page_size()), "only whole pages are written");
            self.write_buffer()?;
            if self.buffer.len() >= BUFFER_BYTES {
                self.base.file.start_writeback(self.buffer_offset, self.buffer.len() as u64);
            }
            self.buffer.clear();
        }
        Ok(())
    }

    /// Writes the buffered pages and notes their checksums. A page has none while it is being written, which
    /// tells a hot copy that it is free.
    fn write_buffer(&self) -> Result<()> {
        let page_size = self.base.page_size();
        let first = PageId(self.buffer_offset / page_size as u64);
        if let Some(checksums) = &self.base.checksums {
            checksums.forget(PageRun { first, count: (self.buffer.len() / page_size) as u64 });
        }
        self.base.file.write_all_at(&self.buffer, self.buffer_offset)?;
        if let Some(checksums) = &self.base.checksums {
            checksums.compute(first, &self.buffer);
        }
        Ok(())
    }

    /// Gives up the commit, and returns to the freelist the pages that were taken from it.
    pub fn abandon(self) {
        for run in self.allocated {
            if run.first < self.base.meta.high_water {
                self.freelist.give_back(run);
            }
        }
    }
}
