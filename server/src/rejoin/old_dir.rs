//! What a data dir that cannot be started on still tells: whether it is damaged, whose it is, and where the
//! other members are. Nothing here writes or takes a lock.

use std::sync::Arc;

use retcd_core::{Cluster, DataDir, FatalError, Identity, Unusable};
use retcd_formats::{ClusterId, EtcdVersion, Member, MemberId, Membership, v2store};
use retcd_mvcc::CommittedDb;
use retcd_wal::DamagedLog;

/// Whether the error proves that the member's files have lost data. An error that a correct mount, owner,
/// flag or version would cure proves nothing. That includes a missing log, which may only be elsewhere.
pub fn proves_damage(error: &FatalError) -> bool {
    match error {
        FatalError::Store(fault) => fault.is_damage(),
        FatalError::Wal(error) => {
            matches!(error, retcd_wal::Error::Corrupt { .. } | retcd_wal::Error::MissingSegment { .. })
        }
        FatalError::Snap(error) => matches!(error, retcd_snap::Error::Corrupt { .. }),
        FatalError::Unusable(unusable) => matches!(
            unusable,
            Unusable::NoDb { .. }
                | Unusable::LostData { .. }
                | Unusable::DbBehindSnapshot { .. }
                | Unusable::HoleInLog { .. }
                | Unusable::LogBehindDb { .. }
                | Unusable::MissingBucket { .. }
                | Unusable::BadSnapFile { .. }
        ),
        _ => false,
    }
}

/// The member and the cluster that the log names, if any of its segments still says so.
pub fn logged_identity(dir: &DataDir) -> Result<Option<Identity>, FatalError> {
    let log = DamagedLog::read(Arc::clone(dir.disk()), dir.wal())?;
    let Some(metadata) = log.state.metadata else { return Ok(None) };
    Ok(Some(Identity { cluster: ClusterId(metadata.cluster_id()), member: MemberId(metadata.node_id()) }))
}

/// The members that the db and the newest snapshot list, as far as those can be read. They may be out of
/// date, and serve only to find the cluster.
pub fn listed_members(dir: &DataDir) -> Vec<Member> {
    let memberships = [membership_in_db(dir), membership_in_snapshot(dir)];
    memberships.into_iter().flatten().flat_map(|membership| membership.members.into_values()).collect()
}

fn membership_in_db(dir: &DataDir) -> Option<Membership> {
    let db = CommittedDb::inspect(&**dir.disk(), &dir.snaps().db_path()).ok()?;
    Some(Cluster::load(&db.reader, EtcdVersion::OLDEST).ok()?.membership)
}

fn membership_in_snapshot(dir: &DataDir) -> Option<Membership> {
    let snaps = dir.snaps();
    let newest = snaps.list().ok()?.into_iter().max_by_key(|name| name.index)?;
    let snapshot = snaps.load(newest).ok()?;
    let (membership, _) = v2store::parse(snapshot.data()).ok()?;
    Some(membership)
}
