//! Walks a damaged `key` bucket, and copies its sound rows.
//!
//! A branch page gives the first revision below each of its children. So the walk knows which revisions each
//! lost page stood for, and records them as a hole. Rows and links are taken only from trusted pages.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use retcd_bolt::{Entry, PageContent, ReadTx};
use retcd_formats::schema::EtcdBucket;
use retcd_formats::{KeyValueRef, RowKey, RowRevision};

use super::scratch::ScratchDb;
use crate::Result;
use crate::checksums::trusted_page;
use crate::hole::{END, Hole};
use crate::roots::DbRoot;

/// Far more levels than a tree of any size has.
const DEPTH_MAX: usize = 32;

pub(super) struct KeyTreeWalk {
    file: ReadTx,
    /// The pages that the walk has accepted as part of the tree.
    reached: HashSet<u64>,
    holes: Vec<Hole>,
    /// Subtrees whose parent refers to the wrong page, so that the right one may lie unreached.
    misdirected: Vec<Range<RowRevision>>,
}

impl KeyTreeWalk {
    pub fn new(file: ReadTx) -> KeyTreeWalk {
        KeyTreeWalk { file, reached: HashSet::new(), holes: Vec::new(), misdirected: Vec::new() }
    }

    /// Copies the sound rows under `root` to `scratch`, and returns the holes in ascending order.
    pub fn copy_keys(&mut self, root: Option<&DbRoot>, scratch: &mut ScratchDb) -> Result<Vec<Hole>> {
        let name = EtcdBucket::Key.name().as_bytes();
        let all = RowRevision::default()..END;
        match root.map(|root| (root, self.bucket_root(root.page, name, 0))) {
            Some((root, Some(0))) => {
                let inline = root.tx.bucket(name).ok().flatten();
                match inline.and_then(|inline| inline.iter().collect::<Result<Vec<_>, _>>().ok()) {
                    Some(rows) => self.copy_leaf(rows, &all, scratch)?,
                    None => self.holes.push(Hole::over(all)),
                }
            }
            Some((_, Some(page))) => self.descend(page, all, 0, scratch)?,
            _ => self.holes.push(Hole::over(all)),
        }
        self.relink(scratch)?;
        self.holes.sort_by_key(|hole| hole.rows.start);
        Ok(std::mem::take(&mut self.holes))
    }

    /// Visits the sound rows of every leaf that the walk did not reach.
    pub fn for_each_stray(&self, mut visit: impl FnMut(RowKey, &[u8]) -> Result<()>) -> Result<()> {
        for page in self.unreached().filter_map(|id| trusted_page(&self.file, id)) {
            let Ok(PageContent::Leaf(rows)) = page.content() else { continue };
            for (row, _) in rows {
                if let Some(key) = sound_key(row) {
                    visit(key, row.value)?;
                }
            }
        }
        Ok(())
    }

    fn unreached(&self) -> impl Iterator<Item = u64> {
        (2..self.file.pages_present()).filter(|id| !self.reached.contains(id))
    }

    /// The root page of a top-level bucket; 0 if it is inline.
    fn bucket_root(&self, page: u64, name: &[u8], depth: usize) -> Option<u64> {
        match trusted_page(&self.file, page)?.content().ok()? {
            PageContent::Leaf(rows) => {
                let (_, header) = rows.into_iter().find(|(row, _)| row.key == name)?;
                header.map(|(root, _)| root)
            }
            PageContent::Branch(children) if depth < DEPTH_MAX => {
                let (_, child) = children.iter().rfind(|(first, _)| *first <= name)?;
                self.bucket_root(*child, name, depth + 1)
            }
            _ => None,
        }
    }

    /// Copies the subtree below page `id`, whose rows should lie within `bounds`.
    fn descend(
        &mut self,
        id: u64,
        bounds: Range<RowRevision>,
        depth: usize,
        scratch: &mut ScratchDb,
    ) -> Result<()> {
        let file = self.file.clone();
        let is_bad_link =
            self.reached.contains(&id) || !(2..file.pages_present()).contains(&id) || depth == DEPTH_MAX;
        let page = trusted_page(&file, id).filter(|_| !is_bad_link);
        // The overflow pages count as reached too, since a value in them may hold what looks like a page.
        let page_bytes = page.as_ref().map_or(0, |page| page.bytes().len() as u64);
        let pages = id..id.saturating_add(page_bytes / u64::from(file.page_size()));
        let within = |key: &[u8]| revision_of(key).filter(|revision| bounds.contains(revision));
        match page.as_ref().and_then(|page| page.content().ok()) {
            Some(PageContent::Leaf(rows)) if rows.iter().any(|(row, _)| within(row.key).is_some()) => {
                self.reached.extend(pages);
                self.copy_leaf(rows.into_iter().map(|(row, _)| row).collect(), &bounds, scratch)?;
            }
            Some(PageContent::Branch(children)) if children.iter().any(|(key, _)| within(key).is_some()) => {
                self.reached.extend(pages);
                let starts: Option<Vec<_>> = children.iter().map(|(key, _)| within(key)).collect();
                let Some(starts) = starts.filter(|starts| starts.is_sorted()) else {
                    self.holes.push(Hole::of_page(bounds));
                    return Ok(());
                };
                let ends = starts.iter().skip(1).chain([&bounds.end]);
                for ((_, child), (start, end)) in children.iter().zip(starts.iter().zip(ends)) {
                    self.descend(*child, *start..*end, depth + 1, scratch)?;
                }
            }
            Some(_) => self.misdirected.push(bounds),
            None if is_bad_link => self.misdirected.push(bounds),
            None => self.holes.push(Hole::of_page(bounds)),
        }
        Ok(())
    }

    /// Copies the rows that are sound, ascending and within `bounds`. Each run of other rows leaves a hole.
    fn copy_leaf(
        &mut self,
        rows: Vec<Entry>,
        bounds: &Range<RowRevision>,
        scratch: &mut ScratchDb,
    ) -> Result<()> {
        let mut next = bounds.start;
        let mut has_skipped = false;
        for row in rows {
            match sound_key(row).filter(|key| (next..bounds.end).contains(&key.revision)) {
                Some(key) => {
                    if has_skipped {
                        self.holes.push(Hole::over(next..key.revision));
                        has_skipped = false;
                    }
                    scratch.put(EtcdBucket::Key, row.key, row.value)?;
                    next = key.revision.successor();
                }
                None => has_skipped = true,
            }
        }
        if has_skipped {
            self.holes.push(Hole::over(next..bounds.end));
        }
        Ok(())
    }

    /// Looks for the misdirected subtrees among the unreached pages. A parent holds each child's first key,
    /// so if just one unreached page begins with that key, it is the child.
    fn relink(&mut self, scratch: &mut ScratchDb) -> Result<()> {
        let lost = std::mem::take(&mut self.misdirected);
        if lost.is_empty() {
            return Ok(());
        }
        let mut candidates: HashMap<_, Vec<_>> =
            lost.iter().map(|bounds| (bounds.start, Vec::new())).collect();
        for id in self.unreached() {
            let Some(page) = trusted_page(&self.file, id) else { continue };
            let (first, is_branch) = match page.content() {
                Ok(PageContent::Leaf(rows)) => {
                    (rows.first().and_then(|(row, _)| revision_of(row.key)), false)
                }
                Ok(PageContent::Branch(children)) => (revision_of(children[0].0), true),
                _ => continue,
            };
            if let Some(pages) = first.and_then(|first| candidates.get_mut(&first)) {
                pages.push((is_branch, id));
            }
        }
        for bounds in lost {
            let pages = &candidates[&bounds.start];
            // A branch begins with the same key as its first leaf, so branches are preferred.
            let has_branch = pages.iter().any(|(is_branch, _)| *is_branch);
            match Vec::from_iter(pages.iter().filter(|(is_branch, _)| *is_branch == has_branch))[..] {
                // The last page has older copies that look complete, but are not.
                [(_, only)] if bounds.end != END => self.descend(*only, bounds, 0, scratch)?,
                _ => self.holes.push(Hole::of_page(bounds)),
            }
        }
        self.holes.extend(self.misdirected.drain(..).map(Hole::of_page));
        Ok(())
    }
}

fn revision_of(key: &[u8]) -> Option<RowRevision> {
    RowKey::parse(key).ok().map(|key| key.revision)
}

fn sound_key(row: Entry) -> Option<RowKey> {
    let key = RowKey::parse(row.key).ok()?;
    let fields = KeyValueRef::parse(row.value).ok()?;
    let is_sound = key.tombstone || row.value.is_empty() || fields.mod_revision == key.revision.main;
    (is_sound && !row.is_bucket).then_some(key)
}
