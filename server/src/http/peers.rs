//! The routes of the peer port. Raft's own paths go to the transport, and the rest are the queries that other
//! members make through [`retcd_peer::PeerClient`].
//!
//! A fenced member says who the members are and what it runs, and confirms its own request for a db. It
//! answers nothing that rests on its data.

use std::sync::Arc;
use std::time::Duration;

use http::header::AUTHORIZATION;
use http::{HeaderValue, Request, Response, StatusCode};
use prost::Message;
use retcd_core::{Digest, PeerDigest};
use retcd_formats::etcdserverpb::{LeaseKeepAliveRequest, LeaseKeepAliveResponse};
use retcd_formats::leasepb::{LeaseInternalRequest, LeaseInternalResponse};
use retcd_formats::{LeaseId, MemberId, Refusal, go_json};
use retcd_net::{Body, Handler, Remote, respond};
use retcd_peer::healing::{self, DbConfirmation, DigestAnswer};
use retcd_peer::queries::{self, AtRevision, PeerHash};
use retcd_peer::{CLUSTER_ID, WRONG_CLUSTER};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::runtime::Handle;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use crate::api::{ClusterService, LeaseService, hash_kv};
use crate::auth::CallCredentials;
use crate::grpc::CallError;
use crate::healing::{DIGEST_TIMEOUT, DbRefusal, DbRequestTokens, HealingSource, TRANSFER_TIMEOUT, report};
use crate::runtime::MemberHandle;

const QUERY_BYTES_MAX: usize = 64 << 10;

#[derive(Clone)]
pub struct PeerRoutes {
    pub handle: MemberHandle,
    pub leases: LeaseService,
    pub members: Arc<ClusterService>,
    pub healing_source: Arc<HealingSource>,
    pub db_request_tokens: DbRequestTokens,
    /// Where queries are answered. The port itself is served on Raft's thread, whose heartbeats must not
    /// wait while, say, all the keys of a lease are listed.
    pub query_runtime: Handle,
}

/// The HTTP status and the text with which a query fails. etcd's members may match on the text.
struct QueryFailure(StatusCode, String);

impl Handler for PeerRoutes {
    async fn handle(&self, request: Request<Body>, remote: &Remote) -> Response<Body> {
        let is_for_raft = request.uri().path().starts_with("/raft");
        let is_for_healing = request.uri().path().starts_with(healing::PREFIX);
        if (is_for_raft || is_for_healing) && self.names_this_cluster(&request) {
            remote.connection_permit.keep();
        }
        if is_for_raft {
            return self.handle.transport.handle(request).await;
        }
        let time_limit = self.time_limit(request.uri().path());
        let routes = self.clone();
        let task =
            AbortOnDropHandle::new(self.query_runtime.spawn(async move { routes.answer(request).await }));
        let answer = match timeout(time_limit, task).await {
            Ok(Ok(answer)) => answer,
            Ok(Err(_cancelled)) => Err(Refusal::Stopped.into()),
            Err(_elapsed) => Err(Refusal::Timeout.into()),
        };
        let mut response = answer.unwrap_or_else(|QueryFailure(status, cause)| respond::error(status, cause));
        if let Ok(id) = HeaderValue::try_from(self.cluster_id()) {
            response.headers_mut().insert(CLUSTER_ID, id);
        }
        retcd_peer::mark_as_retcd(response.headers_mut());
        response
    }
}

impl PeerRoutes {
    async fn answer(&self, request: Request<Body>) -> Result<Response<Body>, QueryFailure> {
        let path = request.uri().path();
        let handle = &self.handle;
        let learner = path.strip_prefix(queries::PROMOTE);
        let method = match path {
            queries::MEMBERS | queries::VERSION | queries::DOWNGRADE | queries::HASH_KV => "GET",
            queries::RENEW | queries::TIME_TO_LIVE => "POST",
            healing::DIGEST | healing::DB | healing::CONFIRM_DB => "POST",
            _ if learner.is_some() => "POST",
            _ => return Ok(respond::not_found()),
        };
        if request.method() != method {
            return Ok(respond::only_allows(method));
        }
        if path.starts_with(healing::PREFIX) && !self.names_this_cluster(&request) {
            return Err(QueryFailure(StatusCode::PRECONDITION_FAILED, WRONG_CLUSTER.to_owned()));
        }
        let is_answered_while_fenced =
            matches!(path, queries::MEMBERS | queries::VERSION | healing::CONFIRM_DB);
        if handle.shared.is_fenced() && !is_answered_while_fenced {
            return Err(unavailable(report::why_not_serving(&handle.shared)));
        }
        match path {
            queries::MEMBERS => {
                Ok(json(&handle.state().cluster.membership.members.values().collect::<Vec<_>>()))
            }
            queries::VERSION => Ok(super::versions(handle, &request)),
            queries::DOWNGRADE => {
                handle.linearize().await?;
                Ok(respond::ok("text/plain", handle.state().cluster.downgrade_target().is_some().to_string()))
            }
            queries::HASH_KV => self.hash(request).await,
            healing::DIGEST => self.digest(request).await,
            healing::DB => match self.healing_source.send_db(parse_json(request).await?).await {
                Ok(db) => Ok(db.into_response()),
                Err(DbRefusal::Unconfirmed(cause)) => Err(QueryFailure(StatusCode::FORBIDDEN, cause)),
                Err(DbRefusal::NoDb(cause)) => Err(unavailable(cause)),
            },
            healing::CONFIRM_DB => {
                let asked: DbConfirmation = parse_json(request).await?;
                Ok(json(&self.db_request_tokens.confirm(&asked)))
            }
            queries::RENEW => {
                let LeaseKeepAliveRequest { id } = protobuf(request).await?;
                let ttl = self.leases.renew_here(LeaseId(id)).await?;
                let renewed = LeaseKeepAliveResponse { header: None, id, ttl };
                Ok(respond::ok(queries::PROTOBUF, renewed.encode_to_vec()))
            }
            queries::TIME_TO_LIVE => {
                let LeaseInternalRequest { request } = protobuf(request).await?;
                let response = Some(self.leases.time_to_live_here(request.unwrap_or_default()).await?);
                Ok(respond::ok(queries::PROTOBUF, LeaseInternalResponse { response }.encode_to_vec()))
            }
            _ => {
                let learner = learner.and_then(|id| id.parse().ok()).ok_or(Refusal::MemberNotFound)?;
                let who = CallCredentials {
                    token: request.headers().get(AUTHORIZATION).cloned(),
                    ..CallCredentials::default()
                };
                Ok(json(&self.members.promote_here(&who, MemberId(learner)).await?))
            }
        }
    }

    async fn hash(&self, request: Request<Body>) -> Result<Response<Body>, QueryFailure> {
        if request.headers().get(CLUSTER_ID).is_some_and(|id| *id != self.cluster_id()) {
            return Err(QueryFailure(StatusCode::PRECONDITION_FAILED, WRONG_CLUSTER.to_owned()));
        }
        let AtRevision { revision } = parse_json(request).await?;
        let (hash, revision) = hash_kv(&self.handle, revision).await.map_err(|failure| match failure {
            CallError::Refused(refusal) => refusal.into(),
            failure => QueryFailure(StatusCode::INTERNAL_SERVER_ERROR, failure.to_string()),
        })?;
        Ok(json(&PeerHash {
            header: AtRevision { revision },
            hash: hash.hash,
            compact_revision: hash.compact_revision,
            hash_revision: hash.revision,
        }))
    }

    async fn digest(&self, request: Request<Body>) -> Result<Response<Body>, QueryFailure> {
        let AtRevision { revision } = parse_json(request).await?;
        let digest = self.healing_source.digest(revision).await.map_err(unavailable)?;
        let PeerDigest::Reached(Digest { revision, keys_hash, compact_revision, tables }) = digest else {
            return Err(Refusal::FutureRevision.into());
        };
        let tables = tables.expect("a member's own digest covers its tables");
        Ok(json(&DigestAnswer {
            revision,
            keys_hash,
            compact_revision,
            accounts_hash: tables.accounts,
            leases_hash: tables.leases,
        }))
    }

    /// How long the query at `path` may take until its answer begins.
    fn time_limit(&self, path: &str) -> Duration {
        match path {
            healing::DIGEST => DIGEST_TIMEOUT,
            healing::DB => TRANSFER_TIMEOUT,
            _ => self.handle.request_timeout(),
        }
    }

    fn names_this_cluster(&self, request: &Request<Body>) -> bool {
        request.headers().get(CLUSTER_ID).is_some_and(|id| *id == self.cluster_id())
    }

    fn cluster_id(&self) -> String {
        self.handle.shared.identity.cluster.to_string()
    }
}

impl From<Refusal> for QueryFailure {
    fn from(refusal: Refusal) -> QueryFailure {
        let (status, cause) = match refusal {
            Refusal::LeaseNotFound => (StatusCode::NOT_FOUND, Some("lease not found")),
            Refusal::MemberNotFound => (StatusCode::NOT_FOUND, Some("membership: ID not found")),
            Refusal::MemberNotLearner => (StatusCode::PRECONDITION_FAILED, Some(queries::NOT_A_LEARNER)),
            Refusal::LearnerNotReady => (StatusCode::PRECONDITION_FAILED, None),
            Refusal::Timeout | Refusal::TimeoutAfterElection => (StatusCode::REQUEST_TIMEOUT, None),
            Refusal::Compacted | Refusal::FutureRevision => (StatusCode::BAD_REQUEST, None),
            _ => (StatusCode::INTERNAL_SERVER_ERROR, None),
        };
        QueryFailure(status, cause.map_or_else(|| refusal.to_string(), str::to_owned))
    }
}

fn json(value: &impl Serialize) -> Response<Body> {
    respond::ok(respond::JSON, go_json::to_string(value) + "\n")
}

async fn parse_json<T: DeserializeOwned>(request: Request<Body>) -> Result<T, QueryFailure> {
    go_json::parse("the request", &body(request).await?).map_err(bad_request)
}

async fn protobuf<M: Message + Default>(request: Request<Body>) -> Result<M, QueryFailure> {
    retcd_formats::decode("the request", body(request).await?).map_err(bad_request)
}

async fn body(request: Request<Body>) -> Result<bytes::Bytes, QueryFailure> {
    request.into_body().collect(QUERY_BYTES_MAX).await.map_err(|error| match error.kind() {
        std::io::ErrorKind::FileTooLarge => QueryFailure(StatusCode::PAYLOAD_TOO_LARGE, error.to_string()),
        _ => bad_request(error),
    })
}

fn unavailable(cause: String) -> QueryFailure {
    QueryFailure(StatusCode::SERVICE_UNAVAILABLE, cause)
}

fn bad_request(cause: impl ToString) -> QueryFailure {
    QueryFailure(StatusCode::BAD_REQUEST, cause.to_string())
}
