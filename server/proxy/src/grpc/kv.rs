//! Reads and writes, around the cache.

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

use super::Caller;
use super::cache::{Cache, Question};
use super::calls::Answers;

/// Each goes to the next member.
const ORDERED_ATTEMPTS_PER_ENDPOINT: usize = 5;
const ORDERED_PAUSE: Duration = Duration::from_millis(20);

pub(super) struct Kv {
    cache: Mutex<Cache>,
    /// The highest revision in any answer, if no later one may be lower.
    newest: Option<AtomicI64>,
}

/// Runs when dropped, so also if the caller gives up on a write that then takes effect.
struct Afterwards<F: FnMut()>(F);

impl Kv {
    pub fn new(is_ordered: bool) -> Kv {
        Kv { cache: Mutex::new(Cache::new()), newest: is_ordered.then(AtomicI64::default) }
    }

    pub async fn range(&self, caller: &Caller, request: RangeRequest) -> Result<RangeResponse> {
        let question = Question {
            token: caller.token.clone(),
            request: RangeRequest { serializable: true, ..request.clone() },
        };
        let (cached, epoch) = {
            let mut cache = self.cache.lock();
            (request.serializable.then(|| cache.get(&question)).flatten(), cache.epoch())
        };
        if let Some(answer) = cached.filter(|answer| self.is_in_order(answer.header, self.floor())) {
            CACHE_HITS.inc();
            return Ok(answer);
        }
        CACHE_MISSES.inc_by(request.serializable.into());
        let answer =
            self.in_order(caller, || caller.client.send(request.clone()), |answer| answer.header).await?;
        self.cache.lock().insert(question, &answer, epoch);
        Ok(answer)
    }

    pub async fn put(&self, caller: &Caller, request: PutRequest) -> Result<PutResponse> {
        let _stale = Afterwards(|| self.cache.lock().invalidate(&[KeyRange::new(&request.key, b"")]));
        caller.client.send(request.clone()).await.inspect(|answer| _ = self.is_in_order(answer.header, 0))
    }

    pub async fn delete(&self, caller: &Caller, request: DeleteRangeRequest) -> Result<DeleteRangeResponse> {
        let _stale =
            Afterwards(|| self.cache.lock().invalidate(&[KeyRange::new(&request.key, &request.range_end)]));
        caller.client.send(request.clone()).await.inspect(|answer| _ = self.is_in_order(answer.header, 0))
    }

    pub async fn txn(&self, caller: &Caller, request: TxnRequest) -> Result<TxnResponse> {
        let (changed, send) = (written_by(&request), || caller.client.send(request.clone()));
        if changed.is_empty() {
            return self.in_order(caller, send, |answer| answer.header).await;
        }
        let _stale = Afterwards(|| self.cache.lock().invalidate(&changed));
        send().await.inspect(|answer| _ = self.is_in_order(answer.header, 0))
    }

    pub async fn clearing_cache<T>(&self, change: impl Future<Output = T>) -> T {
        let _stale = Afterwards(|| self.cache.lock().clear());
        change.await
    }

    /// Asks until some member is far enough.
    async fn in_order<A, F: Future<Output = Result<A>>>(
        &self,
        caller: &Caller,
        read: impl Fn() -> F,
        header: impl Fn(&A) -> Option<ResponseHeader>,
    ) -> Result<A> {
        let (floor, mut attempts) = (self.floor(), 0);
        loop {
            let answer = read().await?;
            if self.is_in_order(header(&answer), floor) {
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

    fn floor(&self) -> i64 {
        self.newest.as_ref().map_or(0, |newest| newest.load(Ordering::Relaxed))
    }

    /// Also notes its revision.
    fn is_in_order(&self, header: Option<ResponseHeader>, floor: i64) -> bool {
        let revision = header.unwrap_or_default().revision;
        self.newest.iter().for_each(|newest| _ = newest.fetch_max(revision, Ordering::Relaxed));
        revision >= floor
    }
}

impl<F: FnMut()> Drop for Afterwards<F> {
    fn drop(&mut self) {
        self.0();
    }
}

pub(super) async fn range_stream(
    caller: &Caller,
    request: RangeRequest,
) -> Result<Answers<RangeStreamResponse>> {
    let pieces = caller.client.get_in_pieces(request.into()).await?;
    Ok(pieces.map_ok(|piece| RangeStreamResponse { range_response: Some(piece) }).err_into().boxed())
}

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
