//! The memory map and a prefetch hint. With `sigbus`, this is the only `unsafe` in the crate.
//!
//! A `&[u8]` promises that its bytes exist and do not change while it lives. The map as a whole
//! keeps neither promise: it reaches past the end of the file, and commits rewrite free pages under
//! it. So it is held as a raw pointer, and slices are made only of single nodes. For those:
//!
//! - **They exist.** [`Pages`](super::Pages), the only caller, stays below its snapshot's `end`,
//!   which the file covered when the snapshot was made, and this crate never shortens a file.
//! - **This process leaves them alone.** A commit writes only the metas, which are never read
//!   through the map, and pages that no live snapshot can reach. That rests on no page being
//!   reachable twice, or both reachable and free, which is checked before the first write. A slice
//!   borrows from its transaction, which keeps both the snapshot and the map alive. Hot copies,
//!   which do read free pages, use `pread`. The unverified branches of `get_immutable` may name any page, so
//!   it slices only those that the checksum table shows to be in use in its snapshot.
//! - **Other processes leave them alone** if they honour the file's `flock`, as every bbolt does.
//!   Without the lock there is no map. retcd shrinks a replaced file only once nobody has it open
//!   or mapped. Nothing can stop a process that ignores the lock; that
//!   is the assumption made by every program that maps a file, its own executable included.
//! - **The device may break either promise.** The kernel can drop a page and read it again, and then get
//!   other bytes or an error. After an error the process ends, unless there are checksums: then `sigbus` puts
//!   zeros in the page's place, so that it still exists. A page is verified each time that it is sliced,
//!   which leaves only the time for which that slice is held, when the page has just been used and is the
//!   last to be dropped.
//!
//! What the bytes say is never trusted: everything above this module is safe code, and decodes a length or an
//! offset into a value of its own before it checks and uses it.

#![allow(unsafe_code)]

use std::ops::Range;

use memmap2::{MmapOptions, MmapRaw};
use retcd_disk::{DiskError, File};

use super::sigbus::MapGuard;
use crate::Result;

/// The smallest map that is made. Reserving address space costs nothing, whereas each new map must fault its
/// pages in again.
const RESERVED_BYTES_MIN: u64 = 1 << 26;

const CACHE_LINE_BYTES: usize = 64;

pub(super) struct Map {
    /// This comes first so that it is dropped first, while the addresses are still ours.
    guard: Option<MapGuard>,
    raw: MmapRaw,
}

impl Map {
    /// Maps the first `bytes` of the file, with room to grow. Returns `None` if the file's disk cannot map
    /// files. If the pages are verified, a read error leaves zeros in the map and does not end the process.
    pub fn covering(file: &dyn File, bytes: u64, is_verified: bool) -> Result<Option<Map>> {
        let Some(os_file) = file.os_file() else { return Ok(None) };
        let reserved = bytes.saturating_mul(2).max(RESERVED_BYTES_MIN).try_into().unwrap_or(usize::MAX);
        let raw = MmapOptions::new().len(reserved).map_raw_read_only(os_file);
        let raw = raw.map_err(|cause| DiskError::io("map", file.path(), cause))?;
        // SAFETY: the guard is dropped before the map, and the module's comment says what zeros mean for it.
        let guard = is_verified.then(|| unsafe { MapGuard::new(&raw) });
        Ok(Some(Map { guard, raw }))
    }

    /// The offsets from the first to the last byte that a read error has replaced with zeros, if any has.
    pub fn unreadable(&self) -> Option<Range<u64>> {
        self.guard.as_ref()?.replaced()
    }

    #[inline]
    pub fn covers(&self, bytes: u64) -> bool {
        bytes <= self.raw.len() as u64
    }

    /// Prefetches the header of the page at `offset`, and as many elements as a typical leaf has.
    #[inline(always)]
    pub fn prefetch_head(&self, offset: u64) {
        let page = self.raw.as_ptr().wrapping_add(offset as usize);
        for line in 0..4 {
            prefetch(page.wrapping_add(line * CACHE_LINE_BYTES));
        }
    }

    /// Borrows bytes from the map. The range must belong to a node of a live snapshot.
    #[inline]
    pub fn slice(&self, offset: u64, len: usize) -> &[u8] {
        assert!(
            offset.checked_add(len as u64).is_some_and(|end| self.covers(end)),
            "a slice lies within the map"
        );
        // SAFETY: the range lies in the map, which outlives the slice. The module's comment argues
        // that the file holds these bytes and that they do not change.
        unsafe { std::slice::from_raw_parts(self.raw.as_ptr().add(offset as usize), len) }
    }
}

/// Starts to bring a byte into the processor's cache. In a large file a lookup spends its time
/// waiting for memory, and this lets those waits overlap.
#[inline(always)]
pub(crate) fn prefetch(byte: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: this is only a hint, which faults on no address, and every x86-64 processor has it.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(byte.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = byte;
}
