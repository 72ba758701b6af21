//! Answers a range in key order, whatever its size. A large one is copied out in pieces, each under a fresh,
//! short-lived view at one revision, so that a slow client holds neither memory nor pages of the db. A pin
//! keeps that revision readable to the end, whatever is compacted meanwhile.

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use prost::encoding::{DecodeContext, decode_key, skip_field};
use retcd_core::AppliedState;
use retcd_formats::etcdserverpb::RangeRequest;
use retcd_formats::{Refusal, Revision, wire};
use retcd_mvcc::{Pin, RangeCursor};
use tokio::time::timeout;

use crate::grpc::{BodyPiece, CallError, Code, GrpcReply, ReplySource, Result};
use crate::limits::MemoryPermit;
use crate::runtime::{MemberHandle, note_call};

/// The initial capacity of an answer's buffer.
const SMALL_ANSWER_BYTES: usize = 512;
/// An answer up to this size is encoded at once, without the extra pass that measures its length.
const FIRST_PIECE_BYTES: usize = 512 << 10;
/// How much is measured or copied before yielding to other clients.
pub const PIECE_BYTES: usize = 128 << 10;
/// The memory that a streamed answer reserves. It covers the first piece, whose buffer may have doubled, or a
/// later piece together with what HTTP/2 has yet to send.
pub const STREAMING_BYTES: usize = 2 * FIRST_PIECE_BYTES;

/// The answer to a range, as far as it can be made without waiting.
pub enum RangeAnswer {
    Ready(GrpcReply),
    /// A large answer, which must still be measured. The caller releases the state before awaiting it.
    Later(BoxFuture<'static, Result<GrpcReply>>),
}

/// Whether the answer needs no sorting or filtering, so that [`answer`] can serve it.
pub fn is_plain(request: &RangeRequest) -> bool {
    request.range_end.is_empty() || request.count_only || RangeCursor::serves(request)
}

/// Answers a request that [`is_plain`]. The caller has checked its permissions.
pub fn answer(handle: &MemberHandle, state: &AppliedState, request: &RangeRequest) -> Result<RangeAnswer> {
    let view = &state.view;
    let header_fields = handle.shared.header_fields();
    let mut first = BodyPiece::with_capacity(SMALL_ANSWER_BYTES);
    if request.range_end.is_empty() || request.count_only {
        first.push(|out| {
            let start = out.len();
            view.range(request, header_fields, out)?;
            note_keys_in(&out[start..]);
            Result::<_>::Ok(())
        })?;
        return Ok(RangeAnswer::Ready(GrpcReply::Buffered(first)));
    }
    let unread = RangeCursor::start(view, request)?;
    let limit = if request.limit > 0 { request.limit } else { i64::MAX };
    note_call(|notes| notes.response_count = Some(unread.count().min(limit)));
    let mut cursor = unread.clone();
    first.push(|out| {
        header_fields.put_header(view.revision(), out);
        cursor.fill(view, FIRST_PIECE_BYTES, out)?;
        if cursor.is_done() {
            cursor.put_totals(out);
        }
        Result::<_>::Ok(())
    })?;
    if cursor.is_done() {
        return Ok(RangeAnswer::Ready(GrpcReply::Buffered(first)));
    }
    let pin = state.pins.pin(view, cursor.revision());
    let handle = handle.clone();
    let permit = handle.budget.reads.try_acquire(STREAMING_BYTES);
    if permit.is_none() {
        // A call that waits for memory must hold none, so the first piece is dropped and read again later.
        first = BodyPiece::default();
        cursor = unread;
        first.push(|out| header_fields.put_header(view.revision(), out));
    }
    let measured = async move {
        let _permit = match permit {
            Some(permit) => permit,
            None => wait_for_permit(&handle, STREAMING_BYTES).await?,
        };
        LargeRangeSender { handle, first: Some(first), cursor, pin, _permit }.measure().await
    };
    Ok(RangeAnswer::Later(measured.boxed()))
}

/// Notes how many keys an encoded `RangeResponse` holds, in case the call turns out slow.
pub fn note_keys_in(mut response: &[u8]) {
    const KVS_FIELD: u32 = 2;
    let mut count = 0;
    while !response.is_empty() {
        let (field, wire_type) = decode_key(&mut response).expect("this member has encoded it");
        skip_field(wire_type, field, &mut response, DecodeContext::default())
            .expect("this member has encoded it");
        if field == KVS_FIELD {
            count += 1;
        }
    }
    note_call(|notes| notes.response_count = Some(count));
}

/// Answers a RangeStream call, in which each chunk is a message of its own.
pub fn in_chunks(handle: &MemberHandle, state: &AppliedState, request: &RangeRequest) -> Result<GrpcReply> {
    let cursor = RangeCursor::start(&state.view, request)?;
    let pin = state.pins.pin(&state.view, cursor.revision());
    let header_revision = state.view.revision();
    let chunks =
        RangeChunkSender { handle: handle.clone(), cursor: Some(cursor), header_revision, pin, permit: None };
    Ok(chunks.into_bulk_reply())
}

/// Waits for the memory that a buffered answer needs, and fails at once if the pool is smaller than that.
/// `alternative` tells the client what it could do instead.
pub async fn acquire_memory(handle: &MemberHandle, needed: usize, alternative: &str) -> Result<MemoryPermit> {
    let allowed = handle.budget.reads.bytes();
    if needed > allowed {
        let cause = format!(
            "etcdserver: this read needs {needed} bytes of memory, and reads may use {allowed}; ask for fewer keys, \
             or {alternative}, or raise --memory-budget-bytes"
        );
        return Err(CallError::new(Code::ResourceExhausted, cause));
    }
    Ok(wait_for_permit(handle, needed).await?)
}

async fn wait_for_permit(handle: &MemberHandle, bytes: usize) -> Result<MemoryPermit, Refusal> {
    let pool = &handle.budget.reads;
    timeout(handle.request_timeout(), pool.acquire(bytes)).await.map_err(|_| pool.refusal())
}

/// A large `RangeResponse`, sent as one message in several pieces.
struct LargeRangeSender {
    handle: MemberHandle,
    /// The first piece, until it has been sent.
    first: Option<BodyPiece>,
    cursor: RangeCursor,
    pin: Pin,
    _permit: MemoryPermit,
}

impl LargeRangeSender {
    /// Measures the rest of the answer and then starts the stream, since a gRPC message begins with its
    /// length.
    async fn measure(mut self) -> Result<GrpcReply> {
        let mut rest = self.cursor.clone();
        let mut totals = Vec::new();
        rest.put_totals(&mut totals);
        let mut bytes = totals.len();
        while !rest.is_done() {
            tokio::task::yield_now().await;
            bytes += rest.skip(&self.pin.view(&self.handle.state().view), PIECE_BYTES)?;
        }
        if let Some(first) = &mut self.first {
            first.promise(bytes);
        }
        Ok(self.into_bulk_reply())
    }
}

impl ReplySource for LargeRangeSender {
    async fn next(&mut self) -> Result<Option<BodyPiece>> {
        if let Some(first) = self.first.take() {
            return Ok(Some(first));
        }
        if self.cursor.is_done() {
            return Ok(None);
        }
        let mut piece = Vec::with_capacity(PIECE_BYTES + PIECE_BYTES / 8);
        self.cursor.fill(&self.pin.view(&self.handle.state().view), PIECE_BYTES, &mut piece)?;
        if self.cursor.is_done() {
            self.cursor.put_totals(&mut piece);
        }
        Ok(Some(BodyPiece::continuation(piece)))
    }
}

/// The answer to a RangeStream call. Only the last chunk has the header and the totals.
struct RangeChunkSender {
    handle: MemberHandle,
    /// `None` once the last chunk has been sent.
    cursor: Option<RangeCursor>,
    header_revision: Revision,
    pin: Pin,
    permit: Option<MemoryPermit>,
}

impl ReplySource for RangeChunkSender {
    async fn next(&mut self) -> Result<Option<BodyPiece>> {
        let Some(cursor) = &mut self.cursor else { return Ok(None) };
        if self.permit.is_none() {
            self.permit = Some(wait_for_permit(&self.handle, STREAMING_BYTES).await?);
        }
        let mut piece = BodyPiece::default();
        piece.push(|out| {
            wire::put_nested(out, 1, |out| {
                cursor.fill(&self.pin.view(&self.handle.state().view), PIECE_BYTES, out)?;
                if cursor.is_done() {
                    self.handle.shared.header_fields().put_header(self.header_revision, out);
                    cursor.put_totals(out);
                }
                Result::<_>::Ok(())
            })
        })?;
        if cursor.is_done() {
            self.cursor = None;
        }
        Ok(Some(piece))
    }
}
