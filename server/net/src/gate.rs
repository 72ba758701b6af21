//! A gate in front of some listeners, by which a server sends its clients elsewhere for a while.
//!
//! When the gate closes, every connection behind it gets a GOAWAY, its unanswered HTTP/2 requests fail, and
//! it ends. That happens even if the gate opens again at once. While the gate is closed, a new HTTP/2
//! connection gets no SETTINGS until it has sent a request. grpc-go waits for the SETTINGS, and so never
//! chooses this server, while probes and our own tools send at once.
//!
//! Which requests are served while the gate is closed is for the [`Handler`](crate::Handler) to decide.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use crate::authority::{FRAME_HEAD_BYTES, HEADERS, PREFACE_BYTES};
use crate::peeked::Peeked;

/// A connection that has sent this much without a request is held back no longer. A client's preface and
/// SETTINGS take about a hundred bytes.
const HELD_BYTES_MAX: usize = 4 << 10;

/// A gate, made by [`Shutdown::new_gate`](crate::Shutdown::new_gate). It is open at first. Clones share it.
#[derive(Clone)]
pub struct ConnectionGate(Arc<GateState>);

struct GateState {
    is_closed: AtomicBool,
    opened: Notify,
    /// Is cancelled when the listeners begin to stop.
    stopping: CancellationToken,
    /// A child of `stopping`, which each closing cancels and replaces. So one token tells a connection of
    /// both.
    next_closing: Mutex<CancellationToken>,
}

impl ConnectionGate {
    pub(crate) fn new(stopping: CancellationToken) -> ConnectionGate {
        ConnectionGate(Arc::new(GateState {
            is_closed: AtomicBool::new(false),
            opened: Notify::new(),
            next_closing: Mutex::new(stopping.child_token()),
            stopping,
        }))
    }

    /// Closes the gate, and ends the connections that are open now.
    pub fn close(&self) {
        // This is set first, so that a client which dials again at its GOAWAY finds the gate closed.
        self.0.is_closed.store(true, Ordering::Release);
        let next = self.0.stopping.child_token();
        let ended = std::mem::replace(&mut *self.0.next_closing.lock(), next);
        ended.cancel();
    }

    pub fn open(&self) {
        self.0.is_closed.store(false, Ordering::Release);
        self.0.opened.notify_waiters();
    }

    /// This is one atomic load, so it may be asked for every request.
    #[inline]
    pub fn is_closed(&self) -> bool {
        self.0.is_closed.load(Ordering::Acquire)
    }

    pub async fn wait_until_open(&self) {
        loop {
            let opened = self.0.opened.notified();
            if !self.is_closed() {
                return;
            }
            opened.await;
        }
    }

    /// A token that is cancelled when the gate next closes, or when the listeners begin to stop. A caller
    /// that takes this first and then finds the gate open misses no closing.
    pub fn next_closing(&self) -> CancellationToken {
        self.0.next_closing.lock().child_token()
    }

    /// Whether the listeners have begun to stop, which is the other reason for such a token to be cancelled.
    pub fn is_stopping(&self) -> bool {
        self.0.stopping.is_cancelled()
    }

    /// Holds a new HTTP/2 connection back, until the gate is open or the client has begun a request.
    pub(crate) async fn hold(&self, io: &mut Peeked) -> io::Result<()> {
        while self.is_closed() && !has_request(io.start()) && io.start().len() < HELD_BYTES_MAX {
            tokio::select! {
                peeked = io.peek_more() => peeked?,
                () = self.wait_until_open() => {}
            }
        }
        Ok(())
    }
}

/// Whether the first bytes of an HTTP/2 connection reach the head of a HEADERS frame.
fn has_request(start: &[u8]) -> bool {
    let mut frames = start.get(PREFACE_BYTES..).unwrap_or_default();
    while let Some((&[high, middle, low, kind, ..], rest)) = frames.split_first_chunk::<FRAME_HEAD_BYTES>() {
        if kind == HEADERS {
            return true;
        }
        let len = u32::from_be_bytes([0, high, middle, low]) as usize;
        frames = rest.get(len..).unwrap_or_default();
    }
    false
}

#[test]
fn a_request_is_found_only_at_the_head_of_a_frame() {
    let preface = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
    let headers = [0, 0, 0, HEADERS, 0, 0, 0, 0, 1];
    // The payload of this frame looks like the head of a HEADERS frame.
    let unknown_frame = [[0, 0, 9, 0xEE, 0, 0, 0, 0, 0], headers].concat();
    let sent = [preface.as_slice(), unknown_frame.as_slice(), headers.as_slice()].concat();
    for len in 0..=sent.len() {
        assert_eq!(has_request(&sent[..len]), len == sent.len(), "after {len} bytes");
    }
}
