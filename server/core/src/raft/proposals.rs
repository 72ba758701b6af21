//! Gives this member's proposals to Raft, in batches that each fit about one message.
//!
//! A proposal that Raft does not take is refused at once, so the requests stage knows that it is in no log.

use raft::{StateRole, eraftpb};
use retcd_formats::{Dialect, LogIndex, Refusal, Term};

use super::{Phase, RaftNode, convert};
use crate::inputs::{MESSAGE_BYTES_MAX, RequestsInput, WriteOutcome};
use crate::{Outbox, Proposal};

impl RaftNode {
    /// Proposes in order. A batch is refused if the unapplied entries exceed `unapplied_bytes_max`.
    pub(super) fn propose(&mut self, proposals: Vec<Proposal>, unapplied_bytes_max: usize, out: &mut Outbox) {
        let mut proposals = proposals.into_iter().peekable();
        while proposals.peek().is_some() {
            let mut ids = Vec::new();
            let mut entries = Vec::new();
            let mut bytes = 0;
            while bytes < MESSAGE_BYTES_MAX
                && let Some(Proposal { id, kind, data }) = proposals.next()
            {
                bytes += data.len();
                ids.push(id);
                // The leader fills in the term and the index. Any dialect would do, since `entry_in` keeps
                // only the values, and not which fields were set.
                let entry = Dialect::Google.entry(kind, Term::ZERO, LogIndex::ZERO, data);
                entries.push(convert::entry_in(entry));
            }
            if let Err(refusal) = self.propose_batch(entries, unapplied_bytes_max) {
                for id in ids {
                    refuse(id, refusal, out);
                }
            }
        }
    }

    /// Proposes only if this member is the leader of `term`, so the proposal is never forwarded.
    pub(super) fn propose_as_leader(&mut self, term: Term, proposal: Proposal, out: &mut Outbox) {
        if self.node.raft.state == StateRole::Leader && self.term() == term {
            // A leader's own proposals have no bound, since they are small, and expiring leases may be what
            // relieves the load.
            self.propose(vec![proposal], usize::MAX, out);
        } else {
            refuse(proposal.id, Refusal::NotLeader, out);
        }
    }

    fn propose_batch(
        &mut self,
        entries: Vec<eraftpb::Entry>,
        unapplied_bytes_max: usize,
    ) -> Result<(), Refusal> {
        if self.phase != Phase::Running {
            return Err(Refusal::Stopped);
        }
        if self.node.store().unapplied_bytes() > unapplied_bytes_max {
            return Err(Refusal::TooManyRequests);
        }
        let message = eraftpb::Message {
            msg_type: eraftpb::MessageType::MsgPropose,
            from: self.node.raft.id,
            entries: entries.into(),
            ..Default::default()
        };
        let stepped = self.node.step(message);
        if stepped.is_err() {
            self.log_if_leaderless("proposal");
            return Err(Refusal::NoLeader);
        }
        Ok(())
    }
}

/// Tells the requests stage that a proposal is in no log.
fn refuse(id: u64, refusal: Refusal, out: &mut Outbox) {
    out.requests.push(RequestsInput::Outcome { id, outcome: WriteOutcome::unlogged(refusal) });
}
