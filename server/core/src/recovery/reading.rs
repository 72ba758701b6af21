//! Works out what a member would serve, for tools that only read. The log is applied in memory, so no lock is
//! taken and nothing is written.

use std::sync::Arc;

use retcd_mvcc::{CommittedDb, OfflineStore};
use retcd_wal::Scan;

use super::cluster_entries::for_each_chunk;
use super::first_start;
use crate::{Cluster, DataDir, DbSource, FatalError, Replay, StageSettings, StartFindings};

/// A member's db with its log applied. After a crash the db alone lacks the last acknowledged writes.
pub struct MemberContents {
    pub offline_store: OfflineStore,
    pub cluster: Cluster,
    /// How many entries at the end of the log were left out, because only a quorum can tell whether they are
    /// committed.
    pub undecided_entries: u64,
}

impl MemberContents {
    pub fn of(dir: &DataDir, settings: &StageSettings) -> Result<MemberContents, FatalError> {
        let disk = dir.disk();
        let in_place = first_start::inspect_db(dir)?;
        let scan = Scan::read(disk.clone(), dir.wal())?;
        let StartFindings { identity, db, cluster, final_cluster, log, .. } =
            StartFindings::new(dir, in_place.as_ref(), &scan, settings)?;
        let base = match (db, in_place) {
            (DbSource::InPlace, Some(committed)) => Arc::new(committed),
            (DbSource::Received(path), _) => Arc::new(CommittedDb::inspect(&**disk, &path)?),
            _ => Replay::empty_db()?,
        };

        // A sole voter commits its whole log as soon as it starts.
        let is_alone = |cluster: &Cluster| cluster.membership.conf_state().voters == [identity.member.0];
        let applied = base.applied.index;
        let last = if is_alone(&cluster) && is_alone(&final_cluster) {
            log.last_index()
        } else {
            scan.hard_state().commit_index().max(applied)
        };
        let undecided_entries = log.last_index().entries_ahead_of(last);
        if last <= applied {
            return Ok(MemberContents {
                offline_store: OfflineStore::new(base, None)?,
                cluster,
                undecided_entries,
            });
        }

        let mut replay = Replay::new(base, cluster, settings)?;
        for_each_chunk(&log, applied + 1..last + 1, |entries| {
            for entry in entries.iter() {
                replay.apply(entry)?;
            }
            Ok(())
        })?;
        let (offline_store, cluster) = replay.finish()?;
        Ok(MemberContents { offline_store, cluster, undecided_entries })
    }
}
