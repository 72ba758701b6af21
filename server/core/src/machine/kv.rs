//! Applies the requests for keys, leases and alarms, once they have been admitted.

use std::sync::Arc;
use std::time::Duration;

use prost::Message;
use retcd_formats::etcdserverpb::{AlarmResponse, LeaseGrantResponse};
use retcd_formats::logpb::logged_request::StoreRequest;
use retcd_formats::{LeaseId, Revision};
use retcd_mvcc::{HeaderFields, Result, TxnPlan, WriteAnswer};

use super::StateMachine;

impl StateMachine {
    /// `answer` has the header fields for the response. It is `None` if no client of this member waits for
    /// one.
    pub(super) fn apply_to_store(
        &mut self,
        request: &StoreRequest,
        answer: Option<HeaderFields>,
        now: Duration,
    ) -> Result<WriteAnswer> {
        let header_fields = answer.unwrap_or_default();
        let mut out = Vec::new();
        match request {
            StoreRequest::Put(put) => return self.store.put(put, answer),
            StoreRequest::DeleteRange(delete) => return self.store.delete_range(delete, answer),
            StoreRequest::Txn(txn) => {
                let plan = TxnPlan::new(self.store.view(), txn)?;
                // Whether its top-level ranges can fail it has been decided with its admission.
                let with_ranges = false;
                plan.check(self.store.view(), self.store.leases(), with_ranges)?;
                return self.store.txn(&plan, answer);
            }
            StoreRequest::Compaction(compaction) => {
                self.store.compact(Revision(compaction.revision))?;
                tracing::info!(revision = compaction.revision, "compact tree index");
                header_fields.put_header(self.revision(), &mut out);
            }
            StoreRequest::LeaseGrant(grant) => {
                let ttl = self.store.grant(LeaseId(grant.id), grant.ttl, now)?;
                let header = Some(header_fields.header(self.revision()));
                out = LeaseGrantResponse { header, id: grant.id, ttl, error: String::new() }.encode_to_vec();
            }
            StoreRequest::LeaseRevoke(revoke) => {
                self.store.revoke(LeaseId(revoke.id))?;
                header_fields.put_header(self.revision(), &mut out);
            }
            StoreRequest::LeaseCheckpoint(batch) => {
                let stored = self.settings.stores_lease_checkpoints
                    || self.cluster.version().is_some_and(|v| v.stores_lease_checkpoints());
                for checkpoint in &batch.checkpoints {
                    self.store.checkpoint(LeaseId(checkpoint.id), checkpoint.remaining_ttl, stored);
                }
            }
            StoreRequest::Alarm(alarm) => {
                let alarms = Arc::make_mut(&mut self.alarms).apply(alarm, self.store.edits());
                out = AlarmResponse { header: Some(header_fields.header(self.revision())), alarms }
                    .encode_to_vec();
            }
            // Only etcd 3.0 logged reads, and a wrapped v2 request is unwrapped before it gets here.
            StoreRequest::Range(_) | StoreRequest::V2(_) => {}
        }
        Ok(out.into())
    }
}
