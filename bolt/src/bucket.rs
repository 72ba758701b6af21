//! Reading a bucket: lookups, iteration and nested buckets. Keys and values are borrowed from the
//! transaction, and are never copied.

use std::fmt;

use crate::page::{BucketHeader, read_at};
use crate::store::Pages;
use crate::tree::{
    BucketId, DEPTH_MAX, Draft, Node, NodeLink, OpenBucket, TreeRoot, VisibleNodes, Visit, Walk,
};
use crate::{Cursor, DamagedRange, Entry, Error, Iter, Result};

/// How many subtrees [`Bucket::split_keys`] wants in each range, to even out their sizes.
const SUBTREES_PER_PART: usize = 16;

/// An ordered map from keys to values and nested buckets, as one transaction sees it.
#[derive(Clone, Copy)]
pub struct Bucket<'tx> {
    pub(crate) visible: VisibleNodes<'tx>,
    pub(crate) root: TreeRoot,
    pub(crate) sequence: u64,
    /// Set if a write transaction has this bucket open. The buckets nested in it may then be newer than its
    /// leaves say.
    pub(crate) open: Option<BucketId>,
}

/// A token for a bucket. It borrows nothing, so it can be stored beside its transaction. See
/// [`ReadTx::bucket_at`](crate::ReadTx::bucket_at).
#[derive(Clone, Copy, Debug)]
pub struct BucketRoot {
    pub(crate) root: TreeRoot,
    pub(crate) sequence: u64,
    /// The serial number of the snapshot that the token belongs to, or `None` if it came from a write
    /// transaction.
    pub(crate) snapshot: Option<u64>,
}

impl<'tx> Bucket<'tx> {
    /// The value of `key`, or `None` if the key is missing or names a bucket.
    pub fn get(&self, key: &[u8]) -> Result<Option<&'tx [u8]>> {
        let Some(found) = self.visible.find(self.root, key)? else { return Ok(None) };
        let entry = found.leaf.entry(found.index)?;
        Ok((!entry.is_bucket).then_some(entry.value))
    }

    /// Like [`get`](Bucket::get), but faster with checksums, since it verifies only the leaf.
    ///
    /// A damaged branch may lead to any leaf of the commit, so **no other bucket may hold the same key** with
    /// another value. After a miss or any error it does a fully verified `get`, so damage never hides a key.
    /// Without a memory map it is the same as `get`.
    pub fn get_immutable(&self, key: &[u8]) -> Result<Option<&'tx [u8]>> {
        match self.get_through_unverified_branches(key) {
            Some(value) => Ok(Some(value)),
            None => self.get(key),
        }
    }

    #[inline(always)]
    fn get_through_unverified_branches(&self, key: &[u8]) -> Option<&'tx [u8]> {
        // A draft may have replaced the leaf that a damaged branch leads to.
        if !self.visible.draft.is_blank() {
            return None;
        }
        let TreeRoot::Linked(NodeLink::Stored(mut id)) = self.root else { return None };
        for _ in 0..DEPTH_MAX {
            let page = self.visible.pages.node_verified_if_leaf(id)?;
            let node = Node::Stored(page);
            if page.is_leaf() {
                let index = node.search(key).ok()?.ok()?;
                let entry = page.entry(index).ok()?;
                return (!entry.is_bucket).then_some(entry.value);
            }
            id = page.child(node.child_for(key).ok()?);
        }
        None
    }

    /// The nested bucket `name`, or `None` if the name is missing or is that of a value.
    pub fn bucket(&self, name: &[u8]) -> Result<Option<Bucket<'tx>>> {
        match self.visible.find(self.root, name)? {
            Some(found) if found.leaf.entry(found.index)?.is_bucket => {
                self.nested(&found.leaf, found.link, found.index).map(Some)
            }
            _ => Ok(None),
        }
    }

    /// A cursor, which can move in both directions. [`iter`](Bucket::iter) is simpler for a scan.
    pub fn cursor(&self) -> Cursor<'tx> {
        Cursor::new(self.visible, self.root)
    }

    /// The entries in key order. An error is the last item.
    pub fn iter(&self) -> Iter<'tx> {
        self.iter_from(&[])
    }

    /// The entries at and after `key`.
    pub fn iter_from(&self, key: &[u8]) -> Iter<'tx> {
        Iter::new(self.cursor(), key)
    }

    /// Calls `each` with the entries in key order, until it fails. Unlike [`iter`](Bucket::iter) it
    /// checks every page in full, and it takes bounded memory with [`Source::Pread`](crate::Source::Pread).
    pub fn for_each<E: From<Error>>(&self, each: impl FnMut(Entry) -> Result<(), E>) -> Result<(), E> {
        self.visit_entries(&mut Walk::new(self.visible), each)
    }

    /// Like [`for_each`](Bucket::for_each), but it steps over damaged pages, and returns their errors.
    pub fn salvage<E: From<Error>>(&self, each: impl FnMut(Entry) -> Result<(), E>) -> Result<Vec<Error>, E> {
        let mut walk = Walk::new(self.visible);
        walk.damage = Some(Vec::new());
        self.visit_entries(&mut walk, each)?;
        Ok(walk.damage.unwrap_or_default())
    }

    /// The pages that [`salvage`](Bucket::salvage) steps over, in key order, each with the keys that may be
    /// lost with it. Nested buckets are not entered.
    pub fn damaged_ranges(&self) -> Result<Vec<DamagedRange>> {
        let mut walk = Walk::new(self.visible);
        walk.damage = Some(Vec::new());
        walk.bucket(self.root, |_| Ok::<(), Error>(()))?;
        Ok(walk.damaged_ranges)
    }

    fn visit_entries<E: From<Error>>(
        &self,
        walk: &mut Walk<'tx>,
        mut each: impl FnMut(Entry) -> Result<(), E>,
    ) -> Result<(), E> {
        walk.bucket(self.root, |at| {
            if at.node.is_leaf() {
                for index in 0..at.node.len() {
                    each(at.node.entry(index)?.public())?;
                }
            }
            Ok(())
        })
    }

    /// A counter stored with the bucket, for its user to hand out ids from.
    pub fn sequence(&self) -> u64 {
        self.sequence
    }

    /// At most `parts - 1` ascending keys that cut the bucket into ranges of similar size, for
    /// scanning in parallel. Only the top of the tree is read.
    pub fn split_keys(&self, parts: usize) -> Result<Vec<&'tx [u8]>> {
        // Go down until a level has enough elements, then take keys from it at even intervals.
        let mut level = vec![self.visible.root(self.root)?];
        let elements = |level: &[Node]| level.iter().map(Node::len).sum::<usize>();
        for _ in 0..DEPTH_MAX {
            if level.iter().any(Node::is_leaf) || elements(&level) / SUBTREES_PER_PART >= parts {
                break;
            }
            let children = level.iter().flat_map(|node| (0..node.len()).map(|index| node.child(index)));
            level = children.map(|child| self.visible.node(child)).collect::<Result<_>>()?;
        }
        let total = elements(&level);
        let parts = parts.min(total);
        let keys = level.iter().flat_map(|node| (0..node.len()).map(|index| node.key(index)));
        let mut cuts: Vec<&[u8]> = Vec::new();
        for (position, key) in keys.enumerate() {
            let key = key?;
            let is_due = cuts.len() + 1 < parts && position * parts >= (cuts.len() + 1) * total;
            if is_due && cuts.last().is_none_or(|&last| last < key) {
                cuts.push(key);
            }
        }
        Ok(cuts)
    }

    /// The offset in the file of `key`, which its value follows. `None` if it is missing, or in a
    /// leaf with uncommitted changes.
    pub fn locate(&self, key: &[u8]) -> Result<Option<u64>> {
        let Some(found) = self.visible.find(self.root, key)? else { return Ok(None) };
        let key = found.leaf.key(found.index)?;
        let is_inline_in_draft = matches!(self.root, TreeRoot::Inline { host: NodeLink::Draft(_), .. });
        if is_inline_in_draft {
            return Ok(None);
        }
        Ok(found.leaf.page().map(|page| page.location_of(key).offset))
    }

    /// A token with which this bucket can be entered again later in the same transaction.
    pub fn root_token(&self) -> BucketRoot {
        let snapshot = self.visible.draft.is_blank().then_some(self.visible.pages.snapshot.serial);
        BucketRoot { root: self.root, sequence: self.sequence, snapshot }
    }

    /// The bucket that element `index` of `leaf`, one of this bucket's leaves, stands for.
    pub(crate) fn nested(&self, leaf: &Node, link: Option<NodeLink>, index: usize) -> Result<Bucket<'tx>> {
        let VisibleNodes { pages, draft } = self.visible;
        let Entry { key: name, value, .. } = leaf.entry(index)?;
        if let Some(id) = self.open.and_then(|parent| draft[parent].nested.get(name)) {
            return Ok(draft.view(pages, *id));
        }
        let corrupt = |what| self.visible.location_of(leaf, value).corrupt(what);
        let host = link.ok_or_else(|| corrupt("an inline bucket holds another bucket"))?;
        let header: BucketHeader =
            read_at(value, 0).ok_or_else(|| corrupt("a bucket's header is cut off"))?;
        let root = match header.root {
            id if id == BucketHeader::INLINE.first => TreeRoot::Inline { host, index },
            id if pages.holds(id) => TreeRoot::Linked(NodeLink::Stored(id)),
            _ => return Err(corrupt("a bucket's root is not among the file's data pages")),
        };
        Ok(Bucket { visible: self.visible, root, sequence: header.sequence, open: None })
    }
}

impl fmt::Debug for Bucket<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Bucket").field("root", &self.root).finish_non_exhaustive()
    }
}

impl Draft {
    /// An open bucket as a reader sees it, with the changes made so far.
    pub fn view<'tx>(&'tx self, pages: &'tx Pages, id: BucketId) -> Bucket<'tx> {
        let OpenBucket { root, sequence, .. } = self[id];
        Bucket {
            visible: VisibleNodes { pages, draft: self },
            root: TreeRoot::Linked(root),
            sequence,
            open: Some(id),
        }
    }
}

impl<'tx> Walk<'tx> {
    /// Visits the nodes of `bucket` and of all the buckets nested in it, however deeply. Returns the largest
    /// number of levels on any path down through the nested trees.
    pub fn bucket_and_nested(
        &mut self,
        bucket: Bucket<'tx>,
        mut visit: impl FnMut(&Bucket<'tx>, &Visit),
    ) -> Result<usize> {
        // Each bucket that is still to be walked, with the number of levels above its root.
        let mut waiting = vec![(bucket, 0)];
        let mut levels_max = 0;
        while let Some((bucket, levels_above)) = waiting.pop() {
            let mut nested = Vec::new();
            let mut levels = levels_above;
            self.bucket(bucket.root, |at| {
                visit(&bucket, at);
                levels = levels.max(levels_above + at.depth);
                if at.node.is_leaf() {
                    for index in 0..at.node.len() {
                        if at.node.entry(index)?.is_bucket {
                            nested.push(bucket.nested(&at.node, at.link, index));
                        }
                    }
                }
                Ok::<(), Error>(())
            })?;
            for bucket in nested {
                if let Some(bucket) = self.tolerate(bucket)? {
                    waiting.push((bucket, levels));
                }
            }
            levels_max = levels_max.max(levels);
        }
        Ok(levels_max)
    }
}
