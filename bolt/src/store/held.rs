//! A writer in another process cannot see a reader that has no lock, and reuses its pages two commits
//! later. So that reader begins by copying the pages that commits replace most often: the branches,
//! and the last leaves of each bucket. That covers small buckets, and those that grow at their end.

use std::collections::{HashMap, VecDeque};

use super::Pages;
use crate::page::{BucketHeader, Page, PageId, read_at};

const BYTES_MAX: usize = 128 << 20;
const LEAF_BYTES_PER_BUCKET: usize = 4 << 20;

#[derive(Default)]
pub(crate) struct Held {
    pages: HashMap<u64, Vec<u8>>,
    bytes: usize,
}

impl Held {
    /// Damaged pages are passed over here, and reported to whoever asks for them.
    pub fn copy_from(source: &Pages) -> Held {
        let (mut held, mut roots) = (Held::default(), VecDeque::from([source.snapshot.meta.root.root]));
        while let Some(root) = roots.pop_front() {
            // Level by level, and from right to left.
            let (mut waiting, mut leaf_bytes) = (VecDeque::from([root]), 0);
            while let Some(id) = waiting.pop_front().filter(|_| leaf_bytes < LEAF_BYTES_PER_BUCKET) {
                match held.add(source, id) {
                    Some(leaf) if leaf.is_leaf() => {
                        leaf_bytes += leaf.bytes.len();
                        let buckets = (0..leaf.len())
                            .flat_map(|index| leaf.entry(index))
                            .filter(|entry| entry.is_bucket);
                        roots.extend(
                            buckets
                                .filter_map(|entry| read_at(entry.value, 0))
                                .map(|header: BucketHeader| header.root),
                        );
                    }
                    Some(branch) => waiting.extend((0..branch.len()).rev().map(|index| branch.child(index))),
                    None => {}
                }
            }
        }
        held
    }

    pub fn get(&self, id: PageId) -> Option<&[u8]> {
        self.pages.get(&id.0).map(Vec::as_slice)
    }

    /// `None` also for a page that is held already, so that a cycle ends.
    fn add<'a>(&'a mut self, source: &'a Pages, id: PageId) -> Option<Page<'a>> {
        if self.bytes >= BYTES_MAX || self.pages.contains_key(&id.0) || !source.holds(id) {
            return None;
        }
        let bytes = source.transient(id).ok()?.into_owned();
        self.bytes += bytes.len();
        Page::parse(self.pages.entry(id.0).or_insert(bytes), source.snapshot.place(id)).ok()
    }
}
