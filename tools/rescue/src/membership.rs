//! Who the members were, from whichever of the db, the `.snap` files and the log still says so.

use retcd_core::Cluster;
use retcd_formats::raftpb::ConfState;
use retcd_formats::{EtcdVersion, Member, MemberId, Roster, schema};
use retcd_mvcc::Committed;

use crate::{Evidence, Result};

/// The cluster as of a db's last entry.
pub(crate) fn as_of(evidence: &Evidence, db: &Committed) -> Result<Cluster> {
    let (log, applied) = (&evidence.log.state, db.applied.index);
    let (from, roster) = match evidence.sound_snaps().find(|(name, _)| name.index <= applied) {
        Some((name, file)) if log.reach_from(name.index) >= applied => (name.index, file.roster.clone()),
        _ if log.reach_from(0) >= applied => (0, Roster::default()),
        // With the entries that led here gone, the db's own rows must do.
        Some((name, file)) => (name.index, with_urls_of(&file.roster, stored(db)?)),
        None => (0, stored(db)?),
    };
    let v2_data = evidence.sound_snaps().next().map(|(_, file)| file.v2_data.clone()).unwrap_or_default();

    // A voter never becomes a learner again, so any record of one holds for good.
    let of_files = evidence.sound_snaps().map(|(name, file)| (name.index, &file.conf_state));
    let of_records = log.snapshots.iter().map(|record| (record.index(), &record.conf_state));
    let states = of_files.chain(of_records).filter(|(index, _)| *index <= applied);
    let mut voters =
        db.tables.get(schema::CONF_STATE, schema::parse_voters).ok().flatten().unwrap_or_default();
    voters.extend(states.flat_map(|(_, state)| state).flat_map(|state| &state.voters));

    let (state, learners_max) =
        (ConfState { voters, ..ConfState::default() }, evidence.settings().learners_max);
    let survey = &evidence.requests.survey;
    Ok(survey.cluster_at(Some(db), from, Some((roster, v2_data)), Some(&state), learners_max)?)
}

/// The cluster after the entries through `last`, from that as of `applied`.
pub(crate) fn later(evidence: &Evidence, mut cluster: Cluster, applied: u64, last: u64) -> Result<Cluster> {
    evidence.requests.survey.replay(&mut cluster, applied + 1..last + 1, evidence.settings().learners_max)?;
    Ok(cluster)
}

pub(crate) fn stored(db: &Committed) -> Result<Roster> {
    Ok(Cluster::load(&db.tables, EtcdVersion::OLDEST)?.roster)
}

/// What a db's rows get wrong that matters. Members publish their names and client URLs at each start.
pub(crate) fn mistakes(stored: &Roster, truth: &Roster) -> Vec<String> {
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
    cluster.roster.conf_state().voters == [member.0]
}

/// etcd 3.5 never stores a change of peer URLs in the db.
fn with_urls_of(snapshot: &Roster, mut stored: Roster) -> Roster {
    for member in stored.members.values_mut() {
        if let Some(known) = snapshot.members.get(&member.id) {
            member.peer_urls.clone_from(&known.peer_urls);
        }
    }
    stored
}
