//! Puts and deletes in a draft. A step that can fail comes before any that changes the content, so
//! an error leaves the transaction as it was.

use super::arena::{Content, Slot};
use super::draft::{BucketId, Draft, NodeId, OpenBucket};
use crate::page::{BucketHeader, Page};
use crate::store::Pages;
use crate::tree::{Link, Node, Root, Walk, compare};
use crate::{Bucket, Error, Result};

/// A draft node is cut in two beyond this, so that an insert never moves many slots.
const SLOTS_MAX: usize = 128;

/// One open bucket of a draft.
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

    /// Fails if the key has the other kind of content.
    pub fn put(&mut self, key: &[u8], value: &[u8], content: Content) -> Result<()> {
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

    /// Fails if the key has the other kind of content.
    pub fn delete(&mut self, key: &[u8], content: Content) -> Result<bool> {
        let leaf = match self.leaf_at_finger(key) {
            Some(leaf) => leaf,
            // Descending would have the commit rewrite pages for nothing.
            None if self.view().visible.find(self.view().root, key)?.is_none() => return Ok(false),
            None => self.descend(key)?,
        };
        let Ok(index) = self.search(leaf, key)? else { return Ok(false) };
        require(&self.draft[leaf].slots[index], content)?;
        self.remove(leaf, index);
        Ok(true)
    }

    pub fn open_bucket(&mut self, name: &[u8]) -> Result<Option<BucketId>> {
        if let Some(&id) = self.state().nested.get(name) {
            return Ok(Some(id));
        }
        let Some(Bucket { visible, root, sequence, .. }) = self.view().bucket(name)? else { return Ok(None) };
        let root = match root {
            Root::Linked(link) => link,
            // The leaf that holds it may change, so it is copied out at once.
            Root::Inline { .. } => {
                let bytes = visible.root(root)?.page().expect("an inline leaf is a page").bytes.to_vec();
                let place = self.pages.snapshot.place(BucketHeader::INLINE.first);
                Link::Draft(self.draft.copy_page(&Page::parse(&bytes, place)?)?)
            }
        };
        Ok(Some(self.draft.add_bucket(self.bucket, name, root, sequence)))
    }

    /// There is no bucket of that name yet.
    pub fn create_bucket(&mut self, name: &[u8]) -> Result<BucketId> {
        self.put(name, &[], Content::Bucket)?;
        let root = Link::Draft(self.draft.add_node(true, Vec::new()));
        let id = self.draft.add_bucket(self.bucket, name, root, 0);
        self.draft[id].is_changed = true;
        Ok(id)
    }

    pub fn delete_bucket(&mut self, name: &[u8]) -> Result<bool> {
        let (mut stored, mut open) = (Vec::new(), Vec::new());
        if let Some(doomed) = self.view().bucket(name)? {
            Walk::new(doomed.visible).family(doomed, |bucket, at| {
                open.extend(bucket.open.filter(|_| at.depth == 1));
                stored.extend(at.link.and(at.node.page()).map(|page| page.header.run()));
            })?;
        }
        let existed = self.delete(name, Content::Bucket)?;
        self.state().nested.remove(name);
        self.draft.freed.append(&mut stored);
        for id in open {
            self.draft[id].is_changed = false;
        }
        Ok(existed)
    }

    /// The leaf that was last edited, if `key` surely belongs in it.
    #[inline]
    fn leaf_at_finger(&self, key: &[u8]) -> Option<NodeId> {
        let Draft { arena, .. } = &*self.draft;
        let finger = &self.draft[self.bucket].finger;
        let slots = &self.draft[finger.leaf?].slots;
        let is_covered = compare(arena.key(slots.first()?), key).is_le()
            && (finger.is_rightmost || compare(key, arena.key(slots.last()?)).is_le());
        finger.leaf.filter(|_| is_covered)
    }

    /// Makes the way to the leaf for `key` editable, and puts the finger on it.
    fn descend(&mut self, key: &[u8]) -> Result<NodeId> {
        let mut node = self.draft.own_root(self.pages, self.bucket)?;
        self.state().is_changed = true;
        let mut finger = std::mem::take(&mut self.state().finger);
        finger.path.clear();
        finger.is_rightmost = true;
        while !self.draft[node].is_leaf {
            let index = self.node(node).child_for(key)?;
            finger.is_rightmost &= index + 1 == self.draft[node].slots.len();
            finger.path.push((node, index));
            node = self.draft.own_child(self.pages, node, index)?;
        }
        finger.leaf = Some(node);
        self.state().finger = finger;
        Ok(node)
    }

    #[inline]
    fn search(&self, leaf: NodeId, key: &[u8]) -> Result<Result<usize, usize>> {
        let slots = &self.draft[leaf].slots;
        match slots.last() {
            Some(last) if compare(self.draft.arena.key(last), key).is_lt() => Ok(Err(slots.len())),
            _ => self.node(leaf).search(key),
        }
    }

    /// Inserts into the leaf at the finger, cutting the nodes that become too long.
    #[inline]
    fn insert(&mut self, mut node: NodeId, mut index: usize, mut slot: Slot) {
        loop {
            self.draft[node].slots.insert(index, slot);
            if self.draft[node].slots.len() <= SLOTS_MAX {
                return;
            }
            self.state().finger.leaf = None;
            slot = self.cut(node, index);
            (node, index) = match self.state().finger.path.pop() {
                Some((parent, taken)) => (parent, taken + 1),
                None => (self.add_root_above(node), 1),
            };
        }
    }

    /// Moves the end of a node to a new one, and returns that one's slot for the parent.
    fn cut(&mut self, node: NodeId, inserted: usize) -> Slot {
        let (is_leaf, slots) = (self.draft[node].is_leaf, &mut self.draft[node].slots);
        // An append is likely to be followed by more, and this way they never move a slot.
        let at = if inserted + 1 == slots.len() { inserted } else { slots.len() / 2 };
        let mut moved = Vec::with_capacity(SLOTS_MAX + 1);
        moved.extend(slots.drain(at..));
        let first = moved[0];
        let offcut = self.draft.add_node(is_leaf, moved);
        self.draft[offcut].is_offcut = true;
        first.leading_to(Link::Draft(offcut))
    }

    fn add_root_above(&mut self, node: NodeId) -> NodeId {
        let slot = self.draft[node].slots[0].leading_to(Link::Draft(node));
        let root = self.draft.add_node(false, vec![slot]);
        self.state().root = Link::Draft(root);
        root
    }

    /// Removes from the leaf at the finger, dropping the nodes that become empty.
    fn remove(&mut self, mut node: NodeId, mut index: usize) {
        loop {
            self.draft[node].slots.remove(index);
            self.draft[node].has_shrunk = true;
            if !self.draft[node].slots.is_empty() {
                return;
            }
            self.state().finger.leaf = None;
            match self.state().finger.path.pop() {
                Some(parent) => (node, index) = parent,
                None => return self.draft[node].is_leaf = true,
            }
        }
    }

    #[inline]
    fn node(&self, id: NodeId) -> Node<'_> {
        Node::Draft(&self.draft[id], &self.draft.arena)
    }
}

fn require(slot: &Slot, content: Content) -> Result<()> {
    match slot.content {
        found if found == content => Ok(()),
        Content::Bucket => Err(Error::IsBucket),
        _ => Err(Error::NotBucket),
    }
}
