//! Applies changes to users and roles. Each change is checked in full before it alters anything. Whether the
//! caller may make it has been decided before it gets here.

use bytes::Bytes;
use prost::Message;
use retcd_formats::authpb::{Permission, Role, User, UserAddOptions};
use retcd_formats::logpb::logged_request::AdminRequest;
use retcd_formats::logpb::{PermissionGrant, UserAdd};
use retcd_formats::schema::{self, EtcdBucket};
use retcd_formats::{EtcdVersion, KeyRange, Refusal};
use retcd_mvcc::Edits;

use super::grant_order::{self, OrderAgreement};
use super::{AuthStore, PasswordHasher, ROOT, has_no_password};

/// The longest key of a db row.
const NAME_BYTES_MAX: usize = 32_768;

/// Which simple tokens a change makes invalid.
pub(crate) enum TokenEffect<'a> {
    None,
    RevokeUser(&'a [u8]),
    RevokeAll,
}

/// Refuses a name that is too long for a db key. It would stop every etcd member that tried to store it, so
/// it must not even be proposed.
pub fn check_name(name: &[u8]) -> Result<(), Refusal> {
    require(name.len() <= NAME_BYTES_MAX, Refusal::InvalidAuthManagement)
}

/// Whether the request changes users, roles or whether they apply. etcd also logs its reads of accounts,
/// and nothing comes of those on other members.
pub fn changes_accounts(request: &AdminRequest) -> bool {
    use AdminRequest::*;
    match request {
        AuthEnable(_) | AuthDisable(_) => true,
        UserAdd(_) | UserDelete(_) | UserChangePassword(_) | UserGrantRole(_) | UserRevokeRole(_) => true,
        RoleAdd(_) | RoleDelete(_) | RoleGrantPermission(_) | RoleRevokePermission(_) => true,
        Authenticate(_) | AuthStatus(_) | UserGet(_) | UserList(_) | RoleGet(_) | RoleList(_) => false,
        ClusterVersionSet(_) | MemberAttributesSet(_) | DowngradeSet(_) | DowngradeVersionTest(_) => false,
    }
}

/// Whether etcd takes the permission to cover no key. Old releases store such a permission, and newer ones
/// refuse it.
pub(crate) fn is_empty_grant(permission: &Permission) -> bool {
    let range = KeyRange::new(&permission.key, &permission.range_end);
    permission.key.is_empty() || matches!(range, KeyRange::Between(start, end) if start >= end)
}

impl AuthStore {
    /// Applies a request that [`changes_accounts`]. The auth revision rises, unless the request enables auth,
    /// disables it when it is off already, or grants a role that the user has.
    pub(crate) fn apply<'a>(
        &mut self,
        request: &'a AdminRequest,
        hasher: &mut PasswordHasher,
        version: EtcdVersion,
        edits: &mut Edits,
    ) -> Result<TokenEffect<'a>, Refusal> {
        let mut effect = TokenEffect::None;
        match request {
            AdminRequest::AuthEnable(_) => {
                self.enable(edits)?;
                return Ok(TokenEffect::None);
            }
            AdminRequest::AuthDisable(_) if self.enabled => {
                self.set_enabled(false, edits);
                effect = TokenEffect::RevokeAll;
            }
            AdminRequest::UserAdd(add) => self.add_user(add, hasher, version, edits)?,
            AdminRequest::UserDelete(delete) => {
                self.delete_user(&delete.name, edits)?;
                effect = TokenEffect::RevokeUser(&delete.name);
            }
            AdminRequest::UserChangePassword(change) => {
                self.edit_user(&change.name, edits, |user| {
                    if !has_no_password(user) {
                        user.password =
                            hasher.stored_form(&change.password, &change.hashed_password, version)?;
                    }
                    Ok(())
                })?;
                effect = TokenEffect::RevokeUser(&change.name);
            }
            AdminRequest::UserGrantRole(grant) => {
                let place = self.roles_of(&grant.user)?.binary_search(&grant.role);
                require(grant.role == ROOT || self.roles.contains_key(&grant.role), Refusal::RoleNotFound)?;
                // If the search found the role, the user has it already.
                let Err(at) = place else { return Ok(effect) };
                self.edit_user(&grant.user, edits, |user| {
                    user.roles.insert(at, detached(&grant.role));
                    Ok(())
                })?;
            }
            AdminRequest::UserRevokeRole(revoke) => {
                let demotes_root = revoke.name == ROOT && revoke.role == ROOT;
                require(!self.enabled || !demotes_root, Refusal::InvalidAuthManagement)?;
                self.edit_user(&revoke.name, edits, |user| {
                    let removed = remove(&mut user.roles, |role| *role == revoke.role);
                    require(removed, Refusal::RoleNotGranted)
                })?;
            }
            AdminRequest::RoleAdd(add) => self.add_role(&add.name, edits)?,
            AdminRequest::RoleDelete(delete) => self.delete_role(&delete.role, edits)?,
            AdminRequest::RoleGrantPermission(grant) => {
                let new = grant.perm.as_ref().ok_or(Refusal::PermissionNotGiven)?;
                self.edit_role(&grant.name, edits, |permissions| {
                    add_permission(permissions, new);
                    Ok(())
                })?;
            }
            AdminRequest::RoleRevokePermission(revoke) => {
                self.edit_role(&revoke.role, edits, |permissions| {
                    let removed = remove(permissions, |held| {
                        held.key == revoke.key && held.range_end == revoke.range_end
                    });
                    require(removed, Refusal::PermissionNotGranted)
                })?
            }
            _ => return Ok(effect),
        }
        self.advance_revision(edits);
        self.derive_grants();
        Ok(effect)
    }

    /// Whether etcd built with Go before 1.24 might store the role's permissions in another order.
    pub fn depends_on_go_version(&self, grant: &PermissionGrant) -> bool {
        let (Some(role), Some(new)) = (self.roles.get(&grant.name), &grant.perm) else { return false };
        add_permission(&mut role.key_permission.clone(), new) == OrderAgreement::SinceGo124
    }

    fn enable(&mut self, edits: &mut Edits) -> Result<(), Refusal> {
        if self.enabled {
            return Ok(());
        }
        let root = self.grants.get(ROOT.as_bytes()).ok_or(Refusal::RootUserMissing)?;
        require(root.is_root, Refusal::RootRoleMissing)?;
        self.set_enabled(true, edits);
        Ok(())
    }

    fn set_enabled(&mut self, enabled: bool, edits: &mut Edits) {
        self.enabled = enabled;
        edits.set(schema::AUTH_ENABLED, [u8::from(enabled)]);
    }

    fn add_user(
        &mut self,
        add: &UserAdd,
        hasher: &mut PasswordHasher,
        version: EtcdVersion,
        edits: &mut Edits,
    ) -> Result<(), Refusal> {
        require(!add.name.is_empty(), Refusal::UserEmpty)?;
        check_name(&add.name)?;
        require(!self.users.contains_key(&add.name), Refusal::UserExists)?;
        let options = detached(add.options.as_deref().unwrap_or_default());
        let mut user = User { name: detached(&add.name), options: Some(options), ..User::default() };
        if !UserAddOptions::from_logged(add.options.as_ref()).no_password {
            user.password = hasher.stored_form(&add.password, &add.hashed_password, version)?;
        }
        edits.put(EtcdBucket::AuthUsers, &*user.name, user.encode_to_vec());
        self.users.insert(user.name.clone(), user);
        Ok(())
    }

    fn delete_user(&mut self, name: &[u8], edits: &mut Edits) -> Result<(), Refusal> {
        require(!self.enabled || name != ROOT.as_bytes(), Refusal::InvalidAuthManagement)?;
        self.users.remove(name).ok_or(Refusal::UserNotFound)?;
        edits.delete(EtcdBucket::AuthUsers, name);
        Ok(())
    }

    fn add_role(&mut self, name: &[u8], edits: &mut Edits) -> Result<(), Refusal> {
        require(!name.is_empty(), Refusal::RoleEmpty)?;
        check_name(name)?;
        require(!self.roles.contains_key(name), Refusal::RoleExists)?;
        let role = Role { name: detached(name), key_permission: Vec::new() };
        edits.put(EtcdBucket::AuthRoles, name, role.encode_to_vec());
        self.roles.insert(role.name.clone(), role);
        Ok(())
    }

    fn delete_role(&mut self, name: &[u8], edits: &mut Edits) -> Result<(), Refusal> {
        require(!self.enabled || name != ROOT.as_bytes(), Refusal::InvalidAuthManagement)?;
        self.roles.remove(name).ok_or(Refusal::RoleNotFound)?;
        edits.delete(EtcdBucket::AuthRoles, name);
        for (user_name, user) in &mut self.users {
            if remove(&mut user.roles, |role| role == name) {
                edits.put(EtcdBucket::AuthUsers, &**user_name, user.encode_to_vec());
            }
        }
        Ok(())
    }

    fn edit_user(
        &mut self,
        name: &[u8],
        edits: &mut Edits,
        edit: impl FnOnce(&mut User) -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        let user = self.users.get_mut(name).ok_or(Refusal::UserNotFound)?;
        edit(user)?;
        edits.put(EtcdBucket::AuthUsers, name, user.encode_to_vec());
        Ok(())
    }

    fn edit_role(
        &mut self,
        name: &[u8],
        edits: &mut Edits,
        edit: impl FnOnce(&mut Vec<Permission>) -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        let role = self.roles.get_mut(name).ok_or(Refusal::RoleNotFound)?;
        edit(&mut role.key_permission)?;
        edits.put(EtcdBucket::AuthRoles, name, role.encode_to_vec());
        Ok(())
    }
}

/// Adds a permission, or changes the type of one for the same range. Like etcd, it looks only at the first
/// permission with the same key for one to change.
fn add_permission(permissions: &mut Vec<Permission>, new: &Permission) -> OrderAgreement {
    match permissions.iter_mut().find(|held| held.key == new.key) {
        Some(first) if first.range_end == new.range_end => {
            first.perm_type = new.perm_type;
            OrderAgreement::AllBuilds
        }
        _ => {
            let new = Permission { key: detached(&new.key), range_end: detached(&new.range_end), ..*new };
            grant_order::insert(permissions, new, |permission| &permission.key)
        }
    }
}

/// Copies bytes out of a request. A request shares the buffer of its whole batch of entries, which a stored
/// account must not keep alive.
fn detached(bytes: &[u8]) -> Bytes {
    Bytes::copy_from_slice(bytes)
}

/// Removes the unwanted items, and returns whether there were any.
fn remove<T>(list: &mut Vec<T>, unwanted: impl Fn(&T) -> bool) -> bool {
    let len_before = list.len();
    list.retain(|item| !unwanted(item));
    list.len() < len_before
}

fn require(condition: bool, refusal: Refusal) -> Result<(), Refusal> {
    if condition { Ok(()) } else { Err(refusal) }
}
