//! Keys named `<name>/<lease in hex>`, in the order of their creation. The first has its turn.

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
use retcd_formats::{Refusal, prefix_end};
use retcd_mvcc::WatchStream;

use super::{decoded, uncoded};
use crate::api::{Credentials, Kv};
use crate::grpc::Result;
use crate::runtime::Node;

#[derive(Clone)]
pub struct Queue {
    pub node: Node,
    pub kv: Kv,
    pub who: Credentials,
    pub prefix: Bytes,
}

#[derive(Clone)]
pub struct Place {
    pub key: Bytes,
    /// Tells it from an earlier or later key of the same name.
    pub created: i64,
    pub lease: i64,
}

/// One watch inside the server. Whoever opens it has just read the same keys, so may see them.
pub struct Events {
    node: Node,
    stream: WatchStream,
}

/// Gives up a place if its waiter goes away, or everyone behind it would wait for its lease to end.
struct Waiting<'a>(Option<(&'a Queue, &'a Place)>);

impl Queue {
    /// A lease that already has a place keeps it, and takes `value` if there is one.
    pub async fn enter(&self, lease: i64, value: Option<Bytes>) -> Result<(Place, Option<ResponseHeader>)> {
        let name = format!("{}{:x}", if lease < 0 { "-" } else { "" }, lease.unsigned_abs());
        let mut place = Place { key: [&self.prefix, name.as_bytes()].concat().into(), created: 0, lease };
        let put = place.put(value.clone().unwrap_or_default());
        let entered = self.txn(Some(&place), [put], [place.get()]).await?;
        let held = found(&entered);
        place.created = held.map_or(entered.header.unwrap_or_default().revision, |held| held.create_revision);
        if let Some(value) = value.filter(|value| held.is_some_and(|held| held.value != value)) {
            self.set_value(&place, value).await?;
        }
        Ok((place, entered.header))
    }

    /// `None` if the place was lost meanwhile.
    pub async fn wait_for_turn(&self, place: &Place) -> Result<Option<ResponseHeader>> {
        let mut waiting = Waiting(Some((self, place)));
        let just_ahead =
            RangeRequest { max_create_revision: place.created - 1, ..self.by_age(SortOrder::Descend) };
        loop {
            let seen = self.txn(Some(place), [Request::RequestRange(just_ahead.clone())], []).await?;
            let header = seen.header.unwrap_or_default();
            let Some(ahead) = found(&seen) else {
                waiting.0 = None;
                return Ok(seen.succeeded.then_some(header));
            };
            let mut events = self.changes_after(&ahead.key, header.revision);
            let is_gone = |news: WatchResponse| {
                news.canceled || news.events.iter().any(|e| e.r#type() == EventType::Delete)
            };
            while !is_gone(events.next().await?) {}
        }
    }

    pub async fn set_value(&self, place: &Place, value: Bytes) -> Result<Option<ResponseHeader>> {
        let set = self.txn(Some(place), [place.put(value)], []).await?;
        if set.succeeded { Ok(set.header) } else { Err(Refusal::NotElected.into()) }
    }

    pub async fn leave(&self, place: &Place) -> Result<Option<ResponseHeader>> {
        let delete = DeleteRangeRequest { key: place.key.clone(), ..Default::default() };
        Ok(self.txn(Some(place), [Request::RequestDeleteRange(delete)], []).await?.header)
    }

    pub async fn first(&self) -> Result<(ResponseHeader, Option<KeyValue>)> {
        let seen = self.txn(None, [Request::RequestRange(self.by_age(SortOrder::Ascend))], []).await?;
        Ok((seen.header.unwrap_or_default(), found(&seen).cloned()))
    }

    pub fn changes_after(&self, key: &Bytes, revision: i64) -> Events {
        self.watch(WatchCreateRequest {
            key: key.clone(),
            start_revision: revision + 1,
            ..Default::default()
        })
    }

    pub fn arrivals_after(&self, revision: i64) -> Events {
        let RangeRequest { key, range_end, .. } = self.by_age(SortOrder::Ascend);
        let filters = vec![FilterType::Nodelete.into()];
        self.watch(WatchCreateRequest {
            key,
            range_end,
            filters,
            start_revision: revision + 1,
            ..Default::default()
        })
    }

    fn watch(&self, request: WatchCreateRequest) -> Events {
        let mut stream = self.node.shared.watches.open_stream(usize::MAX);
        stream.create(&request, |_| Ok(()));
        Events { node: self.node.clone(), stream }
    }

    /// The oldest or the youngest key.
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

    /// Succeeds if the place is as it was. One with no revision yet must not exist.
    async fn txn(
        &self,
        place: Option<&Place>,
        success: impl IntoIterator<Item = Request>,
        failure: impl IntoIterator<Item = Request>,
    ) -> Result<TxnResponse> {
        let unchanged = |place: &Place| Compare {
            key: place.key.clone(),
            target: CompareTarget::Create.into(),
            target_union: Some(TargetUnion::CreateRevision(place.created)),
            ..Default::default()
        };
        let op = |request| RequestOp { request: Some(request) };
        let txn = TxnRequest {
            compare: place.map(unchanged).into_iter().collect(),
            success: success.into_iter().map(op).collect(),
            failure: failure.into_iter().map(op).collect(),
        };
        let reply = self.kv.txn(&self.who, txn, &Default::default()).await.map_err(uncoded)?;
        Ok(decoded(reply.into_message().await?))
    }
}

impl Place {
    fn put(&self, value: Bytes) -> Request {
        Request::RequestPut(PutRequest {
            key: self.key.clone(),
            value,
            lease: self.lease,
            ..Default::default()
        })
    }

    fn get(&self) -> Request {
        Request::RequestRange(RangeRequest { key: self.key.clone(), ..Default::default() })
    }
}

impl Events {
    /// Has events, or says that a compaction has overtaken the watch.
    pub async fn next(&mut self) -> Result<WatchResponse> {
        loop {
            // Asking for one byte gives one reply.
            for reply in poll_fn(|context| self.stream.poll_replies(context, 1, true)).await? {
                let mut encoded = Vec::new();
                reply.encode(self.node.shared.header_fields(), &mut encoded);
                let news: WatchResponse = decoded(encoded);
                if news.canceled || !news.events.is_empty() {
                    return Ok(news);
                }
            }
        }
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        if let (Some((queue, place)), Ok(runtime)) = (self.0, tokio::runtime::Handle::try_current()) {
            let (queue, place) = (queue.clone(), place.clone());
            runtime.spawn(async move { queue.leave(&place).await });
        }
    }
}

/// The first key that a transaction has read.
fn found(response: &TxnResponse) -> Option<&KeyValue> {
    match &response.responses.first()?.response {
        Some(Response::ResponseRange(range)) => range.kvs.first(),
        _ => None,
    }
}
