use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::sync::Arc;

use simple_dns::rdata::{RData, SRV};
use simple_dns::{CLASS, Name, Packet, PacketFlag, RCODE, ResourceRecord};

use crate::Port;

const DATAGRAM_BYTES_MAX: usize = 512;

/// A DNS server on loopback that has only SRV records. It lasts as long as the process.
pub struct Dns(Port);

impl Dns {
    /// Each record is a name, a host and a port.
    pub fn serve<'a>(records: impl IntoIterator<Item = (&'a str, &'a str, u16)>) -> Dns {
        let records: Arc<[_]> =
            records.into_iter().map(|(name, host, port)| (name.to_owned(), host.to_owned(), port)).collect();
        let (port, for_tcp) = (Port::reserve(), Arc::clone(&records));
        let (udp, tcp) =
            (UdpSocket::bind(port.address()).unwrap(), TcpListener::bind(port.address()).unwrap());
        std::thread::spawn(move || {
            let mut question = [0; DATAGRAM_BYTES_MAX];
            while let Ok((len, from)) = udp.recv_from(&mut question) {
                udp.send_to(&reply(&records, &question[..len], DATAGRAM_BYTES_MAX), from).unwrap();
            }
        });
        std::thread::spawn(move || {
            for mut stream in tcp.incoming().flatten() {
                let mut question = [0; DATAGRAM_BYTES_MAX];
                let len = stream.read(&mut question).unwrap();
                let answer = reply(&for_tcp, &question[2..len], usize::MAX);
                stream.write_all(&[&(answer.len() as u16).to_be_bytes(), &answer[..]].concat()).unwrap();
            }
        });
        Dns(port)
    }

    pub fn address(&self) -> SocketAddr {
        self.0.address()
    }
}

fn reply(records: &[(String, String, u16)], question: &[u8], bytes_max: usize) -> Vec<u8> {
    let mut packet = Packet::parse(question).unwrap().into_reply();
    let asked = packet.questions[0].qname.clone();
    for (_, host, port) in records.iter().filter(|(name, ..)| *name == asked.to_string()) {
        let service = SRV { priority: 0, weight: 0, port: *port, target: Name::new(host).unwrap() };
        packet.answers.push(ResourceRecord::new(asked.clone(), CLASS::IN, 0, RData::SRV(service)));
    }
    if packet.answers.is_empty() {
        *packet.rcode_mut() = RCODE::NameError;
    }
    if packet.build_bytes_vec().unwrap().len() > bytes_max {
        packet.answers.clear();
        packet.set_flags(PacketFlag::TRUNCATION);
    }
    packet.build_bytes_vec().unwrap()
}
