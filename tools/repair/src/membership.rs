//! Works out who the members were, from whichever of the db, the `.snap` files and the log still says so.
//!
//! A snapshot and the log after it are preferred, because etcd up to 3.5 leaves stale membership rows in the
//! db.

use retcd_core::Cluster;
use retcd_formats::{EtcdVersion, LogIndex, Member, MemberId, Membership, schema};
use retcd_mvcc::CommittedDb;

use crate::{DirContents, Result};

/// The cluster as of a db's last entry.
pub(crate) fn as_of(dir_contents: &DirContents, db: &CommittedDb) -> Result<Cluster> {
    let log = &dir_contents.log.state;
    let applied = db.applied.index;
    let snap = dir_contents.sound_snaps().find(|(name, _)| name.index <= applied);
    let (from, membership, conf_state) = match snap {
        Some((name, file)) if log.reach_from(name.index) >= applied => {
            (name.index, file.membership.clone(), file.conf_state.clone())
        }
        _ if log.reach_from(LogIndex::ZERO) >= applied => (LogIndex::ZERO, Membership::default(), None),
        // With the entries that led here gone, the db's own rows must do.
        _ => {
            let mut membership = with_roles_known(dir_contents, db, stored(db)?);
            if let Some((_, file)) = snap {
                membership = with_urls_of(&file.membership, membership);
            }
            let conf_state = membership.conf_state();
            (snap.map_or(LogIndex::ZERO, |(name, _)| name.index), membership, Some(conf_state))
        }
    };
    // The v2 writes in the log after the snapshot are applied to its v2 keys.
    let v2_data =
        snap.filter(|_| from > LogIndex::ZERO).map(|(_, file)| file.v2_data.clone()).unwrap_or_default();

    let cluster_entries = &dir_contents.log_summary.cluster_entries;
    let learners_max = dir_contents.settings().learners_max;
    Ok(cluster_entries.cluster_at(
        Some(db),
        from,
        Some((membership, v2_data)),
        conf_state.as_ref(),
        learners_max,
    )?)
}

/// The cluster at the end of the log, from the newest snapshot and the entries after it alone.
pub(crate) fn without_db(dir_contents: &DirContents) -> Result<Cluster> {
    let index = dir_contents.snapshot_index();
    let file = dir_contents.sound_snaps().find(|(name, _)| name.index == index).map(|(_, file)| file);
    let v2 = file.map(|file| (file.membership.clone(), file.v2_data.clone()));
    let conf_state = file.and_then(|file| file.conf_state.as_ref());
    let learners_max = dir_contents.settings().learners_max;
    let cluster =
        dir_contents.log_summary.cluster_entries.cluster_at(None, index, v2, conf_state, learners_max)?;
    later(dir_contents, cluster, index, dir_contents.log.state.last_index().max(index))
}

/// Corrects the roles in a db's records by what any conf state says of them.
fn with_roles_known(dir_contents: &DirContents, db: &CommittedDb, mut membership: Membership) -> Membership {
    let in_db =
        db.reader.get(schema::CONF_STATE, schema::parse_conf_state).ok().flatten().unwrap_or_default();
    for id in in_db.learners.iter().copied().map(MemberId) {
        if membership.voters.remove(&id) {
            membership.learners.insert(id);
        }
    }
    // A voter never becomes a learner again, so any record of one holds for good.
    let of_files = dir_contents.sound_snaps().map(|(name, file)| (name.index, &file.conf_state));
    let of_records =
        dir_contents.log.state.snapshots.iter().map(|record| (record.log_index(), &record.conf_state));
    let earlier = of_files.chain(of_records).filter(|(index, _)| *index <= db.applied.index);
    let states = earlier.flat_map(|(_, state)| state).chain([&in_db]);
    for id in states.flat_map(|state| &state.voters).copied().map(MemberId) {
        if membership.members.contains_key(&id) {
            membership.promote(id);
        }
    }
    membership
}

/// The cluster after the entries through `last`, from that as of `applied`.
pub(crate) fn later(
    dir_contents: &DirContents,
    mut cluster: Cluster,
    applied: LogIndex,
    last: LogIndex,
) -> Result<Cluster> {
    dir_contents.log_summary.cluster_entries.replay(
        &mut cluster,
        applied + 1..last + 1,
        dir_contents.settings().learners_max,
    )?;
    Ok(cluster)
}

/// The members as the db's own rows have them, which may be stale.
pub(crate) fn stored(db: &CommittedDb) -> Result<Membership> {
    Ok(Cluster::load(&db.reader, EtcdVersion::OLDEST)?.membership)
}

/// Describes where a db's membership rows differ from the truth. Names and client URLs do not count, since
/// members publish those at each start.
pub(crate) fn mistakes(stored: &Membership, truth: &Membership) -> Vec<String> {
    let role = |member: &Member| if member.is_learner { "a learner" } else { "a voter" };
    let wrong = truth.members.values().filter_map(|member| match stored.members.get(&member.id) {
        None => Some(format!("member {} is missing", member.id)),
        Some(row) if row.is_learner != member.is_learner => {
            Some(format!("member {} is stored as {}, but is {}", member.id, role(row), role(member)))
        }
        Some(row) if row.peer_urls != member.peer_urls => Some(format!(
            "member {} is stored at {:?}, but is at {:?}",
            member.id, row.peer_urls, member.peer_urls
        )),
        Some(_) => None,
    });
    let gone = stored.members.keys().filter(|id| !truth.members.contains_key(id));
    wrong.chain(gone.map(|id| format!("member {id} is stored, but is not in the cluster"))).collect()
}

pub(crate) fn is_sole_voter(cluster: &Cluster, member: MemberId) -> bool {
    cluster.membership.conf_state().voters == [member.0]
}

/// Takes the peer URLs from a snapshot, since etcd 3.5 never stores a change of them in the db.
fn with_urls_of(snapshot: &Membership, mut stored: Membership) -> Membership {
    for member in stored.members.values_mut() {
        if let Some(known) = snapshot.members.get(&member.id) {
            member.peer_urls.clone_from(&known.peer_urls);
        }
    }
    stored
}
