//! What a log entry carries, and the two ways etcd encodes it.

use bytes::Bytes;
use prost::Message;
use prost::encoding::{DecodeContext, decode_key, skip_field};

use crate::etcdserverpb::request_op::Request;
use crate::etcdserverpb::{Compare, TxnRequest};
use crate::logpb::logged_request::{Admin, Store};
use crate::logpb::{self, LoggedRequest, V2Request};
use crate::raftpb::{self, EntryType};
use crate::{
    Attributes, FormatError, LeaseId, MemberChange, MemberId, Nested, decode, go_json, v2store, wire,
};

/// etcd's protobuf library: gogo up to 3.6, Google's since. Each reads what the other writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    /// Writes every proto2 scalar, and all fields in order of their numbers.
    Gogo,
    /// Leaves out proto2 scalars that were never set, and writes a oneof after the other fields.
    Google,
}

impl Dialect {
    /// A proto2 field that etcd sets only when it is not zero.
    pub fn field<T: Default + PartialEq>(self, value: T) -> Option<T> {
        (self == Dialect::Gogo || value != T::default()).then_some(value)
    }

    pub fn entry(self, kind: EntryType, term: u64, index: u64, data: Bytes) -> raftpb::Entry {
        let data = (!data.is_empty()).then_some(data);
        raftpb::Entry { r#type: self.field(kind.into()), term: Some(term), index: Some(index), data }
    }

    /// The dialect of whoever made this entry, as far as it shows.
    pub fn of(entry: &raftpb::Entry) -> Dialect {
        let omits_id = || raftpb::ConfChange::decode(entry.data()).is_ok_and(|change| change.id.is_none());
        let omits_zero = entry.r#type.is_none() || entry.r#type() == EntryType::EntryConfChange && omits_id();
        if omits_zero { Dialect::Google } else { Dialect::Gogo }
    }

    pub fn encode_request(self, request: &LoggedRequest) -> Vec<u8> {
        match &request.store {
            Some(Store::Txn(txn)) if self == Dialect::Google && compares_a_range(txn) => {
                let mut out = Vec::with_capacity(request.encoded_len());
                wire::put_nested(&mut out, 6, |out| encode_txn_oneof_last(txn, out));
                out.extend(
                    LoggedRequest { header: request.header.clone(), ..Default::default() }.encode_to_vec(),
                );
                out
            }
            _ => request.encode_to_vec(),
        }
    }
}

/// `Compare.range_end` is the only field that comes after a oneof.
fn compares_a_range(txn: &TxnRequest) -> bool {
    let mut ops = txn.success.iter().chain(&txn.failure);
    txn.compare.iter().any(|compare| !compare.range_end.is_empty())
        || ops.any(|op| matches!(&op.request, Some(Request::RequestTxn(nested)) if compares_a_range(nested)))
}

fn encode_txn_oneof_last(txn: &TxnRequest, out: &mut Vec<u8>) {
    for compare in &txn.compare {
        let plain = Compare { target_union: None, ..compare.clone() };
        let oneof = Compare { target_union: compare.target_union.clone(), ..Compare::default() };
        wire::put_encoded(out, 1, &[plain.encode_to_vec(), oneof.encode_to_vec()].concat());
    }
    for (field, ops) in [(2, &txn.success), (3, &txn.failure)] {
        for op in ops {
            wire::put_nested(out, field, |out| match &op.request {
                Some(Request::RequestTxn(nested)) => {
                    wire::put_nested(out, 4, |out| encode_txn_oneof_last(nested, out))
                }
                _ => out.extend(op.encode_to_vec()),
            });
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Payload {
    /// A new leader's first entry, or a membership change that Raft set aside.
    Empty,
    Request(LoggedRequest),
    V2(V2Request),
    MemberChange {
        request_id: u64,
        change: MemberChange,
    },
}

impl Payload {
    /// Other entries are not decoded, so this costs them next to nothing.
    pub fn revoked_lease(entry: &raftpb::Entry) -> Option<LeaseId> {
        const LEASE_REVOKE_FIELD: u32 = 9;
        let mut rest = entry.data();
        while !rest.is_empty() {
            match decode_key(&mut rest).ok()? {
                (LEASE_REVOKE_FIELD, _) => {
                    let Payload::Request(request) = Payload::decode(entry).ok()? else { return None };
                    let Store::LeaseRevoke(revoke) = request.store? else { return None };
                    return Some(LeaseId(revoke.id));
                }
                (field, kind) => skip_field(kind, field, &mut rest, DecodeContext::default()).ok()?,
            }
        }
        None
    }

    /// Keys and values in the result share the entry's bytes.
    pub fn decode(entry: &raftpb::Entry) -> Result<Payload, FormatError> {
        let data = entry.data.clone().unwrap_or_default();
        match EntryType::try_from(entry.r#type.unwrap_or(0)) {
            Ok(EntryType::EntryNormal) if data.is_empty() => Ok(Payload::Empty),
            Ok(EntryType::EntryNormal) => decode_request(data),
            Ok(EntryType::EntryConfChange) => {
                let change: raftpb::ConfChange = decode("a membership change", data)?;
                Ok(Payload::MemberChange { request_id: change.id(), change: MemberChange::parse(&change)? })
            }
            _ => Err(FormatError::new(
                "a log entry",
                format_args!("etcd never writes type {}", entry.r#type.unwrap_or(0)),
            )),
        }
    }
}

fn decode_request(data: Bytes) -> Result<Payload, FormatError> {
    match decode("a logged request", data.clone()).map(|Nested(request)| request) {
        Ok(LoggedRequest { store: Some(Store::V2(request)), .. }) => Ok(Payload::V2(request)),
        Ok(request) => Ok(Payload::Request(request)),
        // A bare v2 request never parses as the other kind: its fields 5 and 7 have other wire types.
        Err(error) => match V2Request::decode(data) {
            Ok(request) if V2Request::METHODS.contains(&request.method()) => Ok(Payload::V2(request)),
            _ => Err(error),
        },
    }
}

impl V2Request {
    const METHODS: [&str; 7] = ["PUT", "POST", "DELETE", "GET", "HEAD", "QGET", "SYNC"];

    /// The v2 form of a request that sets member attributes or the cluster version; `None` for others.
    pub fn from_admin(id: u64, request: &Admin) -> Option<V2Request> {
        let (path, value) = match request {
            Admin::ClusterVersionSet(set) => (v2store::VERSION_PATH.to_owned(), set.version.clone()),
            Admin::MemberAttributesSet(set) => {
                let logpb::MemberAttributes { name, client_urls } =
                    set.attributes.clone().unwrap_or_default();
                (
                    v2store::attributes_path(MemberId(set.member_id)),
                    go_json::to_string(&Attributes { name, client_urls }),
                )
            }
            _ => return None,
        };
        Some(V2Request {
            id: Some(id),
            method: Some("PUT".to_owned()),
            path: Some(path.into()),
            value: Some(value.into()),
            dir: Some(false),
            prev_value: Some(Bytes::new()),
            prev_index: Some(0),
            prev_exist: None,
            expiration: Some(0),
            wait: Some(false),
            since: Some(0),
            recursive: Some(false),
            sorted: Some(false),
            quorum: Some(false),
            time: Some(0),
            stream: Some(false),
            refresh: None,
        })
    }

    /// The inverse of [`V2Request::from_admin`].
    pub fn to_admin(&self) -> Result<Option<Admin>, FormatError> {
        let path = String::from_utf8_lossy(self.path());
        if self.method() != "PUT" {
            return Ok(None);
        }
        if path == v2store::VERSION_PATH {
            let version = String::from_utf8_lossy(self.value()).into_owned();
            return Ok(Some(Admin::ClusterVersionSet(logpb::SetVersion { version })));
        }
        let Some(member) = v2store::member_of_attributes_path(&path) else { return Ok(None) };
        let Attributes { name, client_urls } = go_json::parse("a member's attributes", self.value())?;
        let attributes = Some(logpb::MemberAttributes { name, client_urls });
        Ok(Some(Admin::MemberAttributesSet(logpb::SetMemberAttributes { member_id: member.0, attributes })))
    }

    /// Whether applying it would change v2 keys. `SYNC` only expires them, by their stored deadlines.
    pub fn is_write(&self) -> bool {
        matches!(self.method(), "PUT" | "POST" | "DELETE")
    }
}
