//! A relay in front of each member's peer port, so that a test can cut members off.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, Weak};
use std::thread;

use retcd_formats::MemberId;
use retcd_testkit::Port;

use super::Cluster;

pub struct Links {
    state: Arc<Mutex<State>>,
    relays: Vec<SocketAddr>,
    _real_ports: Vec<Port>,
}

#[derive(Default)]
struct State {
    /// They reach each other, and none of the rest.
    cut_off: Vec<usize>,
    /// The caller, if it says who it is; the member called; and the connection.
    open: Vec<(Option<usize>, usize, TcpStream)>,
}

impl Links {
    /// Before the members start.
    pub fn between(cluster: &mut Cluster) -> Links {
        let state = Arc::new(Mutex::new(State::default()));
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

    /// An empty list heals all.
    pub fn cut_off(&self, members: &[usize]) {
        let mut state = self.state.lock().unwrap();
        state.cut_off = members.to_vec();
        let open = std::mem::take(&mut state.open);
        let (kept, cut): (Vec<_>, Vec<_>) =
            open.into_iter().partition(|(from, to, _)| state.connects(*from, *to));
        for (.., connection) in cut.iter() {
            _ = connection.shutdown(Shutdown::Both);
        }
        state.open = kept;
    }
}

impl State {
    fn connects(&self, from: Option<usize>, to: usize) -> bool {
        from.map_or(self.cut_off.is_empty(), |from| {
            self.cut_off.contains(&from) == self.cut_off.contains(&to)
        })
    }
}

impl Drop for Links {
    fn drop(&mut self) {
        self.state = Arc::default();
        // Each listener ends at its next connection.
        for relay in self.relays.iter() {
            _ = TcpStream::connect(relay);
        }
    }
}

fn relay(
    mut caller: TcpStream,
    to: usize,
    real: SocketAddr,
    headers: &[String],
    state: &Weak<Mutex<State>>,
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
        state.open.retain(|(.., connection)| connection.peer_addr().is_ok());
        state.open.push((from, to, caller.try_clone()?));
    }
    let pump = |mut from: &TcpStream, mut to: &TcpStream| {
        _ = to.set_nodelay(true).and_then(|()| io::copy(&mut from, &mut to));
        for end in [from, to].iter() {
            _ = end.shutdown(Shutdown::Both);
        }
    };
    let connect =
        || TcpStream::connect(real).and_then(|mut member| member.write_all(&start[..len]).map(|()| member));
    let member = connect().inspect_err(|_| _ = caller.shutdown(Shutdown::Both))?;
    thread::scope(|scope| {
        scope.spawn(|| pump(&member, &caller));
        pump(&caller, &member);
    });
    Ok(())
}
