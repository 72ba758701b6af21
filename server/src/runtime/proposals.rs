//! The proposals of this member, from their submission to their answer.

use std::collections::HashMap;
use std::time::Instant;

use futures_channel::oneshot;
use retcd_core::{Proposal, RaftInput};
use retcd_formats::Refusal;
use retcd_telemetry::metrics::events as metrics;

use super::Answer;
use crate::limits::MemoryPermit;

/// What may wait for a leader to be elected.
const HELD_BYTES_MAX: usize = 64 << 20;

pub struct Submission {
    pub proposal: Proposal,
    /// Set if only the leader of that term may propose it.
    pub leading_term: Option<u64>,
    /// Takes the index of its entry, if that is known, and the answer.
    pub reply: oneshot::Sender<(Option<u64>, Answer)>,
    pub _permit: Option<MemoryPermit>,
}

#[derive(Default)]
pub(super) struct Proposals {
    waiting: HashMap<u64, Waiter, foldhash::fast::FixedState>,
    unsent: Vec<u64>,
    /// Those that Raft turned away for want of a leader. They are in no log, so can safely go again.
    held: Vec<u64>,
    held_bytes: usize,
}

struct Waiter {
    submission: Submission,
    deadline: Instant,
    saw_election: bool,
}

impl Proposals {
    pub fn submit(&mut self, submission: Submission, deadline: Instant) {
        self.unsent.push(submission.proposal.id);
        self.waiting.insert(submission.proposal.id, Waiter { submission, deadline, saw_election: false });
    }

    pub fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    pub fn pending(&self) -> usize {
        self.waiting.len()
    }

    /// Those whose callers have given up are left out.
    pub fn send(&mut self, out: &mut Vec<RaftInput>) {
        let mut batch = Vec::with_capacity(self.unsent.len());
        for waiter in self.unsent.drain(..).filter_map(|id| self.waiting.get(&id)) {
            let Submission { proposal, leading_term, reply, .. } = &waiter.submission;
            match *leading_term {
                _ if reply.is_canceled() => {}
                Some(term) => out.push(RaftInput::ProposeAsLeader { term, proposal: proposal.clone() }),
                None => batch.push(proposal.clone()),
            }
        }
        out.extend((!batch.is_empty()).then_some(RaftInput::Propose(batch)));
    }

    pub fn answer(&mut self, id: u64, index: Option<u64>, result: Answer) {
        let Some(waiter) = self.waiting.remove(&id) else { return };
        if matches!(result, Err(Refusal::NoLeader)) && self.held_bytes < HELD_BYTES_MAX {
            self.held_bytes += waiter.submission.proposal.data.len();
            self.held.push(id);
            self.waiting.insert(id, waiter);
            return;
        }
        if matches!(result, Err(Refusal::NoLeader | Refusal::TooManyRequests)) {
            metrics::PROPOSALS_FAILED.inc();
        }
        _ = waiter.submission.reply.send((index, result));
    }

    pub fn leader_changed(&mut self) {
        self.waiting.values_mut().for_each(|waiter| waiter.saw_election = true);
        self.retry_held();
    }

    pub fn tick(&mut self, now: Instant) {
        let is_over =
            |_: &u64, waiter: &mut Waiter| waiter.deadline <= now || waiter.submission.reply.is_canceled();
        for (_, Waiter { submission, saw_election, .. }) in self.waiting.extract_if(is_over) {
            metrics::PROPOSALS_FAILED.inc();
            let refusal = if saw_election { Refusal::TimeoutAfterElection } else { Refusal::Timeout };
            _ = submission.reply.send((None, Err(refusal)));
        }
        // A leader also turns proposals away during a transfer, which may fail and leave it leading.
        self.retry_held();
    }

    fn retry_held(&mut self) {
        self.unsent.splice(0..0, self.held.drain(..));
        self.held_bytes = 0;
    }
}
