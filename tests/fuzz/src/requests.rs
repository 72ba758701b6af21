//! Requests that a client can get into etcd's log: ordinary ones, forbidden ones, and odd ones.
//!
//! They are made from a string of choices, so that a fuzzer can steer them and a seed can repeat them. The
//! fuzz target applies them, and the interop suite sends the same ones to real etcd.

use std::sync::LazyLock;

use base64::prelude::*;
use prost::Message;
use retcd_formats::etcdserverpb::compare::TargetUnion;
use retcd_formats::etcdserverpb::{
    AlarmRequest, CompactionRequest, Compare, DeleteRangeRequest, LeaseGrantRequest, LeaseRevokeRequest,
    PutRequest, RangeRequest,
};
use retcd_formats::{prefix_end, wire};

/// The users that requests name. Root is not among them, so that whoever runs the requests stays in control.
pub const USERS: [&[u8]; 3] = [b"app", b"guest", b"m\xfcller"];
pub const ROLES: [&[u8]; 3] = [b"app", b"other", b"r\xf4le"];
/// The password of every user, unless a request has left that user without one.
pub const PASSWORD: &str = "secret";
/// Keys and grants lie under `p0` to `p7`.
pub const PATHS: u8 = 8;
/// More levels than retcd lets its own clients nest.
pub const DEEP_TXN_LEVELS: usize = 600;
const LEASES: u8 = 4;

static HASHED_PASSWORD: LazyLock<String> =
    LazyLock::new(|| BASE64_STANDARD.encode(retcd_core::hash_password(PASSWORD, 4, [7; 16])));

/// What Go's protobuf libraries keep as unknown fields, or at least one of them does.
const UNKNOWN_FIELDS: [&[u8]; 6] = [
    // A plain one, number 90.
    b"\xd0\x05\x01",
    // A group that ends with another number.
    b"\xd3\x05\x08\x01\xdc\x05",
    // A varint with bits beyond the 64th.
    b"\xd0\x05\xff\xff\xff\xff\xff\xff\xff\xff\xff\x7f",
    // A key of more than 32 bits.
    b"\xd0\x85\x80\x80\x80\x01\x01",
    // Fields 1 and 2 with a wire type that they have nowhere.
    b"\x0d\x01\x02\x03\x04",
    b"\x11\x01\x02\x03\x04\x05\x06\x07\x08",
];

/// A source of choices, each of which takes one byte. Once the bytes are used up, every choice is the first
/// option.
pub struct Choices<'a>(pub &'a [u8]);

pub struct GeneratedRequest {
    /// The gRPC method, such as `KV/Put`.
    pub method: &'static str,
    /// Its field in a logged request.
    pub log_field: u32,
    pub encoded: Vec<u8>,
}

pub struct RequestGenerator<'a> {
    pub choices: Choices<'a>,
    /// An estimate of the store's revision, for compactions and old ranges.
    pub revision: i64,
    /// Whether a transaction may hold a range at its top level. Before 3.7, etcd's members diverge if that
    /// range fails.
    pub has_top_level_ranges: bool,
}

impl Choices<'_> {
    pub fn below(&mut self, limit: u8) -> u8 {
        self.0.split_off_first().map_or(0, |byte| byte % limit)
    }

    pub fn one_in(&mut self, count: u8) -> bool {
        self.below(count) == count - 1
    }

    pub fn among<T: Clone>(&mut self, options: &[T]) -> T {
        options[usize::from(self.below(options.len() as u8))].clone()
    }
}

impl RequestGenerator<'_> {
    pub fn any(&mut self) -> GeneratedRequest {
        match self.choices.below(40) {
            0..6 => self.request("KV/Put", 4, |requests| requests.put(true)),
            6..10 => self.request("KV/DeleteRange", 5, RequestGenerator::delete),
            10..22 => self.request("KV/Txn", 6, |requests| requests.txn(0)),
            22 => self.request("KV/Txn", 6, RequestGenerator::deep_txn),
            23 => self.request("KV/Compact", 7, |requests| {
                CompactionRequest { revision: requests.old_revision(), physical: false }.encode_to_vec()
            }),
            24..26 => self.request("Lease/LeaseGrant", 8, |requests| {
                let ttl = requests.choices.among(&[3600, 3600, 3600, -1, i64::MAX]);
                LeaseGrantRequest { id: requests.lease(), ttl }.encode_to_vec()
            }),
            26 => self.request("Lease/LeaseRevoke", 9, |requests| {
                LeaseRevokeRequest { id: requests.lease() }.encode_to_vec()
            }),
            27..30 => self.alarm(),
            _ => self.account_request(),
        }
    }

    /// A grant on one of the paths, or now and then one that covers nothing.
    pub fn grant(&mut self, role: &[u8]) -> GeneratedRequest {
        self.request("Auth/RoleGrantPermission", 1203, |requests| {
            let (key, range_end) = requests.granted_range();
            let mut permission = Vec::new();
            wire::put_int(&mut permission, 1, requests.choices.among(&[2, 2, 0, 0, 1, 9]));
            permission.extend(strings(&[(2, &key), (3, &range_end)]));
            strings(&[(1, role), (2, &requests.with_unknown_fields(permission))])
        })
    }

    fn alarm(&mut self) -> GeneratedRequest {
        self.request("Maintenance/Alarm", 10, |requests| {
            let action = requests.choices.among(&[1, 2, 2, 2, 0]);
            let alarm = requests.choices.among(&[1, 1, 2, 0]);
            let member_id = requests.choices.among(&[1, 1, 1, 2]);
            AlarmRequest { action, member_id, alarm }.encode_to_vec()
        })
    }

    fn account_request(&mut self) -> GeneratedRequest {
        let user = self.choices.among(&USERS);
        let role = self.choices.among(&ROLES);
        match self.choices.below(32) {
            0..3 => self.request("Auth/UserAdd", 1100, |requests| {
                let options = requests.choices.among(&[&b""[..], b"", b"", b"\x08\x01"]).to_vec();
                strings(&[(1, user), (2, PASSWORD.as_bytes()), (3, &requests.with_unknown_fields(options))])
            }),
            3 => self.request("Auth/UserDelete", 1101, |_| strings(&[(1, user)])),
            4..7 => self.request("Auth/UserGet", 1102, |_| strings(&[(1, user)])),
            7..12 => self.request("Auth/UserChangePassword", 1103, |requests| {
                strings(&[(1, user), (3, requests.hashed_password().as_bytes())])
            }),
            12..15 => self.request("Auth/UserGrantRole", 1104, |_| strings(&[(1, user), (2, role)])),
            15 => self.request("Auth/UserRevokeRole", 1105, |_| strings(&[(1, user), (2, role)])),
            16..19 => self.request("Auth/RoleAdd", 1200, |_| strings(&[(1, role)])),
            19 => self.request("Auth/RoleDelete", 1201, |_| strings(&[(1, role)])),
            20 => self.request("Auth/RoleGet", 1202, |_| strings(&[(1, role)])),
            21..24 => self.request("Auth/RoleRevokePermission", 1204, |requests| {
                let (key, range_end) = requests.granted_range();
                strings(&[(1, role), (2, &key), (3, &range_end)])
            }),
            24 => self.request("Auth/AuthDisable", 1011, |_| Vec::new()),
            25..28 => self.request("Auth/AuthEnable", 1000, |_| Vec::new()),
            _ => self.grant(role),
        }
    }

    fn hashed_password(&mut self) -> String {
        let hashed = &*HASHED_PASSWORD;
        match self.choices.below(6) {
            0 => hashed.clone(),
            1 | 2 => format!("{}\n{}\n", &hashed[..76], &hashed[76..]),
            3 => format!("\r\n{hashed}"),
            // Neither is a hash. Go takes the first for all its stray bits, and refuses the second.
            4 => "YWJjZB==".to_owned(),
            _ => format!("{hashed} "),
        }
    }

    /// Every member crashes on a put that keeps the value of a key which its transaction has deleted. So
    /// only a put that nothing precedes `may_keep` anything.
    fn put(&mut self, may_keep: bool) -> Vec<u8> {
        let ignore_value = may_keep && self.choices.one_in(8);
        let ignore_lease = may_keep && self.choices.one_in(8);
        let put = PutRequest {
            key: self.key().into(),
            value: if ignore_value { Vec::new() } else { vec![self.choices.below(255)] }.into(),
            lease: if !ignore_lease && self.choices.one_in(3) { self.lease() } else { 0 },
            prev_kv: self.choices.one_in(4),
            ignore_value,
            ignore_lease,
        };
        put.encode_to_vec()
    }

    fn delete(&mut self) -> Vec<u8> {
        let (key, range_end) = self.key_range();
        let prev_kv = self.choices.one_in(3);
        DeleteRangeRequest { key: key.into(), range_end: range_end.into(), prev_kv }.encode_to_vec()
    }

    fn range(&mut self) -> Vec<u8> {
        let (key, range_end) = self.key_range();
        let revision = if self.choices.one_in(4) { self.old_revision() } else { 0 };
        RangeRequest { key: key.into(), range_end: range_end.into(), revision, ..Default::default() }
            .encode_to_vec()
    }

    fn compare(&mut self) -> Vec<u8> {
        let (key, range_end) = self.key_range();
        let operands = [None, Some(TargetUnion::Version(1)), Some(TargetUnion::Value("a".into()))];
        let compare = Compare {
            result: self.choices.among(&[0, 1, 2, 3, -7]),
            target: self.choices.among(&[0, 1, 2, 3, 4, 99]),
            key: key.into(),
            range_end: range_end.into(),
            target_union: self.choices.among(&operands),
        };
        self.with_unknown_fields(compare.encode_to_vec())
    }

    fn txn(&mut self, depth: u8) -> Vec<u8> {
        let mut txn = Vec::new();
        if self.choices.one_in(3) {
            wire::put_encoded(&mut txn, 1, &self.compare());
        }
        for (branch, ops) in [(2, 1 + self.choices.below(2)), (3, self.choices.below(2))] {
            for position in 0..ops {
                let (kind, request) = match self.choices.below(10) {
                    0..2 if depth > 0 || self.has_top_level_ranges => (1, self.range()),
                    2..6 if depth < 2 => (4, self.txn(depth + 1)),
                    6 => (3, self.delete()),
                    _ => (2, self.put(depth == 0 && position == 0)),
                };
                let mut op = Vec::new();
                wire::put_encoded(&mut op, kind, &self.with_unknown_fields(request));
                wire::put_encoded(&mut txn, branch, &self.with_unknown_fields(op));
            }
        }
        txn
    }

    fn deep_txn(&mut self) -> Vec<u8> {
        let mut txn = self.txn(2);
        for _ in 0..DEEP_TXN_LEVELS {
            txn = strings(&[(2, &strings(&[(4, &txn)]))]);
        }
        txn
    }

    fn key(&mut self) -> Vec<u8> {
        let path = self.choices.below(PATHS);
        format!("p{path}{}", self.choices.among(&["", "/a", "/b"])).into_bytes()
    }

    /// Often a single key, and sometimes a range that ends before it starts.
    fn key_range(&mut self) -> (Vec<u8>, Vec<u8>) {
        let key = self.key();
        let end = match self.choices.below(12) {
            0..7 => Vec::new(),
            7..9 => prefix_end(&key),
            9..11 => self.key(),
            _ => vec![0],
        };
        (key, end)
    }

    fn granted_range(&mut self) -> (Vec<u8>, Vec<u8>) {
        let path = format!("p{}", self.choices.below(PATHS)).into_bytes();
        match self.choices.below(16) {
            0..6 => (path, Vec::new()),
            6..13 => (path.clone(), prefix_end(&path)),
            13..15 => (path, self.key()),
            _ => (Vec::new(), vec![0]),
        }
    }

    fn lease(&mut self) -> i64 {
        1 + i64::from(self.choices.below(LEASES))
    }

    fn old_revision(&mut self) -> i64 {
        match self.choices.below(8) {
            0 => self.choices.among(&[-1, -2, i64::MIN, i64::MAX]),
            1 => self.revision + 5,
            _ => self.revision - i64::from(self.choices.below(60)),
        }
    }

    fn request(
        &mut self,
        method: &'static str,
        log_field: u32,
        encode: impl FnOnce(&mut Self) -> Vec<u8>,
    ) -> GeneratedRequest {
        let encoded = encode(self);
        GeneratedRequest { method, log_field, encoded: self.with_unknown_fields(encoded) }
    }

    fn with_unknown_fields(&mut self, mut message: Vec<u8>) -> Vec<u8> {
        match self.choices.below(60) {
            56..59 => message.extend(self.choices.among(&UNKNOWN_FIELDS)),
            // Groups in each other, deeper than prost skips them.
            59 => message.extend([b"\xd3\x05".repeat(150), b"\xd4\x05".repeat(150)].concat()),
            _ => {}
        }
        message
    }
}

/// A message whose fields all hold strings, bytes or encoded messages.
pub fn strings(fields: &[(u32, &[u8])]) -> Vec<u8> {
    let mut message = Vec::new();
    for (field, value) in fields {
        wire::put_bytes(&mut message, *field, value);
    }
    message
}
