//! etcd's messages and stored records, as codecs that do no I/O. Internal to retcd.
//!
//! The `*pb` modules are generated from `proto/`. The others hold what protobuf does not cover: the
//! rows of the `key` bucket, Go's JSON, ids, hashes, and what differs between etcd versions.
//!
//! ```
//! use retcd_formats::{KeyValueRef, Revision, RowKey, RowRevision};
//!
//! let key = RowKey { revision: RowRevision { main: Revision(2), sub: 0 }, tombstone: false };
//! assert_eq!(&*key.encode(), b"\0\0\0\0\0\0\0\x02_\0\0\0\0\0\0\0\0");
//! let row = KeyValueRef::parse(b"\x0a\x01k\x10\x02\x18\x02\x20\x01\x2a\x01v")?;
//! assert_eq!((row.key, row.value, row.version), (&b"k"[..], &b"v"[..], 1));
//! # Ok::<(), retcd_formats::FormatError>(())
//! ```

pub mod go_json;
pub mod hash;
pub mod schema;
pub mod v2store;
pub mod wire;

mod dialect;
mod grpc_method;
mod ids;
mod key_range;
mod member;
mod nested_txn;
mod payload;
mod raft_accessors;
mod refusal;
mod release;
mod revision;
mod row;
mod txn_size;
mod unknown_fields;
mod version;

pub use dialect::Dialect;
pub use grpc_method::{GrpcMethod, StreamingKind};
pub use ids::{ClusterId, LeaseId, LogIndex, MemberId, RequestIds, Term};
pub use key_range::{KeyRange, prefix_end};
pub use member::{Attributes, DowngradeState, Member, MemberChange, Membership};
pub use nested_txn::Nested;
pub use payload::Payload;
pub use refusal::{GrpcCode, Refusal};
pub use release::{ApplyRules, Program, Release};
pub use revision::Revision;
pub use row::{KeyValueRef, RowKey, RowRevision};
pub use txn_size::TxnSize;
pub use version::{EtcdVersion, Version};

macro_rules! generated {
    ($($package:ident),*) => {$(
        pub mod $package {
            include!(concat!(env!("OUT_DIR"), "/", stringify!($package), ".rs"));
        }
    )*};
}
generated!(authpb, etcdserverpb, leasepb, logpb, mvccpb, raftpb, snappb, v3electionpb, v3lockpb, walpb);

/// The encoded `FileDescriptorSet` of every message and service, for reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// Bytes that do not parse as what was expected. The caller knows where they came from, and adds that.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{what} is malformed: {cause}")]
pub struct FormatError {
    what: &'static str,
    cause: String,
}

impl FormatError {
    pub fn new(what: &'static str, cause: impl ToString) -> FormatError {
        FormatError { what, cause: cause.to_string() }
    }
}

/// Decodes a protobuf message, naming it as `what` if that fails.
pub fn decode<M: prost::Message + Default>(
    what: &'static str,
    bytes: impl bytes::Buf,
) -> Result<M, FormatError> {
    M::decode(bytes).map_err(|cause| FormatError::new(what, cause))
}
