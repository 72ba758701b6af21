//! The names by which etcd's metrics tell the kinds of logged request apart.

use retcd_formats::logpb::logged_request::{Admin, Store};

use crate::Write;

pub(super) fn name_of(write: Write<'_>) -> &'static str {
    match write {
        Write::Store(Store::V2(_)) => "unknown",
        Write::Store(Store::Range(_)) => "Range",
        Write::Store(Store::Put(_)) => "Put",
        Write::Store(Store::DeleteRange(_)) => "DeleteRange",
        Write::Store(Store::Txn(_)) => "Txn",
        Write::Store(Store::Compaction(_)) => "Compaction",
        Write::Store(Store::LeaseGrant(_)) => "LeaseGrant",
        Write::Store(Store::LeaseRevoke(_)) => "LeaseRevoke",
        Write::Store(Store::Alarm(_)) => "Alarm",
        Write::Store(Store::LeaseCheckpoint(_)) => "LeaseCheckpoint",
        Write::Admin(Admin::AuthEnable(_)) => "AuthEnable",
        Write::Admin(Admin::AuthDisable(_)) => "AuthDisable",
        Write::Admin(Admin::Authenticate(_)) => "Authenticate",
        Write::Admin(Admin::AuthStatus(_)) => "AuthStatus",
        Write::Admin(Admin::ClusterVersionSet(_)) => "ClusterVersionSet",
        Write::Admin(Admin::DowngradeVersionTest(_)) => "DowngradeVersionTest",
        Write::Admin(Admin::UserAdd(_)) => "AuthUserAdd",
        Write::Admin(Admin::UserDelete(_)) => "AuthUserDelete",
        Write::Admin(Admin::UserGet(_)) => "AuthUserGet",
        Write::Admin(Admin::UserChangePassword(_)) => "AuthUserChangePassword",
        Write::Admin(Admin::UserGrantRole(_)) => "AuthUserGrantRole",
        Write::Admin(Admin::UserRevokeRole(_)) => "AuthUserRevokeRole",
        Write::Admin(Admin::UserList(_)) => "AuthUserList",
        Write::Admin(Admin::RoleList(_)) => "AuthRoleList",
        Write::Admin(Admin::RoleAdd(_)) => "AuthRoleAdd",
        Write::Admin(Admin::RoleDelete(_)) => "AuthRoleDelete",
        Write::Admin(Admin::RoleGet(_)) => "AuthRoleGet",
        Write::Admin(Admin::RoleGrantPermission(_)) => "AuthRoleGrantPermission",
        Write::Admin(Admin::RoleRevokePermission(_)) => "AuthRoleRevokePermission",
        Write::Admin(Admin::MemberAttributesSet(_)) => "ClusterMemberAttrSet",
        Write::Admin(Admin::DowngradeSet(_)) => "DowngradeInfoSet",
    }
}
