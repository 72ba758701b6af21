//! The one body type of requests and responses, whichever protocol carries them.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Bytes, BytesMut};
use futures_util::{Stream, TryStreamExt};
use http::HeaderMap;
use http_body::{Frame, SizeHint};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, StreamBody};

pub struct Body(pub(crate) BodyKind);

pub(crate) enum BodyKind {
    Buffered { data: Bytes, trailers: Option<HeaderMap> },
    Http2(h2::RecvStream),
    Boxed(UnsyncBoxBody<Bytes, io::Error>),
}

impl Body {
    pub fn with_trailers(data: Bytes, trailers: HeaderMap) -> Body {
        Body(BodyKind::Buffered { data, trailers: Some(trailers) })
    }

    /// A streamed body. The stream is polled only when the receiver has room, and an error aborts the
    /// message.
    pub fn from_frames(frames: impl Stream<Item = io::Result<Frame<Bytes>>> + Send + 'static) -> Body {
        Body(BodyKind::Boxed(StreamBody::new(frames).boxed_unsync()))
    }

    pub fn from_chunks(chunks: impl Stream<Item = io::Result<Bytes>> + Send + 'static) -> Body {
        Body::from_frames(chunks.map_ok(Frame::data))
    }

    /// Returns the next piece of data, or `None` at the end. Dropping the future loses nothing.
    pub async fn chunk(&mut self) -> io::Result<Option<Bytes>> {
        let Some(frame) = self.frame().await else { return Ok(None) };
        Ok(frame?.into_data().ok())
    }

    /// Reads the whole body. Fails with [`io::ErrorKind::FileTooLarge`] if it is longer than `bytes_max`.
    pub async fn collect(mut self, bytes_max: usize) -> io::Result<Bytes> {
        let mut whole = BytesMut::new();
        while let Some(chunk) = self.chunk().await? {
            if whole.len() + chunk.len() > bytes_max {
                let cause = format!("the body is larger than {bytes_max} bytes");
                return Err(io::Error::new(io::ErrorKind::FileTooLarge, cause));
            }
            whole.extend_from_slice(&chunk);
        }
        Ok(whole.freeze())
    }
}

impl Default for Body {
    fn default() -> Body {
        Bytes::new().into()
    }
}

macro_rules! from_bytes {
    ($($source:ty),*) => {$(
        impl From<$source> for Body {
            fn from(data: $source) -> Body {
                Body(BodyKind::Buffered { data: data.into(), trailers: None })
            }
        }
    )*};
}
from_bytes!(Bytes, Vec<u8>, String, &'static str);

impl From<hyper::body::Incoming> for Body {
    fn from(body: hyper::body::Incoming) -> Body {
        Body(BodyKind::Boxed(body.map_err(io::Error::other).boxed_unsync()))
    }
}

impl http_body::Body for Body {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        Poll::Ready(match &mut self.get_mut().0 {
            BodyKind::Buffered { data, trailers } if data.is_empty() => {
                trailers.take().map(Frame::trailers).map(Ok)
            }
            BodyKind::Buffered { data, .. } => Some(Ok(Frame::data(std::mem::take(data)))),
            BodyKind::Http2(stream) => match ready!(stream.poll_data(context)) {
                Some(data) => {
                    let data = data.map_err(io::Error::other)?;
                    stream.flow_control().release_capacity(data.len()).map_err(io::Error::other)?;
                    Some(Ok(Frame::data(data)))
                }
                None => None,
            },
            BodyKind::Boxed(body) => ready!(Pin::new(body).poll_frame(context)),
        })
    }

    fn is_end_stream(&self) -> bool {
        match &self.0 {
            BodyKind::Buffered { data, trailers } => data.is_empty() && trailers.is_none(),
            BodyKind::Http2(stream) => stream.is_end_stream(),
            BodyKind::Boxed(body) => body.is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.0 {
            BodyKind::Buffered { data, trailers: None } => SizeHint::with_exact(data.len() as u64),
            BodyKind::Buffered { .. } | BodyKind::Http2(_) => SizeHint::default(),
            BodyKind::Boxed(body) => body.size_hint(),
        }
    }
}
