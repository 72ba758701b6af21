//! The passes over history that are under way, and the watchers that take part in each. A pass reads each row
//! once for all of its watchers.

use std::collections::{BTreeMap, BTreeSet};

use retcd_formats::Revision;
use slab::Slab;

use super::intervals::{Intervals, WatchedRange};

/// No two passes are at one revision: one that reaches another is merged with it.
#[derive(Default)]
pub(super) struct Passes {
    passes: Slab<HistoryPass>,
    by_revision: BTreeMap<Revision, usize>,
}

#[derive(Default)]
pub(super) struct HistoryPass {
    /// The first revision that its watchers have not been sent.
    pub next: Revision,
    /// Only its own watchers' ranges, so that other watchers add nothing to the cost of a row.
    pub intervals: Intervals,
    /// The slots of its watchers, by group.
    pub members: BTreeMap<usize, BTreeSet<usize>>,
    pub watcher_count: usize,
}

/// Two passes that have met. The watchers of the smaller one must join the larger.
pub(super) struct PassMerge {
    pub smaller: usize,
    pub larger: usize,
}

impl Passes {
    pub fn get(&self, id: usize) -> &HistoryPass {
        &self.passes[id]
    }

    pub fn at(&self, revision: Revision) -> Option<usize> {
        self.by_revision.get(&revision).copied()
    }

    /// The revision of the pass that is furthest behind.
    pub fn lowest_revision(&self) -> Option<Revision> {
        self.by_revision.keys().next().copied()
    }

    /// The revision of the nearest pass that is ahead of `revision`.
    pub fn revision_after(&self, revision: Revision) -> Option<Revision> {
        self.by_revision.range(revision.next()..).next().map(|(&next, _)| next)
    }

    /// Returns the pass at `revision`, which is started if there is none. A watcher must then join it.
    pub fn open_at(&mut self, revision: Revision) -> usize {
        let start = || self.passes.insert(HistoryPass { next: revision, ..HistoryPass::default() });
        *self.by_revision.entry(revision).or_insert_with(start)
    }

    pub fn join(&mut self, id: usize, slot: usize, group: usize, span: &WatchedRange) {
        let pass = &mut self.passes[id];
        let members = pass.members.entry(group).or_default();
        if members.is_empty() {
            pass.intervals.insert(span.clone(), group);
        }
        members.insert(slot);
        pass.watcher_count += 1;
    }

    /// A pass ends when its last watcher leaves.
    pub fn leave(&mut self, id: usize, slot: usize, group: usize, span: &WatchedRange) {
        let pass = &mut self.passes[id];
        let members = pass.members.get_mut(&group).expect("a watcher's group is in its pass");
        members.remove(&slot);
        if members.is_empty() {
            pass.members.remove(&group);
            pass.intervals.remove(span);
        }
        pass.watcher_count -= 1;
        if pass.watcher_count == 0 {
            let next = self.passes.remove(id).next;
            if self.at(next) == Some(id) {
                self.by_revision.remove(&next);
            }
        }
    }

    /// Moves a pass on to `next`. If another pass is already there, the caller must merge the two.
    pub fn move_to(&mut self, id: usize, next: Revision) -> Option<PassMerge> {
        self.by_revision.remove(&self.passes[id].next);
        self.passes[id].next = next;
        let other = self.by_revision.insert(next, id)?;
        if self.passes[other].watcher_count <= self.passes[id].watcher_count {
            return Some(PassMerge { smaller: other, larger: id });
        }
        self.by_revision.insert(next, other);
        Some(PassMerge { smaller: id, larger: other })
    }
}

impl HistoryPass {
    pub fn slots(&self) -> Vec<usize> {
        self.members.values().flatten().copied().collect()
    }
}
