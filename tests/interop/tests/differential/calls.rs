//! Generates random requests. They use only 12 keys, because etcd leaves the order of ties undefined when it
//! sorts more than that.

use std::fmt;
use std::sync::LazyLock;

use bytes::Bytes;
use fastrand::Rng;
use prost::Message;
use prost_reflect::{DescriptorPool, DynamicMessage, MethodDescriptor};
use retcd_formats::authpb::{Permission, UserAddOptions};
use retcd_formats::etcdserverpb::compare::TargetUnion;
use retcd_formats::etcdserverpb::request_op::Request;
use retcd_formats::etcdserverpb::*;

pub const FUTURE_REVISIONS_MAX: i64 = 3;
const KEYS: [&[u8]; 12] =
    [b"\0", b"a", b"a\0", b"aa", b"ab", b"a\xff", b"b", b"b/1", b"b/2", b"c", b"\xff", b"\xff\xff"];
const PASSWORD: &str = "secret";

pub struct Call {
    pub method: MethodDescriptor,
    pub request: DynamicMessage,
}

impl Call {
    pub fn new(method: &str, request: impl Message) -> Call {
        static API: LazyLock<DescriptorPool> =
            LazyLock::new(|| DescriptorPool::decode(retcd_formats::DESCRIPTORS).unwrap());
        let method =
            API.services().find_map(|service| service.methods().find(|m| m.name() == method)).unwrap();
        Call { request: DynamicMessage::decode(method.input(), &*request.encode_to_vec()).unwrap(), method }
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.method.name(), serde_json::to_string(&self.request).unwrap())
    }
}

pub fn caller(rng: &mut Rng) -> &'static str {
    ["root", "root", "root", "ann", "ann", "ann", "ann", "bob", "bob", "", "forged"][rng.usize(..11)]
}

pub fn log_in(name: &str) -> Call {
    Call::new("Authenticate", AuthenticateRequest { name: name.into(), password: PASSWORD.into() })
}

pub fn grant(id: i64, ttl: i64) -> Call {
    Call::new("LeaseGrant", LeaseGrantRequest { id, ttl })
}

pub fn disarm() -> [Call; 2] {
    [1, 2].map(|alarm| Call::new("Alarm", AlarmRequest { action: 2, member_id: 5, alarm }))
}

/// These calls set the accounts up from any state, if their errors are ignored.
pub fn set_up_accounts() -> Vec<Call> {
    let mut calls = Vec::new();
    for (name, key, range_end) in [("root", "", ""), ("ann", "a", "c"), ("bob", "b", "\0")] {
        let perm = Some(Permission { perm_type: 2, key: key.into(), range_end: range_end.into() });
        calls.extend([
            Call::new(
                "UserAdd",
                AuthUserAddRequest { name: name.into(), password: PASSWORD.into(), ..Default::default() },
            ),
            Call::new("RoleAdd", AuthRoleAddRequest { name: name.into() }),
            Call::new("RoleGrantPermission", AuthRoleGrantPermissionRequest { name: name.into(), perm }),
            Call::new("UserGrantRole", AuthUserGrantRoleRequest { user: name.into(), role: name.into() }),
        ]);
    }
    calls.push(Call::new("AuthEnable", AuthEnableRequest {}));
    calls.extend(["root", "ann", "bob"].map(log_in));
    calls
}

/// Clears `ignore_value` and `ignore_lease` in every put that follows a delete. etcd crashes on such a put
/// if its transaction has deleted the key.
fn survivable(mut txn: TxnRequest, has_deleted: &mut bool) -> TxnRequest {
    for operation in txn.success.iter_mut().chain(&mut txn.failure) {
        match &mut operation.request {
            Some(Request::RequestDeleteRange(_)) => *has_deleted = true,
            Some(Request::RequestPut(put)) if *has_deleted => {
                put.ignore_value = false;
                put.ignore_lease = false;
            }
            Some(Request::RequestTxn(nested)) => *nested = survivable(std::mem::take(nested), has_deleted),
            _ => {}
        }
    }
    txn
}

pub struct Generator<'a> {
    pub rng: &'a mut Rng,
    pub revision: i64,
    pub with_auth: bool,
}

impl Generator<'_> {
    pub fn call(&mut self) -> Call {
        match self.rng.u16(..if self.with_auth { 112 } else { 100 }) {
            0..24 => Call::new("Range", self.range()),
            24..28 => Call::new("RangeStream", self.streamed_range()),
            28..50 => Call::new("Put", self.put()),
            50..55 => Call::new("DeleteRange", self.delete()),
            55..83 => Call::new("Txn", survivable(self.txn(2), &mut false)),
            83..87 => grant(self.rng.i64(1..5), self.pick(&[3600, 7200, 9_000_000_000, 9_000_000_001])),
            87 => Call::new("LeaseRevoke", LeaseRevokeRequest { id: self.lease() }),
            88..91 => Call::new(
                "LeaseTimeToLive",
                LeaseTimeToLiveRequest { id: self.lease(), keys: self.rng.bool() },
            ),
            91..93 => Call::new("LeaseKeepAlive", LeaseKeepAliveRequest { id: self.lease() }),
            93 => Call::new("LeaseLeases", LeaseLeasesRequest {}),
            94 | 95 => Call::new("HashKV", HashKvRequest { revision: self.some_revision().max(0) }),
            96 => Call::new("Compact", CompactionRequest { revision: self.revision + 1000, physical: true }),
            97..100 => {
                let action = if self.rarely(16) { 1 } else { self.pick(&[0, 2, 2]) };
                Call::new("Alarm", AlarmRequest { action, member_id: 5, alarm: self.pick(&[1, 1, 1, 2]) })
            }
            _ => self.account_call(),
        }
    }

    pub fn watch(&mut self) -> WatchCreateRequest {
        WatchCreateRequest {
            key: self.key(),
            range_end: self.range_end(),
            start_revision: self.some_revision(),
            filters: self.pick(&[&[][..], &[], &[], &[0], &[1], &[0, 1], &[7]]).to_vec(),
            prev_kv: self.rng.bool(),
            watch_id: self.pick(&[0, 0, 0, 70, -5]),
            fragment: self.rng.bool(),
            progress_notify: false,
        }
    }

    fn range(&mut self) -> RangeRequest {
        let [min_mod_revision, max_mod_revision, min_create_revision, max_create_revision] =
            [(); 4].map(|()| if self.rarely(12) { self.some_revision() } else { 0 });
        let [sort_order, sort_target] = [3, 5].map(|count| match self.rng.u8(..100) {
            0 => count,
            1..40 => self.rng.i32(0..count),
            _ => 0,
        });
        RangeRequest {
            key: self.key(),
            range_end: self.range_end(),
            limit: self.pick(&[0, 0, 0, 1, 2, 5, 100, -1]),
            revision: if self.rarely(3) { self.some_revision() } else { 0 },
            serializable: self.rarely(4),
            keys_only: self.rarely(5),
            count_only: self.rarely(8),
            sort_order,
            sort_target,
            min_mod_revision,
            max_mod_revision,
            min_create_revision,
            max_create_revision,
        }
    }

    /// etcd goes on from the last key of a sorted chunk, and so repeats keys. One chunk must hold all.
    fn streamed_range(&mut self) -> RangeRequest {
        match self.range() {
            sorted @ RangeRequest { sort_order: 0, sort_target: 1.., .. } => {
                RangeRequest { range_end: "c".into(), limit: 0, ..sorted }
            }
            range => range,
        }
    }

    fn put(&mut self) -> PutRequest {
        PutRequest {
            key: self.key(),
            value: self.value(),
            lease: if self.rarely(5) { self.lease() } else { 0 },
            prev_kv: self.rarely(3),
            ignore_value: self.rarely(15),
            ignore_lease: self.rarely(15),
        }
    }

    fn delete(&mut self) -> DeleteRangeRequest {
        let range_end = if self.rarely(3) { self.range_end() } else { Bytes::new() };
        DeleteRangeRequest { key: self.key(), range_end, prev_kv: self.rng.bool() }
    }

    fn txn(&mut self, depth: u8) -> TxnRequest {
        let compare = (0..self.pick(&[0, 1, 1, 1, 2])).map(|_| self.compare()).collect();
        let [success, failure] = [(); 2].map(|()| {
            let count = if self.rarely(300) { 129 } else { self.pick(&[0, 1, 1, 2, 3]) };
            (0..count).map(|_| self.operation(depth)).collect()
        });
        TxnRequest { compare, success, failure }
    }

    fn operation(&mut self, depth: u8) -> RequestOp {
        let request = match self.rng.u8(..100) {
            0 => None,
            1..12 if depth > 0 => Some(Request::RequestTxn(self.txn(depth - 1))),
            1..50 => Some(Request::RequestRange(self.range())),
            50..85 => Some(Request::RequestPut(self.put())),
            _ => Some(Request::RequestDeleteRange(self.delete())),
        };
        RequestOp { request }
    }

    fn compare(&mut self) -> Compare {
        let target = self.rng.i32(0..5);
        // Sometimes the operand does not match the target, or is missing.
        let operand = if self.rarely(15) { self.rng.i32(0..6) } else { target };
        let target_union = match operand {
            0 => Some(TargetUnion::Version(self.rng.i64(0..4))),
            1 => Some(TargetUnion::CreateRevision(self.some_revision())),
            2 => Some(TargetUnion::ModRevision(self.some_revision())),
            3 => Some(TargetUnion::Value(self.value())),
            4 => Some(TargetUnion::Lease(self.lease())),
            _ => None,
        };
        let range_end = if self.rarely(4) { self.range_end() } else { Bytes::new() };
        let result = if self.rarely(60) { 9 } else { self.rng.i32(0..4) };
        let target = if self.rarely(60) { 9 } else { target };
        Compare { result, target, key: self.key(), range_end, target_union }
    }

    fn account_call(&mut self) -> Call {
        let [name, role] =
            [(); 2].map(|()| self.pick(&["ann", "ann", "bob", "bob", "eve", "root", ""]).to_owned());
        // Root's password stays, or nobody could restore order.
        let password =
            if name == "root" { PASSWORD } else { self.pick(&[PASSWORD, PASSWORD, PASSWORD, "other", ""]) }
                .to_owned();
        let key = self.key();
        let range_end = self.range_end();
        match self.rng.u8(..24) {
            0 => Call::new("AuthStatus", AuthStatusRequest {}),
            1 if self.rarely(8) => Call::new("AuthDisable", AuthDisableRequest {}),
            1 | 2 => Call::new("AuthEnable", AuthEnableRequest {}),
            3..7 => Call::new("Authenticate", AuthenticateRequest { name, password }),
            7 | 8 => {
                let options = (name != "root" && self.rarely(3))
                    .then(|| UserAddOptions { no_password: self.rng.bool() });
                Call::new("UserAdd", AuthUserAddRequest { name, password, options, ..Default::default() })
            }
            9 => Call::new("UserDelete", AuthUserDeleteRequest { name }),
            10 => Call::new(
                "UserChangePassword",
                AuthUserChangePasswordRequest { name, password, ..Default::default() },
            ),
            11 => Call::new("UserGet", AuthUserGetRequest { name }),
            12 => Call::new("UserList", AuthUserListRequest {}),
            13 => Call::new("UserGrantRole", AuthUserGrantRoleRequest { user: name, role }),
            14 => Call::new("UserRevokeRole", AuthUserRevokeRoleRequest { name, role }),
            15 => Call::new("RoleAdd", AuthRoleAddRequest { name }),
            16 => Call::new("RoleDelete", AuthRoleDeleteRequest { role }),
            17 | 18 => Call::new("RoleGet", AuthRoleGetRequest { role }),
            19 => Call::new("RoleList", AuthRoleListRequest {}),
            20 => Call::new("RoleRevokePermission", AuthRoleRevokePermissionRequest { role, key, range_end }),
            _ => {
                let perm =
                    (!self.rarely(20)).then(|| Permission { perm_type: self.rng.i32(0..3), key, range_end });
                Call::new("RoleGrantPermission", AuthRoleGrantPermissionRequest { name, perm })
            }
        }
    }

    fn key(&mut self) -> Bytes {
        if self.rarely(80) { Bytes::new() } else { self.pick(&KEYS).into() }
    }

    fn range_end(&mut self) -> Bytes {
        match self.rng.u8(..10) {
            0..3 => Bytes::new(),
            3..6 => "\0".into(),
            _ => self.key(),
        }
    }

    fn value(&mut self) -> Bytes {
        self.pick(&[&b""[..], b"", b"x", b"y", b"zz", b"\xfe\0\x01"]).into()
    }

    fn lease(&mut self) -> i64 {
        self.rng.i64(0..6)
    }

    /// Mostly recent; sometimes compacted, yet to come, or below zero.
    fn some_revision(&mut self) -> i64 {
        match self.rng.u8(..12) {
            0 | 1 => 0,
            2 => self.pick(&[-1, 1, 2]),
            3 => self.revision + self.rng.i64(0..=FUTURE_REVISIONS_MAX),
            4 | 5 => self.revision - self.rng.i64(0..300),
            _ => self.revision - self.rng.i64(0..20),
        }
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }

    fn rarely(&mut self, one_in: u16) -> bool {
        self.rng.u16(..one_in) == 0
    }
}
