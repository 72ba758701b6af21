//! Builds the index in one pass over sorted keys, as at start. Nodes are filled to five sixths, so that the
//! first writes do not split them all.

use super::Index;
use super::history::IndexRecord;
use super::leaf::LeafBuilder;
use super::node::{Branch, IndexNode, Subtree};
use super::packed::separator;

/// Builds an index bottom-up from keys given in order.
#[derive(Default)]
pub(crate) struct IndexBuilder {
    leaf_builder: LeafBuilder,
    /// Finished leaves, each after the separator that precedes it.
    leaves: Vec<(Vec<u8>, Subtree)>,
    /// The last key of the last finished leaf.
    last_key: Option<Vec<u8>>,
}

impl IndexBuilder {
    /// Adds the next key with its records, oldest first.
    pub fn push(&mut self, key: &[u8], records: &[IndexRecord]) {
        self.leaf_builder.push(key, records);
        if self.leaf_builder.is_full() {
            self.finish_leaf();
        }
    }

    pub fn finish(mut self) -> Index {
        self.finish_leaf();
        let mut level = self.leaves;
        while level.len() > 1 {
            level = level.chunks(Branch::CHILDREN_MAX * 5 / 6).map(branch_over).collect();
        }
        level.pop().map_or_else(Index::default, |(_, root)| Index { root })
    }

    fn finish_leaf(&mut self) {
        let leaf = self.leaf_builder.finish();
        let Some(last) = leaf.keys.len().checked_sub(1) else { return };
        let before = self.last_key.replace(leaf.keys.key(last));
        let boundary = before.map(|before| separator(&before, &leaf.keys.key(0)));
        self.leaves.push((boundary.unwrap_or_default(), Subtree::new(IndexNode::Leaf(leaf))));
    }
}

/// Makes a branch of these children, and returns it after the separator that precedes it.
fn branch_over(children: &[(Vec<u8>, Subtree)]) -> (Vec<u8>, Subtree) {
    let mut branch = Branch::default();
    for (separator, child) in children {
        branch.push(separator, child.clone());
    }
    (children[0].0.clone(), Subtree::new(IndexNode::Branch(branch)))
}
