//! The Watch service. Each gRPC stream has one [`WatchStream`] in the store. This module passes the client's
//! requests to it, and copies its replies to the connection in pieces of bounded size.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::num::NonZero;
use std::task::Context;
use std::time::Duration;

use retcd_config::MemberConfig;
use retcd_formats::KeyRange;
use retcd_formats::etcdserverpb::WatchRequest;
use retcd_formats::etcdserverpb::watch_request::RequestUnion;
use retcd_mvcc::{HeaderFields, WatchReply, WatchStream};
use tokio::time::{Instant, Interval, MissedTickBehavior};

use crate::auth::{Authenticator, CallCredentials};
use crate::grpc::{BodyPiece, CallError, GrpcReply, ReplySource, RequestReader, Result};
use crate::runtime::MemberHandle;

/// How much is copied out at once for one stream. A client that stops reading holds only this much memory of
/// its own, since the rest of a larger reply stays shared with other streams.
const PIECE_BYTES: usize = 32 << 10;

pub struct WatchService {
    handle: MemberHandle,
    access: Authenticator,
    fragment_bytes: usize,
    progress_interval: Duration,
    /// The limit of `--max-watches`. A watch with long keys counts as several.
    weight_max: Option<NonZero<u64>>,
}

/// One client's call of Watch.
struct WatchCall {
    handle: MemberHandle,
    access: Authenticator,
    who: CallCredentials,
    /// `None` once the client has closed its side of the stream. Its watches go on.
    requests: Option<RequestReader>,
    watches: WatchStream,
    outgoing: OutgoingReplies,
    progress_ticks: Interval,
    weight_max: Option<NonZero<u64>>,
}

/// Replies that have left the stream's outbox, and are copied to the connection piece by piece.
#[derive(Default)]
struct OutgoingReplies {
    replies: VecDeque<WatchReply>,
    /// How far the first reply has been copied, if it has been begun.
    cursor: Option<EventCursor>,
}

/// A position in a reply: the index of an event, and a byte offset in that event.
#[derive(Default)]
struct EventCursor {
    event: usize,
    offset: usize,
}

impl WatchService {
    pub fn new(handle: &MemberHandle, access: &Authenticator, config: &MemberConfig) -> WatchService {
        handle.shared.watches.limit_memory(handle.budget.watch_bytes);
        WatchService {
            handle: handle.clone(),
            access: access.clone(),
            fragment_bytes: super::message_bytes_max(config),
            progress_interval: config.watch_progress_notify_interval,
            weight_max: NonZero::new(config.max_watches),
        }
    }

    pub fn open(&self, who: &CallCredentials, requests: RequestReader) -> GrpcReply {
        // Jitter keeps streams that were opened together from all sending progress at the same time.
        let interval = self.progress_interval.mul_f64(1.0 + fastrand::f64() / 10.0);
        let mut progress_ticks = tokio::time::interval_at(Instant::now() + interval, interval);
        progress_ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let watches = self.handle.shared.watches.open_stream(self.fragment_bytes);
        let stream = WatchCall {
            handle: self.handle.clone(),
            access: self.access.clone(),
            who: who.clone(),
            requests: Some(requests),
            watches,
            outgoing: OutgoingReplies::default(),
            progress_ticks,
            weight_max: self.weight_max,
        };
        stream.into_reply()
    }
}

impl ReplySource for WatchCall {
    async fn next(&mut self) -> Result<Option<BodyPiece>> {
        while self.outgoing.replies.is_empty() {
            let request = async {
                match &mut self.requests {
                    Some(requests) => requests.next::<WatchRequest>().await,
                    None => std::future::pending().await,
                }
            };
            // The selection is unbiased, so that neither a flood of requests nor one of events starves the
            // other.
            tokio::select! {
                replies = next_replies(&mut self.watches) => self.outgoing.replies = replies?.into(),
                request = request => match request? {
                    Some(request) => self.handle(request).await,
                    None => self.requests = None,
                },
                _ = self.progress_ticks.tick() => self.watches.tick_progress(),
            }
        }
        Ok(Some(self.outgoing.next_piece(self.handle.shared.header_fields())))
    }
}

/// Waits for the next replies. Reading history for a watch that is behind is slow, so this yields to the
/// other tasks before each step of it.
async fn next_replies(watches: &mut WatchStream) -> Result<Vec<WatchReply>> {
    let mut may_read_history = false;
    loop {
        let poll = |context: &mut Context<'_>| {
            watches.poll_replies(context, PIECE_BYTES, std::mem::take(&mut may_read_history))
        };
        let replies = poll_fn(poll).await?;
        if !replies.is_empty() {
            return Ok(replies);
        }
        tokio::task::yield_now().await;
        may_read_history = true;
    }
}

impl WatchCall {
    async fn handle(&mut self, request: WatchRequest) {
        match request.request_union {
            Some(RequestUnion::CreateRequest(create)) => {
                let user = self.access.identify(&self.who).await;
                let permit =
                    |range: KeyRange<'_>| self.handle.state().auth.permit_read(user?.caller(), range);
                let within_limit = self.check_watch_limit();
                self.watches.create(&create, |range| {
                    permit(range).map_err(|refusal| CallError::from(refusal).go_text())?;
                    within_limit
                });
            }
            Some(RequestUnion::CancelRequest(cancel)) => self.watches.cancel(cancel.watch_id),
            Some(RequestUnion::ProgressRequest(_)) => self.watches.request_progress(),
            None => {}
        }
    }

    fn check_watch_limit(&self) -> Result<(), String> {
        match self.weight_max {
            Some(max) if self.handle.shared.watches.weight() as u64 >= max.get() => Err(format!(
                "etcdserver: too many watches: this member takes {max}; cancel some, or raise --max-watches"
            )),
            _ => Ok(()),
        }
    }
}

impl OutgoingReplies {
    /// Copies about [`PIECE_BYTES`] of the waiting replies, going on from where the last piece ended.
    fn next_piece(&mut self, header_fields: HeaderFields) -> BodyPiece {
        let waiting_bytes: usize = self.replies.iter().map(WatchReply::size_bytes).sum();
        // A reply's head is never split, and so may reach a little beyond the piece.
        let mut piece = BodyPiece::with_capacity(waiting_bytes.min(PIECE_BYTES) + 256);
        while piece.size_bytes() < PIECE_BYTES
            && let Some(reply) = self.replies.front()
        {
            let cursor = self.cursor.get_or_insert_with(|| {
                piece.begin(reply.events_bytes(), |out| reply.encode_head(header_fields, out));
                EventCursor::default()
            });
            let is_complete = cursor.copy_events(reply, &mut piece);
            if is_complete {
                self.replies.pop_front();
                self.cursor = None;
            }
        }
        if self.replies.is_empty() {
            // An idle stream keeps no buffer.
            self.replies = VecDeque::new();
        }
        piece
    }
}

impl EventCursor {
    /// Copies as much as the piece has room for, and says whether that was the rest of the reply.
    fn copy_events(&mut self, reply: &WatchReply, piece: &mut BodyPiece) -> bool {
        while let Some(event) = reply.encoded_event(self.event) {
            let rest = &event[self.offset..];
            let room = PIECE_BYTES.saturating_sub(piece.size_bytes());
            if rest.len() > room {
                piece.extend(&rest[..room]);
                self.offset += room;
                return false;
            }
            piece.extend(rest);
            self.event += 1;
            self.offset = 0;
        }
        true
    }
}
