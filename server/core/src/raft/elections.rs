//! Drives Raft's clock, and decides when this member may campaign.
//!
//! Election timeouts are drawn from the member's seed, so that a simulation can be replayed. A sole voter
//! does not wait for a timeout: it campaigns as soon as its log is on disk.

use raft::StateRole;

use super::log_lines::StepCause;
use super::{Phase, RaftNode};

impl RaftNode {
    pub(super) fn tick(&mut self) {
        // A campaign would look for membership changes in entries that the snapshot has replaced.
        if self.installing.is_some() && self.node.raft.state != StateRole::Leader {
            return;
        }
        // raft-rs draws a timeout from the system's random numbers at each reset. It is replaced by one that
        // comes from the seed.
        if self.node.raft.election_elapsed == 0 {
            self.election_ticks =
                self.rng.usize(self.settings.election_ticks..2 * self.settings.election_ticks);
        }
        self.node.raft.set_randomized_election_timeout(self.election_ticks);
        if !self.is_alone_without_leading() {
            self.node.tick();
        }
    }

    pub(super) fn campaign_if_alone(&mut self) {
        // A sole voter wins at once, and raft-rs insists that a new leader's log is all on disk.
        let log = &self.node.raft.raft_log;
        if self.phase == Phase::Running
            && self.is_alone_without_leading()
            && self.installing.is_none()
            && log.persisted == log.last_index()
        {
            let _ = self.step_and_log(StepCause::Own, |raft| raft.node.campaign());
        }
    }

    /// Whether this member is the only voter, and is not the leader yet.
    pub(super) fn is_alone_without_leading(&self) -> bool {
        let raft = &self.node.raft;
        raft.state != StateRole::Leader && raft.promotable() && raft.prs().is_singleton()
    }
}
