//! Opens a file without trusting its meta pages, for the tools that explain and repair damage. Nothing here
//! writes to the file.

use std::path::Path;
use std::sync::Arc;

use retcd_disk::{Access, Disk, File};

use crate::page::{FileLocation, Header, Meta, PageId, read_at};
use crate::store::{CommitSnapshot, MetaPages, file};
use crate::{ReadTx, Result, Source};

/// How many pages are looked at to tell the page size of a file that has lost both metas.
const PAGES_SAMPLED: u64 = 256;

/// A file that may be too damaged to [open](crate::Db::open), for the tools that rescue it. It is
/// read without a lock or a map.
///
/// A commit overwrites none of the pages of the one before, so older trees linger until their pages
/// are reused. Nothing says whether that has happened: [`check`](ReadTx::check) each one.
#[derive(Debug)]
pub struct DamagedDb {
    file: Arc<dyn File>,
    page_size: u32,
}

impl DamagedDb {
    /// Opens the file, and fails only if it cannot be read. If neither meta is valid, the page size is
    /// guessed.
    pub fn open(disk: &dyn Disk, path: &Path) -> Result<DamagedDb> {
        let file: Arc<dyn File> = disk.open(path, Access::Read)?.into();
        let page_size = match MetaPages::read(&*file) {
            Ok(metas) => metas.newest.page_size,
            Err(_) => likeliest_page_size(&*file)?,
        };
        Ok(DamagedDb { file, page_size })
    }

    /// The commit that each of the two meta pages describes, with its root page.
    pub fn commits(&self) -> [Result<(ReadTx, u64)>; 2] {
        [0, 1].map(|page| {
            let offset = page * u64::from(self.page_size);
            let location = FileLocation { file: &*self.file, page: PageId(page), offset };
            let meta = file::meta_at(&*self.file, offset)?
                .map_err(|flaw| location.corrupt(format_args!("the meta page {flaw}")))?;
            Ok((self.read(meta)?, meta.root.root.0))
        })
    }

    /// Reads the whole file as if a commit had left `page` as its root. Whatever the root is,
    /// [`ReadTx::page`] can read any other page.
    pub fn rooted_at(&self, page: u64) -> Result<ReadTx> {
        let mut meta = Meta::initial(self.page_size);
        meta.root.root = PageId(page);
        meta.high_water = PageId(self.file.size()? / u64::from(self.page_size)).max(PageId::FIRST_DATA);
        meta.set_freelist(None);
        self.read(meta)
    }

    fn read(&self, meta: Meta) -> Result<ReadTx> {
        Ok(ReadTx::new(Arc::new(CommitSnapshot::at(Arc::clone(&self.file), meta, Source::Pread, None)?)))
    }
}

/// Guesses the page size. Every page begins with its own id, and only the true size finds those ids at the
/// offsets where they belong.
fn likeliest_page_size(file: &dyn File) -> Result<u32> {
    let mut best_page_size = file::DEFAULT_PAGE_SIZE;
    let mut best_matches = 0;
    for page_size in file::page_sizes() {
        let mut matches = 0;
        for id in PageId::FIRST_DATA.0..PAGES_SAMPLED {
            let mut bytes = [0; size_of::<Header>()];
            file.read_at(&mut bytes, id * u64::from(page_size))?;
            if read_at::<Header>(&bytes, 0).is_some_and(|header| header.id.0 == id) {
                matches += 1;
            }
        }
        if matches > best_matches {
            best_matches = matches;
            best_page_size = page_size;
        }
    }
    Ok(best_page_size)
}
