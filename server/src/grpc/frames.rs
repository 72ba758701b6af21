//! The body of a gRPC response: messages with their length prefixes, either buffered or streamed.
//!
//! Answers are mostly built as bytes, straight from stored values. A large message can be sent in several
//! pieces, as long as its length is known when it begins.

use std::task::{Poll, ready};
use std::time::Duration;

use futures_util::stream::{BoxStream, poll_fn, try_unfold};
use futures_util::{FutureExt, StreamExt};
use retcd_net::PREFIX_BYTES;
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use super::{CallError, Code, Result};

/// How long a client may leave a large answer unread.
const UNREAD_TIMEOUT: Duration = Duration::from_secs(60);
/// Where the length begins in a message's prefix. The byte before it says whether the message is compressed.
const LENGTH_OFFSET: usize = 1;

/// A piece of a response's body. It may hold several messages, and may begin or end inside one.
#[derive(Default)]
pub struct BodyPiece {
    pub bytes: Vec<u8>,
    /// How many messages begin in this piece.
    pub messages: u64,
    /// How many bytes of the last of those messages follow in later pieces.
    promised_bytes: usize,
}

/// Tracks whether the pieces that have been sent so far end inside a message.
#[derive(Default)]
pub struct MessageBoundary {
    missing_bytes: usize,
}

/// The successful response of a call.
pub enum GrpcReply {
    Buffered(BodyPiece),
    Stream(BoxStream<'static, Result<BodyPiece>>),
}

/// Produces a streamed response piece by piece. It is asked for more only when the client has room.
pub trait ReplySource: Send + Sized + 'static {
    /// Returns the next piece, or `None` at the end of the response.
    fn next(&mut self) -> impl Future<Output = Result<Option<BodyPiece>>> + Send;

    fn into_reply(self) -> GrpcReply {
        let step = |mut source: Self| async { Ok(source.next().await?.map(|piece| (piece, source))) };
        GrpcReply::Stream(try_unfold(self, step).boxed())
    }

    /// Streams a long answer that holds memory or db pages. It is produced on a task of its own, which yields to
    /// other clients between pieces, and drops the source if its own client stops reading.
    fn into_bulk_reply(mut self) -> GrpcReply {
        // The stream asks the task for each piece, by sending it the channel on which to return that piece.
        let (demand_sender, mut demands) = mpsc::channel::<oneshot::Sender<_>>(1);
        tokio::spawn(async move {
            while let Ok(Some(reply)) = timeout(UNREAD_TIMEOUT, demands.recv()).await {
                tokio::task::yield_now().await;
                _ = reply.send(self.next().await);
            }
        });
        let step = |demand_sender: mpsc::Sender<_>| async {
            let (reply, next) = oneshot::channel::<Result<Option<BodyPiece>>>();
            // If the task has timed out, `reply` is dropped and the wait below fails.
            _ = demand_sender.send(reply).await;
            let cause = format!("etcdserver: the client read nothing of this answer for {UNREAD_TIMEOUT:?}");
            let piece = next.await.map_err(|_| CallError::new(Code::DeadlineExceeded, cause))??;
            Ok(piece.map(|piece| (piece, demand_sender)))
        };
        GrpcReply::Stream(try_unfold(demand_sender, step).boxed())
    }
}

impl BodyPiece {
    pub fn with_capacity(bytes: usize) -> BodyPiece {
        BodyPiece::continuation(Vec::with_capacity(bytes))
    }

    pub fn of(message: &impl prost::Message) -> BodyPiece {
        let mut piece = BodyPiece::with_capacity(PREFIX_BYTES + message.encoded_len());
        piece.push(|out| message.encode_raw(out));
        piece
    }

    /// Adds the message that `write` appends.
    pub fn push<T>(&mut self, write: impl FnOnce(&mut Vec<u8>) -> T) -> T {
        let start = self.bytes.len();
        self.bytes.extend([0; PREFIX_BYTES]);
        let written = write(&mut self.bytes);
        self.messages += 1;
        self.set_len(start, self.bytes.len() - start - PREFIX_BYTES);
        written
    }

    /// Begins a message with what `write` appends. It goes on for `rest_bytes` more, which follow by
    /// [`BodyPiece::extend`], here or in later pieces. Use this if the length is known before the message is
    /// written, and [`BodyPiece::promise`] if it is learned only afterwards.
    pub fn begin(&mut self, rest_bytes: usize, write: impl FnOnce(&mut Vec<u8>)) {
        let start = self.bytes.len();
        self.push(write);
        self.set_len(start, self.bytes.len() - start - PREFIX_BYTES + rest_bytes);
        self.promised_bytes = rest_bytes;
    }

    /// Continues the message that was begun last.
    pub fn extend(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
        self.promised_bytes = self.promised_bytes.saturating_sub(bytes.len());
    }

    /// Declares that the only message in this piece goes on for `bytes` more, which follow as
    /// [`BodyPiece::continuation`]. Unlike [`BodyPiece::begin`], it corrects the length of a message that has
    /// already been pushed.
    pub fn promise(&mut self, bytes: usize) {
        self.set_len(0, self.bytes.len() - PREFIX_BYTES + bytes);
        self.promised_bytes = bytes;
    }

    /// A piece that continues a message which began in an earlier one.
    pub fn continuation(bytes: Vec<u8>) -> BodyPiece {
        BodyPiece { bytes, messages: 0, promised_bytes: 0 }
    }

    pub fn size_bytes(&self) -> usize {
        self.bytes.len()
    }

    /// Writes the length into the prefix at `start`. A length that does not fit is capped, which is safe
    /// because clients refuse a message of 2 GiB or more by its length alone.
    fn set_len(&mut self, start: usize, len: usize) {
        let len = u32::try_from(len).unwrap_or(u32::MAX);
        self.bytes[start + LENGTH_OFFSET..start + PREFIX_BYTES].copy_from_slice(&len.to_be_bytes());
    }
}

impl MessageBoundary {
    /// Accounts for the next piece of the body.
    pub fn pass(&mut self, piece: &BodyPiece) {
        if piece.messages > 0 {
            self.missing_bytes = piece.promised_bytes;
        } else {
            self.missing_bytes -= piece.bytes.len();
        }
    }

    pub fn is_inside_message(&self) -> bool {
        self.missing_bytes > 0
    }
}

impl GrpcReply {
    pub fn of(message: &impl prost::Message) -> GrpcReply {
        GrpcReply::Buffered(BodyPiece::of(message))
    }

    /// Collects the only message of a reply, without its prefix, for a caller in this process.
    pub async fn into_message(self) -> Result<Vec<u8>> {
        let mut body = Vec::new();
        match self {
            GrpcReply::Buffered(piece) => body = piece.bytes,
            GrpcReply::Stream(mut stream) => {
                while let Some(piece) = stream.next().await {
                    body.extend(piece?.bytes);
                }
            }
        }
        body.drain(..PREFIX_BYTES);
        Ok(body)
    }

    /// A reply of one message that is already encoded.
    pub fn encoded(mut message: Vec<u8>) -> GrpcReply {
        let len = message.len();
        message.splice(0..0, [0; PREFIX_BYTES]);
        let mut piece = BodyPiece { bytes: message, messages: 1, promised_bytes: 0 };
        piece.set_len(0, len);
        GrpcReply::Buffered(piece)
    }

    /// Ends a stream with the failure that `interruption` gives, but only between two messages.
    pub fn until(self, interruption: impl Future<Output = CallError> + Send + 'static) -> GrpcReply {
        let GrpcReply::Stream(mut stream) = self else { return self };
        let mut interruption = interruption.boxed().fuse();
        let mut boundary = MessageBoundary::default();
        let interruptible = poll_fn(move |context| {
            if !boundary.is_inside_message()
                && let Poll::Ready(failure) = interruption.poll_unpin(context)
            {
                return Poll::Ready(Some(Err(failure)));
            }
            let next = ready!(stream.poll_next_unpin(context));
            if let Some(Ok(piece)) = &next {
                boundary.pass(piece);
            }
            Poll::Ready(next)
        });
        GrpcReply::Stream(interruptible.boxed())
    }
}
