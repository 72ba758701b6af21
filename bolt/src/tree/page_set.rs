//! A bitmap of page ids, with which walks and checks remember the pages that they have seen.

use crate::page::PageId;

/// A set of page ids below a bound, at one bit each.
#[derive(Default)]
pub(crate) struct PageSet {
    words: Vec<u64>,
}

impl PageSet {
    pub fn below(end: PageId) -> PageSet {
        PageSet { words: vec![0; end.0.div_ceil(64) as usize] }
    }

    /// Raises the bound to `end`, which is no lower than before.
    pub fn grow_to(&mut self, end: PageId) {
        self.words.resize(end.0.div_ceil(64) as usize, 0);
    }

    pub fn remove(&mut self, id: PageId) {
        self.words[(id.0 / 64) as usize] &= !(1 << (id.0 % 64));
    }

    /// Adds `id`, and returns whether it was new to the set.
    pub fn insert(&mut self, id: PageId) -> bool {
        let is_new = !self.contains(id);
        self.words[(id.0 / 64) as usize] |= 1 << (id.0 % 64);
        is_new
    }

    pub fn contains(&self, id: PageId) -> bool {
        self.words[(id.0 / 64) as usize] & (1 << (id.0 % 64)) != 0
    }
}
