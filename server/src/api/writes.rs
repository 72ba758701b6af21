//! Proposing a client's write, but only if every member would apply it alike.
//!
//! etcd's releases differ in what they check when they apply an entry. A write that some of them would
//! refuse and others apply is therefore refused here, before it reaches the log.

use retcd_core::{Caller, LoggedChange, WriteRequest, request_text};
use retcd_formats::Release;
use retcd_formats::logpb::logged_request::AdminRequest;
use retcd_mvcc::WriteAnswer;

use crate::grpc::{CallError, Code, Result};
use crate::runtime::{MemberHandle, note_request};

/// The change is boxed, because every future on its way keeps room for its arguments until the write ends. With
/// thousands of writes under way, that room decides how much of their state stays in the processor's cache.
pub async fn propose(
    handle: &MemberHandle,
    change: Box<LoggedChange>,
    caller: Caller<'_>,
) -> Result<WriteAnswer> {
    let write = change.as_write();
    note_request(|| request_text::of_write(write));
    handle.admit(write, caller).await.map_err(|error| not_admitted(handle, error))?;
    check_encoding(handle, write, caller)?;
    Ok(handle.propose(change, caller).await?)
}

/// Proposes a write whose response holds no key-values, and returns that response encoded.
pub async fn propose_small(
    handle: &MemberHandle,
    change: LoggedChange,
    caller: Caller<'_>,
) -> Result<Vec<u8>> {
    Ok(propose(handle, Box::new(change), caller).await?.encode(&handle.state().view)?)
}

/// A write that needs a damaged row has not been proposed, so the client may send it to another member.
fn not_admitted(handle: &MemberHandle, error: retcd_mvcc::Error) -> CallError {
    match CallError::from(error) {
        CallError::Damage(cause) if handle.shared.expects_healing() => CallError::Unprocessed(cause),
        failure => failure,
    }
}

/// etcd 3.7 stops at a logged name that is not UTF-8, and cannot start again.
fn check_encoding(handle: &MemberHandle, write: WriteRequest<'_>, caller: Caller<'_>) -> Result<()> {
    let strings: [&[u8]; 2] = match write {
        WriteRequest::Admin(AdminRequest::UserAdd(add)) => [&add.name, &add.password],
        WriteRequest::Admin(AdminRequest::UserChangePassword(change)) => {
            [&change.name, &change.hashed_password]
        }
        WriteRequest::Admin(AdminRequest::UserDelete(named) | AdminRequest::RoleAdd(named)) => {
            [&named.name, b""]
        }
        WriteRequest::Admin(AdminRequest::UserGrantRole(grant)) => [&grant.user, &grant.role],
        WriteRequest::Admin(AdminRequest::UserRevokeRole(revoke)) => [&revoke.name, &revoke.role],
        WriteRequest::Admin(AdminRequest::RoleDelete(named)) => [&named.role, b""],
        WriteRequest::Admin(AdminRequest::RoleGrantPermission(grant)) => [&grant.name, b""],
        WriteRequest::Admin(AdminRequest::RoleRevokePermission(revoke)) => [&revoke.role, b""],
        WriteRequest::Admin(AdminRequest::Authenticate(login)) => [&login.name, b""],
        _ => [b"", b""],
    };
    if strings.into_iter().chain([caller.name]).all(|string| str::from_utf8(string).is_ok()) {
        return Ok(());
    }
    if handle.state().cluster.effective_version().release(0).needs_utf8()
        || handle.shared.peer_might_run(Release::needs_utf8)
    {
        let cause = "etcdserver: a name in this request is not UTF-8, and etcd 3.7 crashes on that; \
                     it is taken only while every member is up and older than 3.7, so use an account with another name";
        return Err(CallError::new(Code::InvalidArgument, cause));
    }
    Ok(())
}
