//! Outgoing messages. Answers are built as bytes, straight from stored values, so nothing here encodes.

use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::{BoxStream, try_unfold};
use retcd_net::PREFIX_BYTES;
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use super::{Code, Failure, Result};
use crate::resources::Loan;

/// How long a client may leave a large answer unread.
const PATIENCE: Duration = Duration::from_secs(60);
const LOAN_TIME_MAX: Duration = Duration::from_secs(1);

/// A stretch of a response's body.
#[derive(Default)]
pub struct Frames {
    pub(super) bytes: Vec<u8>,
    /// How many messages begin in it.
    pub(super) messages: u64,
    /// Dropped once the bytes have been sent.
    receipt: Option<oneshot::Sender<()>>,
}

pub enum Reply {
    Whole(Frames),
    Stream(BoxStream<'static, Result<Frames>>),
}

/// What makes a streamed response. It is asked for more only when the client has room.
pub trait Source: Send + Sized + 'static {
    fn next(&mut self) -> impl Future<Output = Result<Option<Frames>>> + Send;

    fn into_reply(self) -> Reply {
        let step = |mut source: Self| async { Ok(source.next().await?.map(|frames| (frames, source))) };
        Reply::Stream(try_unfold(self, step).boxed())
    }

    /// For a long answer that holds memory or pages. It is made on a task of its own, which lets every
    /// other client go between two pieces, and drops it if its own client stops reading.
    fn into_bulk_reply(mut self) -> Reply {
        let (asker, mut asked) = mpsc::channel::<oneshot::Sender<_>>(1);
        tokio::spawn(async move {
            while let Ok(Some(reply)) = timeout(PATIENCE, asked.recv()).await {
                tokio::task::yield_now().await;
                _ = reply.send(self.next().await);
            }
        });
        let step = |asker: mpsc::Sender<_>| async {
            let (reply, next) = oneshot::channel::<Result<Option<Frames>>>();
            _ = asker.send(reply).await;
            let cause = format!("etcdserver: the client read nothing of this answer for {PATIENCE:?}");
            let frames = next.await.map_err(|_| Failure::new(Code::DeadlineExceeded, cause))??;
            Ok(frames.map(|frames| (frames, asker)))
        };
        Reply::Stream(try_unfold(asker, step).boxed())
    }
}

impl Frames {
    pub fn with_capacity(bytes: usize) -> Frames {
        Frames::continuation(Vec::with_capacity(bytes))
    }

    pub fn of(message: &impl prost::Message) -> Frames {
        let mut frames = Frames::with_capacity(PREFIX_BYTES + message.encoded_len());
        frames.push(|out| message.encode_raw(out));
        frames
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

    /// Declares that its one message goes on for `bytes` more, which follow as [`Frames::continuation`].
    pub fn promise(&mut self, bytes: usize) {
        self.set_len(0, self.bytes.len() - PREFIX_BYTES + bytes);
    }

    pub fn continuation(bytes: Vec<u8>) -> Frames {
        Frames { bytes, messages: 0, receipt: None }
    }

    /// Keeps as much of the loan as it needs until it is sent. A client that does not read loses the loan,
    /// or a few of them would keep all others waiting.
    pub fn on_loan(self, loan: Option<Loan>) -> Frames {
        let Some(mut loan) = loan else { return self };
        loan.shrink_to(self.bytes.capacity());
        let (receipt, sent) = oneshot::channel();
        tokio::spawn(async move { drop((timeout(LOAN_TIME_MAX, sent).await, loan)) });
        Frames { receipt: Some(receipt), ..self }
    }

    pub(super) fn into_bytes(self) -> Bytes {
        if self.receipt.is_some() { Bytes::from_owner(self) } else { self.bytes.into() }
    }

    /// Clients refuse a message of 2 GiB or more by its length alone, so that stands for all longer ones.
    fn set_len(&mut self, start: usize, len: usize) {
        let len = u32::try_from(len).unwrap_or(u32::MAX);
        self.bytes[start + 1..start + PREFIX_BYTES].copy_from_slice(&len.to_be_bytes());
    }
}

impl AsRef<[u8]> for Frames {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Reply {
    pub fn of(message: &impl prost::Message) -> Reply {
        Reply::Whole(Frames::of(message))
    }

    pub fn encoded(mut message: Vec<u8>) -> Reply {
        let len = message.len();
        message.splice(0..0, [0; PREFIX_BYTES]);
        let mut frames = Frames { bytes: message, messages: 1, receipt: None };
        frames.set_len(0, len);
        Reply::Whole(frames)
    }
}
