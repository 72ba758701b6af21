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

/// Whether the word of `supporters`, who agree with each other, holds against that of all other members. An etcd
/// member that has said nothing might have contradicted them, so it counts as if it had.
pub(super) fn prevails(shared: &SharedState, supporters: &[MemberId]) -> bool {
    let programs = shared.peer_programs();
    let state = shared.state();
    let membership = &state.cluster.membership;
    let etcd_members = Vec::from_iter(programs.etcd_members(membership).map(|(id, _)| id));
    let outvotes_etcd = !etcd_members.is_empty() && !etcd_members.iter().any(|id| supporters.contains(id));
    let votes = supporters.iter().filter(|id| membership.voters.contains(id)).count();
    votes > membership.voters.len() / 2 && !outvotes_etcd
}
