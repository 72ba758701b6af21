//! A DNS server with fixed records, for tests of discovery and of reverse lookups.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::sync::Arc;

use simple_dns::rdata::{RData, SRV};
use simple_dns::{CLASS, Name, Packet, PacketFlag, RCODE, ResourceRecord};

use crate::Port;

const DATAGRAM_BYTES_MAX: usize = 512;

/// A DNS server on loopback. It lasts as long as the process.
pub struct Dns(Port);

/// What the server says about a name.
pub enum DnsRecord {
    /// An SRV record with a host and a port.
    Service(String, u16),
    Pointer(String),
    ServerFailure,
    Refusal,
}

impl Dns {
    /// Each SRV record is a name, a host and a port.
    pub fn serve<'a>(records: impl IntoIterator<Item = (&'a str, &'a str, u16)>) -> Dns {
        Dns::with_records(
            records.into_iter().map(|(name, host, port)| (name, DnsRecord::Service(host.into(), port))),
        )
    }

    pub fn with_records<'a>(records: impl IntoIterator<Item = (&'a str, DnsRecord)>) -> Dns {
        let records: Arc<[_]> = records.into_iter().map(|(name, record)| (name.to_owned(), record)).collect();
        let port = Port::reserve();
        let for_tcp = Arc::clone(&records);
        let udp = UdpSocket::bind(port.address()).unwrap();
        let tcp = TcpListener::bind(port.address()).unwrap();
        std::thread::spawn(move || {
            let mut question = [0; DATAGRAM_BYTES_MAX];
            while let Ok((len, from)) = udp.recv_from(&mut question) {
                udp.send_to(&reply(&records, &question[..len], DATAGRAM_BYTES_MAX), from).unwrap();
            }
        });
        std::thread::spawn(move || {
            for mut stream in tcp.incoming().flatten() {
                let mut len = [0; 2];
                stream.read_exact(&mut len).unwrap();
                let mut question = vec![0; u16::from_be_bytes(len).into()];
                stream.read_exact(&mut question).unwrap();
                let answer = reply(&for_tcp, &question, usize::MAX);
                stream.write_all(&[&(answer.len() as u16).to_be_bytes(), &answer[..]].concat()).unwrap();
            }
        });
        Dns(port)
    }

    pub fn address(&self) -> SocketAddr {
        self.0.address()
    }
}

fn reply(records: &[(String, DnsRecord)], question: &[u8], bytes_max: usize) -> Vec<u8> {
    let mut packet = Packet::parse(question).unwrap().into_reply();
    let asked = packet.questions[0].qname.clone();
    *packet.rcode_mut() = RCODE::NameError;
    for (_, record) in records.iter().filter(|(name, _)| *name == asked.to_string()) {
        let (code, data) = match record {
            DnsRecord::Service(host, port) => {
                let service = SRV { priority: 0, weight: 0, port: *port, target: Name::new(host).unwrap() };
                (RCODE::NoError, Some(RData::SRV(service)))
            }
            DnsRecord::Pointer(host) => (RCODE::NoError, Some(RData::PTR(Name::new(host).unwrap().into()))),
            DnsRecord::ServerFailure => (RCODE::ServerFailure, None),
            DnsRecord::Refusal => (RCODE::Refused, None),
        };
        *packet.rcode_mut() = code;
        if let Some(data) = data {
            packet.answers.push(ResourceRecord::new(asked.clone(), CLASS::IN, 0, data));
        }
    }
    if packet.build_bytes_vec().unwrap().len() > bytes_max {
        packet.answers.clear();
        packet.set_flags(PacketFlag::TRUNCATION);
    }
    packet.build_bytes_vec().unwrap()
}
