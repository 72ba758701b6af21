//! Large ranges are complete and consistent, whether they are paged, streamed, sorted or read slowly.

use prost::Message;
use retcd_formats::Refusal;
use retcd_formats::etcdserverpb::request_op::Request::RequestPut;
use retcd_formats::etcdserverpb::*;
use retcd_interop::Client;
use retcd_testkit::wait_until;
use tonic::Code;

use crate::server::{Server, assert_refused, delete, put, range, txn};

/// Starts a member and writes 10,000 keys of 20 MB in all, which brings it to revision 101.
pub fn filled(flags: &'static [&'static str]) -> Server {
    let server = Server::start(flags);
    for batch in 0..100 {
        let puts = (0..100)
            .map(|n| RequestPut(put(&format!("/pods/{:05}", batch * 100 + n), vec![batch as u8; 2000])));
        server.answer(server.kv().txn(txn(puts)));
    }
    server
}

fn streamed(client: &Client, request: RangeRequest) -> Vec<RangeResponse> {
    let mut chunks = client.answer(client.kv().range_stream(request));
    std::iter::from_fn(|| client.wait(chunks.message()).unwrap()?.range_response).collect()
}

#[test]
fn pages_at_an_old_revision_count_the_whole_rest() {
    let server = filled(&[]);
    server.answer(server.kv().delete_range(delete("/pods/01", "/pods/07")));
    let mut from = "/pods/".to_owned();
    let mut seen = 0;
    while seen < 10_000 {
        let page = server.answer(server.kv().range(RangeRequest {
            limit: 3000,
            revision: 101,
            ..range(&from, "/pods0")
        }));
        assert_eq!((page.count, page.more, page.header.unwrap().revision), (10_000 - seen, seen < 9000, 102));
        seen += page.kvs.len() as i64;
        from = format!("{}\0", String::from_utf8_lossy(&page.kvs.last().unwrap().key));
    }
    let counted =
        server.answer(server.kv().range(RangeRequest { count_only: true, ..range("/pods/", "/pods0") }));
    assert_eq!((counted.count, counted.kvs.len()), (4000, 0));
}

#[test]
fn merged_chunks_equal_the_range_and_only_the_last_has_totals() {
    let server = filled(&[]);
    for request in
        [range("/pods/", "/pods0"), RangeRequest { limit: 7000, ..range("/", "0") }, range("none", "")]
    {
        let chunks = streamed(&server, request.clone());
        assert!(
            chunks[..chunks.len() - 1]
                .iter()
                .all(|chunk| (chunk.header, chunk.count, chunk.more) == (None, 0, false))
        );
        let merged =
            RangeResponse::decode(&*chunks.iter().flat_map(Message::encode_to_vec).collect::<Vec<_>>())
                .unwrap();
        assert!(merged.header.is_some() && merged == server.answer(server.kv().range(request)));
    }
    for unserved in [
        RangeRequest { sort_order: 2, ..range("a", "b") },
        RangeRequest { min_mod_revision: 2, ..range("a", "b") },
    ] {
        assert_eq!(server.wait(server.kv().range_stream(unserved)).unwrap_err().code(), Code::Unimplemented);
    }
}

#[test]
fn a_slow_stream_keeps_its_revision_through_writes_and_a_compaction() {
    let server = filled(&[]);
    let reader = Client::of(&server.member);
    let mut chunks = reader.answer(reader.kv().range_stream(range("/pods/", "/pods0")));
    server.answer(server.kv().delete_range(delete("/pods/", "/pods0")));
    server.answer(server.kv().compact(CompactionRequest { revision: 102, physical: false }));
    let chunks = std::iter::from_fn(|| reader.wait(chunks.message()).unwrap()?.range_response);
    assert_eq!(chunks.map(|chunk| chunk.kvs.len()).sum::<usize>(), 10_000);
    assert_refused(server.everything(101), Refusal::Compacted);
}

#[test]
fn a_large_sort_is_right() {
    let server = filled(&[]);
    let newest =
        RangeRequest { sort_order: 2, sort_target: 3, limit: 150, keys_only: true, ..range("/", "0") };
    let sorted = server.answer(server.kv().range(newest));
    assert_eq!(
        (&sorted.kvs[0].key[..], &sorted.kvs[149].key[..]),
        (&b"/pods/09900"[..], &b"/pods/09849"[..])
    );
    for undefined in
        [RangeRequest { sort_order: 3, ..range("a", "") }, RangeRequest { sort_target: 5, ..range("a", "") }]
    {
        assert_refused(server.wait(server.kv().range(undefined)), Refusal::InvalidSortOption);
    }
}

#[test]
fn history_is_compacted_unasked() {
    let server = Server::start(&["--auto-compaction-retention=1s"]);
    for _ in 0..3 {
        server.answer(server.kv().put(put("k", "v")));
    }
    wait_until("revision 3 is compacted", || server.everything(3).err());
    assert_eq!(server.everything(4).unwrap().count, 1);
}

#[test]
fn slow_readers_get_everything_though_a_compaction_stops_waiting_for_them() {
    let server = filled(&[]);
    let expected = server.answer(server.kv().range(range("/pods/", "/pods0"))).kvs;
    let bytes_in_use = || server.metric("retcd_memory_budget_in_use_bytes{share=\"reads\"}");
    wait_until("that read is over", || (bytes_in_use() == 0.0).then_some(()));

    // A client reads only while it waits for something.
    let unary_reader = Client::of(&server.member);
    let mut kv = unary_reader.kv();
    let call = async move { kv.range(range("/pods/", "/pods0")).await };
    let mut unary = None;
    unary_reader.wait(async { unary = Some(tokio::spawn(call)) });
    wait_until("its answer has begun", || {
        unary_reader.wait(tokio::task::yield_now());
        (bytes_in_use() > 0.0).then_some(())
    });
    let reader = Client::of(&server.member);
    let mut chunks = reader.answer(reader.kv().range_stream(range("/pods/", "/pods0")));

    server.answer(server.kv().delete_range(delete("/pods/", "/pods0")));
    server.compact(102);
    server.answer(server.maintenance().defragment(DefragmentRequest {}));
    assert!(unary_reader.wait(unary.unwrap()).unwrap().unwrap().into_inner().kvs == expected);
    let chunks = std::iter::from_fn(|| reader.wait(chunks.message()).unwrap()?.range_response);
    assert!(chunks.flat_map(|chunk| chunk.kvs).eq(expected));
}
