//! This member's link to one peer: the peer's URLs, whether it answers, and the ways to send to it. A message
//! goes into an open stream if there is one, and otherwise into a POST. Sending never waits.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Instant;

use http::header::CONTENT_TYPE;
use http::{HeaderValue, Method, Request, Response, StatusCode};
use parking_lot::Mutex;
use prost::Message as _;
use retcd_config::Url;
use retcd_formats::MemberId;
use retcd_formats::raftpb::{Message, MessageType};
use retcd_net::Body;
use retcd_telemetry::metrics::{IntCounter, peers as metrics};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::local::{CLUSTER_ID, WRONG_CLUSTER, text};
use crate::outbound::{OfferOutcome, OutboundStream};
use crate::throttle::Throttle;
use crate::{LocalPeer, StreamKind};

/// A bound on the memory of messages that wait for a POST or are in one. Each counts for at least 1/64 of it.
const POSTED_BYTES_MAX: usize = 32 << 20;
const POSTS_AT_ONCE: usize = 4;
const EXPLANATION_BYTES_MAX: usize = 4096;

pub(crate) struct PeerLink {
    pub id: MemberId,
    pub local: Arc<LocalPeer>,
    /// The peer's URLs. The first is the one to try next.
    urls: Mutex<VecDeque<Url>>,
    outbound_streams: [OutboundStream; 2],
    /// Has a permit for each byte of [`POSTED_BYTES_MAX`].
    post_memory: Arc<Semaphore>,
    /// Has a permit for each POST that may be under way.
    post_slots: Semaphore,
    health: Mutex<PeerHealth>,
    /// Limits the log lines about a cluster id mismatch. etcd words them differently for a stream and for a
    /// POST, so each has its own throttle.
    stream_mismatches: Throttle,
    post_mismatches: Throttle,
    closed: CancellationToken,
    pub bytes_sent: IntCounter,
    pub bytes_received: IntCounter,
}

#[derive(Default)]
struct PeerHealth {
    active_since: Option<Instant>,
    /// A peer that stays down is logged once, and again only if the cause changes.
    last_logged_cause: String,
}

impl PeerLink {
    pub fn new(id: MemberId, local: Arc<LocalPeer>) -> PeerLink {
        PeerLink {
            id,
            local,
            urls: Mutex::default(),
            outbound_streams: StreamKind::ALL.map(OutboundStream::new),
            post_memory: Arc::new(Semaphore::new(POSTED_BYTES_MAX)),
            post_slots: Semaphore::new(POSTS_AT_ONCE),
            health: Mutex::default(),
            stream_mismatches: Throttle::new(),
            post_mismatches: Throttle::new(),
            closed: CancellationToken::new(),
            bytes_sent: metrics::BYTES_SENT.with_label_values(&[id.to_string()]),
            bytes_received: metrics::BYTES_RECEIVED.with_label_values(&[id.to_string()]),
        }
    }

    /// Replaces the peer's URLs, and returns whether they have changed.
    pub fn set_urls(&self, urls: &[String]) -> bool {
        let new: VecDeque<Url> = urls.iter().filter_map(|url| url.parse().ok()).collect();
        let mut old = self.urls.lock();
        let has_changed = new.len() != old.len() || new.iter().any(|url| !old.contains(url));
        if has_changed {
            *old = new;
        }
        has_changed
    }

    /// Opens the stream that the peer has asked for, in place of any earlier one, and returns its body.
    pub fn open_outbound(&self, kind: StreamKind) -> Body {
        self.close_outbound(kind);
        tracing::info!(
            "stream-writer-type" = kind.name(),
            "local-member-id" = %self.local.member,
            "remote-peer-id" = %self.id,
            "established TCP streaming connection with remote peer"
        );
        self.outbound(kind).open()
    }

    fn close_outbound(&self, kind: StreamKind) {
        if self.outbound(kind).is_open() {
            tracing::warn!("stream-writer-type" = kind.name(), "remote-peer-id" = %self.id, "closed TCP streaming connection with remote peer");
        }
        self.outbound(kind).close();
    }

    fn outbound(&self, kind: StreamKind) -> &OutboundStream {
        &self.outbound_streams[kind as usize]
    }

    /// Queues a message without waiting. Returns false if it was dropped.
    pub fn send(self: &Arc<Self>, message: &Message) -> bool {
        let kinds: &[StreamKind] = if message.r#type() == MessageType::MsgApp {
            &[StreamKind::Appends, StreamKind::General]
        } else {
            &[StreamKind::General]
        };
        for &kind in kinds {
            match self.outbound(kind).offer(message) {
                OfferOutcome::Taken { bytes } => {
                    self.bytes_sent.inc_by(bytes as u64);
                    return true;
                }
                OfferOutcome::Full => return false,
                OfferOutcome::NotConnected => {}
            }
        }
        let charge = message.encoded_len().clamp(POSTED_BYTES_MAX / 64, POSTED_BYTES_MAX);
        let Ok(room) = Arc::clone(&self.post_memory).try_acquire_many_owned(charge as u32) else {
            return false;
        };
        self.spawn(Arc::clone(self).post(message.encode_to_vec(), room));
        true
    }

    /// Runs `work` until the link closes.
    pub fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(self.closed.child_token().run_until_cancelled_owned(work));
    }

    pub fn close(&self) {
        self.closed.cancel();
        for kind in StreamKind::ALL {
            self.close_outbound(kind);
        }
        tracing::info!("remote-peer-id" = %self.id, "stopped remote peer");
        _ = metrics::ACTIVE.remove_label_values(&self.metric_labels());
    }

    /// Sends to one of the peer's URLs, and moves on to the next if that fails. Any answer but a
    /// success is an error that says what the peer objects to.
    pub async fn exchange(&self, request: Request<Body>) -> io::Result<Response<Body>> {
        let url =
            self.urls.lock().front().cloned().ok_or_else(|| io::Error::other("it has no valid peer URL"))?;
        // Rotate before the wait, so that the next URL is tried even if the caller drops this future.
        self.urls.lock().rotate_left(1);
        let with_url = |error: io::Error| io::Error::other(format!("{url}: {error}"));
        let is_post = request.method() == Method::POST;
        let response = self.local.client.send(&url, request).await.map_err(with_url)?;
        if !response.status().is_success() {
            return Err(with_url(self.explain(response, is_post).await));
        }
        // This URL works, so it is tried first next time.
        let mut urls = self.urls.lock();
        let at = urls.iter().position(|known| *known == url);
        urls.rotate_left(at.unwrap_or(0));
        Ok(response)
    }

    pub fn active_since(&self) -> Option<Instant> {
        self.health.lock().active_since
    }

    pub fn mark_active(&self) {
        let mut health = self.health.lock();
        if health.active_since.is_none() {
            *health = PeerHealth { active_since: Some(Instant::now()), last_logged_cause: String::new() };
            metrics::ACTIVE.with_label_values(&self.metric_labels()).set(1);
            tracing::info!("peer-id" = %self.id, "peer became active");
        }
    }

    pub fn mark_inactive(&self, cause: &dyn std::fmt::Display) {
        let mut health = self.health.lock();
        let cause = cause.to_string();
        if health.active_since.take().is_some() {
            metrics::ACTIVE.with_label_values(&self.metric_labels()).set(0);
            metrics::DISCONNECTIONS.with_label_values(&self.metric_labels()).inc();
        }
        // With several URLs the causes would alternate, so a change is logged only for a peer that has one.
        if health.last_logged_cause.is_empty()
            || (health.last_logged_cause != cause && self.urls.lock().len() == 1)
        {
            tracing::warn!("peer-id" = %self.id, error = cause, "peer became inactive (message send to peer failed)");
            health.last_logged_cause = cause;
        }
    }

    pub fn report_dropped(&self) {
        metrics::SEND_FAILURES.with_label_values(&[self.id.to_string()]).inc();
        self.local.host.report_unreachable(self.id);
    }

    async fn post(self: Arc<Self>, message: Vec<u8>, _room: OwnedSemaphorePermit) {
        let _turn = self.post_slots.acquire().await;
        let bytes = message.len();
        let mut request = self.local.request(Method::POST, "/raft", message.into());
        request.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/protobuf"));
        let outcome = timeout(self.local.read_timeout, self.exchange(request)).await;
        match outcome.map_err(io::Error::from).flatten() {
            Ok(_) => {
                self.bytes_sent.inc_by(bytes as u64);
                self.mark_active();
            }
            Err(error) => {
                self.mark_inactive(&error);
                self.report_dropped();
            }
        }
    }

    /// Turns a peer's error response into an error. If the peer says that this member has been removed, that
    /// is reported to the host.
    async fn explain(&self, response: Response<Body>, is_post: bool) -> io::Error {
        let (head, body) = response.into_parts();
        let body = body.collect(EXPLANATION_BYTES_MAX).await.unwrap_or_default();
        let said = String::from_utf8_lossy(&body);
        let theirs = text(&head.headers, CLUSTER_ID);
        // A proxy or another program on that port may answer 403 or 410 too, so the cluster id must match.
        let is_our_cluster = theirs == self.local.cluster.to_string();
        if is_our_cluster && [StatusCode::GONE, StatusCode::FORBIDDEN].contains(&head.status) {
            self.local.host.report_own_removal();
        }
        let (mismatches, by) =
            if is_post { (&self.post_mismatches, "") } else { (&self.stream_mismatches, " by remote peer") };
        if said.trim_end() == WRONG_CLUSTER && mismatches.try_acquire() {
            // Scripts wait for exactly this `error`.
            tracing::warn!(
                "remote-peer-id" = %self.id,
                "remote-peer-cluster-id" = theirs,
                "local-member-id" = %self.local.member,
                "local-member-cluster-id" = %self.local.cluster,
                error = WRONG_CLUSTER,
                "request sent was ignored{by} due to cluster ID mismatch"
            );
        }
        io::Error::other(match said.trim_end() {
            WRONG_CLUSTER => format!(
                "{WRONG_CLUSTER}: it belongs to cluster {theirs}, and this member to {}; one of the two was \
                 founded with another --initial-cluster or token, and must be emptied and added again",
                self.local.cluster
            ),
            said => format!("it answered {}: {said}", head.status),
        })
    }

    /// The labels of the metrics about this link: the local id and the peer's.
    fn metric_labels(&self) -> [String; 2] {
        [self.local.member.to_string(), self.id.to_string()]
    }
}
