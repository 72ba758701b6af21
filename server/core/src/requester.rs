//! The caller's side of the requests stage. The server's tasks and the simulation's clients both call this.
//!
//! What needs no waiting is decided here, on the caller's thread, from the published state. Everything else is
//! posted to the stage, which answers within the request timeout. The futures need no runtime and no timer.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_channel::oneshot;
use retcd_formats::etcdserverpb::alarm_request::AlarmAction;
use retcd_formats::etcdserverpb::{AlarmRequest, AlarmType, LeaseTimeToLiveResponse, ResponseHeader};
use retcd_formats::logpb::logged_request::StoreRequest;
use retcd_formats::{LeaseId, Refusal, Term};
use retcd_mvcc::RenewalOutcome;

use crate::inputs::{
    ApplyInput, BackendRequest, FlushedDb, LeaseQuestion, RequestsInput, Responder, WriteOutcome,
};
use crate::precheck::needs_fresh_state;
use crate::quota::Room;
use crate::requests::index_needed_to_renew;
use crate::{
    Caller, LoggedChange, Proposal, Scheduler, SharedState, StageSettings, WriteRequest, log_refusal,
    space_needed,
};

/// Before a leader hands over, it checkpoints the leases that have not been renewed for this long.
const HAND_OVER_IDLE: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Requester {
    pub(crate) shared: Arc<SharedState>,
    pub(crate) scheduler: Arc<Scheduler>,
    pub(crate) settings: Arc<StageSettings>,
}

/// Writes. A client's write passes `check_quota`, `admit` and `propose`, in that order.
impl Requester {
    pub fn new(scheduler: &Arc<Scheduler>, settings: &StageSettings) -> Requester {
        Requester {
            shared: Arc::clone(scheduler.shared()),
            scheduler: Arc::clone(scheduler),
            settings: Arc::new(settings.clone()),
        }
    }

    /// Refuses a request for which the db has no room, and raises the NOSPACE alarm.
    pub async fn check_quota(&self, request: &StoreRequest) -> Result<(), Refusal> {
        let needed_bytes = space_needed(request);
        if needed_bytes == 0 {
            return Ok(());
        }
        let has_room = match self.settings.quota.room_for(needed_bytes, &self.shared) {
            Room::Available => true,
            Room::Exhausted => false,
            Room::AfterDefragmentation => {
                let (responder, has_room) = oneshot::channel();
                self.scheduler.post_to_requests(RequestsInput::AwaitRoom { needed_bytes, responder });
                has_room.await.map_err(|_| Refusal::Stopped)?
            }
        };
        if has_room {
            return Ok(());
        }
        // It is boxed to keep the future of every write small.
        Box::pin(self.raise_space_alarm()).await;
        Err(Refusal::NoSpace)
    }

    /// Makes the checks on which releases of etcd differ when they apply an entry, such as alarms and
    /// permissions. A write that only some of them refuse must never reach the log. A write that passes may
    /// still be refused by every member alike, as a put with a missing lease is.
    pub async fn admit(&self, write: WriteRequest<'_>, caller: Caller<'_>) -> retcd_mvcc::Result<()> {
        let is_admitted = {
            let state = self.shared.state();
            !needs_fresh_state(&self.shared, &state, write, caller) && state.admit(write, caller).is_ok()
        };
        if is_admitted {
            return Ok(());
        }
        // This member may be behind, and a refusal counts only if it comes from a state that is up to date.
        self.linearize().await?;
        let admitted = self.shared.state().admit(write, caller);
        if let Err(retcd_mvcc::Error::Refused(refusal)) = admitted {
            log_refusal(write, caller, refusal);
        }
        admitted
    }

    /// Submits the proposal at the call, not at the first poll, so proposals reach the log in call order.
    pub fn propose(&self, proposal: Proposal) -> impl Future<Output = WriteOutcome> + use<> {
        self.submit(Ok(proposal), None)
    }

    /// Proposes a decision that only the leader of `term` may take. It is never forwarded to a later leader.
    pub fn propose_as_leader(
        &self,
        change: LoggedChange,
        term: Term,
    ) -> impl Future<Output = WriteOutcome> + use<> {
        self.submit(Proposal::of_leader(&self.shared, change), Some(term))
    }

    fn submit(
        &self,
        proposal: Result<Proposal, Refusal>,
        leading_term: Option<Term>,
    ) -> impl Future<Output = WriteOutcome> + use<> {
        let (responder, outcome) = oneshot::channel();
        match proposal {
            Ok(proposal) => {
                self.scheduler.post_to_requests(RequestsInput::Write { proposal, leading_term, responder })
            }
            Err(refusal) => _ = responder.send(WriteOutcome::unlogged(refusal)),
        }
        async { outcome.await.unwrap_or(WriteOutcome::unlogged(Refusal::Stopped)) }
    }

    async fn raise_space_alarm(&self) {
        let alarm = AlarmType::Nospace.into();
        let member_id = self.shared.identity.member.0;
        if self.shared.state().alarms.list(alarm).iter().any(|raised| raised.member_id == member_id) {
            return;
        }
        tracing::warn!(
            "db-size-bytes" = self.shared.state().view.committed_db().reader.size_bytes(),
            "quota-size-bytes" = self.settings.quota.bytes,
            advice = "run `retcdctl doctor`, which tells whether space can be reclaimed, or raise --quota-backend-bytes",
            "message exceeded backend quota; raising alarm"
        );
        let request = AlarmRequest { action: AlarmAction::Activate.into(), member_id, alarm };
        // If this fails, the next write tries again.
        self.propose(Proposal::of_root(&self.shared, LoggedChange::Store(StoreRequest::Alarm(request))))
            .await;
    }
}

/// Reads and leases.
impl Requester {
    /// Waits until the published state holds every write that any member had answered before the call. A fenced
    /// member's never will, so it refuses as one that has stopped does.
    pub async fn linearize(&self) -> Result<(), Refusal> {
        if self.shared.is_fenced() {
            return Err(Refusal::Stopped);
        }
        let known_index = self.shared.local_read_index();
        if known_index.is_some_and(|index| index <= self.shared.state().applied) {
            return Ok(());
        }
        self.ask(|responder| RequestsInput::Read { known_index, responder }).await
    }

    /// Gives the db with every answered write in it. It has no time limit. The error says why there is none.
    pub async fn flush(&self) -> Result<FlushedDb, String> {
        let (reply, answer) = oneshot::channel();
        let request = BackendRequest::Flush(Box::new(|flushed| _ = reply.send(flushed)));
        self.scheduler.post_to_apply(ApplyInput::Request(request));
        answer.await.unwrap_or_else(|_| Err(Refusal::Stopped.to_string()))
    }

    /// Renews a lease and returns its TTL in seconds. Any member but the leader refuses with `NotLeader`. `now` is
    /// the time of the call on the stages' clock.
    pub async fn renew(&self, lease: LeaseId, now: Duration) -> Result<i64, Refusal> {
        if self.can_renew_at_once(lease)
            && let RenewalOutcome::Renewed { ttl_secs } = self.shared.state().leases.renew(lease, now)
        {
            return Ok(ttl_secs);
        }
        self.ask(|responder| RequestsInput::Lease(lease, LeaseQuestion::Renew(responder))).await
    }

    /// Any member but the leader refuses with `NotLeader`.
    pub async fn time_to_live(
        &self,
        lease: LeaseId,
        with_keys: bool,
    ) -> Result<LeaseTimeToLiveResponse, Refusal> {
        let status =
            self.ask(|responder| RequestsInput::Lease(lease, LeaseQuestion::TimeToLive(responder))).await?;
        let remaining_secs = status.remaining_secs.ok_or(Refusal::NotLeader)?;
        // A lease can have many keys, so they are collected here and not in the stage. The lease may have
        // been revoked since the stage answered, and must not then be reported as alive with no keys.
        let keys = if with_keys {
            self.shared.state().leases.keys(lease).ok_or(Refusal::LeaseNotFound)?
        } else {
            Vec::new()
        };
        Ok(LeaseTimeToLiveResponse {
            header: Some(ResponseHeader::default()),
            id: lease.0,
            ttl: remaining_secs,
            granted_ttl: status.ttl_secs,
            keys: keys.into_iter().map(Bytes::from_owner).collect(),
        })
    }

    /// Ends the expiry of leases for good. A member that is stopping shuts out the clients that would renew them.
    pub fn stop_expiring_leases(&self) {
        self.scheduler.post_to_requests(RequestsInput::StopExpiring);
    }

    /// Logs what is left of the idle leases, if checkpoints are on and this member leads, so that the next leader
    /// goes on counting where this one stops.
    pub async fn checkpoint_before_handing_over(&self) {
        let (responder, done) = oneshot::channel();
        self.scheduler.post_to_requests(RequestsInput::Checkpoint { idle: HAND_OVER_IDLE, responder });
        _ = done.await;
    }

    /// A sole voter needs no ReadIndex round. If it logs no checkpoints either, and apply is far enough, then the
    /// stage would have nothing to wait for.
    fn can_renew_at_once(&self, lease: LeaseId) -> bool {
        let Some(read_index) = self.shared.local_read_index() else { return false };
        let needed_index = if self.settings.renews_ahead_of_apply {
            index_needed_to_renew(&self.shared, lease, read_index)
        } else {
            read_index
        };
        self.settings.lease_checkpoint_interval.is_none() && needed_index <= self.shared.state().applied
    }

    async fn ask<T>(&self, input: impl FnOnce(Responder<T>) -> RequestsInput) -> Result<T, Refusal> {
        let (responder, answer) = oneshot::channel();
        self.scheduler.post_to_requests(input(responder));
        answer.await.unwrap_or(Err(Refusal::Stopped))
    }
}
