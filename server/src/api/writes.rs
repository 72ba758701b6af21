//! Proposing a client's write, but only if every member would apply it alike.
//!
//! etcd's releases differ in what they check when they apply an entry. A write that some of them would
//! refuse and others apply is therefore refused here, before it reaches the log.

use retcd_core::{Caller, State, Write, log_refusal, request_text};
use retcd_formats::EtcdVersion;
use retcd_formats::Release;
use retcd_formats::etcdserverpb::TxnRequest;
use retcd_formats::etcdserverpb::request_op::Request;
use retcd_formats::logpb::logged_request::{Admin, Store};
use retcd_mvcc::WriteAnswer;

use crate::grpc::{Code, Failure, Result};
use crate::runtime::{Change, Node, note_request};

pub async fn propose(node: &Node, change: Change, caller: Caller<'_>) -> Result<WriteAnswer> {
    let write = change.as_write();
    note_request(|| request_text::of_write(write));
    let is_admitted = {
        let state = node.state();
        !needs_fresh_state(node, &state, write, caller) && state.admit(write, caller).is_ok()
    };
    // A refusal counts only if it comes from a state that is up to date.
    if !is_admitted {
        Box::pin(node.linearize()).await?;
        let admitted = node.state().admit(write, caller);
        if let Err(retcd_mvcc::Error::Refused(refusal)) = admitted {
            log_refusal(write, caller, refusal);
        }
        admitted?;
    }
    check_encoding(node, write, caller)?;
    Ok(node.propose(change, caller).await?)
}

/// For a write whose response holds no key-values.
pub async fn propose_small(node: &Node, change: Change, caller: Caller<'_>) -> Result<Vec<u8>> {
    Ok(propose(node, change, caller).await?.encode(&node.state().view)?)
}

/// Whether apply might let the write through unchecked, so that the check here is the last.
fn needs_fresh_state(node: &Node, state: &State, write: Write<'_>, caller: Caller<'_>) -> bool {
    let version = state.cluster.effective_version();
    let lacks_a_check = |release: Release| {
        let rules = release.apply_rules();
        !(rules.checks_txn_put_permissions && rules.counts_nested_puts && rules.keeps_auth_under_alarm)
    };
    let has_lax_member = || version == EtcdVersion::V3_4 || node.peer_might_run(lacks_a_check);
    match write {
        Write::Store(Store::Txn(txn)) if retcd_mvcc::reads_history(txn) && version < EtcdVersion::V3_7 => {
            true
        }
        Write::Store(Store::Txn(txn)) if nests(txn) => has_lax_member(),
        Write::Store(Store::Txn(txn)) if puts_on_a_lease(txn) && state.auth.permit_admin(caller).is_err() => {
            has_lax_member()
        }
        _ => state.auth.is_enabled() && !state.alarms.is_empty() && has_lax_member(),
    }
}

fn nests(txn: &TxnRequest) -> bool {
    txn.success.iter().chain(&txn.failure).any(|op| matches!(op.request, Some(Request::RequestTxn(_))))
}

fn puts_on_a_lease(txn: &TxnRequest) -> bool {
    let mut ops = txn.success.iter().chain(&txn.failure);
    ops.any(|op| matches!(&op.request, Some(Request::RequestPut(put)) if put.lease != 0))
}

/// etcd 3.7 stops at a logged name that is not UTF-8, and cannot start again.
fn check_encoding(node: &Node, write: Write<'_>, caller: Caller<'_>) -> Result<()> {
    let strings: [&[u8]; 2] = match write {
        Write::Admin(Admin::UserAdd(add)) => [&add.name, &add.password],
        Write::Admin(Admin::UserChangePassword(change)) => [&change.name, &change.hashed_password],
        Write::Admin(Admin::UserDelete(named) | Admin::RoleAdd(named)) => [&named.name, b""],
        Write::Admin(Admin::UserGrantRole(grant)) => [&grant.user, &grant.role],
        Write::Admin(Admin::UserRevokeRole(revoke)) => [&revoke.name, &revoke.role],
        Write::Admin(Admin::RoleDelete(named)) => [&named.role, b""],
        Write::Admin(Admin::RoleGrantPermission(grant)) => [&grant.name, b""],
        Write::Admin(Admin::RoleRevokePermission(revoke)) => [&revoke.role, b""],
        Write::Admin(Admin::Authenticate(login)) => [&login.name, b""],
        _ => [b"", b""],
    };
    if strings.into_iter().chain([caller.name]).all(|string| str::from_utf8(string).is_ok()) {
        return Ok(());
    }
    if node.state().cluster.effective_version().release(0).needs_utf8()
        || node.peer_might_run(Release::needs_utf8)
    {
        let cause = "etcdserver: a name in this request is not UTF-8, and etcd 3.7 crashes on that; \
                     it is taken only while every member is up and older than 3.7, so use an account with another name";
        return Err(Failure::new(Code::InvalidArgument, cause));
    }
    Ok(())
}
