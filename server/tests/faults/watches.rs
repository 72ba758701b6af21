//! A watch gets each event once and in order, or is told that its revision is compacted.

use retcd_formats::etcdserverpb::request_op::Request::RequestPut;
use retcd_formats::etcdserverpb::watch_request::RequestUnion;
use retcd_formats::etcdserverpb::*;
use retcd_formats::mvccpb::event::EventType;
use retcd_interop::Client;

use crate::server::{Server, Watch, delete, put, revisions, txn, watch};

#[test]
fn progress_never_overtakes_an_event() {
    let server = Server::start(&[]);
    let (mut stream, _) = Watch::open(&server, watch("k", "", 0));
    let writer = Client::of(&server.member);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for _ in 0..500 {
                writer.answer(writer.kv().put(put("k", "v")));
            }
        });
        let mut seen = 1;
        let mut notices = 0;
        while seen < 501 || notices == 0 {
            stream.ask_progress();
            let response = stream.next();
            for revision in revisions(&response) {
                assert_eq!(revision, seen + 1);
                seen = revision;
            }
            if response.watch_id == -1 {
                assert_eq!(response.header.unwrap().revision, seen);
                notices += 1;
            }
        }
    });
}

#[test]
fn a_watch_with_no_events_is_told_the_revision_of_the_whole_store() {
    let server = Server::start(&["--watch-progress-notify-interval=100ms"]);
    let (mut asked, _) = Watch::open(&server, watch("quiet", "", 0));
    server.answer(server.kv().put(put("other", "v")));
    asked.ask_progress();
    let notice = asked.next();
    assert_eq!((notice.watch_id, notice.header.unwrap().revision), (-1, 2));

    let (mut ticking, _) = Watch::open(
        &server,
        WatchCreateRequest { progress_notify: true, watch_id: 7, ..watch("quiet", "", 0) },
    );
    let notice = ticking.next();
    assert_eq!((notice.watch_id, notice.header.unwrap().revision, notice.events.len()), (7, 2, 0));
}

#[test]
fn a_watch_from_the_future_hears_nothing_before_then() {
    let server = Server::start(&[]);
    let (mut stream, _) = Watch::open(&server, watch("k", "", 4));
    stream.ask_progress();
    // Its answer shows that the request before it has been handled.
    stream.send(RequestUnion::CreateRequest(watch("other", "", 0)));
    assert!(stream.next().created);
    for _ in 0..3 {
        server.answer(server.kv().put(put("k", "v")));
    }
    assert_eq!(revisions(&stream.next()), [4]);
}

#[test]
fn a_stream_that_falls_behind_a_compaction_is_told_so() {
    let server = Server::start(&[]);
    // The stream has a client of its own, which reads nothing while the puts are made.
    let (mut stream, _) = Watch::open(&Client::of(&server.member), watch("k", "", 0));
    for _ in 0..200 {
        server.answer(server.kv().put(put("k", vec![0; 100_000])));
    }
    server.compact(200);
    let mut seen = 1;
    let last = loop {
        let response = stream.next();
        for revision in revisions(&response) {
            assert_eq!(revision, seen + 1);
            seen = revision;
        }
        if response.canceled || seen == 201 {
            break response;
        }
    };
    assert_eq!((last.canceled, last.compact_revision), (true, 200));
}

#[test]
fn a_delete_at_the_compaction_revision_is_delivered() {
    let server = Server::start(&[]);
    server.answer(server.kv().put(put("k", "v")));
    server.answer(server.kv().delete_range(delete("k", "")));
    server.compact(3);
    let server = server.kill_and_restart();
    let events = Watch::open(&server, watch("k", "", 3)).0.next();
    assert_eq!((revisions(&events), events.events[0].r#type()), (vec![3], EventType::Delete));
}

#[test]
fn acting_as_3_4_a_watch_of_a_delete_at_the_compaction_revision_is_told_that_it_is_compacted() {
    let check = |server: &Server| {
        let response = Watch::open(server, watch("k", "", 3)).0.next();
        assert_eq!((response.canceled, response.compact_revision), (true, 4));
    };
    let server = Server::start(&["--etcd-version=3.4"]);
    server.answer(server.kv().put(put("k", "v")));
    server.answer(server.kv().delete_range(delete("k", "")));
    server.compact(3);
    check(&server);
    check(&server.kill_and_restart());
}

#[test]
fn stalled_streams_keep_to_the_budget_and_hold_up_no_other() {
    const SHARE_BYTES: f64 = (4 << 20) as f64;
    let server = Server::start(&["--memory-budget-bytes=16777216"]);
    // This client reads nothing while the puts are made.
    let sleeper = Client::of(&server.member);
    let open = |n: i64| Watch::open(&sleeper, watch(&format!("k{n:02}"), &format!("k{:02}", n + 1), 0)).0;
    let stalled: Vec<_> = (0..20).map(open).collect();
    let (mut healthy, _) = Watch::open(&server, watch("k", "l", 0));
    let mut peak_bytes = 0.0;
    for n in 0..600 {
        server.answer(server.kv().put(put(&format!("k{:02}", n % 20), vec![0; 50_000])));
        assert_eq!(revisions(&healthy.next()), [n + 2]);
        if n % 10 == 0 {
            peak_bytes = server.metric("retcd_memory_budget_in_use_bytes{share=\"watches\"}").max(peak_bytes);
        }
    }
    assert!((SHARE_BYTES / 2.0..=SHARE_BYTES).contains(&peak_bytes), "{peak_bytes} bytes");
    std::thread::scope(|scope| {
        for (n, mut stream) in (0..).zip(stalled) {
            scope.spawn(move || {
                let mut seen = Vec::new();
                while seen.len() < 30 {
                    seen.extend(revisions(&stream.next()));
                }
                assert_eq!(seen, Vec::from_iter((0..30).map(|round| 2 + n + 20 * round)));
            });
        }
    });
}

#[test]
fn catching_up_gives_each_event_once_and_no_part_of_a_revision() {
    let server = Server::start(&[]);
    let write = |client: &Client| {
        let puts = || (0..100).map(|n| RequestPut(put(&format!("k{n}"), "v")));
        for _ in 0..60 {
            client.answer(client.kv().txn(txn(puts())));
        }
    };
    write(&server);
    let writer = Client::of(&server.member);
    std::thread::scope(|scope| {
        scope.spawn(|| write(&writer));
        let mut stream = Watch::open(&server, WatchCreateRequest { prev_kv: true, ..watch("k", "l", 2) }).0;
        let mut seen = Vec::new();
        while seen.len() < 12_000 {
            let response = stream.next();
            assert!(
                response.events.iter().all(|e| e.prev_kv.is_some() == (e.kv.as_ref().unwrap().version > 1))
            );
            seen.extend(revisions(&response));
            assert_eq!(seen.len() % 100, 0);
        }
        assert!(seen.into_iter().eq((0..12_000).map(|n| 2 + n / 100)));
    });
}

#[test]
fn revision_zero_is_now_and_a_negative_one_is_compacted() {
    let server = Server::start(&[]);
    server.answer(server.kv().put(put("k", "old")));
    let (mut stream, _) = Watch::open(&server, watch("k", "", 0));
    server.answer(server.kv().put(put("k", "new")));
    assert_eq!(revisions(&stream.next()), [3]);
    let (_, refused) = Watch::open(&server, watch("k", "", -1));
    assert!(refused.canceled && refused.cancel_reason.contains("compacted"), "{refused:?}");
}

#[test]
fn a_large_revision_comes_in_fragments_if_asked() {
    let server = Server::start(&["--max-request-bytes=200000"]);
    for n in 0..10 {
        server.answer(server.kv().put(put(&format!("k{n}"), vec![0; 150_000])));
    }
    let (mut stream, _) =
        Watch::open(&server, WatchCreateRequest { fragment: true, prev_kv: true, ..watch("k", "l", 0) });
    server.answer(server.kv().delete_range(delete("k", "l")));
    let pieces: Vec<_> =
        (0..3).map(|_| stream.next()).map(|piece| (piece.events.len(), piece.fragment)).collect();
    assert_eq!(pieces, [(4, true), (4, true), (2, false)]);
}

#[test]
fn events_flow_beside_a_huge_answer_that_nobody_reads() {
    let server = Server::start(&[]);
    for n in 0..30 {
        server.answer(server.kv().put(put(&format!("big{n}"), vec![0; 1_000_000])));
    }
    let (mut stream, _) = Watch::open(&server, watch("k", "", 0));
    let _unread = server.answer(server.kv().range_stream(crate::server::range("big", "bih")));
    server.answer(server.kv().put(put("k", "v")));
    assert_eq!(revisions(&stream.next()), [32]);
}
