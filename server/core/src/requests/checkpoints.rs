//! Lease checkpoints: the leader logs what is left of idle leases, so that its successor goes on counting where
//! it stopped instead of starting each lease again.
//!
//! A checkpoint must never make a lease end sooner than a renewal has promised. So what is left is rounded up,
//! and no renewal of a lease is answered while a checkpoint of it may still reach the log.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use futures_channel::oneshot;
use retcd_formats::logpb::logged_request::Store;
use retcd_formats::logpb::{LeaseCheckpoint, LeaseCheckpoints};
use retcd_formats::{LeaseId, Refusal};

use super::WriteOutcome;
use super::proposals::{Proposals, take_outcome};
use crate::{LoggedChange, SharedState, StageSettings};

const LEASES_PER_ENTRY: usize = 1000;

pub(super) struct Checkpoints {
    shared: Arc<SharedState>,
    /// `None` if checkpoints are off.
    interval: Option<Duration>,
    next_due: Duration,
    /// Only the first of these is at work.
    passes: VecDeque<CheckpointPass>,
    entry: Option<CheckpointEntry>,
}

/// One pass over all leases, in one term.
struct CheckpointPass {
    term: u64,
    /// Leases that were renewed within this time are left out.
    idle: Duration,
    /// The leases that are still to be looked at, or `None` until the pass has begun.
    leases: Option<Vec<LeaseId>>,
    responder: Option<oneshot::Sender<()>>,
}

/// The checkpoints that are on their way through the log.
struct CheckpointEntry {
    remaining_secs: BTreeMap<LeaseId, i64>,
    outcome: oneshot::Receiver<WriteOutcome>,
}

impl Checkpoints {
    pub fn new(shared: Arc<SharedState>, settings: &StageSettings) -> Checkpoints {
        let interval = settings.lease_checkpoint_interval;
        Checkpoints {
            shared,
            interval,
            next_due: interval.unwrap_or_default(),
            passes: VecDeque::new(),
            entry: None,
        }
    }

    /// Queues a pass, if checkpoints are on and this member leads. `responder` is told when it is over.
    pub fn request(&mut self, idle: Duration, responder: Option<oneshot::Sender<()>>) {
        if self.interval.is_some()
            && let Some(term) = self.shared.leading_term()
        {
            self.passes.push_back(CheckpointPass { term, idle, leases: None, responder });
        }
    }

    pub fn is_under_way(&self, lease: LeaseId) -> bool {
        self.entry.as_ref().is_some_and(|entry| entry.remaining_secs.contains_key(&lease))
    }

    /// Does as much of the queued passes as it can without waiting.
    pub fn advance(&mut self, now: Duration, proposals: &mut Proposals) {
        let Some(interval) = self.interval else { return };
        if self.next_due <= now && self.passes.is_empty() {
            self.next_due = now + interval;
            self.request(interval, None);
        }
        while let Some(pass) = self.passes.front_mut() {
            if let Some(entry) = &mut self.entry {
                match take_outcome(&mut entry.outcome) {
                    None => return,
                    // The entry may still be applied, so renewals go on waiting until a repeat has an outcome.
                    Some(Err(Refusal::Timeout | Refusal::TimeoutAfterElection)) => {
                        entry.outcome =
                            proposals.submit_as_leader(change(&entry.remaining_secs), pass.term, now);
                        return;
                    }
                    Some(_) => self.entry = None,
                }
            }
            let is_done = pass.leases.as_ref().is_some_and(Vec::is_empty);
            if is_done || self.shared.leading_term() != Some(pass.term) {
                if let Some(responder) = pass.responder.take() {
                    _ = responder.send(());
                }
                self.passes.pop_front();
                continue;
            }
            // Until apply has reached this term, the deadlines may be those of an earlier one.
            if self.shared.state().applied_term != pass.term {
                return;
            }
            let remaining_secs = pass.next_checkpoints(&self.shared, now);
            if !remaining_secs.is_empty() {
                let outcome = proposals.submit_as_leader(change(&remaining_secs), pass.term, now);
                self.entry = Some(CheckpointEntry { remaining_secs, outcome });
            }
        }
    }
}

impl CheckpointPass {
    /// Takes the leases for one entry off the pass, and gives the seconds that are left of the idle ones.
    fn next_checkpoints(&mut self, shared: &SharedState, now: Duration) -> BTreeMap<LeaseId, i64> {
        let state = shared.state();
        let leases = self.leases.get_or_insert_with(|| state.leases.ids());
        let count = leases.len().min(LEASES_PER_ENTRY);
        let mut checkpoints = BTreeMap::new();
        for lease in leases.drain(..count) {
            let Some(status) = state.leases.status(lease, now) else { continue };
            let Some(left_secs) = status.remaining_secs else { continue };
            if left_secs <= status.ttl_secs - self.idle.as_secs() as i64 {
                // This rounds up, since a lease may last longer than it was granted for but never less.
                checkpoints.insert(lease, left_secs.max(0) + 1);
            }
        }
        checkpoints
    }
}

/// The change that removes a lease's checkpoint, so that the next leader gives it its whole TTL.
pub(super) fn clear(lease: LeaseId) -> LoggedChange {
    change(&BTreeMap::from([(lease, 0)]))
}

fn change(remaining_secs: &BTreeMap<LeaseId, i64>) -> LoggedChange {
    let checkpoint =
        |(lease, &remaining_ttl): (&LeaseId, &i64)| LeaseCheckpoint { id: lease.0, remaining_ttl };
    let checkpoints = remaining_secs.iter().map(checkpoint).collect();
    LoggedChange::Store(Store::LeaseCheckpoint(LeaseCheckpoints { checkpoints }))
}
