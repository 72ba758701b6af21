//! Applying requests for keys and leases. In etcd's order: alarms, then permissions, then the store.

use std::time::Duration;

use prost::Message;
use retcd_formats::etcdserverpb::request_op::Request;
use retcd_formats::etcdserverpb::{
    AlarmResponse, AlarmType, LeaseGrantResponse, PutRequest, RequestOp, TxnRequest,
};
use retcd_formats::logpb::logged_request::Store as StoreRequest;
use retcd_formats::{LeaseId, Refusal};
use retcd_mvcc::{Result, Stamp, TxnPlan};

use super::Machine;
use crate::{Caller, TxnScope};

impl Machine {
    /// `answer` is `None` when nobody here waits for one.
    pub(super) fn apply_to_store(
        &mut self,
        request: &StoreRequest,
        caller: Caller<'_>,
        answer: Option<Stamp>,
        now: Duration,
    ) -> Result<Vec<u8>> {
        self.check_alarms(request)?;
        let (stamp, mut out) = (answer.unwrap_or_default(), Vec::with_capacity(ANSWER_BYTES_USUAL));
        match request {
            StoreRequest::Put(put) => {
                self.auth.permit_put(caller, put, self.store.leases())?;
                self.store.put(put, stamp, &mut out)?;
            }
            StoreRequest::DeleteRange(delete) => {
                self.auth.permit_delete(caller, delete)?;
                self.store.delete_range(delete, stamp, &mut out)?;
            }
            StoreRequest::Txn(txn) => self.apply_txn(txn, caller, answer, &mut out)?,
            StoreRequest::Compaction(compaction) => {
                self.store.compact(compaction.revision)?;
                stamp.put_header(self.revision(), &mut out);
            }
            StoreRequest::LeaseGrant(grant) => {
                let ttl = self.store.grant(LeaseId(grant.id), grant.ttl, now)?;
                LeaseGrantResponse {
                    header: Some(stamp.header(self.revision())),
                    id: grant.id,
                    ttl,
                    error: String::new(),
                }
                .encode_raw(&mut out);
            }
            StoreRequest::LeaseRevoke(revoke) => {
                self.auth.permit_lease_writes(caller, LeaseId(revoke.id), self.store.leases())?;
                self.store.revoke(LeaseId(revoke.id))?;
                stamp.put_header(self.revision(), &mut out);
            }
            StoreRequest::LeaseCheckpoint(batch) => {
                let stored = self.settings.stores_lease_checkpoints
                    || self.cluster.version().is_some_and(|v| v.stores_lease_checkpoints());
                for checkpoint in &batch.checkpoints {
                    self.store.checkpoint(LeaseId(checkpoint.id), checkpoint.remaining_ttl, stored);
                }
            }
            StoreRequest::Alarm(alarm) => {
                let alarms = std::sync::Arc::make_mut(&mut self.alarms).apply(alarm, self.store.edits());
                AlarmResponse { header: Some(stamp.header(self.revision())), alarms }.encode_raw(&mut out);
            }
            // Only etcd 3.0 logged reads, and a wrapped v2 request is unwrapped before it gets here.
            StoreRequest::Range(_) | StoreRequest::V2(_) => {}
        }
        Ok(out)
    }

    fn apply_txn(
        &mut self,
        txn: &TxnRequest,
        caller: Caller<'_>,
        answer: Option<Stamp>,
        out: &mut Vec<u8>,
    ) -> Result<()> {
        let (rules, view, leases) = (self.cluster.rules(), self.store.view(), self.store.leases());
        self.auth.permit_txn(caller, txn, leases, TxnScope::in_apply(rules))?;
        let plan = TxnPlan::new(view, txn)?;
        plan.check(view, leases, rules.checks_txn_ranges())?;
        // The proposer checked the rest, but the state has moved since. Older members that did not
        // propose this apply its writes regardless, so we must too, and cannot say how it went.
        let answerable = answer.is_some()
            && (rules.checks_txn_ranges()
                || self
                    .auth
                    .permit_txn(caller, txn, leases, TxnScope::WHOLE)
                    .and(plan.check(view, leases, true))
                    .is_ok());
        self.store.txn(&plan, answerable, answer.unwrap_or_default(), out)?;
        if answerable { Ok(()) } else { Err(Refusal::Timeout.into()) }
    }

    fn check_alarms(&self, request: &StoreRequest) -> Result<(), Refusal> {
        match request {
            StoreRequest::Alarm(_) | StoreRequest::LeaseCheckpoint(_) => Ok(()),
            _ if self.alarms.has(AlarmType::Corrupt) => Err(Refusal::Corrupt),
            StoreRequest::Txn(txn) if !self.cluster.rules().finds_nested_puts() && !puts_directly(txn) => {
                Ok(())
            }
            _ if self.alarms.has(AlarmType::Nospace) && space_needed(request) > 0 => Err(Refusal::NoSpace),
            _ => Ok(()),
        }
    }
}

const ANSWER_BYTES_USUAL: usize = 64;

fn puts_directly(txn: &TxnRequest) -> bool {
    txn.success.iter().chain(&txn.failure).any(|op| matches!(op.request, Some(Request::RequestPut(_))))
}

/// What a request is charged against the quota, as etcd estimates it.
pub fn space_needed(request: &StoreRequest) -> u64 {
    fn of_put(put: &PutRequest) -> u64 {
        (256 + put.key.len() + put.value.len()) as u64
    }
    fn of_txn(txn: &TxnRequest) -> u64 {
        let of_op = |op: &RequestOp| match &op.request {
            Some(Request::RequestPut(put)) => of_put(put),
            Some(Request::RequestTxn(nested)) => of_txn(nested),
            _ => 0,
        };
        u64::max(txn.success.iter().map(of_op).sum(), txn.failure.iter().map(of_op).sum())
    }
    match request {
        StoreRequest::Put(put) => of_put(put),
        StoreRequest::Txn(txn) => of_txn(txn),
        StoreRequest::LeaseGrant(_) => 64,
        _ => 0,
    }
}
