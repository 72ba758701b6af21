//! Merges the draft nodes that are too small to store. Nodes may come out of any size, since they
//! are cut into pages afterwards.
//!
//! No branch is left with a single child: Go's bbolt panics when it comes to rebalance that child.

use super::edit::Editor;
use crate::Result;
use crate::tree::{NodeId, NodeLink, fits_in};

impl Editor<'_> {
    /// Merges the bucket's small nodes, drops root branches that have only one child, and returns the new
    /// root.
    pub(super) fn rebalance(&mut self) -> Result<NodeId> {
        let mut root = self.draft.editable_root(self.pages, self.bucket)?;
        self.rebalance_below(root)?;
        while !self.draft[root].is_leaf && self.draft[root].slots.len() == 1 {
            root = self.draft.editable_child(self.pages, root, 0)?;
        }
        Ok(root)
    }

    /// How many bytes a page is filled to when a node is split.
    pub(super) fn fill_bytes(&self) -> usize {
        (self.pages.snapshot.page_size() as f64 * self.draft[self.bucket].fill_percent) as usize
    }

    fn rebalance_below(&mut self, parent: NodeId) -> Result<()> {
        if self.draft[parent].is_leaf {
            return Ok(());
        }
        self.join_split_nodes(parent)?;
        let mut index = 0;
        while let Some(slot) = self.draft[parent].slots.get(index) {
            if let NodeLink::Draft(child) = slot.child() {
                self.rebalance_below(child)?;
                if self.draft[parent].slots.len() > 1 && self.is_too_small(child) {
                    // The merged node is looked at again: an only child in it now has siblings.
                    index = index.saturating_sub(1);
                    self.merge_with_next(parent, index)?;
                    continue;
                }
            }
            index += 1;
        }
        Ok(())
    }

    /// Undoes the splits that edits have made among the children of `parent`.
    fn join_split_nodes(&mut self, parent: NodeId) -> Result<()> {
        let mut slots = std::mem::take(&mut self.draft[parent].slots);
        // The slots that remain are moved to the front, and `kept` counts them.
        let mut kept = 0;
        for index in 0..slots.len() {
            let slot = slots[index];
            if kept > 0
                && let NodeLink::Draft(right) = slot.child()
                && self.draft[right].is_split_off
            {
                self.draft[right].is_split_off = false;
                if let NodeLink::Draft(left) = slots[kept - 1].child() {
                    self.join(left, right)?;
                    continue;
                }
            }
            slots[kept] = slot;
            kept += 1;
        }
        slots.truncate(kept);
        self.draft[parent].slots = slots;
        Ok(())
    }

    fn merge_with_next(&mut self, parent: NodeId, index: usize) -> Result<()> {
        let left = self.draft.editable_child(self.pages, parent, index)?;
        let right = self.draft.editable_child(self.pages, parent, index + 1)?;
        self.join(left, right)?;
        self.draft[parent].slots.remove(index + 1);
        self.draft[parent].has_shrunk = true;
        Ok(())
    }

    /// Moves all the elements of `right` to the end of `left`.
    fn join(&mut self, left: NodeId, right: NodeId) -> Result<()> {
        if self.draft[left].is_leaf != self.draft[right].is_leaf {
            return Err(self.damaged_since_open("a leaf has a branch beside it"));
        }
        let slots = std::mem::take(&mut self.draft[right].slots);
        self.draft[left].slots.extend(slots);
        self.draft[left].has_shrunk |= self.draft[right].has_shrunk;
        Ok(())
    }

    /// Whether a node must be merged with a sibling. A node that has lost no element is merged only if it is
    /// an empty leaf or a branch with one child.
    fn is_too_small(&self, node: NodeId) -> bool {
        let node = &self.draft[node];
        let too_few = if node.is_leaf { 1 } else { 2 };
        let is_sparse = || node.slots.len() <= too_few || fits_in(&node.slots, self.fill_bytes() / 2);
        node.slots.len() < too_few || (node.has_shrunk && is_sparse())
    }
}

#[cfg(test)]
mod tests {
    use retcd_disk::SimDisk;

    use crate::tree::Walk;
    use crate::{Db, Options};

    #[test]
    fn no_pattern_of_deletes_leaves_an_only_child_or_an_empty_leaf() {
        // Keys this long give branches of two or three children, and a tall tree.
        let key = |number: u16| number.to_be_bytes().repeat(150);
        retcd_testkit::for_seeds(40, |rng| {
            let options = Options::default().create(true).page_size(1024);
            let db = Db::open_on(&SimDisk::new(), "/db".as_ref(), options).unwrap();
            for round in 0..5 {
                let mut tx = db.write().unwrap();
                let mut bucket = tx.create_bucket_if_missing(b"b").unwrap();
                let kept_one_in = rng.u16(2..80);
                for number in rng.u16(..100)..rng.u16(100..300) {
                    if round == 0 || rng.u16(..kept_one_in) == 0 {
                        bucket.put(&key(number), b"").unwrap();
                    } else {
                        bucket.delete(&key(number)).unwrap();
                    }
                }
                tx.commit().unwrap();

                let tx = db.read();
                let walked = Walk::new(tx.visible()).bucket_and_nested(tx.root(), |_, at| {
                    let len_min = if at.node.is_leaf() { usize::from(at.depth > 1) } else { 2 };
                    assert!(at.node.len() >= len_min);
                });
                walked.unwrap();
            }
        });
    }
}
