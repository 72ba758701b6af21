//! What each page of the db is for.

use std::path::Path;

use retcd_bolt::{PageContent, ReadTx, Wreck};
use retcd_formats::schema::Bucket;

use super::legend;
use crate::Result;
use crate::layout::human_bytes;
use crate::utl::files::Files;

const COLUMNS: usize = 100;
const CELLS_MAX: usize = 30 * COLUMNS;
const CELL_PIXELS: usize = 10;

#[derive(Clone, Copy, PartialEq)]
enum Use {
    Keys,
    OtherBuckets,
    Structure,
    Unreached,
    Damaged,
}

const USES: [(Use, &str, &str); 5] = [
    (Use::Keys, "live", "keys"),
    (Use::OtherBuckets, "other", "other buckets"),
    (Use::Structure, "branch", "metas and branches"),
    (Use::Unreached, "unused", "free, or cut off by damage"),
    (Use::Damaged, "damage", "damaged"),
];

pub(super) fn map(db: &Path) -> Result<String> {
    let wreck = Wreck::open(&*Files::for_reading(), db)?;
    let commits = wreck.commits();
    let metas = commits.each_ref().map(|commit| if commit.is_ok() { Use::Structure } else { Use::Damaged });
    let newest = commits.into_iter().flatten().max_by_key(|(tx, _)| tx.id());
    let (tx, root) =
        newest.map_or_else(|| wreck.rooted_at(0).map(|tx| (tx, None)), |(tx, root)| Ok((tx, Some(root))))?;
    let mut uses = vec![Use::Unreached; tx.pages_present().max(2) as usize];
    uses[..2].copy_from_slice(&metas);
    if let Some(root) = root {
        walk(&tx, root, &mut uses);
        for problem in tx.check() {
            uses.get_mut(problem.page as usize).into_iter().for_each(|page| *page = Use::Damaged);
        }
    }

    let (per_cell, count) = (uses.len().div_ceil(CELLS_MAX), |pages: &[Use], kind| {
        pages.iter().filter(|page| **page == kind).count()
    });
    let cells = uses.chunks(per_cell).enumerate().map(|(cell, pages)| {
        // One damaged page must show among any number of others.
        let weight = |(kind, ..): &&(Use, _, _)| count(pages, *kind) * if *kind == Use::Damaged { per_cell } else { 1 };
        let (_, class, what) = USES.iter().max_by_key(weight).expect("there are five");
        let (x, y, first) = (cell % COLUMNS * CELL_PIXELS, cell / COLUMNS * CELL_PIXELS, cell * per_cell);
        format!("<rect class=\"{class}\" x=\"{x}\" y=\"{y}\" width=\"9\" height=\"9\"><title>page {first}: {what}</title></rect>\n")
    });
    let (width, height) = (COLUMNS * CELL_PIXELS, uses.len().div_ceil(per_cell * COLUMNS) * CELL_PIXELS);
    let page_bytes = u64::from(tx.page_size());
    let legend = legend(USES.map(|(kind, class, what)| (class, format!("{what}: {}", count(&uses, kind)))));
    Ok(format!(
        "<p>{} pages of {page_bytes} bytes make {}. Each square stands for {per_cell}.</p>\n{legend}\
         <svg role=\"img\" aria-label=\"Page map\" viewBox=\"0 0 {width} {height}\">\n{}</svg>\n",
        uses.len(),
        human_bytes(uses.len() as u64 * page_bytes),
        String::from_iter(cells)
    ))
}

fn walk(tx: &ReadTx, root: u64, uses: &mut [Use]) {
    let mut waiting = vec![(root, Use::OtherBuckets)];
    while let Some((id, of_leaves)) = waiting.pop() {
        let page =
            uses.get(id as usize).filter(|known| **known == Use::Unreached).and_then(|_| tx.page(id).ok());
        let Some(page) = page else { continue };
        let kind = match page.content() {
            Ok(PageContent::Branch(children)) => {
                waiting.extend(children.iter().map(|(_, child)| (*child, of_leaves)));
                Use::Structure
            }
            Ok(PageContent::Leaf(rows)) => {
                let kind_of = |name| {
                    if Bucket::named(name) == Some(Bucket::Key) { Use::Keys } else { Use::OtherBuckets }
                };
                waiting.extend(
                    rows.iter().filter_map(|(row, bucket)| Some((bucket.as_ref()?.0, kind_of(row.key)))),
                );
                of_leaves
            }
            _ => Use::Damaged,
        };
        uses[id as usize..][..page.bytes().len() / tx.page_size() as usize].fill(kind);
    }
}
