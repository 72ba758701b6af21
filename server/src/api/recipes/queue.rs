//! The queue behind a lock or an election. Each contender owns a key named `<name>/<lease in hex>`. The
//! oldest key holds the lock or leads, and each other contender waits for the deletion of the key just ahead
//! of its own.

use std::future::poll_fn;

use bytes::Bytes;
use retcd_formats::etcdserverpb::compare::{CompareTarget, TargetUnion};
use retcd_formats::etcdserverpb::range_request::{SortOrder, SortTarget};
use retcd_formats::etcdserverpb::request_op::Request;
use retcd_formats::etcdserverpb::response_op::Response;
use retcd_formats::etcdserverpb::watch_create_request::FilterType;
use retcd_formats::etcdserverpb::{
    Compare, DeleteRangeRequest, PutRequest, RangeRequest, RequestOp, ResponseHeader, TxnRequest,
    TxnResponse, WatchCreateRequest, WatchResponse,
};
use retcd_formats::mvccpb::KeyValue;
use retcd_formats::mvccpb::event::EventType;
use retcd_formats::{LeaseId, Refusal, Revision, prefix_end};
use retcd_mvcc::WatchStream;

use super::{decoded, with_unknown_code};
use crate::api::KvService;
use crate::auth::CallCredentials;
use crate::grpc::Result;
use crate::runtime::MemberHandle;

#[derive(Clone)]
pub struct ContenderQueue {
    pub handle: MemberHandle,
    pub kv: KvService,
    pub who: CallCredentials,
    pub prefix: Bytes,
}

/// A contender's key in the queue.
#[derive(Clone)]
pub struct QueuePlace {
    pub key: Bytes,
    /// The key's create revision, which distinguishes it from an earlier or later key of the same name.
    pub created: Revision,
    pub lease: LeaseId,
}

/// A watch inside the server. It checks no permissions, because its opener has just read the same keys.
pub struct InternalWatch {
    handle: MemberHandle,
    stream: WatchStream,
}

/// Deletes a contender's key if its call is cancelled or fails while it waits. Otherwise everyone behind it
/// would wait for its lease to expire.
struct WaitGuard<'a> {
    queue: &'a ContenderQueue,
    place: &'a QueuePlace,
    is_waiting: bool,
}

impl ContenderQueue {
    /// Creates the key for `lease`. If that key exists, it keeps its position and takes `value`, if one is
    /// given.
    pub async fn enter(
        &self,
        lease: LeaseId,
        value: Option<Bytes>,
    ) -> Result<(QueuePlace, Option<ResponseHeader>)> {
        let name = format!("{}{:x}", if lease.0 < 0 { "-" } else { "" }, lease.0.unsigned_abs());
        let mut place = QueuePlace {
            key: [&self.prefix, name.as_bytes()].concat().into(),
            created: Revision::ZERO,
            lease,
        };
        let put = place.put(value.clone().unwrap_or_default());
        let entered = self.txn(Some(&place), [put], [place.get()]).await?;
        let held = first_key_read(&entered);
        place.created =
            Revision(held.map_or(entered.header.unwrap_or_default().revision, |held| held.create_revision));
        if let Some(value) = value
            && held.is_some_and(|held| held.value != value)
        {
            self.set_value(&place, value).await?;
        }
        Ok((place, entered.header))
    }

    /// Waits until no older key is left. Returns `None` if the contender's own key was deleted meanwhile.
    pub async fn wait_for_turn(&self, place: &QueuePlace) -> Result<Option<ResponseHeader>> {
        let mut waiting = WaitGuard { queue: self, place, is_waiting: true };
        let just_ahead = RangeRequest {
            max_create_revision: place.created.previous().0,
            ..self.by_age(SortOrder::Descend)
        };
        loop {
            let seen = self.txn(Some(place), [Request::RequestRange(just_ahead.clone())], []).await?;
            let header = seen.header.unwrap_or_default();
            let Some(ahead) = first_key_read(&seen) else {
                waiting.finish();
                return Ok(seen.succeeded.then_some(header));
            };
            let mut events = self.changes_after(&ahead.key, Revision(header.revision));
            events.wait_for_deletion().await?;
        }
    }

    pub async fn set_value(&self, place: &QueuePlace, value: Bytes) -> Result<Option<ResponseHeader>> {
        let set = self.txn(Some(place), [place.put(value)], []).await?;
        if set.succeeded { Ok(set.header) } else { Err(Refusal::NotElected.into()) }
    }

    pub async fn leave(&self, place: &QueuePlace) -> Result<Option<ResponseHeader>> {
        let delete = DeleteRangeRequest { key: place.key.clone(), ..Default::default() };
        Ok(self.txn(Some(place), [Request::RequestDeleteRange(delete)], []).await?.header)
    }

    /// Reads the oldest key, which holds the lock or leads.
    pub async fn first(&self) -> Result<(ResponseHeader, Option<KeyValue>)> {
        let seen = self.txn(None, [Request::RequestRange(self.by_age(SortOrder::Ascend))], []).await?;
        Ok((seen.header.unwrap_or_default(), first_key_read(&seen).cloned()))
    }

    pub fn changes_after(&self, key: &Bytes, revision: Revision) -> InternalWatch {
        self.watch(WatchCreateRequest {
            key: key.clone(),
            start_revision: revision.next().0,
            ..Default::default()
        })
    }

    /// Watches for keys that are put into the queue after `revision`.
    pub fn arrivals_after(&self, revision: Revision) -> InternalWatch {
        let RangeRequest { key, range_end, .. } = self.by_age(SortOrder::Ascend);
        let filters = vec![FilterType::Nodelete.into()];
        self.watch(WatchCreateRequest {
            key,
            range_end,
            filters,
            start_revision: revision.next().0,
            ..Default::default()
        })
    }

    fn watch(&self, request: WatchCreateRequest) -> InternalWatch {
        let mut stream = self.handle.shared.watches.open_stream(usize::MAX);
        stream.create(&request, |_| Ok(()));
        InternalWatch { handle: self.handle.clone(), stream }
    }

    /// A request for the oldest key if the order is ascending, or else for the youngest.
    fn by_age(&self, order: SortOrder) -> RangeRequest {
        RangeRequest {
            key: self.prefix.clone(),
            range_end: prefix_end(&self.prefix).into(),
            limit: 1,
            sort_order: order.into(),
            sort_target: SortTarget::Create.into(),
            ..Default::default()
        }
    }

    /// Runs `success` if the key of `place` still has its create revision, and otherwise `failure`. A create
    /// revision of 0 requires that the key does not exist.
    async fn txn(
        &self,
        place: Option<&QueuePlace>,
        success: impl IntoIterator<Item = Request>,
        failure: impl IntoIterator<Item = Request>,
    ) -> Result<TxnResponse> {
        let unchanged = |place: &QueuePlace| Compare {
            key: place.key.clone(),
            target: CompareTarget::Create.into(),
            target_union: Some(TargetUnion::CreateRevision(place.created.0)),
            ..Default::default()
        };
        let op = |request| RequestOp { request: Some(request) };
        let txn = TxnRequest {
            compare: place.map(unchanged).into_iter().collect(),
            success: success.into_iter().map(op).collect(),
            failure: failure.into_iter().map(op).collect(),
        };
        let reply = self.kv.txn(&self.who, txn, &Default::default()).await.map_err(with_unknown_code)?;
        Ok(decoded(reply.into_message().await?))
    }
}

impl QueuePlace {
    fn put(&self, value: Bytes) -> Request {
        Request::RequestPut(PutRequest {
            key: self.key.clone(),
            value,
            lease: self.lease.0,
            ..Default::default()
        })
    }

    fn get(&self) -> Request {
        Request::RequestRange(RangeRequest { key: self.key.clone(), ..Default::default() })
    }
}

impl InternalWatch {
    /// Waits for a response that has events, or that says that a compaction has cancelled the watch.
    pub async fn next(&mut self) -> Result<WatchResponse> {
        loop {
            let may_read_history = true;
            // Asking for one byte gives one reply.
            for reply in poll_fn(|context| self.stream.poll_replies(context, 1, may_read_history)).await? {
                let mut encoded = Vec::new();
                reply.encode(self.handle.shared.header_fields(), &mut encoded);
                let response: WatchResponse = decoded(encoded);
                if response.canceled || !response.events.is_empty() {
                    return Ok(response);
                }
            }
        }
    }

    /// Waits until the watched key is deleted or the watch is cancelled.
    async fn wait_for_deletion(&mut self) -> Result<()> {
        loop {
            let response = self.next().await?;
            if response.canceled || response.events.iter().any(|event| event.r#type() == EventType::Delete) {
                return Ok(());
            }
        }
    }
}

impl WaitGuard<'_> {
    /// Ends the wait, and leaves the key as it is.
    fn finish(&mut self) {
        self.is_waiting = false;
    }
}

impl Drop for WaitGuard<'_> {
    fn drop(&mut self) {
        if self.is_waiting
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            let queue = self.queue.clone();
            let place = self.place.clone();
            runtime.spawn(async move { queue.leave(&place).await });
        }
    }
}

/// The first key that a transaction has read.
fn first_key_read(response: &TxnResponse) -> Option<&KeyValue> {
    match &response.responses.first()?.response {
        Some(Response::ResponseRange(range)) => range.kvs.first(),
        _ => None,
    }
}
