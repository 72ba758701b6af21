//! A closed loop on one thread: each answer is followed at once by a new call.

use std::io::{self, Error, ErrorKind, Read, Write};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use mio::net::TcpStream;
use mio::{Events, Interest, Poll, Token};

use crate::h2::Session;
use crate::rows::Calls;

const SILENCE_MAX: Duration = Duration::from_secs(20);

pub struct Load {
    poll: Poll,
    events: Events,
    connections: Vec<(TcpStream, Session)>,
    buffer: Vec<u8>,
    calls: Calls,
    started: usize,
    started_max: usize,
    latencies: Vec<Duration>,
}

impl Load {
    pub fn connect(
        addresses: &[SocketAddr],
        calls: Calls,
        count: usize,
        in_flight: usize,
    ) -> io::Result<Load> {
        let poll = Poll::new()?;
        let connect = |number: usize| {
            let address = addresses[number % addresses.len()];
            let socket = std::net::TcpStream::connect(address)?;
            socket.set_nodelay(true)?;
            socket.set_nonblocking(true)?;
            let mut socket = TcpStream::from_std(socket);
            poll.registry().register(&mut socket, Token(number), Interest::READABLE | Interest::WRITABLE)?;
            Ok((socket, Session::new(&address.to_string(), calls.path, in_flight, calls.answer_bytes_min)))
        };
        let connections = (0..count).map(connect).collect::<io::Result<_>>()?;
        let (events, buffer) = (Events::with_capacity(count), vec![0; 1 << 16]);
        Ok(Load {
            poll,
            events,
            connections,
            buffer,
            calls,
            started: 0,
            started_max: usize::MAX,
            latencies: Vec::new(),
        })
    }

    pub fn run_each_once(mut self) -> io::Result<()> {
        self.started_max = self.calls.bodies.len();
        while self.latencies.len() < self.started_max {
            self.turn()?;
        }
        Ok(())
    }

    /// The time that it took, and the latency of each call answered in that time.
    pub fn run_for(&mut self, time: Duration) -> io::Result<(Duration, Vec<Duration>)> {
        let start = Instant::now();
        while start.elapsed() < time {
            self.turn()?;
        }
        Ok((start.elapsed(), std::mem::take(&mut self.latencies)))
    }

    fn turn(&mut self) -> io::Result<()> {
        match self.poll.poll(&mut self.events, Some(SILENCE_MAX)) {
            Err(cause) if cause.kind() == ErrorKind::Interrupted => return Ok(()),
            Ok(()) if self.events.is_empty() => return Err(Error::other("the server has stopped answering")),
            outcome => outcome?,
        }
        for event in &self.events {
            let (socket, session) = &mut self.connections[event.token().0];
            let now = Instant::now();
            // A short read has emptied the socket, which saves the call that would say so.
            let mut len = self.buffer.len();
            while len == self.buffer.len() {
                len = match socket.read(&mut self.buffer) {
                    Ok(0) => return Err(Error::other("the server closed a connection")),
                    outcome => unless_blocked(outcome)?,
                };
                session
                    .receive(&self.buffer[..len], &mut |sent| self.latencies.push(now - sent))
                    .map_err(Error::other)?;
            }
            let bodies = &self.calls.bodies;
            while self.started < self.started_max
                && session.try_call(&bodies[self.started % bodies.len()], now)
            {
                self.started += 1;
            }
            if !session.output.is_empty() {
                let written = unless_blocked(socket.write(&session.output))?;
                session.output.drain(..written);
            }
        }
        Ok(())
    }
}

fn unless_blocked(outcome: io::Result<usize>) -> io::Result<usize> {
    outcome.or_else(|cause| if cause.kind() == ErrorKind::WouldBlock { Ok(0) } else { Err(cause) })
}
