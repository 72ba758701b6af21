//! The paths under `/raft` of the peer listener.

use std::io;
use std::time::{Duration, Instant};

use http::{HeaderMap, Method, Request, Response, StatusCode};
use parking_lot::Mutex;
use retcd_formats::MemberId;
use retcd_formats::raftpb::Message;
use retcd_metrics::peers as metrics;
use retcd_net::{Body, respond};
use tokio::time::timeout;

use crate::codec::{MESSAGE_BYTES_MAX, decode_message};
use crate::local::{CLUSTER_ID, PEER_URLS, RAFT_TO, SERVER_FROM, text};
use crate::reader::without_snapshot;
use crate::{StreamKind, Transport, probe, snapshot};

const REMOVED: &str = "the member has been permanently removed from the cluster";
/// A refused peer dials again twenty times a second.
const COMPLAINT_INTERVAL: Duration = Duration::from_secs(5);

impl Transport {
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
                (Err(objection), _) => respond::error(StatusCode::PRECONDITION_FAILED, objection),
                (Ok(_), Some((kind, caller))) => self.open_stream(kind, caller, &head.headers),
                (Ok(sender), None) => self.take_post(sender, path == snapshot::PATH, body).await,
            },
            _ => respond::not_found(),
        };
        self.local.stamp(response.headers_mut());
        response
    }

    fn admit(&self, headers: &HeaderMap) -> Result<MemberId, &'static str> {
        static LAST_COMPLAINT: Mutex<Option<Instant>> = Mutex::new(None);
        let sender = text(headers, SERVER_FROM).parse().unwrap_or_default();
        let Some(objection) = self.local.objection(headers) else {
            if sender != MemberId::default() && !self.local.host.is_removed(sender) {
                self.meet(sender, text(headers, PEER_URLS));
            }
            return Ok(sender);
        };
        let mut last = LAST_COMPLAINT.lock();
        if last.is_none_or(|last| last.elapsed() >= COMPLAINT_INTERVAL) {
            *last = Some(Instant::now());
            tracing::warn!(
                "remote-peer-id" = %sender,
                "remote-peer-urls" = text(headers, PEER_URLS),
                "remote-peer-cluster-id" = text(headers, CLUSTER_ID),
                "local-member-cluster-id" = %self.local.cluster,
                "refused a peer: {objection}; stop it, or empty its data dir and add it to this cluster"
            );
        }
        Err(objection)
    }

    fn open_stream(&self, kind: StreamKind, caller: &str, headers: &HeaderMap) -> Response<Body> {
        let caller = caller.parse().unwrap_or_default();
        // The caller shuts down on a 410, so an id that is merely unknown must not get one.
        if self.local.host.is_removed(caller) {
            return respond::error(StatusCode::GONE, REMOVED);
        }
        match self.member_link(caller) {
            None => respond::error(StatusCode::NOT_FOUND, "error sender not found"),
            Some(_) if text(headers, RAFT_TO) != self.local.member.to_string() => {
                respond::error(StatusCode::PRECONDITION_FAILED, "to field mismatch")
            }
            Some(link) => Response::new(link.outlet(kind).open()),
        }
    }

    async fn take_post(&self, sender: MemberId, has_db: bool, body: Body) -> Response<Body> {
        if self.local.host.is_removed(sender) {
            return respond::error(StatusCode::FORBIDDEN, REMOVED);
        }
        // Only known ids become labels, or any caller could add series without end.
        let (link, start) = (self.link(sender), Instant::now());
        let from = [link.as_ref().map_or(MemberId::default(), |link| link.id).to_string()];
        let received = match has_db {
            true => snapshot::receive(&self.local, body).await,
            false => self.read_message(body).await,
        };
        match received {
            Ok(message) => {
                if has_db {
                    metrics::SNAPSHOTS_RECEIVED.with_label_values(&from).inc();
                    metrics::SNAPSHOT_RECEIVE_SECONDS
                        .with_label_values(&from)
                        .observe(start.elapsed().as_secs_f64());
                    tracing::info!(%sender, took = ?start.elapsed(), "received and saved database snapshot");
                }
                link.inspect(|link| link.bytes_received.inc_by(prost::Message::encoded_len(&message) as u64));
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
            return Err(io::Error::other(format!("it is for member {}", MemberId(message.to()))));
        }
        without_snapshot(message)
    }
}
