//! Reads whose answer must be buffered in full before any of it is sent: sorted or filtered ranges, and
//! read-only transactions. A large one is measured first, waits for a memory permit, and runs on the blocking
//! pool.

use std::sync::Arc;

use retcd_config::MemberConfig;
use retcd_core::{AppliedState, PermissionChecks};
use retcd_formats::etcdserverpb::{RangeRequest, TxnRequest};
use retcd_formats::{KeyRange, Refusal, wire};
use retcd_mvcc::{HeaderFields, MemoryEstimate};

use super::range::{PIECE_BYTES, acquire_memory};
use crate::auth::CallingUser;
use crate::grpc::{BodyPiece, GrpcReply, ReplySource, Result};
use crate::limits::{BlockingPool, MemoryPermit};
use crate::runtime::MemberHandle;

/// The most keys that a read may visit on the caller's thread. More would hold up the other calls there.
pub const INLINE_KEYS_MAX: i64 = 2048;
/// The largest answer that is encoded on the caller's thread, for the same reason.
pub const INLINE_BYTES_MAX: usize = 2 << 20;

pub enum ReadRequest {
    Range(RangeRequest),
    /// A range that is answered as the only chunk of a RangeStream.
    Chunk(RangeRequest),
    Txn(TxnRequest),
}

/// An encoded response. A large one holds the permit for its memory.
pub struct BufferedResponse {
    bytes: Vec<u8>,
    permit: Option<MemoryPermit>,
}

#[derive(Clone)]
pub struct BufferedReads {
    handle: MemberHandle,
    blocking_pool: BlockingPool,
}

impl BufferedReads {
    pub fn new(handle: &MemberHandle, config: &MemberConfig) -> BufferedReads {
        BufferedReads { handle: handle.clone(), blocking_pool: BlockingPool::new(config) }
    }

    /// Checks the caller's permissions and encodes the answer. No view is held across a wait, so each step
    /// loads the current one, and the permissions are checked again on the view that is read.
    pub async fn answer(&self, read: ReadRequest, user: CallingUser) -> Result<BufferedResponse> {
        let header_fields = self.handle.shared.header_fields();
        {
            let state = self.handle.state();
            read.check_permissions(&state, &user)?;
            if state.view.keys_visited(read.ranges()) <= INLINE_KEYS_MAX {
                let MemoryEstimate { answer_bytes, .. } = state.view.estimate_memory(read.ranges())?;
                if answer_bytes <= INLINE_BYTES_MAX {
                    return read.answer(&state, header_fields, answer_bytes).map(BufferedResponse::from);
                }
            }
        }
        let read = Arc::new(read);
        let handle = self.handle.clone();
        let estimated = Arc::clone(&read);
        let MemoryEstimate { answer_bytes, scratch_bytes } =
            self.blocking_pool.run(move || handle.state().view.estimate_memory(estimated.ranges())).await??;
        // Leave a margin, since the store may grow before the answer is encoded.
        let answer_bytes = answer_bytes + answer_bytes / 32;
        let needed = answer_bytes + scratch_bytes;
        let mut permit = acquire_memory(&self.handle, needed, "for a plain range in key order").await?;
        let handle = self.handle.clone();
        let answered = self.blocking_pool.run(move || {
            let state = handle.state();
            read.check_permissions(&state, &user)?;
            let mut bytes = read.answer(&state, header_fields, answer_bytes)?;
            bytes.shrink_to(bytes.len() * 2);
            permit.shrink_to(bytes.capacity());
            Ok(BufferedResponse { bytes, permit: Some(permit) })
        });
        answered.await?
    }
}

impl ReadRequest {
    fn ranges(&self) -> impl Iterator<Item = &RangeRequest> {
        let (range, txn) = match self {
            ReadRequest::Range(range) | ReadRequest::Chunk(range) => (Some(range), None),
            ReadRequest::Txn(txn) => (None, Some(txn)),
        };
        range.into_iter().chain(txn.into_iter().flat_map(retcd_mvcc::ranges_of))
    }

    fn check_permissions(&self, state: &AppliedState, user: &CallingUser) -> Result<(), Refusal> {
        match self {
            ReadRequest::Range(range) | ReadRequest::Chunk(range) => {
                state.auth.permit_read(user.caller(), KeyRange::new(&range.key, &range.range_end))
            }
            ReadRequest::Txn(txn) => {
                state.auth.permit_txn(user.caller(), txn, &state.leases, PermissionChecks::NEWEST)
            }
        }
    }

    fn answer(&self, state: &AppliedState, header_fields: HeaderFields, capacity: usize) -> Result<Vec<u8>> {
        let view = &state.view;
        let mut out = Vec::with_capacity(capacity);
        match self {
            ReadRequest::Range(range) => view.range(range, header_fields, &mut out),
            ReadRequest::Chunk(range) => {
                wire::put_nested(&mut out, 1, |out| view.range(range, header_fields, out))
            }
            ReadRequest::Txn(txn) => view.txn(txn, header_fields, &mut out),
        }?;
        Ok(out)
    }
}

impl From<Vec<u8>> for BufferedResponse {
    fn from(bytes: Vec<u8>) -> BufferedResponse {
        BufferedResponse { bytes, permit: None }
    }
}

impl BufferedResponse {
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn into_reply(self) -> GrpcReply {
        if self.permit.is_some() {
            BufferedSender { response: self, sent_bytes: None }.into_bulk_reply()
        } else {
            GrpcReply::encoded(self.bytes)
        }
    }
}

/// Sends a large response as copies of its pieces. The connection never owns the buffer, so it can be freed
/// if the client stops reading.
struct BufferedSender {
    response: BufferedResponse,
    /// `None` until the message's prefix has been sent.
    sent_bytes: Option<usize>,
}

impl ReplySource for BufferedSender {
    async fn next(&mut self) -> Result<Option<BodyPiece>> {
        let Some(sent_bytes) = &mut self.sent_bytes else {
            self.sent_bytes = Some(0);
            let mut head = BodyPiece::default();
            head.push(|_| ());
            head.promise(self.response.bytes.len());
            return Ok(Some(head));
        };
        let Some(piece) = self.response.bytes[*sent_bytes..].chunks(PIECE_BYTES).next() else {
            return Ok(None);
        };
        *sent_bytes += piece.len();
        Ok(Some(BodyPiece::continuation(piece.to_vec())))
    }
}
