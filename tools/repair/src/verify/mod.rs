//! Finds rows that are well formed but wrong.
//!
//! A db that etcd wrote has no checksums, so there such rows show only by contradicting other rows (`audit`)
//! or the log. If the log reaches back to a base, it is replayed and the results are compared (`replayed`).
//! Otherwise the rows are matched with the logged puts (`logged_puts`).

mod logged_puts;
mod replayed;

use retcd_formats::Revision;

pub(crate) use self::logged_puts::LoggedPuts;
use crate::base::Base;
use crate::{BaseOrigin, DirContents, Finding, Result};

/// The largest log that is replayed. A replay keeps the rows of all its entries in memory.
const REPLAYED_LOG_BYTES_MAX: u64 = 640 << 20;

/// How far the log confirms a db.
pub(crate) struct Confirmation {
    /// The rows from this revision on were compared with the log, in which each put has a CRC.
    pub since_revision: Option<Revision>,
    pub disagreements: Vec<Finding>,
}

pub(crate) fn confirm(dir_contents: &DirContents, base: &Base) -> Result<Confirmation> {
    let log = &dir_contents.log.state;
    let applied = base.applied();
    let path = base.db.reader.path();
    if let Some(stored) = base.db.applied.term
        && let Some(logged) = log.term(applied)
        && stored != logged
    {
        let what =
            format!("it has applied entry {applied} of term {stored}, which in the log is of term {logged}");
        let finding = Finding::damage("db-foreign", path, what, "the db and the log are not of one history");
        return Ok(Confirmation { since_revision: None, disagreements: vec![finding] });
    }
    let log_bytes: u64 = dir_contents.log.segments.iter().map(|segment| segment.used_bytes).sum();
    if log_bytes <= REPLAYED_LOG_BYTES_MAX && dir_contents.log_summary.first_unknown.is_none() {
        let empty = if log.began_as_restore { None } else { Some(Base::empty()?) };
        let leads_here =
            |from: &&Base| from.applied() <= applied && log.reach_from(from.applied()) >= applied;
        if let Some(from) = empty.iter().chain(&dir_contents.backup).find(leads_here) {
            let replay = dir_contents.replay(from, applied)?;
            let is_contested = replay.contested().count > 0;
            let disagreements = replayed::compare(dir_contents, replay, base)?;
            // The log does not say which way a contested entry went, so after one a difference proves
            // nothing.
            if disagreements.is_empty() || !is_contested {
                return Ok(Confirmation { since_revision: Some(Revision::FIRST), disagreements });
            }
        }
    }
    let offline_store = base.offline_store()?;
    let comparison = LoggedPuts::around(dir_contents, &base.db)?.examine(dir_contents, &offline_store)?;
    let corrections = comparison.corrections.iter();
    let mut disagreements =
        Vec::from_iter(corrections.map(|fix| replayed::altered(&offline_store, fix.row, &fix.key)));
    if comparison.is_ahead && base.origin != BaseOrigin::Db {
        let what = format!("it holds rows from after entry {applied}, which it claims as its last");
        disagreements.push(Finding::damage("db-differs", path, what, "a later commit has reused its pages"));
    }
    Ok(Confirmation { since_revision: comparison.since_revision, disagreements })
}
