//! Clients that go on working, through whichever member answers, while a test changes the cluster.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use retcd_formats::etcdserverpb::watch_request::RequestUnion;
use retcd_formats::etcdserverpb::*;
use retcd_interop::Client;
use retcd_interop::cluster::{Cluster, PASSWORD, PATIENCE, get, put};
use retcd_testkit::wait_until;
use tonic::{Response, Status};

const LEASE_TTL_SECS: i64 = 6;

/// The key that each revision wrote.
type Writes = BTreeMap<i64, Bytes>;

pub struct Traffic {
    shared: Arc<TrafficState>,
    writer: JoinHandle<Writes>,
    watcher: JoinHandle<Writes>,
    renewer: JoinHandle<()>,
}

struct TrafficState {
    urls: Vec<String>,
    is_over: AtomicBool,
    has_written_all: AtomicBool,
    written: AtomicI64,
    watched: AtomicI64,
}

impl Traffic {
    /// Starts a writer, a watcher and the renewer of a lease. The cluster must have auth on.
    pub fn start(cluster: &Cluster) -> Traffic {
        let client = cluster.client(0);
        let lease =
            client.answer(client.lease().lease_grant(LeaseGrantRequest { ttl: LEASE_TTL_SECS, id: 0 })).id;
        let start = client
            .answer(client.kv().put(PutRequest { lease, ..put("app-leased", "v") }))
            .header
            .unwrap()
            .revision;
        let shared = Arc::new(TrafficState {
            urls: cluster.urls.clone(),
            is_over: false.into(),
            has_written_all: false.into(),
            written: start.into(),
            watched: start.into(),
        });
        let [for_writer, for_watcher, for_renewer] = [(); 3].map(|()| Arc::clone(&shared));
        Traffic {
            shared,
            writer: thread::spawn(move || for_writer.write()),
            watcher: thread::spawn(move || for_watcher.watch()),
            renewer: thread::spawn(move || for_renewer.renew(lease)),
        }
    }

    pub fn wait_for_writes(&self, count: i64) {
        let goal = self.shared.written.load(Relaxed) + count;
        wait_until("more is written and watched", || {
            (self.shared.watched.load(Relaxed) >= goal).then_some(())
        });
    }

    /// Ends the traffic. The lease must be alive, and each acknowledged write must be stored and have been
    /// watched.
    pub fn assert_nothing_lost(self, cluster: &Cluster) {
        self.shared.is_over.store(true, Relaxed);
        let written = self.writer.join().unwrap();
        let watched = self.watcher.join().unwrap();
        self.renewer.join().unwrap();
        assert!(!written.is_empty(), "no write was acknowledged");
        let client = cluster.client(0);
        assert_eq!(client.answer(client.kv().range(get("app-leased"))).count, 1, "the lease has ended");
        let stored: Writes =
            client.everything(0).unwrap().kvs.into_iter().map(|kv| (kv.mod_revision, kv.key)).collect();
        for (revision, key) in &written {
            assert_eq!(
                (stored.get(revision), watched.get(revision)),
                (Some(key), Some(key)),
                "revision {revision}"
            );
        }
    }
}

impl TrafficState {
    /// Runs `work` on each member in turn, moving on when it returns.
    fn on_any_member(&self, is_done: impl Fn() -> bool, mut work: impl FnMut(&Client) -> Result<(), Status>) {
        for url in self.urls.iter().cycle().take_while(|_| !is_done()) {
            if Client::at(url).as_user("app", PASSWORD).and_then(|client| work(&client)).is_err() {
                thread::sleep(Duration::from_millis(20));
            }
        }
    }

    fn write(&self) -> Writes {
        let mut written = Writes::new();
        let mut attempts = 0;
        self.on_any_member(
            || self.is_over.load(Relaxed),
            |client| {
                for _ in 0..10 {
                    attempts += 1;
                    let request = put(&format!("app/{attempts}"), "v");
                    let revision =
                        client.attempt(PATIENCE, client.kv().put(request.clone()))?.header.unwrap().revision;
                    assert!(
                        written.insert(revision, request.key).is_none(),
                        "revision {revision} was given twice"
                    );
                    self.written.store(revision, Relaxed);
                    thread::sleep(Duration::from_millis(5));
                }
                Ok(())
            },
        );
        self.has_written_all.store(true, Relaxed);
        written
    }

    fn watch(&self) -> Writes {
        let mut watched = Writes::new();
        let is_done =
            || self.has_written_all.load(Relaxed) && self.watched.load(Relaxed) >= self.written.load(Relaxed);
        self.on_any_member(is_done, |client| {
            let start_revision = self.watched.load(Relaxed) + 1;
            let create = WatchCreateRequest {
                key: "app/".into(),
                range_end: "app0".into(),
                start_revision,
                ..Default::default()
            };
            let requests =
                stream::iter([WatchRequest { request_union: Some(RequestUnion::CreateRequest(create)) }]);
            let mut responses =
                client.attempt(PATIENCE, client.watch().watch(requests.chain(stream::pending())))?;
            while !is_done()
                && let Some(response) = client
                    .attempt(Duration::from_secs(1), async { responses.message().await.map(Response::new) })?
            {
                for kv in response.events.into_iter().filter_map(|event| event.kv) {
                    let before = self.watched.swap(kv.mod_revision, Relaxed);
                    assert!(kv.mod_revision > before, "revision {} came after {before}", kv.mod_revision);
                    watched.insert(kv.mod_revision, kv.key);
                }
            }
            Ok(())
        });
        watched
    }

    fn renew(&self, id: i64) {
        self.on_any_member(
            || self.is_over.load(Relaxed),
            |client| {
                assert_eq!(client.renew(id, Duration::from_secs(1))?, LEASE_TTL_SECS, "the lease has ended");
                thread::sleep(Duration::from_millis(200));
                Ok(())
            },
        );
    }
}
