//! Walking a damaged `key` bucket, and knowing which revisions each lost page stood for.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use retcd_bolt::{Entry, PageContent, ReadTx};
use retcd_formats::schema::Bucket;
use retcd_formats::{KeyValueRef, Revision, RowKey};

use super::holes::{END, Hole};
use super::scratch::Scratch;
use crate::Result;
use crate::roots::Root;

/// Far more levels than a tree of any size has.
const DEPTH_MAX: usize = 32;

pub(super) struct Tree {
    file: ReadTx,
    reached: HashSet<u64>,
    holes: Vec<Hole>,
    /// Subtrees whose parent refers to the wrong page, so that the right one may lie unreached.
    misdirected: Vec<Range<Revision>>,
}

impl Tree {
    pub fn new(file: ReadTx) -> Tree {
        Tree { file, reached: HashSet::new(), holes: Vec::new(), misdirected: Vec::new() }
    }

    /// Returns the holes, ascending.
    pub fn copy_keys(&mut self, root: Option<&Root>, scratch: &mut Scratch) -> Result<Vec<Hole>> {
        let (name, all) = (Bucket::Key.name().as_bytes(), Revision::default()..END);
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
        for page in self.unreached().filter_map(|id| self.file.page(id).ok()) {
            let Ok(PageContent::Leaf(rows)) = page.content() else { continue };
            for (row, _) in rows {
                sound_key(row).map_or(Ok(()), |key| visit(key, row.value))?;
            }
        }
        Ok(())
    }

    fn unreached(&self) -> impl Iterator<Item = u64> {
        (2..self.file.pages_present()).filter(|id| !self.reached.contains(id))
    }

    /// The root page of a top-level bucket; 0 if it is inline.
    fn bucket_root(&self, page: u64, name: &[u8], depth: usize) -> Option<u64> {
        match self.file.page(page).ok()?.content().ok()? {
            PageContent::Leaf(rows) => {
                rows.into_iter().find(|(row, _)| row.key == name)?.1.map(|(root, _)| root)
            }
            PageContent::Branch(children) if depth < DEPTH_MAX => {
                self.bucket_root(children.iter().rfind(|(first, _)| *first <= name)?.1, name, depth + 1)
            }
            _ => None,
        }
    }

    fn descend(
        &mut self,
        id: u64,
        bounds: Range<Revision>,
        depth: usize,
        scratch: &mut Scratch,
    ) -> Result<()> {
        let file = self.file.clone();
        let is_wild =
            self.reached.contains(&id) || !(2..file.pages_present()).contains(&id) || depth == DEPTH_MAX;
        let page = file.page(id).ok().filter(|_| !is_wild);
        // A value that runs over several pages may hold what looks like a page.
        let pages = id..id.saturating_add(
            page.as_ref().map_or(0, |page| page.bytes().len() as u64) / u64::from(file.page_size()),
        );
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
            None if is_wild => self.misdirected.push(bounds),
            None => self.holes.push(Hole::of_page(bounds)),
        }
        Ok(())
    }

    fn copy_leaf(&mut self, rows: Vec<Entry>, bounds: &Range<Revision>, scratch: &mut Scratch) -> Result<()> {
        let (mut next, mut has_skipped) = (bounds.start, false);
        for row in rows {
            match sound_key(row).filter(|key| (next..bounds.end).contains(&key.revision)) {
                Some(key) => {
                    self.holes
                        .extend(std::mem::take(&mut has_skipped).then(|| Hole::over(next..key.revision)));
                    scratch.put(Bucket::Key, row.key, row.value)?;
                    next = key.revision.successor();
                }
                None => has_skipped = true,
            }
        }
        self.holes.extend(has_skipped.then(|| Hole::over(next..bounds.end)));
        Ok(())
    }

    /// A parent holds each child's first key. If just one unreached page begins with it, that is the child.
    fn relink(&mut self, scratch: &mut Scratch) -> Result<()> {
        let lost = std::mem::take(&mut self.misdirected);
        let mut candidates: HashMap<_, Vec<_>> =
            lost.iter().map(|bounds| (bounds.start, Vec::new())).collect();
        for id in self.unreached().take_while(|_| !lost.is_empty()) {
            let Ok(page) = self.file.page(id) else { continue };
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

fn revision_of(key: &[u8]) -> Option<Revision> {
    RowKey::parse(key).ok().map(|key| key.revision)
}

fn sound_key(row: Entry) -> Option<RowKey> {
    let (key, fields) = (RowKey::parse(row.key).ok()?, KeyValueRef::parse(row.value).ok()?);
    let is_sound = key.tombstone || row.value.is_empty() || fields.mod_revision == key.revision.main;
    (is_sound && !row.is_bucket).then_some(key)
}
