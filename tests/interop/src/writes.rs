//! Fills a member with seeded random writes of every kind.

use bytes::Bytes;
use fastrand::Rng;
use retcd_formats::etcdserverpb::compare::{CompareResult, CompareTarget, TargetUnion};
use retcd_formats::etcdserverpb::request_op::Request;
use retcd_formats::etcdserverpb::{
    Compare, DeleteRangeRequest, LeaseGrantRequest, LeaseLeasesRequest, LeaseRevokeRequest, PutRequest,
    RequestOp, TxnRequest,
};

use crate::Client;

const KEYS: u8 = 60;

/// Makes `count` puts, deletes, transactions, grants and revocations, with a compaction half way.
///
/// The same seed makes the same requests of two members that hold the same data.
pub fn write_randomly(client: &Client, rng: &mut Rng, count: usize) {
    let granted = client.answer(client.lease().lease_leases(LeaseLeasesRequest {})).leases;
    let mut leases: Vec<i64> = granted.iter().map(|lease| lease.id).collect();
    leases.sort_unstable();
    for step in 0..count {
        if step == count / 2 {
            client.compact(client.revision() - rng.i64(0..10));
        }
        match rng.u8(..20) {
            0 | 1 => {
                let grant = LeaseGrantRequest { id: rng.i64(1..), ttl: rng.i64(3600..7200) };
                leases.push(client.answer(client.lease().lease_grant(grant)).id);
            }
            2 if !leases.is_empty() => {
                let id = leases.remove(rng.usize(..leases.len()));
                client.answer(client.lease().lease_revoke(LeaseRevokeRequest { id }));
            }
            3..=5 => drop(client.answer(client.kv().delete_range(delete(rng.u8(..KEYS), rng)))),
            6..=9 => drop(client.answer(client.kv().txn(txn(rng, &leases)))),
            _ => drop(client.answer(client.kv().put(put(rng.u8(..KEYS), rng, &leases)))),
        }
    }
}

fn key(number: u8) -> Bytes {
    [b"/key/", &[number][..], b"\xff"].concat().into()
}

fn put(number: u8, rng: &mut Rng, leases: &[i64]) -> PutRequest {
    let len = match rng.u8(..40) {
        0 => 0,
        1 => rng.usize(4_000..20_000),
        _ => rng.usize(1..200),
    };
    let value = (0..len).map(|_| rng.u8(..)).collect();
    let lease = rng.choice(leases).copied().filter(|_| rng.u8(..4) == 0).unwrap_or(0);
    PutRequest { key: key(number), value, lease, prev_kv: rng.bool(), ..Default::default() }
}

/// One key, or up to three.
fn delete(first: u8, rng: &mut Rng) -> DeleteRangeRequest {
    let range_end = if rng.bool() { key(first + rng.u8(1..=3)) } else { Bytes::new() };
    DeleteRangeRequest { key: key(first), range_end, prev_kv: rng.bool() }
}

fn txn(rng: &mut Rng, leases: &[i64]) -> TxnRequest {
    let first = rng.u8(..KEYS);
    let exists = Compare {
        result: CompareResult::Greater.into(),
        target: CompareTarget::Version.into(),
        key: key(first),
        range_end: if rng.bool() { key(first + 2) } else { Bytes::new() },
        target_union: Some(TargetUnion::Version(0)),
    };
    let op = |request| RequestOp { request: Some(request) };
    let mut put = |number| op(Request::RequestPut(put(number, rng, leases)));
    let nested =
        TxnRequest { compare: vec![exists.clone()], success: Vec::new(), failure: vec![put(first + 1)] };
    let success = put(first);
    let failure = vec![put(first), op(Request::RequestTxn(nested))];
    let success = vec![success, op(Request::RequestDeleteRange(delete(first + 1, rng)))];
    TxnRequest { compare: vec![exists], success, failure }
}
