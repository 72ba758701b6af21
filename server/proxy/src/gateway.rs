//! The TCP gateway, which gives clients one fixed address for a cluster whose members move. Each connection
//! is forwarded unread to a member that is chosen by SRV priority and weight. If a member cannot be reached,
//! the next one is tried.

use std::io::{self, Error};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use clap::Args;
use parking_lot::Mutex;
use retcd_config::{Url, clean_list, parse_duration};
use retcd_dns::SrvRecord;
use retcd_tls::{Connector, DialOptions};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{Instant, timeout};

use crate::srv::SrvFlags;
use crate::values::{UnlessEmpty, unless_empty, without_path};

const DIAL_TIMEOUT: Duration = Duration::from_secs(3);
/// The pause after a failed `accept`. If the process is out of file descriptors, retrying at once would spin.
const ACCEPT_PAUSE: Duration = Duration::from_millis(200);

/// Passes each TCP connection on to a live member. It never ends TLS
#[derive(Args)]
pub struct Gateway {
    /// The members, each with its port
    #[arg(long, default_value = "127.0.0.1:2379", value_delimiter = ',', value_name = "HOST:PORT,...")]
    endpoints: Vec<String>,
    /// Where to listen
    #[arg(long, default_value = "127.0.0.1:23790", value_name = "HOST:PORT")]
    listen_addr: String,
    /// How long a member that refused a connection is passed over, while others take them
    #[arg(long, default_value = "1m0s", value_parser = parse_duration, value_name = "TIME")]
    retry_delay: Duration,
    #[command(flatten)]
    srv: SrvFlags,
    /// The authorities by which to vet the members that DNS names
    #[arg(long, default_value = "", value_parser = unless_empty::<PathBuf>, value_name = "FILE", hide_default_value = true)]
    trusted_ca_file: UnlessEmpty<PathBuf>,
}

/// A member that connections can be forwarded to.
struct Upstream {
    target: SrvRecord,
    /// The state of the smooth weighted round robin. It grows by the weight at each turn, and falls when this
    /// member is chosen.
    credit: i64,
    /// After a failed dial, other members are preferred until this time.
    avoided_until: Option<Instant>,
}

impl Gateway {
    /// Serves until the future is dropped. Calls `on_ready` once the port is open.
    pub async fn run(self, on_ready: impl FnOnce()) -> io::Result<()> {
        let targets = match self.srv.targets().await? {
            Some(targets) => self.verified(targets).await?,
            None => self.listed_targets()?,
        };
        let address = match self.listen_addr.strip_prefix(':') {
            Some(port) => format!("0.0.0.0:{port}"),
            None => self.listen_addr.clone(),
        };
        let listener = TcpListener::bind(&address)
            .await
            .map_err(|cause| Error::other(format!("cannot listen on {address}: {cause}")))?;
        refuse_own_address(&targets, listener.local_addr()?).await?;
        tracing::info!(address, endpoints = ?Vec::from_iter(targets.iter().map(SrvRecord::url)), "ready to proxy client requests");
        on_ready();

        let members = targets.into_iter().map(|target| Upstream { target, credit: 0, avoided_until: None });
        let members = Arc::new(Mutex::new(Vec::from_iter(members)));
        loop {
            match listener.accept().await {
                Ok((client, _)) => {
                    tokio::spawn(forward(client, Arc::clone(&members), self.retry_delay));
                }
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection; raise the limit on open files if that is the cause");
                    tokio::time::sleep(ACCEPT_PAUSE).await;
                }
            }
        }
    }

    fn listed_targets(&self) -> io::Result<Vec<SrvRecord>> {
        if self.trusted_ca_file.is_some() {
            tracing::warn!(
                "--trusted-ca-file has no effect without --discovery-srv: the gateway never ends TLS"
            );
        }
        let endpoints = clean_list(&self.endpoints);
        if endpoints.is_empty() {
            return Err(Error::other("no endpoints found; give --endpoints or --discovery-srv"));
        }
        endpoints.iter().map(|endpoint| parse(endpoint)).collect()
    }

    /// Keeps the targets whose certificate is valid for the SRV domain, because DNS answers can be forged.
    async fn verified(&self, targets: Vec<SrvRecord>) -> io::Result<Vec<SrvRecord>> {
        let Some(domain) = self.srv.discovery_srv.as_deref().filter(|_| !self.srv.insecure_discovery) else {
            return Ok(targets);
        };
        let dialing = DialOptions { ca_file: self.trusted_ca_file.clone(), ..DialOptions::default() };
        let tls = Connector::new(&dialing)?;
        let mut verified = Vec::new();
        for target in targets {
            let handshake = async {
                io::Result::Ok(tls.connect(dial(&target).await?, domain.trim_end_matches('.')).await?)
            };
            match timeout(2 * DIAL_TIMEOUT, handshake).await.unwrap_or_else(|late| Err(late.into())) {
                Ok(_) => verified.push(target),
                Err(error) => {
                    tracing::warn!(url = target.url(), %error, "ignoring an endpoint that cannot be vetted")
                }
            }
        }
        if verified.is_empty() {
            return Err(Error::other(format!(
                "no member shows a trusted certificate for {domain}; check --trusted-ca-file"
            )));
        }
        Ok(verified)
    }
}

/// Fails if a target is the gateway's own address, since the gateway would forward connections to itself.
async fn refuse_own_address(targets: &[SrvRecord], own: SocketAddr) -> io::Result<()> {
    for SrvRecord { host, port, .. } in targets.iter().filter(|target| target.port == own.port()) {
        let mut addresses = tokio::net::lookup_host((&**host, *port)).await.into_iter().flatten();
        if addresses.any(|other| other == own || own.ip().is_unspecified() && other.ip().is_loopback()) {
            return Err(Error::other(format!(
                "the endpoint {host}:{port} is this gateway itself; remove it"
            )));
        }
    }
    Ok(())
}

/// Connects a client to a member and copies bytes both ways. Each member is tried at most once.
async fn forward(
    mut client: TcpStream,
    members: Arc<Mutex<Vec<Upstream>>>,
    retry_delay: Duration,
) -> io::Result<()> {
    let mut tried = Vec::new();
    loop {
        let Some((number, target)) = choose(&mut members.lock(), &tried) else { return Ok(()) };
        let dialed = dial(&target).await;
        members.lock()[number].avoided_until =
            if dialed.is_err() { Instant::now().checked_add(retry_delay) } else { None };
        match dialed {
            Ok(mut member) => {
                client.set_nodelay(true)?;
                member.set_nodelay(true)?;
                return tokio::io::copy_bidirectional(&mut client, &mut member).await.map(drop);
            }
            Err(error) => tracing::warn!(url = target.url(), %error, "deactivated endpoint"),
        }
        tried.push(number);
    }
}

/// Chooses by weight among the untried members of the best priority, and returns the choice with its
/// position. A member that failed recently is chosen only if no other is left.
fn choose(members: &mut [Upstream], tried: &[usize]) -> Option<(usize, SrvRecord)> {
    let now = Instant::now();
    let rank =
        |member: &Upstream| (member.avoided_until.is_some_and(|until| now < until), member.target.priority);
    let untried = members.iter_mut().enumerate().filter(|(number, _)| !tried.contains(number));
    let mut candidates = Vec::from_iter(untried);
    let best = candidates.iter().map(|(_, member)| rank(member)).min()?;
    candidates.retain(|(_, member)| rank(member) == best);
    let mut total = 0;
    for (_, member) in &mut candidates {
        let weight = i64::from(member.target.weight.max(1));
        member.credit += weight;
        total += weight;
    }
    let (number, member) = candidates.into_iter().rev().max_by_key(|(_, member)| member.credit)?;
    member.credit -= total;
    Some((number, member.target.clone()))
}

async fn dial(target: &SrvRecord) -> io::Result<TcpStream> {
    timeout(DIAL_TIMEOUT, retcd_dns::connect(&target.host, target.port)).await?
}

fn parse(endpoint: &str) -> io::Result<SrvRecord> {
    let place = without_path(endpoint);
    let url = if place.contains("://") { place.parse() } else { format!("http://{place}").parse() };
    let url: Url = url.ok().filter(|url: &Url| !url.is_unix() && url.port() != 0).ok_or_else(|| {
        Error::other(format!("the endpoint {endpoint:?} is not like HOST:PORT; the port is required"))
    })?;
    Ok(SrvRecord { host: url.host().into(), port: url.port(), is_tls: url.is_tls(), priority: 0, weight: 0 })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn turns_go_by_priority_then_weight_and_pass_over_the_dead() {
        let member = |(priority, weight)| Upstream {
            target: SrvRecord { priority, weight, ..parse("a:1").unwrap() },
            credit: 0,
            avoided_until: None,
        };
        let mut members = [(0, 2), (0, 1), (1, 9)].map(member);
        let turns = |members: &mut [Upstream], tried: &[usize]| {
            Vec::from_iter((0..6).flat_map(|_| Some(choose(members, tried)?.0)))
        };
        assert_eq!(turns(&mut members, &[]), [0, 1, 0, 0, 1, 0]);
        for member in &mut members[..2] {
            member.avoided_until = Some(Instant::now() + DIAL_TIMEOUT * 100);
        }
        assert_eq!(turns(&mut members, &[]), [2; 6]);
        assert_eq!(turns(&mut members, &[2, 0]), [1; 6]);
        assert_eq!(turns(&mut members, &[0, 1, 2]), [0; 0]);
    }
}
