//! This member's proposals, from their submission to their outcome.
//!
//! A proposal is sent to Raft a second time only if Raft refused it for want of a leader, which proves that it
//! is in no log. Any other proposal may still be committed, so it gets its outcome or times out. No write is
//! therefore applied twice.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_channel::oneshot;
use retcd_formats::{Refusal, Term};
use retcd_mvcc::WriteAnswer;

use crate::inputs::{RaftInput, WriteOutcome};
use crate::{Counter, LoggedChange, Notice, Outbox, Proposal, SharedState, StageSettings};

/// How many bytes of proposals may wait for a leader to be elected.
const HELD_BYTES_MAX: usize = 64 << 20;

pub(super) struct Proposals {
    shared: Arc<SharedState>,
    timeout: Duration,
    /// Every proposal without an outcome, by its request id. The hasher is fixed so that a seed replays.
    pending: HashMap<u64, PendingProposal, foldhash::fast::FixedState>,
    /// The ids of those that are to be sent to Raft, in order.
    unsent: Vec<u64>,
    /// The ids of those that Raft has refused for want of a leader.
    held: Vec<u64>,
    held_bytes: usize,
}

struct PendingProposal {
    proposal: Proposal,
    leading_term: Option<Term>,
    responder: oneshot::Sender<WriteOutcome>,
    deadline: Duration,
    /// etcd words a timeout differently if the leader has changed meanwhile.
    saw_election: bool,
}

impl Proposals {
    pub fn new(shared: Arc<SharedState>, settings: &StageSettings) -> Proposals {
        Proposals {
            shared,
            timeout: settings.request_timeout(),
            pending: HashMap::default(),
            unsent: Vec::new(),
            held: Vec::new(),
            held_bytes: 0,
        }
    }

    pub fn submit(
        &mut self,
        proposal: Proposal,
        leading_term: Option<Term>,
        responder: oneshot::Sender<WriteOutcome>,
        now: Duration,
    ) {
        let id = proposal.id;
        let deadline = now + self.timeout;
        self.pending
            .insert(id, PendingProposal { proposal, leading_term, responder, deadline, saw_election: false });
        self.unsent.push(id);
    }

    /// Submits a decision of this stage, which only the leader of `term` may take.
    pub fn submit_as_leader(
        &mut self,
        change: LoggedChange,
        term: Term,
        now: Duration,
    ) -> oneshot::Receiver<WriteOutcome> {
        let (responder, outcome) = oneshot::channel();
        match Proposal::of_leader(&self.shared, change) {
            Ok(proposal) => self.submit(proposal, Some(term), responder, now),
            Err(refusal) => _ = responder.send(WriteOutcome::unlogged(refusal)),
        }
        outcome
    }

    pub fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    pub fn pending(&self) -> usize {
        self.pending.len()
    }

    /// Hands Raft the unsent proposals, except those whose callers have given up.
    pub fn send(&mut self, out: &mut Outbox) {
        let mut batch = Vec::with_capacity(self.unsent.len());
        for id in self.unsent.drain(..) {
            let Some(pending) = self.pending.get(&id) else { continue };
            if pending.responder.is_canceled() {
                continue;
            }
            let proposal = pending.proposal.clone();
            match pending.leading_term {
                Some(term) => out.raft.push(RaftInput::ProposeAsLeader { term, proposal }),
                None => batch.push(proposal),
            }
        }
        if !batch.is_empty() {
            out.raft.push(RaftInput::Propose(batch));
        }
    }

    /// Answers a proposal, unless it has found no leader and there is room for it to wait for one.
    pub fn finish(&mut self, id: u64, outcome: WriteOutcome, out: &mut Outbox) {
        let Some(pending) = self.pending.remove(&id) else { return };
        if matches!(outcome.result, Err(Refusal::NoLeader)) && self.held_bytes < HELD_BYTES_MAX {
            assert!(outcome.index.is_none(), "a proposal that found no leader has no entry");
            self.held_bytes += pending.proposal.data.len();
            self.held.push(id);
            self.pending.insert(id, pending);
            return;
        }
        if matches!(outcome.result, Err(Refusal::NoLeader | Refusal::TooManyRequests)) {
            out.notices.push(Notice::Count(Counter::ProposalsFailed));
        }
        _ = pending.responder.send(outcome);
    }

    pub fn leader_elected(&mut self) {
        for pending in self.pending.values_mut() {
            pending.saw_election = true;
        }
        self.retry_held();
    }

    /// Ends the proposals that have timed out or whose callers have given up.
    pub fn tick(&mut self, now: Duration, out: &mut Outbox) {
        let is_over = |_: &u64, pending: &mut PendingProposal| {
            pending.deadline <= now || pending.responder.is_canceled()
        };
        for (_, pending) in self.pending.extract_if(is_over) {
            out.notices.push(Notice::Count(Counter::ProposalsFailed));
            let refusal = if pending.saw_election { Refusal::TimeoutAfterElection } else { Refusal::Timeout };
            _ = pending.responder.send(WriteOutcome::unlogged(refusal));
        }
        // A leader also refuses proposals while it hands over. If that fails, no election follows.
        self.retry_held();
    }

    fn retry_held(&mut self) {
        // They go ahead of the unsent proposals, which arrived later.
        self.unsent.splice(0..0, self.held.drain(..));
        self.held_bytes = 0;
    }
}

/// The outcome of a proposal that the stage has made itself, if it has one yet.
pub(super) fn take_outcome(
    outcome: &mut oneshot::Receiver<WriteOutcome>,
) -> Option<Result<WriteAnswer, Refusal>> {
    let outcome = outcome.try_recv().expect("every proposal is answered, and its outcome is taken once")?;
    Some(outcome.result)
}
