//! Renewals and TimeToLive calls, which only the leader can answer.
//!
//! A leader that has been replaced without knowing it must not vouch for a lease, so each call waits for a
//! ReadIndex round. A leader whose apply is behind must neither deny a lease that has just been granted nor renew
//! one that has been revoked, so each call then waits until apply is far enough to know.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use futures_channel::oneshot;
use retcd_formats::{LeaseId, LogIndex, Refusal, Term};
use retcd_mvcc::RenewalOutcome;

use super::checkpoints::{self, Checkpoints};
use super::proposals::{Proposals, take_outcome};
use super::reads::Reads;
use crate::inputs::{LeaseQuestion, WriteOutcome};
use crate::{SharedState, StageSettings};

pub(super) struct LeaseCalls {
    shared: Arc<SharedState>,
    timeout: Duration,
    renews_ahead_of_apply: bool,
    /// The calls that wait for their read index, oldest first. Rounds end in that order.
    unconfirmed: VecDeque<(LeaseCall, oneshot::Receiver<Result<LogIndex, Refusal>>)>,
    /// The confirmed calls that wait for apply.
    waiting: Vec<LeaseCall>,
    /// The renewals that wait for a revocation or a checkpoint. There can be many, for long, so they are tried again
    /// only at each tick.
    deferred: Vec<LeaseCall>,
}

struct LeaseCall {
    lease: LeaseId,
    question: LeaseQuestion,
    /// The term in which this member led when the call arrived. It is answered in that term or not at all.
    term: Term,
    deadline: Duration,
    /// How far apply must be. It is known once the call is confirmed.
    needed_index: LogIndex,
    /// The proposal that clears the lease's checkpoint, while one is under way.
    clearing: Option<oneshot::Receiver<WriteOutcome>>,
}

impl LeaseCalls {
    pub fn new(shared: Arc<SharedState>, settings: &StageSettings) -> LeaseCalls {
        LeaseCalls {
            shared,
            timeout: settings.request_timeout(),
            renews_ahead_of_apply: settings.renews_ahead_of_apply,
            unconfirmed: VecDeque::new(),
            waiting: Vec::new(),
            deferred: Vec::new(),
        }
    }

    pub fn submit(&mut self, lease: LeaseId, question: LeaseQuestion, now: Duration, reads: &mut Reads) {
        let Some(term) = self.shared.leading_term() else { return question.refuse(Refusal::NotLeader) };
        let deadline = now + self.timeout;
        let call =
            LeaseCall { lease, question, term, deadline, needed_index: LogIndex::ZERO, clearing: None };
        self.unconfirmed.push_back((call, reads.request_index(now)));
    }

    /// Goes on with the calls whose ReadIndex round has ended.
    pub fn answer_confirmed(&mut self, now: Duration, checkpoints: &Checkpoints, proposals: &mut Proposals) {
        while let Some((_, read_index)) = self.unconfirmed.front_mut() {
            let Some(read_index) = read_index.try_recv().expect("every read is answered") else { return };
            let (mut call, _) = self.unconfirmed.pop_front().expect("it was just looked at");
            match read_index {
                Ok(read_index) => {
                    call.needed_index = match call.question {
                        LeaseQuestion::Renew(_) if self.renews_ahead_of_apply => {
                            index_needed_to_renew(&self.shared, call.lease, read_index)
                        }
                        _ => read_index,
                    };
                    self.answer_or_wait(call, now, checkpoints, proposals);
                }
                Err(refusal) => call.question.refuse(refusal),
            }
        }
    }

    /// Drops the calls whose callers have given up, and has the deferred ones tried again.
    pub fn tick(&mut self) {
        self.waiting.append(&mut self.deferred);
        self.waiting.retain(|call| !call.question.is_given_up());
        self.unconfirmed.retain(|(call, _)| !call.question.is_given_up());
    }

    pub fn retry_waiting(&mut self, now: Duration, checkpoints: &Checkpoints, proposals: &mut Proposals) {
        for call in std::mem::take(&mut self.waiting) {
            self.answer_or_wait(call, now, checkpoints, proposals);
        }
    }

    fn answer_or_wait(
        &mut self,
        mut call: LeaseCall,
        now: Duration,
        checkpoints: &Checkpoints,
        proposals: &mut Proposals,
    ) {
        let state = self.shared.state();
        if self.shared.leading_term() != Some(call.term) {
            return call.question.refuse(Refusal::NotLeader);
        }
        if call.deadline <= now {
            return call.question.refuse(Refusal::Timeout);
        }
        if state.applied < call.needed_index {
            return self.waiting.push(call);
        }
        if let Some(clearing) = &mut call.clearing {
            match take_outcome(clearing) {
                None => return self.waiting.push(call),
                Some(Err(refusal)) => return call.question.refuse(refusal),
                Some(Ok(_)) => call.clearing = None,
            }
        }

        let responder = match call.question {
            LeaseQuestion::Renew(responder) => responder,
            LeaseQuestion::TimeToLive(responder) => {
                _ = responder.send(state.leases.status(call.lease, now).ok_or(Refusal::LeaseNotFound));
                return;
            }
        };
        let outcome = match state.leases.renew(call.lease, now) {
            // A checkpoint that only the others still hold must be cleared too, since one of them may lead next.
            RenewalOutcome::Renewed { .. }
                if checkpoints.are_on() && state.leases.may_lack_checkpoint(call.lease) =>
            {
                RenewalOutcome::Checkpointed
            }
            outcome => outcome,
        };
        let answer = match outcome {
            // A checkpoint that was logged after an answered renewal would cut the lease short at the next
            // election. The renewal is made again once the checkpoint has its outcome.
            RenewalOutcome::Renewed { .. } if checkpoints.is_under_way(call.lease) => None,
            RenewalOutcome::Renewed { ttl_secs } => Some(Ok(ttl_secs)),
            RenewalOutcome::Checkpointed => {
                call.clearing =
                    Some(proposals.submit_as_leader(checkpoints::clear(call.lease), call.term, now));
                None
            }
            // The client may be told that the lease is gone only once its revocation has been applied.
            RenewalOutcome::Expired => None,
            RenewalOutcome::NotFound => Some(Err(Refusal::LeaseNotFound)),
            RenewalOutcome::NotLeader => Some(Err(Refusal::NotLeader)),
        };
        match answer {
            Some(answer) => _ = responder.send(answer),
            None => {
                let queue = if call.clearing.is_some() { &mut self.waiting } else { &mut self.deferred };
                queue.push(LeaseCall { question: LeaseQuestion::Renew(responder), ..call });
            }
        }
    }
}

/// How far apply must be for a renewal that does not wait for all of `read_index`. A lease that apply already
/// knows can only have been changed by a revocation, so other entries need not be waited for.
pub(crate) fn index_needed_to_renew(shared: &SharedState, lease: LeaseId, read_index: LogIndex) -> LogIndex {
    if shared.state().leases.contains(lease) {
        read_index.min(shared.revocations.settled_at(lease))
    } else {
        read_index
    }
}
