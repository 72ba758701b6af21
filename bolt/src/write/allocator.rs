//! Which pages may be written.
//!
//! A page is visible from the commit that wrote it to the one before that which freed it, and is
//! reused as soon as none of those has a reader. So a reader that stays for hours pins only what it
//! can see, not everything that is written and freed meanwhile.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::extents::Extents;
use crate::page::{PageId, Run};
use crate::store::Snapshot;

#[derive(Default)]
pub(super) struct Freelist {
    free: Extents,
    /// Past commits that may have readers, oldest first.
    retired: Vec<Retired>,
    pinned_pages: u64,
    /// The commit that wrote each node, unless it is so old that every reader can see the node.
    births: BTreeMap<PageId, u64>,
    births_forgotten_up_to: u64,
}

struct Retired {
    snapshot: Arc<Snapshot>,
    /// The freed runs that no newer reader can see, each with the commit that wrote it.
    pinned: Vec<(Run, u64)>,
}

impl Freelist {
    /// `free` is ascending.
    pub fn new(free: &[PageId]) -> Freelist {
        let mut freelist = Freelist::default();
        for ids in free.chunk_by(|a, b| a.0 + 1 == b.0) {
            freelist.free.insert(Run { first: ids[0], count: ids.len() as u64 });
        }
        freelist
    }

    pub fn take(&mut self, count: u64) -> Option<Run> {
        self.free.take(count)
    }

    pub fn give_back(&mut self, run: Run) {
        self.free.insert(run);
    }

    /// How many pages the newest commit does not use.
    pub fn unused_pages(&self) -> u64 {
        self.free.pages() + self.pinned_pages
    }

    /// Those pages, in no order.
    pub fn unused_runs(&self) -> impl Iterator<Item = Run> {
        self.free.runs().chain(self.retired.iter().flat_map(|retired| &retired.pinned).map(|&(run, _)| run))
    }

    /// Records the commit that follows `previous`.
    pub fn advance(&mut self, previous: Arc<Snapshot>, allocated: &[Run], freed: &[Run]) {
        let with_birth = |&run: &Run| (run, self.births.remove(&run.first).unwrap_or(0));
        let pinned = freed.iter().map(with_birth).collect();
        self.pinned_pages += freed.iter().map(|run| run.count).sum::<u64>();
        self.births.extend(allocated.iter().map(|run| (run.first, previous.meta.txid + 1)));
        self.retired.push(Retired { snapshot: previous, pinned });
    }

    /// Frees the pages whose readers are gone.
    pub fn reclaim(&mut self) {
        for mut retired in std::mem::take(&mut self.retired) {
            // A past commit gains no readers, and `get_mut` orders their last reads before our writes.
            if Arc::get_mut(&mut retired.snapshot).is_none() {
                self.retired.push(retired);
                continue;
            }
            for (run, birth) in retired.pinned {
                match self.retired.last_mut() {
                    Some(older) if birth <= older.snapshot.meta.txid => older.pinned.push((run, birth)),
                    _ => {
                        self.pinned_pages -= run.count;
                        self.free.insert(run);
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
