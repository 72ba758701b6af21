//! The target for [`TxnSize`], which measures a transaction before it is decoded.

use prost::Message;
use retcd_formats::etcdserverpb::request_op::Request;
use retcd_formats::etcdserverpb::{Compare, PutRequest, RequestOp, TxnRequest};
use retcd_formats::{Nested, TxnSize};

use crate::FuzzTarget;

const OPS_MAX: usize = 8;

/// A transaction that is refused without decoding must be invalid, and any that decodes must fit the memory
/// that was reserved for it.
pub const TXN_SIZE: FuzzTarget = FuzzTarget {
    name: "txn-size",
    samples: || {
        let op = |request| RequestOp { request: Some(request) };
        let put =
            |key: &'static str| op(Request::RequestPut(PutRequest { key: key.into(), ..Default::default() }));
        let compare = vec![Compare { key: "a".into(), ..Default::default() }; 2];
        let inner = TxnRequest { compare, success: vec![put("b"), put("c")], failure: vec![put("d")] };
        let success = vec![put("e"), op(Request::RequestTxn(inner))];
        vec![TxnRequest { success, ..Default::default() }.encode_to_vec()]
    },
    accepts: |encoded| {
        let size = TxnSize::of(encoded, OPS_MAX);
        let Ok(Nested(txn)) = Nested::<TxnRequest>::decode(encoded) else { return false };
        assert!(size.decoded_bytes >= items(&txn) * size_of::<Compare>().min(size_of::<RequestOp>()));
        // A later field of an operation replaces an earlier one, which the measure has still counted.
        if size.refusal.is_some() && txn.encoded_len() >= encoded.len() {
            assert!(retcd_mvcc::validate::txn(&txn, OPS_MAX).is_err());
        }
        size.refusal.is_none()
    },
};

fn items(txn: &TxnRequest) -> usize {
    let within = |op: &RequestOp| match &op.request {
        Some(Request::RequestTxn(nested)) => 1 + items(nested),
        _ => 1,
    };
    txn.compare.len() + txn.success.iter().chain(&txn.failure).map(within).sum::<usize>()
}
