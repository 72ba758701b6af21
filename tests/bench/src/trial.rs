//! A trial is one run of one row on running servers. This module has the basic measurements, and other
//! modules add more methods to [`Trial`].

use std::collections::BTreeMap;
use std::io::{self, Error};
use std::thread::{self, ScopedJoinHandle};
use std::time::{Duration, Instant};

use crate::client::{Interest, Load, Watchers, Workload};
use crate::process;
use crate::report::{Rate, Sample, p99_millis};
use crate::servers::{Servers, Site, Stock};
use crate::workloads::{Compaction, Pages, Puts};

/// Memory is read this long after the work that took it.
const SETTLING: Duration = Duration::from_secs(2);
const EVENTS_IN_A_ROUND: u64 = 100_000;
const PAGES_PER_SEC: f64 = 10.0;

pub const CROWD: Clients = Clients { connections: 100, in_flight: 10 };
pub const LONE: Clients = Clients { connections: 1, in_flight: 1 };

#[derive(Clone, Copy)]
pub struct Clients {
    pub connections: usize,
    /// The number of calls in flight on each connection.
    pub in_flight: usize,
}

/// One run of one row on one server.
pub struct Trial<'a> {
    pub site: &'a Site,
    pub servers: &'a Servers,
    pub time: Duration,
    /// This is known once the `put` row has run.
    pub etcd_puts_per_sec: Option<f64>,
}

impl Trial<'_> {
    pub fn stock(&self) -> Stock {
        self.servers.stock
    }

    pub fn connect<W: Workload>(&self, connections: usize, workload: W) -> io::Result<Load<W>> {
        Load::connect(&self.servers.addresses, connections, workload)
    }

    /// Each answer is followed at once by a new call.
    pub fn closed_loop(&self, clients: Clients, workload: impl Workload) -> io::Result<Vec<Sample>> {
        let mut load = self.connect(clients.connections, workload)?;
        let rate = self.rate(|time| {
            let latencies = load.run_for(clients.in_flight, time)?;
            Ok((latencies.len() as u64, latencies))
        })?;
        load.run_calls(clients.in_flight, 0)?;
        Ok(vec![Sample::Rate(rate)])
    }

    /// Measures watch events per second. The puts are made in rounds, each of which ends when its last event
    /// has arrived, so that no backlog builds up.
    pub fn events(&self, watchers: u64, interest: Interest) -> io::Result<Vec<Sample>> {
        let count = self.site.scaled(watchers);
        let mut watchers = Watchers::create(&self.servers.addresses, CROWD.connections, count, interest)?;
        let (writers, events_per_put) = match interest {
            Interest::Prefix { .. } | Interest::Overlapping => {
                (Clients { connections: 10, in_flight: 1 }, count)
            }
            Interest::OneKey | Interest::OldKeys { .. } => (CROWD, 1),
        };
        let mut load = self.connect(writers.connections, Puts::of(count))?;
        let puts = self.site.scaled(EVENTS_IN_A_ROUND / events_per_put).min(10_000);
        let rate = self.rate(|time| {
            let start = Instant::now();
            let mut events = 0;
            while start.elapsed() < time {
                thread::scope(|scope| {
                    let receiver = scope.spawn(|| watchers.receive_each(puts * events_per_put, drop));
                    load.run_calls(writers.in_flight, puts).and(join(receiver))
                })?;
                events += puts * events_per_put;
            }
            Ok((events, Vec::new()))
        })?;
        Ok(vec![Sample::Rate(rate)])
    }

    /// Puts at half of etcd's top rate, while a client lists and all history is compacted.
    pub fn open_loop(&self) -> io::Result<Vec<Sample>> {
        let per_sec = self.etcd_puts_per_sec.ok_or(Error::other("name the row put, too"))? / 2.0;
        let stock = self.stock();
        let time = self.time;
        let mut puts = self.connect(CROWD.connections, Puts::of(stock.keys))?;
        let mut pages = self.connect(1, Pages { keys: stock.keys, revision: None })?;
        let mut compaction = self.connect(1, Compaction { revision: stock.revision() })?;
        puts.run_at_rate(per_sec, self.warm_up())?;
        let latencies = thread::scope(|scope| {
            let pages = scope.spawn(|| pages.run_at_rate(PAGES_PER_SEC, time));
            let compaction = scope.spawn(|| compaction.run_calls(1, 1));
            let latencies = puts.run_at_rate(per_sec, time);
            join(pages).and(join(compaction)).and(latencies)
        })?;
        Ok(Vec::from_iter(p99_millis(latencies).map(|p99| Sample::Cost("put p99, ms".into(), p99))))
    }

    pub fn start(&self) -> io::Result<Vec<Sample>> {
        let heap_bytes = self.settled_heap_bytes()?;
        Ok(vec![
            Sample::Cost("to the first read, s".into(), self.servers.start_time.as_secs_f64()),
            Sample::Cost("heap, MB".into(), heap_bytes / 1e6),
            Sample::Cost("resident, MB".into(), process::resident_bytes(self.servers.pids()[0])? / 1e6),
        ])
    }

    pub fn idle_watches(&self, watchers: u64, connections: u64) -> io::Result<Vec<Sample>> {
        let [count, connections] = [watchers, connections].map(|count| self.site.scaled(count));
        let before = self.settled_heap_bytes()?;
        let _watchers =
            Watchers::create(&self.servers.addresses, connections as usize, count, Interest::OneKey)?;
        let bytes = self.settled_heap_bytes()? - before;
        Ok(vec![Sample::Cost("heap for each, bytes".into(), bytes / count as f64)])
    }

    /// `run` works for the time given, and returns how many operations it did, and their latencies.
    pub fn rate(
        &self,
        mut run: impl FnMut(Duration) -> io::Result<(u64, Vec<Duration>)>,
    ) -> io::Result<Rate> {
        let pids = self.servers.pids();
        run(self.warm_up())?;
        let before = CpuTimes::read(&pids)?;
        let start = Instant::now();
        let (operations, latencies) = run(self.time)?;
        let elapsed = start.elapsed();
        let after = CpuTimes::read(&pids)?;
        let micros_each = |time: Duration| time.as_secs_f64() * 1e6 / operations as f64;
        let of_thread = |(name, time): (String, Duration)| {
            let earlier = before.threads.get(&name).copied().unwrap_or_default();
            (name, micros_each(time.saturating_sub(earlier)))
        };
        Ok(Rate {
            per_sec: operations as f64 / elapsed.as_secs_f64(),
            p99_millis: p99_millis(latencies),
            server_micros: micros_each(after.servers - before.servers),
            thread_micros: after.threads.into_iter().map(of_thread).collect(),
            load_percent: (after.load - before.load).div_duration_f64(elapsed) * 100.0,
        })
    }

    fn warm_up(&self) -> Duration {
        self.time / 5
    }

    pub fn settled_heap_bytes(&self) -> io::Result<f64> {
        thread::sleep(SETTLING);
        process::heap_bytes(self.servers.pids()[0])
    }
}

/// The CPU time that has been used so far.
struct CpuTimes {
    servers: Duration,
    /// The time of the servers' threads, by name.
    threads: BTreeMap<String, Duration>,
    /// The time of this process, which makes the load.
    load: Duration,
}

impl CpuTimes {
    fn read(server_pids: &[u32]) -> io::Result<CpuTimes> {
        Ok(CpuTimes {
            servers: server_pids.iter().map(|&pid| process::cpu_time(pid)).sum::<io::Result<Duration>>()?,
            threads: process::cpu_time_by_thread(server_pids)?,
            load: process::cpu_time(std::process::id())?,
        })
    }
}

/// Waits for a thread, and passes its panic on.
pub fn join<T>(thread: ScopedJoinHandle<T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
