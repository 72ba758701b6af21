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

pub(crate) use self::arena::{Arena, DraftSlot, SlotContent, fits_in, stored_bytes};
pub(crate) use self::draft::{BucketId, Draft, DraftNode, NodeId, OpenBucket};
pub(crate) use self::node::Node;
pub(crate) use self::page_set::PageSet;
pub(crate) use self::walk::{Visit, Walk};
use crate::page::{BucketHeader, FileLocation, Page, PageId};
use crate::store::Pages;
use crate::{Error, Result};

/// The most levels that a tree may have. A branch has at least two children, so no sound tree comes near this
/// limit, but a tree with a cycle reaches it.
pub(crate) const DEPTH_MAX: usize = 32;

/// Refers to a node: a page in the file, or a changed node in the draft.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum NodeLink {
    Stored(PageId),
    Draft(NodeId),
}

/// Where a bucket's tree, or a subtree of it, begins.
#[derive(Clone, Copy, Debug)]
pub(crate) enum TreeRoot {
    Linked(NodeLink),
    /// A small bucket's only leaf, kept in the value of an element of the leaf `host`.
    Inline {
        host: NodeLink,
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
pub(crate) struct LeafPosition<'tx> {
    pub leaf: Node<'tx>,
    /// `None` for an inline leaf.
    pub link: Option<NodeLink>,
    pub index: usize,
}

impl<'tx> VisibleNodes<'tx> {
    #[inline(always)]
    pub fn node(self, link: NodeLink) -> Result<Node<'tx>> {
        match link {
            NodeLink::Stored(id) => self.pages.node(id).map(Node::Stored),
            NodeLink::Draft(id) => Ok(Node::Draft(&self.draft[id], &self.draft.arena)),
        }
    }

    #[inline(always)]
    pub fn root(self, root: TreeRoot) -> Result<Node<'tx>> {
        match root {
            TreeRoot::Linked(link) => self.node(link),
            TreeRoot::Inline { host, index } => self.inline_leaf(&self.node(host)?, index),
        }
    }

    /// Calls `with` on the root node. Unlike with [`VisibleNodes::root`], a page that had to be read from the
    /// file is not kept afterwards.
    pub fn with_root<T>(self, root: TreeRoot, with: impl FnOnce(Node) -> T) -> Result<T> {
        let (TreeRoot::Linked(link) | TreeRoot::Inline { host: link, .. }) = root;
        let NodeLink::Stored(id) = link else { return self.root(root).map(with) };
        let bytes = self.pages.read_uncached(id)?;
        let node = Node::Stored(Page::parse(&bytes, self.pages.snapshot.location(id))?);
        match root {
            TreeRoot::Linked(_) => Ok(with(node)),
            TreeRoot::Inline { index, .. } => self.inline_leaf(&node, index).map(with),
        }
    }

    /// Looks up `key` in the tree below `root`.
    #[inline(always)]
    pub fn find(self, root: TreeRoot, key: &[u8]) -> Result<Option<LeafPosition<'tx>>> {
        let mut node = self.root(root)?;
        let mut link = root.link();
        for _ in 0..DEPTH_MAX {
            if node.is_leaf() {
                let Ok(index) = node.search(key)? else { return Ok(None) };
                return Ok(Some(LeafPosition { leaf: node, link, index }));
            }
            let child = node.child(node.child_for(key)?);
            node = self.node(child)?;
            link = Some(child);
        }
        Err(self.too_deep(&node))
    }

    /// Where `data`, a key or value of `node`, is stored.
    pub fn location_of<'a>(self, node: &Node<'a>, data: &[u8]) -> FileLocation<'a>
    where
        'tx: 'a,
    {
        node.page().map_or_else(|| self.location(node), |page| page.location_of(data))
    }

    /// Where `node` is stored. A draft node is not in the file yet, and is reported as page 0. It is made of
    /// checked pages, so no error should need its location.
    pub fn location<'a>(self, node: &Node<'a>) -> FileLocation<'a>
    where
        'tx: 'a,
    {
        node.page().map_or_else(|| self.pages.snapshot.location(PageId(0)), |page| page.location)
    }

    #[cold]
    pub fn too_deep(self, node: &Node) -> Error {
        self.location(node)
            .corrupt(format_args!("the tree is over {DEPTH_MAX} levels deep, so its pages form a cycle"))
    }

    /// The leaf of the inline bucket that is stored in element `index` of `host`.
    fn inline_leaf<'a>(self, host: &Node<'a>, index: usize) -> Result<Node<'a>>
    where
        'tx: 'a,
    {
        // Without a lock, the page may have been rewritten since the element was found in it.
        if !host.is_leaf() || index >= host.len() {
            return Err(self.location(host).corrupt("the page changed while it was being read"));
        }
        let value = host.entry(index)?.value;
        let location = self.location_of(host, value).after(BucketHeader::BYTES);
        let page = Page::parse(value.get(BucketHeader::BYTES..).unwrap_or_default(), location)?;
        if page.is_leaf() {
            Ok(Node::Stored(page))
        } else {
            Err(location.corrupt("an inline bucket is a branch"))
        }
    }
}

impl TreeRoot {
    #[inline]
    pub fn link(self) -> Option<NodeLink> {
        match self {
            TreeRoot::Linked(link) => Some(link),
            TreeRoot::Inline { .. } => None,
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
