//! Keeps the pages that a transaction has read with `pread`. A page stays at a fixed address until the
//! transaction ends, so keys and values can be borrowed from it as from a mapped page.

use std::sync::OnceLock;

use crate::Result;
use crate::page::PageId;

const GROUP_PAGES: usize = 256;

type LazyTable<T> = OnceLock<Box<[T]>>;

/// A two-level table by page id that is only ever added to. It allocates nothing until it is used.
#[derive(Default)]
pub(super) struct PageCache(LazyTable<LazyTable<OnceLock<Vec<u8>>>>);

impl PageCache {
    /// Returns the cached page, calling `read` if there is none yet. `id` must be below `end`, and `end` must
    /// be the same in every call.
    pub fn get_or_read(
        &self,
        id: PageId,
        end: PageId,
        read: impl FnOnce() -> Result<Vec<u8>>,
    ) -> Result<&[u8]> {
        let groups = self.0.get_or_init(|| vacant((end.0 as usize).div_ceil(GROUP_PAGES)));
        let group = groups[id.0 as usize / GROUP_PAGES].get_or_init(|| vacant(GROUP_PAGES));
        let slot = &group[id.0 as usize % GROUP_PAGES];
        if let Some(bytes) = slot.get() {
            return Ok(bytes);
        }
        let bytes = read()?;
        Ok(slot.get_or_init(|| bytes))
    }
}

fn vacant<T>(count: usize) -> Box<[OnceLock<T>]> {
    (0..count).map(|_| OnceLock::new()).collect()
}
