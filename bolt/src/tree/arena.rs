//! The keys and values of a draft, end to end in one buffer. Nodes hold only small slots that point
//! into it, so a put allocates nothing, and splits and merges move no data.

use super::NodeLink;
use crate::Entry;
use crate::page::{ELEMENT_BYTES, HEADER_BYTES};

/// A buffer up to this size is kept for the next transaction, which spares it the page faults.
const RECYCLED_BYTES_MAX: usize = 1 << 25;

#[derive(Default)]
pub(crate) struct Arena(Vec<u8>);

/// An element of a draft node.
#[derive(Clone, Copy)]
pub(crate) struct DraftSlot {
    /// Where the key starts. The value follows it.
    start: usize,
    key_len: u32,
    value_len: u32,
    pub content: SlotContent,
}

/// What an element holds: a value or a nested bucket in a leaf, or a child in a branch.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum SlotContent {
    Value,
    Bucket,
    Child(NodeLink),
}

impl Arena {
    pub const fn new() -> Arena {
        Arena(Vec::new())
    }

    /// Empties the arena, and keeps its buffer for the next transaction.
    pub fn recycled(mut self) -> Arena {
        self.0.clear();
        self.0.shrink_to(RECYCLED_BYTES_MAX);
        self
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    #[inline]
    pub fn add(&mut self, key: &[u8], value: &[u8], content: SlotContent) -> DraftSlot {
        let start = self.0.len();
        self.0.extend_from_slice(key);
        self.0.extend_from_slice(value);
        DraftSlot { start, key_len: key.len() as u32, value_len: value.len() as u32, content }
    }

    /// Replaces a slot's value. That is done in place if the new value fits, so that rewriting one key many
    /// times takes no more memory.
    pub fn set_value(&mut self, slot: &mut DraftSlot, value: &[u8]) {
        let key_end = slot.start + slot.key_len as usize;
        if value.len() <= slot.value_len as usize {
            self.0[key_end..][..value.len()].copy_from_slice(value);
        } else {
            let key = slot.start..key_end;
            slot.start = self.0.len();
            self.0.extend_from_within(key);
            self.0.extend_from_slice(value);
        }
        slot.value_len = value.len() as u32;
    }

    #[inline]
    pub fn key(&self, slot: &DraftSlot) -> &[u8] {
        &self.0[slot.start..][..slot.key_len as usize]
    }

    #[inline]
    pub fn entry(&self, slot: &DraftSlot) -> Entry<'_> {
        let (key, rest) = self.0[slot.start..].split_at(slot.key_len as usize);
        Entry { key, value: &rest[..slot.value_len as usize], is_bucket: slot.content == SlotContent::Bucket }
    }
}

impl DraftSlot {
    /// Makes the slot with which a branch refers to `child`. `self` is the child's first element, and gives
    /// the key.
    pub fn leading_to(&self, child: NodeLink) -> DraftSlot {
        DraftSlot { value_len: 0, content: SlotContent::Child(child), ..*self }
    }

    #[inline]
    pub fn child(&self) -> NodeLink {
        match self.content {
            SlotContent::Child(link) => link,
            _ => unreachable!("the slots of a branch are children"),
        }
    }

    /// How many bytes the element takes in a page, with its key and value.
    pub fn stored_bytes(&self) -> usize {
        ELEMENT_BYTES + self.key_len as usize + self.value_len as usize
    }
}

/// How many bytes a node of these slots takes, without padding.
pub(crate) fn stored_bytes(slots: &[DraftSlot]) -> usize {
    HEADER_BYTES + slots.iter().map(DraftSlot::stored_bytes).sum::<usize>()
}

/// Whether a node of these slots takes at most `bytes`. It looks at no more slots than would fit.
pub(crate) fn fits_in(slots: &[DraftSlot], bytes: usize) -> bool {
    let mut used_bytes = HEADER_BYTES;
    for slot in slots {
        used_bytes += slot.stored_bytes();
        if used_bytes > bytes {
            return false;
        }
    }
    used_bytes <= bytes
}
