//! A running `retcd` with a client, and helpers that build requests for it.

use std::ops::{Deref, DerefMut};
use std::time::Duration;

use bytes::Bytes;
use futures_channel::mpsc;
use retcd_formats::Refusal;
use retcd_formats::etcdserverpb::request_op::Request;
use retcd_formats::etcdserverpb::watch_request::RequestUnion;
use retcd_formats::etcdserverpb::*;
use retcd_interop::Client;
use retcd_testkit::{Member, http_get, wait_until};
use tonic::{Status, Streaming};

pub const PATIENCE: Duration = Duration::from_secs(60);

pub struct Server {
    pub member: Member,
    client: Client,
    flags: &'static [&'static str],
}

impl Server {
    pub fn start(flags: &'static [&'static str]) -> Server {
        Server::on(Member::new(), flags)
    }

    pub fn on(mut member: Member, flags: &'static [&'static str]) -> Server {
        member.spawn(env!("CARGO_BIN_EXE_retcd").as_ref(), &[&["--bcrypt-cost=4"], flags].concat());
        // Unlike `/health`, `/livez` also succeeds under an alarm.
        wait_until("the server answers", || http_get(member.client_address(), "/livez").ok());
        Server { client: Client::of(&member), member, flags }
    }

    /// The value of one series, such as `name{label="a"}`, or 0 if there is no such series.
    pub fn metric(&self, series: &str) -> f64 {
        let (_, text) = http_get(self.member.client_address(), "/metrics").unwrap();
        text.lines()
            .find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
            .unwrap_or(0.0)
    }

    pub fn kill_and_restart(mut self) -> Server {
        self.member.kill();
        Server::on(self.member, self.flags)
    }
}

impl Deref for Server {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl DerefMut for Server {
    fn deref_mut(&mut self) -> &mut Client {
        &mut self.client
    }
}

#[track_caller]
pub fn assert_refused<T>(outcome: Result<T, Status>, refusal: Refusal) {
    let status = outcome.err().expect("a refusal");
    let expected = retcd_rpc::status(refusal);
    assert_eq!((status.code(), status.message()), (expected.code(), expected.message()));
}

pub fn put(key: &str, value: impl Into<Bytes>) -> PutRequest {
    PutRequest { key: key.to_owned().into(), value: value.into(), ..Default::default() }
}

pub fn range(key: &str, range_end: &str) -> RangeRequest {
    RangeRequest { key: key.to_owned().into(), range_end: range_end.to_owned().into(), ..Default::default() }
}

pub fn delete(key: &str, range_end: &str) -> DeleteRangeRequest {
    DeleteRangeRequest { key: key.to_owned().into(), range_end: range_end.to_owned().into(), prev_kv: false }
}

pub fn txn(operations: impl IntoIterator<Item = Request>) -> TxnRequest {
    let success = operations.into_iter().map(|request| RequestOp { request: Some(request) }).collect();
    TxnRequest { success, ..Default::default() }
}

pub fn watch(key: &str, range_end: &str, start_revision: i64) -> WatchCreateRequest {
    let RangeRequest { key, range_end, .. } = range(key, range_end);
    WatchCreateRequest { key, range_end, start_revision, ..Default::default() }
}

pub struct Watch {
    client: Client,
    requests: mpsc::UnboundedSender<WatchRequest>,
    responses: Streaming<WatchResponse>,
}

impl Watch {
    /// Opens a stream with one watch. Also returns the response that says that the watch was created.
    pub fn open(client: &Client, create: WatchCreateRequest) -> (Watch, WatchResponse) {
        let (requests, sent) = mpsc::unbounded();
        let mut watch =
            Watch { responses: client.answer(client.watch().watch(sent)), client: client.clone(), requests };
        watch.send(RequestUnion::CreateRequest(create));
        let created = watch.next();
        assert!(created.created);
        (watch, created)
    }

    pub fn send(&self, request: RequestUnion) {
        self.requests.unbounded_send(WatchRequest { request_union: Some(request) }).unwrap();
    }

    pub fn ask_progress(&self) {
        self.send(RequestUnion::ProgressRequest(WatchProgressRequest {}));
    }

    pub fn next(&mut self) -> WatchResponse {
        self.client.wait(self.responses.message()).unwrap().unwrap()
    }
}

pub fn revisions(response: &WatchResponse) -> Vec<i64> {
    response.events.iter().map(|event| event.kv.as_ref().unwrap().mod_revision).collect()
}
