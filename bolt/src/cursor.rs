//! Cursors and iterators over a bucket.
//!
//! A cursor keeps its path from the root in a fixed array. On a damaged file it ends with an error, even if
//! the branches form a cycle or share their children.

use std::iter::FusedIterator;

use crate::page::PageId;
use crate::tree::{DEPTH_MAX, Node, NodeLink, TreeRoot, VisibleNodes};
use crate::{Entry, Error, Result};

/// How many leaves ahead of its position a scan prefetches.
const PREFETCH_DISTANCE: isize = 2;

/// A position in a bucket. It never allocates.
///
/// A new cursor is outside the bucket: `next` gives the first entry and `prev` the last. One that
/// ran off an end stays there, and stepping back gives the entry at that end.
#[derive(Clone)]
pub struct Cursor<'tx> {
    visible: VisibleNodes<'tx>,
    root: TreeRoot,
    /// The branches above `leaf`, each with the index of the child that was taken.
    path: [(NodeLink, usize); DEPTH_MAX],
    /// How much of `path` is in use.
    depth: usize,
    leaf: Option<Node<'tx>>,
    /// The position in `leaf`, from -1 (before its first element) to its length (after its last).
    index: isize,
    /// Steps forward less steps backward, from leaf to leaf, since the last jump. Branches that share a child
    /// can make a small file look endless. That is noticed when this exceeds the number of nodes.
    net_leaf_steps: i64,
}

/// Which element a descent looks for.
#[derive(Clone, Copy)]
enum SeekTarget<'a> {
    First,
    Last,
    Key(&'a [u8]),
}

#[derive(Clone, Copy)]
enum Direction {
    Forward = 1,
    Backward = -1,
}

impl Direction {
    /// The end at which a cursor that moves in this direction enters a subtree.
    fn near_end(self) -> SeekTarget<'static> {
        match self {
            Direction::Forward => SeekTarget::First,
            Direction::Backward => SeekTarget::Last,
        }
    }
}

impl<'tx> Cursor<'tx> {
    pub(crate) fn new(visible: VisibleNodes<'tx>, root: TreeRoot) -> Cursor<'tx> {
        let path = [(NodeLink::Stored(PageId(0)), 0); DEPTH_MAX];
        Cursor { visible, root, path, depth: 0, leaf: None, index: 0, net_leaf_steps: 0 }
    }

    /// Moves to the lowest key. `None` if the bucket is empty.
    pub fn first(&mut self) -> Result<Option<Entry<'tx>>> {
        self.jump(SeekTarget::First)?;
        self.settle(Direction::Forward)?;
        self.entry()
    }

    /// Moves to the highest key. `None` if the bucket is empty.
    pub fn last(&mut self) -> Result<Option<Entry<'tx>>> {
        self.jump(SeekTarget::Last)?;
        self.settle(Direction::Backward)?;
        self.entry()
    }

    /// Moves to the first entry at or after `key`.
    pub fn seek(&mut self, key: &[u8]) -> Result<Option<Entry<'tx>>> {
        self.jump(SeekTarget::Key(key))?;
        self.settle(Direction::Forward)?;
        self.entry()
    }

    /// Moves to the next entry. Returns `None` once the cursor is past the last one.
    #[inline(always)]
    #[expect(clippy::should_implement_trait, reason = "a cursor also moves back; `Iter` is the iterator")]
    pub fn next(&mut self) -> Result<Option<Entry<'tx>>> {
        self.step(Direction::Forward)?;
        self.entry()
    }

    /// Moves to the previous entry. Returns `None` once the cursor is before the first one.
    #[inline(always)]
    pub fn prev(&mut self) -> Result<Option<Entry<'tx>>> {
        self.step(Direction::Backward)?;
        self.entry()
    }

    // Moving and decoding are kept apart so that a step within a leaf stays in the caller's registers.
    #[inline(always)]
    fn step(&mut self, direction: Direction) -> Result<()> {
        self.index += direction as isize;
        if self.leaf_if_on_it().is_some() { Ok(()) } else { self.settle(direction) }
    }

    #[inline(always)]
    fn entry(&self) -> Result<Option<Entry<'tx>>> {
        let Some(leaf) = self.leaf_if_on_it() else { return Ok(None) };
        Ok(Some(leaf.entry(self.index as usize)?.public()))
    }

    /// The current leaf, if `index` is at one of its elements. An index of -1 wraps around and fails the
    /// comparison too.
    #[inline(always)]
    fn leaf_if_on_it(&self) -> Option<&Node<'tx>> {
        self.leaf.as_ref().filter(|leaf| (self.index as usize) < leaf.len())
    }

    /// From a position that is off its leaf, moves to the nearest entry in `direction`, if any.
    fn settle(&mut self, direction: Direction) -> Result<()> {
        while self.leaf_if_on_it().is_none() {
            let Some(leaf) = &self.leaf else {
                self.jump(direction.near_end())?;
                continue;
            };
            self.index = self.index.clamp(-1, leaf.len() as isize);
            if !self.enter_neighbour(direction)? {
                break;
            }
        }
        Ok(())
    }

    /// Moves to the near end of the adjacent leaf. Returns false if there is none.
    fn enter_neighbour(&mut self, direction: Direction) -> Result<bool> {
        for level in (0..self.depth).rev() {
            let (link, taken) = self.path[level];
            let branch = self.visible.node(link)?;
            let index = taken.wrapping_add_signed(direction as isize);
            if index >= branch.len() {
                continue;
            }
            self.net_leaf_steps += direction as i64;
            let nodes_max = self.visible.pages.snapshot.end.0 + self.visible.draft.node_count();
            if self.net_leaf_steps.unsigned_abs() > nodes_max {
                let location = self.visible.location(&branch);
                return Err(location.corrupt("the bucket's branches reach some leaves twice"));
            }
            self.path[level] = (link, index);
            self.depth = level + 1;
            let ahead = index.wrapping_add_signed(direction as isize * PREFETCH_DISTANCE);
            if let Some(page) = branch.page().filter(|page| ahead < page.len()) {
                self.visible.pages.prefetch(page.child(ahead));
            }
            self.descend(TreeRoot::Linked(branch.child(index)), direction.near_end())?;
            if let Some(leaf) = &self.leaf {
                leaf.prefetch_keys();
            }
            return Ok(true);
        }
        Ok(false)
    }

    /// Starts again from the root, and descends to `target`.
    fn jump(&mut self, target: SeekTarget) -> Result<()> {
        self.depth = 0;
        self.net_leaf_steps = 0;
        self.descend(self.root, target)
    }

    /// Descends from `from` to a leaf, extending the path. A failure leaves the cursor outside the bucket.
    fn descend(&mut self, mut from: TreeRoot, target: SeekTarget) -> Result<()> {
        self.leaf = None;
        loop {
            let node = self.visible.root(from)?;
            if node.is_leaf() {
                self.index = match target {
                    SeekTarget::First => 0,
                    SeekTarget::Last => node.len() as isize - 1,
                    SeekTarget::Key(key) => node.search(key)?.unwrap_or_else(|above| above) as isize,
                };
                self.leaf = Some(node);
                return Ok(());
            }
            let link = from.link().expect("an inline root is a leaf");
            let index = match target {
                SeekTarget::First => 0,
                SeekTarget::Last => node.len() - 1,
                SeekTarget::Key(key) => node.child_for(key)?,
            };
            if self.depth >= DEPTH_MAX {
                return Err(self.visible.too_deep(&node));
            }
            self.path[self.depth] = (link, index);
            self.depth += 1;
            from = TreeRoot::Linked(node.child(index));
        }
    }
}

/// A bucket's entries in key order. An error is the last item.
pub struct Iter<'tx> {
    /// Positioned just before the next entry.
    cursor: Cursor<'tx>,
    /// The error from seeking the first key, which becomes the only item.
    failed_start: Option<Error>,
    is_done: bool,
}

impl<'tx> Iter<'tx> {
    pub(crate) fn new(mut cursor: Cursor<'tx>, from: &[u8]) -> Iter<'tx> {
        let failed_start = cursor.jump(SeekTarget::Key(from)).err();
        cursor.index -= 1;
        Iter { cursor, is_done: failed_start.is_some(), failed_start }
    }
}

impl<'tx> Iterator for Iter<'tx> {
    type Item = Result<Entry<'tx>>;

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        if self.is_done {
            return self.failed_start.take().map(Err);
        }
        // Field by field: moving the entry whole also copies its padding, which stalls the processor.
        match self.cursor.next() {
            Ok(Some(Entry { key, value, is_bucket })) => Some(Ok(Entry { key, value, is_bucket })),
            end => {
                self.is_done = true;
                end.err().map(Err)
            }
        }
    }
}

impl FusedIterator for Iter<'_> {}
