//! A branch or leaf, stored or changed, as a reader sees it.

use std::cmp::Ordering;
use std::ops::Range;

use super::{Link, compare};
use crate::page::Page;
use crate::store::prefetch;
use crate::write::{Arena, DraftNode};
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

    /// A leaf's element. The value of a bucket is its stored form.
    #[inline(always)]
    pub fn entry(&self, index: usize) -> Result<Entry<'a>> {
        match self {
            Node::Stored(page) => page.entry(index),
            Node::Draft(node, arena) => Ok(arena.entry(&node.slots[index])),
        }
    }

    #[inline]
    pub fn child(&self, index: usize) -> Link {
        match self {
            Node::Stored(page) => Link::Stored(page.child(index)),
            Node::Draft(node, _) => node.slots[index].child(),
        }
    }

    pub fn page(&self) -> Option<&Page<'a>> {
        match self {
            Node::Stored(page) => Some(page),
            Node::Draft(..) => None,
        }
    }

    /// The index of `key` in a leaf, or else where it would go.
    #[inline(always)]
    pub fn search(&self, key: &[u8]) -> Result<Result<usize, usize>> {
        self.prefetch_keys();
        self.search_from(0, key)
    }

    /// Which child of a branch covers `key`. The first takes everything below the second, so its own
    /// key is not consulted, and a draft need not keep it current.
    #[inline(always)]
    pub fn child_for(&self, key: &[u8]) -> Result<usize> {
        Ok(self.search_from(1, key)?.unwrap_or_else(|above| above - 1))
    }

    /// Asks for all the keys of a leaf at once, if values are likely to spread them over cache lines.
    #[inline(always)]
    pub fn prefetch_keys(&self) {
        if let Node::Stored(page) = self
            && page.len() <= PREFETCHED_KEYS_MAX
        {
            page.key_addresses().for_each(prefetch);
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

#[inline(always)]
fn bisect<'a>(
    Range { start: mut low, end: mut high }: Range<usize>,
    key: &[u8],
    key_at: impl Fn(usize) -> Result<&'a [u8]>,
) -> Result<Result<usize, usize>> {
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
