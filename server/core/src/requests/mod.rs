//! The requests stage: every client call that must wait for the cluster, from its arrival to its answer.
//!
//! It holds the decisions on which linearizability and leases rest. A write is proposed again only if it is
//! certainly in no log. A read is answered only after a leader has been confirmed since the read arrived. A
//! lease is renewed, checkpointed or expired only by the leader of one term. No call waits for ever.
//!
//! Callers reach the stage through a [`Requester`](crate::Requester).

mod checkpoints;
mod expiry;
mod lease_calls;
mod proposals;
mod reads;
mod room;

use std::sync::Arc;
use std::time::Duration;

use self::checkpoints::Checkpoints;
use self::expiry::Expiry;
use self::lease_calls::LeaseCalls;
pub(crate) use self::lease_calls::index_needed_to_renew;
use self::proposals::Proposals;
use self::reads::Reads;
use self::room::RoomWaiters;
use crate::inputs::RequestsInput;
use crate::{FatalError, Outbox, SharedState, Stage, StageSettings};

/// How often the stage looks for calls that have timed out and for leases that have expired.
const TICK: Duration = Duration::from_millis(50);

pub(crate) struct RequestsStage {
    shared: Arc<SharedState>,
    proposals: Proposals,
    reads: Reads,
    lease_calls: LeaseCalls,
    expiry: Expiry,
    checkpoints: Checkpoints,
    room_waiters: RoomWaiters,
    next_tick: Duration,
    /// Whether unsent calls are being held for one more step, so that others can join their batch.
    is_gathering: bool,
    /// Whether a pass of checkpoints can go on at once.
    is_checkpointing: bool,
}

impl Stage for RequestsStage {
    type Input = RequestsInput;

    fn step(
        &mut self,
        inputs: Vec<RequestsInput>,
        now: Duration,
        out: &mut Outbox,
    ) -> Result<(), FatalError> {
        let is_tick = self.next_tick <= now;
        // Calls that wait for the state are looked at again only when it may have changed.
        let mut has_news = is_tick;
        for input in inputs {
            has_news |= matches!(input, RequestsInput::Published | RequestsInput::Outcome { .. });
            self.handle(input, now, out);
        }
        if is_tick {
            self.next_tick = now + TICK;
            self.proposals.tick(now, out);
            self.lease_calls.tick();
            self.reads.tick(now, out);
            self.checkpoints.tick(now);
        }
        self.is_checkpointing = self.checkpoints.advance(now, &mut self.proposals);
        if has_news {
            self.reads.answer_applied();
            self.room_waiters.answer(now);
            self.expiry.advance(is_tick, now, &mut self.proposals, out);
            self.lease_calls.retry_waiting(now, &self.checkpoints, &mut self.proposals);
        }
        self.lease_calls.answer_confirmed(now, &self.checkpoints, &mut self.proposals);
        self.send_or_gather(now, out);
        self.shared.set_pending_proposals(self.proposals.pending());
        Ok(())
    }

    fn deadline(&self) -> Option<Duration> {
        if self.is_gathering || self.is_checkpointing { Some(Duration::ZERO) } else { Some(self.next_tick) }
    }
}

impl RequestsStage {
    pub(crate) fn new(shared: Arc<SharedState>, settings: &StageSettings) -> RequestsStage {
        RequestsStage {
            proposals: Proposals::new(Arc::clone(&shared), settings),
            reads: Reads::new(Arc::clone(&shared), settings),
            lease_calls: LeaseCalls::new(Arc::clone(&shared), settings),
            expiry: Expiry::new(Arc::clone(&shared)),
            checkpoints: Checkpoints::new(Arc::clone(&shared), settings),
            room_waiters: RoomWaiters::new(Arc::clone(&shared), settings),
            next_tick: Duration::ZERO,
            is_gathering: false,
            is_checkpointing: false,
            shared,
        }
    }

    fn handle(&mut self, input: RequestsInput, now: Duration, out: &mut Outbox) {
        match input {
            RequestsInput::Write { proposal, leading_term, responder } => {
                self.proposals.submit(proposal, leading_term, responder, now)
            }
            RequestsInput::Read { known_index, responder } => self.reads.submit(known_index, responder, now),
            RequestsInput::Lease(lease, question) => {
                self.lease_calls.submit(lease, question, now, &mut self.reads)
            }
            RequestsInput::Checkpoint { idle, responder } => {
                self.checkpoints.request(idle, Some(responder), now)
            }
            RequestsInput::AwaitRoom { needed_bytes, responder } => {
                self.room_waiters.submit(needed_bytes, responder, now)
            }
            RequestsInput::Outcome { id, outcome } => self.proposals.finish(id, outcome, out),
            RequestsInput::ReadIndex { id, index } => self.reads.confirm(id, index, now),
            RequestsInput::LeaderElected => {
                self.proposals.leader_elected();
                self.reads.leader_elected();
            }
            RequestsInput::StopExpiring => self.expiry.stop(),
            RequestsInput::Published => {}
        }
    }

    /// Hands the unsent proposals and the next ReadIndex round to Raft. Unless a lone write is all there is,
    /// they are first held for one step, in which every other connection that is ready adds its calls.
    fn send_or_gather(&mut self, now: Duration, out: &mut Outbox) {
        let has_unsent = self.proposals.has_unsent() || self.reads.has_unsent();
        let is_lone_write = self.proposals.pending() == 1 && !self.reads.has_unsent();
        self.is_gathering = has_unsent && !is_lone_write && !self.is_gathering;
        if has_unsent && !self.is_gathering {
            self.proposals.send(out);
            self.reads.send(now, out);
        }
    }
}
