//! The freelist in memory, which decides which pages a commit may write.
//!
//! A page is visible from the commit that wrote it up to, but not including, the commit that freed it. It is
//! reused as soon as none of those commits has a reader. So a reader that stays for hours pins only the pages
//! that it can see, not everything that is written and freed meanwhile.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::extents::Extents;
use crate::page::{PageId, PageRun};
use crate::store::CommitSnapshot;
use crate::tree::PageSet;

#[derive(Default)]
pub(super) struct Freelist {
    /// The pages that no commit with a reader can see, and that may therefore be written.
    free: Extents,
    /// The pages that the newest commit does not use: the free, the pinned, and those that a commit under way
    /// has taken.
    unused: PageSet,
    /// Past commits that may have readers, oldest first.
    retired: Vec<RetiredCommit>,
    /// How many pages are in the `pinned` lists of `retired`.
    pinned_pages: u64,
    /// The id of the commit that wrote each node, by the node's first page. A node is left out once it is so
    /// old that every reader can see it.
    births: BTreeMap<PageId, u64>,
    /// `births` has been cleared of the commits up to this one.
    births_forgotten_up_to: u64,
}

/// A commit that is no longer the newest.
struct RetiredCommit {
    snapshot: Arc<CommitSnapshot>,
    /// The freed runs that this commit's readers may see, and no reader of a newer commit can.
    pinned: Vec<PinnedRun>,
}

/// Pages that were freed, but cannot be reused yet.
struct PinnedRun {
    run: PageRun,
    /// The id of the commit that wrote them, or 0 if that is older than every reader.
    birth: u64,
}

impl Freelist {
    /// A freelist of the pages in `free`, which must be ascending.
    pub fn new(free: &[PageId], high_water: PageId) -> Freelist {
        debug_assert!(free.is_sorted_by(|a, b| a < b), "the free pages ascend");
        let mut freelist = Freelist { unused: PageSet::below(high_water), ..Freelist::default() };
        for &id in free {
            freelist.unused.insert(id);
        }
        for ids in free.chunk_by(|a, b| a.0 + 1 == b.0) {
            freelist.free.insert(PageRun { first: ids[0], count: ids.len() as u64 });
        }
        freelist
    }

    /// Takes `count` adjacent free pages, if there are that many in one run.
    pub fn take(&mut self, count: u64) -> Option<PageRun> {
        self.free.take(count)
    }

    /// Returns pages that a failed commit had taken.
    pub fn give_back(&mut self, run: PageRun) {
        self.free.insert(run);
    }

    /// How many pages the newest commit does not use.
    pub fn unused_pages(&self) -> u64 {
        self.free.pages() + self.pinned_pages
    }

    /// The pages that the newest commit does not use, in no particular order.
    pub fn unused_runs(&self) -> impl Iterator<Item = PageRun> {
        let pinned = self.retired.iter().flat_map(|retired| &retired.pinned);
        self.free.runs().chain(pinned.map(|pinned| pinned.run))
    }

    /// Finds a page of `freed` that is unused already, or that occurs in two of its runs. Only a damaged tree
    /// leads a commit to free such a page.
    pub fn find_double_free(&self, freed: &[PageRun]) -> Option<PageId> {
        let mut runs = freed.to_vec();
        runs.sort_by_key(|run| run.first);
        if let Some(pair) = runs.windows(2).find(|pair| pair[0].ids().end > pair[1].first.0) {
            return Some(pair[1].first);
        }
        runs.into_iter().flat_map(PageRun::ids).map(PageId).find(|&id| self.unused.contains(id))
    }

    /// Records the commit that follows `previous`. The pages that it freed stay pinned until `reclaim` finds
    /// that no reader can see them.
    pub fn advance(
        &mut self,
        previous: Arc<CommitSnapshot>,
        high_water: PageId,
        allocated: &[PageRun],
        freed: &[PageRun],
    ) {
        assert!(
            self.retired.last().is_none_or(|newest| newest.snapshot.meta.txid < previous.meta.txid),
            "commits are retired in the order of their transaction ids"
        );
        self.unused.grow_to(high_water);
        let mut pinned = Vec::with_capacity(freed.len());
        for &run in freed {
            let birth = self.births.remove(&run.first).unwrap_or(0);
            pinned.push(PinnedRun { run, birth });
            self.pinned_pages += run.count;
            for id in run.ids() {
                self.unused.insert(PageId(id));
            }
        }
        for run in allocated {
            self.births.insert(run.first, previous.meta.txid + 1);
            for id in run.ids() {
                self.unused.remove(PageId(id));
            }
        }
        self.retired.push(RetiredCommit { snapshot: previous, pinned });
    }

    /// Frees the pages whose readers are gone.
    pub fn reclaim(&mut self) {
        for mut retired in std::mem::take(&mut self.retired) {
            // If we hold the only reference, the commit has no readers, and a past commit never gains any.
            // `get_mut` also orders the last reads of its former readers before our writes.
            if Arc::get_mut(&mut retired.snapshot).is_none() {
                self.retired.push(retired);
                continue;
            }
            for pinned in retired.pinned {
                match self.retired.last_mut() {
                    // The next older commit that has readers can see these pages too.
                    Some(older) if pinned.birth <= older.snapshot.meta.txid => older.pinned.push(pinned),
                    _ => {
                        self.pinned_pages -= pinned.run.count;
                        self.free.insert(pinned.run);
                    }
                }
            }
        }
        self.forget_old_births();
    }

    fn forget_old_births(&mut self) {
        match self.retired.first().map(|oldest| oldest.snapshot.meta.txid) {
            None => self.births.clear(),
            Some(oldest) if oldest > self.births_forgotten_up_to => {
                self.births.retain(|_, birth| *birth > oldest);
                self.births_forgotten_up_to = oldest;
            }
            Some(_) => {}
        }
    }
}
