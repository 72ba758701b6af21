//! Serves the paths under `/raft` of the peer listener: streams, single messages, snapshots and probes. All
//! but probes are refused unless the caller is of this cluster and has a compatible version.

use std::io;
use std::time::Instant;

use http::{HeaderMap, Method, Request, Response, StatusCode};
use retcd_formats::MemberId;
use retcd_formats::raftpb::Message;
use retcd_net::{Body, respond};
use retcd_telemetry::metrics::{InFlight, peers as metrics};
use tokio::time::timeout;

use crate::codec::{MESSAGE_BYTES_MAX, decode_message};
use crate::local::{CLUSTER_ID, PEER_URLS, RAFT_TO, SERVER_FROM, text};
use crate::reader::without_snapshot;
use crate::throttle::Throttle;
use crate::{PeerTransport, StreamKind, WRONG_CLUSTER, probe, snapshot};

const REMOVED: &str = "the member has been permanently removed from the cluster";

impl PeerTransport {
    pub async fn handle(&self, request: Request<Body>) -> Response<Body> {
        let (head, body) = request.into_parts();
        let path = head.uri.path();
        let stream =
            StreamKind::ALL.into_iter().find_map(|kind| Some((kind, path.strip_prefix(kind.path())?)));
        let mut response = match (path, stream) {
            (probe::PATH, _) => probe::answer(),
            (_, Some(_)) if head.method != Method::GET => respond::only_allows("GET"),
            ("/raft" | snapshot::PATH, _) if head.method != Method::POST => respond::only_allows("POST"),
            (_, Some(_)) | ("/raft" | snapshot::PATH, _) => match (self.admit(&head.headers), stream) {
                (Err(refusal_reason), _) => respond::error(StatusCode::PRECONDITION_FAILED, refusal_reason),
                (Ok(_), Some((kind, caller))) => self.open_stream(kind, caller, &head.headers),
                (Ok(sender), None) => self.take_post(sender, path == snapshot::PATH, body).await,
            },
            _ => respond::not_found(),
        };
        self.local.add_identity_headers(response.headers_mut());
        response
    }

    /// Checks a request's cluster id and version, and returns its sender. A sender that is not yet known gets
    /// a link, so that it can be answered.
    fn admit(&self, headers: &HeaderMap) -> Result<MemberId, &'static str> {
        static REFUSALS: Throttle = Throttle::new();
        let sender = text(headers, SERVER_FROM).parse().unwrap_or_default();
        let Some(refusal_reason) = self.local.refusal_reason(headers) else {
            if sender != MemberId::default() && !self.local.host.is_removed(sender) {
                self.add_remote(sender, text(headers, PEER_URLS));
            }
            return Ok(sender);
        };
        if REFUSALS.try_acquire() {
            // Scripts take a field `error` with the mismatch to mean that this member is the one that is refused.
            let message = if refusal_reason == WRONG_CLUSTER {
                "request cluster ID mismatch"
            } else {
                "failed to check version compatibility"
            };
            tracing::warn!(
                "remote-peer-id" = %sender,
                "remote-peer-urls" = text(headers, PEER_URLS),
                "remote-peer-cluster-id" = text(headers, CLUSTER_ID),
                "local-member-cluster-id" = %self.local.cluster,
                advice = "stop that peer, or empty its data dir and add it to this cluster",
                "{message}"
            );
        }
        Err(refusal_reason)
    }

    fn open_stream(&self, kind: StreamKind, caller: &str, headers: &HeaderMap) -> Response<Body> {
        static REMOVED_CALLERS: Throttle = Throttle::new();
        static UNKNOWN_CALLERS: Throttle = Throttle::new();
        static MISTAKEN_CALLERS: Throttle = Throttle::new();
        let caller: MemberId = caller.parse().unwrap_or_default();
        let own = self.local.member;
        // The caller shuts down on a 410, so an id that is merely unknown must not get one.
        if self.local.host.is_removed(caller) {
            if REMOVED_CALLERS.try_acquire() {
                tracing::warn!("local-member-id" = %own, "remote-peer-id-from" = %caller, "rejected stream from remote peer because it was removed");
            }
            return respond::error(StatusCode::GONE, REMOVED);
        }
        let Some(link) = self.member_link(caller) else {
            if UNKNOWN_CALLERS.try_acquire() {
                tracing::warn!("local-member-id" = %own, "remote-peer-id-from" = %caller, "failed to find remote peer in cluster");
            }
            return respond::error(StatusCode::NOT_FOUND, "error sender not found");
        };
        let wanted = text(headers, RAFT_TO);
        if wanted != own.to_string() {
            if MISTAKEN_CALLERS.try_acquire() {
                tracing::warn!("local-member-id" = %own, "remote-peer-id-header" = wanted, "remote-peer-id-from" = %caller, "ignored streaming request; ID mismatch");
            }
            return respond::error(StatusCode::PRECONDITION_FAILED, "to field mismatch");
        }
        Response::new(link.open_outbound(kind))
    }

    /// Receives one posted message, with a snapshot's db if `has_db` is set, and hands it to the host.
    async fn take_post(&self, sender: MemberId, has_db: bool, body: Body) -> Response<Body> {
        static REMOVED_SENDERS: Throttle = Throttle::new();
        if self.local.host.is_removed(sender) {
            if REMOVED_SENDERS.try_acquire() {
                tracing::warn!("removed-member-id" = %sender, "rejected Raft message from removed member");
            }
            return respond::error(StatusCode::FORBIDDEN, REMOVED);
        }
        // Only known ids become labels, or any caller could add series without end.
        let link = self.link(sender);
        let start = Instant::now();
        let from = [link.as_ref().map_or(MemberId::default(), |link| link.id).to_string()];
        let received = if has_db {
            let _receiving = InFlight::new(metrics::SNAPSHOTS_RECEIVING.with_label_values(&from));
            snapshot::receive(&self.local, body).await
        } else {
            self.read_message(body).await
        };
        match received {
            Ok(message) => {
                if has_db {
                    metrics::SNAPSHOTS_RECEIVED.with_label_values(&from).inc();
                    metrics::SNAPSHOT_RECEIVE_SECONDS
                        .with_label_values(&from)
                        .observe(start.elapsed().as_secs_f64());
                    tracing::info!("remote-snapshot-sender-id" = %sender, "incoming-snapshot-index" = snapshot::index_of(&message).0, "download-took" = ?start.elapsed(), "received and saved database snapshot");
                }
                if let Some(link) = link {
                    link.bytes_received.inc_by(prost::Message::encoded_len(&message) as u64);
                }
                self.local.host.receive(vec![message]);
                respond::empty(StatusCode::NO_CONTENT)
            }
            Err(error) => {
                let failures =
                    if has_db { &metrics::SNAPSHOT_RECEIVE_FAILURES } else { &metrics::RECEIVE_FAILURES };
                failures.with_label_values(&from).inc();
                let what = if has_db { "snapshot" } else { "message" };
                tracing::warn!(%sender, %error, "refused a peer's {what}");
                respond::error(StatusCode::BAD_REQUEST, format_args!("cannot take this {what}: {error}"))
            }
        }
    }

    async fn read_message(&self, body: Body) -> io::Result<Message> {
        let bytes = timeout(self.local.read_timeout, body.collect(MESSAGE_BYTES_MAX)).await??;
        let message = decode_message("its body", bytes).map_err(io::Error::other)?;
        if message.to() != self.local.member.0 {
            tracing::warn!("mismatch-member-id" = %MemberId(message.to()), "rejected Raft message to mismatch member");
            return Err(io::Error::other(format!("it is for member {}", MemberId(message.to()))));
        }
        without_snapshot(message)
    }
}
