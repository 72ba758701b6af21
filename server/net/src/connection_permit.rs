//! One connection's permit from an [`Admission`](crate::Admission), and the order in which connections that
//! have not identified themselves are evicted.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll};
use std::time::Instant;
use std::{fmt, io};

use futures_util::task::AtomicWaker;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::OwnedSemaphorePermit;

use crate::socket::Io;

/// The handle through which a handler reports that it knows who is calling. The default value is for a
/// connection that is under no limit.
#[derive(Clone, Default)]
pub struct ConnectionPermit(Option<Arc<AdmittedConnection>>);

/// The connections that have not identified themselves.
#[derive(Default)]
pub(crate) struct EvictionQueue(Mutex<EvictionOrder>);

#[derive(Default)]
struct EvictionOrder {
    next_id: u64,
    ranks: BTreeMap<u64, EvictionRank>,
    /// The connections in the order in which they are evicted.
    connections: BTreeMap<EvictionRank, Arc<AdmittedConnection>>,
}

/// Connections with no request under way go first, and of those the one that has been idle longest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct EvictionRank {
    is_busy: bool,
    last_active: Instant,
    id: u64,
    /// How many requests are under way. It has no bearing on the order, since ids differ.
    requests: usize,
}

pub(crate) struct AdmittedConnection {
    id: u64,
    eviction_queue: Arc<EvictionQueue>,
    /// Whether the connection is in the queue. Requests on identified connections check this, and so never
    /// take the queue's lock.
    is_evictable: AtomicBool,
    is_evicted: AtomicBool,
    reader: AtomicWaker,
    writer: AtomicWaker,
}

/// Counts a request as under way until it is dropped.
pub(crate) struct ActiveRequest<'a>(&'a AdmittedConnection);

/// The socket itself holds the permit, so that it stays with a connection that becomes a WebSocket. Once
/// it is evicted its reads and writes fail, which ends whatever task is serving it.
struct AdmittedIo {
    io: Io,
    connection: Arc<AdmittedConnection>,
    _permit: OwnedSemaphorePermit,
}

impl ConnectionPermit {
    /// Marks the connection as identified, so that it is never evicted.
    pub fn keep(&self) {
        if let Some(connection) = self.evictable() {
            connection.leave_queue();
        }
    }

    pub(crate) fn begin_request(&self) -> Option<ActiveRequest<'_>> {
        let connection = self.evictable()?;
        connection.count_requests(1);
        Some(ActiveRequest(connection))
    }

    fn evictable(&self) -> Option<&AdmittedConnection> {
        self.0.as_deref().filter(|connection| connection.is_evictable.load(Ordering::Relaxed))
    }
}

impl fmt::Debug for ConnectionPermit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ConnectionPermit").field("gives_way", &self.evictable().is_some()).finish()
    }
}

impl EvictionQueue {
    /// Queues a new connection, and wraps its socket so that it can be evicted.
    pub fn admit(self: &Arc<Self>, io: Io, permit: OwnedSemaphorePermit) -> (Io, ConnectionPermit) {
        let mut queue = self.0.lock();
        let id = queue.next_id;
        queue.next_id += 1;
        let connection = Arc::new(AdmittedConnection {
            id,
            eviction_queue: Arc::clone(self),
            is_evictable: AtomicBool::new(true),
            is_evicted: AtomicBool::new(false),
            reader: AtomicWaker::new(),
            writer: AtomicWaker::new(),
        });
        queue.insert(Arc::clone(&connection), 0);
        let connection_permit = ConnectionPermit(Some(Arc::clone(&connection)));
        (Box::new(AdmittedIo { io, connection, _permit: permit }), connection_permit)
    }

    /// The connection that is next to be evicted, and when it was accepted, or last began or ended a request.
    pub fn next_to_evict(&self) -> Option<(Arc<AdmittedConnection>, Instant)> {
        let queue = self.0.lock();
        let (rank, connection) = queue.connections.first_key_value()?;
        Some((Arc::clone(connection), rank.last_active))
    }
}

impl EvictionOrder {
    fn insert(&mut self, connection: Arc<AdmittedConnection>, requests: usize) {
        let rank =
            EvictionRank { is_busy: requests > 0, last_active: Instant::now(), id: connection.id, requests };
        self.ranks.insert(connection.id, rank);
        self.connections.insert(rank, connection);
    }

    fn remove(&mut self, id: u64) -> Option<(EvictionRank, Arc<AdmittedConnection>)> {
        let rank = self.ranks.remove(&id)?;
        self.connections.remove_entry(&rank)
    }
}

impl AdmittedConnection {
    /// Closes the connection, unless it has identified itself meanwhile.
    pub fn evict(&self) {
        if self.leave_queue() {
            self.is_evicted.store(true, Ordering::SeqCst);
            self.reader.wake();
            self.writer.wake();
        }
    }

    /// Removes the connection from the queue, and returns whether it was there.
    fn leave_queue(&self) -> bool {
        let was_queued = self.eviction_queue.0.lock().remove(self.id).is_some();
        self.is_evictable.store(false, Ordering::Relaxed);
        was_queued
    }

    fn count_requests(&self, change: isize) {
        let mut queue = self.eviction_queue.0.lock();
        if let Some((rank, connection)) = queue.remove(self.id) {
            queue.insert(connection, rank.requests.saturating_add_signed(change));
        }
    }

    /// Fails if the connection has been evicted. Otherwise `waker` wakes the task when that happens.
    fn check(&self, waker: &AtomicWaker, context: &Context<'_>) -> io::Result<()> {
        waker.register(context.waker());
        if self.is_evicted.load(Ordering::SeqCst) {
            return Err(io::Error::new(
                io::ErrorKind::ConnectionAborted,
                "it gave way to another connection",
            ));
        }
        Ok(())
    }
}

impl Drop for ActiveRequest<'_> {
    fn drop(&mut self) {
        self.0.count_requests(-1);
    }
}

impl Drop for AdmittedIo {
    fn drop(&mut self) {
        self.connection.leave_queue();
    }
}

impl AsyncRead for AdmittedIo {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.connection.check(&self.connection.reader, cx)?;
        Pin::new(&mut self.io).poll_read(cx, buf)
    }
}

impl AsyncWrite for AdmittedIo {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        self.connection.check(&self.connection.writer, cx)?;
        Pin::new(&mut self.io).poll_write(cx, buf)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.connection.check(&self.connection.writer, cx)?;
        Pin::new(&mut self.io).poll_write_vectored(cx, bufs)
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}
