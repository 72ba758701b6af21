//! Decodes transactions that are nested as deeply as etcd allows. prost stops at 49 levels, while etcd allows
//! as many as `--max-txn-ops`. So this module walks the levels itself, and gives prost only the fields that
//! hold no transaction.

use bytes::{Buf, BufMut, Bytes};
use prost::encoding::{DecodeContext, WireType, decode_key};
use prost::{DecodeError, Message};

use crate::FormatError;
use crate::etcdserverpb::request_op::Request;
use crate::etcdserverpb::{RequestOp, TxnRequest};
use crate::logpb::LoggedRequest;
use crate::logpb::logged_request::StoreRequest;

/// Every walk over a transaction recurses, and up to this depth it fits an ordinary thread's stack.
pub(crate) const DEPTH_MAX: usize = 512;

/// The field of a `LoggedRequest` that holds a transaction.
pub(crate) const LOGGED_TXN_FIELD: u32 = 6;
/// The fields of a `TxnRequest`.
pub(crate) const COMPARE_FIELD: u32 = 1;
pub(crate) const SUCCESS_FIELD: u32 = 2;
pub(crate) const FAILURE_FIELD: u32 = 3;
/// The field of a `RequestOp` that holds a nested transaction.
pub(crate) const NESTED_TXN_FIELD: u32 = 4;

/// A wrapper that decodes like the message inside it, but accepts transactions as deep as retcd allows.
#[derive(Clone, Debug, Default)]
pub struct Nested<M>(pub M);

/// Decodes a logged request with no limit on its depth. The caller must make sure that its stack is large
/// enough.
pub(crate) fn decode_to_any_depth(encoded: Bytes) -> Result<LoggedRequest, FormatError> {
    merged(LoggedRequest::default(), encoded, usize::MAX)
        .map_err(|cause| FormatError::new("a logged request", cause))
}

/// A message on the way from a log entry to its innermost operation.
pub trait TxnLevel: Message + Default {
    /// Merges the field `tag` and returns true, if it is one that may hold a transaction. For any other field
    /// it returns false without calling `content`.
    fn descend(
        &mut self,
        tag: u32,
        content: impl FnOnce() -> Result<Bytes, DecodeError>,
        levels_left: usize,
    ) -> Result<bool, DecodeError>;
}

impl TxnLevel for LoggedRequest {
    fn descend(
        &mut self,
        tag: u32,
        content: impl FnOnce() -> Result<Bytes, DecodeError>,
        levels_left: usize,
    ) -> Result<bool, DecodeError> {
        if tag != LOGGED_TXN_FIELD {
            return Ok(false);
        }
        let txn = match self.store_request.take() {
            Some(StoreRequest::Txn(txn)) => txn,
            _ => TxnRequest::default(),
        };
        self.store_request = Some(StoreRequest::Txn(merged(txn, content()?, levels_left)?));
        Ok(true)
    }
}

impl TxnLevel for TxnRequest {
    fn descend(
        &mut self,
        tag: u32,
        content: impl FnOnce() -> Result<Bytes, DecodeError>,
        levels_left: usize,
    ) -> Result<bool, DecodeError> {
        let branch = match tag {
            SUCCESS_FIELD => &mut self.success,
            FAILURE_FIELD => &mut self.failure,
            _ => return Ok(false),
        };
        branch.push(merged(RequestOp::default(), content()?, levels_left)?);
        Ok(true)
    }
}

impl TxnLevel for RequestOp {
    fn descend(
        &mut self,
        tag: u32,
        content: impl FnOnce() -> Result<Bytes, DecodeError>,
        levels_left: usize,
    ) -> Result<bool, DecodeError> {
        // Past the limit prost decodes the field, and fails once it reaches its own limit.
        if tag != NESTED_TXN_FIELD || levels_left == 0 {
            return Ok(false);
        }
        let txn = match self.request.take() {
            Some(Request::RequestTxn(txn)) => txn,
            _ => TxnRequest::default(),
        };
        self.request = Some(Request::RequestTxn(merged(txn, content()?, levels_left - 1)?));
        Ok(true)
    }
}

fn merged<M: TxnLevel>(mut message: M, mut bytes: Bytes, levels_left: usize) -> Result<M, DecodeError> {
    while bytes.has_remaining() {
        let (tag, wire_type) = decode_key(&mut bytes)?;
        merge_field(&mut message, tag, wire_type, &mut bytes, levels_left)?;
    }
    Ok(message)
}

fn merge_field(
    message: &mut impl TxnLevel,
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
    let is_merged = message.descend(tag, content, levels_left)?;
    if is_merged { Ok(()) } else { message.merge_field(tag, wire_type, buf, DecodeContext::default()) }
}

impl<M: TxnLevel> Message for Nested<M> {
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
