//! Decides which DNS servers are asked for which names, and in what order, as Go does.
//!
//! hickory speaks the protocol. Its own `Resolver` is not used, because it would find other records than Go does:
//! it takes the fastest server's word over the first's, gives up on all servers when one refuses or is silent,
//! and answers for 127.0.0.0/8 without asking.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use hickory_resolver::config::{NameServerConfig, ResolverOpts};
use hickory_resolver::net::NetError;
use hickory_resolver::net::runtime::TokioRuntimeProvider;
use hickory_resolver::net::xfer::{DnsHandle, FirstAnswer};
use hickory_resolver::proto::op::{DnsRequestOptions, Query};
use hickory_resolver::proto::rr::{Name, RData, RecordType};
use hickory_resolver::{NameServerPool, PoolContext, TlsConfig};

const CONFIG_FILE: &str = "/etc/resolv.conf";
const SERVERS_VARIABLE: &str = "RETCD_DNS_SERVERS";
const PORT: u16 = 53;

pub(crate) struct Resolver {
    pub servers: Vec<SocketAddr>,
    config: resolv_conf::Config,
}

impl Resolver {
    /// The resolver that the system's configuration describes. It reads a file, and so may block.
    pub fn of_system() -> Result<Resolver, String> {
        // Without the file the defaults hold, as in Go and the C library.
        let mut resolver = Resolver::from_config(&std::fs::read(CONFIG_FILE).unwrap_or_default());
        let given = std::env::var(SERVERS_VARIABLE).unwrap_or_default();
        if !given.is_empty() {
            resolver.servers = given.split(',').map(parse_server).collect::<Result<_, _>>()?;
        }
        Ok(resolver)
    }

    /// `text` is in the form of `/etc/resolv.conf`. Lines and options that are not understood are passed over.
    pub fn from_config(text: &[u8]) -> Resolver {
        let (config, _not_understood) = resolv_conf::Config::parse_with_errors(text);
        let mut addresses: Vec<IpAddr> = config.nameservers.iter().map(IpAddr::from).collect();
        if addresses.is_empty() {
            addresses = vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
        }
        let servers = addresses.into_iter().map(|address| SocketAddr::new(address, PORT)).collect();
        Resolver { servers, config }
    }

    /// The records of the first name on the search list that has any. A name that fails is passed over, and is an
    /// error only if no later one has records.
    pub async fn search(&self, name: &str, kind: RecordType) -> Result<Vec<RData>, String> {
        let mut outcome = Ok(Vec::new());
        for candidate in self.candidates(name)? {
            match self.query(&candidate, kind).await {
                Ok(records) if records.is_empty() => {}
                Ok(records) => return Ok(records),
                Err(cause) => outcome = Err(cause),
            }
        }
        outcome
    }

    /// Asks the servers in turn until one answers. That a name does not exist is an answer.
    pub async fn query(&self, name: &Name, kind: RecordType) -> Result<Vec<RData>, String> {
        let mut cause = String::new();
        for _ in 0..self.config.attempts.max(1) {
            for server in &self.servers {
                match self.ask(*server, Query::query(name.clone(), kind)).await {
                    Ok(records) => return Ok(records),
                    Err(error) if error.is_no_records_found() => return Ok(Vec::new()),
                    Err(error) => cause = format!("at {server}, {error}"),
                }
            }
        }
        Err(format!("cannot look up {name} {cause}; check the DNS server"))
    }

    /// The full names to try, in order. A name with at least `ndots` dots is tried as it stands before the
    /// search domains, and any other after them.
    fn candidates(&self, text: &str) -> Result<Vec<Name>, String> {
        let mut name = Name::from_ascii(text).map_err(|cause| format!("{text:?} is no DNS name: {cause}"))?;
        if name.is_fqdn() {
            return Ok(vec![name]);
        }
        let mut domains: Vec<String> = self.config.get_last_search_or_domain().cloned().collect();
        if domains.is_empty() {
            domains.extend(self.config.get_system_domain());
        }
        let mut candidates = Vec::new();
        for domain in domains.iter().filter(|domain| *domain != ".") {
            let joined = Name::from_ascii(domain).and_then(|domain| name.clone().append_domain(&domain));
            if let Ok(joined) = joined {
                candidates.push(joined);
            }
        }
        name.set_fqdn(true);
        if text.matches('.').count() >= self.config.ndots as usize {
            candidates.insert(0, name);
        } else {
            candidates.push(name);
        }
        Ok(candidates)
    }

    async fn ask(&self, server: SocketAddr, query: Query) -> Result<Vec<RData>, NetError> {
        let mut name_server = if self.config.use_vc {
            NameServerConfig::tcp(server.ip())
        } else {
            NameServerConfig::udp_and_tcp(server.ip())
        };
        for connection in &mut name_server.connections {
            connection.port = server.port();
        }
        let mut options = ResolverOpts::default();
        options.timeout = Duration::from_secs(self.config.timeout.max(1).into());
        let context = Arc::new(PoolContext::new(options, TlsConfig::new()?));
        let pool = NameServerPool::from_config([name_server], context, TokioRuntimeProvider::default());

        let kind = query.query_type();
        let response = pool.lookup(query, DnsRequestOptions::default()).first_answer().await?;
        // The answers also hold the aliases that led to the records, which are left out.
        let records = response.answers.iter().filter(|record| record.record_type() == kind);
        Ok(records.map(|record| record.data.clone()).collect())
    }
}

fn parse_server(text: &str) -> Result<SocketAddr, String> {
    let text = text.trim();
    if let Ok(address) = text.parse::<IpAddr>() {
        return Ok(SocketAddr::new(address, PORT));
    }
    text.parse().map_err(|_| format!("{SERVERS_VARIABLE} is not like IP or IP:PORT, with commas between"))
}

/// A name as people write it, without the final dot.
pub(crate) fn host_name(name: &Name) -> String {
    name.to_ascii().trim_end_matches('.').to_owned()
}

#[cfg(test)]
impl Resolver {
    /// One that asks only these test servers.
    pub fn asking(servers: &[SocketAddr], config: &str) -> Resolver {
        let config = format!("search .\n{config}");
        Resolver { servers: servers.to_vec(), ..Resolver::from_config(config.as_bytes()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ndots_decides_whether_the_search_domains_come_first() {
        for (config, name, expected) in [
            ("search a.test b.test.", "x.y", &["x.y", "x.y.a.test", "x.y.b.test"][..]),
            ("search a.test", "x", &["x.a.test", "x"]),
            ("search a.test\noptions unknown ndots:5", "x.y.z", &["x.y.z.a.test", "x.y.z"]),
            ("search a.test\noptions ndots:2", "x.y.z", &["x.y.z", "x.y.z.a.test"]),
            ("search a.test\noptions ndots:5", "x.y.", &["x.y"]),
            ("search a.test\ndomain b.test", "x.y", &["x.y", "x.y.b.test"]),
            ("search a.test\r\nsearch b.test # the last counts\r\n", "x.y", &["x.y", "x.y.b.test"]),
            ("search .", "x", &["x"]),
        ] {
            let candidates = Resolver::from_config(config.as_bytes()).candidates(name).unwrap();
            assert_eq!(Vec::from_iter(candidates.iter().map(host_name)), expected, "{config}");
        }
    }

    #[test]
    fn a_file_without_servers_means_this_host() {
        let servers = |config: &[u8]| format!("{:?}", Resolver::from_config(config).servers);
        assert_eq!(servers(b""), "[127.0.0.1:53, [::1]:53]");
        assert_eq!(servers(b"# caf\xe9\nnameserver nonsense\nnameserver 192.0.2.1\n"), "[192.0.2.1:53]");
    }
}
