//! The calls for membership, maintenance and auth. Each is a shorthand for [`Client::send`], which takes the
//! same requests with all their options.

use crate::client::owned;
use crate::pb::alarm_request::AlarmAction;
use crate::pb::downgrade_request::DowngradeAction;
use crate::pb::*;
use crate::{Answers, Client, Keys, Result};

/// Membership.
impl Client {
    /// The members, as the quorum knows them.
    pub async fn member_list(&self) -> Result<MemberListResponse> {
        self.send(MemberListRequest { linearizable: true }).await
    }

    /// Adds a member, which can then be started. A learner does not vote until it is promoted.
    pub async fn member_add(
        &self,
        peer_urls: impl IntoIterator<Item = impl AsRef<str>>,
        is_learner: bool,
    ) -> Result<MemberAddResponse> {
        self.send(MemberAddRequest { peer_ur_ls: owned(peer_urls), is_learner }).await
    }

    /// Removes a member permanently.
    pub async fn member_remove(&self, id: u64) -> Result<MemberRemoveResponse> {
        self.send(MemberRemoveRequest { id }).await
    }

    /// Changes a member's peer URLs.
    pub async fn member_update(
        &self,
        id: u64,
        peer_urls: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<MemberUpdateResponse> {
        self.send(MemberUpdateRequest { id, peer_ur_ls: owned(peer_urls) }).await
    }

    /// Makes a learner that has caught up a voting member.
    pub async fn member_promote(&self, id: u64) -> Result<MemberPromoteResponse> {
        self.send(MemberPromoteRequest { id }).await
    }
}

/// Maintenance. Where a call is about the member that answers, choose that with [`Client::at`].
impl Client {
    /// The member's version, db sizes and Raft indexes.
    pub async fn status(&self) -> Result<StatusResponse> {
        self.send(StatusRequest {}).await
    }

    /// Shrinks the member's db. A large one needs [more time](Client::with_timeout).
    pub async fn defragment(&self) -> Result<DefragmentResponse> {
        self.send(DefragmentRequest {}).await
    }

    /// A hash of the member's history up to `revision`, or of all of it for 0.
    pub async fn hash_kv(&self, revision: i64) -> Result<HashKvResponse> {
        self.send(HashKvRequest { revision }).await
    }

    /// A backup of the member. The blobs, joined, are the file, which ends with its own SHA-256.
    pub async fn snapshot(&self) -> Result<Answers<SnapshotResponse>> {
        self.read_stream("/etcdserverpb.Maintenance/Snapshot", SnapshotRequest {}).await
    }

    /// Transfers leadership to another member. The member that is asked must be the leader.
    pub async fn move_leader(&self, target_id: u64) -> Result<MoveLeaderResponse> {
        self.send(MoveLeaderRequest { target_id }).await
    }

    /// The cluster's alarms.
    pub async fn alarm_list(&self) -> Result<AlarmResponse> {
        self.send(AlarmRequest::default()).await
    }

    /// Disarms one of the alarms from [`Client::alarm_list`].
    pub async fn alarm_disarm(&self, AlarmMember { member_id, alarm }: AlarmMember) -> Result<AlarmResponse> {
        self.send(AlarmRequest { action: AlarmAction::Deactivate.into(), member_id, alarm }).await
    }

    /// Checks, begins or cancels the cluster's downgrade to a version such as `3.6`.
    pub async fn downgrade(&self, action: DowngradeAction, version: &str) -> Result<DowngradeResponse> {
        self.send(DowngradeRequest { action: action.into(), version: version.into() }).await
    }
}

/// Accounts.
impl Client {
    /// Turns auth on. It needs the user `root` with the role `root`.
    pub async fn auth_enable(&self) -> Result<AuthEnableResponse> {
        self.send(AuthEnableRequest {}).await
    }

    /// Turns auth off.
    pub async fn auth_disable(&self) -> Result<AuthDisableResponse> {
        self.send(AuthDisableRequest {}).await
    }

    /// Whether auth is on.
    pub async fn auth_status(&self) -> Result<AuthStatusResponse> {
        self.send(AuthStatusRequest {}).await
    }

    /// Creates a user. A user without a password logs in by certificate.
    pub async fn user_add(&self, name: &str, password: Option<&str>) -> Result<AuthUserAddResponse> {
        let options = Some(UserAddOptions { no_password: password.is_none() });
        let name = name.into();
        let password = password.unwrap_or_default().into();
        self.send(AuthUserAddRequest { name, password, options, ..Default::default() }).await
    }

    /// A user's roles.
    pub async fn user_get(&self, name: &str) -> Result<AuthUserGetResponse> {
        self.send(AuthUserGetRequest { name: name.into() }).await
    }

    /// The names of all users.
    pub async fn user_list(&self) -> Result<AuthUserListResponse> {
        self.send(AuthUserListRequest {}).await
    }

    /// Deletes a user.
    pub async fn user_delete(&self, name: &str) -> Result<AuthUserDeleteResponse> {
        self.send(AuthUserDeleteRequest { name: name.into() }).await
    }

    /// Sets a user's password, which invalidates the user's tokens.
    pub async fn user_change_password(
        &self,
        name: &str,
        password: &str,
    ) -> Result<AuthUserChangePasswordResponse> {
        let name = name.into();
        let password = password.into();
        self.send(AuthUserChangePasswordRequest { name, password, ..Default::default() }).await
    }

    /// Gives a user a role.
    pub async fn user_grant_role(&self, user: &str, role: &str) -> Result<AuthUserGrantRoleResponse> {
        self.send(AuthUserGrantRoleRequest { user: user.into(), role: role.into() }).await
    }

    /// Takes a role from a user.
    pub async fn user_revoke_role(&self, user: &str, role: &str) -> Result<AuthUserRevokeRoleResponse> {
        self.send(AuthUserRevokeRoleRequest { name: user.into(), role: role.into() }).await
    }

    /// Creates a role without permissions.
    pub async fn role_add(&self, role: &str) -> Result<AuthRoleAddResponse> {
        self.send(AuthRoleAddRequest { name: role.into() }).await
    }

    /// A role's permissions.
    pub async fn role_get(&self, role: &str) -> Result<AuthRoleGetResponse> {
        self.send(AuthRoleGetRequest { role: role.into() }).await
    }

    /// The names of all roles.
    pub async fn role_list(&self) -> Result<AuthRoleListResponse> {
        self.send(AuthRoleListRequest {}).await
    }

    /// Deletes a role, and takes it from its users.
    pub async fn role_delete(&self, role: &str) -> Result<AuthRoleDeleteResponse> {
        self.send(AuthRoleDeleteRequest { role: role.into() }).await
    }

    /// Lets a role read or write some keys.
    pub async fn role_grant_permission(
        &self,
        role: &str,
        access: permission::Type,
        keys: impl Into<Keys>,
    ) -> Result<AuthRoleGrantPermissionResponse> {
        let (key, range_end) = keys.into().into_bounds();
        let perm = Some(Permission { perm_type: access.into(), key, range_end });
        self.send(AuthRoleGrantPermissionRequest { name: role.into(), perm }).await
    }

    /// Revokes the permission that was granted for exactly these keys.
    pub async fn role_revoke_permission(
        &self,
        role: &str,
        keys: impl Into<Keys>,
    ) -> Result<AuthRoleRevokePermissionResponse> {
        let (key, range_end) = keys.into().into_bounds();
        self.send(AuthRoleRevokePermissionRequest { role: role.into(), key, range_end }).await
    }
}
