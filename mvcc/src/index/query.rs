//! Counts and scans a range of keys in the index. Each query uses the subtrees' summaries to skip the
//! subtrees that it need not look into.

use std::ops::{ControlFlow, Range};

use retcd_formats::{Revision, RowRevision};

use super::history::{IndexRecord, KeyHistory};
use super::leaf::Leaf;
use super::node::{Branch, IndexNode, Subtree};
use super::read_point::ReadPoint;

/// The keys from `low`, inclusive, to `high`, exclusive. A bound is `None` if it excludes no key of the
/// subtree that is being visited.
#[derive(Clone, Copy)]
pub(super) struct KeyBounds<'a> {
    pub low: Option<&'a [u8]>,
    pub high: Option<&'a [u8]>,
}

impl<'a> KeyBounds<'a> {
    fn cover_all(self) -> bool {
        self.low.is_none() && self.high.is_none()
    }

    /// The positions of the leaf's keys that are within the bounds.
    fn cells(self, leaf: &Leaf) -> Range<usize> {
        let start = self.low.map_or(0, |low| leaf.keys.rank(low));
        let end = self.high.map_or(leaf.keys.len(), |high| leaf.keys.rank(high));
        start..end
    }

    /// The children that may have keys within the bounds, each with the bounds that still apply to it.
    fn children(self, branch: &'a Branch) -> impl Iterator<Item = (&'a Subtree, KeyBounds<'a>)> {
        let first = self.low.map_or(0, |low| branch.child_for(low));
        let last = self.high.map_or(branch.separators.len(), |high| branch.separators.rank(high));
        (first..last + 1).map(move |at| {
            let low = if at == first { self.low } else { None };
            let high = if at == last { self.high } else { None };
            (&branch.children[at], KeyBounds { low, high })
        })
    }
}

impl Subtree {
    pub fn count(&self, bounds: KeyBounds<'_>, point: ReadPoint) -> i64 {
        if bounds.cover_all() && self.summary.liveness_changed_at <= point.whole_revision() {
            return self.summary.live;
        }
        match &*self.node {
            IndexNode::Leaf(leaf) => {
                bounds.cells(leaf).filter(|&at| leaf.history(at).is_live_at(point)).count() as i64
            }
            IndexNode::Branch(branch) => {
                bounds.children(branch).map(|(child, bounds)| child.count(bounds, point)).sum()
            }
        }
    }

    /// Visits the histories in the leaves that have a record at or above `main`.
    pub fn visit_changed(
        &self,
        bounds: KeyBounds<'_>,
        main: Revision,
        visit: &mut impl FnMut(KeyHistory<'_>) -> ControlFlow<()>,
    ) -> ControlFlow<()> {
        if self.summary.newest < main {
            return ControlFlow::Continue(());
        }
        match &*self.node {
            IndexNode::Leaf(leaf) => bounds.cells(leaf).try_for_each(|at| visit(leaf.history(at))),
            IndexNode::Branch(branch) => bounds
                .children(branch)
                .try_for_each(|(child, bounds)| child.visit_changed(bounds, main, visit)),
        }
    }

    /// The key that has a record at `revision`.
    pub fn key_of(&self, bounds: KeyBounds<'_>, revision: RowRevision) -> Option<Vec<u8>> {
        if self.summary.newest < revision.main {
            return None;
        }
        match &*self.node {
            IndexNode::Leaf(leaf) => {
                let at = bounds.cells(leaf).find(|&at| leaf.history(at).has_record_at(revision))?;
                Some(leaf.keys.key(at))
            }
            IndexNode::Branch(branch) => {
                bounds.children(branch).find_map(|(child, bounds)| child.key_of(bounds, revision))
            }
        }
    }

    /// Visits, in order, the keys that existed at `point`. `key` is a buffer in which each key is assembled
    /// from its prefix and suffix.
    pub fn scan<B>(
        &self,
        bounds: KeyBounds<'_>,
        point: ReadPoint,
        key: &mut Vec<u8>,
        visit: &mut impl FnMut(&[u8], IndexRecord) -> ControlFlow<B>,
    ) -> ControlFlow<B> {
        if self.summary.live == 0 && self.summary.liveness_changed_at <= point.whole_revision() {
            return ControlFlow::Continue(());
        }
        match &*self.node {
            IndexNode::Leaf(leaf) => {
                key.clear();
                key.extend_from_slice(leaf.keys.prefix());
                bounds.cells(leaf).try_for_each(|at| {
                    let Some(record) = live(leaf.history(at).at(point)) else {
                        return ControlFlow::Continue(());
                    };
                    key.truncate(leaf.keys.prefix().len());
                    key.extend_from_slice(leaf.keys.suffix(at));
                    visit(key, record)
                })
            }
            IndexNode::Branch(branch) => {
                bounds.children(branch).try_for_each(|(child, bounds)| child.scan(bounds, point, key, visit))
            }
        }
    }
}

pub(super) fn live(record: Option<IndexRecord>) -> Option<IndexRecord> {
    record.filter(|record| !record.tombstone)
}
