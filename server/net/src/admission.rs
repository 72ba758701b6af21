//! A bound on open connections, so that clients can never take the descriptors that the log needs.
//!
//! When all permits are taken, a connection that has not identified itself is evicted to make room for a new
//! one. So idle sockets cannot lock out probes, peers or clients.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::StatusCode;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use retcd_config::Url;
use tokio::io::AsyncWriteExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use crate::connection_permit::{ConnectionPermit, EvictionQueue};
use crate::peeked::Peeked;
use crate::respond;
use crate::socket::Io;

/// How many refused connections are told the reason at a time. Any others are just closed.
const EXPLANATIONS_MAX: usize = 8;
const EXPLANATION_TIME_MAX: Duration = Duration::from_secs(1);
/// How long a connection has to identify itself before it can be evicted. Without this, callers that redial
/// at once would close each other's connections, and a probe's, as fast as they could be accepted.
const GRACE: Duration = Duration::from_millis(20);
/// How long to wait for an evicted connection to close, before another is chosen as well.
const CLOSING_TIME_MAX: Duration = Duration::from_millis(50);
const WARNING_INTERVAL: Duration = Duration::from_secs(5);

/// A pool of connection permits, which several listeners can share.
pub struct Admission {
    permits: Arc<Semaphore>,
    connections_max: usize,
    refused: AtomicU64,
    eviction_queue: Arc<EvictionQueue>,
    explanation_permits: Arc<Semaphore>,
    explanation: String,
    last_warning: Mutex<Option<Instant>>,
}

impl Admission {
    /// `remedy` tells the operator how to raise the limit. It becomes part of each refusal.
    pub fn new(connections_max: usize, remedy: &str) -> Arc<Admission> {
        let connections_max = connections_max.min(Semaphore::MAX_PERMITS);
        Arc::new(Admission {
            permits: Arc::new(Semaphore::new(connections_max)),
            connections_max,
            refused: AtomicU64::new(0),
            eviction_queue: Arc::default(),
            explanation_permits: Arc::new(Semaphore::new(EXPLANATIONS_MAX)),
            explanation: format!("too many connections: all {connections_max} are in use; {remedy}"),
            last_warning: Mutex::new(None),
        })
    }

    pub fn connections(&self) -> usize {
        self.connections_max - self.permits.available_permits()
    }

    pub fn connections_max(&self) -> usize {
        self.connections_max
    }

    /// How many connections have been refused, or closed to make room.
    pub fn refused(&self) -> u64 {
        self.refused.load(Ordering::Relaxed)
    }

    /// Gives the connection a permit, or hands it back if all belong to connections that have identified themselves.
    pub(crate) async fn admit(&self, io: Io, url: &Url) -> Result<(Io, ConnectionPermit), Io> {
        match self.find_room(url).await {
            Some(permit) => Ok(self.eviction_queue.admit(io, permit)),
            None => Err(io),
        }
    }

    /// Takes a permit, and evicts connections if none is free. Returns `None` if none can be evicted.
    async fn find_room(&self, url: &Url) -> Option<OwnedSemaphorePermit> {
        let arrival = Instant::now();
        loop {
            if let Ok(permit) = Arc::clone(&self.permits).try_acquire_owned() {
                return Some(permit);
            }
            let (evictable, last_active) = self.eviction_queue.next_to_evict()?;
            // Requests made after the new connection arrived do not renew the grace period. Otherwise callers
            // that poll would keep all others waiting.
            let mut patience = GRACE.saturating_sub(last_active.min(arrival).elapsed());
            if patience.is_zero() {
                evictable.evict();
                self.refused.fetch_add(1, Ordering::Relaxed);
                self.warn_throttled(url, format_args!("closed a connection that had not identified itself"));
                patience = CLOSING_TIME_MAX;
            }
            if let Ok(permit) = timeout(patience, Arc::clone(&self.permits).acquire_owned()).await {
                return permit.ok();
            }
        }
    }

    /// Logs a warning, unless one was logged within [`WARNING_INTERVAL`].
    fn warn_throttled(&self, url: &Url, what: std::fmt::Arguments<'_>) {
        let mut last = self.last_warning.lock();
        if last.is_none_or(|last| last.elapsed() >= WARNING_INTERVAL) {
            *last = Some(Instant::now());
            tracing::warn!("listen-url" = url.as_str(), error = self.explanation, "{what}");
        }
    }

    /// Closes a connection that got no permit. A plain one is told why, but a TLS one is not worth a
    /// handshake.
    pub(crate) fn refuse(&self, io: Io, url: &Url, endpoint: &str) {
        self.refused.fetch_add(1, Ordering::Relaxed);
        self.warn_throttled(url, format_args!("rejected connection on {endpoint} endpoint"));
        if !url.is_tls()
            && let Ok(turn) = Arc::clone(&self.explanation_permits).try_acquire_owned()
        {
            let explaining = timeout(EXPLANATION_TIME_MAX, explain(io, self.explanation.clone()));
            tokio::spawn(async move {
                _ = explaining.await;
                drop(turn);
            });
        }
    }
}

/// Tells a refused client the reason, in the HTTP version that it speaks.
async fn explain(io: Io, explanation: String) -> io::Result<()> {
    let mut io = Peeked::new(io).await?;
    if io.is_http2() {
        // Unlike an error response, a GOAWAY makes the client try its other endpoints.
        let mut connection =
            h2::server::Builder::new().handshake::<_, Bytes>(io).await.map_err(io::Error::other)?;
        connection.abrupt_shutdown(h2::Reason::REFUSED_STREAM);
        while let Some(Ok(_)) = connection.accept().await {}
        return Ok(());
    }
    let service = hyper::service::service_fn(|_| {
        std::future::ready(Ok::<_, Infallible>(respond::error(StatusCode::SERVICE_UNAVAILABLE, &explanation)))
    });
    let mut http1 = hyper::server::conn::http1::Builder::new();
    http1
        .keep_alive(false)
        .serve_connection(TokioIo::new(&mut io), service)
        .await
        .map_err(io::Error::other)?;
    io.shutdown().await
}
