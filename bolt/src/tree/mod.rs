//! Reads pages as B+trees.
//!
//! A write transaction keeps the nodes that it has changed in a [`Draft`], where they take the place of the
//! stored ones. A read transaction has an empty draft, so the same lookups, cursors and walks serve both
//! kinds of transaction.

mod arena;
mod draft;
mod node;
mod page_set;
mod walk;

use std::cmp::Ordering;

pub(crate) use self::arena::{Arena, Content, Slot, fits_in, stored_bytes};
pub(crate) use self::draft::{BucketId, Draft, DraftNode, NodeId, OpenBucket};
pub(crate) use self::node::Node;
pub(crate) use self::page_set::PageSet;
pub(crate) use self::walk::{Visit, Walk};
use crate::page::{BucketHeader, Page, PageId, Place};
use crate::store::Pages;
use crate::{Error, Result};

/// The most levels that a tree may have. A branch has at least two children, so no sound tree comes near this
/// limit, but a tree with a cycle reaches it.
pub(crate) const DEPTH_MAX: usize = 32;

/// Refers to a node: a page in the file, or a changed node in the draft.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Link {
    Stored(PageId),
    Draft(NodeId),
}

/// Where a bucket's tree, or a subtree of it, begins.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Root {
    Linked(Link),
    /// A small bucket's only leaf, kept in the value of an element of the leaf `host`.
    Inline {
        host: Link,
        index: usize,
    },
}

/// All the nodes that a transaction can see.
#[derive(Clone, Copy)]
pub(crate) struct VisibleNodes<'tx> {
    pub pages: &'tx Pages,
    pub draft: &'tx Draft,
}

/// Where a lookup has found its key: element `index` of `leaf`.
pub(crate) struct Found<'tx> {
    pub leaf: Node<'tx>,
    /// `None` for an inline leaf.
    pub link: Option<Link>,
    pub index: usize,
}

impl<'tx> VisibleNodes<'tx> {
    #[inline(always)]
    pub fn node(self, link: Link) -> Result<Node<'tx>> {
        match link {
            Link::Stored(id) => self.pages.node(id).map(Node::Stored),
            Link::Draft(id) => Ok(Node::Draft(&self.draft[id], &self.draft.arena)),
        }
    }

    #[inline(always)]
    pub fn root(self, root: Root) -> Result<Node<'tx>> {
        match root {
            Root::Linked(link) => self.node(link),
            Root::Inline { host, index } => self.inline_leaf(&self.node(host)?, index),
        }
    }

    /// Calls `with` on the root node. Unlike with [`VisibleNodes::root`], a page that had to be read from the
    /// file is not kept afterwards.
    pub fn with_root<T>(self, root: Root, with: impl FnOnce(Node) -> T) -> Result<T> {
        let (Root::Linked(link) | Root::Inline { host: link, .. }) = root;
        let Link::Stored(id) = link else { return self.root(root).map(with) };
        let bytes = self.pages.transient(id)?;
        let node = Node::Stored(Page::parse(&bytes, self.pages.snapshot.place(id))?);
        match root {
            Root::Linked(_) => Ok(with(node)),
            Root::Inline { index, .. } => self.inline_leaf(&node, index).map(with),
        }
    }

    /// Looks up `key` in the tree below `root`.
    #[inline(always)]
    pub fn find(self, root: Root, key: &[u8]) -> Result<Option<Found<'tx>>> {
        let mut node = self.root(root)?;
        let mut link = root.link();
        for _ in 0..DEPTH_MAX {
            if node.is_leaf() {
                let Ok(index) = node.search(key)? else { return Ok(None) };
                return Ok(Some(Found { leaf: node, link, index }));
            }
            let child = node.child(node.child_for(key)?);
            node = self.node(child)?;
            link = Some(child);
        }
        Err(self.too_deep(&node))
    }

    /// Where `data`, a key or value of `node`, is stored.
    pub fn place_of<'a>(self, node: &Node<'a>, data: &[u8]) -> Place<'a>
    where
        'tx: 'a,
    {
        node.page().map_or_else(|| self.place(node), |page| page.place_of(data))
    }

    /// Where `node` is stored. A draft node is not in the file yet, and is reported as page 0. It is made of
    /// checked pages, so no error should need its location.
    pub fn place<'a>(self, node: &Node<'a>) -> Place<'a>
    where
        'tx: 'a,
    {
        node.page().map_or_else(|| self.pages.snapshot.place(PageId(0)), |page| page.place)
    }

    #[cold]
    pub fn too_deep(self, node: &Node) -> Error {
        self.place(node)
            .corrupt(format_args!("the tree is over {DEPTH_MAX} levels deep, so its pages form a cycle"))
    }

    /// The leaf of the inline bucket that is stored in element `index` of `host`.
    fn inline_leaf<'a>(self, host: &Node<'a>, index: usize) -> Result<Node<'a>>
    where
        'tx: 'a,
    {
        // Without a lock, the page may have been rewritten since the element was found in it.
        if !host.is_leaf() || index >= host.len() {
            return Err(self.place(host).corrupt("the page changed while it was being read"));
        }
        let value = host.entry(index)?.value;
        let place = self.place_of(host, value).after(BucketHeader::BYTES);
        let page = Page::parse(value.get(BucketHeader::BYTES..).unwrap_or_default(), place)?;
        if page.is_leaf() {
            Ok(Node::Stored(page))
        } else {
            Err(place.corrupt("an inline bucket is a branch"))
        }
    }
}

impl Root {
    #[inline]
    pub fn link(self) -> Option<Link> {
        match self {
            Root::Linked(link) => Some(link),
            Root::Inline { .. } => None,
        }
    }
}

/// Bytewise order. Most keys differ in their first eight bytes, which saves the call to `memcmp`.
#[inline(always)]
pub(crate) fn compare(a: &[u8], b: &[u8]) -> Ordering {
    match (a.first_chunk(), b.first_chunk()) {
        (Some(&a), Some(&b)) if a != b => u64::from_be_bytes(a).cmp(&u64::from_be_bytes(b)),
        _ => a.cmp(b),
    }
}
