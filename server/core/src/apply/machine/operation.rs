//! The names by which etcd's metrics tell the kinds of logged request apart.

use retcd_formats::logpb::logged_request::{Admin, Store};

use crate::WriteRequest;

pub(super) fn name_of(write: WriteRequest<'_>) -> &'static str {
    match write {
        WriteRequest::Store(Store::V2(_)) => "unknown",
        WriteRequest::Store(Store::Range(_)) => "Range",
        WriteRequest::Store(Store::Put(_)) => "Put",
        WriteRequest::Store(Store::DeleteRange(_)) => "DeleteRange",
        WriteRequest::Store(Store::Txn(_)) => "Txn",
        WriteRequest::Store(Store::Compaction(_)) => "Compaction",
        WriteRequest::Store(Store::LeaseGrant(_)) => "LeaseGrant",
        WriteRequest::Store(Store::LeaseRevoke(_)) => "LeaseRevoke",
        WriteRequest::Store(Store::Alarm(_)) => "Alarm",
        WriteRequest::Store(Store::LeaseCheckpoint(_)) => "LeaseCheckpoint",
        WriteRequest::Admin(Admin::AuthEnable(_)) => "AuthEnable",
        WriteRequest::Admin(Admin::AuthDisable(_)) => "AuthDisable",
        WriteRequest::Admin(Admin::Authenticate(_)) => "Authenticate",
        WriteRequest::Admin(Admin::AuthStatus(_)) => "AuthStatus",
        WriteRequest::Admin(Admin::ClusterVersionSet(_)) => "ClusterVersionSet",
        WriteRequest::Admin(Admin::DowngradeVersionTest(_)) => "DowngradeVersionTest",
        WriteRequest::Admin(Admin::UserAdd(_)) => "AuthUserAdd",
        WriteRequest::Admin(Admin::UserDelete(_)) => "AuthUserDelete",
        WriteRequest::Admin(Admin::UserGet(_)) => "AuthUserGet",
        WriteRequest::Admin(Admin::UserChangePassword(_)) => "AuthUserChangePassword",
        WriteRequest::Admin(Admin::UserGrantRole(_)) => "AuthUserGrantRole",
        WriteRequest::Admin(Admin::UserRevokeRole(_)) => "AuthUserRevokeRole",
        WriteRequest::Admin(Admin::UserList(_)) => "AuthUserList",
        WriteRequest::Admin(Admin::RoleList(_)) => "AuthRoleList",
        WriteRequest::Admin(Admin::RoleAdd(_)) => "AuthRoleAdd",
        WriteRequest::Admin(Admin::RoleDelete(_)) => "AuthRoleDelete",
        WriteRequest::Admin(Admin::RoleGet(_)) => "AuthRoleGet",
        WriteRequest::Admin(Admin::RoleGrantPermission(_)) => "AuthRoleGrantPermission",
        WriteRequest::Admin(Admin::RoleRevokePermission(_)) => "AuthRoleRevokePermission",
        WriteRequest::Admin(Admin::MemberAttributesSet(_)) => "ClusterMemberAttrSet",
        WriteRequest::Admin(Admin::DowngradeSet(_)) => "DowngradeInfoSet",
    }
}
