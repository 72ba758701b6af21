//! Traffic like Kubernetes': guarded writes, keys under leases, paged lists, compactions, and watchers that
//! resume from member to member. Each event, answer and list is held against one history as it comes.

mod history;

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use bytes::Bytes;
use fastrand::Rng;
use futures_util::{StreamExt, stream};
use retcd_formats::etcdserverpb::compare::{CompareTarget, TargetUnion};
use retcd_formats::etcdserverpb::request_op::Request;
use retcd_formats::etcdserverpb::watch_request::RequestUnion;
use retcd_formats::etcdserverpb::*;
use retcd_testkit::wait_until;
use tonic::{Response, Status};

use self::history::{Claim, History};
use crate::Client;

const WRITERS: usize = 3;
const WATCHERS: usize = 3;
const KEYS: u8 = 50;
const PATIENCE: Duration = Duration::from_secs(4);
const LEASE_TTL_SECS: i64 = 2;

/// The running traffic. Its watchers watch all keys, so the test may make writes of its own beside it.
pub struct Controllers {
    urls: Vec<String>,
    history: Mutex<History>,
    is_over: AtomicBool,
}

impl Controllers {
    /// Keeps the traffic up during `meanwhile`, on a cluster that has no writes yet. Returns the last revision.
    pub fn run(urls: &[String], rng: &mut Rng, meanwhile: impl FnOnce(&Controllers)) -> i64 {
        let this = &Controllers {
            urls: urls.to_vec(),
            history: Mutex::new(History::new(WATCHERS)),
            is_over: false.into(),
        };
        thread::scope(|scope| {
            for mut rng in (0..WRITERS).map(|_| rng.fork()) {
                scope.spawn(move || this.on_any_member(&mut rng, |client, rng| this.work(client, rng)));
            }
            for (number, mut rng) in (0..WATCHERS).map(|number| (number, rng.fork())) {
                scope.spawn(move || {
                    this.on_any_member(&mut rng, |client, rng| this.watch(number, client, rng))
                });
            }
            let ended = catch_unwind(AssertUnwindSafe(|| {
                meanwhile(this);
                this.wait_for_writes(1);
            }));
            this.is_over.store(true, Relaxed);
            ended.unwrap_or_else(|panic| resume_unwind(panic));
        });
        this.history().seen
    }

    /// Waits until every watcher has received `count` revisions beyond the newest one that is known now.
    pub fn wait_for_writes(&self, count: i64) {
        let goal = self.history().seen + count;
        wait_until("more is written and watched", || (self.history().watched_by_all() >= goal).then_some(()));
    }

    fn history(&self) -> MutexGuard<'_, History> {
        self.history.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Repeats `work` on random members until the traffic ends, with a short pause after each failure.
    fn on_any_member(&self, rng: &mut Rng, work: impl Fn(&Client, &mut Rng) -> Result<(), Status>) {
        while !self.is_over.load(Relaxed) {
            if work(&Client::at(&self.urls[rng.usize(..self.urls.len())]), rng).is_err() {
                thread::sleep(Duration::from_millis(10));
            }
        }
    }

    fn work(&self, client: &Client, rng: &mut Rng) -> Result<(), Status> {
        let mut lease = 0;
        for _ in (0..200).take_while(|_| !self.is_over.load(Relaxed)) {
            match rng.u8(..100) {
                0..5 => self.list(client)?,
                5 => {
                    let revision = self.history().compactable();
                    // This fails if another writer has already compacted that far.
                    _ = client.attempt(
                        PATIENCE,
                        client.kv().compact(CompactionRequest { revision, physical: false }),
                    );
                }
                6..9 => {
                    lease = client
                        .attempt(
                            PATIENCE,
                            client.lease().lease_grant(LeaseGrantRequest { id: 0, ttl: LEASE_TTL_SECS }),
                        )?
                        .id
                }
                _ => self.update(client, if rng.u8(..4) == 0 { lease } else { 0 }, rng)?,
            }
            thread::sleep(Duration::from_millis(rng.u64(..5)));
        }
        Ok(())
    }

    /// Creates, changes or deletes an object, unless it has changed since it was read.
    fn update(&self, client: &Client, lease: i64, rng: &mut Rng) -> Result<(), Status> {
        let key = Bytes::from(format!("/registry/{:02}", rng.u8(..KEYS)));
        let found = client
            .attempt(PATIENCE, client.kv().range(RangeRequest { key: key.clone(), ..Default::default() }))?;
        let guard = found.kvs.first().map_or(0, |kv| kv.mod_revision);
        let value = (guard == 0 || rng.u8(..5) > 0)
            .then(|| Bytes::from(rng.u64(..).to_be_bytes().repeat(rng.usize(1..200))));
        let request = Some(match value.clone() {
            Some(value) => {
                Request::RequestPut(PutRequest { key: key.clone(), value, lease, ..Default::default() })
            }
            None => {
                Request::RequestDeleteRange(DeleteRangeRequest { key: key.clone(), ..Default::default() })
            }
        });
        let target_union = Some(TargetUnion::ModRevision(guard));
        let compare = vec![Compare {
            key: key.clone(),
            target: CompareTarget::Mod.into(),
            target_union,
            ..Default::default()
        }];
        let seen = self.history().seen;
        let done = client.attempt(
            PATIENCE,
            client.kv().txn(TxnRequest {
                compare,
                success: vec![RequestOp { request }],
                failure: Vec::new(),
            }),
        )?;
        let revision = done.header.unwrap_or_default().revision;
        let claim =
            if done.succeeded { Claim::Wrote { key, guard, value } } else { Claim::Conflict { key, guard } };
        self.history().answered(seen, revision, claim);
        Ok(())
    }

    fn list(&self, client: &Client) -> Result<(), Status> {
        let seen = self.history().seen;
        let mut kvs = Vec::new();
        let mut request =
            RangeRequest { key: "\0".into(), range_end: "\0".into(), limit: 20, ..Default::default() };
        loop {
            let page = client.attempt(PATIENCE, client.kv().range(request.clone()))?;
            if request.revision == 0 {
                request.revision = page.header.unwrap_or_default().revision;
            }
            kvs.extend(page.kvs);
            match kvs.last() {
                Some(last) if page.more => request.key = [&last.key[..], b"\0"].concat().into(),
                _ => break,
            }
        }
        self.history().answered(seen, request.revision, Claim::Listed(kvs));
        Ok(())
    }

    fn watch(&self, number: usize, client: &Client, rng: &mut Rng) -> Result<(), Status> {
        let start_revision = self.history().watched[number] + 1;
        let create = WatchCreateRequest {
            key: "\0".into(),
            range_end: "\0".into(),
            start_revision,
            prev_kv: true,
            ..Default::default()
        };
        let progress = stream::repeat(()).then(|()| async {
            tokio::time::sleep(Duration::from_millis(100)).await;
            RequestUnion::ProgressRequest(WatchProgressRequest {})
        });
        let requests = stream::iter([RequestUnion::CreateRequest(create)]).chain(progress);
        let requests = requests.map(|request| WatchRequest { request_union: Some(request) });
        let mut responses = client.attempt(PATIENCE, client.watch().watch(requests))?;
        for _ in (0..rng.usize(1..500)).take_while(|_| !self.is_over.load(Relaxed)) {
            let next = async { responses.message().await.map(Response::new) };
            let Some(response) = client.attempt(Duration::from_secs(1), next)? else { break };
            self.history().received(number, response);
        }
        Ok(())
    }
}
