//! Opens a db with the page checksums that retcd keeps beside it, and tells which raw pages they vouch for.
//!
//! A transaction from [`open_db`] verifies each page that it reads through a tree. A repair also reads pages
//! by their ids, and the trees of older commits, which bolt does not verify. It asks here before it uses one.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use retcd_bolt::{ChecksumFile, Checksums, Db, Options, PageContent, Problem, ReadTx, StoredPage};
use retcd_core::DataDir;
use retcd_disk::Disk;

/// What the checksums say of a page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PageIntegrity {
    Verified,
    Damaged,
    /// The db has no checksums, or they say nothing of this page, as may be the case for a free one.
    Unknown,
}

/// Where the checksums of a db belong, if its path is that of a data dir's db. The file need not exist.
pub fn checksums_path_of(disk: &Arc<dyn Disk>, db: &Path) -> Option<PathBuf> {
    // Links are not resolved, since `member/snap` or the db itself may be a link to another disk.
    let db = std::path::absolute(db).ok()?;
    let member = db.parent()?.parent()?;
    let dir = DataDir::of_member(Arc::clone(disk), member, None);
    (dir.snaps().db_path() == db).then(|| dir.checksums_path())
}

/// Opens a db at its last commit, without locking or mapping it. Its pages are verified if it is the db of a
/// data dir whose checksum file knows that commit.
pub fn open_db(disk: &Arc<dyn Disk>, path: &Path) -> retcd_bolt::Result<ReadTx> {
    let checksums = match checksums_path_of(disk, path) {
        Some(file) => Checksums::File(ChecksumFile::on(Arc::clone(disk), file)),
        None => Checksums::Off,
    };
    let options = Options::default().read_only(true).lock(false).checksums(checksums);
    Ok(Db::open_on(&**disk, path, options)?.read())
}

impl PageIntegrity {
    /// `page` must be what `tx` gave for `id`. Its overflow pages are verified with it.
    pub fn of(tx: &ReadTx, id: u64, page: &StoredPage) -> PageIntegrity {
        if tx.checksums().is_none() {
            return PageIntegrity::Unknown;
        }
        let page_bytes = u64::from(tx.page_size());
        // bolt makes no hot copy of a file that is cut short, so only what a walk has found is known of it.
        if is_cut_short(tx) {
            let ids = id..id + page.bytes().len() as u64 / page_bytes;
            let has_failed = failed_pages(tx).iter().any(|problem| ids.contains(&problem.page));
            return if has_failed { PageIntegrity::Damaged } else { PageIntegrity::Unknown };
        }
        // A hot copy has a page's bytes only if they match its checksum. If they do not, the copy fails, or
        // has zeros in place of a free page.
        let mut copy = vec![0; page.bytes().len()];
        match tx.read_copy_at(&mut copy, id * page_bytes) {
            Ok(_) if copy == page.bytes() => PageIntegrity::Verified,
            Err(retcd_bolt::Error::Corrupt { .. }) => PageIntegrity::Damaged,
            _ => PageIntegrity::Unknown,
        }
    }
}

/// The pages that have failed their checksums so far, in any transaction on the db of `tx`.
pub(crate) fn failed_pages(tx: &ReadTx) -> Vec<Problem> {
    tx.checksums().map(|checksums| checksums.known_damage()).unwrap_or_default()
}

/// Reads a page that a repair may copy from. If the db has checksums, that is only one which they vouch for.
pub(crate) fn trusted_page(file: &ReadTx, id: u64) -> Option<StoredPage<'_>> {
    let page = file.page(id).ok()?;
    let is_trusted = match PageIntegrity::of(file, id, &page) {
        PageIntegrity::Verified => true,
        PageIntegrity::Damaged => false,
        PageIntegrity::Unknown => file.checksums().is_none() || is_cut_short(file),
    };
    is_trusted.then_some(page)
}

/// Whether the tree below page `root` has only trusted pages. Of the buckets in it, only those whose names
/// `is_wanted` accepts are entered.
pub(crate) fn is_tree_trusted(file: &ReadTx, root: u64, is_wanted: impl Fn(&[u8]) -> bool) -> bool {
    if file.checksums().is_none() {
        return true;
    }
    let mut reached = HashSet::new();
    let mut waiting = vec![root];
    while let Some(id) = waiting.pop() {
        if !reached.insert(id) {
            return false;
        }
        let Some(page) = trusted_page(file, id) else { return false };
        match page.content() {
            Ok(PageContent::Branch(children)) => waiting.extend(children.iter().map(|(_, child)| *child)),
            Ok(PageContent::Leaf(rows)) => {
                for (row, bucket) in rows {
                    // A root of 0 means that the bucket is inline, and so part of this page.
                    if let Some((nested_root @ 1.., _)) = bucket
                        && is_wanted(row.key)
                    {
                        waiting.push(nested_root);
                    }
                }
            }
            _ => return false,
        }
    }
    true
}

fn is_cut_short(tx: &ReadTx) -> bool {
    tx.pages_present() * u64::from(tx.page_size()) < tx.size_bytes()
}
