//! A commit takes four steps: write the pages, sync, write the meta, sync.
//!
//! The pages go where the last commit has nothing, so until the new meta is durable the old one
//! describes a whole database. The first sync keeps the meta from overtaking the pages.
//!
//! Checksums that are kept in a file are saved and synced between that sync and the meta. So a durable record
//! of a commit implies that its pages are durable, and a durable meta implies that its record is.

use std::sync::Arc;

use super::allocator::Freelist;
use super::output::PageWriter;
use super::spill::spill;
use crate::checksums::{ChecksumLog, OpenedCommit};
use crate::page::{PageId, PageRun, freelist};
use crate::store::{CommitSnapshot, MetaPages, Pages};
use crate::tree::{Arena, Draft};
use crate::{ChecksumFile, Error, Options, ReadTx, Result};

/// The state that one write transaction hands to the next.
pub(crate) struct WriterState {
    pub spare_arena: Arena,
    freelist: Freelist,
    stores_freelist: bool,
    /// The pages in which the newest commit stored its freelist, if it did.
    stored_freelist: Option<PageRun>,
    /// The metas with which the file was opened, until they have been written again and synced.
    base_metas: Option<MetaPages>,
    /// `None` if the database has no checksums.
    checksum_log: Option<ChecksumLog>,
}

/// A commit whose pages are in the file, but not its meta.
pub(crate) struct UnfinishedCommit {
    snapshot: CommitSnapshot,
    allocated: Vec<PageRun>,
    freed: Vec<PageRun>,
    stored_freelist: Option<PageRun>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Durability {
    Synced,
    Unsynced,
}

impl WriterState {
    /// Checks the whole file, and learns from that its free pages, and its checksums if they are rebuilt.
    pub fn new(
        snapshot: &Arc<CommitSnapshot>,
        opened: OpenedCommit,
        options: Options,
    ) -> Result<WriterState> {
        let page_usage = ReadTx::new(snapshot.clone()).page_usage()?;
        // Otherwise the zeros that stand in for an unreadable page could be given a checksum.
        snapshot.require_no_read_error()?;
        let mut checksum_log = None;
        if let Some(checksums) = opened.checksums {
            checksums.finish_opening(&snapshot.meta, &page_usage.unreached());
            checksum_log = Some(ChecksumLog::new(checksums, opened.recent_metas, options.checksums));
        }
        // A writer that was killed may have left writes that are visible but not yet durable.
        snapshot.file.sync_data()?;
        let freelist = Freelist::new(&page_usage.free, snapshot.meta.high_water);
        snapshot.unused_pages.get_or_init(|| freelist.unused_pages());
        Ok(WriterState {
            spare_arena: Arena::new(),
            freelist,
            stores_freelist: options.store_freelist,
            stored_freelist: page_usage.freelist,
            base_metas: Some(opened.metas),
            checksum_log,
        })
    }

    /// Saves the checksums of the commit `newest` in `file`, and those of later commits too.
    pub fn keep_checksums_in(&mut self, file: ChecksumFile, newest: &CommitSnapshot) {
        let log = self.checksum_log.as_mut().expect("the database was opened with checksums");
        log.move_to(file, &*newest.file);
    }

    /// Writes the draft's pages. A failure here does no harm: no meta refers to those pages, and the freelist
    /// gets them back.
    pub fn write_pages(&mut self, pages: &Pages, draft: &mut Draft) -> Result<UnfinishedCommit> {
        self.make_base_durable(&pages.snapshot)?;
        self.freelist.reclaim();
        draft.freed.extend(self.stored_freelist);
        let mut output = PageWriter::new(&pages.snapshot, &mut self.freelist);
        match write_draft(pages, draft, self.stores_freelist, &mut output) {
            Ok((snapshot, stored_freelist)) => {
                let freed = std::mem::take(&mut draft.freed);
                debug_assert!(
                    are_disjoint(&output.allocated, &freed),
                    "a commit allocates or frees no page twice, and allocates none that its predecessor uses"
                );
                Ok(UnfinishedCommit { snapshot, allocated: output.allocated, freed, stored_freelist })
            }
            Err(error) => {
                output.abandon();
                Err(error)
            }
        }
    }

    /// Writes both metas again and syncs them, once, before the first commit.
    ///
    /// If the previous writer's last sync failed, Linux still shows its meta and treats it as written,
    /// although it may not be on the device. Reusing the pages which that commit freed would then destroy the
    /// older commit, which a power cut falls back to. The same holds for a meta that the open took from the
    /// checksum file, which is written here for the first time.
    fn make_base_durable(&mut self, base: &CommitSnapshot) -> Result<()> {
        if let Some(metas) = &self.base_metas {
            base.file.write_all_at(&metas.encode(), 0)?;
            base.file.sync_data()?;
            self.base_metas = None;
        }
        Ok(())
    }

    /// Completes the commit by writing its meta between two syncs. After a failure the writer must not be
    /// used again.
    pub fn write_meta(
        &mut self,
        previous: &Arc<CommitSnapshot>,
        written: UnfinishedCommit,
        durability: Durability,
    ) -> Result<CommitSnapshot> {
        let UnfinishedCommit { snapshot, allocated, freed, stored_freelist } = written;
        let CommitSnapshot { file, meta, .. } = &snapshot;
        assert_eq!(meta.txid, previous.meta.txid + 1, "transaction ids rise by one");
        assert!(meta.high_water >= previous.meta.high_water, "the high-water mark never falls");
        assert!(
            (PageId::FIRST_DATA..meta.high_water).contains(&meta.root.root),
            "the root is a data page below the high-water mark"
        );
        let page = meta.page();
        let mut bytes = Vec::new();
        meta.encode(page, &mut bytes);
        let sync = || if durability == Durability::Synced { file.sync_data() } else { Ok(()) };
        sync()?;
        if let Some(log) = &mut self.checksum_log {
            log.save_commit(&**file, meta, &allocated, durability == Durability::Synced);
            if let Some(problem) = log.damage_at_risk() {
                return Err(Error::Corrupt { path: file.path().to_owned(), problem });
            }
        }
        file.write_all_at(&bytes, meta.offset_of(page))?;
        sync()?;

        self.stored_freelist = stored_freelist;
        if let Some(checksums) = &snapshot.checksums {
            checksums.advance(meta, &allocated, &freed);
        }
        self.freelist.advance(previous.clone(), meta.high_water, &allocated, &freed);
        snapshot.unused_pages.get_or_init(|| self.freelist.unused_pages());
        Ok(snapshot)
    }
}

/// Writes the changed buckets and the freelist. Returns the new commit, and where its freelist is stored.
fn write_draft(
    pages: &Pages,
    draft: &mut Draft,
    stores_freelist: bool,
    output: &mut PageWriter,
) -> Result<(CommitSnapshot, Option<PageRun>)> {
    let mut meta = pages.snapshot.meta;
    meta.txid += 1;
    meta.root = spill(pages, draft, output)?;
    if let Some(id) = output.freelist.find_double_free(&draft.freed) {
        let location = pages.snapshot.location(id);
        return Err(location.corrupt("the page is reached twice, or is both free and reachable"));
    }
    let stored_freelist = if stores_freelist { Some(write_freelist(&draft.freed, output)?) } else { None };
    meta.set_freelist(stored_freelist.map(|run| run.first));
    meta.high_water = output.high_water;
    output.flush()?;
    Ok((pages.snapshot.successor(meta)?, stored_freelist))
}

/// Writes the stored freelist. It lists the pinned pages too, because a process that opens the file later has
/// none of our readers.
fn write_freelist(freed: &[PageRun], output: &mut PageWriter) -> Result<PageRun> {
    // The list's own pages may come out of the freelist, so this count can be too high.
    let count_max = output.freelist.unused_pages() + freed.iter().map(|run| run.count).sum::<u64>();
    let run = output.allocate(freelist::encoded_bytes(count_max as usize));
    let unused = output.freelist.unused_runs().chain(freed.iter().copied());
    let mut ids: Vec<_> = unused.flat_map(PageRun::ids).map(PageId).collect();
    ids.sort();
    output.write(run, |out| freelist::encode(run, &ids, out))?;
    Ok(run)
}

/// Whether no page occurs twice among all the runs.
fn are_disjoint(allocated: &[PageRun], freed: &[PageRun]) -> bool {
    let mut runs = [allocated, freed].concat();
    runs.sort_by_key(|run| run.first);
    runs.windows(2).all(|pair| pair[0].ids().end <= pair[1].first.0)
}
