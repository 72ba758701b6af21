//! This member as its peers see it: the headers it sends, and its checks of theirs.

use std::path::Path;
use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue, Method, Request};
use retcd_formats::raftpb::{Message, Snapshot};
use retcd_formats::{ClusterId, EtcdVersion, MemberId, Program, Version};
use retcd_net::{Body, HttpClient};
use retcd_snap::SnapDir;

pub const CLUSTER_ID: HeaderName = HeaderName::from_static("x-etcd-cluster-id");
/// A retcd member announces a version of etcd. This header, which etcd ignores, says that it is retcd.
pub(crate) const RETCD_VERSION: HeaderName = HeaderName::from_static("x-retcd-version");
pub(crate) const SERVER_FROM: HeaderName = HeaderName::from_static("x-server-from");
pub(crate) const SERVER_VERSION: HeaderName = HeaderName::from_static("x-server-version");
pub(crate) const PEER_URLS: HeaderName = HeaderName::from_static("x-peerurls");
pub(crate) const RAFT_TO: HeaderName = HeaderName::from_static("x-raft-to");
const MIN_CLUSTER_VERSION: HeaderName = HeaderName::from_static("x-min-cluster-version");

const OLDEST_PEER: Version = Version { major: 3, minor: 0 };
/// etcd recognises this refusal and the next by their text, so neither may be reworded.
pub const WRONG_CLUSTER: &str = "cluster ID mismatch";
const WRONG_VERSION: &str = "incompatible version";

/// The member that a transport works for. Only [`TransportHost::check_snapshot`] may block.
pub trait TransportHost: Send + Sync + 'static {
    fn announced_version(&self) -> EtcdVersion;
    fn is_removed(&self, member: MemberId) -> bool;
    fn receive(&self, messages: Vec<Message>);
    /// Reports what a peer runs, when a stream from it has opened. This comes before any of the stream's
    /// messages.
    fn report_program(&self, member: MemberId, program: Program);
    /// Reports that a stream from a peer has ended.
    fn report_disconnection(&self, member: MemberId);
    fn report_unreachable(&self, member: MemberId);
    fn report_snapshot(&self, to: MemberId, arrived: bool);
    /// Reports that, according to a peer, this member has been removed from the cluster.
    fn report_own_removal(&self);
    /// Checks that the snapshot could be installed with the db that came with it.
    fn check_snapshot(&self, snapshot: &Snapshot, db: &Path) -> Result<(), String>;
}

/// The local member's identity, and what all its links share.
pub struct LocalPeer {
    pub cluster: ClusterId,
    pub member: MemberId,
    pub peer_urls: Vec<String>,
    pub host: Box<dyn TransportHost>,
    pub client: HttpClient,
    pub snaps: SnapDir,
    /// A peer that sends nothing for this long is taken for gone.
    pub read_timeout: Duration,
}

impl LocalPeer {
    /// A request to a peer, with the headers that identify this member.
    pub(crate) fn request(&self, method: Method, path: &str, body: Body) -> Request<Body> {
        let mut request = Request::new(body);
        *request.method_mut() = method;
        *request.uri_mut() = path.parse().expect("our paths are valid");
        let headers = request.headers_mut();
        self.add_identity_headers(headers);
        headers.insert(SERVER_FROM, value(self.member));
        headers.insert(MIN_CLUSTER_VERSION, value(OLDEST_PEER));
        if let Ok(urls) = HeaderValue::try_from(self.peer_urls.join(",")) {
            headers.insert(PEER_URLS, urls);
        }
        request
    }

    /// Adds the cluster id and the version. Without the version, etcd silently discards a stream.
    pub(crate) fn add_identity_headers(&self, headers: &mut HeaderMap) {
        headers.insert(CLUSTER_ID, value(self.cluster));
        headers.insert(SERVER_VERSION, HeaderValue::from_static(self.host.announced_version().announced()));
        mark_as_retcd(headers);
    }

    /// Returns the reason to refuse a peer's request, if its version or its cluster id does not fit.
    pub(crate) fn refusal_reason(&self, headers: &HeaderMap) -> Option<&'static str> {
        let version = |name| text(headers, name).parse::<Version>().ok();
        let is_compatible = version(SERVER_VERSION).is_some_and(|theirs| theirs >= OLDEST_PEER)
            && version(MIN_CLUSTER_VERSION)
                .is_none_or(|oldest| oldest <= self.host.announced_version().version());
        if !is_compatible {
            return Some(WRONG_VERSION);
        }
        if text(headers, CLUSTER_ID) != self.cluster.to_string() {
            return Some(WRONG_CLUSTER);
        }
        None
    }
}

pub fn mark_as_retcd(headers: &mut HeaderMap) {
    headers.insert(RETCD_VERSION, HeaderValue::from_static(env!("CARGO_PKG_VERSION")));
}

/// What the sender of these headers runs, if they say so.
pub(crate) fn program_of(headers: &HeaderMap) -> Option<Program> {
    if headers.contains_key(RETCD_VERSION) {
        return Some(Program::Retcd);
    }
    text(headers, SERVER_VERSION).parse().ok().map(Program::Etcd)
}

/// A header's value, or an empty string if it is missing or not ASCII.
pub(crate) fn text(headers: &HeaderMap, name: HeaderName) -> &str {
    headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

pub(crate) fn value(id_or_version: impl ToString) -> HeaderValue {
    id_or_version.to_string().try_into().expect("ids and versions are ASCII")
}
