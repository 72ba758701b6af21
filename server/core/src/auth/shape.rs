//! The shape of a red-black tree. etcd keeps a user's grants in one, and its verdict on a range that
//! ends before it starts depends on which grant lies above which. Members must agree even on that.

#[derive(Clone, Default)]
struct Node {
    parent: Option<usize>,
    children: [Option<usize>; 2],
    is_black: bool,
}

/// The parent of each item once they have been inserted in order, equal ones going right.
pub(super) fn parents<T: Ord>(items: &[T]) -> Vec<Option<usize>> {
    let mut tree = Tree { nodes: vec![Node::default(); items.len()], root: None };
    for (new, item) in items.iter().enumerate() {
        let (mut place, mut next) = (None, tree.root);
        while let Some(at) = next {
            let side = usize::from(*item >= items[at]);
            (place, next) = (Some((at, side)), tree.nodes[at].children[side]);
        }
        tree.attach(Some(new), place);
        tree.rebalance(new);
    }
    tree.nodes.into_iter().map(|node| node.parent).collect()
}

struct Tree {
    nodes: Vec<Node>,
    root: Option<usize>,
}

impl Tree {
    fn rebalance(&mut self, mut red: usize) {
        while let Some((parent, side)) =
            self.place_of(red).filter(|(parent, _)| !self.nodes[*parent].is_black)
        {
            let (grandparent, parent_side) = self.place_of(parent).expect("the root is black");
            self.nodes[grandparent].is_black = false;
            match self.nodes[grandparent].children[1 - parent_side]
                .filter(|uncle| !self.nodes[*uncle].is_black)
            {
                Some(uncle) => {
                    (self.nodes[parent].is_black, self.nodes[uncle].is_black) = (true, true);
                    red = grandparent;
                }
                None => {
                    let middle = if side == parent_side { parent } else { self.lift(red) };
                    self.lift(middle);
                    self.nodes[middle].is_black = true;
                    break;
                }
            }
        }
        self.root.into_iter().for_each(|root| self.nodes[root].is_black = true);
    }

    /// Rotates a node above its parent.
    fn lift(&mut self, node: usize) -> usize {
        let (parent, side) = self.place_of(node).expect("only children are lifted");
        self.attach(Some(node), self.place_of(parent));
        self.attach(self.nodes[node].children[1 - side], Some((parent, side)));
        self.attach(Some(parent), Some((node, 1 - side)));
        node
    }

    /// Its parent, and which child it is.
    fn place_of(&self, node: usize) -> Option<(usize, usize)> {
        self.nodes[node]
            .parent
            .map(|parent| (parent, usize::from(self.nodes[parent].children[1] == Some(node))))
    }

    fn attach(&mut self, node: Option<usize>, place: Option<(usize, usize)>) {
        match place {
            Some((parent, side)) => self.nodes[parent].children[side] = node,
            None => self.root = node,
        }
        node.into_iter().for_each(|node| self.nodes[node].parent = place.map(|(parent, _)| parent));
    }
}

#[test]
fn rotations_and_recolourings_give_the_textbook_shape() {
    assert_eq!(parents(&[1, 3, 2]), [Some(2), Some(2), None]);
    assert_eq!(parents(&[1, 2, 3, 4, 5]), [Some(1), None, Some(3), Some(1), Some(3)]);
}
