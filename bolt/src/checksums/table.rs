//! A table by page id that one writer changes while any number of readers read it, all without locks.
//!
//! It grows by segments, each twice as long as the one before, so no entry ever moves. Relaxed ordering is
//! enough: the entries that a reader relies on were set before its snapshot was published, under a mutex.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::page::PageId;

/// The first segment has 2 to this power entries.
const FIRST_SEGMENT_BITS: u32 = 8;
const SEGMENTS: usize = (u64::BITS - FIRST_SEGMENT_BITS) as usize;

pub(super) struct PageTable {
    segments: [OnceLock<Box<[AtomicU64]>>; SEGMENTS],
}

/// What is known of one page. Both fields are 0 until the entry is set.
#[derive(Clone, Copy, Default)]
pub(super) struct PageTableEntry {
    pub checksum: u32,
    /// If the newest commit uses the page: the number of the commit that wrote it. Otherwise 0.
    pub in_use_since: u32,
}

impl PageTable {
    pub fn new() -> PageTable {
        PageTable { segments: [const { OnceLock::new() }; SEGMENTS] }
    }

    #[inline]
    pub fn get(&self, id: PageId) -> PageTableEntry {
        let (segment, index) = position(id);
        let Some(entries) = self.segments[segment].get() else { return PageTableEntry::default() };
        let word = entries[index].load(Ordering::Relaxed);
        PageTableEntry { checksum: word as u32, in_use_since: (word >> 32) as u32 }
    }

    /// The page must lie within the file or just past its end, since the table grows to hold it.
    pub fn set(&self, id: PageId, entry: PageTableEntry) {
        let (segment, index) = position(id);
        let len = (1u64 << FIRST_SEGMENT_BITS) << segment;
        let entries = self.segments[segment].get_or_init(|| (0..len).map(|_| AtomicU64::new(0)).collect());
        let word = (u64::from(entry.in_use_since) << 32) | u64::from(entry.checksum);
        entries[index].store(word, Ordering::Relaxed);
    }
}

/// The segment that holds a page's entry, and the entry's index in it.
#[inline]
fn position(id: PageId) -> (usize, usize) {
    let number = id.0.saturating_add(1 << FIRST_SEGMENT_BITS);
    let power = number.ilog2();
    ((power - FIRST_SEGMENT_BITS) as usize, (number - (1u64 << power)) as usize)
}
