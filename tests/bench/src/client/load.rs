//! Makes unary calls, in a closed loop or at a fixed rate, and verifies each response.

use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use prost::Message;

use super::connections::{Connections, SILENCE_MAX};
use super::h2::{OUR_WINDOW_BYTES, Session};

/// How often an open loop looks for answers. epoll's own timeout counts whole milliseconds.
const POLL_INTERVAL: Duration = Duration::from_micros(50);

/// An endless, numbered series of calls to one method.
pub trait Workload {
    const PATH: &str;
    type Response: Message + Default;

    fn request(&self, number: u64) -> impl Message;

    /// Whether `answer` is a correct response to the request with this number.
    fn is_right(&mut self, number: u64, answer: &Self::Response) -> bool;
}

/// A set of connections that make the calls of one workload.
pub struct Load<W> {
    connections: Connections<SentCall>,
    calls: Calls<W>,
}

struct Calls<W> {
    workload: W,
    started: u64,
    answered: u64,
    latencies: Vec<Duration>,
}

struct SentCall {
    number: u64,
    due: Instant,
}

impl<W: Workload> Load<W> {
    pub fn connect(addresses: &[SocketAddr], connections: usize, workload: W) -> io::Result<Load<W>> {
        let calls = Calls { workload, started: 0, answered: 0, latencies: Vec::new() };
        Ok(Load { connections: Connections::open(addresses, W::PATH, connections, OUR_WINDOW_BYTES)?, calls })
    }

    /// Makes `count` more calls, `in_flight` at a time on each connection, and waits for all answers.
    pub fn run_calls(&mut self, in_flight: usize, count: u64) -> io::Result<()> {
        let end = self.calls.started + count;
        self.closed_loop(in_flight, end, |calls| calls.answered == end).map(drop)
    }

    /// Keeps calls in flight for `time`, and returns the latency of each that was answered. It does not wait
    /// for the last ones.
    pub fn run_for(&mut self, in_flight: usize, time: Duration) -> io::Result<Vec<Duration>> {
        let end = Instant::now() + time;
        self.closed_loop(in_flight, u64::MAX, |calls| Instant::now() >= end && !calls.latencies.is_empty())
    }

    /// Starts calls by the clock, answered or not. Each latency counts from when the call was due.
    pub fn run_at_rate(&mut self, per_sec: f64, time: Duration) -> io::Result<Vec<Duration>> {
        let Load { connections, calls } = self;
        let start = Instant::now();
        let first = calls.started;
        let end = first + (per_sec * time.as_secs_f64()).ceil() as u64;
        while calls.answered < end {
            let mut has_room = true;
            while has_room && calls.started < end {
                let due = start + Duration::from_secs_f64((calls.started - first) as f64 / per_sec);
                if due > Instant::now() {
                    break;
                }
                connections.visit(calls.started as usize % connections.count(), |_, session| {
                    has_room = calls.try_start(session, due);
                    Ok(())
                })?;
            }
            std::thread::sleep(POLL_INTERVAL);
            connections.turn(Duration::ZERO, |_, session| calls.take_answers(session))?;
        }
        Ok(std::mem::take(&mut calls.latencies))
    }

    fn closed_loop(
        &mut self,
        in_flight: usize,
        started_max: u64,
        is_done: impl Fn(&Calls<W>) -> bool,
    ) -> io::Result<Vec<Duration>> {
        let Load { connections, calls } = self;
        let serve = |calls: &mut Calls<W>, session: &mut Session<SentCall>| {
            calls.take_answers(session)?;
            let now = Instant::now();
            while session.open_calls() < in_flight && calls.started < started_max {
                if !calls.try_start(session, now) {
                    break;
                }
            }
            Ok(())
        };
        for number in 0..connections.count() {
            connections.visit(number, |_, session| serve(calls, session))?;
        }
        while !is_done(calls) {
            connections.turn(SILENCE_MAX, |_, session| serve(calls, session))?;
        }
        Ok(std::mem::take(&mut calls.latencies))
    }
}

impl<W: Workload> Calls<W> {
    fn try_start(&mut self, session: &mut Session<SentCall>, due: Instant) -> bool {
        let number = self.started;
        let has_room = session.try_call(&self.workload.request(number), SentCall { number, due });
        if has_room {
            self.started += 1;
        }
        has_room
    }

    fn take_answers(&mut self, session: &mut Session<SentCall>) -> Result<(), String> {
        let now = Instant::now();
        while let Some((SentCall { number, due }, message)) = session.take_ended() {
            let answer = message.and_then(|message| W::Response::decode(message).ok());
            if !answer.is_some_and(|answer| self.workload.is_right(number, &answer)) {
                return Err(format!("call {number} to {} has a wrong answer", W::PATH));
            }
            self.answered += 1;
            self.latencies.push(now - due);
        }
        Ok(())
    }
}
