//! Turning a request into the bytes of a log entry.
//!
//! An entry is always encoded anew from the validated request, in the dialect of the cluster's version. A client's
//! bytes are never logged as they came, because protobuf libraries disagree on odd encodings and members would
//! diverge.

use bytes::Bytes;
use prost::Message;
use retcd_formats::logpb::logged_request::{AdminRequest, StoreRequest};
use retcd_formats::logpb::{LoggedRequest, RequestHeader, V2Request};
use retcd_formats::raftpb::EntryType;
use retcd_formats::{MemberChange, Refusal};

use crate::{Caller, ROOT, SharedState, WriteRequest};

/// A request for the log, of either kind. [`WriteRequest`] is its borrowed form.
#[derive(Clone)]
pub enum LoggedChange {
    Store(StoreRequest),
    Admin(AdminRequest),
}

/// An entry that has no index yet.
#[derive(Clone)]
pub struct Proposal {
    /// The request id inside `data`, under which the outcome is reported.
    pub id: u64,
    pub kind: EntryType,
    pub data: Bytes,
}

impl LoggedChange {
    pub fn as_write(&self) -> WriteRequest<'_> {
        match self {
            LoggedChange::Store(request) => WriteRequest::Store(request),
            LoggedChange::Admin(request) => WriteRequest::Admin(request),
        }
    }
}

impl Proposal {
    pub fn new(shared: &SharedState, change: LoggedChange, caller: Caller<'_>) -> Proposal {
        let id = shared.request_ids.next();
        let version = shared.state().cluster.effective_version();
        let username = caller.name.to_vec().into();
        let header = Some(RequestHeader { id, username, auth_revision: caller.auth_revision });
        let encode = |store, admin| {
            version.dialect().encode_request(&LoggedRequest {
                id: 0,
                store_request: store,
                header,
                admin_request: admin,
            })
        };
        let data = match change {
            LoggedChange::Store(request) => encode(Some(request), None),
            // etcd 3.4 logs the requests that concern the cluster as writes to its v2 store.
            LoggedChange::Admin(request) => match V2Request::from_admin(id, &request) {
                Some(v2) if !version.logs_cluster_requests() => v2.encode_to_vec(),
                _ => encode(None, Some(request)),
            },
        };
        Proposal { id, kind: EntryType::EntryNormal, data: data.into() }
    }

    /// A change that the member makes unasked.
    pub fn of_root(shared: &SharedState, change: LoggedChange) -> Proposal {
        Proposal::new(shared, change, root(shared))
    }

    /// A change that a leader makes unasked. None is made under a CORRUPT alarm, since etcd 3.5 members may then
    /// differ on whether they apply it.
    pub(crate) fn of_leader(shared: &SharedState, change: LoggedChange) -> Result<Proposal, Refusal> {
        match shared.state().admit(change.as_write(), root(shared)) {
            Err(retcd_mvcc::Error::Refused(Refusal::Corrupt)) => Err(Refusal::Corrupt),
            _ => Ok(Proposal::of_root(shared, change)),
        }
    }

    /// Its answer is a `MemberListResponse`.
    pub fn of_member_change(shared: &SharedState, change: &MemberChange) -> Proposal {
        let id = shared.request_ids.next();
        let dialect = shared.state().cluster.effective_version().dialect();
        let data = change.to_conf_change(id, dialect).encode_to_vec();
        Proposal { id, kind: EntryType::EntryConfChange, data: data.into() }
    }
}

/// The caller in whose name the member acts unasked. With auth off, etcd logs no name.
fn root(shared: &SharedState) -> Caller<'static> {
    let auth = &shared.state().auth;
    if auth.is_enabled() {
        Caller { name: ROOT.as_bytes(), auth_revision: auth.revision() }
    } else {
        Caller::default()
    }
}
