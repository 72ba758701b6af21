//! Visits every node of a bucket in key order, checking each on the way.
//!
//! A walk keeps one page for each level and one bit for each page of the file. It enters no page twice, so it
//! ends whatever the file holds.

use super::{DEPTH_MAX, Node, NodeLink, PageSet, TreeRoot, VisibleNodes, compare};
use crate::page::{ELEMENT_BYTES, HEADER_BYTES, Page, PageId, PageRun};
use crate::{DamagedRange, Error, Result};

pub(crate) struct Walk<'tx> {
    visible: VisibleNodes<'tx>,
    /// The pages that the walk has entered so far.
    pub reached: PageSet,
    /// If set, damage is noted here and stepped over. Otherwise it ends the walk.
    pub damage: Option<Vec<Error>>,
    /// The nodes that the walk has stepped over.
    pub damaged_ranges: Vec<DamagedRange>,
}

/// A node that the walk has reached. Its elements are in bounds and in order.
pub(crate) struct Visit<'a> {
    pub node: Node<'a>,
    /// `None` for an inline leaf.
    pub link: Option<NodeLink>,
    /// The node's level in its bucket, which is 1 for the root.
    pub depth: usize,
}

/// The keys that a node's ancestors allow it: from `low` on, and below `high`.
#[derive(Clone, Copy, Default)]
struct NodeKeyBounds<'a> {
    low: Option<&'a [u8]>,
    high: Option<&'a [u8]>,
}

/// The state of the walk through one bucket.
struct Descent<'a, E> {
    visit: &'a mut dyn FnMut(&Visit) -> Result<(), E>,
    /// The depth of the first leaf, which all the other leaves of the bucket must share.
    leaf_depth: Option<usize>,
}

impl<'tx> Walk<'tx> {
    pub fn new(visible: VisibleNodes<'tx>) -> Walk<'tx> {
        let reached = PageSet::below(visible.pages.snapshot.end);
        Walk { visible, reached, damage: None, damaged_ranges: Vec::new() }
    }

    /// Visits the nodes of one bucket, parents first.
    pub fn bucket<E: From<Error>>(
        &mut self,
        root: TreeRoot,
        mut visit: impl FnMut(&Visit) -> Result<(), E>,
    ) -> Result<(), E> {
        self.descend(root, 1, NodeKeyBounds::default(), &mut Descent { visit: &mut visit, leaf_depth: None })
    }

    /// Marks pages as reached. Fails if one of them was reached before.
    pub fn claim(&mut self, run: PageRun) -> Result<()> {
        for id in run.ids().map(PageId) {
            if !self.reached.insert(id) {
                return Err(self.visible.pages.snapshot.location(id).corrupt("the page is reached twice"));
            }
        }
        Ok(())
    }

    /// If the walk steps over damage and `result` is damage, notes it and returns `None`. Any other result is
    /// passed on.
    pub fn tolerate<T>(&mut self, result: Result<T>) -> Result<Option<T>> {
        match (result, &mut self.damage) {
            (Err(error @ Error::Corrupt { .. }), Some(damage)) => {
                damage.push(error);
                Ok(None)
            }
            (result, _) => result.map(Some),
        }
    }

    /// Like [`Walk::tolerate`], for a result that concerns the node with these bounds.
    fn tolerate_node<T>(&mut self, result: Result<T>, bounds: NodeKeyBounds) -> Result<Option<T>> {
        if let Err(Error::Corrupt { problem, .. }) = &result {
            self.damaged_ranges.push(DamagedRange {
                problem: problem.clone(),
                from: bounds.low.map(<[u8]>::to_vec),
                before: bounds.high.map(<[u8]>::to_vec),
            });
        }
        self.tolerate(result)
    }

    fn descend<E: From<Error>>(
        &mut self,
        root: TreeRoot,
        depth: usize,
        bounds: NodeKeyBounds,
        descent: &mut Descent<E>,
    ) -> Result<(), E> {
        let entered = self.visible.with_root(root, |node| {
            let at = Visit { node, link: root.link(), depth };
            let checked = self.check_node(&at, bounds, &mut descent.leaf_depth);
            if self.tolerate_node(checked, bounds)?.is_none() {
                return Ok(());
            }
            (descent.visit)(&at)?;
            if node.is_leaf() { Ok(()) } else { self.descend_children(&at, bounds, descent) }
        });
        // The outer error is a failure to read this node. The inner one comes from the visitor or from below.
        self.tolerate_node(entered, bounds)?.unwrap_or(Ok(()))
    }

    fn descend_children<E: From<Error>>(
        &mut self,
        Visit { node, depth, .. }: &Visit,
        bounds: NodeKeyBounds,
        descent: &mut Descent<E>,
    ) -> Result<(), E> {
        for index in 0..node.len() {
            // A draft branch does not keep its first key current.
            let is_stale = index == 0 && node.page().is_none();
            let low = if is_stale { bounds.low } else { Some(node.key(index)?) };
            let high = if index + 1 < node.len() { Some(node.key(index + 1)?) } else { bounds.high };
            let child = node.child(index);
            let child_bounds = NodeKeyBounds { low, high };
            if self.tolerate_node(self.check_reference(node, index), child_bounds)?.is_some() {
                self.descend(TreeRoot::Linked(child), depth + 1, child_bounds, descent)?;
            }
        }
        Ok(())
    }

    /// Checks a stored node before it is visited, and marks its pages as reached.
    fn check_node(
        &mut self,
        at: &Visit,
        bounds: NodeKeyBounds,
        leaf_depth: &mut Option<usize>,
    ) -> Result<()> {
        let Some(page) = at.node.page() else { return Ok(()) };
        if at.link.is_some() {
            self.claim(page.header.run())?;
        }
        if !page.is_leaf() && at.depth == DEPTH_MAX {
            return Err(self.visible.too_deep(&at.node));
        }
        if page.is_leaf() {
            let expected_depth = *leaf_depth.get_or_insert(at.depth);
            if at.depth != expected_depth {
                return Err(page.location.corrupt("the leaf is not as deep as the others of its bucket"));
            }
        }
        check_elements(page, bounds)
    }

    /// Checks that a branch's child is a data page. This is done before entering the child, so that an
    /// invalid id is reported where it is stored.
    fn check_reference(&self, branch: &Node, index: usize) -> Result<()> {
        match branch.page() {
            Some(page) if !self.visible.pages.holds(page.child(index)) => {
                let id = page.child(index).0;
                let what =
                    format!("element {index} refers to page {id}, which is not among the file's data pages");
                Err(page.location_of_element(index).corrupt(what))
            }
            _ => Ok(()),
        }
    }
}

/// Checks that the keys are not empty, ascend and lie within `bounds`, and that the elements fit the page.
fn check_elements(page: &Page, bounds: NodeKeyBounds) -> Result<()> {
    let mut previous: Option<&[u8]> = None;
    let mut used_bytes = HEADER_BYTES;
    for index in 0..page.len() {
        let key = page.key(index)?;
        used_bytes += ELEMENT_BYTES + page.data_len(index)?;
        let flaw = if key.is_empty() {
            "has an empty key"
        } else if used_bytes > page.bytes.len() {
            "overlaps others"
        } else if previous.is_some_and(|previous| compare(previous, key).is_ge()) {
            "is out of order"
        } else if (index == 0 && bounds.low.is_some_and(|low| key < low))
            || (index + 1 == page.len() && bounds.high.is_some_and(|high| key >= high))
        {
            "has a key outside the range that its parent gives the page"
        } else {
            previous = Some(key);
            continue;
        };
        return Err(page.location_of_element(index).corrupt(format_args!("element {index} {flaw}")));
    }
    Ok(())
}
