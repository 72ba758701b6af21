//! The revision index: which revisions each key has. A copy-on-write B-tree, so a clone is a snapshot.
//!
//! Each subtree knows its live keys, and when one last came or went. A count is therefore logarithmic at
//! the current revision, and at an older one descends only where keys have been created or deleted since.

mod build;
mod history;
mod leaf;
mod moment;
mod node;
mod packed;
mod query;
#[cfg(test)]
mod tests;

use std::ops::ControlFlow;

use retcd_formats::{KeyRange, Revision};

pub(crate) use self::build::IndexBuilder;
use self::history::History;
pub(crate) use self::history::Record;
use self::leaf::Leaf;
pub(crate) use self::moment::Moment;
use self::node::{Branch, Node, Subtree};
use self::query::Bounds;

#[derive(Clone, Debug)]
pub(crate) struct Index {
    root: Subtree,
}

impl Default for Index {
    fn default() -> Index {
        Index { root: Subtree::new(Node::Leaf(Leaf::default())) }
    }
}

impl Index {
    /// The key's newest record at `moment`, which may be a tombstone.
    pub fn record(&self, key: &[u8], moment: impl Into<Moment>) -> Option<Record> {
        self.history(key)?.at(moment.into())
    }

    /// The key as it was at `moment`, if it existed.
    pub fn get(&self, key: &[u8], moment: impl Into<Moment>) -> Option<Record> {
        query::live(self.record(key, moment))
    }

    pub fn count(&self, range: KeyRange<'_>, moment: impl Into<Moment>) -> i64 {
        match bounds(range) {
            Ok(bounds) => self.root.count(bounds, moment.into()),
            Err(key) => self.get(key, moment).is_some().into(),
        }
    }

    /// The revisions of the range's records at or above `main`, in order. `None` if there are more
    /// than `count_max`, and then no more than that many have been visited.
    pub fn changes_since(&self, range: KeyRange<'_>, main: i64, count_max: usize) -> Option<Vec<Revision>> {
        let mut revisions = Vec::new();
        let mut collect = |history: History<'_>| {
            for record in history.newest_first().take_while(|record| record.revision.main >= main) {
                if revisions.len() == count_max {
                    return ControlFlow::Break(());
                }
                revisions.push(record.revision);
            }
            ControlFlow::Continue(())
        };
        let flow = match bounds(range) {
            Ok(bounds) => self.root.visit_changed(bounds, main, &mut collect),
            Err(key) => self.history(key).map_or(ControlFlow::Continue(()), collect),
        };
        flow.continue_value()?;
        revisions.sort_unstable();
        Some(revisions)
    }

    /// Visits, in order, the keys that existed at `moment`.
    pub fn scan<B>(
        &self,
        range: KeyRange<'_>,
        moment: impl Into<Moment>,
        mut visit: impl FnMut(&[u8], Record) -> ControlFlow<B>,
    ) -> ControlFlow<B> {
        match bounds(range) {
            Ok(bounds) => self.root.scan(bounds, moment.into(), &mut Vec::new(), &mut visit),
            Err(key) => self.get(key, moment).map_or(ControlFlow::Continue(()), |record| visit(key, record)),
        }
    }

    /// Adds the key's newest record, which `make` derives from the one before it. A key's first
    /// record is never a tombstone.
    pub fn append(&mut self, key: &[u8], make: impl FnOnce(Option<Record>) -> Record) {
        self.root.append(key, make);
        if let Some((separator, right)) = self.root.split_if_overfull() {
            let mut root = Branch::default();
            root.push(&[], self.root.clone());
            root.push(&separator, right);
            self.root = Subtree::new(Node::Branch(root));
        }
    }

    pub fn is_prunable(&self, main: i64) -> bool {
        self.root.summary.prunable_at <= main
    }

    /// Drops records that a compaction at `main` hides, rewriting at most `leaves_max` leaves.
    pub fn prune(&mut self, main: i64, mut leaves_max: usize) {
        self.root.prune(main, &mut leaves_max);
        while let Node::Branch(branch) = &*self.root.node {
            match &branch.children[..] {
                [] => *self = Index::default(),
                [only] => self.root = only.clone(),
                _ => break,
            }
        }
    }

    fn history(&self, key: &[u8]) -> Option<History<'_>> {
        let mut node = &*self.root.node;
        loop {
            match node {
                Node::Branch(branch) => node = &branch.children[branch.child_for(key)].node,
                Node::Leaf(leaf) => return leaf.keys.search(key).ok().map(|at| leaf.history(at)),
            }
        }
    }
}

/// A single key needs no bounds, only a lookup.
fn bounds(range: KeyRange<'_>) -> Result<Bounds<'_>, &[u8]> {
    match range {
        KeyRange::One(key) => Err(key),
        KeyRange::Between(low, high) => Ok(Bounds { low: Some(low), high: Some(high) }),
        KeyRange::From(low) => Ok(Bounds { low: Some(low), high: None }),
    }
}
