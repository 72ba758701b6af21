//! A cluster's members, from DNS SRV records. Internal to retcd.
//!
//! It asks the servers of `/etc/resolv.conf`, or those in `RETCD_DNS_SERVERS`, and blocks meanwhile.
//!
//! ```no_run
//! for target in retcd_dns::look_up(retcd_dns::Service::Clients, "example.com", "")? {
//!     println!("{}", target.url());
//! }
//! # Ok::<(), String>(())
//! ```

use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream, UdpSocket};
use std::time::Duration;

use simple_dns::rdata::RData;
use simple_dns::{CLASS, Name, Packet, PacketFlag, Question, RCODE, TYPE};

const CONFIG: &str = "/etc/resolv.conf";
const SERVERS_VARIABLE: &str = "RETCD_DNS_SERVERS";
const PORT: u16 = 53;
const TIMEOUT: Duration = Duration::from_secs(3);
const ROUNDS: usize = 2;

#[derive(Clone, Copy)]
pub enum Service {
    Clients,
    Peers,
}

/// One record.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    pub host: String,
    pub port: u16,
    pub is_tls: bool,
    /// The lowest is preferred.
    pub priority: u16,
    pub weight: u16,
}

/// Those for TLS first, and never none. `cluster` is the service name's suffix, or empty.
pub fn look_up(service: Service, domain: &str, cluster: &str) -> Result<Vec<Target>, String> {
    Resolver::of_system()?.targets(service, domain, cluster)
}

impl Target {
    pub fn url(&self) -> String {
        format!("http{}://{}:{}", if self.is_tls { "s" } else { "" }, self.host, self.port)
    }

    pub fn is_within(&self, domain: &str) -> bool {
        let dotted = |name: &str| format!(".{}", name.trim_end_matches('.').to_ascii_lowercase());
        dotted(&self.host).ends_with(&dotted(domain))
    }
}

struct Resolver {
    servers: Vec<SocketAddr>,
    /// Tried after a name as it stands.
    suffixes: Vec<String>,
}

impl Resolver {
    fn of_system() -> Result<Resolver, String> {
        let server =
            |text: &str| text.parse().or_else(|_| text.parse().map(|ip: IpAddr| (ip, PORT).into())).ok();
        if let Ok(given) = std::env::var(SERVERS_VARIABLE) {
            let servers = given.split(',').map(server).collect::<Option<_>>();
            let servers = servers.ok_or_else(|| {
                format!("{SERVERS_VARIABLE} is not like IP or IP:PORT, with commas between")
            })?;
            return Ok(Resolver { servers, suffixes: Vec::new() });
        }
        let config =
            std::fs::read_to_string(CONFIG).map_err(|cause| format!("cannot read {CONFIG}: {cause}"))?;
        let values = |keyword| {
            let lines = config.lines().map(str::split_whitespace);
            lines.filter_map(move |mut words| (words.next() == Some(keyword)).then_some(words)).flatten()
        };
        Ok(Resolver {
            servers: values("nameserver").filter_map(server).collect(),
            suffixes: values("search").map(|domain| format!(".{domain}")).collect(),
        })
    }

    fn targets(&self, service: Service, domain: &str, cluster: &str) -> Result<Vec<Target>, String> {
        let side = if let Service::Clients = service { "client" } else { "server" };
        let cluster = if cluster.is_empty() { String::new() } else { format!("-{cluster}") };
        let [secure, plain] =
            ["-ssl", ""].map(|security| format!("_etcd-{side}{security}{cluster}._tcp.{domain}"));
        let suffixes = self.suffixes.iter().map(String::as_str).filter(|_| !domain.ends_with('.'));
        for suffix in [""].into_iter().chain(suffixes) {
            let mut targets = Vec::new();
            for (is_tls, name) in [(true, &secure), (false, &plain)] {
                let name = format!("{name}{suffix}");
                let found = self
                    .look_up(&name)
                    .map_err(|cause| format!("cannot look up {name}: {cause}; check the DNS server"))?;
                targets.extend(found.into_iter().map(|target| Target { is_tls, ..target }));
            }
            if !targets.is_empty() {
                return Ok(targets);
            }
        }
        Err(format!("there is no SRV record {secure} or {plain}; add one, or list the members instead"))
    }

    fn look_up(&self, name: &str) -> io::Result<Vec<Target>> {
        let mut query = Packet::new_query(fastrand::u16(..));
        query.set_flags(PacketFlag::RECURSION_DESIRED);
        let name = Name::new(name).map_err(io::Error::other)?;
        query.questions.push(Question::new(name, TYPE::SRV.into(), CLASS::IN.into(), false));
        let mut outcome = Err(io::Error::other(format!("{CONFIG} names no server")));
        for server in self.servers.iter().cycle().take(ROUNDS * self.servers.len()) {
            outcome = outcome.or_else(|_| ask(*server, &query));
        }
        outcome
    }
}

fn ask(server: SocketAddr, query: &Packet) -> io::Result<Vec<Target>> {
    let question = query.build_bytes_vec().map_err(io::Error::other)?;
    let mut bytes = over_udp(server, &question)?;
    if simple_dns::header_buffer::has_flags(&bytes, PacketFlag::TRUNCATION).unwrap_or(false) {
        bytes = over_tcp(server, &question)?;
    }
    let answer = Packet::parse(&bytes).map_err(io::Error::other)?;
    if answer.id() != query.id() || !matches!(answer.rcode(), RCODE::NoError | RCODE::NameError) {
        return Err(io::Error::other(format!("{server} gave no usable answer ({:?})", answer.rcode())));
    }
    let targets = answer.answers.iter().filter_map(|record| match &record.rdata {
        RData::SRV(service) => {
            let (host, port, priority, weight) =
                (service.target.to_string(), service.port, service.priority, service.weight);
            Some(Target { host, port, is_tls: false, priority, weight })
        }
        _ => None,
    });
    Ok(targets.collect())
}

fn over_udp(server: SocketAddr, question: &[u8]) -> io::Result<Vec<u8>> {
    let any: IpAddr =
        if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let (socket, mut answer) = (UdpSocket::bind((any, 0))?, vec![0; u16::MAX.into()]);
    socket.set_read_timeout(Some(TIMEOUT))?;
    socket.connect(server)?;
    socket.send(question)?;
    let len = socket.recv(&mut answer)?;
    answer.truncate(len);
    Ok(answer)
}

fn over_tcp(server: SocketAddr, question: &[u8]) -> io::Result<Vec<u8>> {
    let (mut stream, mut len) = (TcpStream::connect_timeout(&server, TIMEOUT)?, [0; 2]);
    stream.set_read_timeout(Some(TIMEOUT))?;
    stream.write_all(&[&(question.len() as u16).to_be_bytes(), question].concat())?;
    stream.read_exact(&mut len)?;
    let mut answer = vec![0; u16::from_be_bytes(len).into()];
    stream.read_exact(&mut answer).map(|()| answer)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_services_are_found_under_a_search_domain() {
        let many = (2..40).map(|port| ("_etcd-client-blue._tcp.etcd.test", "a.test", port));
        let server =
            retcd_testkit::Dns::serve(many.chain([("_etcd-client-ssl-blue._tcp.etcd.test", "b.test", 1)]));
        let dns = Resolver { servers: vec![server.address()], suffixes: vec![".test".into()] };
        let found = dns.targets(Service::Clients, "etcd", "blue").unwrap();
        assert_eq!(
            (found.len(), found[0].url(), found[1].url()),
            (39, "https://b.test:1".into(), "http://a.test:2".into())
        );
        assert!(found[0].is_within("TEST.") && !found[0].is_within("est"));
        assert!(
            dns.targets(Service::Peers, "etcd", "")
                .unwrap_err()
                .contains("no SRV record _etcd-server-ssl._tcp.etcd or")
        );
    }
}
