//! Filling holes from a backup and from stray pages, and saying what stays lost.

use std::collections::HashSet;
use std::fmt;
use std::ops::Range;

use retcd_formats::schema::Bucket;
use retcd_formats::{Revision, RowKey};
use retcd_mvcc::OfflineStore;

use super::Outcome;
use super::scratch::Scratch;
use super::tree::Tree;
use crate::verify::follows;
use crate::{Error, Evidence, Loss, Result, quoted};

/// Above every revision.
pub(super) const END: Revision = Revision::first_of(i64::MAX);

/// Revisions whose rows may be missing.
pub(super) struct Hole {
    pub rows: Range<Revision>,
    /// Whether there surely was a row at its start.
    begins_with_row: bool,
}

impl Hole {
    pub fn over(rows: Range<Revision>) -> Hole {
        Hole { rows, begins_with_row: false }
    }

    pub fn of_page(rows: Range<Revision>) -> Hole {
        Hole { begins_with_row: rows.start != Revision::default(), rows }
    }

    pub fn is_open(&self) -> bool {
        self.rows.end == END
    }

    pub fn containing(holes: &[Hole], revision: Revision) -> Option<usize> {
        let number = holes.partition_point(|hole| hole.rows.end <= revision);
        holes.get(number).is_some_and(|hole| hole.rows.contains(&revision)).then_some(number)
    }
}

impl fmt::Display for Hole {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Range { start, end } = self.rows;
        match self.is_open() {
            true => write!(f, "revision {} and later", start.main.max(1)),
            false => write!(f, "revisions {} to {}", start.main.max(1), end.main - i64::from(end.sub == 0)),
        }
    }
}

pub(super) fn fill(
    evidence: &Evidence,
    tree: &Tree,
    holes: &[Hole],
    scratch: &mut Scratch,
    outcome: &mut Outcome,
) -> Result<()> {
    if holes.is_empty() {
        return Ok(());
    }
    let (compacted, mut doubtful) = (scratch.offline_store()?.compacted(), HashSet::new());
    let backup = evidence.backup.as_ref().map(|backup| backup.offline_store()).transpose()?;
    // Such a backup knows which rows the compaction kept.
    let backup_decides = |revision: Revision| {
        backup.as_ref().is_some_and(|backup| {
            backup.compacted() <= compacted && backup.revision() >= compacted.max(revision.main)
        })
    };
    let mut put = |row: RowKey, encoded: &[u8]| {
        if row.revision.main <= compacted && !backup_decides(row.revision) {
            doubtful.insert(row.revision);
        }
        scratch.put(Bucket::Key, &row.encode(), encoded)
    };
    let is_wanted = |row: RowKey| Hole::containing(holes, row.revision).is_some();
    tree.for_each_stray(|row, encoded| {
        if is_wanted(row) && !backup_decides(row.revision) { put(row, encoded) } else { Ok(()) }
    })?;
    if let Some(backup) = &backup {
        let mut written = Ok(());
        backup.sift(compacted.min(backup.revision()), |row, is_live| {
            if written.is_ok() && is_wanted(row.key) && (is_live || row.main() > compacted) {
                written = put(row.key, row.encoded);
            }
        })?;
        written?;
    }

    let offline_store = scratch.offline_store()?;
    for (hole, (has_no_gap, rows)) in holes.iter().zip(inspect(&offline_store, holes)?) {
        let is_proven = has_no_gap && hole.rows.start.main.max(1) > compacted;
        if !hole.is_open() && (is_proven || backup_decides(hole.rows.end)) {
            let source =
                if backup_decides(hole.rows.start) { "the backup" } else { "pages that the tree has lost" };
            outcome.recoveries.push(format!("the rows of {hole}, from {source}"));
        } else {
            let span = hole.rows.end.main.min(offline_store.revision() + 1) - hole.rows.start.main;
            let what = format!("rows of {hole} may be in no file ({rows} were found elsewhere)");
            let what = format_args!("{what}: their keys are missing, or have an older value");
            outcome.losses.push(Loss::new(
                "rows-missing",
                span.max(0).unsigned_abs().saturating_sub(rows).max(1),
                what,
            ));
        }
    }
    Ok(offline_store.sift(offline_store.revision(), |row, is_live| {
        if is_live && doubtful.contains(&row.key.revision) {
            let (key, revision) = (quoted(row.fields.key), row.main());
            let what =
                format_args!("{key} is taken from revision {revision}, and may have changed or gone since");
            outcome.losses.push(Loss::new("key-doubtful", 0, what));
        }
    })?)
}

/// For each hole, whether its revisions now follow each other to its end, and how many rows it has.
fn inspect(offline_store: &OfflineStore, holes: &[Hole]) -> Result<Vec<(bool, u64)>> {
    let (mut lasts, mut found) = (vec![None; holes.len()], vec![(true, 0); holes.len()]);
    offline_store.for_each_row(|row| {
        let revision = row.key.revision;
        if let Some(number) = Hole::containing(holes, revision) {
            let (hole, (has_no_gap, rows)) = (&holes[number], &mut found[number]);
            *has_no_gap &= match lasts[number].replace(revision) {
                Some(previous) => follows(previous, revision, -1),
                None if hole.begins_with_row => revision == hole.rows.start,
                None => revision == hole.rows.start || follows(hole.rows.start, revision, -1),
            };
            *rows += 1;
        }
        Ok::<(), Error>(())
    })?;
    for ((hole, last), (has_no_gap, _)) in holes.iter().zip(lasts).zip(&mut found) {
        *has_no_gap &= last.is_some_and(|last| follows(last, hole.rows.end, -1));
    }
    Ok(found)
}
