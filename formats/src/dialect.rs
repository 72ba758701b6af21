//! The two dialects of protobuf in which etcd encodes its log.

use bytes::Bytes;
use prost::Message;

use crate::etcdserverpb::request_op::Request;
use crate::etcdserverpb::{Compare, TxnRequest};
use crate::logpb::LoggedRequest;
use crate::logpb::logged_request::StoreRequest;
use crate::nested_txn::{COMPARE_FIELD, FAILURE_FIELD, LOGGED_TXN_FIELD, NESTED_TXN_FIELD, SUCCESS_FIELD};
use crate::raftpb::{self, EntryType};
use crate::{LogIndex, Term, wire};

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

    pub fn entry(self, kind: EntryType, term: Term, index: LogIndex, data: Bytes) -> raftpb::Entry {
        let data = (!data.is_empty()).then_some(data);
        raftpb::Entry { r#type: self.field(kind.into()), term: Some(term.0), index: Some(index.0), data }
    }

    /// The dialect of the member that encoded this entry, as far as the entry shows it.
    pub fn of(entry: &raftpb::Entry) -> Dialect {
        let omits_id = || raftpb::ConfChange::decode(entry.data()).is_ok_and(|change| change.id.is_none());
        let omits_zero =
            entry.r#type.is_none() || (entry.r#type() == EntryType::EntryConfChange && omits_id());
        if omits_zero { Dialect::Google } else { Dialect::Gogo }
    }

    pub fn encode_request(self, request: &LoggedRequest) -> Vec<u8> {
        match &request.store_request {
            Some(StoreRequest::Txn(txn)) if self == Dialect::Google && compares_a_range(txn) => {
                let mut out = Vec::with_capacity(request.encoded_len());
                wire::put_nested(&mut out, LOGGED_TXN_FIELD, |out| encode_txn_oneof_last(txn, out));
                let header_only = LoggedRequest { header: request.header.clone(), ..Default::default() };
                out.extend(header_only.encode_to_vec());
                out
            }
            _ => request.encode_to_vec(),
        }
    }
}

/// Whether the transaction, or one nested in it, compares a range. Only then do the dialects encode it
/// differently, because `Compare.range_end` is the only field that comes after a oneof.
fn compares_a_range(txn: &TxnRequest) -> bool {
    let mut ops = txn.success.iter().chain(&txn.failure);
    txn.compare.iter().any(|compare| !compare.range_end.is_empty())
        || ops.any(|op| matches!(&op.request, Some(Request::RequestTxn(nested)) if compares_a_range(nested)))
}

fn encode_txn_oneof_last(txn: &TxnRequest, out: &mut Vec<u8>) {
    for compare in &txn.compare {
        let plain = Compare { target_union: None, ..compare.clone() };
        let oneof = Compare { target_union: compare.target_union.clone(), ..Compare::default() };
        wire::put_encoded(out, COMPARE_FIELD, &[plain.encode_to_vec(), oneof.encode_to_vec()].concat());
    }
    for (field, ops) in [(SUCCESS_FIELD, &txn.success), (FAILURE_FIELD, &txn.failure)] {
        for op in ops {
            wire::put_nested(out, field, |out| match &op.request {
                Some(Request::RequestTxn(nested)) => {
                    wire::put_nested(out, NESTED_TXN_FIELD, |out| encode_txn_oneof_last(nested, out))
                }
                _ => out.extend(op.encode_to_vec()),
            });
        }
    }
}
