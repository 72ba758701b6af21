//! Telling which writes must be checked against an up-to-date state before they are proposed.
//!
//! For most writes, apply repeats every check, so a check against a stale state does no harm. But some releases of
//! etcd skip some checks in apply. Where a member might run such a release, the check before proposing is the last.

use retcd_formats::etcdserverpb::TxnRequest;
use retcd_formats::etcdserverpb::request_op::Request;
use retcd_formats::logpb::logged_request::StoreRequest;
use retcd_formats::{EtcdVersion, Release};

use crate::{AppliedState, Caller, SharedState, WriteRequest};

/// Whether some member's apply might let the write through unchecked.
pub(crate) fn needs_fresh_state(
    shared: &SharedState,
    state: &AppliedState,
    write: WriteRequest<'_>,
    caller: Caller<'_>,
) -> bool {
    let version = state.cluster.effective_version();
    let has_lax_member = || version == EtcdVersion::V3_4 || shared.peer_might_run(lacks_a_check);
    match write {
        WriteRequest::Store(StoreRequest::Txn(txn))
            if retcd_mvcc::reads_history(txn) && version < EtcdVersion::V3_7 =>
        {
            true
        }
        WriteRequest::Store(StoreRequest::Txn(txn)) if nests(txn) => has_lax_member(),
        WriteRequest::Store(StoreRequest::Txn(txn))
            if puts_on_a_lease(txn) && state.auth.permit_admin(caller).is_err() =>
        {
            has_lax_member()
        }
        _ => state.auth.is_enabled() && !state.alarms.is_empty() && has_lax_member(),
    }
}

fn lacks_a_check(release: Release) -> bool {
    let rules = release.apply_rules();
    !(rules.checks_txn_put_permissions && rules.counts_nested_puts && rules.keeps_auth_under_alarm)
}

fn nests(txn: &TxnRequest) -> bool {
    let mut operations = txn.success.iter().chain(&txn.failure);
    operations.any(|operation| matches!(operation.request, Some(Request::RequestTxn(_))))
}

fn puts_on_a_lease(txn: &TxnRequest) -> bool {
    let mut operations = txn.success.iter().chain(&txn.failure);
    operations.any(|operation| matches!(&operation.request, Some(Request::RequestPut(put)) if put.lease != 0))
}
