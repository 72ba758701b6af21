//! Hands the lead to another voter when the leader's disk stops answering, or when its db must be replaced.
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

    /// A fenced member may win an election, or it could block one. It then brings a follower up to date, and
    /// hands over. It must be called at each tick.
    pub(super) fn hand_over_if_unfit(&mut self) {
        self.hand_over_pause_ticks = self.hand_over_pause_ticks.saturating_sub(1);
        let raft = &self.node.raft;
        if raft.state != StateRole::Leader
            || !self.shared.condition.is_unfit_to_lead()
            || !raft.commit_to_current_term()
            || raft.lead_transferee.is_some()
            || self.hand_over_pause_ticks > 0
        {
            return;
        }
        let mut candidates = Vec::new();
        for (&id, progress) in raft.prs().iter() {
            let is_up_to_date = progress.recent_active && progress.matched >= raft.raft_log.committed;
            if id != raft.id && raft.prs().conf().voters().contains(id) && is_up_to_date {
                candidates.push(id);
            }
        }
        candidates.sort_unstable();
        // The transferee may be fenced too. A random choice finds one that is not, and the pause keeps a cluster
        // in which all are from doing nothing but elections.
        let Some(transferee) = self.rng.choice(candidates) else { return };
        self.hand_over_pause_ticks = 2 * self.settings.election_ticks;
        tracing::warn!("transferee-member-id" = %MemberId(transferee), "this member needs healing; handing over the lead");
        self.node.transfer_leader(transferee);
    }
}
