//! Fills the holes in a salvaged `key` bucket from a backup and from stray pages, and reports what stays
//! lost.
//!
//! A stray page is a leaf that the tree no longer reaches. A hole counts as recovered only if its revisions
//! are proven to be complete, or if the backup covers it.

use std::collections::HashSet;

use retcd_formats::schema::EtcdBucket;
use retcd_formats::{Revision, RowKey, RowRevision};
use retcd_mvcc::OfflineStore;

use super::SalvageReport;
use super::scratch::ScratchDb;
use super::tree::KeyTreeWalk;
use crate::audit::follows;
use crate::hole::Hole;
use crate::{DirContents, Error, Loss, Result, quoted};

/// Copies into `scratch` the rows that can be found for `holes`, and reports each hole as recovered or lost.
pub(super) fn fill(
    dir_contents: &DirContents,
    tree: &KeyTreeWalk,
    holes: &[Hole],
    scratch: &mut ScratchDb,
    report: &mut SalvageReport,
) -> Result<()> {
    if holes.is_empty() {
        return Ok(());
    }
    let compacted = scratch.offline_store()?.compacted();
    // The rows from below the compaction that may have been removed on purpose.
    let mut doubtful = HashSet::new();
    let backup = dir_contents.backup.as_ref().map(|backup| backup.offline_store()).transpose()?;
    // A backup that spans the compaction and the revision shows which rows the compaction kept.
    let backup_decides = |revision: RowRevision| {
        backup.as_ref().is_some_and(|backup| {
            backup.compacted() <= compacted && backup.revision() >= compacted.max(revision.main)
        })
    };
    let mut put = |row: RowKey, encoded: &[u8]| {
        if row.revision.main <= compacted && !backup_decides(row.revision) {
            doubtful.insert(row.revision);
        }
        scratch.put(EtcdBucket::Key, &row.encode(), encoded)
    };
    let is_wanted = |row: RowKey| Hole::containing(holes, row.revision).is_some();
    tree.for_each_stray(|row, encoded| {
        if is_wanted(row) && !backup_decides(row.revision) { put(row, encoded) } else { Ok(()) }
    })?;
    if let Some(backup) = &backup {
        let mut written = Ok(());
        backup.for_each_row_with_liveness(compacted.min(backup.revision()), |row, is_live| {
            if written.is_ok() && is_wanted(row.key) && (is_live || row.main() > compacted) {
                written = put(row.key, row.encoded);
            }
        })?;
        written?;
    }

    let offline_store = scratch.offline_store()?;
    for (hole, HoleContents { has_no_gap, rows, .. }) in holes.iter().zip(inspect(&offline_store, holes)?) {
        let is_proven = has_no_gap && hole.rows.start.main.max(Revision::FIRST) > compacted;
        if !hole.is_open() && (is_proven || backup_decides(hole.rows.end)) {
            let source =
                if backup_decides(hole.rows.start) { "the backup" } else { "pages that the tree has lost" };
            report.recoveries.push(format!("the rows of {hole}, from {source}"));
        } else {
            let span = hole.rows.end.main.min(offline_store.revision().next()) - hole.rows.start.main;
            let what = format!("rows of {hole} may be in no file ({rows} were found elsewhere)");
            let what = format_args!("{what}: their keys are missing, or have an older value");
            let writes = span.max(0).unsigned_abs().saturating_sub(rows).max(1);
            report.losses.push(Loss::new("rows-missing", writes, what));
            for page in dir_contents.db.iter().flat_map(|db| &db.damaged_pages) {
                if page.rows.as_ref().is_some_and(|held| held.overlaps(hole)) {
                    report.losses.push(Loss::new("page-damaged", 0, page));
                }
            }
        }
    }
    Ok(offline_store.for_each_row_with_liveness(offline_store.revision(), |row, is_live| {
        if is_live && doubtful.contains(&row.key.revision) {
            let key = quoted(row.fields.key);
            let revision = row.main();
            let what =
                format_args!("{key} is taken from revision {revision}, and may have changed or gone since");
            report.losses.push(Loss::new("key-doubtful", 0, what));
        }
    })?)
}

/// The rows that have been found for a hole.
#[derive(Clone, Copy)]
struct HoleContents {
    /// Whether their revisions follow each other from the start of the hole to its end.
    has_no_gap: bool,
    rows: u64,
    last: Option<RowRevision>,
}

/// Returns what the store now has in each of the holes.
fn inspect(offline_store: &OfflineStore, holes: &[Hole]) -> Result<Vec<HoleContents>> {
    let mut found = vec![HoleContents { has_no_gap: true, rows: 0, last: None }; holes.len()];
    offline_store.for_each_row(|row| {
        let revision = row.key.revision;
        if let Some(number) = Hole::containing(holes, revision) {
            let hole = &holes[number];
            let contents = &mut found[number];
            contents.has_no_gap &= match contents.last {
                Some(previous) => follows(previous, revision, Revision::NOT_COMPACTED),
                None if hole.begins_with_row => revision == hole.rows.start,
                None => {
                    revision == hole.rows.start || follows(hole.rows.start, revision, Revision::NOT_COMPACTED)
                }
            };
            contents.rows += 1;
            contents.last = Some(revision);
        }
        Ok::<(), Error>(())
    })?;
    for (hole, contents) in holes.iter().zip(&mut found) {
        contents.has_no_gap &=
            contents.last.is_some_and(|last| follows(last, hole.rows.end, Revision::NOT_COMPACTED));
    }
    Ok(found)
}
