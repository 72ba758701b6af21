//! The KV service. Reads are answered on the caller's task from a view; writes go through the log.

use std::sync::LazyLock;
use std::time::Instant;

use bytes::Bytes;
use retcd_config::MemberConfig;
use retcd_core::{LoggedChange, request_text};
use retcd_formats::etcdserverpb::{
    CompactionRequest, CompactionResponse, DeleteRangeRequest, PutRequest, RangeRequest, TxnRequest,
};
use retcd_formats::logpb::logged_request::StoreRequest;
use retcd_formats::{KeyRange, Nested, Refusal, Revision, TxnSize};
use retcd_mvcc::{RangeCursor, validate};
use retcd_net::UnsentBytes;
use retcd_telemetry::metrics::Histogram;
use tokio::time::timeout;

use super::buffered::{BufferedReads, ReadRequest};
use super::write_answers::WriteAnswers;
use super::{range, writes};
use crate::auth::{Authenticator, CallCredentials, CallingUser};
use crate::grpc::{self, CallError, Code, GrpcReply, Result};
use crate::limits::MemoryPermit;
use crate::runtime::{MemberHandle, note_call};

/// A transaction of up to this size is decoded without being measured first.
const SMALL_TXN_BYTES: usize = 1024;
/// A transaction that decodes to at most this size takes no memory permit, like the rest of its call.
const SMALL_DECODED_TXN_BYTES: usize = 64 << 10;
/// An invalid transaction is still decoded up to this size, so that it gets the very error that etcd gives.
const INVALID_TXN_BYTES_MAX: usize = 1 << 20;

/// The series for failed and for successful reads. Looking one up for each read would cost more than timing
/// it.
static RANGE_SECONDS: LazyLock<[Histogram; 2]> = LazyLock::new(|| {
    ["false", "true"]
        .map(|success| retcd_telemetry::metrics::calls::RANGE_SECONDS.with_label_values(&[success]))
});

#[derive(Clone)]
pub struct KvService {
    handle: MemberHandle,
    access: Authenticator,
    buffered_reads: BufferedReads,
    write_answers: WriteAnswers,
    txn_ops_max: usize,
}

impl KvService {
    pub fn new(handle: &MemberHandle, access: &Authenticator, config: &MemberConfig) -> KvService {
        KvService {
            handle: handle.clone(),
            access: access.clone(),
            buffered_reads: BufferedReads::new(handle, config),
            write_answers: WriteAnswers::new(handle, config),
            txn_ops_max: config.max_txn_ops as usize,
        }
    }

    pub async fn range(
        &self,
        who: &CallCredentials,
        request: RangeRequest,
        unsent: &UnsentBytes,
    ) -> Result<GrpcReply> {
        if !request.serializable && self.handle.is_learner() {
            return Err(Refusal::NotForLearner.into());
        }
        validate::range(&request)?;
        note_read(|| request_text::of_range(&request));
        let user = self.begin_read(who, request.serializable).await?;
        self.wait_for_client(unsent).await?;
        let start = Instant::now();
        let reply = self.read_range(request, user).await;
        RANGE_SECONDS[usize::from(reply.is_ok())].observe(start.elapsed().as_secs_f64());
        reply
    }

    async fn read_range(&self, request: RangeRequest, user: CallingUser) -> Result<GrpcReply> {
        if !range::is_plain(&request) {
            let answer = Box::pin(self.buffered_reads.answer(ReadRequest::Range(request), user)).await?;
            range::note_keys_in(answer.bytes());
            return Ok(answer.into_reply());
        }
        // The block releases the state before the wait.
        let unfinished = {
            let state = self.handle.state();
            state.auth.permit_read(user.caller(), KeyRange::new(&request.key, &request.range_end))?;
            match range::answer(&self.handle, &state, &request)? {
                range::RangeAnswer::Ready(reply) => return Ok(reply),
                range::RangeAnswer::Later(unfinished) => unfinished,
            }
        };
        unfinished.await
    }

    pub async fn range_stream(&self, who: &CallCredentials, request: RangeRequest) -> Result<GrpcReply> {
        validate::range(&request)?;
        if let Some(reason) = validate::unstreamable(&request) {
            return Err(CallError::new(Code::Unimplemented, reason));
        }
        let user = self.begin_read(who, request.serializable).await?;
        if !RangeCursor::serves(&request) {
            // A request with a sort target but no sort order is accepted as streamable, and yet must be
            // sorted.
            return Ok(self.buffered_reads.answer(ReadRequest::Chunk(request), user).await?.into_reply());
        }
        let state = self.handle.state();
        state.auth.permit_read(user.caller(), KeyRange::new(&request.key, &request.range_end))?;
        range::in_chunks(&self.handle, &state, &request)
    }

    pub async fn put(
        &self,
        who: &CallCredentials,
        request: PutRequest,
        unsent: &UnsentBytes,
    ) -> Result<GrpcReply> {
        let valid = validate::put(&request);
        let request = StoreRequest::Put(request);
        // A quota error takes precedence over a validation error.
        self.handle.requester.check_quota(&request).await?;
        valid?;
        self.write(who, Box::new(LoggedChange::Store(request)), unsent).await
    }

    pub async fn delete_range(
        &self,
        who: &CallCredentials,
        request: DeleteRangeRequest,
        unsent: &UnsentBytes,
    ) -> Result<GrpcReply> {
        validate::delete_range(&request)?;
        let change = LoggedChange::Store(StoreRequest::DeleteRange(request));
        self.write(who, Box::new(change), unsent).await
    }

    /// Runs a client's transaction. Decoding can take far more memory than the message, so that is reserved
    /// first.
    pub async fn encoded_txn(
        &self,
        who: &CallCredentials,
        encoded: Bytes,
        unsent: &UnsentBytes,
    ) -> Result<GrpcReply> {
        let _permit = self.reserve_for_decoding(&encoded)?;
        let Nested(request) = grpc::decode(encoded)?;
        self.txn(who, request, unsent).await
    }

    pub async fn txn(
        &self,
        who: &CallCredentials,
        request: TxnRequest,
        unsent: &UnsentBytes,
    ) -> Result<GrpcReply> {
        let valid = validate::txn(&request, self.txn_ops_max);
        if retcd_mvcc::is_read_only(&request) {
            valid?;
            note_read(|| request_text::of_txn(&request));
            let user = self.begin_read(who, retcd_mvcc::is_serializable(&request)).await?;
            self.wait_for_client(unsent).await?;
            let answer = Box::pin(self.buffered_reads.answer(ReadRequest::Txn(request), user)).await?;
            return Ok(answer.into_reply());
        }
        let request = StoreRequest::Txn(request);
        // A quota error takes precedence over a validation error.
        self.handle.requester.check_quota(&request).await?;
        valid?;
        self.write(who, Box::new(LoggedChange::Store(request)), unsent).await
    }

    pub async fn compact(&self, who: &CallCredentials, request: CompactionRequest) -> Result<GrpcReply> {
        let user = self.access.require_root(who).await?;
        let compaction = LoggedChange::Store(StoreRequest::Compaction(request));
        let answer = writes::propose_small(&self.handle, compaction, user.caller()).await?;
        if !request.physical {
            return Ok(GrpcReply::encoded(answer));
        }
        self.handle
            .wait_for_physical_compaction(Revision(request.revision))
            .await?
            .map_err(CallError::Damage)?;
        let header = Some(self.handle.shared.header_fields().header(self.handle.state().view.revision()));
        Ok(GrpcReply::of(&CompactionResponse { header }))
    }

    async fn write(
        &self,
        who: &CallCredentials,
        change: Box<LoggedChange>,
        unsent: &UnsentBytes,
    ) -> Result<GrpcReply> {
        let user = self.access.identify(who).await?;
        let answer = writes::propose(&self.handle, change, user.caller()).await?;
        self.write_answers.reply(answer, unsent).await
    }

    /// Reserves the memory that a transaction will take once decoded. A small one needs no permit.
    fn reserve_for_decoding(&self, encoded_txn: &[u8]) -> Result<Option<MemoryPermit>> {
        if encoded_txn.len() <= SMALL_TXN_BYTES {
            return Ok(None);
        }
        let TxnSize { decoded_bytes: needed, refusal } = TxnSize::of(encoded_txn, self.txn_ops_max);
        if let Some(refusal) = refusal
            && needed > INVALID_TXN_BYTES_MAX
        {
            return Err(refusal.into());
        }
        if needed <= SMALL_DECODED_TXN_BYTES {
            return Ok(None);
        }
        let pool = &self.handle.budget.proposals;
        // The other half of the pool is left for the transaction's log entry, and for other writers.
        let allowed = pool.bytes() / 2;
        if needed > allowed {
            let cause = format!(
                "etcdserver: the operations of this transaction need {needed} bytes of memory, and one may use \
                 {allowed}; send fewer in one, or raise --memory-budget-bytes"
            );
            return Err(CallError::new(Code::ResourceExhausted, cause));
        }
        Ok(Some(pool.try_acquire(needed).ok_or_else(|| pool.refusal())?))
    }

    /// Catches up with the cluster unless the read is serializable, and then identifies the caller.
    async fn begin_read(&self, who: &CallCredentials, serializable: bool) -> Result<CallingUser, Refusal> {
        if !serializable {
            self.handle.linearize().await?;
        }
        retcd_telemetry::metrics::calls::RANGES.inc();
        self.access.identify_reader(who).await
    }

    /// Waits while the connection has too many unsent bytes, so that answers do not pile up for a slow
    /// client.
    async fn wait_for_client(&self, unsent: &UnsentBytes) -> Result<(), Refusal> {
        if unsent.has_room() {
            return Ok(());
        }
        Box::pin(timeout(self.handle.request_timeout(), unsent.room()))
            .await
            .map_err(|_| Refusal::TooManyRequests)
    }
}

/// Describes a read for the log of slow calls, unless it is only a later step of a call such as Proclaim.
fn note_read(describe: impl FnOnce() -> String) {
    note_call(|notes| {
        if notes.request.is_none() {
            notes.request = Some(describe());
            notes.is_read = true;
        }
    });
}
