//! The calls and watches of a scenario's clients.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use prost::Message;
use retcd_core::{Caller, LoggedChange, Proposal};
use retcd_formats::LeaseId;
use retcd_formats::etcdserverpb::alarm_request::AlarmAction;
use retcd_formats::etcdserverpb::compare::{CompareTarget, TargetUnion};
use retcd_formats::etcdserverpb::request_op::Request;
use retcd_formats::etcdserverpb::*;
use retcd_formats::logpb::logged_request::StoreRequest;
use retcd_mvcc::HeaderFields;

use crate::cluster::ScriptedCluster;
use crate::describe;

pub struct ScriptedCall {
    label: String,
    answer: Pin<Box<dyn Future<Output = retcd_mvcc::Result<String>>>>,
    is_shown_as_waiting: bool,
}

impl ScriptedCluster {
    pub fn write(&mut self, at: u64, label: String, request: StoreRequest) {
        let requester = self.requester(at);
        let shared = Arc::clone(self.member(at).shared());
        self.begin(at, label, async move {
            requester.check_quota(&request).await?;
            let change = LoggedChange::Store(request.clone());
            requester.admit(change.as_write(), Caller::default()).await?;
            let outcome = requester.propose(Proposal::new(&shared, change, Caller::default())).await;
            let response = outcome.result?.encode(&shared.state().view)?;
            Ok(describe::write_response(&request, &response))
        });
    }

    pub fn read(&mut self, at: u64, label: String, request: RangeRequest) {
        let requester = self.requester(at);
        let shared = Arc::clone(self.member(at).shared());
        self.begin(at, label, async move {
            if !request.serializable {
                requester.linearize().await?;
            }
            let mut response = Vec::new();
            shared.state().view.range(&request, HeaderFields::default(), &mut response)?;
            Ok(describe::range(&RangeResponse::decode(&*response).unwrap()))
        });
    }

    pub fn renew(&mut self, at: u64, lease: i64) {
        let requester = self.requester(at);
        let now = self.now;
        self.begin(at, format!("renew {lease}"), async move {
            let ttl_secs = requester.renew(LeaseId(lease), now).await?;
            Ok(format!("ttl={ttl_secs}"))
        });
    }

    pub fn time_to_live(&mut self, at: u64, lease: i64) {
        let requester = self.requester(at);
        self.begin(at, format!("ttl {lease}"), async move {
            let response = requester.time_to_live(LeaseId(lease), true).await?;
            Ok(format!("{} of {} seconds left, keys {:?}", response.ttl, response.granted_ttl, response.keys))
        });
    }

    pub fn watch(&mut self, at: u64, name: &str, request: &WatchCreateRequest) {
        let mut stream = self.member(at).shared().watches.open_stream(usize::MAX);
        stream.create(request, |_| Ok(()));
        self.watches.insert(name.to_owned(), stream);
    }

    /// Shows the answers of the calls that have ended, and says whether there were any.
    pub fn poll_calls(&mut self) -> bool {
        let mut has_answer = false;
        for mut call in std::mem::take(&mut self.calls) {
            let Poll::Ready(answer) = call.answer.as_mut().poll(&mut Context::from_waker(Waker::noop()))
            else {
                self.calls.push(call);
                continue;
            };
            let answer = answer.unwrap_or_else(|error| error.to_string());
            self.output.push(format!("{}: {answer}", call.label));
            has_answer = true;
        }
        has_answer
    }

    pub fn note_waiting_calls(&mut self) {
        for call in self.calls.iter_mut().filter(|call| !call.is_shown_as_waiting) {
            call.is_shown_as_waiting = true;
            self.output.push(format!("{}: waiting", call.label));
        }
    }

    pub fn poll_watches(&mut self) {
        // A watcher that catches up yields between steps, so being pending once does not mean that it is done.
        const POLLS: usize = 10;
        for (name, stream) in &mut self.watches {
            for _ in 0..POLLS {
                let Poll::Ready(replies) =
                    stream.poll_replies(&mut Context::from_waker(Waker::noop()), 4096, true)
                else {
                    continue;
                };
                for reply in replies.unwrap() {
                    let mut encoded = Vec::new();
                    reply.encode(HeaderFields::default(), &mut encoded);
                    let response = WatchResponse::decode(&*encoded).unwrap();
                    self.output.push(format!("{name}: {}", describe::watch_response(&response)));
                }
            }
        }
    }

    fn begin(
        &mut self,
        at: u64,
        label: String,
        answer: impl Future<Output = retcd_mvcc::Result<String>> + 'static,
    ) {
        let label = if at == 1 { label } else { format!("{label} at m{at}") };
        self.calls.push(ScriptedCall { label, answer: Box::pin(answer), is_shown_as_waiting: false });
    }
}

pub fn put(key: &str, value: &str, lease: i64) -> StoreRequest {
    StoreRequest::Put(put_request(key, value, lease))
}

pub fn put_if(key: &str, target: CompareTarget, operand: TargetUnion, value: &str) -> StoreRequest {
    let compare = Compare {
        key: key.to_owned().into(),
        target: target.into(),
        target_union: Some(operand),
        ..Default::default()
    };
    let put = Request::RequestPut(put_request(key, value, 0));
    let get = Request::RequestRange(RangeRequest { key: key.to_owned().into(), ..Default::default() });
    StoreRequest::Txn(TxnRequest {
        compare: vec![compare],
        success: vec![RequestOp { request: Some(put) }],
        failure: vec![RequestOp { request: Some(get) }],
    })
}

pub fn delete(key: &str, range_end: Bytes) -> StoreRequest {
    StoreRequest::DeleteRange(DeleteRangeRequest { key: key.to_owned().into(), range_end, prev_kv: false })
}

pub fn compact(revision: i64) -> StoreRequest {
    StoreRequest::Compaction(CompactionRequest { revision, physical: false })
}

pub fn disarm() -> StoreRequest {
    StoreRequest::Alarm(AlarmRequest {
        action: AlarmAction::Deactivate.into(),
        member_id: 1,
        alarm: AlarmType::Nospace.into(),
    })
}

pub fn grant(id: i64, ttl: i64) -> StoreRequest {
    StoreRequest::LeaseGrant(LeaseGrantRequest { id, ttl })
}

pub fn revoke(id: i64) -> StoreRequest {
    StoreRequest::LeaseRevoke(LeaseRevokeRequest { id })
}

fn put_request(key: &str, value: &str, lease: i64) -> PutRequest {
    PutRequest { key: key.to_owned().into(), value: value.to_owned().into(), lease, ..Default::default() }
}
