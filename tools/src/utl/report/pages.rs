//! Draws the report's page map, which shows what each page of the db is used for. It works on a damaged db
//! too. In a large db, each square stands for several pages.

use std::path::Path;

use retcd_bolt::{DamagedDb, PageContent, ReadTx};
use retcd_formats::schema::EtcdBucket;

use super::legend;
use crate::Result;
use crate::layout::human_bytes;
use crate::utl::files::CountingDisk;

const COLUMNS: usize = 100;
const CELLS_MAX: usize = 30 * COLUMNS;
const CELL_PIXELS: usize = 10;

#[derive(Clone, Copy, PartialEq)]
enum PageUse {
    Keys,
    OtherBuckets,
    Structure,
    Unreached,
    Damaged,
}

/// Each use of a page, with its CSS class and its label.
const USES: [(PageUse, &str, &str); 5] = [
    (PageUse::Keys, "live", "keys"),
    (PageUse::OtherBuckets, "other", "other buckets"),
    (PageUse::Structure, "branch", "metas and branches"),
    (PageUse::Unreached, "unused", "free, or cut off by damage"),
    (PageUse::Damaged, "damage", "damaged"),
];

pub(super) fn map(db: &Path) -> Result<String> {
    let disk = CountingDisk::for_reading();
    let damaged_db = DamagedDb::open(&*disk, db)?;
    let commits = damaged_db.commits();
    let metas =
        commits.each_ref().map(|commit| if commit.is_ok() { PageUse::Structure } else { PageUse::Damaged });
    let newest = commits.into_iter().flatten().max_by_key(|(tx, _)| tx.id());
    let (tx, root) = match newest {
        Some((tx, root)) => (tx, Some(root)),
        None => (damaged_db.rooted_at(0)?, None),
    };
    let mut uses = vec![PageUse::Unreached; tx.pages_present().max(2) as usize];
    uses[..2].copy_from_slice(&metas);
    if let Some(root) = root {
        walk(&tx, root, &mut uses);
        let verified = retcd_repair::open_db(&disk, db).ok().filter(|opened| opened.checksums().is_some());
        for problem in verified.as_ref().unwrap_or(&tx).check() {
            if let Some(page) = uses.get_mut(problem.page as usize) {
                *page = PageUse::Damaged;
            }
        }
    }

    let per_cell = uses.len().div_ceil(CELLS_MAX);
    let count = |pages: &[PageUse], kind: PageUse| pages.iter().filter(|page| **page == kind).count();
    let cells = uses.chunks(per_cell).enumerate().map(|(cell, pages)| {
        // One damaged page must show among any number of others.
        let weight = |(kind, ..): &&(PageUse, _, _)| {
            let factor = if *kind == PageUse::Damaged { per_cell } else { 1 };
            count(pages, *kind) * factor
        };
        let (_, class, what) = USES.iter().max_by_key(weight).expect("there are five");
        let x = cell % COLUMNS * CELL_PIXELS;
let y = cell / COLUMNS * CELL_PIXELS;
let first = cell * per_cell;
        format!("<rect class=\"{class}\" x=\"{x}\" y=\"{y}\" width=\"9\" height=\"9\"><title>page {first}: {what}</title></rect>\n")
    });
    let width = COLUMNS * CELL_PIXELS;
    let height = uses.len().div_ceil(per_cell * COLUMNS) * CELL_PIXELS;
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

/// Records the use of every page that can be reached from `root`. A page is visited only once, so a cycle in
/// a damaged file does no harm.
fn walk(tx: &ReadTx, root: u64, uses: &mut [PageUse]) {
    let mut waiting = vec![(root, PageUse::OtherBuckets)];
    while let Some((id, of_leaves)) = waiting.pop() {
        if uses.get(id as usize) != Some(&PageUse::Unreached) {
            continue;
        }
        let Ok(page) = tx.page(id) else { continue };
        let kind = match page.content() {
            Ok(PageContent::Branch(children)) => {
                waiting.extend(children.iter().map(|(_, child)| (*child, of_leaves)));
                PageUse::Structure
            }
            Ok(PageContent::Leaf(rows)) => {
                let kind_of = |name| {
                    if EtcdBucket::named(name) == Some(EtcdBucket::Key) {
                        PageUse::Keys
                    } else {
                        PageUse::OtherBuckets
                    }
                };
                waiting.extend(
                    rows.iter().filter_map(|(row, bucket)| Some((bucket.as_ref()?.0, kind_of(row.key)))),
                );
                of_leaves
            }
            _ => PageUse::Damaged,
        };
        let page_count = page.bytes().len() / tx.page_size() as usize;
        uses[id as usize..][..page_count].fill(kind);
    }
}
