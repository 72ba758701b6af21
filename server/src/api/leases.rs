//! The Lease service. Grants and revocations go through the log. Deadlines are the leader's alone, so
//! other members pass renewals and questions on to it.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use retcd_core::LoggedChange;
use retcd_formats::etcdserverpb::{
    LeaseGrantRequest, LeaseKeepAliveRequest, LeaseKeepAliveResponse, LeaseLeasesResponse,
    LeaseRevokeRequest, LeaseStatus, LeaseTimeToLiveRequest, LeaseTimeToLiveResponse, ResponseHeader,
};
use retcd_formats::logpb::logged_request::StoreRequest;
use retcd_formats::{KeyRange, LeaseId, Refusal};
use retcd_peer::{PeerClient, QueryError};
use tokio::time::{sleep, timeout};

use crate::auth::{Authenticator, CallCredentials};
use crate::grpc::{BodyPiece, CallError, GrpcReply, ReplySource, RequestReader, Result};
use crate::runtime::MemberHandle;

const RETRY_PAUSE: Duration = Duration::from_millis(50);
/// How many renewals on one stream may share a round trip to the peers.
const RENEWALS_AT_ONCE: usize = 16;

#[derive(Clone)]
pub struct LeaseService {
    handle: MemberHandle,
    access: Authenticator,
    queries: PeerClient,
}

impl LeaseService {
    pub(super) fn new(handle: &MemberHandle, access: &Authenticator, queries: &PeerClient) -> LeaseService {
        LeaseService { handle: handle.clone(), access: access.clone(), queries: queries.clone() }
    }

    pub(super) async fn grant(
        &self,
        who: &CallCredentials,
        mut request: LeaseGrantRequest,
    ) -> Result<Vec<u8>> {
        while request.id == 0 {
            request.id = self.handle.shared.request_ids.next() as i64 & i64::MAX;
        }
        let ttl_secs = request.ttl;
        let request = StoreRequest::LeaseGrant(request);
        self.handle.requester.check_quota(&request).await?;
        let user = self.access.require_user(who).await?;
        let answer =
            super::writes::propose_small(&self.handle, LoggedChange::Store(request), user.caller()).await?;
        retcd_telemetry::metrics::events::LEASE_TTL_SECONDS.observe(ttl_secs as f64);
        Ok(answer)
    }

    pub(super) async fn revoke(
        &self,
        who: &CallCredentials,
        request: LeaseRevokeRequest,
    ) -> Result<GrpcReply> {
        let user = self.access.require_user(who).await?;
        let revoke = LoggedChange::Store(StoreRequest::LeaseRevoke(request));
        super::writes::propose_small(&self.handle, revoke, user.caller()).await.map(GrpcReply::encoded)
    }

    pub(super) fn keep_alive(&self, who: &CallCredentials, requests: RequestReader) -> GrpcReply {
        KeepAlive { leases: self.clone(), who: who.clone(), requests, failure: None }.into_reply()
    }

    pub(super) async fn time_to_live(
        &self,
        who: &CallCredentials,
        request: LeaseTimeToLiveRequest,
    ) -> Result<GrpcReply> {
        let user = self.access.require_user(who).await?;
        let forwarded =
            |leader: Vec<String>| async move { self.queries.time_to_live(&leader, request).await };
        let answer = match self.at_leader(|| self.time_to_live_here(request), forwarded).await {
            Err(Refusal::LeaseNotFound) => {
                LeaseTimeToLiveResponse { id: request.id, ttl: -1, ..Default::default() }
            }
            answer => answer?,
        };
        // Permissions are checked on the leader's list of keys, since this member's may be behind.
        let auth = Arc::clone(&self.handle.state().auth);
        if auth.permit_admin(user.caller()).is_err() {
            for key in &answer.keys {
                auth.permit_read(user.caller(), KeyRange::One(key))?;
            }
        }
        Ok(GrpcReply::of(&LeaseTimeToLiveResponse { header: self.header(), ..answer }))
    }

    pub(super) async fn list(&self, who: &CallCredentials) -> Result<GrpcReply> {
        let user = self.access.require_user(who).await?;
        let state = self.handle.state();
        let ids = state.leases.ids();
        for id in &ids {
            state.auth.permit_lease_reads(user.caller(), *id, &state.leases)?;
        }
        let leases = ids.into_iter().map(|id| LeaseStatus { id: id.0 }).collect();
        Ok(GrpcReply::of(&LeaseLeasesResponse { header: self.header(), leases }))
    }

    async fn renew(&self, who: &CallCredentials, id: LeaseId) -> Result<LeaseKeepAliveResponse, Refusal> {
        // The header is taken before the renewal, so that the lease was certainly alive at its revision.
        let header = self.header();
        let user = self.access.require_user(who).await?;
        {
            let state = self.handle.state();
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
                let mut changes = self.handle.leader_changes();
                changes.mark_unchanged();
                let leader = self.handle.wait_for_leader().await?;
                let asked = async {
                    if leader.id == self.handle.id() {
                        here().await.map_err(QueryError::Refused)
                    } else {
                        there(leader.peer_urls).await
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
        timeout(self.handle.request_timeout(), ask).await.unwrap_or(Err(Refusal::Timeout))
    }

    fn header(&self) -> Option<ResponseHeader> {
        Some(self.handle.shared.header_fields().header(self.handle.state().view.revision()))
    }
}

/// The leader's part, which peers also ask for. Any other member refuses with `NotLeader`.
impl LeaseService {
    /// Returns the lease's TTL in seconds.
    pub async fn renew_here(&self, id: LeaseId) -> Result<i64, Refusal> {
        let ttl_secs = self.handle.requester.renew(id, self.handle.now()).await?;
        retcd_telemetry::metrics::events::LEASES_RENEWED.inc();
        Ok(ttl_secs)
    }

    pub async fn time_to_live_here(
        &self,
        request: LeaseTimeToLiveRequest,
    ) -> Result<LeaseTimeToLiveResponse, Refusal> {
        let answer = pin!(self.handle.requester.time_to_live(LeaseId(request.id), request.keys));
        self.handle.trace_read(answer).await
    }
}

struct KeepAlive {
    leases: LeaseService,
    who: CallCredentials,
    requests: RequestReader,
    /// The failure that ends the stream once the answers before it have been sent.
    failure: Option<CallError>,
}

impl ReplySource for KeepAlive {
    async fn next(&mut self) -> Result<Option<BodyPiece>> {
        if let Some(failure) = self.failure.take() {
            return Err(failure);
        }
        let Some(first) = self.requests.next::<LeaseKeepAliveRequest>().await? else { return Ok(None) };
        let mut batch = vec![first];
        while batch.len() < RENEWALS_AT_ONCE
            && let Some(request) = self.requests.take()?
        {
            batch.push(request);
        }
        let mut piece = BodyPiece::default();
        let renewals = batch.iter().map(|request| self.leases.renew(&self.who, LeaseId(request.id)));
        for renewed in join_all(renewals).await {
            match renewed {
                Ok(response) => piece.push(|out| prost::Message::encode_raw(&response, out)),
                Err(refusal) => {
                    self.failure = Some(refusal.into());
                    break;
                }
            }
        }
        Ok(Some(piece))
    }
}
