//! The requests that members send each other besides Raft's: for members, versions, hashes, leases and
//! promotions. The paths and the types of the responses are public, so that the serving side can share them.

use std::io;
use std::time::Duration;

use bytes::Bytes;
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue, Request, Response, StatusCode};
use prost::Message;
use retcd_config::Url;
use retcd_formats::etcdserverpb::{
    LeaseKeepAliveRequest, LeaseKeepAliveResponse, LeaseTimeToLiveRequest, LeaseTimeToLiveResponse,
};
use retcd_formats::leasepb::{LeaseInternalRequest, LeaseInternalResponse};
use retcd_formats::{ClusterId, LeaseId, Member, MemberId, Refusal, Revision, go_json};
use retcd_net::{Body, HttpClient};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::local::{CLUSTER_ID, RETCD_VERSION, text, value};

pub const MEMBERS: &str = "/members";
pub const PROMOTE: &str = "/members/promote/";
pub const HASH_KV: &str = "/members/hashkv";
pub const VERSION: &str = "/version";
pub const DOWNGRADE: &str = "/downgrade/enabled";
pub const RENEW: &str = "/leases";
pub const TIME_TO_LIVE: &str = "/leases/internal";

pub const PROTOBUF: &str = "application/protobuf";
/// How a leader words [`Refusal::MemberNotLearner`] to a peer.
pub const NOT_A_LEARNER: &str = "membership: can only promote a learner member";
/// What a peer's answer contains if it refuses with [`Refusal::FutureRevision`].
pub(crate) const FUTURE_REVISION: &str = "is a future revision";
/// The limit on a response. The largest is the one that lists a lease's keys.
const ANSWER_BYTES_MAX: usize = 256 << 20;

#[derive(Debug, thiserror::Error)]
pub enum QueryError {
    /// The peer has refused the request. Asking elsewhere or again would not help.
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error(transparent)]
    Unanswered(#[from] io::Error),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Versions {
    pub etcdserver: String,
    /// `not_decided` in a new cluster.
    pub etcdcluster: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub storage: Option<String>,
    /// The peer's own version, if it is retcd. That comes in a header.
    #[serde(skip)]
    pub retcd: Option<String>,
}

/// The question to [`HASH_KV`], and the header of its answer.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct AtRevision {
    pub revision: Revision,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct PeerHash {
    pub header: AtRevision,
    pub hash: u32,
    pub compact_revision: Revision,
    pub hash_revision: Revision,
}

/// The client for these requests. Each method tries a peer's URLs in turn.
#[derive(Clone)]
pub struct PeerClient {
    client: HttpClient,
    pub(crate) timeout: Duration,
}

pub(crate) struct PeerResponse {
    pub status: StatusCode,
    headers: HeaderMap,
    body: Bytes,
}

impl PeerClient {
    /// `timeout` applies to each URL separately.
    pub fn new(client: HttpClient, timeout: Duration) -> PeerClient {
        PeerClient { client, timeout }
    }

    /// The same client with another timeout, for requests that take longer.
    pub fn with_timeout(&self, timeout: Duration) -> PeerClient {
        PeerClient { client: self.client.clone(), timeout }
    }

    pub async fn members(&self, urls: &[String]) -> Result<(ClusterId, Vec<Member>), QueryError> {
        let answer = self.ask(urls, || Request::get(MEMBERS).body(Body::default())).await?;
        let members = answer.json()?;
        let id = u64::from_str_radix(text(&answer.headers, CLUSTER_ID), 16);
        Ok((ClusterId(id.map_err(|_| io::Error::other("its answer names no cluster id"))?), members))
    }

    pub async fn versions(&self, urls: &[String]) -> Result<Versions, QueryError> {
        let answer = self.ask(urls, || Request::get(VERSION).body(Body::default())).await?;
        let retcd =
            Some(text(&answer.headers, RETCD_VERSION).to_owned()).filter(|version| !version.is_empty());
        Ok(Versions { retcd, ..answer.json()? })
    }

    pub async fn is_downgrading(&self, urls: &[String]) -> Result<bool, QueryError> {
        self.ask(urls, || Request::get(DOWNGRADE).body(Body::default())).await?.json()
    }

    pub async fn hash_kv(
        &self,
        urls: &[String],
        cluster: ClusterId,
        revision: Revision,
    ) -> Result<PeerHash, QueryError> {
        let question = go_json::to_string(&AtRevision { revision });
        let request =
            || Request::get(HASH_KV).header(CLUSTER_ID, value(cluster)).body(question.clone().into());
        let answer = self.ask(urls, request).await?;
        answer.refuse_if(StatusCode::BAD_REQUEST, "revision has been compacted", Refusal::Compacted)?;
        answer.refuse_if(StatusCode::BAD_REQUEST, FUTURE_REVISION, Refusal::FutureRevision)?;
        answer.json()
    }

    /// Renews a lease at the leader, and returns its TTL.
    pub async fn renew(&self, leader: &[String], lease: LeaseId) -> Result<i64, QueryError> {
        let renewed: LeaseKeepAliveResponse =
            self.ask_of_lease(leader, RENEW, LeaseKeepAliveRequest { id: lease.0 }).await?;
        Ok(renewed.ttl)
    }

    pub async fn time_to_live(
        &self,
        leader: &[String],
        request: LeaseTimeToLiveRequest,
    ) -> Result<LeaseTimeToLiveResponse, QueryError> {
        let answer: LeaseInternalResponse =
            self.ask_of_lease(leader, TIME_TO_LIVE, LeaseInternalRequest { request: Some(request) }).await?;
        Ok(answer.response.ok_or_else(|| io::Error::other("its answer is empty"))?)
    }

    /// Asks the leader to promote a learner, and returns the members after the change.
    pub async fn promote(
        &self,
        leader: &[String],
        learner: MemberId,
        token: Option<&HeaderValue>,
    ) -> Result<Vec<Member>, QueryError> {
        let request = || {
            let mut request = Request::post(format!("{PROMOTE}{}", learner.0));
            if let Some(token) = token {
                request = request.header(AUTHORIZATION, token);
            }
            request.body(Body::default())
        };
        let answer = self.ask(leader, request).await?;
        answer.refuse_if(StatusCode::PRECONDITION_FAILED, "in sync with leader", Refusal::LearnerNotReady)?;
        answer.refuse_if(StatusCode::PRECONDITION_FAILED, NOT_A_LEARNER, Refusal::MemberNotLearner)?;
        answer.refuse_if(StatusCode::NOT_FOUND, "ID not found", Refusal::MemberNotFound)?;
        for refusal in [Refusal::UserEmpty, Refusal::InvalidAuthToken, Refusal::PermissionDenied] {
            answer.refuse_if(StatusCode::INTERNAL_SERVER_ERROR, &refusal.to_string(), refusal)?;
        }
        answer.json()
    }

    async fn ask_of_lease<A: Message + Default>(
        &self,
        leader: &[String],
        path: &str,
        question: impl Message,
    ) -> Result<A, QueryError> {
        let request =
            || Request::post(path).header(CONTENT_TYPE, PROTOBUF).body(question.encode_to_vec().into());
        let answer = self.ask(leader, request).await?;
        // Any other 404 must not tell a client that its lease is gone.
        answer.refuse_if(StatusCode::NOT_FOUND, "lease not found", Refusal::LeaseNotFound)?;
        Ok(A::decode(answer.success()?.clone()).map_err(io::Error::other)?)
    }

    /// Returns the first response from any of the URLs, whatever its status, or else the last error.
    pub(crate) async fn ask(
        &self,
        urls: &[String],
        request: impl Fn() -> http::Result<Request<Body>>,
    ) -> io::Result<PeerResponse> {
        let mut outcome = Err(io::Error::other("it has no peer URL"));
        for url in urls {
            let exchange = async {
                let response = self.send(url, request()).await?;
                PeerResponse::read(response).await
            };
            let timed = tokio::time::timeout(self.timeout, exchange).await.map_err(io::Error::from).flatten();
            if let Err(error) = &timed {
                tracing::warn!(address = url, %error, "failed to reach the peer URL");
            }
            outcome = timed.map_err(|error| io::Error::new(error.kind(), format!("{url}: {error}")));
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }

    pub(crate) async fn send(
        &self,
        url: &str,
        request: http::Result<Request<Body>>,
    ) -> io::Result<Response<Body>> {
        let url: Url = url.parse().map_err(io::Error::other)?;
        self.client.send(&url, request.map_err(io::Error::other)?).await
    }
}

impl PeerResponse {
    pub async fn read(response: Response<Body>) -> io::Result<PeerResponse> {
        let (head, body) = response.into_parts();
        Ok(PeerResponse {
            status: head.status,
            headers: head.headers,
            body: body.collect(ANSWER_BYTES_MAX).await?,
        })
    }

    /// Fails with `refusal` if the response has this status and its body contains `phrase`.
    pub fn refuse_if(&self, status: StatusCode, phrase: &str, refusal: Refusal) -> Result<(), Refusal> {
        let matches = self.status == status && String::from_utf8_lossy(&self.body).contains(phrase);
        if matches { Err(refusal) } else { Ok(()) }
    }

    fn success(&self) -> io::Result<&Bytes> {
        if self.status == StatusCode::OK { Ok(&self.body) } else { Err(self.failure()) }
    }

    /// The error for a response whose status is not OK.
    pub fn failure(&self) -> io::Error {
        let said = String::from_utf8_lossy(&self.body[..self.body.len().min(200)]);
        io::Error::other(format!("it answered {}: {}", self.status, said.trim_end()))
    }

    pub fn json<T: DeserializeOwned>(&self) -> Result<T, QueryError> {
        Ok(go_json::parse("its answer", self.success()?).map_err(io::Error::other)?)
    }
}
