//! Finds the watched ranges that contain a key. Single keys are in a hash map. Other ranges are in an
//! interval treap: a search tree that is balanced by random priorities, in which each node knows how far its
//! subtree's ranges reach.

use std::cmp::Ordering;
use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use retcd_formats::KeyRange;

/// An owned [`KeyRange`], in the form that requests give it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct WatchedRange {
    pub key: Arc<[u8]>,
    pub range_end: Option<Arc<[u8]>>,
}

impl WatchedRange {
    pub fn size_bytes(&self) -> usize {
        self.key.len() + self.range_end.as_ref().map_or(0, |end| end.len())
    }

    pub fn range(&self) -> KeyRange<'_> {
        KeyRange::new(&self.key, self.range_end.as_deref().unwrap_or_default())
    }

    /// A sort key for the end of a range: whether it is unbounded, then its end key.
    fn reach(&self) -> (bool, &[u8]) {
        let end = self.range_end.as_deref().unwrap_or_default();
        (end == b"\0", end)
    }
}

/// Maps each distinct range to a number, which is the slot of its group of watchers.
#[derive(Default)]
pub(super) struct Intervals {
    points: HashMap<Arc<[u8]>, usize>,
    ranges: Treap,
    /// Decides only the treap's shape, never the order of its results.
    priorities: RandomState,
}

type Treap = Option<Box<TreapNode>>;

struct TreapNode {
    span: WatchedRange,
    value: usize,
    priority: u64,
    /// The span in this subtree that ends last.
    furthest: WatchedRange,
    /// The subtrees of the lower and of the higher ranges.
    children: [Treap; 2],
}

impl Intervals {
    pub fn get(&self, span: &WatchedRange) -> Option<usize> {
        if span.range_end.is_none() {
            return self.points.get(&span.key).copied();
        }
        let mut node = self.ranges.as_ref()?;
        while node.span != *span {
            node = node.children[usize::from(*span > node.span)].as_ref()?;
        }
        Some(node.value)
    }

    /// Adds a range, which must not be there yet.
    pub fn insert(&mut self, span: WatchedRange, value: usize) {
        if span.range_end.is_none() {
            self.points.insert(span.key, value);
            return;
        }
        let [below, above] = split_around(self.ranges.take(), &span);
        let node = TreapNode {
            priority: self.priorities.hash_one(&span),
            furthest: span.clone(),
            span,
            value,
            children: [None, None],
        };
        self.ranges = join(join(below, Some(Box::new(node))), above);
    }

    pub fn remove(&mut self, span: &WatchedRange) {
        if span.range_end.is_none() {
            self.points.remove(&span.key);
            return;
        }
        let [below, above] = split_around(self.ranges.take(), span);
        self.ranges = join(below, above);
    }

    /// Visits the number of each range that contains `key`.
    pub fn holding(&self, key: &[u8], visit: &mut impl FnMut(usize)) {
        if let Some(&value) = self.points.get(key) {
            visit(value);
        }
        visit_containing(&self.ranges, key, visit);
    }
}

fn visit_containing(treap: &Treap, key: &[u8], visit: &mut impl FnMut(usize)) {
    let Some(node) = treap else { return };
    if node.furthest.range().ends_before(key) {
        return;
    }
    visit_containing(&node.children[0], key, visit);
    if *node.span.key <= *key {
        if node.span.range().contains(key) {
            visit(node.value);
        }
        visit_containing(&node.children[1], key, visit);
    }
}

/// Splits a treap into the ranges below `span` and those above it. `span` itself is dropped.
fn split_around(treap: Treap, span: &WatchedRange) -> [Treap; 2] {
    let Some(mut node) = treap else { return [None, None] };
    let side = match span.cmp(&node.span) {
        Ordering::Equal => return node.children,
        ordering => usize::from(ordering.is_gt()),
    };
    // The node stays on the side opposite to `span`, and keeps the half of its child that is on that side.
    let mut halves = split_around(node.children[side].take(), span);
    node.children[side] = halves[1 - side].take();
    halves[1 - side] = refreshed(node);
    halves
}

/// Joins two treaps. Every range in `below` must sort before every range in `above`.
fn join(below: Treap, above: Treap) -> Treap {
    match (below, above) {
        (Some(mut below), Some(above)) if below.priority > above.priority => {
            below.children[1] = join(below.children[1].take(), Some(above));
            refreshed(below)
        }
        (below @ Some(_), Some(mut above)) => {
            above.children[0] = join(below, above.children[0].take());
            refreshed(above)
        }
        (below, above) => below.or(above),
    }
}

/// Recomputes `furthest` for a node whose children have changed.
fn refreshed(mut node: Box<TreapNode>) -> Treap {
    let children = node.children.iter().flatten().map(|child| &child.furthest);
    node.furthest = children.fold(&node.span, |a, b| std::cmp::max_by_key(a, b, |span| span.reach())).clone();
    Some(node)
}
