//! The first pages of a file: finding the newest valid meta, and initialising a new file so that a crash at
//! any point can be recovered from.

use retcd_disk::File;

use crate::page::{FileLocation, Meta, PageId, PageRun, encode_leaf, freelist};
use crate::{Error, Result};

pub(crate) const DEFAULT_PAGE_SIZE: u32 = 4096;

/// Returns the valid meta with the higher transaction id. Which page holds a meta says nothing about its age,
/// because hot copies break the rule that commits alternate between the two pages.
pub(crate) fn newest_meta(file: &dyn File) -> Result<Meta> {
    let flaw = match meta_at(file, 0)? {
        Ok(first) => {
            let second = second_meta(file, first.page_size)?;
            return Ok(second.filter(|second| second.txid > first.txid).unwrap_or(first));
        }
        Err(flaw) => flaw,
    };
    // Where the second meta is depends on the page size, which was lost with the first.
    for page_size in page_sizes() {
        if let Some(second) = second_meta(file, page_size)? {
            return Ok(second);
        }
    }
    let start = FileLocation { path: file.path(), page: PageId(0), offset: 0 };
    Err(match file.size()? {
        0 => start.corrupt("the file is empty"),
        _ => start.corrupt(format_args!("the first meta page {flaw}, and there is no valid second one")),
    })
}

/// Makes an empty file an empty database, and leaves any other database alone.
///
/// The first meta is synced by itself before the rest. So a crash leaves either an empty file or a
/// recognisable part of a new one, which the next call finishes. It never leaves a file that looks like a
/// wiped database.
pub(crate) fn initialise(file: &dyn File, page_size: Option<u32>) -> Result<()> {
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
        return Ok(());
    };
    file.sync_data()?;
    file.write_all_at(&image, 0)?;
    Ok(file.sync_data()?)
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

/// The meta in page 1, if a valid one for this page size is there.
fn second_meta(file: &dyn File, page_size: u32) -> Result<Option<Meta>> {
    Ok(meta_at(file, page_size.into())?.ok().filter(|meta| meta.page_size == page_size))
}

/// Reads the meta at `offset`. The outer error is a failed read; the inner one says why the meta is invalid.
pub(crate) fn meta_at(file: &dyn File, offset: u64) -> Result<Result<Meta, &'static str>> {
    let mut bytes = [0; Meta::BYTES];
    let len = file.read_at(&mut bytes, offset)?;
    Ok(Meta::decode(&bytes[..len]))
}

/// The page sizes that a new file may have. bbolt looks for the second meta at these same offsets.
pub(crate) fn page_sizes() -> impl Iterator<Item = u32> {
    (10..=24).map(|power| 1 << power)
}
