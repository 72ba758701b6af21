//! Measures what one heavy request, or one badly behaved client, costs the server and the other clients.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use crate::client::{Interest, Watchers};
use crate::process;
use crate::report::{Sample, p99_millis};
use crate::trial::{Trial, join};
use crate::workloads::{Defragmentation, Everything, Puts};

const POLL_INTERVAL: Duration = Duration::from_millis(2);
const SERVER_TIMEOUT: Duration = Duration::from_secs(7);
const WATCHED_PUTS_PER_SEC: f64 = 500.0;
const WATCHERS: u64 = 10;
/// These share one stream, so that its socket is full within a second.
const STALLED_WATCHERS: u64 = 100;

impl Trial<'_> {
    pub fn worst_put_in_defragmentation(&self) -> io::Result<Vec<Sample>> {
        let mut puts = self.connect(1, Puts::of(self.stock().keys))?;
        let mut admin = self.connect(1, Defragmentation)?;
        puts.run_calls(1, 100)?;
        let mut worst = Duration::ZERO;
        let write = || {
            let start = Instant::now();
            match puts.run_calls(1, 1) {
                // The put timed out on the server. The time until then counts as its latency.
                Err(_) if start.elapsed() >= SERVER_TIMEOUT => {
                    puts = self.connect(1, Puts::of(self.stock().keys))?
                }
                outcome => outcome?,
            }
            worst = worst.max(start.elapsed());
            Ok(())
        };
        let took = beside(write, || {
            let start = Instant::now();
            admin.run_calls(1, 1)?;
            let took = start.elapsed();
            // The puts are measured for a while longer, because retcd takes about this long to free the old
            // file.
            thread::sleep(Duration::from_secs(8));
            Ok(took)
        })?;
        Ok(vec![
            Sample::Cost("worst put, ms".into(), worst.as_secs_f64() * 1e3),
            Sample::Cost("time, s".into(), took.as_secs_f64()),
        ])
    }

    pub fn heap_for_ranges(&self, at_once: usize) -> io::Result<Vec<Sample>> {
        let mut ranges = self.connect(at_once, Everything { keys: self.stock().keys })?;
        let before = self.settled_heap_bytes()?;
        let (peak, ()) = self.peak_heap_bytes(|| ranges.run_calls(1, at_once as u64))?;
        Ok(vec![Sample::Cost("heap added, MB".into(), (peak - before) / 1e6)])
    }

    /// The delay of events beside a watcher that never reads and a client that lists all keys.
    pub fn fairness(&self) -> io::Result<Vec<Sample>> {
        let stock = self.stock();
        let addresses = &self.servers.addresses;
        let interest = Interest::Prefix { after_revision: stock.revision() };
        let _stalled = Watchers::create(addresses, 1, STALLED_WATCHERS, interest)?;
        let mut watchers = Watchers::create(addresses, WATCHERS as usize, WATCHERS, interest)?;
        let mut puts = self.connect(1, Puts::of(stock.keys))?;
        let mut lists = self.connect(1, Everything { keys: stock.keys })?;
        let mut delays = Vec::new();
        let count = (WATCHED_PUTS_PER_SEC * self.time.as_secs_f64()).ceil() as u64;
        let mut round = |number: u64| {
            let start = Instant::now();
            let due = |event: i64| {
                start + Duration::from_secs_f64((event as u64 - number * count) as f64 / WATCHED_PUTS_PER_SEC)
            };
            thread::scope(|scope| {
                let note = |event| delays.push(due(event).elapsed());
                let receiver = scope.spawn(|| watchers.receive_each(count * WATCHERS, note));
                puts.run_at_rate(WATCHED_PUTS_PER_SEC, self.time).and(join(receiver))
            })
        };
        let [first, last] = beside(
            || lists.run_calls(1, 1),
            || {
                let (first, ()) = self.peak_heap_bytes(|| round(0))?;
                let (last, ()) = self.peak_heap_bytes(|| round(1).and(round(2)))?;
                Ok([first, last])
            },
        )?;
        Ok(vec![
            Sample::Cost("event p99, ms".into(), p99_millis(delays).unwrap_or_default()),
            Sample::Cost("peak heap in the first third, MB".into(), first / 1e6),
            Sample::Cost("peak heap afterwards, MB".into(), last / 1e6),
        ])
    }

    pub fn peak_heap_bytes<T>(&self, work: impl FnOnce() -> io::Result<T>) -> io::Result<(f64, T)> {
        peak_heap_bytes_of(self.servers.pids()[0], work)
    }
}

/// Does `work`, and returns the largest heap that the process had meanwhile, with the result of `work`.
pub fn peak_heap_bytes_of<T>(pid: u32, work: impl FnOnce() -> io::Result<T>) -> io::Result<(f64, T)> {
    let mut peak = 0.0;
    let look = || {
        peak = process::heap_bytes(pid)?.max(peak);
        thread::sleep(POLL_INTERVAL);
        Ok(())
    };
    let done = beside(look, work)?;
    Ok((peak, done))
}

/// Does `work`, while another thread repeats `again` until `work` is done. `again` runs at least once.
pub fn beside<T>(
    mut again: impl FnMut() -> io::Result<()> + Send,
    work: impl FnOnce() -> io::Result<T>,
) -> io::Result<T> {
    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        let other = scope.spawn(|| {
            loop {
                again()?;
                if is_done.load(Ordering::Relaxed) {
                    return io::Result::Ok(());
                }
            }
        });
        let outcome = work();
        is_done.store(true, Ordering::Relaxed);
        join(other).and(outcome)
    })
}
