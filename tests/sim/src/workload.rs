//! The requests that clients make, and the decoding of their responses.

use bytes::Bytes;
use fastrand::Rng;
use prost::Message;
use retcd_core::LoggedChange;
use retcd_formats::Revision;
use retcd_formats::etcdserverpb::compare::CompareTarget;
use retcd_formats::etcdserverpb::request_op::Request;
use retcd_formats::etcdserverpb::response_op::Response;
use retcd_formats::etcdserverpb::*;
use retcd_formats::logpb::logged_request::StoreRequest;
use retcd_formats::mvccpb::KeyValue;
use retcd_mvcc::{HeaderFields, View};

use crate::model::{KEYS, KeySpan, ModelAnswer, SimModel, key};

pub const LEASE_TTL_SECS: i64 = 3;
/// No write is charged more than this against the quota.
pub const WRITE_BYTES_MAX: u64 = 32 << 10;
/// Each operation of a transaction keeps to its own stretch of this many keys, since no key may be written twice.
const STRETCH_KEYS: u8 = 4;

pub fn all_keys() -> KeySpan {
    key(0)..key(KEYS)
}

pub fn some_keys(rng: &mut Rng) -> KeySpan {
    let first = rng.u8(..KEYS);
    key(first)..key(rng.u8(first + 1..=KEYS))
}

/// A write that aims at what `model` holds now. That may have changed by the time the write is applied.
pub fn write(rng: &mut Rng, model: &SimModel) -> StoreRequest {
    match rng.u8(..50) {
        0 => StoreRequest::Compaction(CompactionRequest {
            revision: model.revision.0 - rng.i64(-1..30),
            physical: false,
        }),
        1 | 2 => StoreRequest::LeaseGrant(LeaseGrantRequest { id: rng.i64(1..), ttl: LEASE_TTL_SECS }),
        3 if rng.u8(..4) == 0 => StoreRequest::LeaseRevoke(LeaseRevokeRequest { id: some_lease(rng, model) }),
        _ => {
            let compare = (0..rng.u8(..3)).map(|_| is_unchanged(rng.u8(..KEYS), model)).collect();
            StoreRequest::Txn(TxnRequest {
                compare,
                success: operations(rng, model),
                failure: operations(rng, model),
            })
        }
    }
}

pub fn some_lease(rng: &mut Rng, model: &SimModel) -> i64 {
    rng.choice(&model.leases).copied().unwrap_or(1)
}

/// Every response begins with a header. Only a transaction's is looked at further.
pub fn decode_response(change: &LoggedChange, response: &[u8]) -> ModelAnswer {
    if !matches!(change, LoggedChange::Store(StoreRequest::Txn(_))) {
        let header = CompactionResponse::decode(response).expect("a response").header;
        return ModelAnswer {
            revision: Revision(header.expect("a header").revision),
            ..ModelAnswer::default()
        };
    }
    let TxnResponse { header, succeeded, responses } = TxnResponse::decode(response).expect("a response");
    let mut answer = ModelAnswer {
        revision: Revision(header.expect("a header").revision),
        succeeded,
        ..ModelAnswer::default()
    };
    for response in responses.into_iter().flat_map(|op| op.response) {
        match response {
            Response::ResponseRange(range) => answer.ranges.push(range.kvs),
            Response::ResponseDeleteRange(delete) => answer.deleted.push(delete.deleted),
            Response::ResponsePut(_) | Response::ResponseTxn(_) => {}
        }
    }
    answer
}

pub fn read(view: &View, keys: &KeySpan, revision: Revision) -> retcd_mvcc::Result<Vec<KeyValue>> {
    let mut response = Vec::new();
    view.range(
        &RangeRequest { revision: revision.0, ..range(keys.clone()) },
        HeaderFields::default(),
        &mut response,
    )?;
    let RangeResponse { kvs, count, .. } = RangeResponse::decode(&*response).expect("a response");
    assert_eq!(count as usize, kvs.len());
    Ok(kvs)
}

fn range(keys: KeySpan) -> RangeRequest {
    RangeRequest { key: keys.start, range_end: keys.end, ..Default::default() }
}

/// Half of the keys are compared by their lease. The index lacks that, so apply must read a row, and can meet
/// rot.
fn is_unchanged(number: u8, model: &SimModel) -> Compare {
    let target = if number.is_multiple_of(2) { CompareTarget::Mod } else { CompareTarget::Lease };
    let target_union = Some(model.compared_field(&key(number), target));
    Compare { key: key(number), target: target.into(), target_union, ..Default::default() }
}

fn operations(rng: &mut Rng, model: &SimModel) -> Vec<RequestOp> {
    let mut stretches: Vec<_> = (0..KEYS).step_by(STRETCH_KEYS.into()).collect();
    rng.shuffle(&mut stretches);
    stretches.truncate(rng.usize(1..4));
    stretches.into_iter().map(|first| RequestOp { request: Some(operation(first, rng, model)) }).collect()
}

fn operation(first: u8, rng: &mut Rng, model: &SimModel) -> Request {
    match rng.u8(..10) {
        0 => {
            let range_end = key(first + rng.u8(1..=STRETCH_KEYS));
            Request::RequestDeleteRange(DeleteRangeRequest { key: key(first), range_end, prev_kv: false })
        }
        1 | 2 => Request::RequestRange(range(some_keys(rng))),
        _ => {
            let lease = if rng.u8(..8) == 0 { some_lease(rng, model) } else { 0 };
            let key = key(first + rng.u8(..STRETCH_KEYS));
            Request::RequestPut(PutRequest { key, value: value(rng), lease, ..Default::default() })
        }
    }
}

fn value(rng: &mut Rng) -> Bytes {
    // A few values take several pages.
    let bytes = if rng.u8(..30) == 0 { rng.usize(..10_000) } else { rng.usize(..300) };
    rng.u64(..).to_be_bytes().repeat(1 + bytes / 8).into()
}
