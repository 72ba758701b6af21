//! The requests by which a retcd member compares itself with a peer, and fetches its db. They are our own:
//! etcd and retcd 0.1 answer them with 404.
//!
//! A peer port may be open to anyone, so a db is never given just for the asking. The requester names itself
//! and sends a random token. The source calls that member at its registered peer URLs, and has the token
//! confirmed.

use std::io;

use http::{HeaderName, HeaderValue, Request, Response, StatusCode};
use retcd_formats::{ClusterId, MemberId, Refusal, Revision, go_json};
use retcd_net::{Body, respond};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use crate::local::{CLUSTER_ID, text, value};
use crate::queries::{AtRevision, FUTURE_REVISION, PeerResponse};
use crate::{PeerClient, QueryError};

/// What all these paths begin with. Each takes a POST of JSON that names the cluster in its header.
pub const PREFIX: &str = "/retcd/";
/// Takes an [`AtRevision`], and gives a [`DigestAnswer`].
pub const DIGEST: &str = "/retcd/digest";
/// Takes a [`DbRequest`], and gives a [`PeerDb`].
pub const DB: &str = "/retcd/db";
/// Takes a [`DbConfirmation`], and gives `true` or `false`.
pub const CONFIRM_DB: &str = "/retcd/db/confirm";

const VOUCHED_FOR: HeaderName = HeaderName::from_static("x-retcd-vouched-for");

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DigestAnswer {
    /// The peer's newest revision.
    pub revision: Revision,
    pub keys_hash: u32,
    pub compact_revision: Revision,
    pub accounts_hash: u32,
    pub leases_hash: u32,
}

#[derive(Serialize, Deserialize)]
pub struct DbRequest {
    pub requester: MemberId,
    pub token: String,
    /// The entry that the db must have applied.
    pub index_min: u64,
}

/// The source's question whether a member has really sent it a request with this token.
#[derive(Serialize, Deserialize)]
pub struct DbConfirmation {
    pub source: MemberId,
    pub token: String,
}

/// A db on its way to a peer.
pub struct PeerDb {
    /// The db, followed by its SHA-256.
    pub backup: Body,
    /// Whether the source verifies every page against checksums that it has confirmed.
    pub is_vouched_for: bool,
}

impl PeerDb {
    pub fn into_response(self) -> Response<Body> {
        let mut response = respond::ok("application/octet-stream", self.backup);
        let is_vouched_for = if self.is_vouched_for { "true" } else { "false" };
        response.headers_mut().insert(VOUCHED_FOR, HeaderValue::from_static(is_vouched_for));
        response
    }
}

impl PeerClient {
    /// Asks for a peer's hashes, which it makes after it has caught up. Returns `None` if it lacks the path.
    pub async fn digest(
        &self,
        urls: &[String],
        cluster: ClusterId,
        revision: Revision,
    ) -> Result<Option<DigestAnswer>, QueryError> {
        let answer = self.ask(urls, || post(DIGEST, cluster, &AtRevision { revision })).await?;
        if answer.status == StatusCode::NOT_FOUND {
            return Ok(None);
        }
        answer.refuse_if(StatusCode::BAD_REQUEST, FUTURE_REVISION, Refusal::FutureRevision)?;
        answer.json().map(Some)
    }

    /// Asks for a peer's db. Returns `None` if it lacks the path. The timeout ends where the backup begins.
    pub async fn db(
        &self,
        urls: &[String],
        cluster: ClusterId,
        request: &DbRequest,
    ) -> io::Result<Option<PeerDb>> {
        let mut failure = io::Error::other("it has no peer URL");
        for url in urls {
            let sent = timeout(self.timeout, self.send(url, post(DB, cluster, request))).await;
            match sent.map_err(io::Error::from).flatten() {
                Ok(response) => return timeout(self.timeout, db_in(response)).await?,
                Err(error) => failure = io::Error::other(format!("{url}: {error}")),
            }
        }
        Err(failure)
    }

    /// Returns whether the member at these URLs says that a request for this member's db is its own.
    pub async fn confirm_db(
        &self,
        urls: &[String],
        cluster: ClusterId,
        confirmation: &DbConfirmation,
    ) -> Result<bool, QueryError> {
        self.ask(urls, || post(CONFIRM_DB, cluster, confirmation)).await?.json()
    }
}

fn post(path: &str, cluster: ClusterId, question: &impl Serialize) -> http::Result<Request<Body>> {
    Request::post(path).header(CLUSTER_ID, value(cluster)).body(go_json::to_string(question).into())
}

async fn db_in(response: Response<Body>) -> io::Result<Option<PeerDb>> {
    let status = response.status();
    if status == StatusCode::NOT_FOUND {
        return Ok(None);
    }
    if status != StatusCode::OK {
        return Err(PeerResponse::read(response).await?.failure());
    }
    let is_vouched_for = text(response.headers(), VOUCHED_FOR) == "true";
    Ok(Some(PeerDb { backup: response.into_body(), is_vouched_for }))
}
