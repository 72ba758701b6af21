//! The revision index lists the revisions of each key. It is a copy-on-write B-tree, so a clone is a snapshot
//! that later writes do not change.
//!
//! Each subtree knows how many live keys it has, and when one was last created or deleted. A count is
//! therefore logarithmic at the current revision, and at an older one descends only where keys have been
//! created or deleted since.

mod build;
mod history;
mod leaf;
mod node;
mod packed;
mod query;
mod read_point;
mod summary;
#[cfg(test)]
mod tests;

use std::ops::{ControlFlow, Range};

use retcd_formats::{KeyRange, Revision, RowKey, RowRevision};

pub(crate) use self::build::IndexBuilder;
pub(crate) use self::history::IndexRecord;
use self::history::KeyHistory;
use self::leaf::Leaf;
use self::node::{Branch, IndexNode, Subtree};
use self::query::KeyBounds;
pub(crate) use self::read_point::ReadPoint;

#[derive(Clone, Debug)]
pub(crate) struct Index {
    root: Subtree,
}

impl Default for Index {
    fn default() -> Index {
        Index { root: Subtree::new(IndexNode::Leaf(Leaf::default())) }
    }
}

impl Index {
    /// The key's newest record at `point`, which may be a tombstone.
    pub fn record(&self, key: &[u8], point: impl Into<ReadPoint>) -> Option<IndexRecord> {
        self.history(key)?.at(point.into())
    }

    /// The key as it was at `point`, if it existed.
    pub fn get(&self, key: &[u8], point: impl Into<ReadPoint>) -> Option<IndexRecord> {
        query::live(self.record(key, point))
    }

    pub fn count(&self, range: KeyRange<'_>, point: impl Into<ReadPoint>) -> i64 {
        match RangeLookup::of(range) {
            RangeLookup::Range(bounds) => self.root.count(bounds, point.into()),
            RangeLookup::Key(key) => self.get(key, point).is_some().into(),
        }
    }

    /// The rows that the range's keys have within `revisions`, in order. `None` if there are more than
    /// `count_max`, and then no more than that many of them have been visited.
    pub fn changes_in(
        &self,
        range: KeyRange<'_>,
        revisions: Range<Revision>,
        count_max: usize,
    ) -> Option<Vec<RowKey>> {
        let Range { start, end } = revisions;
        let mut changes = Vec::new();
        let mut collect = |history: KeyHistory<'_>| {
            let before_end = history.newest_first().skip_while(|record| record.revision.main >= end);
            for record in before_end.take_while(|record| record.revision.main >= start) {
                if changes.len() == count_max {
                    return ControlFlow::Break(());
                }
                changes.push(record.row_key());
            }
            ControlFlow::Continue(())
        };
        let flow = match RangeLookup::of(range) {
            RangeLookup::Range(bounds) => self.root.visit_changed(bounds, start, &mut collect),
            RangeLookup::Key(key) => match self.history(key) {
                Some(history) => collect(history),
                None => ControlFlow::Continue(()),
            },
        };
        if flow.is_break() {
            return None;
        }
        changes.sort_unstable();
        Some(changes)
    }

    /// The key in `range` that has a record at `revision`. This may visit the whole range.
    pub fn key_of(&self, range: KeyRange<'_>, revision: RowRevision) -> Option<Vec<u8>> {
        match RangeLookup::of(range) {
            RangeLookup::Range(bounds) => self.root.key_of(bounds, revision),
            RangeLookup::Key(key) => self.history(key)?.has_record_at(revision).then(|| key.to_vec()),
        }
    }

    /// Visits, in order, the keys that existed at `point`.
    pub fn scan<B>(
        &self,
        range: KeyRange<'_>,
        point: impl Into<ReadPoint>,
        mut visit: impl FnMut(&[u8], IndexRecord) -> ControlFlow<B>,
    ) -> ControlFlow<B> {
        match RangeLookup::of(range) {
            RangeLookup::Range(bounds) => self.root.scan(bounds, point.into(), &mut Vec::new(), &mut visit),
            RangeLookup::Key(key) => match self.get(key, point) {
                Some(record) => visit(key, record),
                None => ControlFlow::Continue(()),
            },
        }
    }

    /// Adds the key's newest record, which `make` derives from the one before it. A key's first
    /// record is never a tombstone.
    pub fn append(&mut self, key: &[u8], make: impl FnOnce(Option<IndexRecord>) -> IndexRecord) {
        self.root.append(key, make);
        if let Some((separator, right)) = self.root.split_if_overfull() {
            let mut root = Branch::default();
            root.push(&[], self.root.clone());
            root.push(&separator, right);
            self.root = Subtree::new(IndexNode::Branch(root));
        }
    }

    /// Whether the index has any record that a compaction at `main` would drop.
    pub fn is_prunable(&self, main: Revision) -> bool {
        self.root.summary.prunable_at <= main
    }

    /// Drops records that a compaction at `main` hides, rewriting at most `leaves_max` leaves.
    pub fn prune(&mut self, main: Revision, mut leaves_max: usize) {
        self.root.prune(main, &mut leaves_max);
        // A root that is left with one child, or with none, is replaced.
        while let IndexNode::Branch(branch) = &*self.root.node {
            match &branch.children[..] {
                [] => *self = Index::default(),
                [only] => self.root = only.clone(),
                _ => break,
            }
        }
    }

    fn history(&self, key: &[u8]) -> Option<KeyHistory<'_>> {
        let mut node = &*self.root.node;
        loop {
            match node {
                IndexNode::Branch(branch) => node = &branch.children[branch.child_for(key)].node,
                IndexNode::Leaf(leaf) => return leaf.keys.search(key).ok().map(|at| leaf.history(at)),
            }
        }
    }
}

/// How a range is found in the tree. A single key needs no bounds, only one descent.
enum RangeLookup<'a> {
    Key(&'a [u8]),
    Range(KeyBounds<'a>),
}

impl<'a> RangeLookup<'a> {
    fn of(range: KeyRange<'a>) -> RangeLookup<'a> {
        match range {
            KeyRange::One(key) => RangeLookup::Key(key),
            KeyRange::Between(low, high) => {
                RangeLookup::Range(KeyBounds { low: Some(low), high: Some(high) })
            }
            KeyRange::From(low) => RangeLookup::Range(KeyBounds { low: Some(low), high: None }),
        }
    }
}
