//! Finds the pages of one commit in the file.
//!
//! A [`CommitSnapshot`] stands for a commit, and is shared by all the transactions that see it. Each
//! transaction reads the snapshot's pages through a [`Pages`] of its own, from the memory map or with
//! `pread`.

mod cache;
mod copies;
pub(crate) mod file;
mod map;
mod pages;
mod renamable;
mod sigbus;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use retcd_disk::{DiskError, File};

use self::copies::PageCopies;
pub(crate) use self::file::MetaPages;
use self::map::Map;
pub(crate) use self::map::prefetch;
pub(crate) use self::pages::Pages;
pub(crate) use self::renamable::RenamableFile;
use crate::page::{FileLocation, Meta, PageId};
use crate::{Error, PageChecksums, Result, Source};

/// What a [`Problem`](crate::Problem) says of a page that was read, but is not what was written.
pub(crate) const MISMATCH: &str = "the page does not match its checksum";
/// What it says of a page that could not be read.
pub(crate) const UNREADABLE: &str = "the device could not read the page";

/// One commit. Its pages are not reused while anyone but the writer holds it.
pub(crate) struct CommitSnapshot {
    pub file: Arc<dyn File>,
    pub meta: Meta,
    /// The first page that cannot be read: the high-water mark, or the end of a file that was cut short of
    /// it.
    pub end: PageId,
    /// How many pages are free, or will be once their readers are gone. A read-only database counts them only
    /// when asked.
    pub unused_pages: OnceLock<u64>,
    /// The data pages that this commit does not reach, ascending, once a hot copy has had to find out.
    pub unreached: OnceLock<Vec<PageId>>,
    pub checksums: Option<Arc<PageChecksums>>,
    /// Tells this snapshot from every other in the process. Never written to the file.
    pub serial: u64,
    map: Option<Arc<Map>>,
    copies: OnceLock<PageCopies>,
}

impl CommitSnapshot {
    /// The commit that `meta` describes.
    pub fn at(
        file: Arc<dyn File>,
        meta: Meta,
        source: Source,
        checksums: Option<Arc<PageChecksums>>,
    ) -> Result<CommitSnapshot> {
        let end = meta.high_water.min(PageId(file.size()? / u64::from(meta.page_size)));
        let map = match source {
            Source::Map => Map::covering(&*file, meta.offset_of(end), checksums.is_some())?.map(Arc::new),
            Source::Pread => None,
        };
        Ok(CommitSnapshot::new(file, meta, end, map, checksums))
    }

    /// Copies the pages that commits replace most often, for a reader that has not locked the file.
    pub fn copy_busy_pages(self: &Arc<Self>) {
        let copies = PageCopies::copy_from(&Pages::new(Arc::clone(self)));
        self.copies.get_or_init(|| copies);
    }

    /// The next commit, whose pages are in the file. If they outgrew the map, or a read error has left zeros
    /// in it, the commit gets a new one. Readers of earlier commits keep theirs.
    pub fn successor(&self, meta: Meta) -> Result<CommitSnapshot> {
        let checksums = self.checksums.clone();
        let has_read_error = self.require_no_read_error().is_err();
        let map = match &self.map {
            Some(map) if has_read_error || !map.covers(meta.size_bytes()) => {
                Map::covering(&*self.file, meta.size_bytes(), checksums.is_some())?.map(Arc::new)
            }
            map => map.clone(),
        };
        Ok(CommitSnapshot::new(self.file.clone(), meta, meta.high_water, map, checksums))
    }

    fn new(
        file: Arc<dyn File>,
        meta: Meta,
        end: PageId,
        map: Option<Arc<Map>>,
        checksums: Option<Arc<PageChecksums>>,
    ) -> CommitSnapshot {
        CommitSnapshot {
            file,
            meta,
            end,
            unused_pages: OnceLock::new(),
            unreached: OnceLock::new(),
            checksums,
            serial: next_serial(),
            map,
            copies: OnceLock::new(),
        }
    }

    #[inline]
    pub fn page_size(&self) -> usize {
        self.meta.page_size as usize
    }

    #[inline]
    pub fn location(&self, page: PageId) -> FileLocation<'_> {
        FileLocation { file: &*self.file, page, offset: self.meta.offset_of(page) }
    }

    /// The error for a page in use that has failed verification. It also notes the page as known damage.
    #[cold]
    pub fn note_damage(&self, page: PageId, what: &str) -> Error {
        let location = self.location(page);
        if let Some(checksums) = &self.checksums {
            checksums.note_damage(location.problem(what));
        }
        location.corrupt(what)
    }

    /// Fails, and notes the damage, if a read error has left zeros anywhere in the map.
    pub fn require_no_read_error(&self) -> Result<()> {
        match self.map.as_deref().and_then(Map::unreadable) {
            Some(bytes) => Err(self.note_damage(PageId(bytes.start / self.page_size() as u64), UNREADABLE)),
            None => Ok(()),
        }
    }
}

/// Whether the device has failed to read what it stores, which is damage. Other errors say nothing of the
/// file.
pub(crate) fn is_device_error(error: &DiskError) -> bool {
    matches!(error, DiskError::Io { cause, .. } if cause.raw_os_error() == Some(libc::EIO))
}

fn next_serial() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}
