//! Distinguishes a dir that a failed or killed first start has left from one that has lost data.
//!
//! etcd makes its db first, then a log with no entry, and only then writes the founders and a hard state into
//! that log. retcd writes the whole of that log at once, and then makes its db. Damage can look much the
//! same, so any state that neither can leave is refused.

use std::path::{Path, PathBuf};

use retcd_disk::Stat;
use retcd_formats::schema::EtcdBucket;
use retcd_formats::{ClusterId, LogIndex, Revision, Term};
use retcd_mvcc::{CommittedDb, Committer};
use retcd_wal::{Log, Scan};

use crate::{DataDir, FatalError, Identity, StageSettings, Unusable};

/// The buckets in which etcd writes rows before it has applied an entry.
const BOOKKEEPING: [EtcdBucket; 2] = [EtcdBucket::Meta, EtcdBucket::Auth];
/// The term of the founders' entries. The first leader's is the next.
const FOUNDING_TERM: Term = Term::FIRST;
/// The endings of the files that only a member which has taken part in a cluster has.
const LATER_FILE_ENDINGS: [&str; 3] = [".snap", ".snap.db", ".broken"];

impl Identity {
    /// Whether this member was the only founder of its cluster, whose id is derived from the founders' ids.
    pub fn is_sole_founder(&self) -> bool {
        self.cluster == ClusterId::derive([self.member])
    }
}

/// Whether the dir has a db file with any bytes in it.
pub(super) fn has_db(dir: &DataDir) -> Result<bool, FatalError> {
    let found = dir.disk().stat(&dir.snaps().db_path())?;
    Ok(found.is_some_and(|found| found != Stat::File { size: 0 }))
}

/// Whether the db is a file of no bytes. etcd leaves that only if it fails before it has made a log.
pub(super) fn has_empty_db(dir: &DataDir) -> Result<bool, FatalError> {
    Ok(dir.disk().stat(&dir.snaps().db_path())? == Some(Stat::File { size: 0 }))
}

/// Opens the dir's db, if it has one, without taking its lock.
pub(super) fn inspect_db(dir: &DataDir) -> Result<Option<CommittedDb>, FatalError> {
    if !has_db(dir)? {
        return Ok(None);
    }
    Ok(Some(CommittedDb::inspect_with_checksums(dir.disk(), &dir.snaps().db_path(), &dir.checksums_path())?))
}

/// Whether a db has applied nothing and holds nothing.
pub(super) fn is_blank(db: &CommittedDb) -> Result<bool, FatalError> {
    if db.applied.index > LogIndex::ZERO || db.revision > Revision::FIRST || db.last_row_revision()?.is_some()
    {
        return Ok(false);
    }
    if db.reader.has_foreign_buckets()? {
        return Ok(false);
    }
    for bucket in EtcdBucket::ALL.into_iter().filter(|bucket| !BOOKKEEPING.contains(bucket)) {
        if !db.reader.rows(bucket, |_, _| Ok(()))?.is_empty() {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Removes the db that a failed first start has left. The lock fails if that server is still running.
pub(super) fn remove_blank_db(dir: &DataDir) -> Result<(), FatalError> {
    let path = dir.snaps().db_path();
    if has_db(dir)? {
        let committer = Committer::open(dir.disk().clone(), &path)?;
        if is_blank(committer.committed_db())? {
            // This removal needs no sync. If a power cut brings the db back beside the new log, the next
            // start accepts it, since etcd's first start leaves the same.
            dir.disk().remove_file(&path)?;
        }
    } else if has_empty_db(dir)? {
        dir.disk().remove_file(&path)?;
        // This removal is synced. No first start leaves a file of no bytes beside a log, so if a power cut
        // brought it back, it could count as lost data.
        dir.disk().sync_dir(dir.snaps().path())?;
    }
    Ok(())
}

/// Whether the member has never taken part in its cluster. It syncs a hard state before it votes or
/// acknowledges an entry, so without one it has promised nothing.
pub(super) fn has_never_participated(scan: &Scan, db: Option<&CommittedDb>) -> Result<bool, FatalError> {
    if scan.hard_state().raft_term() > Term::ZERO {
        return Ok(false);
    }
    db.map_or(Ok(true), is_blank)
}

/// A file that no first start leaves, if there is one.
pub(super) fn later_file(dir: &DataDir) -> Result<Option<PathBuf>, FatalError> {
    if let Some(found) = file_ending_in(dir, dir.snaps().path(), &LATER_FILE_ENDINGS)? {
        return Ok(Some(found));
    }
    file_ending_in(dir, dir.wal(), &[".broken"])
}

pub(super) fn file_ending_in(
    dir: &DataDir,
    folder: &Path,
    endings: &[&str],
) -> Result<Option<PathBuf>, FatalError> {
    if dir.disk().stat(folder)?.is_none() {
        return Ok(None);
    }
    let names = dir.disk().list(folder)?;
    let found = names.iter().rfind(|name| endings.iter().any(|ending| name.ends_with(ending)));
    Ok(found.map(|name| folder.join(name)))
}

/// Refuses a dir whose log may have lost its end unnoticed. A db that has applied entries would show such a
/// loss. A dir without such a db may start only if a first start can have left it, or if its log shows no
/// damage at all.
pub(super) fn require_no_lost_data(
    dir: &DataDir,
    identity: Identity,
    db: Option<&CommittedDb>,
    scan: &Scan,
    log: &Log,
    settings: &StageSettings,
) -> Result<(), FatalError> {
    let path = dir.snaps().db_path();
    let has_hard_state = scan.hard_state().raft_term() > Term::ZERO;
    let (db_condition, evidence_of_loss) = match db {
        Some(db) if is_blank(db)? => ("has nothing in it", evidence_in_log(dir, scan, log, settings)?),
        Some(_) if identity.is_sole_founder() && !has_hard_state => {
            ("has been used", Some("the log has nothing in it".to_owned()))
        }
        Some(_) => return Ok(()),
        None if !has_hard_state && has_empty_db(dir)? => {
            ("is empty", Some("there is a log, which a first start makes only after its db".to_owned()))
        }
        None => {
            let evidence = evidence_in_log(dir, scan, log, settings)?;
            ("is missing or empty", evidence.or_else(|| evidence_of_lost_db(identity, scan)))
        }
    };
    match evidence_of_loss {
        Some(evidence_of_loss) => Err(Unusable::LostData { db: path, db_condition, evidence_of_loss }.into()),
        None => Ok(()),
    }
}

/// Describes the evidence that the log once went further than it does, if there is any.
fn evidence_in_log(
    dir: &DataDir,
    scan: &Scan,
    log: &Log,
    settings: &StageSettings,
) -> Result<Option<String>, FatalError> {
    let (segment, end) = log.end_position();
    let has_hard_state = scan.hard_state().raft_term() > Term::ZERO;
    if let Some(tail) = scan.torn_tail()
        && !has_hard_state
        && (tail.later_entries > 0 || tail.later_term > FOUNDING_TERM)
    {
        return Ok(Some(format!("{} goes on after a blank part at byte {end}", segment.display())));
    }
    // A crash does not shorten a segment, which has its full size from the start.
    let found = dir.disk().stat(&segment)?;
    let is_short = matches!(found, Some(Stat::File { size }) if size < settings.wal_segment_bytes);
    if is_short && (scan.torn_tail().is_some() || scan.hard_state().raft_term() > FOUNDING_TERM) {
        return Ok(Some(format!("{} has been cut short at byte {end}", segment.display())));
    }
    if !has_hard_state {
        return Ok(later_file(dir)?.map(|file| format!("{} exists", file.display())));
    }
    // A member that joins may be killed while it takes in its first snapshot, with no entry in its log.
    if log.last_index() == LogIndex::ZERO {
        return Ok(None);
    }
    let snaps = dir.snaps();
    for name in snaps.list()? {
        // One that still has its db beside it came from the leader, and may never have been installed.
        if name.index > log.last_index() && snaps.received_db(name.index)?.is_none() {
            return Ok(Some(format!("{} is from after the end of the log", snaps.snap_path(name).display())));
        }
    }
    Ok(None)
}

/// Describes the evidence that a log without a db is incomplete, if there is any. Only retcd has a log before
/// it has a db, and it writes that log at once.
fn evidence_of_lost_db(identity: Identity, scan: &Scan) -> Option<String> {
    let term = scan.hard_state().raft_term();
    if let Some(tail) = scan.torn_tail() {
        return Some(tail.to_string());
    }
    (term == Term::ZERO && identity.is_sole_founder()).then(|| "the log lacks its founder's entry".to_owned())
}
