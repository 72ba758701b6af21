use retcd_formats::etcdserverpb::{DeleteRangeRequest, WatchCreateRequest, WatchResponse};
use retcd_mvcc::{Stamp, WatchStream};

use crate::rig::{Rig, drain};

fn watch(rig: &Rig, request: WatchCreateRequest) -> WatchStream {
    let mut stream = rig.watches.open_stream(1000);
    stream.create(&WatchCreateRequest { key: "k".into(), range_end: "l".into(), ..request }, |_| Ok(()));
    stream
}

/// Each response as its revision and its number of events.
fn outline(responses: Vec<WatchResponse>) -> Vec<(i64, usize)> {
    responses.iter().filter(|r| !r.created).map(|r| (r.header.unwrap().revision, r.events.len())).collect()
}

fn delete_all(rig: &mut Rig) {
    let delete = DeleteRangeRequest { key: "k".into(), range_end: "l".into(), prev_kv: false };
    rig.store.delete_range(&delete, Stamp::default(), &mut Vec::new()).unwrap();
}

#[test]
fn progress_never_overtakes_an_event() {
    let mut rig = Rig::new();
    rig.put("k", "v");
    rig.seal();
    let mut stream = watch(&rig, WatchCreateRequest { start_revision: 2, ..Default::default() });
    stream.request_progress();
    assert_eq!(outline(drain(&mut stream)), [(2, 1)], "silent while behind");
    rig.put("k", "v");
    rig.put("other", "v");
    rig.seal();
    stream.request_progress();
    assert_eq!(outline(drain(&mut stream)), [(3, 1), (4, 0)]);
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
    (0..2).for_each(|_| rig.put("k", "v"));
    rig.seal();
    assert_eq!(outline(drain(&mut stream)), [(4, 1)]);
    (0..2).for_each(|_| stream.tick_progress());
    assert_eq!(outline(drain(&mut stream)), [(4, 0)], "only an interval without events gives progress");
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
    rig.store.compact(3).unwrap();
    rig.settle();
    let rig = rig.crash(0);
    assert_eq!(
        outline(drain(&mut watch(&rig, WatchCreateRequest { start_revision: 3, ..Default::default() }))),
        [(3, 1)]
    );
    let too_old = drain(&mut watch(&rig, WatchCreateRequest { start_revision: 2, ..Default::default() }));
    assert_eq!((too_old[1].canceled, too_old[1].compact_revision), (true, 3));
}

#[test]
fn one_revision_is_split_only_for_those_who_ask() {
    let mut rig = Rig::new();
    (0..5).for_each(|key| rig.put(&format!("k{key}"), &"v".repeat(400)));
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
    [&good, &good, &negative, &inverted].into_iter().for_each(|request| stream.create(request, |_| Ok(())));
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
        assert_eq!(outline(drain(&mut stream)), [expected]);
    }
}
