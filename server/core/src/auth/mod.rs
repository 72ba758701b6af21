//! Users, roles and permissions. A write is authorised when it is applied, by the user name in its entry,
//! so every member must hold the same accounts at the same auth revision.
//!
//! Names are bytes. etcd before 3.7 logs and stores names that are not UTF-8.

mod changes;
mod grant_order;
mod grants;
mod password;
mod permit;
mod shape;
mod tokens;

use std::collections::BTreeMap;

use bytes::Bytes;
use prost::Message;
use retcd_formats::authpb::{Permission, Role, User, UserAddOptions, permission};
use retcd_formats::hash::RowHasher;
use retcd_formats::schema::{self, EtcdBucket};
use retcd_formats::{Refusal, decode};
use retcd_mvcc::{DbReader, Edits, StoreFault};

pub(crate) use self::changes::{TokenEffect, is_empty_grant};
pub use self::changes::{changes_accounts, check_name};
use self::grants::Grants;
pub(crate) use self::password::PasswordHasher;
pub use self::password::{PASSWORD_BYTES_MAX, hash_password, verify_password};
pub use self::permit::PermissionChecks;
pub use self::tokens::SimpleTokens;

/// The name of both the user and the role that may do anything.
pub const ROOT: &str = "root";

/// The replicated accounts: etcd's auth store, without its tokens.
#[derive(Clone, Debug, Default)]
pub struct AuthStore {
    enabled: bool,
    revision: u64,
    users: BTreeMap<Bytes, User>,
    roles: BTreeMap<Bytes, Role>,
    /// What each user may do. It is derived from `users` and `roles` after every change.
    grants: BTreeMap<Bytes, Grants>,
}

/// The user on whose behalf a request is made. The default is a caller without a login.
#[derive(Clone, Copy, Debug, Default)]
pub struct Caller<'a> {
    pub name: &'a [u8],
    /// The auth revision at which the caller was identified.
    pub auth_revision: u64,
}

impl AuthStore {
    /// Reads the accounts from a db. If the db has no auth revision yet, this adds the edit that sets it to
    /// 1.
    pub(crate) fn load(reader: &DbReader, edits: &mut Edits) -> Result<AuthStore, StoreFault> {
        let name = Bytes::copy_from_slice;
        let users =
            reader.rows(EtcdBucket::AuthUsers, |key, value| Ok((name(key), decode("a user", value)?)))?;
        let roles =
            reader.rows(EtcdBucket::AuthRoles, |key, value| Ok((name(key), decode("a role", value)?)))?;
        let mut auth = AuthStore {
            enabled: reader.get(schema::AUTH_ENABLED, |flag| Ok(flag == [1]))?.unwrap_or(false),
            revision: reader.get(schema::AUTH_REVISION, schema::parse_u64)?.unwrap_or(0),
            users: users.into_iter().collect(),
            roles: roles.into_iter().collect(),
            grants: BTreeMap::new(),
        };
        if auth.revision == 0 {
            auth.advance_revision(edits);
        }
        auth.derive_grants();
        Ok(auth)
    }

    pub fn is_enabled(&self) -> bool {
        self.enabled
    }

    pub fn revision(&self) -> u64 {
        self.revision
    }

    /// A hash of who may do what. Passwords are left out, because under etcd 3.4 each member salts its own.
    pub(crate) fn hash(&self) -> u32 {
        let mut hasher = RowHasher::default();
        hasher.bucket(&[self.enabled.into()]);
        for (name, user) in &self.users {
            hasher.bucket(name);
            for role in &user.roles {
                hasher.row(b"role", role);
            }
        }
        for (name, role) in &self.roles {
            hasher.bucket(name);
            // The order of permissions that have the same key depends on the release that stored them.
            let mut permissions: Vec<_> = role.key_permission.iter().map(Message::encode_to_vec).collect();
            permissions.sort();
            for permission in permissions {
                hasher.row(b"permission", &permission);
            }
        }
        hasher.finish()
    }

    pub fn user_names(&self) -> Vec<Bytes> {
        self.users.keys().cloned().collect()
    }

    pub fn role_names(&self) -> Vec<Bytes> {
        self.roles.keys().cloned().collect()
    }

    pub fn roles_of(&self, user: &[u8]) -> Result<&[Bytes], Refusal> {
        Ok(&self.users.get(user).ok_or(Refusal::UserNotFound)?.roles)
    }

    pub fn permissions_of(&self, role: &[u8]) -> Result<Vec<Permission>, Refusal> {
        let stored = self.roles.get(role).ok_or(Refusal::RoleNotFound)?;
        let everything = Permission {
            perm_type: permission::Type::Readwrite.into(),
            key: "".into(),
            range_end: "\0".into(),
        };
        Ok(if role == ROOT.as_bytes() { vec![everything] } else { stored.key_permission.clone() })
    }

    /// The hash that a login must match.
    pub fn password_hash(&self, user: &[u8]) -> Result<Bytes, Refusal> {
        if !self.enabled {
            return Err(Refusal::AuthNotEnabled);
        }
        match self.users.get(user) {
            None => Err(Refusal::AuthFailed),
            Some(user) if has_no_password(user) => Err(Refusal::NoPasswordUser),
            Some(user) => Ok(user.password.clone()),
        }
    }

    /// Checks that the user can log in with a password. The password itself is not looked at here.
    pub(crate) fn permit_login(&self, user: &[u8]) -> Result<(), Refusal> {
        match self.password_hash(user) {
            Ok(_) => Ok(()),
            Err(_) if self.enabled => Err(Refusal::AuthFailed),
            Err(refusal) => Err(refusal),
        }
    }

    fn advance_revision(&mut self, edits: &mut Edits) {
        // The revision comes from the db, so it may have any value. It wraps as it does in Go.
        self.revision = self.revision.wrapping_add(1);
        edits.set(schema::AUTH_REVISION, self.revision.to_be_bytes());
    }

    fn derive_grants(&mut self) {
        let grants_of = |user: &User| {
            let permissions = user
                .roles
                .iter()
                .filter_map(|role| self.roles.get(role))
                .flat_map(|role| &role.key_permission);
            Grants::new(user.roles.iter().any(|role| role == ROOT), permissions)
        };
        self.grants = self.users.iter().map(|(name, user)| (name.clone(), grants_of(user))).collect();
    }
}

fn has_no_password(user: &User) -> bool {
    UserAddOptions::from_logged(user.options.as_ref()).no_password
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_highest_auth_revision_wraps_to_zero() {
        let mut auth = AuthStore { revision: u64::MAX, ..AuthStore::default() };
        auth.advance_revision(&mut Edits::default());
        assert_eq!(auth.revision(), 0);
    }
}
