//! The first pages of a file: finding the newest valid meta, and initialising a new file so that a crash at
//! any point can be recovered from.

use retcd_disk::File;

use super::{UNREADABLE, is_device_error};
use crate::page::{FileLocation, Meta, PageId, PageRun, encode_leaf, freelist};
use crate::{Error, Result};

pub(crate) const DEFAULT_PAGE_SIZE: u32 = 4096;

/// What the two meta pages hold, of which at least one is valid.
#[derive(Clone, Copy)]
pub(crate) struct MetaPages {
    /// The valid meta with the higher transaction id. Which page holds a meta says nothing about its age,
    /// because hot copies break the rule that commits alternate between the two pages.
    pub newest: Meta,
    /// The meta of each page, or the rest of a sentence that begins "the meta page".
    pages: [Result<Meta, &'static str>; 2],
}

impl MetaPages {
    /// Fails if neither meta is valid.
    pub fn read(file: &dyn File) -> Result<MetaPages> {
        let flaw = match meta_at(file, 0)? {
            Ok(first) => {
                let second = second_meta(file, first.page_size)?;
                let newest = second.ok().filter(|second| second.txid > first.txid).unwrap_or(first);
                return Ok(MetaPages { newest, pages: [Ok(first), second] });
            }
            Err(flaw) => flaw,
        };
        // Where the second meta is depends on the page size, which was lost with the first.
        for page_size in page_sizes() {
            if let Ok(second) = second_meta(file, page_size)? {
                return Ok(MetaPages { newest: second, pages: [Err(flaw), Ok(second)] });
            }
        }
        let start = FileLocation { file, page: PageId(0), offset: 0 };
        Err(match file.size()? {
            0 => start.corrupt("the file is empty"),
            _ => start.corrupt(format_args!("the first meta page {flaw}, and there is no valid second one")),
        })
    }

    /// What the page holds that does not hold `newest`.
    pub fn other(&self) -> Result<Meta, &'static str> {
        self.pages[self.other_page().0 as usize]
    }

    /// The page that does not hold `newest`. If both do, it is the one where that does not belong.
    pub fn other_page(&self) -> PageId {
        let home = self.newest.page();
        if self.pages[home.0 as usize] == Ok(self.newest) { PageId(1 - home.0) } else { home }
    }

    /// The pages as the commit of `meta` leaves them.
    pub fn after(mut self, meta: Meta) -> MetaPages {
        self.pages[meta.page().0 as usize] = Ok(meta);
        self.newest = meta;
        self
    }

    /// Both pages, with zeros for one that is invalid.
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        for (id, page) in (0..).map(PageId).zip(self.pages) {
            match page {
                Ok(meta) => meta.encode(id, &mut bytes),
                Err(_) => bytes.resize(bytes.len() + self.newest.page_size as usize, 0),
            }
        }
        bytes
    }
}

/// Makes an empty file an empty database, and leaves any other database alone. Returns whether it is new.
///
/// The first meta is synced by itself before the rest. So a crash leaves either an empty file or a
/// recognisable part of a new one, which the next call finishes. It never leaves a file that looks like a
/// wiped database.
pub(crate) fn initialise(file: &dyn File, page_size: Option<u32>) -> Result<bool> {
    let page_size = page_size.unwrap_or(DEFAULT_PAGE_SIZE);
    if !page_sizes().any(|valid| valid == page_size) {
        return Err(Error::PageSize(page_size));
    }
    let image = if file.size()? == 0 {
        let image = initial_image(page_size);
        file.write_all_at(&image[..Meta::BYTES], 0)?;
        image
    } else if let Some(image) = unfinished_image(file)? {
        image
    } else {
        return Ok(false);
    };
    file.sync_data()?;
    file.write_all_at(&image, 0)?;
    file.sync_data()?;
    Ok(true)
}

/// If a crash interrupted the initialisation of this file, returns the bytes that it should hold.
fn unfinished_image(file: &dyn File) -> Result<Option<Vec<u8>>> {
    let Ok(meta) = meta_at(file, 0)? else { return Ok(None) };
    if meta != Meta::initial(meta.page_size) || file.size()? > meta.size_bytes() {
        return Ok(None);
    }
    let found = file.read_all(meta.size_bytes())?;
    let image = initial_image(meta.page_size);
    let is_part = found.iter().zip(&image).all(|(&found, &wanted)| found == wanted || found == 0);
    if is_part && found != image { Ok(Some(image)) } else { Ok(None) }
}

/// The four pages of an empty database: two metas, an empty freelist and an empty root.
fn initial_image(page_size: u32) -> Vec<u8> {
    let meta = Meta::initial(page_size);
    let mut image = Vec::new();
    meta.encode(PageId(0), &mut image);
    meta.with_txid(1).encode(PageId(1), &mut image);
    freelist::encode(PageRun { first: PageId(2), count: 1 }, &[], &mut image);
    image.resize(meta.offset_of(meta.root.root) as usize, 0);
    encode_leaf(PageRun { first: meta.root.root, count: 1 }, std::iter::empty(), &mut image);
    image.resize(meta.size_bytes() as usize, 0);
    image
}

/// Reads the meta in page 1, which is valid only if it has this page size.
fn second_meta(file: &dyn File, page_size: u32) -> Result<Result<Meta, &'static str>> {
    Ok(match meta_at(file, page_size.into())? {
        Ok(meta) if meta.page_size != page_size => Err("has another page size than the first"),
        found => found,
    })
}

/// Reads the meta at `offset`. The outer error is a failed read; the inner one says why the meta is invalid.
pub(crate) fn meta_at(file: &dyn File, offset: u64) -> Result<Result<Meta, &'static str>> {
    let mut bytes = [0; Meta::BYTES];
    match file.read_at(&mut bytes, offset) {
        Ok(len) => Ok(Meta::decode(&bytes[..len])),
        Err(error) if is_device_error(&error) => {
            let page = PageId(u64::from(offset > 0));
            Err(FileLocation { file, page, offset }.corrupt(UNREADABLE))
        }
        Err(error) => Err(error.into()),
    }
}

/// The page sizes that a new file may have. bbolt looks for the second meta at these same offsets.
pub(crate) fn page_sizes() -> impl Iterator<Item = u32> {
    (10..=24).map(|power| 1 << power)
}
