//! Reads whose answer must be made whole before any of it is sent: sorted or filtered ranges, and
//! transactions. A large one is weighed first, and waits for its share of the memory budget.

use std::sync::Arc;

use retcd_config::Config;
use retcd_core::{PermissionChecks, State};
use retcd_formats::etcdserverpb::{RangeRequest, TxnRequest};
use retcd_formats::{KeyRange, Refusal, wire};
use retcd_mvcc::{HeaderFields, Weight};

use super::access::User;
use super::range::{PIECE_BYTES, acquire_memory};
use crate::grpc::{Frames, Reply, Result, Source};
use crate::limits::{BlockingPool, MemoryPermit};
use crate::runtime::Node;

/// More would hold up the other calls on the thread.
pub const INLINE_KEYS_MAX: i64 = 2048;
pub const INLINE_BYTES_MAX: usize = 2 << 20;

pub enum Read {
    Range(RangeRequest),
    /// As the only chunk of a RangeStream.
    Chunk(RangeRequest),
    Txn(TxnRequest),
}

/// An encoded response.
pub struct BufferedResponse {
    bytes: Vec<u8>,
    permit: Option<MemoryPermit>,
}

#[derive(Clone)]
pub struct BufferedReads {
    node: Node,
    blocking_pool: BlockingPool,
}

impl BufferedReads {
    pub fn new(node: &Node, config: &Config) -> BufferedReads {
        BufferedReads { node: node.clone(), blocking_pool: BlockingPool::new(config) }
    }

    /// No view is held across a wait, so each step looks at a newer one.
    pub async fn answer(&self, read: Read, user: User) -> Result<BufferedResponse> {
        let header_fields = self.node.shared.header_fields();
        {
            let state = self.node.state();
            read.permit(&state, &user)?;
            if state.view.keys_visited(read.ranges()) <= INLINE_KEYS_MAX {
                let Weight { answer_bytes, .. } = state.view.weigh(read.ranges())?;
                if answer_bytes <= INLINE_BYTES_MAX {
                    return read.answer(&state, header_fields, answer_bytes).map(BufferedResponse::from);
                }
            }
        }
        let (read, node) = (Arc::new(read), self.node.clone());
        let weighed = Arc::clone(&read);
        let Weight { answer_bytes, scratch_bytes } =
            self.blocking_pool.run(move || node.state().view.weigh(weighed.ranges())).await??;
        // The store may grow a little meanwhile.
        let answer_bytes = answer_bytes + answer_bytes / 32;
        let permit =
            acquire_memory(&self.node, answer_bytes + scratch_bytes, "for a plain range in key order");
        let (mut permit, node) = (permit.await?, self.node.clone());
        let answered = self.blocking_pool.run(move || {
            let state = node.state();
            read.permit(&state, &user)?;
            let mut bytes = read.answer(&state, header_fields, answer_bytes)?;
            bytes.shrink_to(bytes.len() * 2);
            permit.shrink_to(bytes.capacity());
            Ok(BufferedResponse { bytes, permit: Some(permit) })
        });
        answered.await?
    }
}

impl Read {
    fn ranges(&self) -> impl Iterator<Item = &RangeRequest> {
        let (range, txn) = match self {
            Read::Range(range) | Read::Chunk(range) => (Some(range), None),
            Read::Txn(txn) => (None, Some(txn)),
        };
        range.into_iter().chain(txn.into_iter().flat_map(retcd_mvcc::ranges_of))
    }

    fn permit(&self, state: &State, user: &User) -> Result<(), Refusal> {
        match self {
            Read::Range(range) | Read::Chunk(range) => {
                state.auth.permit_read(user.caller(), KeyRange::new(&range.key, &range.range_end))
            }
            Read::Txn(txn) => {
                state.auth.permit_txn(user.caller(), txn, &state.leases, PermissionChecks::NEWEST)
            }
        }
    }

    fn answer(
        &self,
        State { view, .. }: &State,
        header_fields: HeaderFields,
        capacity: usize,
    ) -> Result<Vec<u8>> {
        let mut out = Vec::with_capacity(capacity);
        match self {
            Read::Range(range) => view.range(range, header_fields, &mut out),
            Read::Chunk(range) => wire::put_nested(&mut out, 1, |out| view.range(range, header_fields, out)),
            Read::Txn(txn) => view.txn(txn, header_fields, &mut out),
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

    pub fn into_reply(self) -> Reply {
        match self.permit.is_some() {
            true => Sending { response: self, sent_bytes: None }.into_bulk_reply(),
            false => Reply::encoded(self.bytes),
        }
    }
}

/// It leaves in copied pieces, so that it can be taken back from a client that stops reading.
struct Sending {
    response: BufferedResponse,
    sent_bytes: Option<usize>,
}

impl Source for Sending {
    async fn next(&mut self) -> Result<Option<Frames>> {
        let Some(sent_bytes) = &mut self.sent_bytes else {
            self.sent_bytes = Some(0);
            let mut head = Frames::default();
            head.push(|_| ());
            head.promise(self.response.bytes.len());
            return Ok(Some(head));
        };
        let piece = self.response.bytes[*sent_bytes..].chunks(PIECE_BYTES).next();
        *sent_bytes += piece.map_or(0, <[u8]>::len);
        Ok(piece.map(|piece| Frames::continuation(piece.to_vec())))
    }
}
