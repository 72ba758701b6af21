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

use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use retcd_disk::File;

use self::copies::PageCopies;
use self::map::Map;
pub(crate) use self::map::prefetch;
pub(crate) use self::pages::Pages;
use crate::page::{FileLocation, Meta, PageId};
use crate::{Result, Source};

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
    /// Tells this snapshot from every other in the process. Never written to the file.
    pub serial: u64,
    /// The file's path, kept here to spare every page access a virtual call.
    path: Arc<Path>,
    map: Option<Arc<Map>>,
    copies: OnceLock<PageCopies>,
}

impl CommitSnapshot {
    /// The newest commit in the file.
    pub fn open(file: Arc<dyn File>, source: Source) -> Result<CommitSnapshot> {
        let meta = file::newest_meta(&*file)?;
        CommitSnapshot::at(file, meta, source)
    }

    /// The commit that `meta` describes.
    pub fn at(file: Arc<dyn File>, meta: Meta, source: Source) -> Result<CommitSnapshot> {
        let end = meta.high_water.min(PageId(file.size()? / u64::from(meta.page_size)));
        let map = match source {
            Source::Map => Map::covering(&*file, meta.offset_of(end))?.map(Arc::new),
            Source::Pread => None,
        };
        let path = file.path().into();
        Ok(CommitSnapshot::new(file, path, meta, end, map))
    }

    /// Copies the pages that commits replace most often, for a reader that has not locked the file.
    pub fn copy_busy_pages(self: &Arc<Self>) {
        let copies = PageCopies::copy_from(&Pages::new(Arc::clone(self)));
        self.copies.get_or_init(|| copies);
    }

    /// The next commit, whose pages are in the file. If they outgrew the map it gets a new one, and
    /// readers of earlier commits keep theirs.
    pub fn successor(&self, meta: Meta) -> Result<CommitSnapshot> {
        let map = match &self.map {
            Some(map) if !map.covers(meta.size_bytes()) => {
                Map::covering(&*self.file, meta.size_bytes())?.map(Arc::new)
            }
            map => map.clone(),
        };
        Ok(CommitSnapshot::new(self.file.clone(), self.path.clone(), meta, meta.high_water, map))
    }

    fn new(
        file: Arc<dyn File>,
        path: Arc<Path>,
        meta: Meta,
        end: PageId,
        map: Option<Arc<Map>>,
    ) -> CommitSnapshot {
        CommitSnapshot {
            file,
            meta,
            end,
            unused_pages: OnceLock::new(),
            serial: next_serial(),
            path,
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
        FileLocation { path: &self.path, page, offset: self.meta.offset_of(page) }
    }
}

fn next_serial() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}
