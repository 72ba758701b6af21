//! Records what a watch stream delivers, so that the streams of two servers can be compared. The record
//! leaves out how events were batched, which may differ.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use futures_channel::mpsc;
use retcd_formats::etcdserverpb::watch_request::RequestUnion;
use retcd_formats::etcdserverpb::{
    WatchCancelRequest, WatchCreateRequest, WatchProgressRequest, WatchRequest, WatchResponse,
};
use retcd_interop::Client;
use tonic::Streaming;

use crate::server::Server;

pub struct Watcher {
    client: Client,
    requests: mpsc::UnboundedSender<WatchRequest>,
    responses: Streaming<WatchResponse>,
    /// What each watch id was sent, one line for each event or notice.
    record: BTreeMap<i64, Vec<String>>,
    live: Vec<i64>,
}

impl Watcher {
    pub fn open(server: &Server, user: &str) -> Watcher {
        let client = server.client.clone();
        let (requests, sent) = mpsc::unbounded();
        // etcd sends no headers before its first message.
        let first = WatchCreateRequest { key: "b".into(), watch_id: 1000, ..Default::default() };
        requests
            .unbounded_send(WatchRequest { request_union: Some(RequestUnion::CreateRequest(first)) })
            .unwrap();
        let responses = client.answer(client.watch().watch(server.request(user, sent)));
        let mut watcher = Watcher { client, requests, responses, record: BTreeMap::new(), live: Vec::new() };
        while !watcher.read().created {}
        watcher
    }

    pub fn create(&mut self, request: WatchCreateRequest) {
        // When a compacted watch gives up its id is a matter of timing.
        let is_reused =
            request.watch_id != 0 && self.record.contains_key(&request.watch_id) && request.watch_id != 1000;
        let watch_id = if is_reused { 1000 } else { request.watch_id };
        self.send(RequestUnion::CreateRequest(WatchCreateRequest { watch_id, ..request }));
        while !self.read().created {}
    }

    /// Reads everything up to `revision`, which is the server's, and cancels each watch.
    pub fn finish(mut self, revision: i64) -> BTreeMap<i64, Vec<String>> {
        let mut is_current = false;
        let start = Instant::now();
        while !is_current && !self.live.is_empty() {
            assert!(
                start.elapsed() < Duration::from_secs(20),
                "no progress to {revision}: {:?}",
                self.record
            );
            // A stream with a watch that is behind ignores the request.
            self.send(RequestUnion::ProgressRequest(WatchProgressRequest {}));
            let pause = Duration::from_millis(20);
            while let Ok(response) =
                self.client.wait(async { tokio::time::timeout(pause, self.responses.message()).await })
            {
                let response = self.note(response.unwrap().unwrap());
                is_current |= response.watch_id == -1 && response.header.unwrap().revision == revision;
            }
        }
        while let Some(&watch_id) = self.live.last() {
            self.send(RequestUnion::CancelRequest(WatchCancelRequest { watch_id }));
            while self.live.contains(&watch_id) {
                self.read();
            }
        }
        self.record
    }

    fn send(&self, request: RequestUnion) {
        self.requests.unbounded_send(WatchRequest { request_union: Some(request) }).unwrap();
    }

    fn read(&mut self) -> WatchResponse {
        let response = self.client.wait(self.responses.message()).unwrap().unwrap();
        self.note(response)
    }

    fn note(&mut self, response: WatchResponse) -> WatchResponse {
        let WatchResponse { watch_id, created, canceled, compact_revision, cancel_reason, .. } = &response;
        let mut lines: Vec<_> = response.events.iter().map(|event| format!("{event:?}")).collect();
        if *compact_revision != 0 {
            // Cancel a compacted watch, as the Go client does. etcd sends no progress until then, and it
            // confirms the cancellation a second time.
            self.send(RequestUnion::CancelRequest(WatchCancelRequest { watch_id: *watch_id }));
        }
        if *created || (*canceled && self.live.contains(watch_id)) {
            let revision = response.header.unwrap().revision;
            lines.push(format!(
                "at {revision}: created {created}, canceled {canceled} {compact_revision} {cancel_reason}"
            ));
            self.live.retain(|id| id != watch_id);
            if !*canceled {
                self.live.push(*watch_id);
            }
        }
        if !lines.is_empty() {
            self.record.entry(*watch_id).or_default().extend(lines);
        }
        response
    }
}
