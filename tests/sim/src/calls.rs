//! The requests that clients make.

use bytes::Bytes;
use fastrand::Rng;
use prost::Message;
use retcd_formats::etcdserverpb::compare::{CompareTarget, TargetUnion};
use retcd_formats::etcdserverpb::request_op::Request;
use retcd_formats::etcdserverpb::response_op::Response;
use retcd_formats::etcdserverpb::*;
use retcd_formats::logpb::logged_request::Store;
use retcd_formats::mvccpb::KeyValue;
use retcd_mvcc::{HeaderFields, View};

use crate::model::{Answer, Keys, Model};

const KEYS: u8 = 40;
pub const LEASE_TTL_SECS: i64 = 3;

pub fn all_keys() -> Keys {
    key(0)..key(KEYS)
}

pub fn some_keys(rng: &mut Rng) -> Keys {
    let first = rng.u8(..KEYS);
    key(first)..key(rng.u8(first + 1..=KEYS))
}

/// It aims at what `model` holds, which may have changed by the time that it is applied.
pub fn write(rng: &mut Rng, model: &Model) -> Store {
    match rng.u8(..50) {
        0 => Store::Compaction(CompactionRequest {
            revision: model.revision - rng.i64(-1..30),
            physical: false,
        }),
        1 | 2 => Store::LeaseGrant(LeaseGrantRequest { id: rng.i64(1..), ttl: LEASE_TTL_SECS }),
        3 if rng.u8(..4) == 0 => Store::LeaseRevoke(LeaseRevokeRequest { id: some_lease(rng, model) }),
        _ => {
            let compare = (0..rng.u8(..3)).map(|_| is_unchanged(rng.u8(..KEYS), model)).collect();
            Store::Txn(TxnRequest {
                compare,
                success: operations(rng, model),
                failure: operations(rng, model),
            })
        }
    }
}

pub fn some_lease(rng: &mut Rng, model: &Model) -> i64 {
    rng.choice(&model.leases).copied().unwrap_or(1)
}

/// Any response begins with a header, and only a transaction's is looked at further.
pub fn decode_answer(is_txn: bool, response: &[u8]) -> Answer {
    if !is_txn {
        let header = CompactionResponse::decode(response).expect("a response").header;
        return Answer { revision: header.expect("a header").revision, ..Answer::default() };
    }
    let TxnResponse { header, succeeded, responses } = TxnResponse::decode(response).expect("a response");
    let mut answer = Answer { revision: header.expect("a header").revision, succeeded, ..Answer::default() };
    for response in responses.into_iter().flat_map(|op| op.response) {
        match response {
            Response::ResponseRange(range) => answer.ranges.push(range.kvs),
            Response::ResponseDeleteRange(delete) => answer.deleted.push(delete.deleted),
            Response::ResponsePut(_) | Response::ResponseTxn(_) => {}
        }
    }
    answer
}

pub fn read(view: &View, keys: &Keys, revision: i64) -> retcd_mvcc::Result<Vec<KeyValue>> {
    let mut response = Vec::new();
    view.range(&RangeRequest { revision, ..range(keys.clone()) }, HeaderFields::default(), &mut response)?;
    let RangeResponse { kvs, count, .. } = RangeResponse::decode(&*response).expect("a response");
    assert_eq!(count as usize, kvs.len());
    Ok(kvs)
}

fn key(number: u8) -> Bytes {
    format!("/key/{number:02}").into()
}

fn range(keys: Keys) -> RangeRequest {
    RangeRequest { key: keys.start, range_end: keys.end, ..Default::default() }
}

fn is_unchanged(number: u8, model: &Model) -> Compare {
    let modified =
        model.range(&(key(number)..key(number + 1)), i64::MAX).pop().map_or(0, |kv| kv.mod_revision);
    let target_union = Some(TargetUnion::ModRevision(modified));
    Compare { key: key(number), target: CompareTarget::Mod.into(), target_union, ..Default::default() }
}

/// A transaction may write a key only once, so each operation has a stretch of its own.
fn operations(rng: &mut Rng, model: &Model) -> Vec<RequestOp> {
    let mut stretches = Vec::from_iter((0..KEYS).step_by(4));
    rng.shuffle(&mut stretches);
    stretches.truncate(rng.usize(1..4));
    let operation = |first: u8| match rng.u8(..10) {
        0 => Request::RequestDeleteRange(DeleteRangeRequest {
            key: key(first),
            range_end: key(first + rng.u8(1..=4)),
            prev_kv: false,
        }),
        1 | 2 => Request::RequestRange(range(some_keys(rng))),
        _ => {
            // Some take several pages.
            let bytes = if rng.u8(..30) == 0 { rng.usize(..10_000) } else { rng.usize(..300) };
            let value = rng.u64(..).to_be_bytes().repeat(1 + bytes / 8).into();
            let lease = if rng.u8(..8) == 0 { some_lease(rng, model) } else { 0 };
            Request::RequestPut(PutRequest {
                key: key(first + rng.u8(..4)),
                value,
                lease,
                ..Default::default()
            })
        }
    };
    stretches.into_iter().map(operation).map(|request| RequestOp { request: Some(request) }).collect()
}
