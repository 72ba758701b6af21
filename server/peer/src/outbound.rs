//! The writing end of a stream: a bounded buffer that the peer's open request drains.

use std::future::poll_fn;
use std::sync::{Arc, Weak};
use std::task::{Poll, Waker};
use std::time::Duration;

use parking_lot::Mutex;
use retcd_formats::raftpb::Message;
use retcd_net::Body;

use crate::StreamKind;

/// How often a stream gets a heartbeat: a third of the time that etcd waits for a byte.
const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(5000 / 3);
/// A buffer that holds this much takes no more. The message that crosses the limit still fits, whatever its
/// size.
const BUFFERED_BYTES_MAX: usize = 32 << 20;

pub(crate) struct OutboundStream {
    kind: StreamKind,
    /// The response's body owns the buffer, so it is freed when the connection ends.
    buffer: Mutex<Weak<Mutex<FrameBuffer>>>,
}

#[derive(Default)]
struct FrameBuffer {
    frames: Vec<u8>,
    reader: Option<Waker>,
    is_closed: bool,
}

pub(crate) enum OfferOutcome {
    Taken { bytes: usize },
    Full,
    NotConnected,
}

impl OutboundStream {
    pub fn new(kind: StreamKind) -> OutboundStream {
        OutboundStream { kind, buffer: Mutex::default() }
    }

    /// Adds the message to the stream, if that is open and has room.
    pub fn offer(&self, message: &Message) -> OfferOutcome {
        let Some(buffer) = self.buffer.lock().upgrade() else { return OfferOutcome::NotConnected };
        let mut buffer = buffer.lock();
        let before = buffer.frames.len();
        if before >= BUFFERED_BYTES_MAX {
            return OfferOutcome::Full;
        }
        self.kind.encode(message, &mut buffer.frames);
        buffer.wake();
        OfferOutcome::Taken { bytes: buffer.frames.len() - before }
    }

    /// Opens a new stream in place of any other, and returns its body.
    pub fn open(&self) -> Body {
        let kind = self.kind;
        let buffer = Arc::new(Mutex::new(FrameBuffer::default()));
        self.replace(Arc::downgrade(&buffer));
        let mut beats = tokio::time::interval(HEARTBEAT_INTERVAL);
        beats.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        Body::from_chunks(futures_util::stream::unfold(
            (buffer, beats),
            move |(buffer, mut beats)| async move {
                let frames = poll_fn(|context| {
                    let mut buffer = buffer.lock();
                    if !buffer.frames.is_empty() {
                        return Poll::Ready(Some(std::mem::take(&mut buffer.frames)));
                    }
                    if buffer.is_closed {
                        return Poll::Ready(None);
                    }
                    buffer.reader = Some(context.waker().clone());
                    beats.poll_tick(context).map(|_| Some(kind.heartbeat()))
                });
                let frames = frames.await?;
                Some((Ok(frames.into()), (buffer, beats)))
            },
        ))
    }

    pub fn is_open(&self) -> bool {
        self.buffer.lock().strong_count() > 0
    }

    /// Ends the stream once what it holds is written.
    pub fn close(&self) {
        self.replace(Weak::new());
    }

    fn replace(&self, new: Weak<Mutex<FrameBuffer>>) {
        if let Some(old) = std::mem::replace(&mut *self.buffer.lock(), new).upgrade() {
            let mut old = old.lock();
            old.is_closed = true;
            old.wake();
        }
    }
}

impl FrameBuffer {
    fn wake(&mut self) {
        if let Some(reader) = self.reader.take() {
            reader.wake();
        }
    }
}
