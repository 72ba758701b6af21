//! Lease checkpoints: the leader logs what is left of idle leases, so that its successor goes on counting where
//! it stopped instead of starting each lease again.
//!
//! A checkpoint must never make a lease end sooner than a renewal has promised. So what is left is rounded up,
//! and no renewal of a lease is answered while a checkpoint of it may still reach the log.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Bound;
use std::sync::Arc;
use std::time::Duration;

use futures_channel::oneshot;
use retcd_formats::logpb::logged_request::StoreRequest;
use retcd_formats::logpb::{LeaseCheckpoint, LeaseCheckpoints};
use retcd_formats::{LeaseId, LogIndex, Refusal, Term};
use retcd_mvcc::Lessor;

use super::proposals::{Proposals, take_outcome};
use crate::inputs::WriteOutcome;
use crate::{LoggedChange, SharedState, StageSettings};

const LEASES_PER_ENTRY: usize = 1000;

pub(super) struct Checkpoints {
    shared: Arc<SharedState>,
    timeout: Duration,
    /// `None` if checkpoints are off.
    interval: Option<Duration>,
    next_due: Duration,
    /// Only the first of these is at work.
    passes: VecDeque<CheckpointPass>,
    entry: Option<CheckpointEntry>,
}

/// One pass over all leases, in one term.
struct CheckpointPass {
    term: Term,
    /// Leases that were renewed within this time are left out.
    idle: Duration,
    /// The commit index when the pass was asked for. The pass begins only once that is applied, since a checkpoint
    /// that waits behind a stalled apply would hold up the renewals of its leases.
    needed_index: LogIndex,
    /// At this time the caller is told to go on, and the pass is dropped unless it has begun.
    deadline: Duration,
    /// Where the leases that are still to be looked at begin, or `None` if there are no more.
    rest: Option<Bound<LeaseId>>,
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
            timeout: settings.request_timeout(),
            interval,
            next_due: interval.unwrap_or_default(),
            passes: VecDeque::new(),
            entry: None,
        }
    }

    /// Queues a pass, if checkpoints are on and this member leads. `responder` is dropped when the pass is over, or
    /// after the request timeout.
    pub fn request(&mut self, idle: Duration, responder: Option<oneshot::Sender<()>>, now: Duration) {
        if self.interval.is_some()
            && let Some(term) = self.shared.leading_term()
        {
            let needed_index = self.shared.commit();
            let deadline = now + self.timeout;
            self.passes.push_back(CheckpointPass {
                term,
                idle,
                needed_index,
                deadline,
                rest: Some(Bound::Unbounded),
                responder,
            });
        }
    }

    pub fn are_on(&self) -> bool {
        self.interval.is_some()
    }

    pub fn is_under_way(&self, lease: LeaseId) -> bool {
        self.entry.as_ref().is_some_and(|entry| entry.remaining_secs.contains_key(&lease))
    }

    /// Gives up the passes that could not begin in time, and queues the periodic pass if that is due.
    pub fn tick(&mut self, now: Duration) {
        self.passes.retain(|pass| now < pass.deadline || pass.has_begun());
        for pass in self.passes.iter_mut().filter(|pass| pass.deadline <= now) {
            pass.responder = None;
        }
        if let Some(interval) = self.interval
            && self.next_due <= now
            && self.passes.is_empty()
        {
            self.next_due = now + interval;
            self.request(interval, None, now);
        }
    }

    /// Takes the first pass one entry further, and says whether it can go on without waiting. It does no more in one
    /// step, so that many leases cannot hold up the clients' calls.
    pub fn advance(&mut self, now: Duration, proposals: &mut Proposals) -> bool {
        let Some(pass) = self.passes.front_mut() else { return false };
        if let Some(entry) = &mut self.entry {
            match take_outcome(&mut entry.outcome) {
                None => return false,
                // The entry may still be applied, so renewals go on waiting until a repeat has an outcome.
                Some(Err(Refusal::Timeout | Refusal::TimeoutAfterElection)) => {
                    entry.outcome = proposals.submit_as_leader(change(&entry.remaining_secs), pass.term, now);
                    return false;
                }
                Some(_) => self.entry = None,
            }
        }
        if pass.rest.is_none() || self.shared.leading_term() != Some(pass.term) {
            self.passes.pop_front();
            return true;
        }
        // Until apply has reached this term, the deadlines may be those of an earlier one.
        let state = self.shared.state();
        if state.applied_term != pass.term || state.applied < pass.needed_index {
            return false;
        }
        let remaining_secs = pass.next_checkpoints(&state.leases, now);
        if !remaining_secs.is_empty() {
            let outcome = proposals.submit_as_leader(change(&remaining_secs), pass.term, now);
            self.entry = Some(CheckpointEntry { remaining_secs, outcome });
        }
        self.entry.is_none()
    }
}

impl CheckpointPass {
    fn has_begun(&self) -> bool {
        self.rest != Some(Bound::Unbounded)
    }

    /// Takes the leases for one entry off the pass, and gives the seconds that are left of the idle ones.
    fn next_checkpoints(&mut self, lessor: &Lessor, now: Duration) -> BTreeMap<LeaseId, i64> {
        let leases = lessor.ids_from(self.rest.expect("the pass has more leases"), LEASES_PER_ENTRY);
        self.rest = leases.last().map(|last| Bound::Excluded(*last));
        let mut checkpoints = BTreeMap::new();
        for lease in leases {
            let Some(status) = lessor.status(lease, now) else { continue };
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
    LoggedChange::Store(StoreRequest::LeaseCheckpoint(LeaseCheckpoints { checkpoints }))
}
