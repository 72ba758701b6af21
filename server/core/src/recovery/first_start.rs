//! What a first start leaves when it fails or is killed. etcd makes its db first, then a log with no entry,
//! and only then writes the founders and a hard state into that log.

use retcd_disk::Stat;
use retcd_formats::ClusterId;
use retcd_formats::schema::Bucket;
use retcd_mvcc::{Committed, Committer};
use retcd_wal::Scan;

use super::Plan;
use crate::{DataDir, Halt, Identity};

/// The buckets in which etcd writes rows before it has applied an entry.
const BOOKKEEPING: [Bucket; 2] = [Bucket::Meta, Bucket::Auth];

impl Identity {
    /// Whether this member was the only founder of its cluster, whose id is derived from the founders' ids.
    pub fn is_sole_founder(&self) -> bool {
        self.cluster == ClusterId::derive([self.member])
    }
}

impl Plan {
    /// Removes the log of a first start that was cut short, so that the member can be founded again.
    pub fn discard_unbegun_log(self) -> Result<(), Halt> {
        assert!(self.findings.is_unbegun, "this log may hold promises to other members");
        let (disk, wal) = (self.dir.disk(), self.dir.wal());
        for segment in retcd_wal::segments(&**disk, wal)? {
            disk.remove_file(&wal.join(segment.to_string()))?;
        }
        Ok(disk.sync_dir(wal)?)
    }
}

/// Whether the dir has a db file with any bytes in it. etcd takes an empty file for a missing one.
pub(super) fn has_db(dir: &DataDir) -> Result<bool, Halt> {
    let found = dir.disk().stat(&dir.snaps().db_path())?;
    Ok(found.is_some_and(|found| found != Stat::File { size: 0 }))
}

/// The dir's db, if it has one, without a lock.
pub(super) fn inspect_db(dir: &DataDir) -> Result<Option<Committed>, Halt> {
    if !has_db(dir)? {
        return Ok(None);
    }
    Ok(Some(Committed::inspect(&**dir.disk(), &dir.snaps().db_path())?))
}

/// Whether a db has applied nothing and holds nothing.
pub(super) fn is_blank(db: &Committed) -> Result<bool, Halt> {
    if db.applied.index > 0 || db.revision > 1 || db.last_row_revision()?.is_some() {
        return Ok(false);
    }
    if db.tables.has_foreign_buckets()? {
        return Ok(false);
    }
    for bucket in Bucket::ALL.into_iter().filter(|bucket| !BOOKKEEPING.contains(bucket)) {
        if !db.tables.rows(bucket, |_, _| Ok(()))?.is_empty() {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Removes the db that a failed first start has left. The lock fails if that server is still running.
pub(super) fn remove_blank_db(dir: &DataDir) -> Result<(), Halt> {
    if !has_db(dir)? {
        return Ok(());
    }
    let path = dir.snaps().db_path();
    let committer = Committer::open(dir.disk().clone(), &path)?;
    if is_blank(committer.committed())? {
        dir.disk().remove_file(&path)?;
    }
    Ok(())
}

/// Whether the member has never taken part in its cluster. It syncs a hard state before it votes or
/// acknowledges an entry, so without one it has promised nothing.
pub(super) fn is_unbegun(scan: &Scan, db: Option<&Committed>) -> Result<bool, Halt> {
    // The founders' entries are of term 1, and the first leader's term is 2.
    let has_later_life = scan.torn_tail().is_some_and(|tail| tail.later_term > 1);
    if scan.hard_state().term() > 0 || has_later_life {
        return Ok(false);
    }
    db.map_or(Ok(true), is_blank)
}
