//! The payload of a log entry. Decoding accepts every entry that any supported etcd can log.

use bytes::Bytes;
use prost::Message;
use prost::encoding::{DecodeContext, decode_key, skip_field};

use crate::authpb::UserAddOptions;
use crate::logpb::logged_request::{AdminRequest, StoreRequest};
use crate::logpb::{self, LoggedRequest, V2Request};
use crate::raftpb::{self, EntryType};
use crate::unknown_fields::KnownFields;
use crate::{
    Attributes, FormatError, LeaseId, MemberChange, MemberId, Nested, decode, go_json, nested_txn, v2store,
};

const LOGGED_REQUEST: &str = "logpb.LoggedRequest";
/// The stack for each level of nested messages. It is several times what the largest walk over a transaction
/// takes in a debug build. Pages of a stack that are never reached cost nothing.
const STACK_BYTES_PER_MESSAGE: usize = 8 << 10;

/// What a log entry asks the state machine to do.
#[derive(Clone, Debug, PartialEq)]
pub enum Payload {
    /// A new leader's first entry, or a membership change that Raft replaced with an empty entry.
    Empty,
    Request(LoggedRequest),
    V2(V2Request),
    MemberChange {
        request_id: u64,
        change: MemberChange,
    },
}

impl Payload {
    /// The lease that the entry revokes, if any. Entries of other kinds are not decoded, so this is cheap for
    /// them.
    pub fn revoked_lease(entry: &raftpb::Entry) -> Option<LeaseId> {
        const LEASE_REVOKE_FIELD: u32 = 9;
        let mut rest = entry.data();
        while !rest.is_empty() {
            match decode_key(&mut rest).ok()? {
                (LEASE_REVOKE_FIELD, _) => {
                    let Payload::Request(request) = Payload::decode(entry).ok()? else { return None };
                    let StoreRequest::LeaseRevoke(revoke) = request.store_request? else { return None };
                    return Some(LeaseId(revoke.id));
                }
                (field, kind) => skip_field(kind, field, &mut rest, DecodeContext::default()).ok()?,
            }
        }
        None
    }

    /// Decodes an entry. Keys and values in the result share the entry's bytes. A transaction that is nested
    /// deeper than retcd allows its own clients is an error here, and needs [`Payload::visit`].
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

    /// Calls `visit` with the payload of any entry that etcd can log.
    ///
    /// etcd nests transactions as deep as `--max-txn-ops` allows, and every walk over one recurses, as
    /// does dropping it. So for a very deep one, `visit` runs on a stack of its own that is large enough.
    pub fn visit<T: Send>(
        entry: &raftpb::Entry,
        visit: impl FnOnce(&Payload) -> T + Send,
    ) -> Result<T, FormatError> {
        let error = match Payload::decode(entry) {
            Ok(payload) => return Ok(visit(&payload)),
            Err(error) => error,
        };
        let is_deep = |known: &KnownFields| known.depth > nested_txn::DEPTH_MAX;
        let Some(known) = KnownFields::of(LOGGED_REQUEST, entry.data()).filter(is_deep) else {
            return Err(error);
        };
        let thread = std::thread::Builder::new().stack_size(known.depth * STACK_BYTES_PER_MESSAGE);
        let decode_and_visit = move || {
            let request = nested_txn::decode_to_any_depth(known.encoded)?;
            Ok(visit(&Payload::Request(request)))
        };
        std::thread::scope(|scope| {
            let visiting = thread.spawn_scoped(scope, decode_and_visit).map_err(|cause| {
                FormatError::new("a logged request", format_args!("no stack for its depth: {cause}"))
            })?;
            visiting.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }
}

fn decode_request(data: Bytes) -> Result<Payload, FormatError> {
    let error = match decode_logged(data.clone()) {
        Ok(payload) => return Ok(payload),
        Err(error) => error,
    };
    // A bare v2 request never parses as the other kind: its fields 5 and 7 have other wire types.
    if let Ok(request) = V2Request::decode(data.clone())
        && V2Request::METHODS.contains(&request.method())
    {
        return Ok(Payload::V2(request));
    }
    // The request may have unknown fields that Go accepts and prost does not.
    let known = KnownFields::of(LOGGED_REQUEST, &data).ok_or(error)?;
    decode_logged(known.encoded)
}

fn decode_logged(data: Bytes) -> Result<Payload, FormatError> {
    let Nested(request) = decode("a logged request", data)?;
    match request {
        LoggedRequest { store_request: Some(StoreRequest::V2(request)), .. } => Ok(Payload::V2(request)),
        request => Ok(Payload::Request(request)),
    }
}

impl UserAddOptions {
    /// Reads the options of a logged request or of a stored user. Bytes that do not parse give the default
    /// options.
    pub fn from_logged(encoded: Option<&Bytes>) -> UserAddOptions {
        let known = encoded.and_then(|encoded| KnownFields::of("authpb.UserAddOptions", encoded));
        known.and_then(|known| UserAddOptions::decode(known.encoded).ok()).unwrap_or_default()
    }
}

impl V2Request {
    const METHODS: [&str; 7] = ["PUT", "POST", "DELETE", "GET", "HEAD", "QGET", "SYNC"];

    /// The v2 form of a request that sets member attributes or the cluster version; `None` for others.
    pub fn from_admin(id: u64, request: &AdminRequest) -> Option<V2Request> {
        let (path, value) = match request {
            AdminRequest::ClusterVersionSet(set) => (v2store::VERSION_PATH.to_owned(), set.version.clone()),
            AdminRequest::MemberAttributesSet(set) => {
                let attributes = set.attributes.as_ref().map(Attributes::from).unwrap_or_default();
                (v2store::attributes_path(MemberId(set.member_id)), go_json::to_string(&attributes))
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
    pub fn to_admin(&self) -> Result<Option<AdminRequest>, FormatError> {
        let path = String::from_utf8_lossy(self.path());
        let is_conditional =
            self.prev_exist.is_some() || self.prev_index() > 0 || !self.prev_value().is_empty();
        if self.method() != "PUT" || is_conditional {
            return Ok(None);
        }
        if path == v2store::VERSION_PATH {
            let version = String::from_utf8_lossy(self.value()).into_owned();
            return Ok(Some(AdminRequest::ClusterVersionSet(logpb::SetVersion { version })));
        }
        let Some(member) = v2store::member_of_attributes_path(&path) else { return Ok(None) };
        let attributes = match go_json::parse::<Attributes>("a member's attributes", self.value()) {
            Ok(attributes) => Some(attributes.into()),
            Err(error) if path == v2store::attributes_path(member) => return Err(error),
            // A v2 client has written this path. etcd crashes on it, while retcd treats it as an ordinary
            // key.
            Err(_) => return Ok(None),
        };
        Ok(Some(AdminRequest::MemberAttributesSet(logpb::SetMemberAttributes {
            member_id: member.0,
            attributes,
        })))
    }

    /// Whether applying it can change v2 keys. `SYNC` expires them.
    pub fn is_write(&self) -> bool {
        matches!(self.method(), "PUT" | "POST" | "DELETE" | "SYNC")
    }
}
