//! Admitting a client whose server name (SNI) is no host name.
//!
//! Go takes any name, and clients send such as `member.1`, `host:2379` or a socket's path. rustls refuses those, and
//! has no setting to do otherwise. A listener has one certificate and no use for the name, so an odd one is hidden:
//! before rustls reads the hello, the extension gets a number that rustls does not know and so passes over.
//!
//! Both ends hash the hello into their keys. `transcript` therefore puts the true number back wherever rustls
//! hashes it, and the handshake is still authenticated over the bytes that the client sent. A hello with a proper
//! name, or with none, is left as it is.

mod hello;
mod transcript;

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use self::hello::HelloScan;
pub use self::hello::{as_sent, hides_server_name};
pub use self::transcript::restoring_suite;

const READ_BYTES: usize = 4096;

/// A connection in whose hellos an odd server name is hidden. There are two if the server asks for another key share.
pub struct SniFilter<S> {
    io: S,
    /// What has been read from `io` and not yet from here.
    buffer: Vec<u8>,
    /// How much of the buffer has been scanned, and may be passed on.
    scanned: usize,
    is_scanning: bool,
    has_hidden_name: bool,
}

impl<S: AsyncRead + Unpin> SniFilter<S> {
    /// Waits for the first hello.
    pub(crate) async fn new(io: S) -> io::Result<SniFilter<S>> {
        let mut filter =
            SniFilter { io, buffer: Vec::new(), scanned: 0, is_scanning: true, has_hidden_name: false };
        std::future::poll_fn(|context| filter.poll_scan(context)).await?;
        Ok(filter)
    }

    pub(crate) fn has_hidden_name(&self) -> bool {
        self.has_hidden_name
    }

    /// Reads until some of the buffer may be passed on, or the scanning is over.
    fn poll_scan(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        while self.is_scanning && self.scanned == 0 {
            match hello::scan(&mut self.buffer) {
                HelloScan::Hidden { len } => {
                    self.has_hidden_name = true;
                    self.scanned = len;
                }
                HelloScan::Filler { len } if self.has_hidden_name => self.scanned = len,
                HelloScan::Filler { .. } | HelloScan::Other => self.is_scanning = false,
                HelloScan::Incomplete => {
                    let mut bytes = [0; READ_BYTES];
                    let mut read = ReadBuf::new(&mut bytes);
                    ready!(Pin::new(&mut self.io).poll_read(context, &mut read))?;
                    self.buffer.extend_from_slice(read.filled());
                    self.is_scanning = !read.filled().is_empty();
                }
            }
        }
        if !self.is_scanning {
            self.scanned = self.buffer.len();
        }
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for SniFilter<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        out: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        ready!(self.poll_scan(context))?;
        if self.scanned == 0 {
            return Pin::new(&mut self.io).poll_read(context, out);
        }
        let len = self.scanned.min(out.remaining());
        out.put_slice(&self.buffer[..len]);
        self.buffer = self.buffer.split_off(len);
        self.scanned -= len;
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for SniFilter<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(context)
    }
}
