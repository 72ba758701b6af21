//! Writes whose answers are far larger than the memory budget, and requests that are far larger decoded.

use prost::Message;
use retcd_formats::Refusal;
use retcd_formats::etcdserverpb::request_op::Request::{
    RequestDeleteRange, RequestPut, RequestRange, RequestTxn,
};
use retcd_formats::etcdserverpb::response_op::Response;
use retcd_formats::etcdserverpb::*;
use retcd_formats::mvccpb::KeyValue;
use tonic::Code;

use crate::ranges::filled;
use crate::server::{PATIENCE, Server, assert_refused, delete, put, range, txn};

/// 8 MiB for reads, and 4 MiB for proposals.
const SMALLEST: &[&str] = &["--memory-budget-bytes=16777216"];

fn kvs_of(response: &ResponseOp) -> &[KeyValue] {
    match response.response.as_ref().unwrap() {
        Response::ResponseRange(range) => &range.kvs,
        Response::ResponseDeleteRange(delete) => &delete.prev_kvs,
        Response::ResponsePut(put) => put.prev_kv.as_slice(),
        Response::ResponseTxn(nested) => kvs_of(&nested.responses[0]),
    }
}

#[test]
fn a_delete_returns_all_its_previous_values() {
    let server = filled(SMALLEST);
    let before = server.answer(server.kv().range(range("/", "0"))).kvs;
    let deleted =
        server.answer(server.kv().delete_range(DeleteRangeRequest { prev_kv: true, ..delete("/", "0") }));
    assert_eq!(deleted.deleted, before.len() as i64);
    assert!(deleted.prev_kvs == before);
}

#[test]
fn each_range_of_a_transaction_sees_just_the_writes_before_it() {
    let server = filled(SMALLEST);
    let before = server.answer(server.kv().range(range("/", "0")));
    let old_revision = before.header.unwrap().revision;
    let all = || RequestRange(range("/", "0"));
    let answer = server.answer(server.kv().txn(txn([
        all(),
        RequestPut(PutRequest { prev_kv: true, ..put("/pods/00000", "new") }),
        RequestTxn(txn([all()])),
        RequestDeleteRange(DeleteRangeRequest { prev_kv: true, ..delete("/pods/00001", "/pods/09000") }),
        all(),
        RequestRange(RangeRequest { sort_order: 2, limit: 1, ..range("/", "0") }),
        RequestRange(RangeRequest { revision: old_revision, ..range("/", "0") }),
    ])));

    let old = &before.kvs[..];
    let new = server.answer(server.kv().range(range("/pods/00000", ""))).kvs;
    let expected: [&[KeyValue]; 7] = [
        old,
        &old[..1],
        &[&new, &old[1..]].concat(),
        &old[1..9000],
        &[&new, &old[9000..]].concat(),
        &old[9999..],
        old,
    ];
    assert_eq!(answer.responses.len(), expected.len());
    for (n, (response, expected)) in answer.responses.iter().zip(expected).enumerate() {
        assert!(kvs_of(response) == expected, "response {n}");
    }
}

#[test]
fn a_sorted_range_that_cannot_fit_says_that_its_write_has_happened() {
    let server = filled(SMALLEST);
    let sorted = RequestRange(RangeRequest { sort_order: 2, ..range("/", "0") });
    let failure = server.wait(server.kv().txn(txn([RequestPut(put("k", "v")), sorted]))).unwrap_err();
    assert!(failure.code() == Code::Unknown && failure.message().contains("was applied"), "{failure}");
    assert_eq!(server.answer(server.kv().range(range("k", ""))).count, 1);
}

#[test]
fn a_transaction_is_refused_before_it_is_decoded() {
    let server = Server::start(SMALLEST);
    let send = |request: Vec<u8>| server.call_encoded("KV/Txn", request, PATIENCE);
    assert_refused(send(b"\x12\x00".repeat(700_000)), Refusal::TooManyOps);

    // These stay within --max-txn-ops at every level.
    let nest = |count, inner: TxnRequest| txn(std::iter::repeat_n(RequestTxn(inner), count));
    let empty_ops = TxnRequest { success: vec![RequestOp::default(); 8], ..Default::default() };
    assert_refused(send(nest(40, nest(40, nest(30, empty_ops))).encode_to_vec()), Refusal::KeyNotFound);
    let too_wide = send(nest(40, nest(40, nest(40, TxnRequest::default()))).encode_to_vec()).unwrap_err();
    assert!(
        too_wide.code() == Code::ResourceExhausted && too_wide.message().contains("--memory-budget-bytes")
    );
    send(nest(40, nest(40, TxnRequest::default())).encode_to_vec()).unwrap();
}
