//! Applying changes to users and roles. Each is checked in full before it alters anything.

use std::sync::Arc;

use prost::Message;
use retcd_formats::authpb::{Permission, Role, User};
use retcd_formats::etcdserverpb::{AuthRoleGrantPermissionRequest, AuthUserAddRequest};
use retcd_formats::logpb::logged_request::Admin;
use retcd_formats::schema::{self, Bucket};
use retcd_formats::{EtcdVersion, KeyRange, Refusal};
use retcd_mvcc::Edits;

use super::{Auth, Caller, Hasher, ROOT, has_no_password};

/// The longest key of a db row.
const NAME_BYTES_MAX: usize = 32_768;

pub(crate) enum TokenEffect<'a> {
    None,
    RevokeUser(&'a str),
    RevokeAll,
}

/// A longer name would stop every etcd member that tried to store it, so it must not even be proposed.
pub fn check_name(name: &str) -> Result<(), Refusal> {
    require(name.len() <= NAME_BYTES_MAX, Refusal::InvalidAuthManagement)
}

impl Auth {
    pub(crate) fn apply<'a>(
        auth: &mut Arc<Auth>,
        request: &'a Admin,
        caller: Caller<'_>,
        hasher: &mut Hasher,
        rules: EtcdVersion,
        edits: &mut Edits,
    ) -> Result<TokenEffect<'a>, Refusal> {
        use Admin::*;
        // etcd logs its reads of accounts, and nothing comes of them on other members.
        if matches!(
            request,
            AuthStatus(_) | UserGet(_) | UserList(_) | RoleGet(_) | RoleList(_) | DowngradeVersionTest(_)
        ) {
            return Ok(TokenEffect::None);
        }
        auth.permit_admin(caller)?;
        let auth = Arc::make_mut(auth);
        let mut effect = TokenEffect::None;
        match request {
            AuthEnable(_) => return auth.enable(edits).map(|()| effect),
            AuthDisable(_) if auth.enabled => {
                auth.set_enabled(false, edits);
                effect = TokenEffect::RevokeAll;
            }
            UserAdd(add) => auth.add_user(add, hasher, rules, edits)?,
            UserDelete(delete) => {
                require(!auth.enabled || delete.name != ROOT, Refusal::InvalidAuthManagement)?;
                auth.users.remove(&delete.name).ok_or(Refusal::UserNotFound)?;
                edits.delete(Bucket::AuthUsers, &*delete.name);
                effect = TokenEffect::RevokeUser(&delete.name);
            }
            UserChangePassword(change) => {
                auth.edit_user(&change.name, edits, |user| {
                    if !has_no_password(user) {
                        user.password =
                            hasher.stored_form(&change.password, &change.hashed_password, rules)?;
                    }
                    Ok(())
                })?;
                effect = TokenEffect::RevokeUser(&change.name);
            }
            UserGrantRole(grant) => {
                let place = auth.roles_of(&grant.user)?.binary_search(&grant.role);
                require(grant.role == ROOT || auth.roles.contains_key(&grant.role), Refusal::RoleNotFound)?;
                let Err(at) = place else { return Ok(effect) };
                auth.edit_user(&grant.user, edits, |user| {
                    user.roles.insert(at, grant.role.clone());
                    Ok(())
                })?;
            }
            UserRevokeRole(revoke) => {
                require(
                    !auth.enabled || revoke.name != ROOT || revoke.role != ROOT,
                    Refusal::InvalidAuthManagement,
                )?;
                auth.edit_user(&revoke.name, edits, |user| {
                    require(remove(&mut user.roles, |role| *role == revoke.role), Refusal::RoleNotGranted)
                })?;
            }
            RoleAdd(add) => {
                require(!add.name.is_empty(), Refusal::RoleEmpty).and(check_name(&add.name))?;
                require(!auth.roles.contains_key(&add.name), Refusal::RoleExists)?;
                auth.roles.insert(
                    add.name.clone(),
                    Role { name: add.name.clone().into(), key_permission: Vec::new() },
                );
                auth.edit_role(&add.name, edits, |_| Ok(()))?;
            }
            RoleDelete(delete) => auth.delete_role(&delete.role, edits)?,
            RoleGrantPermission(grant) => auth.grant_permission(grant, edits)?,
            RoleRevokePermission(revoke) => auth.edit_role(&revoke.role, edits, |permissions| {
                let removed =
                    remove(permissions, |held| held.key == revoke.key && held.range_end == revoke.range_end);
                require(removed, Refusal::PermissionNotGranted)
            })?,
            _ => return Ok(effect),
        }
        auth.advance_revision(edits);
        auth.derive_grants();
        Ok(effect)
    }

    fn enable(&mut self, edits: &mut Edits) -> Result<(), Refusal> {
        require(self.grants.get(ROOT).ok_or(Refusal::RootUserMissing)?.is_root, Refusal::RootRoleMissing)?;
        self.set_enabled(true, edits);
        Ok(())
    }

    fn set_enabled(&mut self, enabled: bool, edits: &mut Edits) {
        self.enabled = enabled;
        edits.set(schema::AUTH_ENABLED, [u8::from(enabled)]);
    }

    fn add_user(
        &mut self,
        add: &AuthUserAddRequest,
        hasher: &mut Hasher,
        rules: EtcdVersion,
        edits: &mut Edits,
    ) -> Result<(), Refusal> {
        require(!add.name.is_empty(), Refusal::UserEmpty).and(check_name(&add.name))?;
        require(!self.users.contains_key(&add.name), Refusal::UserExists)?;
        let mut user = User {
            name: add.name.clone().into(),
            options: Some(add.options.unwrap_or_default()),
            ..User::default()
        };
        if !has_no_password(&user) {
            user.password = hasher.stored_form(&add.password, &add.hashed_password, rules)?;
        }
        self.users.insert(add.name.clone(), user);
        self.edit_user(&add.name, edits, |_| Ok(()))
    }

    fn delete_role(&mut self, name: &str, edits: &mut Edits) -> Result<(), Refusal> {
        require(!self.enabled || name != ROOT, Refusal::InvalidAuthManagement)?;
        self.roles.remove(name).ok_or(Refusal::RoleNotFound)?;
        edits.delete(Bucket::AuthRoles, name);
        for (user_name, user) in &mut self.users {
            if remove(&mut user.roles, |role| role == name) {
                edits.put(Bucket::AuthUsers, &**user_name, user.encode_to_vec());
            }
        }
        Ok(())
    }

    fn grant_permission(
        &mut self,
        grant: &AuthRoleGrantPermissionRequest,
        edits: &mut Edits,
    ) -> Result<(), Refusal> {
        let new = grant.perm.clone().ok_or(Refusal::PermissionNotGiven)?;
        let is_inverted =
            matches!(KeyRange::new(&new.key, &new.range_end), KeyRange::Between(start, end) if start >= end);
        require(!new.key.is_empty() && !is_inverted, Refusal::InvalidAuthManagement)?;
        self.edit_role(&grant.name, edits, |permissions| {
            // etcd looks for a permission to replace only at the first with that key, and else adds one.
            match permissions.iter_mut().find(|held| held.key == new.key) {
                Some(first) if first.range_end == new.range_end => *first = new,
                _ => permissions.insert(permissions.partition_point(|held| held.key <= new.key), new),
            }
            Ok(())
        })
    }

    fn edit_user(
        &mut self,
        name: &str,
        edits: &mut Edits,
        edit: impl FnOnce(&mut User) -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        let user = self.users.get_mut(name).ok_or(Refusal::UserNotFound)?;
        edit(user).map(|()| edits.put(Bucket::AuthUsers, name, user.encode_to_vec()))
    }

    fn edit_role(
        &mut self,
        name: &str,
        edits: &mut Edits,
        edit: impl FnOnce(&mut Vec<Permission>) -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        let role = self.roles.get_mut(name).ok_or(Refusal::RoleNotFound)?;
        edit(&mut role.key_permission).map(|()| edits.put(Bucket::AuthRoles, name, role.encode_to_vec()))
    }
}

/// Says whether there was anything to remove.
fn remove<T>(list: &mut Vec<T>, unwanted: impl Fn(&T) -> bool) -> bool {
    list.extract_if(.., |item| unwanted(item)).count() > 0
}

fn require(condition: bool, refusal: Refusal) -> Result<(), Refusal> {
    if condition { Ok(()) } else { Err(refusal) }
}
