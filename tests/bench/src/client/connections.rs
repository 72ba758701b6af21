//! Drives many HTTP/2 sessions over non-blocking sockets, on one thread.

use std::io::{self, Error, ErrorKind, Read, Write};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use mio::net::TcpStream;
use mio::{Events, Interest, Poll, Token};

use super::h2::Session;

/// etcd is silent for over a minute while it builds 20 answers of a million keys.
pub const SILENCE_MAX: Duration = Duration::from_secs(300);

pub struct Connections<T> {
    poll: Poll,
    events: Events,
    all: Vec<(TcpStream, Session<T>)>,
    buffer: Vec<u8>,
    last_heard: Instant,
}

/// Takes what a session has received, and gives it more to send. It is told the connection's number.
pub trait Serve<T>: FnMut(usize, &mut Session<T>) -> Result<(), String> {}
impl<T, F: FnMut(usize, &mut Session<T>) -> Result<(), String>> Serve<T> for F {}

impl<T> Connections<T> {
    /// Opens `count` connections, spread evenly over the addresses.
    pub fn open(
        addresses: &[SocketAddr],
        path: &str,
        count: usize,
        stream_window_bytes: u32,
    ) -> io::Result<Connections<T>> {
        let poll = Poll::new()?;
        let connect = |number: usize| {
            let address = addresses[number % addresses.len()];
            let socket = std::net::TcpStream::connect(address)?;
            socket.set_nodelay(true)?;
            socket.set_nonblocking(true)?;
            let mut socket = TcpStream::from_std(socket);
            poll.registry().register(&mut socket, Token(number), Interest::READABLE | Interest::WRITABLE)?;
            Ok((socket, Session::new(&address.to_string(), path, stream_window_bytes)))
        };
        let all = (0..count).map(connect).collect::<io::Result<_>>()?;
        let events = Events::with_capacity(count);
        let buffer = vec![0; 1 << 16];
        Ok(Connections { poll, events, all, buffer, last_heard: Instant::now() })
    }

    pub fn count(&self) -> usize {
        self.all.len()
    }

    /// Serves one connection, whether or not it has received anything.
    pub fn visit(&mut self, number: usize, mut serve: impl Serve<T>) -> io::Result<()> {
        let (socket, session) = &mut self.all[number];
        serve(number, session).map_err(Error::other)?;
        flush(socket, session)
    }

    /// Serves the connections that are ready, and waits at most `patience` for the first.
    pub fn turn(&mut self, patience: Duration, mut serve: impl Serve<T>) -> io::Result<()> {
        match self.poll.poll(&mut self.events, Some(patience)) {
            Err(cause) if cause.kind() == ErrorKind::Interrupted => return Ok(()),
            outcome => outcome?,
        }
        if !self.events.is_empty() {
            self.last_heard = Instant::now();
        } else if self.last_heard.elapsed() >= SILENCE_MAX {
            return Err(Error::other("the server has stopped answering"));
        }
        for event in &self.events {
            let (socket, session) = &mut self.all[event.token().0];
            // A short read means that the socket is empty, which saves a further read that would block.
            let mut len = self.buffer.len();
            while len == self.buffer.len() {
                len = match socket.read(&mut self.buffer) {
                    Ok(0) => return Err(Error::other("the server closed a connection")),
                    outcome => unless_blocked(outcome)?,
                };
                session.receive(&self.buffer[..len]).map_err(Error::other)?;
            }
            serve(event.token().0, session).map_err(Error::other)?;
            flush(socket, session)?;
        }
        Ok(())
    }
}

fn flush<T>(socket: &mut TcpStream, session: &mut Session<T>) -> io::Result<()> {
    if !session.output.is_empty() {
        let written = unless_blocked(socket.write(&session.output))?;
        session.output.drain(..written);
    }
    Ok(())
}

/// Counts a read or write that would block as one of zero bytes.
fn unless_blocked(outcome: io::Result<usize>) -> io::Result<usize> {
    match outcome {
        Err(cause) if cause.kind() == ErrorKind::WouldBlock => Ok(0),
        outcome => outcome,
    }
}
