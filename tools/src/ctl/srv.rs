//! A cluster's client URLs, from DNS SRV records.

use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream, UdpSocket};
use std::time::Duration;

use simple_dns::rdata::RData;
use simple_dns::{CLASS, Name, Packet, PacketFlag, Question, RCODE, TYPE};

const CONFIG: &str = "/etc/resolv.conf";
const TIMEOUT: Duration = Duration::from_secs(3);
const ROUNDS: usize = 2;

pub(super) struct Resolver {
    servers: Vec<SocketAddr>,
    /// Tried after a name as it stands.
    suffixes: Vec<String>,
}

impl Resolver {
    pub fn of_system() -> Result<Resolver, String> {
        let config =
            std::fs::read_to_string(CONFIG).map_err(|cause| format!("cannot read {CONFIG}: {cause}"))?;
        let values = |keyword| {
            let lines = config.lines().map(str::split_whitespace);
            lines.filter_map(move |mut words| (words.next() == Some(keyword)).then_some(words)).flatten()
        };
        Ok(Resolver {
            servers: values("nameserver")
                .filter_map(|ip| Some((ip.parse::<IpAddr>().ok()?, 53).into()))
                .collect(),
            suffixes: values("search").map(|domain| format!(".{domain}")).collect(),
        })
    }

    pub fn endpoints(&self, domain: &str, cluster: Option<&str>) -> Result<Vec<String>, String> {
        let cluster =
            cluster.filter(|name| !name.is_empty()).map_or(String::new(), |name| format!("-{name}"));
        let services = [("https", "-ssl"), ("http", "")]
            .map(|(scheme, security)| (scheme, format!("_etcd-client{security}{cluster}._tcp.{domain}")));
        let suffixes = self.suffixes.iter().map(String::as_str).filter(|_| !domain.ends_with('.'));
        for suffix in [""].into_iter().chain(suffixes) {
            let mut urls = Vec::new();
            for (scheme, name) in &services {
                let name = format!("{name}{suffix}");
                let places =
                    self.look_up(&name).map_err(|cause| format!("cannot look up {name}: {cause}"))?;
                urls.extend(places.iter().map(|place| format!("{scheme}://{place}")));
            }
            if !urls.is_empty() {
                return Ok(urls);
            }
        }
        Err(format!(
            "there is no SRV record {} or {}; add one, or give --endpoints",
            services[0].1, services[1].1
        ))
    }

    fn look_up(&self, name: &str) -> io::Result<Vec<String>> {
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

fn ask(server: SocketAddr, query: &Packet) -> io::Result<Vec<String>> {
    let question = query.build_bytes_vec().map_err(io::Error::other)?;
    let mut bytes = over_udp(server, &question)?;
    if simple_dns::header_buffer::has_flags(&bytes, PacketFlag::TRUNCATION).unwrap_or(false) {
        bytes = over_tcp(server, &question)?;
    }
    let answer = Packet::parse(&bytes).map_err(io::Error::other)?;
    if answer.id() != query.id() || !matches!(answer.rcode(), RCODE::NoError | RCODE::NameError) {
        return Err(io::Error::other(format!("{server} gave no usable answer ({:?})", answer.rcode())));
    }
    let places = answer.answers.iter().filter_map(|record| match &record.rdata {
        RData::SRV(service) => Some(format!("{}:{}", service.target, service.port)),
        _ => None,
    });
    Ok(places.collect())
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
    use std::net::TcpListener;

    use simple_dns::ResourceRecord;
    use simple_dns::rdata::SRV;

    use super::*;

    /// The plain service's records fit only into TCP.
    fn reply(question: &[u8], is_udp: bool) -> Vec<u8> {
        let mut packet = Packet::parse(question).unwrap().into_reply();
        let name = packet.questions[0].qname.clone();
        let mut add = |port| {
            let service = SRV { priority: 0, weight: 0, port, target: Name::new("a.test").unwrap() };
            packet.answers.push(ResourceRecord::new(name.clone(), CLASS::IN, 0, RData::SRV(service)));
        };
        match &*name.to_string() {
            "_etcd-client-ssl-blue._tcp.etcd.test" => add(1),
            "_etcd-client-blue._tcp.etcd.test" if is_udp => packet.set_flags(PacketFlag::TRUNCATION),
            "_etcd-client-blue._tcp.etcd.test" => add(2),
            _ => *packet.rcode_mut() = RCODE::NameError,
        }
        packet.build_bytes_vec().unwrap()
    }

    #[test]
    fn both_services_are_found_under_a_search_domain() {
        let port = retcd_testkit::Port::reserve();
        let (udp, tcp) =
            (UdpSocket::bind(port.address()).unwrap(), TcpListener::bind(port.address()).unwrap());
        std::thread::spawn(move || {
            let mut question = [0; 512];
            while let Ok((len, from)) = udp.recv_from(&mut question) {
                udp.send_to(&reply(&question[..len], true), from).unwrap();
            }
        });
        std::thread::spawn(move || {
            let (mut stream, mut question) = (tcp.accept().unwrap().0, [0; 512]);
            let len = stream.read(&mut question).unwrap();
            let answer = reply(&question[2..len], false);
            stream.write_all(&[&(answer.len() as u16).to_be_bytes(), &answer[..]].concat()).unwrap();
        });
        let dns = Resolver { servers: vec![port.address()], suffixes: vec![".test".into()] };
        assert_eq!(dns.endpoints("etcd", Some("blue")).unwrap(), ["https://a.test:1", "http://a.test:2"]);
        assert!(
            dns.endpoints("etcd", None).unwrap_err().contains("no SRV record _etcd-client-ssl._tcp.etcd or")
        );
    }
}
