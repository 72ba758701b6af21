//! Fetches a peer's db into a file: from the peer port of a retcd member, or by the Snapshot call from any
//! other.
//!
//! Each wait for bytes has a time limit. The file is written on blocking threads, a piece at a time, and is
//! accepted only with the right SHA-256.

use std::fmt::Display;
use std::path::PathBuf;

use retcd_client::pb::SnapshotResponse;
use retcd_client::{Answers, Client};
use retcd_config::Url;
use retcd_core::Identity;
use retcd_formats::{ClusterId, LogIndex, Member, MemberId};
use retcd_net::Body;
use retcd_peer::PeerClient;
use retcd_peer::healing::{DbRequest, PeerDb};
use retcd_snap::IncomingBackup;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::{DbRequestTokens, PIECE_BYTES, TRANSFER_TIMEOUT};
use crate::cluster_client::ClusterClient;

/// A Snapshot call that has begun, with the client that keeps its connection open.
pub(super) struct SnapshotCall {
    pieces: Answers<SnapshotResponse>,
    _client: Client,
}

/// Returns `None` if the peer does not give its db there.
pub(super) async fn ask_at_peer_port(
    queries: &PeerClient,
    tokens: &DbRequestTokens,
    own: Identity,
    peer: &Member,
    index_min: LogIndex,
) -> Result<Option<PeerDb>, String> {
    let token = tokens.issue(peer.id)?;
    let request = DbRequest { requester: own.member, token: token.text.clone(), index_min: index_min.0 };
    let patient = queries.with_timeout(TRANSFER_TIMEOUT);
    patient.db(&peer.peer_urls, own.cluster, &request).await.map_err(|error| error.to_string())
}

/// Begins the Snapshot call at the first of the peer's client URLs at which that succeeds.
pub(super) async fn ask_at_client_port(
    cluster_client: &ClusterClient,
    cluster: ClusterId,
    peer: &Member,
) -> Result<SnapshotCall, String> {
    let mut urls = peer.attributes.client_urls.clone();
    if urls.is_empty() {
        return Err("it has no client URL".to_owned());
    }
    // A password may be sent, so the URLs with TLS come first.
    urls.sort_by_key(|url| !url.parse::<Url>().is_ok_and(|url| url.is_tls()));
    let mut causes = Vec::new();
    for url in &urls {
        match begin_snapshot(cluster_client, url, cluster, peer.id).await {
            Ok(call) => return Ok(call),
            Err(cause) => causes.push(format!("at {}: {cause}", url.escape_debug())),
        }
    }
    Err(causes.join("; "))
}

/// The client gets this one URL, so that the member which gives its status is the one that sends its db. An
/// advertised URL may lead to another member, as `localhost` does.
async fn begin_snapshot(
    cluster_client: &ClusterClient,
    url: &str,
    cluster: ClusterId,
    source: MemberId,
) -> Result<SnapshotCall, String> {
    let only_url = [url.to_owned()];
    let client = cluster_client.connect(&only_url).await?.with_timeout(TRANSFER_TIMEOUT);
    let status = client.status().await.map_err(|error| explain(&error))?;
    let header = status.header.unwrap_or_default();
    let answering_member = MemberId(header.member_id);
    let answering_cluster = ClusterId(header.cluster_id);
    if answering_member != source || answering_cluster != cluster {
        return Err(format!(
            "member {answering_member} of cluster {answering_cluster} answers there; correct the peer's \
             --advertise-client-urls"
        ));
    }
    let pieces = client.snapshot().await.map_err(|error| explain(&error))?;
    Ok(SnapshotCall { pieces, _client: client })
}

fn explain(error: &retcd_client::Error) -> String {
    match error {
        // In the maintenance calls, older releases of etcd return their auth store's errors untranslated.
        retcd_client::Error::Rpc(status) if status.message().starts_with("auth: ") => {
            format!("{error}; auth is on, so give --root-login-file a user who has the root role")
        }
        _ => ClusterClient::explain(error),
    }
}

pub(super) async fn save_body(mut body: Body, incoming: IncomingBackup) -> Result<PathBuf, String> {
    let mut writer = BackupWriter { incoming, unwritten: Vec::new() };
    while let Some(chunk) = in_time(body.chunk()).await? {
        writer = writer.append(&chunk).await?;
    }
    writer.finish().await
}

pub(super) async fn save_snapshot(
    mut call: SnapshotCall,
    incoming: IncomingBackup,
) -> Result<PathBuf, String> {
    let mut writer = BackupWriter { incoming, unwritten: Vec::new() };
    while let Some(piece) = in_time(call.pieces.message()).await? {
        writer = writer.append(&piece.blob).await?;
    }
    writer.finish().await
}

async fn in_time<T, E: Display>(next: impl Future<Output = Result<T, E>>) -> Result<T, String> {
    match timeout(TRANSFER_TIMEOUT, next).await {
        Ok(outcome) => outcome.map_err(|error| format!("the transfer broke off: {error}")),
        Err(_elapsed) => Err(format!("it has sent nothing for {TRANSFER_TIMEOUT:?}")),
    }
}

/// Gathers what arrives into pieces that are worth a turn on a blocking thread. It moves to that thread and
/// back.
struct BackupWriter {
    incoming: IncomingBackup,
    unwritten: Vec<u8>,
}

impl BackupWriter {
    async fn append(mut self, bytes: &[u8]) -> Result<BackupWriter, String> {
        self.unwritten.extend_from_slice(bytes);
        if self.unwritten.len() < PIECE_BYTES {
            return Ok(self);
        }
        spawn_blocking(move || self.write_out()).await.map_err(|error| error.to_string())?
    }

    async fn finish(self) -> Result<PathBuf, String> {
        let finish = move || self.write_out()?.incoming.finish().map_err(|error| error.to_string());
        spawn_blocking(finish).await.map_err(|error| error.to_string())?
    }

    fn write_out(mut self) -> Result<BackupWriter, String> {
        self.incoming.write(&self.unwritten).map_err(|error| error.to_string())?;
        self.unwritten.clear();
        Ok(self)
    }
}
