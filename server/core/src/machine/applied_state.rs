//! The immutable state that apply publishes after each batch of entries, for any thread to read.

use std::sync::Arc;

use retcd_formats::{LogIndex, Term};
use retcd_mvcc::{Lessor, Pins, StoreCounters, View};

use super::admission::{AdmissionChecks, WriteAdmission};
use super::{Alarms, Cluster, Contested};
use crate::{AuthStore, Caller, WriteRequest};

/// The state machine after one log entry.
#[derive(Clone)]
pub struct AppliedState {
    /// The index and the term of that entry.
    pub applied: LogIndex,
    pub applied_term: Term,
    pub view: Arc<View>,
    pub auth: Arc<AuthStore>,
    pub cluster: Arc<Cluster>,
    pub alarms: Arc<Alarms>,
    pub contested: Contested,
    pub counters: StoreCounters,
    /// Unlike the other fields, the leases and the pins are shared with the store, and go on changing.
    pub leases: Lessor,
    pub pins: Pins,
}

impl AppliedState {
    /// Refuses a write unless every release of etcd would admit it in this state. It also fails if applying the
    /// write would need a damaged row, since that would stall this member, and any other with the same damage.
    pub fn admit(&self, write: WriteRequest<'_>, caller: Caller<'_>) -> retcd_mvcc::Result<()> {
        let admission = WriteAdmission { auth: &self.auth, view: &self.view, leases: &self.leases };
        admission.check(
            write,
            caller,
            AdmissionChecks::all(self.cluster.effective_version(), &self.alarms),
        )?;
        if let WriteRequest::Store(request) = write {
            self.view.check_rows_for(request)?;
        }
        Ok(())
    }
}
