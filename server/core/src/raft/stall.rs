//! Hands the lead to another voter when the leader's disk stops answering.
//!
//! A leader answers no write that its own disk lacks, while its heartbeats keep the others from electing a
//! better leader. So its stalled disk would otherwise hold up its clients for as long as it lasts.

use raft::StateRole;
use retcd_formats::MemberId;

use super::RaftNode;

impl RaftNode {
    /// Counts the ticks without a sync, and hands over after an election timeout of them. It must be called
    /// at each tick.
    pub(super) fn hand_over_if_stalled(&mut self) {
        self.stalled_ticks = if self.unsynced.is_empty() { 0 } else { self.stalled_ticks + 1 };
        let raft = &self.node.raft;
        if !self.settings.hands_over_on_stall
            || self.stalled_ticks < self.settings.election_ticks
            || raft.state != StateRole::Leader
            || raft.lead_transferee.is_some()
        {
            return;
        }
        // This member cannot vote without a sync, so the others must be a quorum without it. They have shown
        // that only if they have committed an entry that its disk lacks.
        if raft.raft_log.committed <= raft.raft_log.persisted {
            return;
        }
        let voters = raft.prs().conf().voters();
        let others = raft.prs().iter().filter(|(id, _)| **id != raft.id && voters.contains(**id));
        let furthest = others.map(|(&id, progress)| (progress.matched, id)).max();
        if let Some((_, transferee)) = furthest {
            let stalled = self.settings.tick * self.stalled_ticks as u32;
            tracing::warn!(?stalled, "transferee-member-id" = %MemberId(transferee), "the log's disk does not answer; handing over the lead");
            self.node.transfer_leader(transferee);
        }
    }
}
