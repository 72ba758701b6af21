//! Helpers that say what a log entry asks for, without applying it.

use retcd_formats::etcdserverpb::request_op::Request;
use retcd_formats::etcdserverpb::{DeleteRangeRequest, PutRequest, TxnRequest};
use retcd_formats::logpb::LoggedRequest;
use retcd_formats::logpb::logged_request::{AdminRequest, StoreRequest};
use retcd_formats::raftpb::Entry;
use retcd_formats::{MemberChange, Payload};

use crate::quoted;

fn writes_v2_keys(payload: &Payload) -> bool {
    matches!(payload, Payload::V2(request) if request.is_write() && matches!(request.to_admin(), Ok(None)))
}

/// Whether the entry sets a password without giving its hash, so that each member hashes it with its own
/// salt.
pub(crate) fn has_clear_password(payload: &Payload) -> bool {
    match payload {
        Payload::Request(LoggedRequest { admin_request: Some(AdminRequest::UserAdd(add)), .. }) => {
            add.hashed_password.is_empty()
        }
        Payload::Request(LoggedRequest {
            admin_request: Some(AdminRequest::UserChangePassword(change)),
            ..
        }) => change.hashed_password.is_empty(),
        _ => false,
    }
}

/// Whether the request changes users, roles or whether auth is enabled.
pub(crate) fn changes_accounts(request: &LoggedRequest) -> bool {
    request.admin_request.as_ref().is_some_and(retcd_core::changes_accounts)
}

/// The operations of both branches at every depth, in the order in which they would run.
pub(crate) fn operations(txn: &TxnRequest) -> Vec<&Request> {
    fn last_first(txn: &TxnRequest) -> impl Iterator<Item = &Request> {
        txn.success.iter().chain(&txn.failure).rev().filter_map(|op| op.request.as_ref())
    }
    let mut waiting = Vec::from_iter(last_first(txn));
    let mut found = Vec::new();
    while let Some(request) = waiting.pop() {
        match request {
            Request::RequestTxn(nested) => waiting.extend(last_first(nested)),
            plain => found.push(plain),
        }
    }
    found
}

/// The puts that an entry asks for, in both branches of a transaction.
pub(crate) fn puts(entry: &Entry) -> Vec<PutRequest> {
    Payload::visit(entry, puts_in).unwrap_or_default()
}

fn puts_in(payload: &Payload) -> Vec<PutRequest> {
    let Payload::Request(request) = payload else { return Vec::new() };
    match &request.store_request {
        Some(StoreRequest::Put(put)) => vec![put.clone()],
        Some(StoreRequest::Txn(txn)) => {
            let puts = operations(txn).into_iter().filter_map(|operation| match operation {
                Request::RequestPut(put) => Some(put.clone()),
                _ => None,
            });
            puts.collect()
        }
        _ => Vec::new(),
    }
}

/// Describes an entry in a few words, without values or passwords. Returns `None` if it changes nothing that
/// a client can see.
pub(crate) fn describe(entry: &Entry) -> Option<String> {
    Payload::visit(entry, describe_payload).unwrap_or_else(|cause| Some(cause.to_string()))
}

fn describe_payload(payload: &Payload) -> Option<String> {
    let put = |put: &PutRequest| format!("put {}", quoted(&put.key));
    let delete = |DeleteRangeRequest { key, range_end, .. }: &DeleteRangeRequest| {
        if range_end.is_empty() {
            format!("delete {}", quoted(key))
        } else {
            format!("delete from {} to {}", quoted(key), quoted(range_end))
        }
    };
    let request = match payload {
        Payload::Request(request) => request,
        Payload::MemberChange { change, .. } => {
            let verb = match change {
                MemberChange::Add(_) => "add",
                MemberChange::Promote(_) => "promote",
                MemberChange::Update { .. } => "update",
                MemberChange::Remove(_) => "remove",
            };
            return Some(format!("{verb} member {}", change.id()));
        }
        other => return writes_v2_keys(other).then(|| "write through the v2 API".to_owned()),
    };
    match &request.store_request {
        Some(StoreRequest::Put(request)) => Some(put(request)),
        Some(StoreRequest::DeleteRange(request)) => Some(delete(request)),
        Some(StoreRequest::Txn(txn)) => {
            let writes = operations(txn).into_iter().filter_map(|operation| match operation {
                Request::RequestPut(request) => Some(put(request)),
                Request::RequestDeleteRange(request) => Some(delete(request)),
                _ => None,
            });
            let writes = Vec::from_iter(writes);
            (!writes.is_empty()).then(|| format!("a transaction that may {}", writes.join(", ")))
        }
        Some(StoreRequest::Compaction(request)) => Some(format!("compact at revision {}", request.revision)),
        Some(StoreRequest::LeaseGrant(request)) => Some(format!("grant lease {:x}", request.id)),
        Some(StoreRequest::LeaseRevoke(request)) => Some(format!("revoke lease {:x}", request.id)),
        _ => changes_accounts(request).then(|| "change users, roles or whether they apply".to_owned()),
    }
}
