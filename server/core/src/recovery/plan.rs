//! Reading a data dir and deciding how to start on it. Nothing here writes.

use std::path::{Path, PathBuf};

use retcd_disk::Disk;
use retcd_formats::schema::{self, Bucket};
use retcd_formats::v2store;
use retcd_formats::{ClusterId, EtcdVersion, MemberId, raftpb, walpb};
use retcd_mvcc::{Committed, Committer, Tables};
use retcd_snap::SnapName;
use retcd_wal::{Log, Scan, TornTail};

use super::cluster_entries::{ClusterEntries, V2Store};
use super::{BeforeTear, first_start};
use crate::{Cluster, DataDir, FatalError, Identity, Settings, Unusable};

/// What a data dir holds, and what starting on it would take.
pub struct Findings {
    pub identity: Identity,
    /// As it will be once the whole log is applied, uncommitted entries too.
    pub final_cluster: Cluster,
    pub torn_tail: Option<TornTail>,
    /// Whether the db's membership rows will be rewritten from the snapshot and the log.
    pub has_stale_members: bool,
    /// Whether a first start was cut short before the member took any part in its cluster.
    pub is_unbegun: bool,
    pub db: DbSource,
    /// As of the db's last entry.
    pub(super) cluster: Cluster,
    pub(super) snapshot: walpb::Snapshot,
    pub(super) log: Log,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DbSource {
    InPlace,
    /// A crash came between receiving a snapshot and installing its db.
    Received(PathBuf),
    /// There is none, but the log reaches back to the cluster's first entry, and shows no damage.
    Rebuilt,
}

/// Findings, with the locks that keep them true.
pub struct Plan {
    pub findings: Findings,
    pub(super) dir: DataDir,
    pub(super) scan: Scan,
    pub(super) committer: Option<Committer>,
}

impl Plan {
    /// Takes both of etcd's locks, in etcd's order.
    pub fn new(dir: &DataDir, settings: &Settings) -> Result<Plan, FatalError> {
        let db = dir.snaps().db_path();
        let committer =
            first_start::has_db(dir)?.then(|| Committer::open(dir.disk().clone(), &db)).transpose()?;
        let scan = Scan::read_locked(dir.disk().clone(), dir.wal())?;
        let findings = Findings::for_start(
            dir,
            committer.as_ref().map(|committer| &**committer.committed()),
            &scan,
            settings,
        )?;
        Ok(Plan { findings, dir: dir.clone(), scan, committer })
    }
}

impl Findings {
    /// Takes no lock. Beside a running server the files may be caught mid-write.
    pub fn inspect(dir: &DataDir, settings: &Settings) -> Result<Findings, FatalError> {
        let committed = first_start::inspect_db(dir)?;
        Findings::for_start(dir, committed.as_ref(), &Scan::read(dir.disk().clone(), dir.wal())?, settings)
    }

    /// A start asks more of a dir than a reading does, which shows whatever is left.
    fn for_start(
        dir: &DataDir,
        in_place: Option<&Committed>,
        scan: &Scan,
        settings: &Settings,
    ) -> Result<Findings, FatalError> {
        let findings = Findings::new(dir, in_place, scan, settings)?;
        if !matches!(findings.db, DbSource::Received(_)) {
            first_start::require_no_later_life(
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
        in_place: Option<&Committed>,
        scan: &Scan,
        settings: &Settings,
    ) -> Result<Findings, FatalError> {
        let newest =
            scan.snapshots().iter().max_by_key(|record| record.index()).map_or(0, |record| record.index());
        let (source, received) = choose_db(dir, in_place, newest)?;
        let db = received.as_ref().or(in_place);
        let applied = db.map_or(0, |db| db.applied.index);
        let stored = db.map_or_else(|| Ok(Cluster::empty()), |db| load_cluster(&db.tables, applied))?;

        let (snapshot, v2) =
            choose_snapshot(dir, scan, stored.version().is_some_and(EtcdVersion::trusts_members_bucket))?;
        let log = scan.log_after(&snapshot)?;
        if log.last_index() < applied {
            let (segment, offset) = log.end_position();
            return Err(Unusable::LogBehindDb { segment, offset, last: log.last_index(), applied }.into());
        }
        let cluster_entries = ClusterEntries::of(&log)?;
        let cluster = cluster_entries.cluster_at(
            db,
            snapshot.index(),
            v2,
            snapshot.conf_state.as_ref(),
            settings.learners_max,
        )?;
        let mut final_cluster = cluster.clone();
        cluster_entries.replay(&mut final_cluster, applied + 1..u64::MAX, settings.learners_max)?;

        let metadata = scan.metadata();
        let identity =
            Identity { cluster: ClusterId(metadata.cluster_id()), member: MemberId(metadata.node_id()) };
        if let Some(tail) = scan.torn_tail() {
            let before = BeforeTear {
                member: identity.member,
                last_index: log.last_index(),
                term: scan.hard_state().term(),
                applied_cluster: &cluster,
                final_cluster: &final_cluster,
            };
            if let Some(proof) = before.proof_of_sync(tail) {
                let (segment, offset) = (tail.segment.clone(), tail.offset);
                return Err(Unusable::HoleInLog { segment, offset, last: log.last_index(), proof }.into());
            }
        }
        Ok(Findings {
            identity,
            final_cluster,
            torn_tail: scan.torn_tail().cloned(),
            has_stale_members: cluster.roster.members != stored.roster.members,
            is_unbegun: first_start::is_unbegun(scan, db)?,
            db: source,
            cluster,
            snapshot,
            log,
        })
    }
}

/// Whether a snapshot from the leader could be installed with the db that came with it. Once Raft has
/// taken the snapshot there is no way back, so this comes first.
pub fn check_received(disk: &dyn Disk, snapshot: &raftpb::Snapshot, path: &Path) -> Result<(), FatalError> {
    let metadata = snapshot.metadata.clone().unwrap_or_default();
    let (index, db) = (metadata.index(), Committed::inspect(disk, path)?);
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
    load_cluster(&db.tables, db.applied.index)?.corrected_by(Some(v2), metadata.conf_state.as_ref()).map(drop)
}

/// The db must have applied the newest snapshot: the entries before that may be gone, or, after a
/// restore, never have been in this log.
fn choose_db(
    dir: &DataDir,
    in_place: Option<&Committed>,
    index: u64,
) -> Result<(DbSource, Option<Committed>), FatalError> {
    let (snaps, applied) = (dir.snaps(), in_place.map(|db| db.applied.index));
    let (db, applied) = match (applied, snaps.received_db(index)?) {
        (Some(applied), _) if applied >= index => return Ok((DbSource::InPlace, None)),
        (_, Some(path)) => match Committed::inspect(&**dir.disk(), &path)? {
            received if received.applied.index >= index => {
                return Ok((DbSource::Received(path), Some(received)));
            }
            received => (path, received.applied.index),
        },
        (None, None) if index == 0 => return Ok((DbSource::Rebuilt, None)),
        (None, None) => return Err(Unusable::NoDb { db: snaps.db_path(), index }.into()),
        (Some(applied), None) => (snaps.db_path(), applied),
    };
    Err(Unusable::DbBehindSnapshot { db, applied, index }.into())
}

/// The newest snapshot that the log confirms. Where membership lives in the `.snap`, that must exist too.
fn choose_snapshot(
    dir: &DataDir,
    scan: &Scan,
    file_is_optional: bool,
) -> Result<(walpb::Snapshot, Option<V2Store>), FatalError> {
    let (snaps, mut records) = (dir.snaps(), scan.snapshots().to_vec());
    let files = snaps.list()?;
    records.sort_by_key(|record| std::cmp::Reverse(record.index()));
    for record in records.into_iter().filter(|record| record.index() > 0) {
        let name = SnapName { term: record.term(), index: record.index() };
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

pub(super) fn load_cluster(tables: &Tables, applied: u64) -> Result<Cluster, FatalError> {
    // A db that has applied nothing may have been caught before etcd made its buckets.
    if !tables.has(Bucket::Key)? && (applied > 0 || tables.has_foreign_buckets()?) {
        return Err(
            Unusable::MissingBucket { db: tables.path().to_owned(), bucket: Bucket::Key.name() }.into()
        );
    }
    tables.get(schema::STORAGE_VERSION, schema::parse_text)?.map(Cluster::require_known).transpose()?;
    Ok(Cluster::load(tables, EtcdVersion::OLDEST)?)
}
