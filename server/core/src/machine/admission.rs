//! Decides whether a write may be applied. The checks run in etcd's order: first alarms, then permissions,
//! and then the request itself.
//!
//! etcd's releases differ in which checks they make, and [`AdmissionChecks`] names those of one member. A
//! member that makes fewer never refuses what another admits. So every member applies alike a write that
//! passes [`AdmissionChecks::all`], and retcd proposes no other.

use retcd_formats::etcdserverpb::request_op::Request;
use retcd_formats::etcdserverpb::{AlarmType, PutRequest, RequestOp, TxnRequest};
use retcd_formats::logpb::logged_request::{AdminRequest, StoreRequest};
use retcd_formats::{ApplyRules, EtcdVersion, LeaseId, Refusal};
use retcd_mvcc::{Lessor, Result, TxnPlan, View};

use super::Alarms;
use super::alarms::AlarmChange;
use crate::auth::{changes_accounts, is_empty_grant};
use crate::{AuthStore, Caller, PermissionChecks, WriteRequest};

/// The checks that one member makes on one entry.
#[derive(Clone, Copy, Debug)]
pub(crate) struct AdmissionChecks {
    /// Whether a CORRUPT alarm is in force.
    stops_for_corruption: bool,
    /// Whether a NOSPACE alarm is in force.
    stops_for_space: bool,
    /// Whether a NOSPACE alarm also refuses a transaction whose only puts are in nested transactions.
    counts_nested_puts: bool,
    /// How thoroughly permissions are checked, or `None` if they are not checked at all.
    permissions: Option<PermissionChecks>,
    /// Whether a top-level range at a compacted or future revision fails a transaction.
    range_revisions: bool,
    refuses_empty_grants: bool,
}

/// The parts of the state that decide on a write.
pub(crate) struct WriteAdmission<'a> {
    pub auth: &'a AuthStore,
    pub view: &'a View,
    pub leases: &'a Lessor,
}

impl AdmissionChecks {
    /// Every check that any release makes.
    pub fn all(version: EtcdVersion, alarms: &Alarms) -> AdmissionChecks {
        AdmissionChecks {
            stops_for_corruption: alarms.has(AlarmType::Corrupt),
            stops_for_space: alarms.has(AlarmType::Nospace),
            counts_nested_puts: true,
            permissions: Some(PermissionChecks::all(version)),
            range_revisions: true,
            refuses_empty_grants: true,
        }
    }

    /// The fewest checks that a member of this version can make. They are those of its first release, in a
    /// member that has never restarted.
    pub fn fewest(version: EtcdVersion, alarms: &Alarms) -> AdmissionChecks {
        let rules = version.release(0).apply_rules();
        let is_proposer = false;
        let mut checks = AdmissionChecks::of(rules, version, is_proposer, alarms, alarms.last_change());
        if !rules.combines_alarms && alarms.is_history_guessed() {
            checks.stops_for_corruption = false;
            checks.stops_for_space = false;
            checks.permissions = None;
        }
        checks
    }

    /// The checks of a member that follows `rules`. `seen` is the last change of alarms that the member has
    /// applied since it started, if any.
    pub fn of(
        rules: ApplyRules,
        version: EtcdVersion,
        is_proposer: bool,
        alarms: &Alarms,
        seen: Option<AlarmChange>,
    ) -> AdmissionChecks {
        let mut checks = AdmissionChecks {
            counts_nested_puts: rules.counts_nested_puts,
            permissions: Some(PermissionChecks::of(rules, version, is_proposer)),
            range_revisions: is_proposer || rules.checks_txn_ranges_everywhere,
            refuses_empty_grants: rules.refuses_empty_grants,
            ..AdmissionChecks::all(version, alarms)
        };
        if rules.combines_alarms {
            return checks;
        }
        // The other releases act on the last change of alarms that they have seen, not on all raised alarms.
        let Some(change) = seen else { return checks };
        checks.stops_for_corruption = change == AlarmChange::Raised(AlarmType::Corrupt);
        checks.stops_for_space = change == AlarmChange::Raised(AlarmType::Nospace);
        if change != AlarmChange::Cleared && !rules.keeps_auth_under_alarm {
            checks.permissions = None;
        }
        checks
    }
}

impl WriteAdmission<'_> {
    pub fn check(&self, write: WriteRequest<'_>, caller: Caller<'_>, checks: AdmissionChecks) -> Result<()> {
        match write {
            WriteRequest::Store(request) => {
                check_alarms(request, checks)?;
                if let Some(permissions) = checks.permissions {
                    self.check_permissions(request, caller, permissions)?;
                }
                match request {
                    StoreRequest::Txn(txn) if retcd_mvcc::reads_history(txn) => {
                        let plan = TxnPlan::new(self.view, txn)?;
                        Ok(plan.check(self.view, self.leases, checks.range_revisions)?)
                    }
                    _ => Ok(()),
                }
            }
            WriteRequest::Admin(request) => Ok(self.check_admin(request, caller, checks)?),
        }
    }

    fn check_permissions(
        &self,
        request: &StoreRequest,
        caller: Caller<'_>,
        checks: PermissionChecks,
    ) -> Result<(), Refusal> {
        match request {
            StoreRequest::Put(put) => self.auth.permit_put(caller, put, self.leases),
            StoreRequest::DeleteRange(delete) => self.auth.permit_delete(caller, delete, checks),
            StoreRequest::Txn(txn) => self.auth.permit_txn(caller, txn, self.leases, checks),
            StoreRequest::LeaseRevoke(revoke) => {
                self.auth.permit_lease_writes(caller, LeaseId(revoke.id), self.leases)
            }
            // For the other requests, permissions are checked only by the member that the client asks.
            _ => Ok(()),
        }
    }

    fn check_admin(
        &self,
        request: &AdminRequest,
        caller: Caller<'_>,
        checks: AdmissionChecks,
    ) -> Result<(), Refusal> {
        if checks.permissions.is_some() && changes_accounts(request) {
            self.auth.permit_admin(caller)?;
        }
        if let AdminRequest::RoleGrantPermission(grant) = request
            && checks.refuses_empty_grants
            && grant.perm.as_ref().is_some_and(is_empty_grant)
        {
            return Err(Refusal::InvalidAuthManagement);
        }
        Ok(())
    }
}

fn check_alarms(request: &StoreRequest, checks: AdmissionChecks) -> Result<(), Refusal> {
    if matches!(request, StoreRequest::Alarm(_) | StoreRequest::LeaseCheckpoint(_)) {
        return Ok(());
    }
    if checks.stops_for_corruption {
        return Err(Refusal::Corrupt);
    }
    let is_overlooked = || match request {
        StoreRequest::Txn(txn) => !checks.counts_nested_puts && !puts_directly(txn),
        _ => false,
    };
    if checks.stops_for_space && space_needed(request) > 0 && !is_overlooked() {
        return Err(Refusal::NoSpace);
    }
    Ok(())
}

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
