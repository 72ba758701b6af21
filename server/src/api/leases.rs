//! The Lease service. Grants and revocations go through the log. Deadlines are the leader's alone, so
//! other members pass renewals and questions on to it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use retcd_config::{Config, Gate};
use retcd_formats::etcdserverpb::{
    LeaseGrantRequest, LeaseKeepAliveRequest, LeaseKeepAliveResponse, LeaseLeasesResponse,
    LeaseRevokeRequest, LeaseStatus, LeaseTimeToLiveRequest, LeaseTimeToLiveResponse, ResponseHeader,
};
use retcd_formats::logpb::logged_request::Store;
use retcd_formats::logpb::{LeaseCheckpoint, LeaseCheckpoints};
use retcd_formats::{LeaseId, Refusal};
use retcd_mvcc::Renewal;
use retcd_peer::{Queries, QueryError};
use tokio::time::{sleep, timeout};

use super::{Access, Credentials, Quota};
use crate::grpc::{Failure, Frames, Reply, Requests, Result, Source};
use crate::runtime::{Change, Node};

const RETRY_PAUSE: Duration = Duration::from_millis(50);
/// Renewals on one stream that share a round trip to the peers.
const RENEWALS_AT_ONCE: usize = 16;
const HAND_OVER_IDLE: Duration = Duration::from_secs(2);
const CHECKPOINTS_PER_ENTRY: usize = 1000;

#[derive(Clone)]
pub struct Leases {
    node: Node,
    access: Access,
    quota: Quota,
    queries: Queries,
    renews_ahead_of_apply: bool,
    /// etcd without this gate applies a checkpoint but never clears it, so none may be logged unasked.
    logs_checkpoints: bool,
    /// Leases whose checkpoints are on their way through the log, once for each. One that landed after
    /// an answered renewal would cut the lease short at the next election.
    checkpointing: Arc<Mutex<BTreeMap<LeaseId, usize>>>,
}

impl Leases {
    pub(super) fn new(
        node: &Node,
        access: &Access,
        quota: &Quota,
        queries: &Queries,
        config: &Config,
    ) -> Leases {
        Leases {
            node: node.clone(),
            access: access.clone(),
            quota: quota.clone(),
            queries: queries.clone(),
            renews_ahead_of_apply: config.gate(Gate::FastLeaseKeepAlive),
            logs_checkpoints: config.gate(Gate::LeaseCheckpoint),
            checkpointing: Arc::default(),
        }
    }

    pub(super) async fn grant(&self, who: &Credentials, mut request: LeaseGrantRequest) -> Result<Vec<u8>> {
        while request.id == 0 {
            request.id = self.node.ids.next() as i64 & i64::MAX;
        }
        let ttl_secs = request.ttl;
        let request = Store::LeaseGrant(request);
        self.quota.check(&request).await?;
        let user = self.access.require_user(who).await?;
        let answer = super::writes::propose_small(&self.node, Change::Store(request), user.caller()).await?;
        retcd_telemetry::metrics::events::LEASE_TTL_SECONDS.observe(ttl_secs as f64);
        Ok(answer)
    }

    pub(super) async fn revoke(&self, who: &Credentials, request: LeaseRevokeRequest) -> Result<Reply> {
        let user = self.access.require_user(who).await?;
        let revoke = Change::Store(Store::LeaseRevoke(request));
        super::writes::propose_small(&self.node, revoke, user.caller()).await.map(Reply::encoded)
    }

    pub(super) fn keep_alive(&self, who: &Credentials, requests: Requests) -> Reply {
        KeepAlive { leases: self.clone(), who: who.clone(), requests, failure: None }.into_reply()
    }

    pub(super) async fn time_to_live(
        &self,
        who: &Credentials,
        request: LeaseTimeToLiveRequest,
    ) -> Result<Reply> {
        let user = self.access.require_user(who).await?;
        let forwarded =
            |leader: Vec<String>| async move { self.queries.time_to_live(&leader, request).await };
        let answer = match self.at_leader(|| self.time_to_live_here(request), forwarded).await {
            Err(Refusal::LeaseNotFound) => {
                LeaseTimeToLiveResponse { id: request.id, ttl: -1, ..Default::default() }
            }
            answer => answer?,
        };
        // The leader's keys are judged, not this member's, which may be behind.
        let auth = Arc::clone(&self.node.state().auth);
        if auth.permit_admin(user.caller()).is_err() {
            let readable =
                |key: &bytes::Bytes| auth.permit_read(user.caller(), retcd_formats::KeyRange::One(key));
            answer.keys.iter().try_for_each(readable)?;
        }
        Ok(Reply::of(&LeaseTimeToLiveResponse { header: self.header(), ..answer }))
    }

    pub(super) async fn list(&self, who: &Credentials) -> Result<Reply> {
        let user = self.access.require_user(who).await?;
        let state = self.node.state();
        let ids = state.leases.ids();
        ids.iter().try_for_each(|id| state.auth.permit_lease_reads(user.caller(), *id, &state.leases))?;
        let leases = ids.into_iter().map(|id| LeaseStatus { id: id.0 }).collect();
        Ok(Reply::of(&LeaseLeasesResponse { header: self.header(), leases }))
    }

    async fn renew(&self, who: &Credentials, id: LeaseId) -> Result<LeaseKeepAliveResponse, Refusal> {
        // Taken first: whoever reads this revision knows that the lease was alive at it.
        let (header, user) = (self.header(), self.access.require_user(who).await?);
        {
            let state = self.node.state();
            state.auth.permit_lease_writes(user.caller(), id, &state.leases)?;
        }
        let forwarded = |leader: Vec<String>| async move { self.queries.renew(&leader, id).await };
        let ttl = match self.at_leader(|| self.renew_here(id), forwarded).await {
            Err(Refusal::LeaseNotFound) => 0,
            ttl => ttl?,
        };
        Ok(LeaseKeepAliveResponse { header, id: id.0, ttl })
    }

    /// Asks whoever leads, through any number of elections, until the request's time is up.
    async fn at_leader<T, Here, There>(
        &self,
        here: impl Fn() -> Here,
        there: impl Fn(Vec<String>) -> There,
    ) -> Result<T, Refusal>
    where
        Here: Future<Output = Result<T, Refusal>>,
        There: Future<Output = Result<T, QueryError>>,
    {
        let ask = async {
            loop {
                let mut changes = self.node.leader_changes();
                changes.mark_unchanged();
                let leader = self.node.wait_for_leader().await?;
                let asked = async {
                    match leader.id == self.node.id() {
                        true => here().await.map_err(QueryError::Refused),
                        false => there(leader.peer_urls).await,
                    }
                };
                // A leader that is paused, cut off or stalled would keep the request until its lease is gone.
                let outcome = tokio::select! {
                    biased;
                    outcome = asked => outcome,
                    _ = changes.changed() => Err(Refusal::NotLeader.into()),
                };
                match outcome {
                    Ok(answer) => return Ok(answer),
                    Err(QueryError::Refused(Refusal::NotLeader) | QueryError::Unanswered(_)) => {}
                    Err(QueryError::Refused(refusal)) => return Err(refusal),
                }
                sleep(RETRY_PAUSE).await;
            }
        };
        timeout(self.node.request_timeout(), ask).await.unwrap_or(Err(Refusal::Timeout))
    }

    fn header(&self) -> Option<ResponseHeader> {
        Some(self.node.shared.header_fields().header(self.node.state().view.revision()))
    }
}

/// The leader's part.
impl Leases {
    /// Returns the lease's TTL.
    pub async fn renew_here(&self, id: LeaseId) -> Result<i64, Refusal> {
        let term = self.node.leading_term().ok_or(Refusal::NotLeader)?;
        self.confirm(term, id, !self.renews_ahead_of_apply).await?;
        loop {
            let (renewal, is_checkpointing) = {
                let checkpointing = self.checkpointing.lock();
                (self.node.state().leases.renew(id, self.node.now()), checkpointing.contains_key(&id))
            };
            match renewal {
                Renewal::Renewed { .. } if is_checkpointing => sleep(RETRY_PAUSE).await,
                Renewal::Renewed { ttl_secs } => {
                    retcd_telemetry::metrics::events::LEASES_RENEWED.inc();
                    return Ok(ttl_secs);
                }
                Renewal::Checkpointed => {
                    let cleared = LeaseCheckpoint { id: id.0, remaining_ttl: 0 };
                    self.node.propose_as_leader(checkpoints(&[cleared]), term).await?;
                }
                // The client may be told that it is gone only once it is.
                Renewal::Expired => sleep(RETRY_PAUSE).await,
                Renewal::NotFound => return Err(Refusal::LeaseNotFound),
                Renewal::NotLeader => return Err(Refusal::NotLeader),
            }
        }
    }

    pub async fn time_to_live_here(
        &self,
        request: LeaseTimeToLiveRequest,
    ) -> Result<LeaseTimeToLiveResponse, Refusal> {
        let (id, term) = (LeaseId(request.id), self.node.leading_term().ok_or(Refusal::NotLeader)?);
        self.confirm(term, id, true).await?;
        let leases = &self.node.state().leases;
        let status = leases.status(id, self.node.now()).ok_or(Refusal::LeaseNotFound)?;
        let keys = if request.keys { leases.keys(id) } else { Vec::new() };
        Ok(LeaseTimeToLiveResponse {
            header: Some(ResponseHeader::default()),
            id: id.0,
            ttl: status.remaining_secs.ok_or(Refusal::NotLeader)?,
            granted_ttl: status.ttl_secs,
            keys: keys.into_iter().map(bytes::Bytes::from_owner).collect(),
        })
    }

    /// So that the next leader goes on counting where this one stops.
    pub async fn checkpoint_before_handing_over(&self) {
        if let Some(term) = self.node.leading_term().filter(|_| self.logs_checkpoints) {
            self.checkpoint(term, HAND_OVER_IDLE).await;
        }
    }

    /// Logs what is left of each lease that has not been renewed for `idle`.
    pub async fn checkpoint(&self, term: u64, idle: Duration) {
        let leases = self.clone();
        // Its own task, since renewals would wait for ever if it were dropped half way.
        let logged = tokio::spawn(async move {
            // Until apply has reached this term, the deadlines may be those of an earlier one.
            if leases.node.linearize().await.is_err() {
                return;
            }
            let ids = leases.node.state().leases.ids();
            for ids in ids.chunks(CHECKPOINTS_PER_ENTRY) {
                leases.checkpoint_some(ids, term, idle).await;
            }
        });
        _ = logged.await;
    }

    async fn checkpoint_some(&self, ids: &[LeaseId], term: u64, idle: Duration) {
        let due: Vec<_> = {
            let (mut checkpointing, state) = (self.checkpointing.lock(), self.node.state());
            let due = |&id: &LeaseId| {
                let status = state.leases.status(id, self.node.now())?;
                let left =
                    status.remaining_secs.filter(|left| *left <= status.ttl_secs - idle.as_secs() as i64)?;
                *checkpointing.entry(id).or_default() += 1;
                // Rounded up: a lease may last longer than it was granted for, but never less.
                Some(LeaseCheckpoint { id: id.0, remaining_ttl: left.max(0) + 1 })
            };
            ids.iter().filter_map(due).collect()
        };
        // One that timed out may still be applied, so its renewals must go on waiting.
        while !due.is_empty()
            && let Err(Refusal::Timeout | Refusal::TimeoutAfterElection) =
                self.node.propose_as_leader(checkpoints(&due), term).await
        {}
        let mut checkpointing = self.checkpointing.lock();
        due.iter().for_each(|done| *checkpointing.entry(LeaseId(done.id)).or_insert(1) -= 1);
        checkpointing.retain(|_, under_way| *under_way > 0);
    }

    /// A leader that has been replaced without knowing it must not vouch for a lease. One that is
    /// behind in apply must not deny a lease that has just been granted, nor renew one that is revoked.
    async fn confirm(&self, term: u64, id: LeaseId, needs_apply: bool) -> Result<(), Refusal> {
        let index = self.node.read_index().await?;
        let needed = match needs_apply || !self.node.state().leases.contains(id) {
            true => index,
            false => index.min(self.node.shared.revocations.settled_at(id)),
        };
        self.node.wait_until(|state| state.applied >= needed).await?;
        if self.node.leading_term() == Some(term) { Ok(()) } else { Err(Refusal::NotLeader) }
    }
}

fn checkpoints(checkpoints: &[LeaseCheckpoint]) -> Change {
    Change::Store(Store::LeaseCheckpoint(LeaseCheckpoints { checkpoints: checkpoints.to_vec() }))
}

struct KeepAlive {
    leases: Leases,
    who: Credentials,
    requests: Requests,
    /// What ends the stream, once the answers before it are out.
    failure: Option<Failure>,
}

impl Source for KeepAlive {
    async fn next(&mut self) -> Result<Option<Frames>> {
        self.failure.take().map_or(Ok(()), Err)?;
        let Some(first) = self.requests.next::<LeaseKeepAliveRequest>().await? else { return Ok(None) };
        let mut batch = vec![first];
        while batch.len() < RENEWALS_AT_ONCE
            && let Some(request) = self.requests.take()?
        {
            batch.push(request);
        }
        let mut frames = Frames::default();
        for renewed in
            join_all(batch.iter().map(|request| self.leases.renew(&self.who, LeaseId(request.id)))).await
        {
            match renewed {
                Ok(response) => frames.push(|out| prost::Message::encode_raw(&response, out)),
                Err(refusal) => {
                    self.failure = Some(refusal.into());
                    break;
                }
            }
        }
        Ok(Some(frames))
    }
}
