//! Decoding transactions as deep as etcd takes them. prost gives up at 49 levels, and etcd allows as
//! many as `--max-txn-ops`, so the levels are walked here and prost gets only their leaves.

use bytes::{Buf, BufMut, Bytes};
use prost::encoding::{DecodeContext, WireType, decode_key};
use prost::{DecodeError, Message};

use crate::FormatError;
use crate::etcdserverpb::request_op::Request;
use crate::etcdserverpb::{RequestOp, TxnRequest};
use crate::logpb::LoggedRequest;
use crate::logpb::logged_request::Store;

/// Every walk over a transaction recurses, and up to this depth it fits an ordinary thread's stack.
pub(crate) const DEPTH_MAX: usize = 512;

/// Decodes like the message inside, but to any depth that is allowed.
#[derive(Clone, Debug, Default)]
pub struct Nested<M>(pub M);

/// The caller must have made sure that its stack is large enough.
pub(crate) fn decode_to_any_depth(encoded: Bytes) -> Result<LoggedRequest, FormatError> {
    merged(LoggedRequest::default(), encoded, usize::MAX)
        .map_err(|cause| FormatError::new("a logged request", cause))
}

/// A message on the way from a log entry to its innermost operation.
pub trait Level: Message + Default {
    /// Merges a field that may hold a transaction, or says that this one is of another kind.
    fn descend(
        &mut self,
        tag: u32,
        content: impl FnOnce() -> Result<Bytes, DecodeError>,
        levels_left: usize,
    ) -> Result<bool, DecodeError>;
}

impl Level for LoggedRequest {
    fn descend(
        &mut self,
        tag: u32,
        content: impl FnOnce() -> Result<Bytes, DecodeError>,
        levels_left: usize,
    ) -> Result<bool, DecodeError> {
        if tag == 6 {
            let txn = if let Some(Store::Txn(txn)) = self.store.take() { txn } else { TxnRequest::default() };
            self.store = Some(Store::Txn(merged(txn, content()?, levels_left)?));
        }
        Ok(tag == 6)
    }
}

impl Level for TxnRequest {
    fn descend(
        &mut self,
        tag: u32,
        content: impl FnOnce() -> Result<Bytes, DecodeError>,
        levels_left: usize,
    ) -> Result<bool, DecodeError> {
        let branch = match tag {
            2 => &mut self.success,
            3 => &mut self.failure,
            _ => return Ok(false),
        };
        branch.push(merged(RequestOp::default(), content()?, levels_left)?);
        Ok(true)
    }
}

impl Level for RequestOp {
    fn descend(
        &mut self,
        tag: u32,
        content: impl FnOnce() -> Result<Bytes, DecodeError>,
        levels_left: usize,
    ) -> Result<bool, DecodeError> {
        // Past the limit prost takes over, and soon refuses.
        let descends = tag == 4 && levels_left > 0;
        if descends {
            let txn = if let Some(Request::RequestTxn(txn)) = self.request.take() {
                txn
            } else {
                TxnRequest::default()
            };
            self.request = Some(Request::RequestTxn(merged(txn, content()?, levels_left - 1)?));
        }
        Ok(descends)
    }
}

fn merged<M: Level>(mut message: M, mut bytes: Bytes, levels_left: usize) -> Result<M, DecodeError> {
    while bytes.has_remaining() {
        let (tag, wire_type) = decode_key(&mut bytes)?;
        merge_field(&mut message, tag, wire_type, &mut bytes, levels_left)?;
    }
    Ok(message)
}

fn merge_field(
    message: &mut impl Level,
    tag: u32,
    wire_type: WireType,
    buf: &mut impl Buf,
    levels_left: usize,
) -> Result<(), DecodeError> {
    let content = || {
        let mut content = Bytes::new();
        prost::encoding::bytes::merge(wire_type, &mut content, buf, DecodeContext::default())
            .map(|()| content)
    };
    if message.descend(tag, content, levels_left)? {
        Ok(())
    } else {
        message.merge_field(tag, wire_type, buf, DecodeContext::default())
    }
}

impl<M: Level> Message for Nested<M> {
    fn merge_field(
        &mut self,
        tag: u32,
        wire_type: WireType,
        buf: &mut impl Buf,
        _: DecodeContext,
    ) -> Result<(), DecodeError> {
        merge_field(&mut self.0, tag, wire_type, buf, DEPTH_MAX)
    }

    fn encode_raw(&self, buf: &mut impl BufMut) {
        self.0.encode_raw(buf);
    }

    fn encoded_len(&self) -> usize {
        self.0.encoded_len()
    }

    fn clear(&mut self) {
        self.0.clear();
    }
}
