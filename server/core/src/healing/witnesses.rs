//! Whom to ask, and when the members' answers amount to a verdict.
//!
//! retcd members may share a bug, so they never outvote a member that runs etcd.

use retcd_formats::{Member, MemberId, Program};

use super::HealingHost;
use crate::SharedState;

/// The peers that can be reached, in the order in which to trouble them. Reading a whole db holds up the
/// writes of an etcd member, and a leader has the least time to spare.
pub(super) fn connected_peers(shared: &SharedState, host: &impl HealingHost) -> Vec<Member> {
    let mut peers = Vec::new();
    for member in shared.state().cluster.membership.members.values() {
        if member.id != shared.identity.member && host.is_connected(member.id) {
            peers.push(member.clone());
        }
    }
    let leader = shared.leader();
    let programs = shared.peer_programs();
    peers.sort_by_key(|peer| (programs.get(peer.id) != Some(Program::Retcd), Some(peer.id) == leader));
    peers
}

/// Whether the word of `supporters`, who agree with each other, holds against that of `opponents`.
pub(super) fn prevails(shared: &SharedState, supporters: &[MemberId], opponents: &[MemberId]) -> bool {
    let programs = shared.peer_programs();
    let has_etcd =
        |ids: &[MemberId]| ids.iter().any(|id| matches!(programs.get(*id), Some(Program::Etcd(_))));
    let state = shared.state();
    let voters = &state.cluster.membership.voters;
    let votes = supporters.iter().filter(|id| voters.contains(id)).count();
    votes > voters.len() / 2 && (has_etcd(supporters) || !has_etcd(opponents))
}
