//! Finds the trees in a damaged db file that may serve as a base: those of its two meta pages, and the newest
//! that a scan of all pages finds.
//!
//! Only the commit that the checksums know is verified as it is read. Any other tree may share a damaged page
//! with it, or have damage of its own, so its pages are verified one by one before it is read.

use std::cmp::Reverse;
use std::path::Path;

use retcd_bolt::{DamagedDb, PageContent, ReadTx};
use retcd_formats::LogIndex;
use retcd_formats::schema::{self, EtcdBucket};
use retcd_mvcc::DbReader;

use crate::checksums::is_tree_trusted;
use crate::{BaseOrigin, Result};

/// A tree whose `meta` bucket can be read. The rest of it may be damaged.
pub(crate) struct DbRoot {
    pub origin: BaseOrigin,
    pub page: u64,
    pub tx: ReadTx,
    pub applied: LogIndex,
    /// The file's pages, with their checksums if there are any.
    file: ReadTx,
}

/// Returns the file's trees, the most trustworthy first. Older trees are left alone: their pages may have
/// been reused for newer rows in a way that no check can tell. `file` is the last commit with its checksums,
/// or if there are none, any transaction that reads all pages.
pub(crate) fn roots(damaged_db: &DamagedDb, file: &ReadTx, path: &Path) -> Result<Vec<DbRoot>> {
    let mut commits = Vec::from_iter(damaged_db.commits().into_iter().flatten());
    commits.sort_by_key(|(tx, _)| Reverse(tx.id()));
    let lacks_a_meta = commits.len() < 2;
    let mut roots: Vec<DbRoot> = Vec::new();
    for ((commit, page), origin) in commits.into_iter().zip([BaseOrigin::Db, BaseOrigin::OlderMeta]) {
        let tx = if file.checksums().is_some() && commit.id() == file.id() {
            file.clone()
        } else {
            // Read this way, a damaged freelist does not count against the tree.
            damaged_db.rooted_at(page)?
        };
        roots.extend(DbRoot::of(tx, page, origin, file, path));
    }
    if lacks_a_meta || roots.is_empty() {
        let newest = newest_by_scan(damaged_db, file, path)?;
        if let Some(found) = newest
            && roots.iter().all(|known| known.applied < found.applied)
        {
            roots.push(found);
        }
    }
    Ok(roots)
}

/// Drops the older commit if its index is implausible. It cannot have applied more than the last commit. If
/// it says so, and the log does not reach that far either, its index has been altered, and would make a whole
/// log look cut.
pub(crate) fn drop_implausible(roots: &mut Vec<DbRoot>, last_logged: LogIndex) {
    let Some(last_commit) = roots.iter().find(|root| root.origin == BaseOrigin::Db) else { return };
    let credible = last_commit.applied.max(last_logged);
    roots.retain(|root| root.origin != BaseOrigin::OlderMeta || root.applied <= credible);
}

impl DbRoot {
    /// Whether no damaged byte can come of reading the buckets whose names `is_wanted` accepts, as far as the
    /// checksums can tell.
    pub fn is_safe_to_read(&self, is_wanted: impl Fn(&[u8]) -> bool) -> bool {
        self.tx.checksums().is_some() || is_tree_trusted(&self.file, self.page, is_wanted)
    }

    /// `tx` must read the tree below `page`.
    fn of(tx: ReadTx, page: u64, origin: BaseOrigin, file: &ReadTx, path: &Path) -> Option<DbRoot> {
        let reader = DbReader::of(tx.clone(), path).ok()?;
        let applied = reader.get(schema::CONSISTENT_INDEX, schema::parse_index).ok()??;
        let root = DbRoot { origin, page, tx, applied, file: file.clone() };
        root.is_safe_to_read(|name| name == EtcdBucket::Meta.name().as_bytes()).then_some(root)
    }
}

/// Scans all pages for the newest root page, which is recognised by beginning with the first bucket's name.
/// The commits of a compaction apply no entry, so among roots with the same index the one whose compaction
/// has got furthest is the newest.
fn newest_by_scan(damaged_db: &DamagedDb, file: &ReadTx, path: &Path) -> Result<Option<DbRoot>> {
    let first_name = EtcdBucket::ALL[0].name().as_bytes();
    let mut newest: Option<(_, DbRoot)> = None;
    for id in 0..file.pages_present() {
        let Ok(page) = file.page(id) else { continue };
        let is_root = match page.content() {
            Ok(PageContent::Leaf(rows)) => rows.first().is_some_and(|(row, _)| row.key == first_name),
            Ok(PageContent::Branch(children)) => children[0].0 == first_name,
            _ => false,
        };
        if !is_root {
            continue;
        }
        let tx = damaged_db.rooted_at(id)?;
        let Some(root) = DbRoot::of(tx, id, BaseOrigin::RootPage(id), file, path) else { continue };
        let compacted =
            DbReader::of(root.tx.clone(), path)?.get(schema::FINISHED_COMPACTION, |key| Ok(key.to_vec()));
        let age = (root.applied, compacted.ok().flatten());
        if newest.as_ref().is_none_or(|(best, _)| age > *best) {
            newest = Some((age, root));
        }
    }
    Ok(newest.map(|(_, root)| root))
}
