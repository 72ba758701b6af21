//! A checksum for each page, kept outside the database so that its file stays bbolt's.
//!
//! All snapshots share one table. It needs no versions, because a page that a reader can reach is never
//! rewritten. `log` saves the table with each commit, in the layout that `record` has, and `open` decides
//! whether what was saved belongs to the database as it is now.

mod log;
mod open;
mod record;
mod table;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

pub use self::log::ChecksumFile;
pub(crate) use self::log::ChecksumLog;
pub(crate) use self::open::OpenedCommit;
use self::table::{PageTable, PageTableEntry};
use crate::Problem;
use crate::page::{Meta, PageId, PageRun};

/// Stands in the table for the checksum of a free page. No page has this checksum.
pub(crate) const NO_CHECKSUM: u32 = 0;

/// How many damaged pages are remembered.
const KNOWN_DAMAGE_MAX: usize = 1000;

/// The checksums of a database's pages: where they came from, and what they have found.
pub struct PageChecksums {
    table: PageTable,
    page_size: usize,
    /// The transaction id with which the database was opened.
    first_txid: u64,
    origin: ChecksumOrigin,
    restored_meta: Option<Problem>,
    /// Whether a page without a checksum gets one as it is read. That lasts for the check that opens the
    /// file.
    is_rebuilding: AtomicBool,
    is_confirmed: AtomicBool,
    has_damage: AtomicBool,
    /// By page id.
    known_damage: Mutex<BTreeMap<u64, Problem>>,
    save_error: Mutex<Option<String>>,
}

/// Where the checksums came from when the database was opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChecksumOrigin {
    /// The database was new.
    Created,
    /// They were read from the checksum file, so they also catch what happened while the database was closed.
    Loaded,
    /// They were computed from the pages as those were found, so they catch only later damage.
    Rebuilt(RebuildCause),
}

/// Why the checksums had to be computed anew. It displays as a clause, such as "the checksum file is
/// missing".
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RebuildCause {
    /// There is no checksum file.
    Missing,
    /// The checksum file is damaged, or cannot be read.
    Damaged,
    /// The checksum file has a format version that this release does not know.
    UnknownVersion,
    /// The database was written or replaced by a program that did not keep the checksum file.
    OtherWriter,
    /// The database was opened with [`Checksums::InMemory`](crate::Checksums::InMemory).
    NotKept,
}

impl PageChecksums {
    /// Where the checksums came from when the database was opened.
    pub fn origin(&self) -> ChecksumOrigin {
        self.origin
    }

    /// Whether the checksums are known to be those of undamaged pages. They are for a new database. After a
    /// rebuild they are not, until [`confirm`](Self::confirm) is called.
    pub fn is_confirmed(&self) -> bool {
        self.is_confirmed.load(Ordering::Relaxed)
    }

    /// Notes that the content has been found right by other means. That is saved with the next commit.
    pub fn confirm(&self) {
        self.is_confirmed.store(true, Ordering::Relaxed);
    }

    /// Takes a confirmation back, as for a new database that is a copy of one which has none.
    pub fn doubt(&self) {
        self.is_confirmed.store(false, Ordering::Relaxed);
    }

    /// Whether there is any [`known_damage`](Self::known_damage). This takes one atomic load.
    pub fn has_damage(&self) -> bool {
        self.has_damage.load(Ordering::Acquire)
    }

    /// The pages that have failed verification since the database was opened, by ascending id. Only the first
    /// 1,000 that were found are kept.
    pub fn known_damage(&self) -> Vec<Problem> {
        self.known_damage.lock().values().cloned().collect()
    }

    /// Why the last attempt to save the checksums failed, if it did. Pages are still verified, and the next
    /// commit tries again. Only a commit to a database with known damage fails for this.
    pub fn save_error(&self) -> Option<String> {
        self.save_error.lock().clone()
    }

    /// The bad or stale meta page that the open found, if the checksum file told it which commit to use all
    /// the same. The next commit replaces that page.
    pub fn restored_meta(&self) -> Option<Problem> {
        self.restored_meta.clone()
    }

    /// An empty table, for a database that is being opened at the commit `meta`.
    fn new(meta: &Meta, origin: ChecksumOrigin, restored_meta: Option<Problem>) -> PageChecksums {
        PageChecksums {
            table: PageTable::new(),
            page_size: meta.page_size as usize,
            first_txid: meta.txid,
            origin,
            restored_meta,
            is_rebuilding: AtomicBool::new(origin != ChecksumOrigin::Loaded),
            is_confirmed: AtomicBool::new(origin == ChecksumOrigin::Created),
            has_damage: AtomicBool::new(false),
            known_damage: Mutex::default(),
            save_error: Mutex::default(),
        }
    }

    /// Called once the whole file has been checked, with the data pages that `meta` does not reach.
    pub(crate) fn finish_opening(&self, meta: &Meta, unreached: &[PageId]) {
        self.is_rebuilding.store(false, Ordering::Relaxed);
        let data_pages =
            PageRun { first: PageId::FIRST_DATA, count: meta.high_water.0 - PageId::FIRST_DATA.0 };
        self.set_in_use_since(&[data_pages], self.commit_number(meta));
        for &id in unreached {
            self.set(id, NO_CHECKSUM);
        }
    }

    #[inline]
    pub(crate) fn get(&self, id: PageId) -> u32 {
        self.table.get(id).checksum
    }

    /// Whether the commit `meta` is certain to use the page, because the newest commit does, and no commit
    /// after `meta` wrote it. A read-only database is never certain, since it has not walked its file.
    #[inline]
    pub(crate) fn is_surely_in_use(&self, id: PageId, meta: &Meta) -> bool {
        let since = self.table.get(id).in_use_since;
        since != 0 && since != u32::MAX && since <= self.commit_number(meta)
    }

    /// Finds the first page that does not match its checksum in `bytes`, which are the pages from `first` on.
    #[inline]
    pub(crate) fn find_mismatch(&self, first: PageId, bytes: &[u8]) -> Option<PageId> {
        for (id, page) in (first.0..).map(PageId).zip(bytes.chunks(self.page_size)) {
            let expected = self.get(id);
            let found = page_checksum(id, page);
            if expected == NO_CHECKSUM && self.is_rebuilding.load(Ordering::Relaxed) {
                self.set(id, found);
            } else if found != expected {
                return Some(id);
            }
        }
        None
    }

    /// Drops the checksums of free pages that are about to be written.
    pub(crate) fn forget(&self, run: PageRun) {
        for id in run.ids().map(PageId) {
            self.set(id, NO_CHECKSUM);
        }
    }

    /// Notes the checksums of `bytes`, which have just been written as the pages from `first` on.
    pub(crate) fn compute(&self, first: PageId, bytes: &[u8]) {
        for (id, page) in (first.0..).map(PageId).zip(bytes.chunks(self.page_size)) {
            self.set(id, page_checksum(id, page));
        }
    }

    /// Notes which pages the commit `meta` has begun and ceased to use. It must not be published yet.
    pub(crate) fn advance(&self, meta: &Meta, allocated: &[PageRun], freed: &[PageRun]) {
        self.set_in_use_since(freed, 0);
        self.set_in_use_since(allocated, self.commit_number(meta));
    }

    pub(crate) fn note_damage(&self, problem: Problem) {
        let mut known_damage = self.known_damage.lock();
        if known_damage.len() < KNOWN_DAMAGE_MAX {
            known_damage.entry(problem.page).or_insert(problem);
        }
        self.has_damage.store(true, Ordering::Release);
    }

    pub(crate) fn set_save_error(&self, error: Option<String>) {
        *self.save_error.lock() = error;
    }

    /// The page's checksum if the newest commit uses it, and otherwise [`NO_CHECKSUM`].
    fn get_if_in_use(&self, id: PageId) -> u32 {
        let entry = self.table.get(id);
        if entry.in_use_since == 0 { NO_CHECKSUM } else { entry.checksum }
    }

    /// Sets the checksum of a page that no commit is known to use yet.
    fn set(&self, id: PageId, checksum: u32) {
        self.table.set(id, PageTableEntry { checksum, in_use_since: 0 });
    }

    fn set_in_use_since(&self, runs: &[PageRun], in_use_since: u32) {
        for id in runs.iter().copied().flat_map(PageRun::ids).map(PageId) {
            self.table.set(id, PageTableEntry { checksum: self.get(id), in_use_since });
        }
    }

    /// Counts commits from 1, which is the one that was opened. All from `u32::MAX` on share that number.
    #[inline]
    fn commit_number(&self, meta: &Meta) -> u32 {
        u32::try_from(meta.txid - self.first_txid + 1).unwrap_or(u32::MAX)
    }
}

impl fmt::Debug for PageChecksums {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PageChecksums").field("origin", &self.origin).finish_non_exhaustive()
    }
}

impl fmt::Display for RebuildCause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            RebuildCause::Missing => "the checksum file is missing",
            RebuildCause::Damaged => "the checksum file is damaged or cannot be read",
            RebuildCause::UnknownVersion => "the checksum file has an unknown format version",
            RebuildCause::OtherWriter => "the db has been written or replaced since the checksums were saved",
            RebuildCause::NotKept => "the checksums were not kept in a file",
        })
    }
}

/// The checksum of one physical page. It covers the id, because an overflow page has no header to say where
/// it belongs.
#[inline]
pub(crate) fn page_checksum(id: PageId, page: &[u8]) -> u32 {
    let checksum = crc32c(page) ^ (id.0 as u32);
    if checksum == NO_CHECKSUM { 1 } else { checksum }
}

fn crc32c(bytes: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_checksum_is_the_standard_crc_with_the_id_and_is_never_zero() {
        const CHECK_VALUE: u32 = 0xE306_9283;
        assert_eq!(page_checksum(PageId(7), b"123456789"), CHECK_VALUE ^ 7);
        assert_eq!(page_checksum(PageId(CHECK_VALUE.into()), b"123456789"), 1);
    }
}
