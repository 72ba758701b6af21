//! The KV service. Reads are answered on the caller's task from a view; writes go through the log.

use retcd_config::Config;
use retcd_core::TxnScope;
use retcd_formats::etcdserverpb::request_op::Request;
use retcd_formats::etcdserverpb::{
    CompactionRequest, CompactionResponse, DeleteRangeRequest, PutRequest, RangeRequest, TxnRequest,
};
use retcd_formats::logpb::logged_request::Store;
use retcd_formats::{KeyRange, Refusal};
use retcd_mvcc::{Listing, TxnPlan, validate};
use retcd_net::Unsent;
use tokio::time::timeout;

use super::access::User;
use super::whole::{Read, Whole, WholeReads};
use super::{Access, Credentials, Quota, range};
use crate::grpc::{Code, Failure, Reply, Result};
use crate::node::{Change, Node};

#[derive(Clone)]
pub struct Kv {
    node: Node,
    access: Access,
    quota: Quota,
    whole_reads: WholeReads,
    txn_ops_max: usize,
}

impl Kv {
    pub fn new(node: &Node, access: &Access, quota: &Quota, config: &Config) -> Kv {
        let whole_reads = WholeReads::new(node, config);
        let (node, access, quota) = (node.clone(), access.clone(), quota.clone());
        Kv { node, access, quota, whole_reads, txn_ops_max: config.max_txn_ops as usize }
    }

    pub async fn range(&self, who: &Credentials, request: RangeRequest, unsent: &Unsent) -> Result<Reply> {
        if !request.serializable && self.node.is_learner() {
            return Err(Refusal::NotForLearner.into());
        }
        validate::range(&request)?;
        let user = self.begin_read(who, request.serializable).await?;
        self.wait_for_client(unsent).await?;
        if !range::is_plain(&request) {
            return Ok(Box::pin(self.whole_reads.answer(Read::Range(request), user)).await?.into_reply());
        }
        let unfinished = {
            let state = self.node.state();
            state.auth.permit_read(user.caller(), KeyRange::new(&request.key, &request.range_end))?;
            match range::answer(&self.node, &state, &request)? {
                range::Answer::Ready(reply) => return Ok(reply),
                range::Answer::Later(unfinished) => unfinished,
            }
        };
        unfinished.await
    }

    pub async fn range_stream(&self, who: &Credentials, request: RangeRequest) -> Result<Reply> {
        validate::range(&request)?;
        if let Some(reason) = validate::unstreamable(&request) {
            return Err(Failure::new(Code::Unimplemented, reason));
        }
        let user = self.begin_read(who, request.serializable).await?;
        if !Listing::serves(&request) {
            // A sort target without an order passes for key order, and yet sorts.
            return Ok(self.whole_reads.answer(Read::Chunk(request), user).await?.into_reply());
        }
        let state = self.node.state();
        state.auth.permit_read(user.caller(), KeyRange::new(&request.key, &request.range_end))?;
        range::in_chunks(&self.node, &state, &request)
    }

    pub async fn put(&self, who: &Credentials, request: PutRequest) -> Result<Vec<u8>> {
        let valid = validate::put(&request);
        let request = Store::Put(request);
        self.quota.check(&request).await.and(valid)?;
        let user = self.access.identify(who).await?;
        Ok(self.node.propose(Change::Store(request), user.caller()).await?)
    }

    pub async fn delete_range(&self, who: &Credentials, request: DeleteRangeRequest) -> Result<Vec<u8>> {
        validate::delete_range(&request)?;
        let user = self.access.identify(who).await?;
        Ok(self.node.propose(Change::Store(Store::DeleteRange(request)), user.caller()).await?)
    }

    pub async fn txn(&self, who: &Credentials, request: TxnRequest, unsent: &Unsent) -> Result<Whole> {
        let valid = validate::txn(&request, self.txn_ops_max);
        if retcd_mvcc::is_read_only(&request) {
            valid?;
            let user = self.begin_read(who, retcd_mvcc::is_serializable(&request)).await?;
            self.wait_for_client(unsent).await?;
            return Box::pin(self.whole_reads.answer(Read::Txn(request), user)).await;
        }
        let request = Store::Txn(request);
        self.quota.check(&request).await.and(valid)?;
        let user = self.access.identify(who).await?;
        if let (Store::Txn(txn), false) = (&request, self.node.state().cluster.rules().checks_txn_ranges()) {
            Box::pin(self.check_as_newest(&user, txn)).await?;
        }
        Ok(self.node.propose(Change::Store(request), user.caller()).await?.into())
    }

    pub async fn compact(&self, who: &Credentials, request: CompactionRequest) -> Result<Reply> {
        let user = self.access.require_root(who).await?;
        let answer = self.node.propose(Change::Store(Store::Compaction(request)), user.caller()).await?;
        if !request.physical {
            return Ok(Reply::encoded(answer));
        }
        self.node.wait_for_sweep(request.revision).await?;
        let header = Some(self.node.board.stamp().header(self.node.state().view.revision()));
        Ok(Reply::of(&CompactionResponse { header }))
    }

    async fn begin_read(&self, who: &Credentials, serializable: bool) -> Result<User, Refusal> {
        if !serializable {
            self.node.linearize().await?;
        }
        retcd_metrics::calls::RANGES.inc();
        self.access.identify_reader(who).await
    }

    /// No further answer is made for a client that is far behind in taking its others.
    async fn wait_for_client(&self, unsent: &Unsent) -> Result<(), Refusal> {
        if unsent.has_room() {
            return Ok(());
        }
        Box::pin(timeout(self.node.request_timeout(), unsent.room()))
            .await
            .map_err(|_| Refusal::TooManyRequests)
    }

    /// Before 3.7, members that did not propose a transaction apply its writes even if one of its
    /// ranges is forbidden or compacted. So such a transaction must not reach the log.
    async fn check_as_newest(&self, user: &User, txn: &TxnRequest) -> Result<()> {
        let check = || -> Result<()> {
            let state = self.node.state();
            state.auth.permit_txn(user.caller(), txn, &state.leases, TxnScope::WHOLE)?;
            if retcd_mvcc::reads_history(txn) {
                TxnPlan::new(&state.view, txn)?.check(&state.view, &state.leases, true)?;
            }
            Ok(())
        };
        // A refusal counts only if it comes from a state that is up to date. So does a pass, where apply
        // would not look again.
        let nests = txn
            .success
            .iter()
            .chain(&txn.failure)
            .any(|op| matches!(op.request, Some(Request::RequestTxn(_))));
        let is_unguarded =
            retcd_mvcc::reads_history(txn) || nests && !self.node.state().cluster.rules().checks_whole_txn();
        if !is_unguarded && check().is_ok() {
            return Ok(());
        }
        self.node.linearize().await?;
        check()
    }
}
