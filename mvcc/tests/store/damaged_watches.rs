//! Tests of watches on a db whose pages rot, and on one that is replaced.

use std::sync::Arc;
use std::task::{Context, Waker};

use retcd_bolt::{Db, Options};
use retcd_formats::etcdserverpb::watch_create_request::FilterType;
use retcd_formats::etcdserverpb::{DeleteRangeRequest, WatchCreateRequest};
use retcd_formats::schema::EtcdBucket;
use retcd_formats::{Revision, RowRevision};
use retcd_mvcc::{Applied, CommittedDb, Store, StoreFault, StoreOptions, WatchStream, Watches};

use crate::damage::{forty_keys, rot_value, value};
use crate::rig::{Rig, drain, try_poll_once};

/// A stream with one watch, and all that it has been sent.
struct WatchRecord {
    stream: WatchStream,
    /// The revision of each event.
    events: Vec<i64>,
    /// The highest revision up to which a response with events has claimed to be complete.
    complete_through: i64,
    fault: Option<StoreFault>,
}

impl WatchRecord {
    fn start(watches: &Watches, request: WatchCreateRequest) -> WatchRecord {
        let mut stream = watches.open_stream(usize::MAX);
        stream.create(&request, |_| Ok(()));
        WatchRecord { stream, events: Vec::new(), complete_through: 0, fault: None }
    }

    /// Takes one turn, unless the stream has failed, and says whether there may be more to read.
    fn take_turn(&mut self) -> bool {
        if self.fault.is_some() {
            return false;
        }
        let responses = match try_poll_once(&mut self.stream) {
            Ok(Some(responses)) => responses,
            Ok(None) => return false,
            Err(fault) => {
                self.fault = Some(fault);
                return false;
            }
        };
        for response in responses {
            assert!(!response.canceled);
            if !response.events.is_empty() {
                self.complete_through = response.header.unwrap().revision;
            }
            self.events.extend(response.events.iter().map(|event| event.kv.as_ref().unwrap().mod_revision));
        }
        true
    }

    fn read_all(&mut self) {
        for _ in 0..1000 {
            if !self.take_turn() {
                return;
            }
        }
        panic!("the stream neither fails nor catches up");
    }

    fn assert_gets(&mut self, events: impl IntoIterator<Item = i64>) {
        self.read_all();
        assert!(self.fault.is_none(), "{:?}", self.fault);
        assert_eq!(self.events, Vec::from_iter(events));
    }

    /// Checks that the stream fails for `key`, and returns the revision of the row that could not be read.
    fn assert_fails_at(&mut self, key: &str) -> i64 {
        self.read_all();
        match &self.fault {
            Some(StoreFault::DamagedKey { key: named, revision, .. }) if named == key => revision.0,
            other => panic!("{other:?}"),
        }
    }
}

fn keys(key: &str, range_end: &str, start_revision: i64) -> WatchCreateRequest {
    WatchCreateRequest {
        key: key.to_owned().into(),
        range_end: range_end.to_owned().into(),
        start_revision,
        ..Default::default()
    }
}

fn with_previous(request: WatchCreateRequest) -> WatchCreateRequest {
    WatchCreateRequest { prev_kv: true, ..request }
}

#[test]
fn a_damaged_previous_value_stops_only_the_watchers_that_need_it_and_splits_no_revision() {
    let mut rig = forty_keys();
    rot_value(&rig, 20);
    let only_puts = WatchCreateRequest { filters: vec![FilterType::Nodelete.into()], ..keys("k", "l", 0) };
    let requests = [
        with_previous(keys("k", "l", 0)),
        keys("k", "l", 0),
        with_previous(keys("k", "k15", 0)),
        with_previous(only_puts),
    ];
    let [mut needs_it, mut no_previous, mut other_keys, mut no_deletes] =
        requests.map(|request| WatchRecord::start(&rig.watches, request));

    rig.put("k00", "v");
    let delete = DeleteRangeRequest { key: "k10".into(), range_end: "k30".into(), prev_kv: false };
    rig.store.delete_range(&delete, None).unwrap();
    rig.put("k01", "v");
    rig.seal();

    assert_eq!(rig.watches.stats().watchers_behind, 1);
    no_previous.assert_gets([&[42][..], &[43; 20], &[44]].concat());
    other_keys.assert_gets([&[42][..], &[43; 5], &[44]].concat());
    no_deletes.assert_gets([42, 44]);
    let mut comes_late = WatchRecord::start(&rig.watches, with_previous(keys("k", "l", 42)));
    for record in [&mut needs_it, &mut comes_late] {
        record.read_all();
        assert_eq!((record.events.as_slice(), record.complete_through), (&[42][..], 42));
        assert!(matches!(record.fault, Some(StoreFault::DamagedKey { .. })), "{:?}", record.fault);
    }
    WatchRecord::start(&rig.watches, with_previous(keys("k", "l", 44))).assert_gets([44]);
}

#[test]
fn a_watcher_that_damage_has_left_behind_goes_on_from_a_healed_db() {
    let mut rig = forty_keys();
    let mut healed = forty_keys();
    rot_value(&rig, 20);
    let mut stream = rig.watches.open_stream(usize::MAX);
    stream.create(&with_previous(keys("k", "l", 0)), |_| Ok(()));
    for rig in [&mut rig, &mut healed] {
        rig.put("k00", "v");
        rig.put("k20", "v");
        rig.seal();
    }
    rig.watches.jump(healed.seal(), || ());
    let events = drain(&mut stream).into_iter().flat_map(|response| response.events);
    let previous: Vec<_> = events.map(|event| event.prev_kv.unwrap().value).collect();
    assert_eq!(previous, [value(0), value(20)]);
}

#[test]
fn new_rows_that_rot_before_they_are_published_fail_only_their_own_watchers() {
    let mut rig = Rig::new();
    let [mut damaged, mut sound] =
        ["k05", "k15"].map(|key| WatchRecord::start(&rig.watches, keys(key, "", 0)));
    for number in 0..20 {
        rig.put(&format!("k{number:02}"), &value(number));
    }
    rig.committer.stage(rig.store.seal(Applied::default()));
    rig.commit(0);
    rot_value(&rig, 5);
    rig.seal();
    sound.assert_gets([17]);
    assert_eq!(damaged.assert_fails_at("k05"), 7);
}

#[test]
fn a_pass_that_meets_damage_fails_only_the_watchers_whose_rows_are_lost() {
    let mut rig = Rig::new();
    let mut revisions_of_a = Vec::new();
    for number in 0..3020 {
        if (1500..1520).contains(&number) {
            rig.put("b", &value(number));
        } else {
            rig.put("a", "v");
            revisions_of_a.push(rig.store.view().revision().0);
        }
    }
    rig.flush();
    rot_value(&rig, 1510);

    retcd_testkit::for_seeds(6, |rng| {
        let requests = [keys("a", "c", 2), keys("a", "", 2), keys("a", "c", 1522)];
        let mut records = requests.map(|request| WatchRecord::start(&rig.watches, request));
        // Some streams stall in a pass, which the others then step for them.
        for _ in 0..rng.usize(..12) {
            records[rng.usize(..3)].take_turn();
        }
        let [both_keys, other_key, starts_later] = &mut records;
        starts_later.assert_gets(1522..3022);
        other_key.assert_gets(revisions_of_a.iter().copied());
        let lost = both_keys.assert_fails_at("b");
        assert_eq!(both_keys.events, Vec::from_iter(2..lost));
        assert_eq!(both_keys.complete_through, lost - 1);
    });
}

#[test]
fn a_pass_that_lacks_a_previous_value_fails_only_the_watchers_that_want_it() {
    let mut rig = forty_keys();
    for number in 0..3000 {
        rig.put(if number == 1200 { "k20" } else { "k00" }, "v");
    }
    rig.flush();
    rot_value(&rig, 20);
    let mut wants_it = WatchRecord::start(&rig.watches, with_previous(keys("k", "l", 42)));
    let mut other = WatchRecord::start(&rig.watches, keys("k", "l", 42));
    wants_it.take_turn();
    other.assert_gets(42..3042);
    assert_eq!(wants_it.assert_fails_at("k20"), 22);
    assert_eq!((wants_it.events, wants_it.complete_through), (Vec::from_iter(42..1242), 1241));
}

#[test]
fn rows_that_are_out_of_order_in_a_db_without_checksums_are_a_fault() {
    let mut rig = Rig::new();
    for _ in 0..1500 {
        rig.put("k", &"v".repeat(100));
    }
    rig.flush();
    let row_key = |main| RowRevision::first_of(Revision(main)).encode();
    let offset = rig.committer.read().unwrap().locate(EtcdBucket::Key, &row_key(700)).unwrap();
    for wrong_revision in [5, 1400, 9000] {
        let disk = rig.disk.fork();
        let db = Db::open_on(&disk, "/db".as_ref(), Options::default().read_only(true)).unwrap();
        let base = Arc::new(CommittedDb::of(db.read(), "/db".as_ref()).unwrap());
        let store = Store::load(base, StoreOptions { lease_ttl_secs_min: 2, load_threads: 1 }).unwrap();
        disk.rot("/db".as_ref(), offset, &row_key(wrong_revision));

        let message = store.view().hash_kv(Revision::CURRENT).unwrap_err().to_string();
        assert!(message.contains("is out of order"), "{message}");
        let watches = Watches::new(Arc::new(store.view().clone()));
        let mut record = WatchRecord::start(&watches, keys("k", "", 2));
        record.read_all();
        assert!(record.fault.is_some_and(|fault| fault.is_damage()));
        let count = record.events.len() as i64;
        assert!(count <= 698 && record.events == Vec::from_iter(2..2 + count));
    }
}

#[test]
fn a_jump_to_the_same_revision_loses_nothing_however_far_either_db_is_compacted() {
    let compacted = |is_finished: bool| {
        let mut rig = Rig::new();
        for _ in 0..10 {
            rig.put("k", "v");
        }
        rig.store.compact(Revision(6)).unwrap();
        if is_finished {
            rig.settle();
        }
        rig.flush();
        rig
    };
    for is_finished in [false, true] {
        let member = compacted(is_finished);
        let mut healed = compacted(!is_finished).crash(0);
        let mut current = WatchRecord::start(&member.watches, keys("k", "l", 0));
        let mut behind = WatchRecord::start(&member.watches, keys("k", "l", 6));
        member.watches.jump(healed.seal(), || ());
        assert_eq!(member.watches.stats().watchers_behind, 1);
        healed.put("k", "v");
        member.watches.advance(healed.seal(), || ());
        current.assert_gets([12]);
        behind.assert_gets(6..=12);
    }
}

#[test]
fn starting_over_fails_every_open_stream_and_leaves_no_old_event_for_new_ones() {
    let [mut diverged, mut healed] = [Rig::new(), Rig::new()];
    let [mut sending, mut waiting] =
        [(); 2].map(|()| WatchRecord::start(&diverged.watches, keys("k", "", 0)));
    let mut without_watches = diverged.watches.open_stream(usize::MAX);
    diverged.put("k", "wrong");
    diverged.seal();
    let _being_sent = sending.stream.poll_replies(&mut Context::from_waker(Waker::noop()), usize::MAX, true);

    healed.put("k", "right");
    diverged.watches.start_over(healed.seal(), || ());
    for stream in [&mut sending.stream, &mut waiting.stream, &mut without_watches] {
        assert!(matches!(try_poll_once(stream), Err(StoreFault::HistoryReplaced)));
    }
    let mut stream = diverged.watches.open_stream(usize::MAX);
    stream.create(&keys("k", "", 2), |_| Ok(()));
    let events = drain(&mut stream).into_iter().flat_map(|response| response.events);
    assert_eq!(Vec::from_iter(events.map(|event| event.kv.unwrap().value)), ["right"]);
    assert_eq!(diverged.watches.stats().watchers, 1);
}

#[test]
fn a_jump_back_is_a_start_over() {
    let rig = forty_keys();
    let mut record = WatchRecord::start(&rig.watches, keys("k", "l", 0));
    rig.watches.jump(Rig::new().seal(), || ());
    record.read_all();
    assert!(matches!(record.fault, Some(StoreFault::HistoryReplaced)));
}
