//! Tells the rest of the member how Raft stands: who leads, what is committed, and how far the followers lag.
//! Nothing here changes the state of Raft.

use std::collections::BTreeMap;
use std::time::Duration;

use raft::StateRole;
use retcd_formats::{LogIndex, MemberId, Term};

use super::RaftNode;
use crate::inputs::{ApplyInput, MatchedIndexes, RequestsInput};
use crate::{Notice, Outbox};

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Leadership {
    leader: Option<MemberId>,
    /// The current term, if the leader is this member.
    leading_term: Option<Term>,
}

impl RaftNode {
    /// Sets the shared status, and tells the other stages if the leader has changed since the last call.
    pub(super) fn announce_role(&mut self, out: &mut Outbox) {
        self.set_shared_status();
        let raft = &self.node.raft;
        let current = Leadership {
            leader: (raft.leader_id != raft::INVALID_ID).then_some(MemberId(raft.leader_id)),
            leading_term: (raft.state == StateRole::Leader).then_some(self.term()),
        };
        if current.leading_term != self.announced.leading_term {
            out.apply.push(ApplyInput::Leading(current.leading_term));
        }
        if current != self.announced {
            out.notices.push(Notice::LeaderChanged(current.leader));
            if current.leader.is_some() {
                out.requests.push(RequestsInput::LeaderElected);
            }
        }
        self.announced = current;
    }

    pub(super) fn set_follower_lags(&self) {
        let raft = &self.node.raft;
        let mut lags = BTreeMap::new();
        if raft.state == StateRole::Leader {
            for (id, progress) in raft.prs().iter().filter(|(id, _)| **id != raft.id) {
                lags.insert(MemberId(*id), raft.raft_log.committed.saturating_sub(progress.matched));
            }
        }
        self.shared.set_follower_lags(lags);
    }

    pub(super) fn set_shared_status(&self) {
        let raft = &self.node.raft;
        let is_sole_leader =
            raft.state == StateRole::Leader && raft.prs().is_singleton() && raft.commit_to_current_term();
        self.shared.set_raft_status(
            self.term(),
            raft.leader_id,
            LogIndex(raft.raft_log.committed),
            is_sole_leader,
        );
    }

    /// The last entry that each member is known to have, or `None` unless this member leads.
    pub(super) fn matched_indexes(&self) -> Option<MatchedIndexes> {
        let raft = &self.node.raft;
        if raft.state != StateRole::Leader {
            return None;
        }
        Some(raft.prs().iter().map(|(&id, progress)| (MemberId(id), LogIndex(progress.matched))).collect())
    }

    /// Notes how far the log has been appended, synced and committed by `now`.
    pub(super) fn mark_timeline(&self, now: Duration) {
        let log = &self.node.raft.raft_log;
        let timeline = &self.shared.timeline;
        timeline.appended.pass(LogIndex(log.last_index()), now);
        timeline.synced.pass(LogIndex(log.persisted), now);
        timeline.committed.pass(LogIndex(log.committed.min(log.persisted)), now);
    }
}
