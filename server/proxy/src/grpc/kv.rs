//! The KV service of the proxy. Reads fill the cache and writes invalidate it. Under
//! `--experimental-serializable-ordering`, a read is repeated until its revision is at least as high as that
//! of every earlier response.

use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use retcd_client::pb::request_op::Request as Operation;
use retcd_client::pb::*;
use retcd_client::{Error, Result};
use retcd_formats::KeyRange;
use retcd_telemetry::metrics::proxy::{CACHE_HITS, CACHE_MISSES};
use tonic::Status;

use super::ProxyCaller;
use super::cache::{CacheKey, RangeCache};
use super::calls::ResponseStream;

/// How often a read is tried for each endpoint when its revision is too low. Each attempt goes to the next
/// member.
const ORDERED_ATTEMPTS_PER_ENDPOINT: usize = 5;
const ORDERED_PAUSE: Duration = Duration::from_millis(20);

pub(super) struct KvProxy {
    cache: Mutex<RangeCache>,
    /// The highest revision in any response so far. `None` if responses need not be ordered.
    newest: Option<AtomicI64>,
}

/// Runs a closure when dropped. The cache is thus invalidated even if the caller abandons a write that then
/// takes effect.
struct OnDrop<F: FnMut()>(F);

impl KvProxy {
    pub fn new(is_ordered: bool) -> KvProxy {
        KvProxy { cache: Mutex::new(RangeCache::new()), newest: is_ordered.then(AtomicI64::default) }
    }

    pub async fn range(&self, caller: &ProxyCaller, request: RangeRequest) -> Result<RangeResponse> {
        let key = CacheKey {
            token: caller.token.clone(),
            request: RangeRequest { serializable: true, ..request.clone() },
        };
        let (cached, epoch) = {
            let mut cache = self.cache.lock();
            let cached = if request.serializable { cache.get(&key) } else { None };
            (cached, cache.epoch())
        };
        if let Some(answer) = cached {
            let min_revision = self.min_revision();
            self.record_revision(answer.header);
            if revision_of(answer.header) >= min_revision {
                CACHE_HITS.inc();
                return Ok(answer);
            }
        }
        CACHE_MISSES.inc_by(request.serializable.into());
        let answer =
            self.in_order(caller, || caller.client.send(request.clone()), |answer| answer.header).await?;
        self.cache.lock().insert(key, &answer, epoch);
        Ok(answer)
    }

    pub async fn put(&self, caller: &ProxyCaller, request: PutRequest) -> Result<PutResponse> {
        let _invalidate = OnDrop(|| self.cache.lock().invalidate(&[KeyRange::new(&request.key, b"")]));
        let answer = caller.client.send(request.clone()).await?;
        self.record_revision(answer.header);
        Ok(answer)
    }

    pub async fn delete(
        &self,
        caller: &ProxyCaller,
        request: DeleteRangeRequest,
    ) -> Result<DeleteRangeResponse> {
        let _invalidate =
            OnDrop(|| self.cache.lock().invalidate(&[KeyRange::new(&request.key, &request.range_end)]));
        let answer = caller.client.send(request.clone()).await?;
        self.record_revision(answer.header);
        Ok(answer)
    }

    pub async fn txn(&self, caller: &ProxyCaller, request: TxnRequest) -> Result<TxnResponse> {
        let changed = written_by(&request);
        let send = || caller.client.send(request.clone());
        if changed.is_empty() {
            return self.in_order(caller, send, |answer| answer.header).await;
        }
        let _invalidate = OnDrop(|| self.cache.lock().invalidate(&changed));
        let answer = send().await?;
        self.record_revision(answer.header);
        Ok(answer)
    }

    /// Runs a call that may change any cached response, and clears the cache afterwards.
    pub async fn clearing_cache<T>(&self, change: impl Future<Output = T>) -> T {
        let _invalidate = OnDrop(|| self.cache.lock().clear());
        change.await
    }

    /// Repeats a read until a member answers with a revision that is at least [`Self::min_revision`].
    async fn in_order<A, F: Future<Output = Result<A>>>(
        &self,
        caller: &ProxyCaller,
        read: impl Fn() -> F,
        header: impl Fn(&A) -> Option<ResponseHeader>,
    ) -> Result<A> {
        let min_revision = self.min_revision();
        let mut attempts = 0;
        loop {
            let answer = read().await?;
            self.record_revision(header(&answer));
            if revision_of(header(&answer)) >= min_revision {
                return Ok(answer);
            }
            attempts += 1;
            if attempts >= ORDERED_ATTEMPTS_PER_ENDPOINT * caller.client.endpoints().len() {
                let text = "etcdclient: no cluster members have a revision higher than the previously received revision";
                return Err(Error::Rpc(Status::unknown(text)));
            }
            tokio::time::sleep(ORDERED_PAUSE).await;
        }
    }

    /// The lowest revision that a read which starts now may be answered with.
    fn min_revision(&self) -> i64 {
        self.newest.as_ref().map_or(0, |newest| newest.load(Ordering::Relaxed))
    }

    fn record_revision(&self, header: Option<ResponseHeader>) {
        if let Some(newest) = &self.newest {
            newest.fetch_max(revision_of(header), Ordering::Relaxed);
        }
    }
}

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0();
    }
}

pub(super) async fn range_stream(
    caller: &ProxyCaller,
    request: RangeRequest,
) -> Result<ResponseStream<RangeStreamResponse>> {
    let pieces = caller.client.get_in_pieces(request.into()).await?;
    Ok(pieces.map_ok(|piece| RangeStreamResponse { range_response: Some(piece) }).err_into().boxed())
}

fn revision_of(header: Option<ResponseHeader>) -> i64 {
    header.unwrap_or_default().revision
}

/// The keys that either branch of a transaction writes.
fn written_by(txn: &TxnRequest) -> Vec<KeyRange<'_>> {
    let operations =
        txn.success.iter().chain(&txn.failure).filter_map(|operation| operation.request.as_ref());
    let written = operations.flat_map(|operation| match operation {
        Operation::RequestPut(put) => vec![KeyRange::new(&put.key, b"")],
        Operation::RequestDeleteRange(delete) => vec![KeyRange::new(&delete.key, &delete.range_end)],
        Operation::RequestTxn(nested) => written_by(nested),
        Operation::RequestRange(_) => Vec::new(),
    });
    written.collect()
}
