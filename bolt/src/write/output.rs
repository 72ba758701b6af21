//! Places a commit's pages in the file, and writes adjacent ones with one call.

use super::allocator::Freelist;
use crate::Result;
use crate::page::{PageId, Run};
use crate::store::Snapshot;

/// Small enough to stay in the processor's cache between encoding and the kernel's copy.
const BUFFER_BYTES: usize = 1 << 18;

pub(super) struct Output<'a> {
    pub freelist: &'a mut Freelist,
    pub high_water: PageId,
    /// What was taken from `freelist` or added at the end of the file.
    pub allocated: Vec<Run>,
    base: &'a Snapshot,
    buffer: Vec<u8>,
    buffer_offset: u64,
}

impl<'a> Output<'a> {
    pub fn new(base: &'a Snapshot, freelist: &'a mut Freelist) -> Output<'a> {
        let high_water = base.meta.high_water;
        Output { freelist, high_water, allocated: Vec::new(), base, buffer: Vec::new(), buffer_offset: 0 }
    }

    /// The run must then be written, so that the file always covers the high-water mark.
    pub fn allocate(&mut self, bytes: usize) -> Run {
        let count = bytes.div_ceil(self.base.page_size()) as u64;
        let run = self.freelist.take(count).unwrap_or(Run { first: self.high_water, count });
        self.high_water = self.high_water.max(PageId(run.ids().end));
        self.allocated.push(run);
        run
    }

    /// Fills `run` with what `encode` appends, and zeros.
    pub fn write(&mut self, run: Run, encode: impl FnOnce(&mut Vec<u8>)) -> Result<()> {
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
            self.base.file.write_all_at(&self.buffer, self.buffer_offset)?;
            if self.buffer.len() >= BUFFER_BYTES {
                self.base.file.start_writeback(self.buffer_offset, self.buffer.len() as u64);
            }
            self.buffer.clear();
        }
        Ok(())
    }

    /// Gives back the free pages that were taken.
    pub fn abandon(self) {
        for run in self.allocated {
            if run.first < self.base.meta.high_water {
                self.freelist.give_back(run);
            }
        }
    }
}
