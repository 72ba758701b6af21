//! A branch or leaf, stored or changed, as a reader sees it.

use std::cmp::Ordering;

use super::{Link, compare};
use crate::page::Page;
use crate::write::{Arena, DraftNode};
use crate::{Entry, Result};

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

    #[inline]
    pub fn key(&self, index: usize) -> Result<&'a [u8]> {
        match self {
            Node::Stored(page) => page.key(index),
            Node::Draft(node, arena) => Ok(arena.key(&node.slots[index])),
        }
    }

    /// A leaf's element. The value of a bucket is its stored form.
    #[inline]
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
    #[inline]
    pub fn search(&self, key: &[u8]) -> Result<Result<usize, usize>> {
        self.search_from(0, key)
    }

    /// Which child of a branch covers `key`. The first takes everything below the second, so its own
    /// key is not consulted, and a draft need not keep it current.
    #[inline]
    pub fn child_for(&self, key: &[u8]) -> Result<usize> {
        Ok(self.search_from(1, key)?.unwrap_or_else(|above| above - 1))
    }

    #[inline]
    fn search_from(&self, mut low: usize, key: &[u8]) -> Result<Result<usize, usize>> {
        let mut high = self.len();
        while low < high {
            let middle = (low + high) / 2;
            match compare(self.key(middle)?, key) {
                Ordering::Less => low = middle + 1,
                Ordering::Equal => return Ok(Ok(middle)),
                Ordering::Greater => high = middle,
            }
        }
        Ok(Err(low))
    }
}
