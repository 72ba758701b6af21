//! A relay in front of each member's peer port, so that a test can cut members off.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, Weak};
use std::thread;

use retcd_formats::MemberId;
use retcd_testkit::Port;

use super::Cluster;

pub struct Links {
    state: Arc<Mutex<Partition>>,
    relays: Vec<SocketAddr>,
    _real_ports: Vec<Port>,
}

#[derive(Default)]
struct Partition {
    /// These members reach each other, but none of the rest.
    cut_off: Vec<usize>,
    open: Vec<RelayedConnection>,
}

struct RelayedConnection {
    /// The member that called, if its request says who it is.
    from: Option<usize>,
    to: usize,
    stream: TcpStream,
}

impl Links {
    /// Puts a relay on each member's advertised peer port. Call it before the members start.
    pub fn between(cluster: &mut Cluster) -> Links {
        let state = Arc::new(Mutex::new(Partition::default()));
        let header = |url| format!("x-server-from: {}\r", MemberId::derive(&[url], "etcd-cluster"));
        let headers: Arc<[String]> = cluster.iter().map(|member| header(member.peer_url())).collect();
        let real_ports: Vec<_> = cluster.iter().map(|_| Port::reserve()).collect();
        for (to, (member, real)) in cluster.iter_mut().zip(&real_ports).enumerate() {
            member.add_flags(&[&format!("--listen-peer-urls={}", real.url())]);
            let listener = TcpListener::bind(member.peer_address()).unwrap();
            let state = Arc::downgrade(&state);
            let headers = Arc::clone(&headers);
            let real = real.address();
            thread::spawn(move || {
                for caller in listener.incoming().flatten().take_while(|_| state.strong_count() > 0) {
                    let state = state.clone();
                    let headers = Arc::clone(&headers);
                    thread::spawn(move || relay(caller, to, real, &headers, &state));
                }
            });
        }
        Links {
            state,
            relays: cluster.iter().map(|member| member.peer_address()).collect(),
            _real_ports: real_ports,
        }
    }

    /// Separates these members from the rest, and closes the connections between the two sides. An empty list
    /// ends the partition.
    pub fn cut_off(&self, members: &[usize]) {
        let mut state = self.state.lock().unwrap();
        state.cut_off = members.to_vec();
        let open = std::mem::take(&mut state.open);
        for connection in open {
            if state.connects(connection.from, connection.to) {
                state.open.push(connection);
            } else {
                _ = connection.stream.shutdown(Shutdown::Both);
            }
        }
    }
}

impl Partition {
    fn connects(&self, from: Option<usize>, to: usize) -> bool {
        match from {
            Some(from) => self.cut_off.contains(&from) == self.cut_off.contains(&to),
            // An unknown caller could be on either side.
            None => self.cut_off.is_empty(),
        }
    }
}

impl Drop for Links {
    fn drop(&mut self) {
        self.state = Arc::default();
        // A listener notices that the state is gone only when it accepts a connection.
        for relay in self.relays.iter() {
            _ = TcpStream::connect(relay);
        }
    }
}

/// Passes one connection on to member `to` at its `real` address. `headers` has the header by which each
/// member names itself.
fn relay(
    mut caller: TcpStream,
    to: usize,
    real: SocketAddr,
    headers: &[String],
    state: &Weak<Mutex<Partition>>,
) -> io::Result<()> {
    let mut start = [0; 4096];
    let len = caller.read(&mut start)?;
    let text = String::from_utf8_lossy(&start[..len]).to_lowercase();
    let from = headers.iter().position(|header| text.contains(header));
    {
        let state = state.upgrade().ok_or(io::ErrorKind::NotConnected)?;
        let mut state = state.lock().unwrap();
        if !state.connects(from, to) {
            return Ok(());
        }
        state.open.retain(|connection| connection.stream.peer_addr().is_ok());
        state.open.push(RelayedConnection { from, to, stream: caller.try_clone()? });
    }
    let member = match connect_and_send(real, &start[..len]) {
        Ok(member) => member,
        Err(cause) => {
            // Dropping the stream would not close it, since the list of open connections has a clone.
            _ = caller.shutdown(Shutdown::Both);
            return Err(cause);
        }
    };
    thread::scope(|scope| {
        scope.spawn(|| copy_until_closed(&member, &caller));
        copy_until_closed(&caller, &member);
    });
    Ok(())
}

fn connect_and_send(address: SocketAddr, bytes: &[u8]) -> io::Result<TcpStream> {
    let mut stream = TcpStream::connect(address)?;
    stream.write_all(bytes)?;
    Ok(stream)
}

/// Closes both streams at the end, which also ends the copy in the other direction.
fn copy_until_closed(mut from: &TcpStream, mut to: &TcpStream) {
    if to.set_nodelay(true).is_ok() {
        _ = io::copy(&mut from, &mut to);
    }
    _ = from.shutdown(Shutdown::Both);
    _ = to.shutdown(Shutdown::Both);
}
