//! Logs each change to accounts, and each refused write. No line holds a value or a password.

use retcd_formats::Refusal;
use retcd_formats::logpb::logged_request::AdminRequest;
use tracing::info;

use crate::request_text::{of_name, of_write};
use crate::{AuthStore, Caller, WriteRequest};

/// Logs a write that was refused, whether in apply or before it was proposed.
pub fn log_refusal(write: WriteRequest<'_>, caller: Caller<'_>, refusal: Refusal) {
    // Clients that compact concurrently get this error all the time, and etcd does not log it either.
    if refusal == Refusal::Compacted {
        return;
    }
    // Each logging statement has its own rate limit. With two of them, callers without a login cannot crowd
    // out those with one.
    if caller.name.is_empty() {
        tracing::warn!(request = of_write(write), error = %refusal, "failed to apply request");
    } else {
        tracing::warn!(request = of_write(write), user = name_of(caller), error = %refusal, "failed to apply request");
    }
}

/// Logs a change to accounts that has been applied. `auth` is the state after it.
pub(super) fn log_account_change(request: &AdminRequest, caller: Caller<'_>, auth: &AuthStore) {
    let by = name_of(caller);
    let roles = |user: &[u8]| {
        Vec::from_iter(auth.roles_of(user).unwrap_or_default().iter().map(|role| of_name(role)))
    };
    match request {
        AdminRequest::AuthEnable(_) => info!(by, "enabled authentication"),
        AdminRequest::AuthDisable(_) => info!(by, "disabled authentication"),
        AdminRequest::UserAdd(add) => info!("user-name" = of_name(&add.name), by, "added a user"),
        AdminRequest::UserDelete(user) => info!("user-name" = of_name(&user.name), by, "deleted a user"),
        AdminRequest::UserChangePassword(change) => info!(
            "user-name" = of_name(&change.name),
            "user-roles" = ?roles(&change.name),
            by,
            "changed a password of a user"
        ),
        AdminRequest::UserGrantRole(grant) => info!(
            "user-name" = of_name(&grant.user),
            "user-roles" = ?roles(&grant.user),
            "added-role-name" = of_name(&grant.role),
            by,
            "granted a role to a user"
        ),
        AdminRequest::UserRevokeRole(revoke) => info!(
            "user-name" = of_name(&revoke.name),
            "new-user-roles" = ?roles(&revoke.name),
            "revoked-role-name" = of_name(&revoke.role),
            by,
            "revoked a role from a user"
        ),
        AdminRequest::RoleAdd(role) => info!("role-name" = of_name(&role.name), by, "created a role"),
        AdminRequest::RoleDelete(named) => info!("role-name" = of_name(&named.role), by, "deleted a role"),
        AdminRequest::RoleGrantPermission(grant) => {
            let Some(permission) = &grant.perm else { return };
            // etcd calls the role a user here, and searches for its line must still match.
            info!(
                "user-name" = of_name(&grant.name),
                "role-name" = of_name(&grant.name),
                "permission-name" = permission.perm_type().as_str_name(),
                key = of_name(&permission.key),
                "range-end" = of_name(&permission.range_end),
                by,
                "granted/updated a permission to a user"
            );
        }
        AdminRequest::RoleRevokePermission(revoke) => info!(
            "role-name" = of_name(&revoke.role),
            key = of_name(&revoke.key),
            "range-end" = of_name(&revoke.range_end),
            by,
            "revoked a permission on range"
        ),
        _ => {}
    }
}

fn name_of(caller: Caller<'_>) -> Option<String> {
    if caller.name.is_empty() { None } else { Some(of_name(caller.name)) }
}
