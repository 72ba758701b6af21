//! Reads the ranges and previous values for the answer to a write, once the write has been applied.
//!
//! A small answer is encoded at once. A large one is sent in pieces, like a large Range, so its size is not
//! bounded by memory. Only a sorted or filtered range must be buffered first, under the memory budget.
//!
//! The write has already happened, so no failure here may look like a refusal of it.

use std::collections::VecDeque;

use bytes::Bytes;
use retcd_config::MemberConfig;
use retcd_formats::Refusal;
use retcd_mvcc::{AnswerFrame, MemoryEstimate, Outline, Pin, RangeCursor, WriteAnswer};
use retcd_net::UnsentBytes;
use tokio::time::timeout;

use super::buffered::{INLINE_BYTES_MAX, INLINE_KEYS_MAX};
use super::range::{PIECE_BYTES, STREAMING_BYTES};
use crate::grpc::{BodyPiece, CallError, Code, GrpcReply, ReplySource, Result};
use crate::limits::{BlockingPool, MemoryPermit};
use crate::runtime::MemberHandle;

/// The size of the largest message that a gRPC client accepts.
const MESSAGE_BYTES_MAX: usize = i32::MAX as usize;

#[derive(Clone)]
pub struct WriteAnswers {
    handle: MemberHandle,
    blocking_pool: BlockingPool,
}

/// A part of a large answer: either bytes that are ready, or a range that is read as it is sent.
enum AnswerSegment {
    Encoded(Bytes),
    Unread(RangeCursor),
}

/// A large answer, as one message in several pieces.
struct WriteAnswerSender {
    handle: MemberHandle,
    /// The start of the message, until it has been sent.
    head: Option<BodyPiece>,
    segments: VecDeque<AnswerSegment>,
    pin: Pin,
    _permit: MemoryPermit,
}

impl WriteAnswers {
    pub fn new(handle: &MemberHandle, config: &MemberConfig) -> WriteAnswers {
        WriteAnswers { handle: handle.clone(), blocking_pool: BlockingPool::new(config) }
    }

    pub async fn reply(&self, answer: WriteAnswer, unsent: &UnsentBytes) -> Result<GrpcReply> {
        match answer {
            WriteAnswer::Complete(encoded) => Ok(GrpcReply::encoded(encoded)),
            WriteAnswer::Outline(outline) => {
                Box::pin(self.complete(outline, unsent)).await.map_err(after_write)
            }
        }
    }

    /// Fills the gaps of the outline that apply has left, and sends the result.
    async fn complete(&self, mut outline: Box<Outline>, unsent: &UnsentBytes) -> Result<GrpcReply> {
        if !unsent.has_room() {
            timeout(self.handle.request_timeout(), unsent.room()).await.map_err(|_| Refusal::Timeout)?;
        }
        if let Some(encoded) = self.encode_if_small(&mut outline)? {
            return Ok(GrpcReply::encoded(encoded));
        }

        let handle = self.handle.clone();
        let (outline, estimate) =
            self.blocking_pool.run(move || estimate_sorted_reads(&handle, outline)).await??;
        let mut permit =
            self.wait_for_memory(STREAMING_BYTES + estimate.answer_bytes + estimate.scratch_bytes).await?;
        let handle = self.handle.clone();
        let (mut outline, contents) = self.blocking_pool.run(move || start_reads(&handle, outline)).await??;
        permit.shrink_to(STREAMING_BYTES + estimate.answer_bytes);

        let mut lens = Vec::new();
        let mut total_bytes = 0;
        for content in &contents {
            let len = self.measure(content, &outline.pin).await?;
            lens.push(len);
            total_bytes += len;
            if total_bytes > MESSAGE_BYTES_MAX {
                let cause =
                    "etcdserver: the write was applied, but its answer is larger than a message can be";
                return Err(CallError::new(Code::Unknown, cause));
            }
        }
        let frame = outline.frame(&lens);
        let mut head = BodyPiece::default();
        head.begin(frame.bytes.len() + total_bytes, |_| ());
        let segments = interleave(frame, contents);
        let sending = WriteAnswerSender {
            handle: self.handle.clone(),
            head: Some(head),
            segments,
            pin: outline.pin,
            _permit: permit,
        };
        Ok(sending.into_bulk_reply())
    }

    /// Encodes the whole answer, unless that would hold up the other calls on this thread.
    fn encode_if_small(&self, outline: &mut Outline) -> Result<Option<Vec<u8>>> {
        let view = outline.pin.view(&self.handle.state().view);
        if outline.reads.iter().map(|read| read.keys_visited(&view)).sum::<i64>() > INLINE_KEYS_MAX {
            return Ok(None);
        }
        let mut answer_bytes = 0;
        for read in &outline.reads {
            answer_bytes += read.estimate_memory(&view)?.answer_bytes;
        }
        if answer_bytes > INLINE_BYTES_MAX {
            return Ok(None);
        }
        Ok(Some(outline.encode(&view)?))
    }

    async fn wait_for_memory(&self, needed: usize) -> Result<MemoryPermit> {
        let reads = &self.handle.budget.reads;
        if needed > reads.bytes() {
            let cause = format!(
                "etcdserver: the transaction was applied, but sorting its ranges needs {needed} bytes of memory, and \
                 reads may use {}; ask for fewer keys, or for plain ranges in key order, or raise --memory-budget-bytes",
                reads.bytes()
            );
            return Err(CallError::new(Code::Unknown, cause));
        }
        Ok(timeout(self.handle.request_timeout(), reads.acquire(needed))
            .await
            .map_err(|_| Refusal::Timeout)?)
    }

    /// Returns the encoded length of a segment, yielding to other clients between pieces.
    async fn measure(&self, content: &AnswerSegment, pin: &Pin) -> Result<usize> {
        let mut cursor = match content {
            AnswerSegment::Encoded(bytes) => return Ok(bytes.len()),
            AnswerSegment::Unread(cursor) => cursor.clone(),
        };
        let mut totals = Vec::new();
        cursor.put_totals(&mut totals);
        let mut len = totals.len();
        while !cursor.is_done() {
            tokio::task::yield_now().await;
            len += cursor.skip(&pin.view(&self.handle.state().view), PIECE_BYTES)?;
        }
        Ok(len)
    }
}

/// Makes a failure for damage say that the write has happened, and keeps it from inviting a retry.
fn after_write(failure: CallError) -> CallError {
    match failure {
        CallError::Damage(cause) => CallError::new(
            Code::DataLoss,
            format_args!("etcdserver: the write was applied, but its answer cannot be read: {cause}"),
        ),
        failure => failure,
    }
}

/// Adds up the memory for the reads that must be buffered because no cursor can serve them.
fn estimate_sorted_reads(
    handle: &MemberHandle,
    outline: Box<Outline>,
) -> Result<(Box<Outline>, MemoryEstimate)> {
    let view = outline.pin.view(&handle.state().view);
    let mut estimate = MemoryEstimate::default();
    for read in outline.reads.iter().filter(|read| read.cursor(&view).is_none()) {
        estimate = estimate.and(read.estimate_memory(&view)?);
    }
    Ok((outline, estimate))
}

/// Returns one segment for each read. Only those that must be buffered are read here.
fn start_reads(handle: &MemberHandle, outline: Box<Outline>) -> Result<(Box<Outline>, Vec<AnswerSegment>)> {
    let view = outline.pin.view(&handle.state().view);
    let mut contents = Vec::new();
    for read in &outline.reads {
        if let Some(cursor) = read.cursor(&view) {
            contents.push(AnswerSegment::Unread(cursor));
        } else {
            let mut encoded = Vec::with_capacity(read.estimate_memory(&view)?.answer_bytes);
            read.encode(&view, &mut encoded)?;
            contents.push(AnswerSegment::Encoded(encoded.into()));
        }
    }
    Ok((outline, contents))
}

/// Puts each read's segment into its gap in the frame, which gives the whole message in order.
fn interleave(frame: AnswerFrame, contents: Vec<AnswerSegment>) -> VecDeque<AnswerSegment> {
    let bytes = Bytes::from(frame.bytes);
    let mut segments = VecDeque::new();
    let mut start = 0;
    for (gap, content) in frame.gaps.into_iter().zip(contents) {
        segments.push_back(AnswerSegment::Encoded(bytes.slice(start..gap)));
        segments.push_back(content);
        start = gap;
    }
    segments.push_back(AnswerSegment::Encoded(bytes.slice(start..)));
    segments
}

impl ReplySource for WriteAnswerSender {
    async fn next(&mut self) -> Result<Option<BodyPiece>> {
        if self.head.is_some() {
            return Ok(self.head.take());
        }
        let mut piece = Vec::with_capacity(PIECE_BYTES + PIECE_BYTES / 8);
        while piece.len() < PIECE_BYTES {
            let room = PIECE_BYTES - piece.len();
            let is_done = match self.segments.front_mut() {
                None => break,
                Some(AnswerSegment::Encoded(bytes)) => {
                    piece.extend_from_slice(&bytes.split_to(room.min(bytes.len())));
                    bytes.is_empty()
                }
                Some(AnswerSegment::Unread(cursor)) => {
                    cursor.fill(&self.pin.view(&self.handle.state().view), room, &mut piece)?;
                    if cursor.is_done() {
                        cursor.put_totals(&mut piece);
                    }
                    cursor.is_done()
                }
            };
            if is_done {
                self.segments.pop_front();
            }
        }
        Ok((!piece.is_empty()).then(|| BodyPiece::continuation(piece)))
    }
}
