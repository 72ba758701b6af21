//! Builds a base out of a damaged db.
//!
//! A row never changes once it is written, so any copy of it is right, wherever it lies. The readable
//! leaves give most rows. The holes between them are filled from the log, from a backup, and from pages
//! that the tree no longer reaches. Above the last compaction revisions have no gaps, which proves a
//! hole full. Below it nothing does, and a stray row may be one that was deleted on purpose.
//!
//! If the db has checksums, a page that does not match its checksum counts as unreadable, however well it
//! parses.

mod fill;
mod refill;
mod scratch;
mod tables;
mod tree;

use std::cmp::Reverse;
use std::path::Path;

use retcd_formats::schema::{self, EtcdBucket};
use retcd_formats::{LogIndex, RowRevision};

use self::scratch::ScratchDb;
use self::tree::KeyTreeWalk;
use crate::audit::audit;
use crate::base::Base;
use crate::dir_contents::DbFile;
use crate::hole::Hole;
use crate::roots::{drop_implausible, roots};
use crate::verify::{LoggedPuts, confirm};
use crate::{BaseOrigin, DirContents, Loss, Result, quoted};

pub(crate) struct Salvaged {
    pub base: Base,
    pub reach: LogIndex,
    pub losses: Vec<Loss>,
    pub recoveries: Vec<String>,
}

/// What the steps of a salvage report.
#[derive(Default)]
struct SalvageReport {
    losses: Vec<Loss>,
    recoveries: Vec<String>,
}

/// Builds a base from a damaged db, as a file in `dir`. Returns `None` if the db holds nothing of use.
pub(crate) fn salvage(dir_contents: &DirContents, file: &DbFile, dir: &Path) -> Result<Option<Salvaged>> {
    let pages = file.pages()?;
    let mut roots = roots(&file.damaged_db, &pages, &dir_contents.dir.snaps().db_path())?;
    drop_implausible(&mut roots, dir_contents.log.state.last_index());
    let root = roots.iter().min_by_key(|root| Reverse(root.applied));
    let mut scratch = ScratchDb::create(dir_contents, &dir.join("salvaged"))?;
    let mut report = SalvageReport::default();
    let applied = root.map_or(dir_contents.highest_known_index().max(LogIndex::FIRST), |root| root.applied);
    tables::copy(dir_contents, root, &roots, applied, &mut scratch, &mut report)?;
    let mut tree = KeyTreeWalk::new(pages);
    let mut holes = tree.copy_keys(root, &mut scratch)?;

    let logged_puts = LoggedPuts::around(dir_contents, &*scratch.committed_db()?)?;
    for correction in logged_puts.examine(dir_contents, &scratch.offline_store()?)?.corrections {
        let key = quoted(&correction.key);
        let revision = correction.row.revision.main;
        report.recoveries.push(format!("the row of {key} at revision {revision}, from the log"));
        scratch.put(EtcdBucket::Key, &correction.row.encode(), &correction.encoded)?;
    }
    // If no page is lost, rows that contradict each other are treated like holes, but only the log may
    // replace them.
    let mut suspects = Vec::new();
    if holes.is_empty() {
        suspects.extend(audit(&scratch.offline_store()?)?.into_iter().map(|flaw| Hole::over(flaw.rows)));
    }
    for holes in [&mut holes, &mut suspects] {
        refill::from_log(dir_contents, &logged_puts, holes, &mut scratch, dir, &mut report)?;
    }
    fill::fill(dir_contents, &tree, &holes, &mut scratch, &mut report)?;
    if root.is_none() && scratch.committed_db()?.last_row_revision()?.is_none() {
        return Ok(None);
    }
    if report.losses.is_empty() {
        let base = Base { origin: BaseOrigin::Db, db: scratch.committed_db()? };
        let flaws = audit(&base.offline_store()?)?.into_iter().map(|flaw| flaw.finding);
        let flaws = flaws.chain(confirm(dir_contents, &base)?.disagreements);
        report.losses.extend(flaws.map(|flaw| Loss::new("row-doubtful", 1, flaw.what)));
    }

    // Without its last rows, the db's revision is unknown, and later entries would mean other things.
    let is_end_known = !holes.iter().any(Hole::is_open);
    let reach = if is_end_known { dir_contents.log.state.reach_from(applied) } else { applied };
    if !report.losses.is_empty() {
        drop_history(&mut scratch)?;
        tables::restore_leases(&mut scratch, &mut report)?;
        if reach > applied {
            let what = format!("entries {} to {reach} are applied to what is left", applied + 1);
            let what = format_args!("{what}, so a transaction on a lost key may turn out otherwise");
            report.losses.push(Loss::new("entries-doubtful", 0, what));
        }
    }
    let base = Base { origin: BaseOrigin::Salvage, db: scratch.committed_db()? };
    Ok(Some(Salvaged { base, reach, losses: report.losses, recoveries: report.recoveries }))
}

/// Compacts the db at its last revision. etcd counts a key's versions by its rows, so a history with gaps
/// would miscount them.
fn drop_history(scratch: &mut ScratchDb) -> Result<()> {
    let offline_store = scratch.offline_store()?;
    let mut dead = Vec::new();
    offline_store.for_each_row_with_liveness(offline_store.revision(), |row, is_live| {
        if !is_live {
            dead.push(row.key);
        }
    })?;
    for row in dead {
        scratch.delete(EtcdBucket::Key, &row.encode())?;
    }
    let revision = RowRevision::first_of(offline_store.revision()).encode();
    scratch.set(schema::SCHEDULED_COMPACTION, &revision)?;
    scratch.set(schema::FINISHED_COMPACTION, &revision)
}
