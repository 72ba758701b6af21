//! Splits draft nodes into pages at the points where bbolt would, and encodes them.
//!
//! Children are written before their parent, and nested buckets before the bucket that holds them, because a
//! parent stores the page ids of what is below it.

use super::edit::Editor;
use super::output::PageWriter;
use crate::page::{self, BucketHeader, ELEMENTS_MAX, HEADER_BYTES, PageId, PageRun};
use crate::store::Pages;
use crate::tree::{
    Arena, BucketId, Draft, DraftSlot, NodeId, NodeLink, SlotContent, compare, fits_in, stored_bytes,
};
use crate::{Error, Result};

/// A split leaves at least this many elements before it, and at least one more than this after it.
const PIECE_SLOTS_MIN: usize = 2;

#[derive(Clone, Copy, PartialEq, Eq)]
enum NodeKind {
    Leaf,
    Branch,
}

/// Writes every changed bucket, and returns the new header of the root bucket.
pub(super) fn spill(pages: &Pages, draft: &mut Draft, output: &mut PageWriter) -> Result<BucketHeader> {
    let mut root = pages.snapshot.meta.root;
    let mut value = Vec::new();
    for bucket in draft.buckets_innermost_first() {
        if !draft[bucket].is_changed {
            continue;
        }
        value.clear();
        let header = Editor { pages, draft, bucket }.spill(output, &mut value)?;
        match draft[bucket].parent.take() {
            Some((bucket, name)) => {
                Editor { pages, draft, bucket }.put(&name, &value, SlotContent::Bucket)?
            }
            None => root = header,
        }
    }
    Ok(root)
}

impl Editor<'_> {
    /// Writes the bucket, and appends to `value` what its parent stores for it: the header, and the leaf too
    /// if the bucket is inline.
    fn spill(&mut self, output: &mut PageWriter, value: &mut Vec<u8>) -> Result<BucketHeader> {
        let root = self.rebalance()?;
        let is_inline = self.bucket != BucketId::ROOT && self.fits_inline(root);
        let page = if is_inline { BucketHeader::INLINE.first } else { self.write_tree(root, output)? };
        let header = BucketHeader { root: page, sequence: self.state().sequence };
        page::append(value, header);
        if is_inline {
            self.require_ascending(&self.draft[root].slots)?;
            encode(&self.draft.arena, &self.draft[root].slots, NodeKind::Leaf, BucketHeader::INLINE, value);
        }
        Ok(header)
    }

    /// Whether the bucket can be stored in its parent: it is a single leaf of at most a quarter of a page,
    /// with no nested bucket.
    fn fits_inline(&self, root: NodeId) -> bool {
        let slots = &self.draft[root].slots;
        slots.len() <= ELEMENTS_MAX
            && fits_in(slots, self.pages.snapshot.page_size() / 4)
            && slots.iter().all(|slot| slot.content == SlotContent::Value)
    }

    /// Writes a tree and returns its root page. If the root splits, new levels are added above it.
    fn write_tree(&mut self, root: NodeId, output: &mut PageWriter) -> Result<PageId> {
        if self.draft[root].slots.is_empty() {
            return self.write_page(&[], NodeKind::Leaf, output);
        }
        let mut level = Vec::new();
        self.write_node(root, output, &mut level)?;
        while level.len() > 1 {
            let children = std::mem::take(&mut level);
            self.write_pieces(&children, NodeKind::Branch, output, &mut level)?;
        }
        Ok(stored_child(&level[0]))
    }

    /// Writes a node after its children, and adds a slot to `parent` for each page that it became.
    fn write_node(
        &mut self,
        node: NodeId,
        output: &mut PageWriter,
        parent: &mut Vec<DraftSlot>,
    ) -> Result<()> {
        let slots = std::mem::take(&mut self.draft[node].slots);
        if self.draft[node].is_leaf {
            return self.write_pieces(&slots, NodeKind::Leaf, output, parent);
        }
        let mut children = Vec::with_capacity(slots.len());
        for slot in slots {
            match slot.child() {
                NodeLink::Stored(_) => children.push(slot),
                NodeLink::Draft(child) => self.write_node(child, output, &mut children)?,
            }
        }
        self.write_pieces(&children, NodeKind::Branch, output, parent)
    }

    /// Splits `slots` into pages and writes them. Adds a slot for each page to `parent`.
    fn write_pieces(
        &self,
        mut slots: &[DraftSlot],
        kind: NodeKind,
        output: &mut PageWriter,
        parent: &mut Vec<DraftSlot>,
    ) -> Result<()> {
        let page_size = self.pages.snapshot.page_size();
        let fill_bytes = self.fill_bytes();
        while !slots.is_empty() {
            let (piece, rest) = slots.split_at(first_piece_len(slots, page_size, fill_bytes));
            let page = self.write_page(piece, kind, output)?;
            parent.push(piece[0].leading_to(NodeLink::Stored(page)));
            slots = rest;
        }
        Ok(())
    }

    fn write_page(&self, slots: &[DraftSlot], kind: NodeKind, output: &mut PageWriter) -> Result<PageId> {
        let bytes = stored_bytes(slots);
        if u32::try_from(bytes).is_err() {
            return Err(Error::LeafSize(bytes));
        }
        self.require_ascending(slots)?;
        let run = output.allocate(bytes);
        output.write(run, |out| encode(&self.draft.arena, slots, kind, run, out))?;
        Ok(run.first)
    }

    fn require_ascending(&self, slots: &[DraftSlot]) -> Result<()> {
        let arena = &self.draft.arena;
        if slots.is_sorted_by(|a, b| compare(arena.key(a), arena.key(b)).is_lt()) {
            Ok(())
        } else {
            Err(self.damaged_since_open("its keys are out of order"))
        }
    }
}

/// How many of `slots` go into the next page.
fn first_piece_len(slots: &[DraftSlot], page_size: usize, fill_bytes: usize) -> usize {
    if slots.len() <= 2 * PIECE_SLOTS_MIN || (slots.len() <= ELEMENTS_MAX && fits_in(slots, page_size - 1)) {
        return slots.len();
    }
    let len_max = (slots.len() - PIECE_SLOTS_MIN - 1).min(ELEMENTS_MAX);
    let mut bytes = HEADER_BYTES;
    let mut fitting = 0;
    for slot in &slots[..len_max] {
        bytes += slot.stored_bytes();
        if bytes > fill_bytes {
            break;
        }
        fitting += 1;
    }
    PIECE_SLOTS_MIN.max(fitting)
}

fn encode(arena: &Arena, slots: &[DraftSlot], kind: NodeKind, run: PageRun, out: &mut Vec<u8>) {
    assert!(slots.len() <= ELEMENTS_MAX, "a node has no more elements than its header can count");
    assert!(kind == NodeKind::Leaf || !slots.is_empty(), "a branch has children");
    let start = out.len();
    if kind == NodeKind::Leaf {
        page::encode_leaf(run, slots.iter().map(|slot| arena.entry(slot)), out);
    } else {
        page::encode_branch(run, slots.iter().map(|slot| (arena.key(slot), stored_child(slot))), out);
    }
    debug_assert_eq!(
        out.len() - start,
        stored_bytes(slots),
        "a node takes the bytes that were planned for it"
    );
}

fn stored_child(slot: &DraftSlot) -> PageId {
    match slot.child() {
        NodeLink::Stored(page) => page,
        NodeLink::Draft(_) => unreachable!("children are written before their parent"),
    }
}
