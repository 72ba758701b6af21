//! The routes of the peer port. Raft's own paths go to the transport, and the rest are the queries that other
//! members make through [`retcd_peer::PeerClient`].

use std::sync::Arc;

use http::header::AUTHORIZATION;
use http::{HeaderValue, Request, Response, StatusCode};
use prost::Message;
use retcd_formats::etcdserverpb::{LeaseKeepAliveRequest, LeaseKeepAliveResponse};
use retcd_formats::leasepb::{LeaseInternalRequest, LeaseInternalResponse};
use retcd_formats::{LeaseId, MemberId, Refusal, go_json};
use retcd_net::{Body, Handler, Remote, respond};
use retcd_peer::queries::{self, AtRevision, PeerHash};
use retcd_peer::{CLUSTER_ID, WRONG_CLUSTER};
use serde::Serialize;
use tokio::runtime::Handle;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use crate::api::{ClusterService, LeaseService, hash_kv};
use crate::auth::CallCredentials;
use crate::grpc::CallError;
use crate::runtime::MemberHandle;

const QUERY_BYTES_MAX: usize = 64 << 10;

#[derive(Clone)]
pub struct PeerRoutes {
    pub handle: MemberHandle,
    pub leases: LeaseService,
    pub members: Arc<ClusterService>,
    /// Where queries are answered. The port itself is served on Raft's thread, whose heartbeats must not
    /// wait while, say, all the keys of a lease are listed.
    pub query_runtime: Handle,
}

/// The HTTP status and the text with which a query fails. etcd's members may match on the text.
struct QueryFailure(StatusCode, String);

impl Handler for PeerRoutes {
    async fn handle(&self, request: Request<Body>, remote: &Remote) -> Response<Body> {
        if request.uri().path().starts_with("/raft") {
            if request.headers().get(CLUSTER_ID).is_some_and(|id| *id == self.cluster_id()) {
                remote.connection_permit.keep();
            }
            return self.handle.transport.handle(request).await;
        }
        let routes = self.clone();
        let task =
            AbortOnDropHandle::new(self.query_runtime.spawn(async move { routes.answer(request).await }));
        let answer = match timeout(self.handle.request_timeout(), task).await {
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
            _ if learner.is_some() => "POST",
            _ => return Ok(respond::not_found()),
        };
        if request.method() != method {
            return Ok(respond::only_allows(method));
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
        let AtRevision { revision } =
            go_json::parse("the request", &body(request).await?).map_err(bad_request)?;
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

async fn protobuf<M: Message + Default>(request: Request<Body>) -> Result<M, QueryFailure> {
    retcd_formats::decode("the request", body(request).await?).map_err(bad_request)
}

async fn body(request: Request<Body>) -> Result<bytes::Bytes, QueryFailure> {
    request.into_body().collect(QUERY_BYTES_MAX).await.map_err(|error| match error.kind() {
        std::io::ErrorKind::FileTooLarge => QueryFailure(StatusCode::PAYLOAD_TOO_LARGE, error.to_string()),
        _ => bad_request(error),
    })
}

fn bad_request(cause: impl ToString) -> QueryFailure {
    QueryFailure(StatusCode::BAD_REQUEST, cause.to_string())
}
