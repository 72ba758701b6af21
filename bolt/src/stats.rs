//! Counts the keys, pages and bytes of a bucket by walking all its nodes.

use crate::page::{ELEMENT_BYTES, HEADER_BYTES};
use crate::tree::{Visit, Walk};
use crate::{Bucket, Result};

/// The shape of a bucket together with all those below it. Nodes with uncommitted changes have no
/// pages yet, and add only their keys and depth.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Leaf elements: values and nested buckets.
    pub keys: u64,
    /// The number of buckets, this one included.
    pub buckets: u64,
    /// The buckets that are stored in their parent's leaf, and take no page of their own.
    pub inline_buckets: u64,
    /// The levels of the tallest tree.
    pub depth: usize,
    /// The most levels on a way down through nested buckets, which is what bbolt calls depth.
    pub nested_depth: usize,
    /// The number of branch pages, without their overflow pages.
    pub branch_pages: u64,
    /// The number of leaf pages, without their overflow pages.
    pub leaf_pages: u64,
    /// The pages that continue a branch or leaf too large for one.
    pub overflow_pages: u64,
    /// The size of all branch, leaf and overflow pages.
    pub allocated_bytes: u64,
    /// How much of `allocated_bytes` is not padding.
    pub used_bytes: u64,
    /// The branches' share of `overflow_pages`.
    pub branch_overflow_pages: u64,
    /// The branches' share of `used_bytes`.
    pub branch_used_bytes: u64,
    /// What inline buckets take in their parents' leaves.
    pub inline_used_bytes: u64,
}

impl Bucket<'_> {
    /// Walks the whole bucket, with the buckets nested in it, and counts what it finds.
    pub fn stats(&self) -> Result<Stats> {
        let mut stats = Stats::default();
        stats.nested_depth = Walk::new(self.visible).bucket_and_nested(*self, |_, at| stats.count(at))?;
        Ok(stats)
    }
}

impl Stats {
    fn count(&mut self, Visit { node, link, depth }: &Visit) {
        self.buckets += u64::from(*depth == 1);
        self.inline_buckets += u64::from(link.is_none());
        self.depth = self.depth.max(*depth);
        if node.is_leaf() {
            self.keys += node.len() as u64;
        }
        let Some(page) = node.page() else { return };
        let data_bytes = (0..page.len()).flat_map(|index| page.data_len(index)).sum::<usize>();
        let used_bytes = (HEADER_BYTES + page.len() * ELEMENT_BYTES + data_bytes) as u64;
        if link.is_none() {
            self.inline_used_bytes += used_bytes;
            return;
        }
        self.overflow_pages += u64::from(page.header.overflow);
        self.allocated_bytes += page.bytes.len() as u64;
        self.used_bytes += used_bytes;
        if page.is_leaf() {
            self.leaf_pages += 1;
        } else {
            self.branch_pages += 1;
            self.branch_overflow_pages += u64::from(page.header.overflow);
            self.branch_used_bytes += used_bytes;
        }
    }
}
