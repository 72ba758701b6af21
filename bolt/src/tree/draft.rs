//! What a write transaction has changed so far: copies of the nodes that it has touched, and the buckets that
//! it has opened.
//!
//! Stored pages are never edited. Copying a node into the draft notes its page as freed, and the commit
//! writes the copy to a new page.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Index, IndexMut};

use super::{Arena, DraftSlot, NodeLink, SlotContent};
use crate::Result;
use crate::page::{BucketHeader, Page, PageId, PageRun};
use crate::store::Pages;

const DEFAULT_FILL_PERCENT: f64 = 0.5;

pub(crate) struct Draft {
    pub arena: Arena,
    /// The stored pages that the commit will no longer use.
    pub freed: Vec<PageRun>,
    /// The first page of each node that has been copied. In a sound tree, only one link leads to a node.
    copied: BTreeSet<PageId>,
    nodes: Vec<DraftNode>,
    /// The open buckets. Each comes after the bucket that holds it.
    buckets: Vec<OpenBucket>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct NodeId(usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct BucketId(usize);

/// A branch or leaf that can be edited. It may be of any size until the commit.
pub(crate) struct DraftNode {
    pub is_leaf: bool,
    /// The elements in key order. Only a root leaf is left empty by an edit.
    pub slots: Vec<DraftSlot>,
    /// The node has lost an element, so it may have become too small to keep.
    pub has_shrunk: bool,
    /// The node was split from its left sibling only to keep edits cheap, and the commit joins the two again.
    pub is_split_off: bool,
}

/// A bucket that the transaction has entered.
pub(crate) struct OpenBucket {
    pub sequence: u64,
    pub fill_percent: f64,
    pub is_changed: bool,
    /// The nested buckets that are open too. Their values in this bucket's leaves are stale until the commit.
    pub nested: BTreeMap<Vec<u8>, BucketId>,
    pub root: NodeLink,
    /// The bucket that holds this one, and this one's name there. `None` for the root bucket.
    pub parent: Option<(BucketId, Vec<u8>)>,
    pub finger: Finger,
}

/// The path to the leaf that was last edited. An edit of a nearby key starts from there, and needs no
/// descent.
#[derive(Default)]
pub(crate) struct Finger {
    /// The leaf, or `None` once the tree has changed shape.
    pub leaf: Option<NodeId>,
    /// The branches above it, each with the index of the child that was taken.
    pub path: Vec<(NodeId, usize)>,
    /// Whether the leaf is the bucket's last, and so takes every key above its own.
    pub is_rightmost: bool,
}

impl Draft {
    pub fn new(root: BucketHeader, arena: Arena) -> Draft {
        let buckets = vec![OpenBucket::new(NodeLink::Stored(root.root), root.sequence, None)];
        Draft { arena, freed: Vec::new(), copied: BTreeSet::new(), nodes: Vec::new(), buckets }
    }

    /// The empty draft, which all read transactions share.
    #[inline]
    pub fn blank() -> &'static Draft {
        static BLANK: Draft = Draft {
            arena: Arena::new(),
            freed: Vec::new(),
            copied: BTreeSet::new(),
            nodes: Vec::new(),
            buckets: Vec::new(),
        };
        &BLANK
    }

    pub fn is_blank(&self) -> bool {
        self.buckets.is_empty()
    }

    pub fn node_count(&self) -> u64 {
        self.nodes.len() as u64
    }

    /// The open buckets, each before the one that holds it.
    pub fn buckets_innermost_first(&self) -> impl Iterator<Item = BucketId> + use<> {
        (0..self.buckets.len()).rev().map(BucketId)
    }

    pub fn add_bucket(&mut self, parent: BucketId, name: &[u8], root: NodeLink, sequence: u64) -> BucketId {
        let id = BucketId(self.buckets.len());
        self.buckets.push(OpenBucket::new(root, sequence, Some((parent, name.to_vec()))));
        self[parent].nested.insert(name.to_vec(), id);
        id
    }

    pub fn add_node(&mut self, is_leaf: bool, slots: Vec<DraftSlot>) -> NodeId {
        self.nodes.push(DraftNode { is_leaf, slots, has_shrunk: false, is_split_off: false });
        NodeId(self.nodes.len() - 1)
    }

    pub fn add_leaf(&mut self, slots: Vec<DraftSlot>) -> NodeId {
        self.add_node(true, slots)
    }

    pub fn add_branch(&mut self, slots: Vec<DraftSlot>) -> NodeId {
        self.add_node(false, slots)
    }

    pub fn set_value(&mut self, leaf: NodeId, index: usize, value: &[u8]) {
        self.arena.set_value(&mut self.nodes[leaf.0].slots[index], value);
    }

    /// Returns a bucket's root, after copying it into the draft if it is still a stored page.
    pub fn editable_root(&mut self, pages: &Pages, bucket: BucketId) -> Result<NodeId> {
        let root = self.make_editable(pages, self[bucket].root)?;
        self[bucket].root = NodeLink::Draft(root);
        Ok(root)
    }

    /// Returns a branch's child, after copying it into the draft if it is still a stored page.
    #[inline]
    pub fn editable_child(&mut self, pages: &Pages, branch: NodeId, index: usize) -> Result<NodeId> {
        let child = self.make_editable(pages, self[branch].slots[index].child())?;
        self[branch].slots[index].content = SlotContent::Child(NodeLink::Draft(child));
        Ok(child)
    }

    /// Adds a node with the elements of `page`. It does not free the page.
    pub fn copy_page(&mut self, page: &Page) -> Result<NodeId> {
        // Leave room for an insert or two, so that they do not reallocate.
        let mut slots = Vec::with_capacity(page.len() + 2);
        for index in 0..page.len() {
            let slot = if page.is_leaf() {
                let entry = page.entry(index)?;
                let content = if entry.is_bucket { SlotContent::Bucket } else { SlotContent::Value };
                self.arena.add(entry.key, entry.value, content)
            } else {
                self.arena.add(page.key(index)?, &[], SlotContent::Child(NodeLink::Stored(page.child(index))))
            };
            slots.push(slot);
        }
        Ok(self.add_node(page.is_leaf(), slots))
    }

    #[inline]
    fn make_editable(&mut self, pages: &Pages, link: NodeLink) -> Result<NodeId> {
        let id = match link {
            NodeLink::Draft(node) => return Ok(node),
            NodeLink::Stored(id) => id,
        };
        let bytes = pages.read_uncached(id)?;
        let page = Page::parse(&bytes, pages.snapshot.location(id))?;
        let node = self.copy_page(&page)?;
        pages.verify_again_after_read_error(id)?;
        // This is what ends a cycle that damage has made since the file was opened.
        if !self.copied.insert(id) {
            return Err(page.location.corrupt("the page is reached twice"));
        }
        self.freed.push(page.header.run());
        Ok(node)
    }
}

impl BucketId {
    pub const ROOT: BucketId = BucketId(0);
}

impl OpenBucket {
    fn new(root: NodeLink, sequence: u64, parent: Option<(BucketId, Vec<u8>)>) -> OpenBucket {
        OpenBucket {
            sequence,
            fill_percent: DEFAULT_FILL_PERCENT,
            is_changed: false,
            nested: BTreeMap::new(),
            root,
            parent,
            finger: Finger::default(),
        }
    }
}

impl Index<NodeId> for Draft {
    type Output = DraftNode;

    #[inline]
    fn index(&self, id: NodeId) -> &DraftNode {
        &self.nodes[id.0]
    }
}

impl IndexMut<NodeId> for Draft {
    #[inline]
    fn index_mut(&mut self, id: NodeId) -> &mut DraftNode {
        &mut self.nodes[id.0]
    }
}

impl Index<BucketId> for Draft {
    type Output = OpenBucket;

    #[inline]
    fn index(&self, id: BucketId) -> &OpenBucket {
        &self.buckets[id.0]
    }
}

impl IndexMut<BucketId> for Draft {
    #[inline]
    fn index_mut(&mut self, id: BucketId) -> &mut OpenBucket {
        &mut self.buckets[id.0]
    }
}
