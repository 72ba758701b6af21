//! What Raft does, and notes, about a slow disk.

use std::time::Duration;

use raft::StateRole;
use retcd_formats::{LogIndex, MemberId};

use super::RaftNode;

impl RaftNode {
    /// A leader answers nothing that its own disk lacks, while its heartbeats keep the others from
    /// electing a better one. Called at each tick.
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
        // Only then have the others shown that they can do without this member, whose vote needs a sync.
        if raft.raft_log.committed <= raft.raft_log.persisted {
            return;
        }
        let voters = raft.prs().conf().voters();
        let others = raft.prs().iter().filter(|(id, _)| **id != raft.id && voters.contains(**id));
        if let Some((_, heir)) = others.map(|(&id, progress)| (progress.matched, id)).max() {
            let stalled = self.settings.tick * self.stalled_ticks as u32;
            tracing::warn!(?stalled, "transferee-member-id" = %MemberId(heir), "the log's disk does not answer; handing over the lead");
            self.node.transfer_leader(heir);
        }
    }

    pub(super) fn mark_timeline(&self, now: Duration) {
        let (log, timeline) = (&self.node.raft.raft_log, &self.shared.timeline);
        timeline.appended.pass(LogIndex(log.last_index()), now);
        timeline.synced.pass(LogIndex(log.persisted), now);
        timeline.committed.pass(LogIndex(log.committed.min(log.persisted)), now);
    }
}
