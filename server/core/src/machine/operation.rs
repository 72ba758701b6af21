//! The names by which etcd's metrics tell the kinds of logged request apart.

use retcd_formats::logpb::logged_request::{AdminRequest, StoreRequest};

use crate::WriteRequest;

pub(super) fn name_of(write: WriteRequest<'_>) -> &'static str {
    match write {
        WriteRequest::Store(StoreRequest::V2(_)) => "unknown",
        WriteRequest::Store(StoreRequest::Range(_)) => "Range",
        WriteRequest::Store(StoreRequest::Put(_)) => "Put",
        WriteRequest::Store(StoreRequest::DeleteRange(_)) => "DeleteRange",
        WriteRequest::Store(StoreRequest::Txn(_)) => "Txn",
        WriteRequest::Store(StoreRequest::Compaction(_)) => "Compaction",
        WriteRequest::Store(StoreRequest::LeaseGrant(_)) => "LeaseGrant",
        WriteRequest::Store(StoreRequest::LeaseRevoke(_)) => "LeaseRevoke",
        WriteRequest::Store(StoreRequest::Alarm(_)) => "Alarm",
        WriteRequest::Store(StoreRequest::LeaseCheckpoint(_)) => "LeaseCheckpoint",
        WriteRequest::Admin(AdminRequest::AuthEnable(_)) => "AuthEnable",
        WriteRequest::Admin(AdminRequest::AuthDisable(_)) => "AuthDisable",
        WriteRequest::Admin(AdminRequest::Authenticate(_)) => "Authenticate",
        WriteRequest::Admin(AdminRequest::AuthStatus(_)) => "AuthStatus",
        WriteRequest::Admin(AdminRequest::ClusterVersionSet(_)) => "ClusterVersionSet",
        WriteRequest::Admin(AdminRequest::DowngradeVersionTest(_)) => "DowngradeVersionTest",
        WriteRequest::Admin(AdminRequest::UserAdd(_)) => "AuthUserAdd",
        WriteRequest::Admin(AdminRequest::UserDelete(_)) => "AuthUserDelete",
        WriteRequest::Admin(AdminRequest::UserGet(_)) => "AuthUserGet",
        WriteRequest::Admin(AdminRequest::UserChangePassword(_)) => "AuthUserChangePassword",
        WriteRequest::Admin(AdminRequest::UserGrantRole(_)) => "AuthUserGrantRole",
        WriteRequest::Admin(AdminRequest::UserRevokeRole(_)) => "AuthUserRevokeRole",
        WriteRequest::Admin(AdminRequest::UserList(_)) => "AuthUserList",
        WriteRequest::Admin(AdminRequest::RoleList(_)) => "AuthRoleList",
        WriteRequest::Admin(AdminRequest::RoleAdd(_)) => "AuthRoleAdd",
        WriteRequest::Admin(AdminRequest::RoleDelete(_)) => "AuthRoleDelete",
        WriteRequest::Admin(AdminRequest::RoleGet(_)) => "AuthRoleGet",
        WriteRequest::Admin(AdminRequest::RoleGrantPermission(_)) => "AuthRoleGrantPermission",
        WriteRequest::Admin(AdminRequest::RoleRevokePermission(_)) => "AuthRoleRevokePermission",
        WriteRequest::Admin(AdminRequest::MemberAttributesSet(_)) => "ClusterMemberAttrSet",
        WriteRequest::Admin(AdminRequest::DowngradeSet(_)) => "DowngradeInfoSet",
    }
}
