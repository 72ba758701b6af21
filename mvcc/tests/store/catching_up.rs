//! Tests of what many watchers cost when they are behind, or when their clients do not read.

use std::collections::BTreeMap;
use std::ops::Range;

use retcd_formats::etcdserverpb::{WatchCreateRequest, WatchResponse};
use retcd_mvcc::WatchStream;

use crate::rig::{Rig, drain, poll_once};

/// A store whose every revision puts one numbered key.
struct NumberedStore {
    rig: Rig,
    /// The key of each revision, from revision 2 on.
    keys: Vec<usize>,
}

/// A stream, and what each of its watches has been sent.
struct WatchClient {
    stream: WatchStream,
    watches: BTreeMap<i64, Watched>,
    /// The watches that the server has yet to confirm, in order.
    asked: Vec<Watched>,
}

struct Watched {
    keys: Range<usize>,
    /// The first revision of which it has not heard.
    next: i64,
}

fn key(number: usize) -> String {
    format!("k{number:06}")
}

impl NumberedStore {
    fn new() -> NumberedStore {
        NumberedStore { rig: Rig::new(), keys: Vec::new() }
    }

    fn write(&mut self, keys: impl IntoIterator<Item = usize>, value_bytes: usize) {
        let value = "v".repeat(value_bytes);
        for number in keys {
            self.rig.put(&key(number), &value);
            self.keys.push(number);
        }
        self.rig.seal();
    }

    fn revision(&self) -> i64 {
        self.keys.len() as i64 + 1
    }

    fn client(&self) -> WatchClient {
        let stream = self.rig.watches.open_stream(usize::MAX);
        WatchClient { stream, watches: BTreeMap::new(), asked: Vec::new() }
    }

    fn rows_read(&self) -> usize {
        self.rig.watches.stats().history_rows_read as usize
    }

    /// Gives the clients turns until all have had every event.
    fn serve(&self, clients: &mut [WatchClient]) {
        for round in 0.. {
            let mut has_more = false;
            for client in clients.iter_mut() {
                has_more |= client.read(self);
            }
            if !has_more {
                break;
            }
            assert!(round < 10_000, "the clients get no further");
        }
        for watched in clients.iter_mut().flat_map(|client| client.watches.values_mut()) {
            watched.expect_events(self, &[], self.revision());
        }
        assert!(clients.iter().all(|client| client.asked.is_empty() && !client.watches.is_empty()));
    }
}

impl WatchClient {
    fn watch(&mut self, watch_id: i64, keys: Range<usize>, start_revision: i64) {
        let range_end = if keys.len() == 1 { String::new() } else { key(keys.end) };
        let request = WatchCreateRequest {
            key: key(keys.start).into(),
            range_end: range_end.into(),
            watch_id,
            start_revision,
            ..Default::default()
        };
        self.stream.create(&request, |_| Ok(()));
        self.asked.push(Watched { keys, next: start_revision });
    }

    /// Takes one turn, and says whether there may be more to read.
    fn read(&mut self, history: &NumberedStore) -> bool {
        let Some(responses) = poll_once(&mut self.stream) else { return false };
        for response in responses {
            self.take(history, &response);
        }
        true
    }

    fn take(&mut self, history: &NumberedStore, response: &WatchResponse) {
        let through = response.header.unwrap().revision;
        if response.canceled {
            assert_eq!(response.compact_revision, 0);
            self.watches.remove(&response.watch_id).unwrap();
        } else if response.created {
            self.watches.insert(response.watch_id, self.asked.remove(0));
        } else if response.watch_id == -1 {
            for watched in self.watches.values_mut() {
                watched.expect_events(history, &[], through);
            }
        } else {
            let revisions = response.events.iter().map(|event| event.kv.as_ref().unwrap().mod_revision);
            let watched = self.watches.get_mut(&response.watch_id).unwrap();
            watched.expect_events(history, &Vec::from_iter(revisions), through);
        }
    }
}

impl Watched {
    /// Checks that these are exactly its events up to `through`.
    fn expect_events(&mut self, history: &NumberedStore, revisions: &[i64], through: i64) {
        let is_watched = |revision: &i64| self.keys.contains(&history.keys[*revision as usize - 2]);
        assert_eq!(revisions, Vec::from_iter((self.next..=through).filter(is_watched)));
        self.next = self.next.max(through + 1);
    }
}

#[test]
fn a_busy_watch_does_not_starve_one_on_its_stream_that_is_behind() {
    let mut history = NumberedStore::new();
    history.write([1; 10], 1);
    let mut client = history.client();
    client.watch(1, 0..1, history.revision() + 1);
    client.watch(2, 1..2, 2);
    for _ in 0..5 {
        history.write([0], 1);
        client.read(&history);
    }
    assert!(client.watches[&2].next > 11);
}

#[test]
fn watchers_of_few_events_read_only_those_even_if_they_come_one_by_one() {
    let mut history = NumberedStore::new();
    history.write(0..10_000, 1);
    history.rig.settle();
    for number in 0..200 {
        let mut client = history.client();
        client.watch(1, number..number + 1, 2);
        client.watch(2, number * 10..number * 10 + 10, 2);
        history.serve(&mut [client]);
    }
    assert_eq!(history.rows_read(), 200 * 11);
}

#[test]
fn a_paused_stream_of_many_watches_catches_up_at_the_cost_of_its_events() {
    let mut history = NumberedStore::new();
    let mut client = history.client();
    for number in 0..1000 {
        client.watch(number as i64 + 1, number..number + 1, 2);
    }
    for batch in 0..50 {
        history.write((0..100).map(|n| (batch * 100 + n) % 1000), 1000);
    }
    assert_eq!(history.rig.watches.stats().watchers_behind, 1000);
    history.serve(&mut [client]);
    assert!(history.rows_read() <= 5000, "{} rows", history.rows_read());
}

#[test]
fn watchers_of_many_events_share_their_passes_on_one_stream_or_many() {
    const WATCHERS: usize = 30;
    const ROWS: usize = WATCHERS * 1600;
    let mut history = NumberedStore::new();
    history.write((0..ROWS).map(|row| row % WATCHERS), 1);
    history.rig.settle();
    for streams in [1, WATCHERS] {
        for revisions_apart in [0, 7, 500] {
            let mut clients = Vec::from_iter((0..streams).map(|_| history.client()));
            for number in 0..WATCHERS {
                let start_revision = 2 + (number * 7 % WATCHERS) as i64 * revisions_apart;
                clients[number % streams].watch(number as i64 + 1, number..number + 1, start_revision);
            }
            let before = history.rows_read();
            history.serve(&mut clients);
            let rows = history.rows_read() - before;
            assert!(rows <= 2 * ROWS, "{rows} rows for {streams} streams, {revisions_apart} revisions apart");
        }
    }
}

#[test]
fn stalled_streams_keep_to_the_limit_and_miss_nothing_while_a_healthy_one_stays_current() {
    const LIMIT: usize = 1 << 20;
    let mut history = NumberedStore::new();
    history.rig.watches.limit_memory(LIMIT);
    let mut clients = Vec::from_iter((0..21).map(|_| history.client()));
    let (healthy, stalled) = clients.split_first_mut().unwrap();
    healthy.watch(1, 0..20, 2);
    for (number, client) in stalled.iter_mut().enumerate() {
        client.watch(1, number..number + 2, 2);
    }
    for round in 0..400 {
        history.write([round % 20], 20_000);
        while healthy.read(&history) {}
        assert_eq!(healthy.watches[&1].next, history.revision() + 1);
        assert!(history.rig.watches.stats().memory_bytes <= LIMIT);
    }
    assert_eq!(history.rows_read(), 0);
    history.serve(&mut clients);
    assert_eq!(history.rig.watches.stats().memory_bytes, 0);
}

#[test]
fn an_event_is_in_memory_once_for_all_who_wait_for_it() {
    let mut history = NumberedStore::new();
    let mut clients = Vec::from_iter((0..100).map(|_| history.client()));
    let (early, late) = clients.split_at_mut(50);
    for (number, client) in early.iter_mut().enumerate() {
        client.watch(1, 0..number + 1, 2);
    }
    history.write([0], 500_000);
    let mut being_sent = Vec::new();
    for (number, client) in late.iter_mut().enumerate() {
        client.watch(1, 0..number + 1, 2);
        for _created_and_event in 0..2 {
            let context = &mut std::task::Context::from_waker(std::task::Waker::noop());
            being_sent.push(client.stream.poll_replies(context, 1, true));
        }
    }
    let stats = history.rig.watches.stats();
    assert_eq!(stats.events_sent, 100);
    assert!((500_000..600_000).contains(&stats.memory_bytes), "{stats:?}");
}

#[test]
fn a_revision_that_is_larger_than_the_limit_is_delivered() {
    let mut history = NumberedStore::new();
    history.rig.watches.limit_memory(1000);
    let mut client = history.client();
    client.watch(1, 0..1, 2);
    for _ in 0..5 {
        history.write([0], 100_000);
    }
    let events: usize = drain(&mut client.stream).iter().map(|response| response.events.len()).sum();
    assert_eq!(events, 5);
}

#[test]
fn random_clients_get_each_event_once_and_no_early_progress_under_a_small_limit() {
    retcd_testkit::for_seeds(8, |rng| {
        let mut history = NumberedStore::new();
        history.rig.watches.limit_memory(rng.usize(1000..300_000));
        let mut clients = Vec::from_iter((0..4).map(|_| history.client()));
        for client in &mut clients {
            client.watch(9, 0..8, 2);
        }
        for _ in 0..400 {
            let client = &mut clients[rng.usize(..4)];
            match rng.u8(..20) {
                0..5 => {
                    let keys = Vec::from_iter((0..rng.usize(1..150)).map(|_| rng.usize(..8)));
                    history.write(keys, rng.usize(..400));
                }
                5 => history.rig.commit(0),
                6 | 7 => {
                    let watch_id = rng.i64(1..4);
                    let first_key = rng.usize(..8);
                    client.stream.cancel(watch_id);
                    let keys = first_key..rng.usize(first_key + 1..9);
                    client.watch(watch_id, keys, rng.i64(2..history.revision() + 50));
                }
                8 | 9 => client.stream.request_progress(),
                _ => {
                    for _ in 0..rng.usize(1..6) {
                        client.read(&history);
                    }
                }
            }
        }
        history.serve(&mut clients);
        let stats = history.rig.watches.stats();
        assert_eq!((stats.watchers_behind, stats.memory_bytes), (0, 0));
    });
}
