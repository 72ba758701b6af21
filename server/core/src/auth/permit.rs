//! The permission checks for each kind of request. While auth is disabled, every check passes.

use retcd_formats::etcdserverpb::request_op::Request;
use retcd_formats::etcdserverpb::{DeleteRangeRequest, PutRequest, TxnRequest};
use retcd_formats::{ApplyRules, EtcdVersion, KeyRange, LeaseId, Refusal};
use retcd_mvcc::Lessor;

use super::grants::{Grants, KeySet};
use super::{AuthStore, Caller};

/// How thoroughly a write is checked. Clients of retcd always face [`PermissionChecks::all`], but apply
/// must be as lax as the etcd members beside it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PermissionChecks {
    /// Whether a transaction's own ranges are checked. The ranges of a nested one are checked if anything in
    /// it is.
    pub(crate) top_level_ranges: bool,
    nested_txns: bool,
    /// Whether the lease and `prev_kv` of a put in a transaction are checked.
    txn_put_details: bool,
    /// The version of etcd to follow on a range that ends before it starts.
    version: EtcdVersion,
}

impl PermissionChecks {
    pub const NEWEST: PermissionChecks = PermissionChecks::all(EtcdVersion::NEWEST);

    pub(crate) const fn all(version: EtcdVersion) -> PermissionChecks {
        PermissionChecks { top_level_ranges: true, nested_txns: true, txn_put_details: true, version }
    }

    pub(crate) fn of(rules: ApplyRules, version: EtcdVersion, is_proposer: bool) -> PermissionChecks {
        PermissionChecks {
            top_level_ranges: is_proposer || rules.checks_txn_ranges_everywhere,
            nested_txns: rules.checks_nested_permissions,
            txn_put_details: rules.checks_txn_put_permissions,
            version,
        }
    }
}

impl AuthStore {
    pub fn permit_admin(&self, caller: Caller<'_>) -> Result<(), Refusal> {
        if !self.enabled {
            return Ok(());
        }
        if caller.name.is_empty() {
            return Err(Refusal::UserEmpty);
        }
        match self.grants.get(caller.name) {
            None => Err(Refusal::UserNotFound),
            Some(grants) if grants.is_root => Ok(()),
            Some(_) => Err(Refusal::PermissionDenied),
        }
    }

    pub fn permit_read(&self, caller: Caller<'_>, range: KeyRange<'_>) -> Result<(), Refusal> {
        self.permit_reading(caller, range, EtcdVersion::NEWEST)
    }

    pub(crate) fn permit_put(
        &self,
        caller: Caller<'_>,
        put: &PutRequest,
        leases: &Lessor,
    ) -> Result<(), Refusal> {
        self.permit_writing(caller, KeyRange::One(&put.key), EtcdVersion::NEWEST)?;
        // Whoever can attach a key to a lease can learn its id, and keep its other keys alive.
        self.permit_lease_writes(caller, LeaseId(put.lease), leases)?;
        if put.prev_kv { self.permit_read(caller, KeyRange::One(&put.key)) } else { Ok(()) }
    }

    pub(crate) fn permit_delete(
        &self,
        caller: Caller<'_>,
        delete: &DeleteRangeRequest,
        checks: PermissionChecks,
    ) -> Result<(), Refusal> {
        let range = KeyRange::new(&delete.key, &delete.range_end);
        self.permit_writing(caller, range, checks.version)?;
        if delete.prev_kv { self.permit_reading(caller, range, checks.version) } else { Ok(()) }
    }

    /// Checks both branches, whichever will be taken.
    pub fn permit_txn(
        &self,
        caller: Caller<'_>,
        txn: &TxnRequest,
        leases: &Lessor,
        checks: PermissionChecks,
    ) -> Result<(), Refusal> {
        if !self.enabled {
            return Ok(());
        }
        let version = checks.version;
        for compare in &txn.compare {
            self.permit_reading(caller, KeyRange::new(&compare.key, &compare.range_end), version)?;
        }
        for op in txn.success.iter().chain(&txn.failure) {
            match &op.request {
                Some(Request::RequestRange(range)) if checks.top_level_ranges => {
                    self.permit_reading(caller, KeyRange::new(&range.key, &range.range_end), version)?;
                }
                Some(Request::RequestPut(put)) if checks.txn_put_details => {
                    self.permit_put(caller, put, leases)?
                }
                Some(Request::RequestPut(put)) => {
                    self.permit_writing(caller, KeyRange::One(&put.key), version)?
                }
                Some(Request::RequestDeleteRange(delete)) => self.permit_delete(caller, delete, checks)?,
                Some(Request::RequestTxn(nested)) if checks.nested_txns => {
                    let nested_checks = PermissionChecks { top_level_ranges: true, ..checks };
                    self.permit_txn(caller, nested, leases, nested_checks)?;
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Checks that the caller may write every key that is attached to the lease.
    pub fn permit_lease_writes(
        &self,
        caller: Caller<'_>,
        lease: LeaseId,
        leases: &Lessor,
    ) -> Result<(), Refusal> {
        self.permit_lease(caller, lease, leases, |grants| &grants.write)
    }

    /// Checks that the caller may read every key that is attached to the lease.
    pub fn permit_lease_reads(
        &self,
        caller: Caller<'_>,
        lease: LeaseId,
        leases: &Lessor,
    ) -> Result<(), Refusal> {
        self.permit_lease(caller, lease, leases, |grants| &grants.read)
    }

    fn permit_lease(
        &self,
        caller: Caller<'_>,
        lease: LeaseId,
        leases: &Lessor,
        keys: fn(&Grants) -> &KeySet,
    ) -> Result<(), Refusal> {
        if lease == LeaseId::NONE || self.permit_admin(caller).is_ok() {
            return Ok(());
        }
        let may_use = |key: &[u8]| {
            self.permit(caller, |grants| keys(grants).covers(KeyRange::One(key), EtcdVersion::NEWEST))
        };
        for key in leases.keys(lease).unwrap_or_default() {
            may_use(&key)?;
        }
        Ok(())
    }

    fn permit_reading(
        &self,
        caller: Caller<'_>,
        range: KeyRange<'_>,
        version: EtcdVersion,
    ) -> Result<(), Refusal> {
        self.permit(caller, |grants| grants.read.covers(range, version))
    }

    fn permit_writing(
        &self,
        caller: Caller<'_>,
        range: KeyRange<'_>,
        version: EtcdVersion,
    ) -> Result<(), Refusal> {
        self.permit(caller, |grants| grants.write.covers(range, version))
    }

    fn permit(&self, caller: Caller<'_>, is_granted: impl Fn(&Grants) -> bool) -> Result<(), Refusal> {
        if !self.enabled {
            return Ok(());
        }
        if caller.auth_revision == 0 {
            return Err(Refusal::UserEmpty);
        }
        if caller.auth_revision < self.revision {
            return Err(Refusal::AuthOldRevision);
        }
        match self.grants.get(caller.name) {
            Some(grants) if grants.is_root || is_granted(grants) => Ok(()),
            _ => Err(Refusal::PermissionDenied),
        }
    }
}
