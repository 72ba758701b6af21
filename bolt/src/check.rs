//! The integrity check. It walks every tree of a commit and accounts for every page.
//!
//! The writer runs the same walk when it opens a file, both to refuse a damaged one and to learn which pages
//! are free.

use retcd_disk::{DiskError, File};

use crate::page::{PageId, PageRun, freelist};
use crate::store::CommitSnapshot;
use crate::tree::{PageSet, Walk};
use crate::{Error, Problem, ReadTx, Result, Source};

/// What each page of a file is for.
pub(crate) struct PageUsage {
    /// The free pages, ascending.
    pub free: Vec<PageId>,
    /// The pages that are neither reachable nor on the stored freelist. They are wasted, but harmless.
    pub leaked: Vec<PageId>,
    /// Where the freelist is stored, if it is.
    pub freelist: Option<PageRun>,
}

impl PageUsage {
    /// The data pages that the commit does not reach, ascending.
    pub fn unreached(&self) -> Vec<PageId> {
        let mut ids: Vec<_> = self.free.iter().chain(&self.leaked).copied().collect();
        ids.sort();
        ids
    }
}

/// A freelist that was read from the file.
struct StoredFreelist {
    /// The pages that the list itself takes.
    run: PageRun,
    listed: PageSet,
}

impl ReadTx {
    /// Everything that is wrong with this commit: a short file, pages that fail their checksums, bad page
    /// headers, elements out of bounds or out of order, uneven trees, and pages that are reached twice, both
    /// free and reachable, or neither. What continues a damaged page or lies below it is not looked at.
    pub fn check(&self) -> Vec<Problem> {
        let snapshot = &self.pages.snapshot;
        let mut walk = Walk::new(self.visible());
        walk.damage = Some(Vec::new());
        let page_usage = self.read_page_usage(&mut walk);
        let mut errors = walk.damage.unwrap_or_default();
        match page_usage {
            // Damage hides the pages below it, which would all look leaked.
            Ok(page_usage) if errors.is_empty() => {
                let leak = |&id| snapshot.location(id).corrupt("the page is neither reachable nor free");
                errors.extend(page_usage.leaked.iter().map(leak));
            }
            Ok(_) => {}
            Err(error) => errors.push(error),
        }
        let problem = |error| match error {
            Error::Corrupt { problem, .. } => problem,
            other => snapshot.location(PageId(0)).problem(format_args!("the check was cut short: {other}")),
        };
        errors.into_iter().map(problem).collect()
    }

    /// Like [`check`](ReadTx::check), but reads with `pread` from the handle that `reopen` returns. That is
    /// another handle on the same file, such as one that bypasses the system's cache.
    pub fn check_through(
        &self,
        reopen: impl FnOnce(&dyn File) -> Result<Box<dyn File>, DiskError>,
    ) -> Result<Vec<Problem>> {
        let CommitSnapshot { file, meta, checksums, .. } = &*self.pages.snapshot;
        let copy = CommitSnapshot::at(reopen(&**file)?.into(), *meta, Source::Pread, checksums.clone())?;
        Ok(ReadTx::new(copy.into()).check())
    }

    /// Finds out what each page is for. Fails at the first damage.
    pub(crate) fn page_usage(&self) -> Result<PageUsage> {
        self.read_page_usage(&mut Walk::new(self.visible()))
    }

    fn read_page_usage<'tx>(&'tx self, walk: &mut Walk<'tx>) -> Result<PageUsage> {
        walk.tolerate(self.require_whole_file())?;
        walk.bucket_and_nested(self.root(), |_, _| {})?;
        let stored = match self.pages.snapshot.meta.freelist() {
            Some(id) => {
                let stored = self.stored_freelist(id, walk);
                walk.tolerate(stored)?
            }
            None => None,
        };
        let mut free = Vec::new();
        let mut leaked = Vec::new();
        for id in (PageId::FIRST_DATA.0..self.pages.snapshot.end.0).map(PageId) {
            if walk.reached.contains(id) {
                continue;
            }
            // Without a stored freelist, every page that no tree reaches is free.
            if stored.as_ref().is_none_or(|stored| stored.listed.contains(id)) {
                free.push(id);
            } else {
                leaked.push(id);
            }
        }
        Ok(PageUsage { free, leaked, freelist: stored.map(|stored| stored.run) })
    }

    /// Fails if the file ends before the high-water mark.
    pub(crate) fn require_whole_file(&self) -> Result<()> {
        let snapshot = &self.pages.snapshot;
        if snapshot.end == snapshot.meta.high_water {
            return Ok(());
        }
        let what = format!("the file is cut short: it should hold {} bytes", snapshot.meta.size_bytes());
        Err(snapshot.location(snapshot.end).corrupt(what))
    }

    /// Reads the freelist at page `id`, and checks it against the pages that `walk` has reached.
    fn stored_freelist(&self, id: PageId, walk: &mut Walk) -> Result<StoredFreelist> {
        let location = self.pages.snapshot.location(id);
        let bytes = self.pages.read_uncached(id)?;
        let (run, ids) = freelist::decode(&bytes, location)?;
        walk.claim(run)?;
        let mut listed = PageSet::below(self.pages.snapshot.end);
        for id in ids {
            let flaw = if !self.pages.holds(id) {
                "is not among the file's data pages"
            } else if walk.reached.contains(id) {
                "is in use"
            } else if listed.contains(id) {
                "it has listed before"
            } else {
                listed.insert(id);
                continue;
            };
            return Err(location.corrupt(format_args!("the freelist holds page {}, which {flaw}", id.0)));
        }
        Ok(StoredFreelist { run, listed })
    }
}
