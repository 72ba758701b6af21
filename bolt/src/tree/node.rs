//! One interface for reading a branch or leaf, whether it is stored in a page or changed in a draft.

use std::cmp::Ordering;
use std::ops::Range;

use super::{Arena, DraftNode, NodeLink, compare};
use crate::page::Page;
use crate::store::prefetch;
use crate::{Entry, Result};

const PREFETCHED_KEYS_MAX: usize = 32;

#[derive(Clone, Copy)]
pub(crate) enum Node<'a> {
    Stored(Page<'a>),
    Draft(&'a DraftNode, &'a Arena),
}

impl<'a> Node<'a> {
    #[inline]
    pub fn is_leaf(&self) -> bool {
        match self {
            Node::Stored(page) => page.is_leaf(),
            Node::Draft(node, _) => node.is_leaf,
        }
    }

    #[inline]
    pub fn len(&self) -> usize {
        match self {
            Node::Stored(page) => page.len(),
            Node::Draft(node, _) => node.slots.len(),
        }
    }

    #[inline(always)]
    pub fn key(&self, index: usize) -> Result<&'a [u8]> {
        match self {
            Node::Stored(page) => page.key(index),
            Node::Draft(node, arena) => Ok(arena.key(&node.slots[index])),
        }
    }

    /// Element `index` of a leaf. For a nested bucket, the value is the bucket's stored form.
    #[inline(always)]
    pub fn entry(&self, index: usize) -> Result<Entry<'a>> {
        match self {
            Node::Stored(page) => page.entry(index),
            Node::Draft(node, arena) => Ok(arena.entry(&node.slots[index])),
        }
    }

    #[inline]
    pub fn child(&self, index: usize) -> NodeLink {
        match self {
            Node::Stored(page) => NodeLink::Stored(page.child(index)),
            Node::Draft(node, _) => node.slots[index].child(),
        }
    }

    /// The stored page, or `None` for a draft node.
    pub fn page(&self) -> Option<&Page<'a>> {
        match self {
            Node::Stored(page) => Some(page),
            Node::Draft(..) => None,
        }
    }

    /// Searches a leaf. As with `binary_search`, the inner result is `Ok` with the index of `key`, or `Err`
    /// with the index where it would be inserted.
    #[inline(always)]
    pub fn search(&self, key: &[u8]) -> Result<Result<usize, usize>> {
        self.prefetch_keys();
        self.search_from(0, key)
    }

    /// The index of the child of a branch that covers `key`. The first child takes every key below the
    /// second, so its own key is not consulted, and a draft need not keep that key current.
    #[inline(always)]
    pub fn child_for(&self, key: &[u8]) -> Result<usize> {
        Ok(self.search_from(1, key)?.unwrap_or_else(|above| above - 1))
    }

    /// Prefetches all the keys of a leaf that has few elements. Its values are then likely to be large, which
    /// spreads the keys over many cache lines.
    #[inline(always)]
    pub fn prefetch_keys(&self) {
        if let Node::Stored(page) = self
            && page.len() <= PREFETCHED_KEYS_MAX
        {
            for address in page.key_addresses() {
                prefetch(address);
            }
        }
    }

    #[inline(always)]
    fn search_from(&self, first: usize, key: &[u8]) -> Result<Result<usize, usize>> {
        match self {
            Node::Stored(page) => bisect(first..page.len(), key, |index| page.key(index)),
            Node::Draft(node, arena) => {
                bisect(first..node.slots.len(), key, |index| Ok(arena.key(&node.slots[index])))
            }
        }
    }
}

/// A binary search over keys whose decoding can fail.
#[inline(always)]
fn bisect<'a>(
    indexes: Range<usize>,
    key: &[u8],
    key_at: impl Fn(usize) -> Result<&'a [u8]>,
) -> Result<Result<usize, usize>> {
    let mut low = indexes.start;
    let mut high = indexes.end;
    while low < high {
        let middle = (low + high) / 2;
        match compare(key_at(middle)?, key) {
            Ordering::Less => low = middle + 1,
            Ordering::Equal => return Ok(Ok(middle)),
            Ordering::Greater => high = middle,
        }
    }
    Ok(Err(low))
}
