//! Tests of what one watch stream is sent: events, progress, fragments, and cancellations at a compaction.

use std::sync::Arc;

use retcd_formats::etcdserverpb::request_op::Request;
use retcd_formats::etcdserverpb::watch_create_request::FilterType;
use retcd_formats::etcdserverpb::{
    DeleteRangeRequest, PutRequest, RequestOp, TxnRequest, WatchCreateRequest, WatchResponse,
};
use retcd_formats::{EtcdVersion, Revision};
use retcd_mvcc::{TxnPlan, WatchStream};

use crate::rig::{Rig, drain};

fn watch(rig: &Rig, request: WatchCreateRequest) -> WatchStream {
    let mut stream = rig.watches.open_stream(1000);
    stream.create(&WatchCreateRequest { key: "k".into(), range_end: "l".into(), ..request }, |_| Ok(()));
    stream
}

/// Each response as its revision and its number of events.
fn revisions_and_counts(responses: Vec<WatchResponse>) -> Vec<(i64, usize)> {
    responses.iter().filter(|r| !r.created).map(|r| (r.header.unwrap().revision, r.events.len())).collect()
}

fn delete_all(rig: &mut Rig) {
    let delete = DeleteRangeRequest { key: "k".into(), range_end: "l".into(), prev_kv: false };
    rig.store.delete_range(&delete, None).unwrap();
}

#[test]
fn progress_never_overtakes_an_event() {
    let mut rig = Rig::new();
    rig.put("k", "v");
    rig.seal();
    let mut stream = watch(&rig, WatchCreateRequest { start_revision: 2, ..Default::default() });
    stream.request_progress();
    assert_eq!(revisions_and_counts(drain(&mut stream)), [(2, 1)], "silent while behind");
    rig.put("k", "v");
    rig.put("other", "v");
    rig.seal();
    stream.request_progress();
    assert_eq!(revisions_and_counts(drain(&mut stream)), [(3, 1), (4, 0)]);
}

#[test]
fn a_watch_on_the_future_is_told_nothing_before_it() {
    let mut rig = Rig::new();
    let mut stream =
        watch(&rig, WatchCreateRequest { start_revision: 4, progress_notify: true, ..Default::default() });
    rig.put("k", "v");
    rig.seal();
    stream.request_progress();
    stream.tick_progress();
    for _ in 0..2 {
        rig.put("k", "v");
    }
    rig.seal();
    assert_eq!(revisions_and_counts(drain(&mut stream)), [(4, 1)]);
    for _ in 0..2 {
        stream.tick_progress();
    }
    assert_eq!(
        revisions_and_counts(drain(&mut stream)),
        [(4, 0)],
        "only an interval without events gives progress"
    );
}

#[test]
fn a_stream_that_does_not_read_holds_little_and_misses_nothing() {
    let mut rig = Rig::new();
    let mut stream = watch(&rig, Default::default());
    for _ in 0..100 {
        rig.put("k", &"v".repeat(100_000));
        rig.seal();
    }
    assert!(rig.watches.stats().replies_pending < 15);
    let revisions: Vec<_> =
        drain(&mut stream).into_iter().flat_map(|r| r.events).map(|e| e.kv.unwrap().mod_revision).collect();
    assert_eq!(revisions, Vec::from_iter(2..102));
    drop(stream);
    assert_eq!((rig.watches.stats().streams, rig.watches.stats().watchers), (0, 0));
}

#[test]
fn a_delete_at_the_compaction_revision_is_still_delivered() {
    let mut rig = Rig::new();
    rig.put("k", "v");
    delete_all(&mut rig);
    rig.store.compact(Revision(3)).unwrap();
    rig.settle();
    let rig = rig.crash(0);
    assert_eq!(
        revisions_and_counts(drain(&mut watch(
            &rig,
            WatchCreateRequest { start_revision: 3, ..Default::default() }
        ))),
        [(3, 1)]
    );
    let too_old = drain(&mut watch(&rig, WatchCreateRequest { start_revision: 2, ..Default::default() }));
    assert_eq!((too_old[1].canceled, too_old[1].compact_revision), (true, 3));
}

/// Revision 4 deletes `k1`, and puts `k2` before or after that, or not at all. It is then compacted.
fn compacted_at_a_delete(put_at: Option<usize>, version: EtcdVersion) -> Rig {
    let mut rig = Rig::new();
    rig.put("k1", "v");
    rig.put("k2", "v");
    let delete = DeleteRangeRequest { key: "k1".into(), ..Default::default() };
    let mut requests = vec![Request::RequestDeleteRange(delete)];
    if let Some(place) = put_at {
        requests.insert(place, Request::RequestPut(PutRequest { key: "k2".into(), ..Default::default() }));
    }
    let success = requests.into_iter().map(|request| RequestOp { request: Some(request) }).collect();
    let txn = TxnRequest { success, ..Default::default() };
    let plan = TxnPlan::new(rig.store.view(), &txn).unwrap();
    rig.store.txn(&plan, None).unwrap();
    rig.put("k3", "v");
    rig.store.compact(Revision(4)).unwrap();
    rig.watches.advance(Arc::new(rig.store.view().clone()), || ());
    assert!(rig.store.advance_compaction(rig.now, version));
    rig
}

/// The number of events from `start_revision` on, or the revision at which the client is told to resume.
fn events_from(rig: &Rig, start_revision: i64, request: WatchCreateRequest) -> Result<usize, i64> {
    let mut stream = rig.watches.open_stream(usize::MAX);
    stream.create(&WatchCreateRequest { start_revision, ..request }, |_| Ok(()));
    let responses = drain(&mut stream);
    match responses.iter().find(|response| response.canceled) {
        Some(canceled) => Err(canceled.compact_revision),
        None => Ok(responses.iter().map(|response| response.events.len()).sum()),
    }
}

fn all_keys() -> WatchCreateRequest {
    WatchCreateRequest { key: "k".into(), range_end: "l".into(), ..Default::default() }
}

#[test]
fn a_watch_that_would_miss_a_delete_at_the_compaction_revision_is_told_that_it_is_compacted() {
    for put_at in [None, Some(0), Some(1)] {
        let puts = usize::from(put_at.is_some());
        let check = |rig: &Rig| {
            let one_key = |key: &'static str| WatchCreateRequest { key: key.into(), ..Default::default() };
            let only_puts = WatchCreateRequest { filters: vec![FilterType::Nodelete.into()], ..all_keys() };
            assert_eq!(events_from(rig, 4, all_keys()), Err(5));
            assert_eq!(events_from(rig, 4, one_key("k1")), Err(5));
            assert_eq!(events_from(rig, 5, all_keys()), Ok(1));
            assert_eq!(events_from(rig, 4, one_key("k2")), Ok(puts));
            assert_eq!(events_from(rig, 4, only_puts), Ok(puts + 1));
        };
        let mut rig = compacted_at_a_delete(put_at, EtcdVersion::V3_4);
        assert_eq!(events_from(&rig, 4, all_keys()), Ok(puts + 2), "nothing is removed yet");
        rig.settle();
        rig.seal();
        assert_eq!(rig.stored_rows(), 2, "as in etcd 3.4, the tombstone is gone");
        check(&rig);

        let restarted = rig.crash(0);
        check(&restarted);

        let lagging = Rig::new();
        lagging.watches.jump(Arc::new(restarted.store.view().clone()), || ());
        check(&lagging);
    }
}

#[test]
fn a_compaction_revision_that_kept_its_tombstones_can_be_watched() {
    for put_at in [None, Some(0), Some(1)] {
        let events = 2 + usize::from(put_at.is_some());
        let mut rig = compacted_at_a_delete(put_at, EtcdVersion::NEWEST);
        rig.settle();
        rig.seal();
        assert_eq!(events_from(&rig, 4, all_keys()), Ok(events));
        assert_eq!(events_from(&rig.crash(0), 4, all_keys()), Ok(events));
    }
}

#[test]
fn a_compaction_revision_of_puts_can_be_watched_by_the_member_that_applied_it() {
    let mut rig = Rig::new();
    rig.put("k", "v");
    rig.store.compact(Revision(2)).unwrap();
    rig.settle();
    rig.seal();
    assert_eq!(events_from(&rig, 2, all_keys()), Ok(1));
}

#[test]
fn one_revision_is_split_only_for_those_who_ask() {
    let mut rig = Rig::new();
    for key in 0..5 {
        rig.put(&format!("k{key}"), &"v".repeat(400));
    }
    rig.seal();
    let mut streams = [false, true]
        .map(|fragment| watch(&rig, WatchCreateRequest { fragment, prev_kv: true, ..Default::default() }));
    delete_all(&mut rig);
    rig.seal();
    let shapes = streams
        .each_mut()
        .map(|stream| drain(stream)[1..].iter().map(|r| (r.events.len(), r.fragment)).collect::<Vec<_>>());
    assert_eq!(shapes, [vec![(5, false)], vec![(2, true), (2, true), (1, false)]]);
}

#[test]
fn bad_watches_are_created_and_canceled_at_once() {
    let mut stream = Rig::new().watches.open_stream(1000);
    let good = WatchCreateRequest { key: "k".into(), watch_id: 5, ..Default::default() };
    let negative = WatchCreateRequest { start_revision: -1, ..good.clone() };
    let inverted = WatchCreateRequest { range_end: "a".into(), ..good.clone() };
    for request in [&good, &good, &negative, &inverted] {
        stream.create(request, |_| Ok(()));
    }
    let replies: Vec<_> =
        drain(&mut stream).into_iter().map(|r| (r.watch_id, r.canceled, r.cancel_reason)).collect();
    let refused = |reason: &str| (-1, true, reason.to_owned());
    assert_eq!(
        replies,
        [
            (5, false, String::new()),
            refused("mvcc: duplicate watch ID provided on the WatchStream"),
            refused("etcdserver: mvcc: required revision has been compacted"),
            refused("mvcc: watcher range is empty"),
        ]
    );
}

#[test]
fn one_watch_that_is_behind_silences_progress_for_its_stream() {
    let mut rig = Rig::new();
    rig.put("k", "v");
    rig.seal();
    let mut stream = watch(&rig, Default::default());
    stream
        .create(&WatchCreateRequest { key: "k".into(), start_revision: 2, ..Default::default() }, |_| Ok(()));
    for expected in [(2, 1), (2, 0)] {
        stream.request_progress();
        assert_eq!(revisions_and_counts(drain(&mut stream)), [expected]);
    }
}
