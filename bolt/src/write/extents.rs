//! A set of free pages. Adjacent pages are merged into runs, so that a node with overflow pages can be placed
//! without a search through single pages.

use std::collections::{BTreeMap, BTreeSet};

use crate::page::{PageId, PageRun};

/// A set of pages as its maximal runs, indexed so that taking any number is logarithmic.
#[derive(Default)]
pub(super) struct Extents {
    count_by_first: BTreeMap<PageId, u64>,
    /// The runs of more than one page, by length.
    long: BTreeSet<(u64, PageId)>,
    pages: u64,
}

impl Extents {
    pub fn pages(&self) -> u64 {
        self.pages
    }

    pub fn runs(&self) -> impl Iterator<Item = PageRun> {
        self.count_by_first.iter().map(|(&first, &count)| PageRun { first, count })
    }

    /// Adds pages that are not in the set, and merges them with the runs on either side.
    pub fn insert(&mut self, mut run: PageRun) {
        assert!(run.first >= PageId::FIRST_DATA, "a meta page is never freed");
        assert!(run.count > 0, "a run has at least one page");
        let end = PageId(run.ids().end);
        if let Some((&first, &count)) = self.count_by_first.range(..end).next_back() {
            assert!(first.0 + count <= run.first.0, "page {} was freed twice", first.max(run.first).0);
            if first.0 + count == run.first.0 {
                self.unlink(first);
                run = PageRun { first, count: count + run.count };
            }
        }
        let following_count = self.unlink(end);
        run.count += following_count;
        self.link(run);
    }

    /// Removes `count` adjacent pages from the set. Single pages are taken lowest first, which keeps a
    /// commit's writes together and in order. A longer run comes from the shortest run that holds it.
    pub fn take(&mut self, count: u64) -> Option<PageRun> {
        let first = match count {
            1 => *self.count_by_first.first_key_value()?.0,
            _ => self.long.range((count, PageId(0))..).next()?.1,
        };
        let available = self.unlink(first);
        assert!(available >= count, "only free pages are allocated");
        let rest = PageRun { first: PageId(first.0 + count), count: available - count };
        if rest.count > 0 {
            self.link(rest);
        }
        Some(PageRun { first, count })
    }

    fn link(&mut self, PageRun { first, count }: PageRun) {
        self.count_by_first.insert(first, count);
        if count > 1 {
            self.long.insert((count, first));
        }
        self.pages += count;
    }

    /// Removes the run that starts at `first`, and returns its length: 0 if there is none.
    fn unlink(&mut self, first: PageId) -> u64 {
        let count = self.count_by_first.remove(&first).unwrap_or(0);
        self.long.remove(&(count, first));
        self.pages -= count;
        count
    }
}
