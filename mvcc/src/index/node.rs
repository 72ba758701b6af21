//! The nodes of the index, and the two ways in which they change: a write appends a record, and a compaction
//! prunes old ones. A node that a view shares is never changed in place, and all leaves are equally deep.

use std::sync::Arc;

use retcd_formats::Revision;

use super::history::IndexRecord;
use super::leaf::Leaf;
use super::packed::PackedKeys;
use super::summary::SubtreeSummary;

/// A node with its summary, which the parent can read without following the pointer.
#[derive(Clone, Debug)]
pub(super) struct Subtree {
    pub node: Arc<IndexNode>,
    pub summary: SubtreeSummary,
}

#[derive(Clone, Debug)]
pub(super) enum IndexNode {
    Leaf(Leaf),
    Branch(Branch),
}

/// Child `i` holds the keys from separator `i - 1` up to separator `i`.
#[derive(Clone, Debug, Default)]
pub(super) struct Branch {
    pub separators: PackedKeys,
    pub children: Vec<Subtree>,
}

impl Subtree {
    pub fn new(node: IndexNode) -> Subtree {
        Subtree { summary: node.summary(), node: Arc::new(node) }
    }

    /// Adds a record and returns the change to the summary. A node is copied only if a view shares it,
    /// so at most once between two views. This node may be left overfull, for its parent to split.
    pub fn append(
        &mut self,
        key: &[u8],
        make: impl FnOnce(Option<IndexRecord>) -> IndexRecord,
    ) -> SubtreeSummary {
        let change = match Arc::make_mut(&mut self.node) {
            IndexNode::Leaf(leaf) => {
                let (previous, record) = leaf.append(key, make);
                let was_live = previous.is_some_and(|previous| !previous.tombstone);
                let main = record.revision.main;
                let prunable_at = if previous.is_some() { main } else { Revision::MAX };
                let live = i64::from(!record.tombstone) - i64::from(was_live);
                SubtreeSummary {
                    live,
                    liveness_changed_at: if live == 0 { Revision::ZERO } else { main },
                    newest: main,
                    prunable_at,
                }
            }
            IndexNode::Branch(branch) => {
                let at = branch.child_for(key);
                let change = branch.children[at].append(key, make);
                if let Some((separator, right)) = branch.children[at].split_if_overfull() {
                    branch.separators.insert(at, &separator, &[]);
                    branch.children.insert(at + 1, right);
                }
                change
            }
        };
        self.summary = self.summary.plus(change);
        change
    }

    /// Splits off the upper half of an overfull node, and returns it with the separator between the halves.
    pub fn split_if_overfull(&mut self) -> Option<(Vec<u8>, Subtree)> {
        let overfull = match &*self.node {
            IndexNode::Leaf(leaf) => leaf.is_overfull(),
            IndexNode::Branch(branch) => branch.children.len() > Branch::CHILDREN_MAX,
        };
        if !overfull {
            return None;
        }
        let (separator, right) = match Arc::make_mut(&mut self.node) {
            IndexNode::Leaf(leaf) => {
                let (separator, right) = leaf.split();
                (separator, IndexNode::Leaf(right))
            }
            IndexNode::Branch(branch) => {
                let (separator, right) = branch.split();
                (separator, IndexNode::Branch(right))
            }
        };
        self.summary = self.node.summary();
        Some((separator, Subtree::new(right)))
    }

    /// Drops what a compaction at `main` hides, in at most `leaves_left` leaves.
    pub fn prune(&mut self, main: Revision, leaves_left: &mut usize) {
        if self.summary.prunable_at > main || *leaves_left == 0 {
            return;
        }
        let pruned = match &*self.node {
            IndexNode::Leaf(leaf) => {
                *leaves_left -= 1;
                IndexNode::Leaf(leaf.pruned(main))
            }
            IndexNode::Branch(branch) => {
                let mut pruned = Branch::default();
                for (at, child) in branch.children.iter().enumerate() {
                    let mut child = child.clone();
                    child.prune(main, leaves_left);
                    let separator = at.checked_sub(1).map(|before| branch.separators.key(before));
                    pruned.push_merging(&separator.unwrap_or_default(), child);
                }
                IndexNode::Branch(pruned)
            }
        };
        *self = Subtree::new(pruned);
    }

    pub fn is_empty(&self) -> bool {
        match &*self.node {
            IndexNode::Leaf(leaf) => leaf.keys.len() == 0,
            IndexNode::Branch(branch) => branch.children.is_empty(),
        }
    }
}

impl IndexNode {
    fn summary(&self) -> SubtreeSummary {
        match self {
            IndexNode::Leaf(leaf) => leaf.summary(),
            IndexNode::Branch(branch) => branch
                .children
                .iter()
                .map(|child| child.summary)
                .fold(SubtreeSummary::EMPTY, SubtreeSummary::plus),
        }
    }

    fn merged(&self, separator: &[u8], right: &IndexNode) -> Option<IndexNode> {
        match (self, right) {
            (IndexNode::Leaf(left), IndexNode::Leaf(right)) => left.merged(right).map(IndexNode::Leaf),
            (IndexNode::Branch(left), IndexNode::Branch(right)) => {
                left.merged(separator, right).map(IndexNode::Branch)
            }
            _ => unreachable!("all leaves are equally deep"),
        }
    }
}

impl Branch {
    /// Copying a branch touches each child's reference count, so wider is not faster.
    pub const CHILDREN_MAX: usize = 24;

    /// The position of the child that holds `key`, or would hold it.
    pub fn child_for(&self, key: &[u8]) -> usize {
        match self.separators.search(key) {
            Ok(at) => at + 1,
            Err(at) => at,
        }
    }

    /// Appends a child. `separator` divides it from the child before, and is ignored for the first child.
    pub fn push(&mut self, separator: &[u8], child: Subtree) {
        if !self.children.is_empty() {
            self.separators.push(separator, &[]);
        }
        self.children.push(child);
    }

    /// Like [`Branch::push`], but drops an empty child, and merges a small one into the child before it.
    fn push_merging(&mut self, separator: &[u8], child: Subtree) {
        if child.is_empty() {
            return;
        }
        if let Some(last) = self.children.last_mut()
            && let Some(merged) = last.node.merged(separator, &child.node)
        {
            *last = Subtree::new(merged);
            return;
        }
        self.push(separator, child);
    }

    /// Both branches as one, if that leaves room to grow.
    fn merged(&self, separator: &[u8], right: &Branch) -> Option<Branch> {
        if self.children.len() + right.children.len() > Self::CHILDREN_MAX * 3 / 4 {
            return None;
        }
        let mut merged = self.clone();
        merged.push(separator, right.children[0].clone());
        for (at, child) in right.children[1..].iter().enumerate() {
            merged.push(&right.separators.key(at), child.clone());
        }
        Some(merged)
    }

    fn split(&mut self) -> (Vec<u8>, Branch) {
        let middle = self.children.len() / 2;
        let separator = self.separators.key(middle - 1);
        let separators = self.separators.slice(middle..self.separators.len());
        self.separators = self.separators.slice(0..middle - 1);
        (separator, Branch { separators, children: self.children.split_off(middle) })
    }
}
