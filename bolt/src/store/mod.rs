//! From a file to the pages of one commit.

mod cache;
pub(crate) mod file;
mod held;
mod map;
mod pages;

use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use retcd_disk::File;

use self::held::Held;
use self::map::Map;
pub(crate) use self::map::prefetch;
pub(crate) use self::pages::Pages;
use crate::page::{Meta, PageId, Place};
use crate::{Result, Source};

/// One commit. Its pages are not reused while anyone but the writer holds it.
pub(crate) struct Snapshot {
    pub file: Arc<dyn File>,
    pub meta: Meta,
    /// The high-water mark, unless the file was cut short of it.
    pub end: PageId,
    /// Free and pending pages. A read-only database counts them only when asked.
    pub unused_pages: OnceLock<u64>,
    /// Tells this snapshot from every other in the process. Never written to the file.
    pub serial: u64,
    /// The file's, kept here to spare every page access a virtual call.
    path: Arc<Path>,
    map: Option<Arc<Map>>,
    held: OnceLock<Held>,
}

impl Snapshot {
    pub fn open(file: Arc<dyn File>, source: Source) -> Result<Snapshot> {
        let meta = file::newest_meta(&*file)?;
        Snapshot::at(file, meta, source)
    }

    pub fn at(file: Arc<dyn File>, meta: Meta, source: Source) -> Result<Snapshot> {
        let end = meta.high_water.min(PageId(file.size()? / u64::from(meta.page_size)));
        let map = match source {
            Source::Map => Map::covering(&*file, meta.offset_of(end))?.map(Arc::new),
            Source::Pread => None,
        };
        let path = file.path().into();
        Ok(Snapshot::new(file, path, meta, end, map))
    }

    /// For a reader that another process may write under.
    pub fn hold_busy_pages(self: &Arc<Self>) {
        let held = Held::copy_from(&Pages::new(Arc::clone(self)));
        self.held.get_or_init(|| held);
    }

    /// The next commit, whose pages are in the file. If they outgrew the map it gets a new one, and
    /// readers of earlier commits keep theirs.
    pub fn successor(&self, meta: Meta) -> Result<Snapshot> {
        let map = match &self.map {
            Some(map) if !map.covers(meta.size_bytes()) => {
                Map::covering(&*self.file, meta.size_bytes())?.map(Arc::new)
            }
            map => map.clone(),
        };
        Ok(Snapshot::new(self.file.clone(), self.path.clone(), meta, meta.high_water, map))
    }

    fn new(file: Arc<dyn File>, path: Arc<Path>, meta: Meta, end: PageId, map: Option<Arc<Map>>) -> Snapshot {
        let (unused_pages, held) = (OnceLock::new(), OnceLock::new());
        Snapshot { file, meta, end, unused_pages, serial: next_serial(), path, map, held }
    }

    #[inline]
    pub fn page_size(&self) -> usize {
        self.meta.page_size as usize
    }

    #[inline]
    pub fn place(&self, page: PageId) -> Place<'_> {
        Place { path: &self.path, page, offset: self.meta.offset_of(page) }
    }
}

fn next_serial() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}
