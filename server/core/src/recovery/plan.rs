//! Reads a data dir and decides how to start on it.
//!
//! The db, the log and the snapshots are checked against each other here. Nothing is written, so a dir that
//! is refused is left untouched.

use std::path::{Path, PathBuf};

use retcd_disk::Disk;
use retcd_formats::v2store;
use retcd_formats::{ClusterId, EtcdVersion, LogIndex, MemberId, raftpb, walpb};
use retcd_mvcc::{CommittedDb, Committer};
use retcd_snap::SnapName;
use retcd_wal::{Log, Scan, TornTail};

use super::cluster_entries::{ClusterEntries, V2Store, load_cluster};
use super::damaged_db::{DamagedDbFile, findings_without_db};
use super::{BeforeTornTail, Replay, first_start};
use crate::{Cluster, DataDir, FatalError, Identity, StageSettings, Unusable};

/// What a data dir holds, and what starting on it would take.
pub struct StartFindings {
    pub identity: Identity,
    /// The cluster as it will be once the whole log is applied, including uncommitted entries.
    pub final_cluster: Cluster,
    pub torn_tail: Option<TornTail>,
    /// Whether the db's membership rows will be rewritten from the snapshot and the log.
    pub has_stale_members: bool,
    /// Whether a first start was cut short before the member took any part in its cluster.
    pub has_never_participated: bool,
    pub db: DbSource,
    /// The cluster as of the db's last entry.
    pub(super) cluster: Cluster,
    /// The snapshot to start from. Its index is 0 if there is none.
    pub(super) snapshot: walpb::Snapshot,
    /// The entries after that snapshot.
    pub(super) log: Log,
}

/// Which db a start uses.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DbSource {
    InPlace,
    /// A crash came between receiving a snapshot and installing its db.
    Received(PathBuf),
    /// There is no db, but the log reaches back to the cluster's first entry, and shows no damage.
    Rebuilt,
    /// The db is damaged, so the member starts fenced, and waits to be healed.
    Damaged,
}

/// The [`StartFindings`] on a dir, together with the locks that keep them true.
pub struct RecoveryPlan {
    pub findings: StartFindings,
    pub(super) dir: DataDir,
    pub(super) scan: Scan,
    pub(super) committer: Option<Committer>,
    pub(super) damaged_db: Option<DamagedDbFile>,
}

impl RecoveryPlan {
    /// Takes both of etcd's locks, in etcd's order.
    pub fn new(dir: &DataDir, settings: &StageSettings) -> Result<RecoveryPlan, FatalError> {
        let mut committer = None;
        if first_start::has_db(dir)? {
            let db = dir.snaps().db_path();
            match Committer::open_with_checksums(dir.disk().clone(), &db, &dir.checksums_path()) {
                Err(fault) if fault.is_damage() => {
                    return RecoveryPlan::around(DamagedDbFile::lock(dir, fault)?, dir, settings);
                }
                opened => committer = Some(opened?),
            }
        }
        let scan = Scan::read_locked(dir.disk().clone(), dir.wal())?;
        let in_place = committer.as_ref().map(|committer| &**committer.committed_db());
        let findings = StartFindings::for_start(dir, in_place, &scan, settings)?;
        Ok(RecoveryPlan { findings, dir: dir.clone(), scan, committer, damaged_db: None })
    }

    /// Whatever else keeps a member with a damaged db from starting, the error names that damage.
    fn around(
        db: DamagedDbFile,
        dir: &DataDir,
        settings: &StageSettings,
    ) -> Result<RecoveryPlan, FatalError> {
        if let Ok(scan) = Scan::read_locked(dir.disk().clone(), dir.wal())
            && let Some(findings) = findings_without_db(dir, &scan, settings)
        {
            return Ok(RecoveryPlan {
                findings,
                dir: dir.clone(),
                scan,
                committer: None,
                damaged_db: Some(db),
            });
        }
        Err(db.fault.into())
    }

    /// Removes the log of a first start that was cut short, so that the member can be founded again.
    pub fn discard_unused_log(self) -> Result<(), FatalError> {
        assert!(self.findings.has_never_participated, "this log may hold promises to other members");
        let disk = self.dir.disk();
        let wal = self.dir.wal();
        for segment in retcd_wal::segments(&**disk, wal)? {
            disk.remove_file(&wal.join(segment.to_string()))?;
        }
        Ok(disk.sync_dir(wal)?)
    }
}

impl StartFindings {
    /// Reads a dir without taking a lock. Beside a running server the files may be caught mid-write.
    pub fn inspect(dir: &DataDir, settings: &StageSettings) -> Result<StartFindings, FatalError> {
        let committed = first_start::inspect_db(dir)?;
        StartFindings::for_start(
            dir,
            committed.as_ref(),
            &Scan::read(dir.disk().clone(), dir.wal())?,
            settings,
        )
    }

    /// Like [`StartFindings::new`], but also refuses a dir that may have lost data. A start must do that,
    /// whereas a tool that only reads shows whatever is left.
    fn for_start(
        dir: &DataDir,
        in_place: Option<&CommittedDb>,
        scan: &Scan,
        settings: &StageSettings,
    ) -> Result<StartFindings, FatalError> {
        let findings = StartFindings::new(dir, in_place, scan, settings)?;
        if !matches!(findings.db, DbSource::Received(_)) {
            first_start::require_no_lost_data(
                dir,
                findings.identity,
                in_place,
                scan,
                &findings.log,
                settings,
            )?;
        }
        Ok(findings)
    }

    pub(super) fn new(
        dir: &DataDir,
        in_place: Option<&CommittedDb>,
        scan: &Scan,
        settings: &StageSettings,
    ) -> Result<StartFindings, FatalError> {
        let (source, received) = choose_db(dir, in_place, newest_snapshot(scan))?;
        StartFindings::on_db(dir, source, received.as_ref().or(in_place), scan, settings)
    }

    /// The findings if the db in place is left out, because it is damaged.
    pub(super) fn without_db(
        dir: &DataDir,
        scan: &Scan,
        settings: &StageSettings,
    ) -> Result<StartFindings, FatalError> {
        let index = newest_snapshot(scan);
        if dir.snaps().received_db(index)?.is_some() {
            return StartFindings::new(dir, None, scan, settings);
        }
        let findings = StartFindings::on_db(dir, DbSource::Damaged, None, scan, settings)?;
        // A db that heals the member must have applied the newest snapshot, and that is only certain if the
        // member begins there.
        if findings.snapshot.log_index() < index {
            return Err(Unusable::NoDb { db: dir.snaps().db_path(), index }.into());
        }
        Ok(findings)
    }

    fn on_db(
        dir: &DataDir,
        source: DbSource,
        db: Option<&CommittedDb>,
        scan: &Scan,
        settings: &StageSettings,
    ) -> Result<StartFindings, FatalError> {
        let applied = db.map_or(LogIndex::ZERO, |db| db.applied.index);
        let stored = match db {
            Some(db) => load_cluster(&db.reader, applied)?,
            None => Cluster::empty(),
        };

        let is_snap_file_optional = stored.version().is_some_and(EtcdVersion::trusts_members_bucket);
        let (snapshot, v2) = choose_snapshot(dir, scan, is_snap_file_optional)?;
        let log = scan.log_after(&snapshot)?;
        if log.last_index() < applied {
            let (segment, offset) = log.end_position();
            return Err(Unusable::LogBehindDb { segment, offset, last: log.last_index(), applied }.into());
        }
        let cluster_entries = ClusterEntries::of(&log)?;
        let cluster = cluster_entries.cluster_at(
            db,
            snapshot.log_index(),
            v2,
            snapshot.conf_state.as_ref(),
            settings.learners_max,
        )?;
        let mut final_cluster = cluster.clone();
        let unapplied = applied.max(snapshot.log_index()) + 1..LogIndex::MAX;
        cluster_entries.replay(&mut final_cluster, unapplied, settings.learners_max)?;

        let metadata = scan.metadata();
        let identity =
            Identity { cluster: ClusterId(metadata.cluster_id()), member: MemberId(metadata.node_id()) };
        if let Some(tail) = scan.torn_tail() {
            let before = BeforeTornTail {
                member: identity.member,
                last_index: log.last_index(),
                term: scan.hard_state().raft_term(),
                applied_cluster: &cluster,
                final_cluster: &final_cluster,
            };
            if let Some(proof) = before.proof_of_sync(tail) {
                let hole = Unusable::HoleInLog {
                    segment: tail.segment.clone(),
                    offset: tail.offset,
                    last: log.last_index(),
                    proof,
                };
                return Err(hole.into());
            }
        }
        Ok(StartFindings {
            identity,
            final_cluster,
            torn_tail: scan.torn_tail().cloned(),
            has_stale_members: source != DbSource::Damaged
                && cluster.membership.members != stored.membership.members,
            has_never_participated: first_start::has_never_participated(scan, db)?,
            db: source,
            cluster,
            snapshot,
            log,
        })
    }
}

/// Checks that a snapshot from the leader can be installed with the db that came with it. This must be done
/// before Raft is given the snapshot, since that cannot be undone.
pub fn check_received(disk: &dyn Disk, snapshot: &raftpb::Snapshot, path: &Path) -> Result<(), FatalError> {
    let metadata = snapshot.metadata.clone().unwrap_or_default();
    let index = metadata.log_index();
    let db = CommittedDb::inspect(disk, path)?;
    let v2 = v2store::parse(snapshot.data()).map_err(|cause| FatalError::BadSnapshot { index, cause })?;
    if db.applied.index < index {
        return Err(
            Unusable::DbBehindSnapshot { db: path.to_owned(), applied: db.applied.index, index }.into()
        );
    }
    // Raft would take the member to be at the snapshot, and hand it entries that the db has applied.
    if db.applied.index > index {
        return Err(
            Unusable::DbAheadOfSnapshot { db: path.to_owned(), applied: db.applied.index, index }.into()
        );
    }
    let stored = load_cluster(&db.reader, db.applied.index)?;
    stored.corrected_by(Some(v2), metadata.conf_state.as_ref())?;
    Ok(())
}

/// Fails unless a member could load all that a db holds besides its keys and leases.
pub(crate) fn check_readable(db: &CommittedDb) -> Result<(), FatalError> {
    load_cluster(&db.reader, db.applied.index)?;
    Replay::check_tables(&db.reader)
}

fn newest_snapshot(scan: &Scan) -> LogIndex {
    scan.snapshots().iter().map(|record| record.log_index()).max().unwrap_or_default()
}

/// Chooses the db to start on, and also returns it if it is a received one. It must have applied the newest
/// snapshot, which is at `index`: the entries before that may be gone, or, after a restore, never have been
/// in this log.
fn choose_db(
    dir: &DataDir,
    in_place: Option<&CommittedDb>,
    index: LogIndex,
) -> Result<(DbSource, Option<CommittedDb>), FatalError> {
    let snaps = dir.snaps();
    let received_path = snaps.received_db(index)?;
    if in_place.is_some_and(|db| db.applied.index >= index) {
        return Ok((DbSource::InPlace, None));
    }
    if let Some(path) = received_path {
        let received = CommittedDb::inspect(&**dir.disk(), &path)?;
        let applied = received.applied.index;
        if applied < index {
            return Err(Unusable::DbBehindSnapshot { db: path, applied, index }.into());
        }
        return Ok((DbSource::Received(path), Some(received)));
    }
    match in_place {
        Some(db) => {
            Err(Unusable::DbBehindSnapshot { db: snaps.db_path(), applied: db.applied.index, index }.into())
        }
        None if index == LogIndex::ZERO => Ok((DbSource::Rebuilt, None)),
        None => Err(Unusable::NoDb { db: snaps.db_path(), index }.into()),
    }
}

/// Chooses the newest snapshot that the log confirms, and returns it with its v2 store. Unless
/// `file_is_optional`, the members are known only from the `.snap` file, so a snapshot without one is passed
/// over.
fn choose_snapshot(
    dir: &DataDir,
    scan: &Scan,
    file_is_optional: bool,
) -> Result<(walpb::Snapshot, Option<V2Store>), FatalError> {
    let snaps = dir.snaps();
    let mut records = scan.snapshots().to_vec();
    let files = snaps.list()?;
    records.sort_by_key(|record| std::cmp::Reverse(record.log_index()));
    for record in records.into_iter().filter(|record| record.log_index() > LogIndex::ZERO) {
        let name = SnapName { term: record.raft_term(), index: record.log_index() };
        if files.contains(&name) {
            let file = snaps.load(name)?;
            let v2 = v2store::parse(file.data())
                .map_err(|cause| Unusable::BadSnapFile { path: snaps.snap_path(name), cause })?;
            let conf_state = file.metadata.and_then(|metadata| metadata.conf_state);
            return Ok((walpb::Snapshot { conf_state, ..record }, Some(v2)));
        }
        if file_is_optional {
            return Ok((record, None));
        }
    }
    Ok((walpb::Snapshot::default(), None))
}
