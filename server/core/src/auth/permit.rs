//! Who may do what. With auth off, anyone may do anything.

use retcd_formats::etcdserverpb::request_op::Request;
use retcd_formats::etcdserverpb::{DeleteRangeRequest, PutRequest, TxnRequest};
use retcd_formats::{EtcdVersion, KeyRange, LeaseId, Refusal};
use retcd_mvcc::Leases;

use super::grants::{Grants, KeySet};
use super::{Auth, Caller};

/// How much of a transaction is checked. Clients always face the whole; apply must be as lax as etcd was.
#[derive(Clone, Copy, Debug)]
pub struct TxnScope {
    outer_ranges: bool,
    /// Nested transactions, and the leases and `prev_kv` of puts.
    details: bool,
}

impl TxnScope {
    pub const WHOLE: TxnScope = TxnScope { outer_ranges: true, details: true };

    pub(crate) fn in_apply(rules: EtcdVersion) -> TxnScope {
        TxnScope { outer_ranges: rules.checks_txn_ranges(), details: rules.checks_whole_txn() }
    }
}

impl Auth {
    pub fn permit_admin(&self, caller: Caller<'_>) -> Result<(), Refusal> {
        match self.grants.get(caller.name) {
            _ if !self.enabled => Ok(()),
            _ if caller.name.is_empty() => Err(Refusal::UserEmpty),
            None => Err(Refusal::UserNotFound),
            Some(grants) if grants.is_root => Ok(()),
            Some(_) => Err(Refusal::PermissionDenied),
        }
    }

    pub fn permit_read(&self, caller: Caller<'_>, range: KeyRange<'_>) -> Result<(), Refusal> {
        self.permit(caller, range, |grants| &grants.read)
    }

    pub(crate) fn permit_put(
        &self,
        caller: Caller<'_>,
        put: &PutRequest,
        leases: &Leases,
    ) -> Result<(), Refusal> {
        self.permit_write(caller, KeyRange::One(&put.key))?;
        // Whoever can attach a key to a lease can learn its id, and keep its other keys alive.
        self.permit_lease_writes(caller, LeaseId(put.lease), leases)?;
        if put.prev_kv { self.permit_read(caller, KeyRange::One(&put.key)) } else { Ok(()) }
    }

    pub(crate) fn permit_delete(
        &self,
        caller: Caller<'_>,
        delete: &DeleteRangeRequest,
    ) -> Result<(), Refusal> {
        let range = KeyRange::new(&delete.key, &delete.range_end);
        self.permit_write(caller, range)?;
        if delete.prev_kv { self.permit_read(caller, range) } else { Ok(()) }
    }

    /// Checks both branches, whichever will be taken.
    pub fn permit_txn(
        &self,
        caller: Caller<'_>,
        txn: &TxnRequest,
        leases: &Leases,
        scope: TxnScope,
    ) -> Result<(), Refusal> {
        if !self.enabled {
            return Ok(());
        }
        txn.compare.iter().try_for_each(|compare| {
            self.permit_read(caller, KeyRange::new(&compare.key, &compare.range_end))
        })?;
        txn.success.iter().chain(&txn.failure).try_for_each(|op| match &op.request {
            Some(Request::RequestRange(range)) if scope.outer_ranges => {
                self.permit_read(caller, KeyRange::new(&range.key, &range.range_end))
            }
            Some(Request::RequestPut(put)) if scope.details => self.permit_put(caller, put, leases),
            Some(Request::RequestPut(put)) => self.permit_write(caller, KeyRange::One(&put.key)),
            Some(Request::RequestDeleteRange(delete)) => self.permit_delete(caller, delete),
            Some(Request::RequestTxn(nested)) if scope.details => {
                self.permit_txn(caller, nested, leases, TxnScope::WHOLE)
            }
            _ => Ok(()),
        })
    }

    pub fn permit_lease_writes(
        &self,
        caller: Caller<'_>,
        lease: LeaseId,
        leases: &Leases,
    ) -> Result<(), Refusal> {
        self.permit_lease(caller, lease, leases, |grants| &grants.write)
    }

    pub fn permit_lease_reads(
        &self,
        caller: Caller<'_>,
        lease: LeaseId,
        leases: &Leases,
    ) -> Result<(), Refusal> {
        self.permit_lease(caller, lease, leases, |grants| &grants.read)
    }

    fn permit_lease(
        &self,
        caller: Caller<'_>,
        lease: LeaseId,
        leases: &Leases,
        keys: fn(&Grants) -> &KeySet,
    ) -> Result<(), Refusal> {
        if lease == LeaseId::NONE || self.permit_admin(caller).is_ok() {
            return Ok(());
        }
        leases.keys(lease).iter().try_for_each(|key| self.permit(caller, KeyRange::One(key), keys))
    }

    fn permit_write(&self, caller: Caller<'_>, range: KeyRange<'_>) -> Result<(), Refusal> {
        self.permit(caller, range, |grants| &grants.write)
    }

    fn permit(
        &self,
        caller: Caller<'_>,
        range: KeyRange<'_>,
        keys: fn(&Grants) -> &KeySet,
    ) -> Result<(), Refusal> {
        match caller.auth_revision {
            _ if !self.enabled => Ok(()),
            0 => Err(Refusal::UserEmpty),
            revision if revision < self.revision => Err(Refusal::AuthOldRevision),
            _ if self
                .grants
                .get(caller.name)
                .is_some_and(|grants| grants.is_root || keys(grants).covers(range)) =>
            {
                Ok(())
            }
            _ => Err(Refusal::PermissionDenied),
        }
    }
}
