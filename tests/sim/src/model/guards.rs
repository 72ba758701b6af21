//! The model of what can forbid a write: alarms and accounts.
//!
//! There are two users, root and one other. That one can have a single role, which can hold a permission for each
//! quarter of the keys.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use retcd_core::{Caller, LoggedChange, ROOT};
use retcd_formats::authpb::permission::Type as PermissionType;
use retcd_formats::etcdserverpb::alarm_request::AlarmAction;
use retcd_formats::etcdserverpb::request_op::Request;
use retcd_formats::etcdserverpb::{AlarmRequest, AlarmType, TxnRequest};
use retcd_formats::logpb::logged_request::{AdminRequest, StoreRequest};
use retcd_formats::{EtcdVersion, Refusal};

use super::{KEYS, key};

pub const USER: &str = "user";
pub const ROLE: &str = "role";
pub const QUARTER_KEYS: u8 = KEYS / 4;

/// Who makes a call, and the auth revision at which the member found that out. The default is nobody.
#[derive(Clone, Debug, Default)]
pub struct SimCaller {
    pub name: Bytes,
    pub auth_revision: u64,
}

#[derive(Clone, Debug)]
pub struct Guards {
    /// The kind of each raised alarm, and the member that it is for.
    pub alarms: BTreeSet<(AlarmType, u64)>,
    pub is_auth_enabled: bool,
    pub auth_revision: u64,
    /// The roles of each user.
    pub users: BTreeMap<Bytes, BTreeSet<Bytes>>,
    /// The role's permissions by the first key of their quarter, or `None` until the role has been added.
    pub permissions: Option<BTreeMap<Bytes, PermissionType>>,
}

/// Which permissions are checked, of those that only some versions of etcd check in apply.
#[derive(Clone, Copy)]
pub struct Strictness {
    ranges_in_txns: bool,
    leases_of_puts: bool,
}

/// Gives the keys that are attached to a lease.
type KeysOfLease<'a> = &'a dyn Fn(i64) -> Vec<Bytes>;

impl SimCaller {
    pub fn as_caller(&self) -> Caller<'_> {
        Caller { name: &self.name, auth_revision: self.auth_revision }
    }
}

impl Strictness {
    pub const ALL: Strictness = Strictness { ranges_in_txns: true, leases_of_puts: true };

    pub fn of(version: EtcdVersion) -> Strictness {
        Strictness {
            ranges_in_txns: version >= EtcdVersion::V3_7,
            leases_of_puts: version >= EtcdVersion::V3_5,
        }
    }
}

impl Guards {
    pub fn new() -> Guards {
        Guards {
            alarms: BTreeSet::new(),
            is_auth_enabled: false,
            auth_revision: 1,
            users: BTreeMap::new(),
            permissions: None,
        }
    }

    pub fn has_alarm(&self, kind: AlarmType) -> bool {
        self.alarms.iter().any(|(raised, _)| *raised == kind)
    }

    /// Whether these guards can give this refusal, whichever keys the leases have.
    pub fn could_refuse(&self, change: &LoggedChange, caller: &SimCaller, refusal: Refusal) -> bool {
        let no_keys: KeysOfLease<'_> = &|_| Vec::new();
        let all_keys: KeysOfLease<'_> = &|_| (0..KEYS).map(key).collect();
        [no_keys, all_keys]
            .into_iter()
            .any(|keys| self.check(change, caller, Strictness::ALL, keys) == Err(refusal))
    }

    pub(super) fn check(
        &self,
        change: &LoggedChange,
        caller: &SimCaller,
        strictness: Strictness,
        keys_of_lease: KeysOfLease<'_>,
    ) -> Result<(), Refusal> {
        let request = match change {
            LoggedChange::Admin(_) => return self.require_root(caller),
            LoggedChange::Store(StoreRequest::Alarm(_) | StoreRequest::LeaseCheckpoint(_)) => return Ok(()),
            LoggedChange::Store(request) => request,
        };
        if self.has_alarm(AlarmType::Corrupt) {
            return Err(Refusal::Corrupt);
        }
        if self.has_alarm(AlarmType::Nospace) && needs_space(request) {
            return Err(Refusal::NoSpace);
        }
        match request {
            StoreRequest::Txn(txn) => self.check_txn(txn, caller, strictness, keys_of_lease),
            StoreRequest::LeaseRevoke(revoke) => self.check_lease(revoke.id, caller, keys_of_lease),
            _ => Ok(()),
        }
    }

    pub(super) fn change_alarms(&mut self, request: &AlarmRequest) {
        let alarm = (request.alarm(), request.member_id);
        match request.action() {
            AlarmAction::Activate => _ = self.alarms.insert(alarm),
            AlarmAction::Deactivate => _ = self.alarms.remove(&alarm),
            AlarmAction::Get => {}
        }
    }

    /// Every change raises the auth revision, except that of enabling auth. A request that changes nothing does not.
    pub(super) fn change_accounts(&mut self, request: &AdminRequest) -> Result<(), Refusal> {
        match request {
            AdminRequest::AuthEnable(_) => return self.enable_auth(),
            AdminRequest::AuthDisable(_) if !self.is_auth_enabled => return Ok(()),
            AdminRequest::AuthDisable(_) => self.is_auth_enabled = false,
            AdminRequest::UserAdd(add) if self.users.contains_key(&add.name) => {
                return Err(Refusal::UserExists);
            }
            AdminRequest::UserAdd(add) => _ = self.users.insert(add.name.clone(), BTreeSet::new()),
            AdminRequest::UserDelete(delete) => {
                _ = self.users.remove(&delete.name).ok_or(Refusal::UserNotFound)?
            }
            AdminRequest::UserGrantRole(grant) => {
                let roles = self.users.get_mut(&grant.user).ok_or(Refusal::UserNotFound)?;
                if grant.role == ROLE && self.permissions.is_none() {
                    return Err(Refusal::RoleNotFound);
                }
                let is_new = roles.insert(grant.role.clone());
                if !is_new {
                    return Ok(());
                }
            }
            AdminRequest::RoleAdd(_) if self.permissions.is_some() => return Err(Refusal::RoleExists),
            AdminRequest::RoleAdd(_) => self.permissions = Some(BTreeMap::new()),
            AdminRequest::RoleGrantPermission(grant) => {
                let permissions = self.permissions.as_mut().ok_or(Refusal::RoleNotFound)?;
                let permission = grant.perm.as_ref().expect("a permission");
                permissions.insert(permission.key.clone(), permission.perm_type());
            }
            AdminRequest::RoleRevokePermission(revoke) => {
                let permissions = self.permissions.as_mut().ok_or(Refusal::RoleNotFound)?;
                permissions.remove(&revoke.key).ok_or(Refusal::PermissionNotGranted)?;
            }
            other => panic!("nobody has asked for {other:?}"),
        }
        self.auth_revision += 1;
        Ok(())
    }

    fn enable_auth(&mut self) -> Result<(), Refusal> {
        let roles = self.users.get(ROOT.as_bytes()).ok_or(Refusal::RootUserMissing)?;
        if !roles.contains(ROOT.as_bytes()) {
            return Err(Refusal::RootRoleMissing);
        }
        self.is_auth_enabled = true;
        Ok(())
    }

    fn check_txn(
        &self,
        txn: &TxnRequest,
        caller: &SimCaller,
        strictness: Strictness,
        keys_of_lease: KeysOfLease<'_>,
    ) -> Result<(), Refusal> {
        for compare in &txn.compare {
            self.require(PermissionType::Read, caller, &compare.key)?;
        }
        // Both branches are checked, whichever is taken.
        for request in txn.success.iter().chain(&txn.failure).flat_map(|op| &op.request) {
            match request {
                Request::RequestRange(range) if strictness.ranges_in_txns => {
                    self.require_all(PermissionType::Read, caller, &range.key, &range.range_end)?
                }
                Request::RequestDeleteRange(range) => {
                    self.require_all(PermissionType::Write, caller, &range.key, &range.range_end)?
                }
                Request::RequestPut(put) => {
                    self.require(PermissionType::Write, caller, &put.key)?;
                    if strictness.leases_of_puts && put.lease != 0 {
                        self.check_lease(put.lease, caller, keys_of_lease)?;
                    }
                }
                Request::RequestRange(_) | Request::RequestTxn(_) => {}
            }
        }
        Ok(())
    }

    /// Whoever uses or revokes a lease must be root, or be allowed to write all its keys.
    fn check_lease(
        &self,
        lease: i64,
        caller: &SimCaller,
        keys_of_lease: KeysOfLease<'_>,
    ) -> Result<(), Refusal> {
        if self.require_root(caller).is_ok() {
            return Ok(());
        }
        for key in keys_of_lease(lease) {
            self.require(PermissionType::Write, caller, &key)?;
        }
        Ok(())
    }

    fn require_root(&self, caller: &SimCaller) -> Result<(), Refusal> {
        if !self.is_auth_enabled {
            return Ok(());
        }
        if caller.name.is_empty() {
            return Err(Refusal::UserEmpty);
        }
        let roles = self.users.get(&caller.name).ok_or(Refusal::UserNotFound)?;
        if roles.contains(ROOT.as_bytes()) { Ok(()) } else { Err(Refusal::PermissionDenied) }
    }

    fn require_all(
        &self,
        needed: PermissionType,
        caller: &SimCaller,
        start: &Bytes,
        end: &Bytes,
    ) -> Result<(), Refusal> {
        if self.is_auth_enabled {
            for key in (0..KEYS).map(key).filter(|key| start <= key && key < end) {
                self.require(needed, caller, &key)?;
            }
        }
        Ok(())
    }

    fn require(&self, needed: PermissionType, caller: &SimCaller, key: &Bytes) -> Result<(), Refusal> {
        if !self.is_auth_enabled {
            return Ok(());
        }
        if caller.auth_revision == 0 {
            return Err(Refusal::UserEmpty);
        }
        if caller.auth_revision < self.auth_revision {
            return Err(Refusal::AuthOldRevision);
        }
        let has_role =
            |role: &str| self.users.get(&caller.name).is_some_and(|roles| roles.contains(role.as_bytes()));
        let granted =
            self.permissions.as_ref().and_then(|permissions| permissions.get(&first_of_quarter(key)));
        let is_granted = granted.is_some_and(|granted| [needed, PermissionType::Readwrite].contains(granted));
        if has_role(ROOT) || (has_role(ROLE) && is_granted) { Ok(()) } else { Err(Refusal::PermissionDenied) }
    }
}

fn first_of_quarter(of_key: &Bytes) -> Bytes {
    let firsts = (0..4).map(|quarter| key(quarter * QUARTER_KEYS));
    firsts.rev().find(|first| first <= of_key).expect("every key is in a quarter")
}

fn needs_space(request: &StoreRequest) -> bool {
    match request {
        StoreRequest::Txn(txn) => txn
            .success
            .iter()
            .chain(&txn.failure)
            .any(|op| matches!(op.request, Some(Request::RequestPut(_)))),
        StoreRequest::LeaseGrant(_) => true,
        _ => false,
    }
}
