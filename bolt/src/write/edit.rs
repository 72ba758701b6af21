//! Puts and deletes in a draft.
//!
//! Every step that can fail comes before any step that changes the content, so an error leaves the
//! transaction as it was.

use crate::page::{BucketHeader, Page};
use crate::store::Pages;
use crate::tree::{
    BucketId, Draft, DraftSlot, Node, NodeId, NodeLink, OpenBucket, SlotContent, TreeRoot, Walk, compare,
};
use crate::{Bucket, Error, Result};

/// A draft node with more slots than this is split in two, so that an insert never moves many slots.
const SLOTS_MAX: usize = 128;

/// Edits one open bucket of a draft.
pub(crate) struct Editor<'tx> {
    pub pages: &'tx Pages,
    pub draft: &'tx mut Draft,
    pub bucket: BucketId,
}

impl Editor<'_> {
    pub fn view(&self) -> Bucket<'_> {
        self.draft.view(self.pages, self.bucket)
    }

    #[inline]
    pub fn state(&mut self) -> &mut OpenBucket {
        &mut self.draft[self.bucket]
    }

    /// Inserts or replaces an element. Fails if the key names a bucket and `content` is a value, or the
    /// reverse.
    pub fn put(&mut self, key: &[u8], value: &[u8], content: SlotContent) -> Result<()> {
        let leaf = match self.leaf_at_finger(key) {
            Some(leaf) => leaf,
            None => self.descend(key)?,
        };
        match self.search(leaf, key)? {
            Ok(index) => {
                require(&self.draft[leaf].slots[index], content)?;
                self.draft.set_value(leaf, index, value);
            }
            Err(index) => {
                let slot = self.draft.arena.add(key, value, content);
                self.insert(leaf, index, slot);
            }
        }
        Ok(())
    }

    /// Removes an element, and returns whether it existed. Fails if the key names a bucket and `content` is a
    /// value, or the reverse.
    pub fn delete(&mut self, key: &[u8], content: SlotContent) -> Result<bool> {
        let leaf = match self.leaf_at_finger(key) {
            Some(leaf) => leaf,
            // Descending copies the path into the draft, so for a missing key the commit would rewrite pages
            // for nothing.
            None if self.view().visible.find(self.view().root, key)?.is_none() => return Ok(false),
            None => self.descend(key)?,
        };
        let Ok(index) = self.search(leaf, key)? else { return Ok(false) };
        require(&self.draft[leaf].slots[index], content)?;
        self.remove(leaf, index);
        Ok(true)
    }

    /// Opens the nested bucket `name` in the draft, if there is one.
    pub fn open_bucket(&mut self, name: &[u8]) -> Result<Option<BucketId>> {
        if let Some(&id) = self.state().nested.get(name) {
            return Ok(Some(id));
        }
        let Some(Bucket { visible, root, sequence, .. }) = self.view().bucket(name)? else { return Ok(None) };
        let root = match root {
            TreeRoot::Linked(link) => link,
            // The leaf that holds an inline bucket may change, so the bucket is copied out of it at once.
            TreeRoot::Inline { .. } => {
                let bytes = visible.root(root)?.page().expect("an inline leaf is a page").bytes.to_vec();
                let location = self.pages.snapshot.location(BucketHeader::INLINE.first);
                NodeLink::Draft(self.draft.copy_page(&Page::parse(&bytes, location)?)?)
            }
        };
        Ok(Some(self.draft.add_bucket(self.bucket, name, root, sequence)))
    }

    /// Creates an empty nested bucket. The caller has checked that there is no bucket of that name yet.
    pub fn create_bucket(&mut self, name: &[u8]) -> Result<BucketId> {
        self.put(name, &[], SlotContent::Bucket)?;
        let root = NodeLink::Draft(self.draft.add_leaf(Vec::new()));
        let id = self.draft.add_bucket(self.bucket, name, root, 0);
        self.draft[id].is_changed = true;
        Ok(id)
    }

    /// Deletes a nested bucket, and frees the pages of all that is in it. Returns whether it existed.
    pub fn delete_bucket(&mut self, name: &[u8]) -> Result<bool> {
        let mut stored = Vec::new();
        let mut open = Vec::new();
        if let Some(deleted) = self.view().bucket(name)? {
            Walk::new(deleted.visible).bucket_and_nested(deleted, |bucket, at| {
                if at.depth == 1
                    && let Some(id) = bucket.open
                {
                    open.push(id);
                }
                // An inline leaf has no page of its own, and a draft node's page was freed when it was
                // copied.
                if at.link.is_some()
                    && let Some(page) = at.node.page()
                {
                    stored.push(page.header.run());
                }
            })?;
        }
        let existed = self.delete(name, SlotContent::Bucket)?;
        self.state().nested.remove(name);
        self.draft.freed.append(&mut stored);
        // The commit must not write the deleted buckets.
        for id in open {
            self.draft[id].is_changed = false;
        }
        Ok(existed)
    }

    /// The error for a `flaw` in the draft. The stored pages were sound when the file was opened, and edits
    /// keep them so, so one has changed since. A draft does not know which, and so names the root.
    #[cold]
    pub(super) fn damaged_since_open(&self, flaw: &str) -> Error {
        let snapshot = &self.pages.snapshot;
        let what = format!("a page below this root was damaged after the file was opened: {flaw}");
        snapshot.location(snapshot.meta.root.root).corrupt(what)
    }

    /// The leaf that was last edited, if `key` surely belongs in it.
    #[inline]
    fn leaf_at_finger(&self, key: &[u8]) -> Option<NodeId> {
        let arena = &self.draft.arena;
        let finger = &self.draft[self.bucket].finger;
        let leaf = finger.leaf?;
        let slots = &self.draft[leaf].slots;
        let is_covered = compare(arena.key(slots.first()?), key).is_le()
            && (finger.is_rightmost || compare(key, arena.key(slots.last()?)).is_le());
        is_covered.then_some(leaf)
    }

    /// Copies the path to the leaf for `key` into the draft, and puts the finger on that leaf.
    fn descend(&mut self, key: &[u8]) -> Result<NodeId> {
        let mut node = self.draft.editable_root(self.pages, self.bucket)?;
        self.state().is_changed = true;
        let mut finger = std::mem::take(&mut self.state().finger);
        finger.path.clear();
        finger.is_rightmost = true;
        while !self.draft[node].is_leaf {
            let index = self.node(node).child_for(key)?;
            finger.is_rightmost &= index + 1 == self.draft[node].slots.len();
            finger.path.push((node, index));
            node = self.draft.editable_child(self.pages, node, index)?;
        }
        finger.leaf = Some(node);
        self.state().finger = finger;
        Ok(node)
    }

    /// Searches a draft leaf like [`Node::search`], but first tries the end, where appended keys go.
    #[inline]
    fn search(&self, leaf: NodeId, key: &[u8]) -> Result<Result<usize, usize>> {
        let slots = &self.draft[leaf].slots;
        match slots.last() {
            Some(last) if compare(self.draft.arena.key(last), key).is_lt() => Ok(Err(slots.len())),
            _ => self.node(leaf).search(key),
        }
    }

    /// Inserts into the leaf at the finger. A node that becomes too long is split, which inserts into its
    /// parent in turn.
    #[inline]
    fn insert(&mut self, mut node: NodeId, mut index: usize, mut slot: DraftSlot) {
        loop {
            self.draft[node].slots.insert(index, slot);
            if self.draft[node].slots.len() <= SLOTS_MAX {
                return;
            }
            self.state().finger.leaf = None;
            slot = self.split(node, index);
            if let Some((parent, taken)) = self.state().finger.path.pop() {
                node = parent;
                index = taken + 1;
            } else {
                node = self.add_root_above(node);
                index = 1;
            }
        }
    }

    /// Moves the end of a node to a new node, and returns the slot with which the parent refers to the new
    /// one. `inserted` is the index of the element that made the node too long.
    fn split(&mut self, node: NodeId, inserted: usize) -> DraftSlot {
        let is_leaf = self.draft[node].is_leaf;
        let slots = &mut self.draft[node].slots;
        // An append is likely to be followed by more. Splitting just before it means that appends never move
        // an older slot.
        let at = if inserted + 1 == slots.len() { inserted } else { slots.len() / 2 };
        let mut moved = Vec::with_capacity(SLOTS_MAX + 1);
        moved.extend(slots.drain(at..));
        let first = moved[0];
        let split_off = self.draft.add_node(is_leaf, moved);
        self.draft[split_off].is_split_off = true;
        first.leading_to(NodeLink::Draft(split_off))
    }

    fn add_root_above(&mut self, node: NodeId) -> NodeId {
        let slot = self.draft[node].slots[0].leading_to(NodeLink::Draft(node));
        let root = self.draft.add_branch(vec![slot]);
        self.state().root = NodeLink::Draft(root);
        root
    }

    /// Removes from the leaf at the finger. A node that becomes empty is removed from its parent in turn.
    fn remove(&mut self, mut node: NodeId, mut index: usize) {
        loop {
            self.draft[node].slots.remove(index);
            self.draft[node].has_shrunk = true;
            if !self.draft[node].slots.is_empty() {
                return;
            }
            self.state().finger.leaf = None;
            let Some((parent, taken)) = self.state().finger.path.pop() else {
                // The bucket is empty now, and an empty root is a leaf.
                self.draft[node].is_leaf = true;
                return;
            };
            node = parent;
            index = taken;
        }
    }

    #[inline]
    fn node(&self, id: NodeId) -> Node<'_> {
        Node::Draft(&self.draft[id], &self.draft.arena)
    }
}

/// Fails unless the slot holds the same kind of content.
fn require(slot: &DraftSlot, content: SlotContent) -> Result<()> {
    match slot.content {
        found if found == content => Ok(()),
        SlotContent::Bucket => Err(Error::IsBucket),
        _ => Err(Error::NotBucket),
    }
}
