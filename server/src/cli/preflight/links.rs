//! Whether the other members would find this one at the peer URLs that the cluster has for it.
//!
//! A member that listens elsewhere still serves, since it can call the others. But none can call it: it
//! gets no snapshot, and if it leads, no lease can be renewed through them.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::time::Duration;

use retcd_config::{MemberConfig, Url};
use retcd_formats::Member;
use tokio::net::{TcpStream, UnixStream};
use tokio::time::timeout;

use super::PreflightReport;

const TOPIC: &str = "links";
const NETWORK_TIMEOUT: Duration = Duration::from_secs(2);

/// What can be seen of the server that is to be replaced.
#[derive(Clone, Copy)]
pub struct Presence {
    /// Whether it answers at a peer URL that the cluster has for it.
    pub answers: bool,
    /// Whether it accepts connections at one of `--listen-peer-urls`.
    pub listens: bool,
}

impl Presence {
    pub async fn find(config: &MemberConfig, answers: bool) -> Presence {
        for url in &config.listen_peer_urls {
            if accepts_connections(url).await {
                return Presence { answers, listens: true };
            }
        }
        Presence { answers, listens: false }
    }

    pub fn is_running(self) -> bool {
        self.answers || self.listens
    }
}

pub async fn check(
    own: &Member,
    is_alone: bool,
    presence: Presence,
    config: &MemberConfig,
    report: &mut PreflightReport,
) {
    let mut is_listened_on = false;
    let mut is_of_this_machine = false;
    for url in own.peer_urls.iter().filter_map(|text| text.parse::<Url>().ok()) {
        let addresses = resolve(&url).await;
        is_of_this_machine |= url.is_unix() || addresses.iter().any(is_local);
        for listened in &config.listen_peer_urls {
            is_listened_on |= covers(listened, &url, &addresses).await;
        }
    }
    let known = own.peer_urls.join(",");
    let known = known.escape_debug();
    let listened = Vec::from_iter(config.listen_peer_urls.iter().map(Url::as_str)).join(",");
    let (finding, is_certain) = match (presence.answers, presence.listens) {
        (true, _) if is_listened_on => return report.pass(TOPIC, format_args!("it answers at {known}")),
        (false, false) if is_listened_on => {
            return report.pass(TOPIC, format_args!("it would listen at {known}, where the cluster has it"));
        }
        (true, true) => {
            return report.pass(TOPIC, format_args!("it listens on {listened}, and answers at {known}"));
        }
        (true, false) => {
            (format!("the running member answers there, but retcd would listen on {listened}"), true)
        }
        (false, true) => (format!("it does not answer there, though it is listening on {listened}"), true),
        // A port of another machine may be forwarded to this one.
        (false, false) => (format!("retcd would listen on {listened}"), is_of_this_machine),
    };
    let finding = format!(
        "the cluster has this member at {known}, and {finding}. Correct --listen-peer-urls or, if the member has \
         moved, run `retcdctl member update {} --peer-urls URL`",
        own.id
    );
    if is_certain && !is_alone {
        report.fail(TOPIC, finding);
    } else {
        report.warn(TOPIC, finding);
    }
}

/// Whether a listener on `listened` receives the connections to `url`, which resolves to `addresses`.
async fn covers(listened: &Url, url: &Url, addresses: &[SocketAddr]) -> bool {
    if listened.scheme() != url.scheme() {
        return false;
    }
    if listened.is_unix() {
        return listened.unix_path() == url.unix_path();
    }
    if listened.port() != url.port() {
        return false;
    }
    let bound = resolve(listened).await;
    listened.host().is_empty()
        || bound.iter().any(|bound| bound.ip().is_unspecified() || addresses.contains(bound))
}

async fn accepts_connections(url: &Url) -> bool {
    if url.is_unix() {
        return UnixStream::connect(url.unix_path()).await.is_ok();
    }
    let mut addresses = resolve(url).await;
    for address in &mut addresses {
        match address.ip() {
            IpAddr::V4(Ipv4Addr::UNSPECIFIED) => address.set_ip(Ipv4Addr::LOCALHOST.into()),
            IpAddr::V6(Ipv6Addr::UNSPECIFIED) => address.set_ip(Ipv6Addr::LOCALHOST.into()),
            _ => {}
        }
    }
    matches!(timeout(NETWORK_TIMEOUT, TcpStream::connect(&addresses[..])).await, Ok(Ok(_)))
}

async fn resolve(url: &Url) -> Vec<SocketAddr> {
    if url.is_unix() {
        return Vec::new();
    }
    match timeout(NETWORK_TIMEOUT, tokio::net::lookup_host((url.host(), url.port()))).await {
        Ok(Ok(addresses)) => addresses.collect(),
        _ => Vec::new(),
    }
}

fn is_local(address: &SocketAddr) -> bool {
    UdpSocket::bind((address.ip(), 0)).is_ok()
}
