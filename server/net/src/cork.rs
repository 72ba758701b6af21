//! Gathers a connection's writes into fewer system calls. h2 flushes after every message above a few hundred
//! bytes, which would cost a system call for each response.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::Instant;

const GATHERED_BYTES_MAX: usize = 128 << 10;

/// A socket that buffers writes and ignores flushes. One of the [pair](Corked::pair) goes to h2, and whoever
/// holds the other must call [`Corked::poll_drain`] before waiting.
pub(crate) struct Corked<T>(Arc<Mutex<CorkState<T>>>);

struct CorkState<T> {
    io: T,
    bytes: Vec<u8>,
    written: usize,
    /// Whether the last write found the socket full.
    is_blocked: bool,
    last_heard: Instant,
}

impl<T: AsyncWrite + Unpin> Corked<T> {
    pub fn pair(io: T) -> (Corked<T>, Corked<T>) {
        let shared = Arc::new(Mutex::new(CorkState {
            io,
            bytes: Vec::new(),
            written: 0,
            is_blocked: false,
            last_heard: Instant::now(),
        }));
        (Corked(Arc::clone(&shared)), Corked(shared))
    }

    /// When the other end last sent something, or made room in a socket that was full.
    pub fn last_heard(&self) -> Instant {
        self.0.lock().last_heard
    }

    /// Writes all that is buffered, and flushes the socket.
    pub fn poll_drain(&self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut gathered = self.0.lock();
        ready!(gathered.poll_write_out(context))?;
        // An idle connection keeps no buffer.
        gathered.bytes = Vec::new();
        Pin::new(&mut gathered.io).poll_flush(context)
    }
}

impl<T: AsyncWrite + Unpin> CorkState<T> {
    fn poll_write_out(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        while self.written < self.bytes.len() {
            let write = Pin::new(&mut self.io).poll_write(context, &self.bytes[self.written..]);
            if self.is_blocked && write.is_ready() {
                self.last_heard = Instant::now();
            }
            self.is_blocked = write.is_pending();
            match ready!(write)? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                len => self.written += len,
            }
        }
        self.bytes.clear();
        self.written = 0;
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for Corked<T> {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let mut gathered = self.0.lock();
        if gathered.bytes.len() >= GATHERED_BYTES_MAX {
            ready!(gathered.poll_write_out(context))?;
        }
        let len = bytes.len().min(GATHERED_BYTES_MAX);
        gathered.bytes.extend_from_slice(&bytes[..len]);
        Poll::Ready(Ok(len))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_drain(context))?;
        Pin::new(&mut self.0.lock().io).poll_shutdown(context)
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for Corked<T> {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let mut gathered = self.0.lock();
        ready!(Pin::new(&mut gathered.io).poll_read(context, buf))?;
        gathered.last_heard = Instant::now();
        Poll::Ready(Ok(()))
    }
}
