//! Reads the first bytes of a connection to learn its protocol, without taking them from the server that
//! reads it next. The bytes of an HTTP/2 connection also pass through the [`AuthorityRewriter`].

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::{Buf, Bytes, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};

use crate::authority::AuthorityRewriter;
use crate::socket::Io;

/// The first bytes of an HTTP/2 connection. No HTTP/1 method begins with them.
const HTTP2_START: &[u8] = b"PRI ";

/// A connection whose first bytes have been read, and will be read again.
pub(crate) struct Peeked {
    io: Rewound,
    rewriter: Option<Box<AuthorityRewriter>>,
}

/// A socket that yields `start` before its own bytes.
struct Rewound {
    start: Bytes,
    rest: Io,
}

/// The connection as a listener reads it, with a bad HTTP/2 `:authority` overwritten. It is public for the
/// fuzzer.
pub async fn with_rewritten_authority(
    io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
) -> io::Result<impl AsyncRead + Unpin> {
    Peeked::new(Box::new(io)).await
}

impl Peeked {
    pub fn start(&self) -> &[u8] {
        &self.io.start
    }

    pub fn is_http2(&self) -> bool {
        self.start().starts_with(HTTP2_START)
    }

    pub async fn new(mut io: Io) -> io::Result<Peeked> {
        let mut start = BytesMut::new();
        while start.len() < HTTP2_START.len() && io.read_buf(&mut start).await? > 0 {}
        let rewriter = start.starts_with(HTTP2_START).then(|| Box::new(AuthorityRewriter::new()));
        Ok(Peeked { io: Rewound { start: start.freeze(), rest: io }, rewriter })
    }

    /// Adds the next bytes that arrive to [`Peeked::start`]. Dropping the future loses nothing.
    pub async fn peek_more(&mut self) -> io::Result<()> {
        let mut arrived = [0; 512];
        let len = self.io.rest.read(&mut arrived).await?;
        if len == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        self.io.start = [&self.io.start[..], &arrived[..len]].concat().into();
        Ok(())
    }
}

impl AsyncRead for Peeked {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let Peeked { io, rewriter, .. } = self.get_mut();
        if rewriter.as_ref().is_some_and(|rewriter| rewriter.is_done()) {
            *rewriter = None;
        }
        match rewriter {
            Some(rewriter) => rewriter.poll_read(io, cx, buf),
            None => Pin::new(io).poll_read(cx, buf),
        }
    }
}

impl AsyncRead for Rewound {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.start.is_empty() {
            return Pin::new(&mut self.rest).poll_read(cx, buf);
        }
        let len = self.start.len().min(buf.remaining());
        buf.put_slice(&self.start[..len]);
        self.start.advance(len);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Peeked {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io.rest).poll_write(cx, buf)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io.rest).poll_write_vectored(cx, bufs)
    }

    fn is_write_vectored(&self) -> bool {
        self.io.rest.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io.rest).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io.rest).poll_shutdown(cx)
    }
}
