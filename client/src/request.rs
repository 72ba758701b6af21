//! The table of all calls that have one response. For each it gives the gRPC path, whether the call may be
//! sent again after an uncertain failure, and how a namespace applies to its keys.

use prost::Message;

use crate::namespace::Namespace;
use crate::pb::request_op::Request as Op;
use crate::pb::*;

/// What [`Client::send`](crate::Client::send) takes. It cannot be implemented elsewhere.
pub trait Request {
    /// What the member answers.
    type Response;
    #[doc(hidden)]
    type Message: Rpc<Answer = Self::Response>;
    #[doc(hidden)]
    fn into_message(self) -> Self::Message;
}

/// A request message, with what the client needs to know to send it.
pub trait Rpc: Message + Clone + 'static {
    type Answer: Message + Default + 'static;
    const PATH: &'static str;

    fn repeat(&self) -> Repeat;
    fn add_prefix(&mut self, _: &Namespace) {}
    fn strip_prefix(_: &mut Self::Answer, _: &Namespace) {}
}

/// Implements [`Request`] and [`Rpc`] for each row: the path, the two messages, a function that says whether
/// a request is safe to repeat, and the methods of [`Namespace`] for its request and its response.
macro_rules! calls {
    ($($path:literal $request:ident -> $answer:ident, $is_repeatable:expr $(, add_prefix $add_prefix:ident)? $(, strip_prefix $strip_prefix:ident)?;)*) => {$(
        impl Request for $request {
            type Response = $answer;
            type Message = $request;

            fn into_message(self) -> $request {
                self
            }
        }

        impl Rpc for $request {
            type Answer = $answer;
            const PATH: &'static str = concat!("/etcdserverpb.", $path);

            fn repeat(&self) -> Repeat {
                let is_repeatable: fn(&$request) -> bool = $is_repeatable;
                if is_repeatable(self) { Repeat::Freely } else { Repeat::IfNotApplied }
            }
            $(fn add_prefix(&mut self, namespace: &Namespace) {
                namespace.$add_prefix(self);
            })?
            $(fn strip_prefix(answer: &mut $answer, namespace: &Namespace) {
                namespace.$strip_prefix(answer);
            })?
        }
    )*};
}

calls! {
    "KV/Range" RangeRequest -> RangeResponse, always, add_prefix prefix_range, strip_prefix strip_range;
    "KV/Put" PutRequest -> PutResponse, never, add_prefix prefix_put, strip_prefix strip_put;
    "KV/DeleteRange" DeleteRangeRequest -> DeleteRangeResponse, never, add_prefix prefix_delete, strip_prefix strip_delete;
    "KV/Txn" TxnRequest -> TxnResponse, only_reads, add_prefix prefix_txn, strip_prefix strip_txn;
    "KV/Compact" CompactionRequest -> CompactionResponse, never;

    // If the server chooses the id, a repeated grant at worst leaves an unused lease, which expires.
    "Lease/LeaseGrant" LeaseGrantRequest -> LeaseGrantResponse, |grant| grant.id == 0;
    "Lease/LeaseRevoke" LeaseRevokeRequest -> LeaseRevokeResponse, never;
    // This is a streaming call, used here with one message each way.
    "Lease/LeaseKeepAlive" LeaseKeepAliveRequest -> LeaseKeepAliveResponse, always;
    "Lease/LeaseTimeToLive" LeaseTimeToLiveRequest -> LeaseTimeToLiveResponse, always, strip_prefix strip_lease;
    "Lease/LeaseLeases" LeaseLeasesRequest -> LeaseLeasesResponse, always;

    "Cluster/MemberAdd" MemberAddRequest -> MemberAddResponse, never;
    "Cluster/MemberRemove" MemberRemoveRequest -> MemberRemoveResponse, never;
    "Cluster/MemberUpdate" MemberUpdateRequest -> MemberUpdateResponse, never;
    "Cluster/MemberList" MemberListRequest -> MemberListResponse, always;
    "Cluster/MemberPromote" MemberPromoteRequest -> MemberPromoteResponse, never;

    "Maintenance/Alarm" AlarmRequest -> AlarmResponse, |alarm| alarm.action() == alarm_request::AlarmAction::Get;
    "Maintenance/Status" StatusRequest -> StatusResponse, always;
    "Maintenance/Defragment" DefragmentRequest -> DefragmentResponse, never;
    "Maintenance/Hash" HashRequest -> HashResponse, always;
    "Maintenance/HashKV" HashKvRequest -> HashKvResponse, always;
    "Maintenance/MoveLeader" MoveLeaderRequest -> MoveLeaderResponse, never;
    "Maintenance/Downgrade" DowngradeRequest -> DowngradeResponse, never;

    "Auth/AuthEnable" AuthEnableRequest -> AuthEnableResponse, never;
    "Auth/AuthDisable" AuthDisableRequest -> AuthDisableResponse, never;
    "Auth/AuthStatus" AuthStatusRequest -> AuthStatusResponse, always;
    "Auth/Authenticate" AuthenticateRequest -> AuthenticateResponse, always;
    "Auth/UserAdd" AuthUserAddRequest -> AuthUserAddResponse, never;
    "Auth/UserGet" AuthUserGetRequest -> AuthUserGetResponse, always;
    "Auth/UserList" AuthUserListRequest -> AuthUserListResponse, always;
    "Auth/UserDelete" AuthUserDeleteRequest -> AuthUserDeleteResponse, never;
    "Auth/UserChangePassword" AuthUserChangePasswordRequest -> AuthUserChangePasswordResponse, never;
    "Auth/UserGrantRole" AuthUserGrantRoleRequest -> AuthUserGrantRoleResponse, never;
    "Auth/UserRevokeRole" AuthUserRevokeRoleRequest -> AuthUserRevokeRoleResponse, never;
    "Auth/RoleAdd" AuthRoleAddRequest -> AuthRoleAddResponse, never;
    "Auth/RoleGet" AuthRoleGetRequest -> AuthRoleGetResponse, always;
    "Auth/RoleList" AuthRoleListRequest -> AuthRoleListResponse, always;
    "Auth/RoleDelete" AuthRoleDeleteRequest -> AuthRoleDeleteResponse, never;
    "Auth/RoleGrantPermission" AuthRoleGrantPermissionRequest -> AuthRoleGrantPermissionResponse, never;
    "Auth/RoleRevokePermission" AuthRoleRevokePermissionRequest -> AuthRoleRevokePermissionResponse, never;
}

fn always<M>(_: &M) -> bool {
    true
}

fn never<M>(_: &M) -> bool {
    false
}

fn only_reads(txn: &TxnRequest) -> bool {
    txn.success.iter().chain(&txn.failure).all(|op| match &op.request {
        Some(Op::RequestRange(_)) | None => true,
        Some(Op::RequestTxn(nested)) => only_reads(nested),
        Some(Op::RequestPut(_) | Op::RequestDeleteRange(_)) => false,
    })
}

/// Lets a builder that wraps a message be used as a [`Request`] and as a step of a transaction.
macro_rules! operation {
    ($builder:ident, $message:ident -> $answer:ident, $step:ident) => {
        impl $crate::Request for $builder {
            type Response = $crate::pb::$answer;
            type Message = $crate::pb::$message;

            fn into_message(self) -> Self::Message {
                self.0
            }
        }

        impl From<$builder> for $crate::pb::RequestOp {
            fn from(builder: $builder) -> Self {
                Self { request: Some($crate::pb::request_op::Request::$step(builder.0)) }
            }
        }

        impl From<$crate::pb::$message> for $builder {
            fn from(message: $crate::pb::$message) -> Self {
                Self(message)
            }
        }
    };
}
pub(crate) use operation;

/// Whether a call may be sent again after a failure that leaves its outcome unknown.
#[derive(Clone, Copy, PartialEq)]
pub enum Repeat {
    /// Applying it twice does no harm.
    Freely,
    /// It is sent again only if it is certain that it was not applied.
    IfNotApplied,
}
