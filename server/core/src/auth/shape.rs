//! Works out the shape of the red-black tree in which etcd keeps a user's grants. Whether etcd permits a
//! reversed range (`range_end < key`) depends on which grant is an ancestor of which, and all members must
//! give the same answer. See `Grants::covers_reversed_range`, which is the only user of this module.
//!
//! A node is named by the index of its item. A side is 0 for the left child, and 1 for the right.

#[derive(Clone, Default)]
struct RedBlackNode {
    parent: Option<usize>,
    children: [Option<usize>; 2],
    is_black: bool,
}

/// The parent of each item once they have been inserted in order, equal ones going right.
pub(super) fn parents<T: Ord>(items: &[T]) -> Vec<Option<usize>> {
    let mut tree = RedBlackTree { nodes: vec![RedBlackNode::default(); items.len()], root: None };
    for (new, item) in items.iter().enumerate() {
        let mut place = None;
        let mut next = tree.root;
        while let Some(at) = next {
            let side = usize::from(*item >= items[at]);
            place = Some((at, side));
            next = tree.nodes[at].children[side];
        }
        tree.attach(Some(new), place);
        tree.rebalance(new);
    }
    tree.nodes.into_iter().map(|node| node.parent).collect()
}

struct RedBlackTree {
    nodes: Vec<RedBlackNode>,
    root: Option<usize>,
}

impl RedBlackTree {
    /// Restores the rule that no red node has a red parent, after `red` has been attached.
    fn rebalance(&mut self, mut red: usize) {
        while let Some((parent, side)) = self.place_of(red)
            && !self.nodes[parent].is_black
        {
            let (grandparent, parent_side) = self.place_of(parent).expect("the root is black");
            self.nodes[grandparent].is_black = false;
            let uncle = self.nodes[grandparent].children[1 - parent_side];
            if let Some(uncle) = uncle
                && !self.nodes[uncle].is_black
            {
                self.nodes[parent].is_black = true;
                self.nodes[uncle].is_black = true;
                red = grandparent;
            } else {
                let middle = if side == parent_side {
                    parent
                } else {
                    self.lift(red);
                    red
                };
                self.lift(middle);
                self.nodes[middle].is_black = true;
                break;
            }
        }
        if let Some(root) = self.root {
            self.nodes[root].is_black = true;
        }
    }

    /// Rotates a node above its parent.
    fn lift(&mut self, node: usize) {
        let (parent, side) = self.place_of(node).expect("only children are lifted");
        self.attach(Some(node), self.place_of(parent));
        self.attach(self.nodes[node].children[1 - side], Some((parent, side)));
        self.attach(Some(parent), Some((node, 1 - side)));
    }

    /// A node's parent, and the side on which the node hangs. `None` for the root.
    fn place_of(&self, node: usize) -> Option<(usize, usize)> {
        let parent = self.nodes[node].parent?;
        let side = usize::from(self.nodes[parent].children[1] == Some(node));
        Some((parent, side))
    }

    /// Hangs `node` below a parent on one side, or makes it the root if `place` is `None`.
    fn attach(&mut self, node: Option<usize>, place: Option<(usize, usize)>) {
        match place {
            Some((parent, side)) => self.nodes[parent].children[side] = node,
            None => self.root = node,
        }
        if let Some(node) = node {
            self.nodes[node].parent = place.map(|(parent, _)| parent);
        }
    }
}

#[test]
fn rotations_and_recolourings_give_the_textbook_shape() {
    assert_eq!(parents(&[1, 3, 2]), [Some(2), Some(2), None]);
    assert_eq!(parents(&[1, 2, 3, 4, 5]), [Some(1), None, Some(3), Some(1), Some(3)]);
}
