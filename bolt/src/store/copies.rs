//! Copies of pages, for a reader that has not locked the file.
//!
//! A writer in another process cannot see such a reader, and reuses its pages two commits later. So the
//! reader begins by copying the pages that commits replace most often: the branches, and the last leaves of
//! each bucket. That covers small buckets, and those that grow at their end.

use std::collections::{HashMap, VecDeque};

use super::Pages;
use crate::page::{BucketHeader, Page, PageId, read_at};

const BYTES_MAX: usize = 128 << 20;
const LEAF_BYTES_PER_BUCKET: usize = 4 << 20;

#[derive(Default)]
pub(crate) struct PageCopies {
    pages: HashMap<u64, Vec<u8>>,
    bytes: usize,
}

impl PageCopies {
    /// Copies pages from every bucket. A damaged page is skipped here, and reported when a transaction reads
    /// it.
    pub fn copy_from(source: &Pages) -> PageCopies {
        let mut copies = PageCopies::default();
        let mut roots = VecDeque::from([source.snapshot.meta.root.root]);
        while let Some(root) = roots.pop_front() {
            copies.copy_bucket(source, root, &mut roots);
        }
        copies
    }

    /// Copies a bucket level by level and from right to left, so that the branches come first and then the
    /// last leaves. The roots of the buckets in those leaves are added to `nested_roots`.
    fn copy_bucket(&mut self, source: &Pages, root: PageId, nested_roots: &mut VecDeque<PageId>) {
        let mut waiting = VecDeque::from([root]);
        let mut leaf_bytes = 0;
        while leaf_bytes < LEAF_BYTES_PER_BUCKET
            && let Some(id) = waiting.pop_front()
        {
            let Some(page) = self.add(source, id) else { continue };
            if !page.is_leaf() {
                waiting.extend((0..page.len()).rev().map(|index| page.child(index)));
                continue;
            }
            leaf_bytes += page.bytes.len();
            for index in 0..page.len() {
                if let Ok(entry) = page.entry(index)
                    && entry.is_bucket
                    && let Some(header) = read_at::<BucketHeader>(entry.value, 0)
                {
                    nested_roots.push_back(header.root);
                }
            }
        }
    }

    pub fn get(&self, id: PageId) -> Option<&[u8]> {
        self.pages.get(&id.0).map(Vec::as_slice)
    }

    /// Copies one page and returns it. Returns `None` if the page is damaged, if the memory limit is reached,
    /// or if the page was copied before, which is what ends a cycle.
    fn add<'a>(&'a mut self, source: &'a Pages, id: PageId) -> Option<Page<'a>> {
        if self.bytes >= BYTES_MAX || self.pages.contains_key(&id.0) || !source.holds(id) {
            return None;
        }
        let bytes = source.read_uncached(id).ok()?.into_owned();
        self.bytes += bytes.len();
        let copy = self.pages.entry(id.0).or_insert(bytes);
        Page::parse(copy, source.snapshot.location(id)).ok()
    }
}
