//! Measures watchers that are behind: how soon they catch up, and how much memory they cost while they do not
//! read.

use std::io::{self, Error};
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use crate::client::{Interest, WatchOptions, Watchers};
use crate::disruptions::beside;
use crate::keys::EMPTY_REVISION;
use crate::report::Sample;
use crate::trial::{Trial, join};
use crate::workloads::Puts;

const PAUSED_WATCHERS: u64 = 10_000;
const PAUSE: Duration = Duration::from_secs(5);
const PUTS_PER_SEC: u64 = 2_000;
/// The writer goes on in rounds of this length for as long as the watchers are behind.
const ROUND: Duration = Duration::from_secs(1);
/// Watchers are current when they have the events of all puts that were due this long ago.
const DELAY_MAX: Duration = Duration::from_millis(100);
const RECOVERY_TIME_MAX: Duration = Duration::from_secs(120);

const OLD_WATCHERS: u64 = 5_000;
const OLD_STREAMS: u64 = 100;

const STALLED_STREAMS: u64 = 1_000;
/// This many of the stalled streams read again at the end, and must get every event.
const WAKING_STREAMS: u64 = 10;
const STALLED_PUTS: u64 = 2_000;
const STALLED_VALUE_BYTES: usize = 10 << 10;
/// The stream window that a Go client starts with. A larger one would only move the backlog into the kernel's
/// buffers.
const GO_WINDOW_BYTES: u32 = 64 << 10;

impl Trial<'_> {
    /// One stream of one-key watches reads nothing for a while, under steady puts of 1 KiB.
    pub fn recovery_from_pause(&self) -> io::Result<Vec<Sample>> {
        let count = self.site.scaled(PAUSED_WATCHERS);
        let options = WatchOptions { value_bytes: 1024, ..WatchOptions::default() };
        let mut watchers =
            Watchers::create_with(&self.servers.addresses, 1, count, Interest::OneKey, options)?;
        let mut puts = self.connect(10, Puts::of_size(count, options.value_bytes))?;
        let per_sec = self.site.scaled(PUTS_PER_SEC) as f64;

        let rounds = Mutex::new(Rounds { per_sec, begun: 0, last_began: Instant::now() });
        let rounds = || rounds.lock().expect("no holder panics");
        let write = || {
            rounds().begin();
            puts.run_at_rate(per_sec, ROUND).map(drop)
        };
        let took = beside(write, || {
            thread::sleep(PAUSE);
            let resumed = Instant::now();
            while watchers.events_received() < rounds().puts_due(DELAY_MAX) {
                if resumed.elapsed() > RECOVERY_TIME_MAX {
                    return Err(Error::other("the watchers do not catch up"));
                }
                watchers.receive_each(1, drop)?;
            }
            Ok(resumed.elapsed())
        })?;
        watchers.receive_up_to(rounds().puts_begun())?;
        Ok(vec![Sample::Cost("until current, s".into(), took.as_secs_f64())])
    }

    /// Watchers of `keys_each` keys start at the first revision of the stock.
    pub fn old_watchers(&self, keys_each: u64) -> io::Result<Vec<Sample>> {
        let count = self.site.scaled(OLD_WATCHERS).min(self.stock().keys / keys_each);
        let streams = OLD_STREAMS.min(count) as usize;
        let start = Instant::now();
        let interest = Interest::OldKeys { keys: keys_each };
        let mut watchers = Watchers::create(&self.servers.addresses, streams, count, interest)?;
        watchers.receive_up_to(count * keys_each)?;
        Ok(vec![Sample::Cost("until all are served, s".into(), start.elapsed().as_secs_f64())])
    }

    /// Streams with overlapping ranges, each on its own connection, read nothing of 20 MB of puts.
    pub fn heap_for_stalled_streams(&self) -> io::Result<Vec<Sample>> {
        let addresses = &self.servers.addresses;
        let reading = WatchOptions { value_bytes: STALLED_VALUE_BYTES, ..WatchOptions::default() };
        let stalling = WatchOptions { stream_window_bytes: GO_WINDOW_BYTES, ..reading };
        let stall =
            |count| Watchers::create_with(addresses, count as usize, count, Interest::Overlapping, stalling);
        let mut puts = self.connect(1, Puts::of_size(STALLED_PUTS, STALLED_VALUE_BYTES))?;
        let before = self.settled_heap_bytes()?;

        let waking_count = self.site.scaled(WAKING_STREAMS);
        let mut waking = stall(waking_count)?;
        let _stalled = stall(self.site.scaled(STALLED_STREAMS - WAKING_STREAMS))?;
        let everything = Interest::Prefix { after_revision: EMPTY_REVISION };
        let mut healthy = Watchers::create_with(addresses, 1, 1, everything, reading)?;
        let (peak, _) = self.peak_heap_bytes(|| {
            thread::scope(|scope| {
                let receiver = scope.spawn(|| healthy.receive_up_to(STALLED_PUTS));
                puts.run_calls(4, STALLED_PUTS).and(join(receiver))
            })?;
            self.settled_heap_bytes()
        })?;
        waking.receive_up_to(waking_count * STALLED_PUTS)?;
        Ok(vec![Sample::Cost("heap added, MB".into(), (peak - before) / 1e6)])
    }
}

/// How far the writer has got. It waits for each round's answers, so a slow server is sent fewer puts.
struct Rounds {
    per_sec: f64,
    begun: u64,
    last_began: Instant,
}

impl Rounds {
    fn begin(&mut self) {
        self.begun += 1;
        self.last_began = Instant::now();
    }

    /// The puts of all rounds that have begun.
    fn puts_begun(&self) -> u64 {
        self.begun * self.puts_in(ROUND)
    }

    /// How many puts should have been sent by the time `ago` before now.
    fn puts_due(&self, ago: Duration) -> u64 {
        let until_round_ends = (ROUND + ago).saturating_sub(self.last_began.elapsed());
        self.puts_begun().saturating_sub(self.puts_in(until_round_ends))
    }

    fn puts_in(&self, time: Duration) -> u64 {
        (self.per_sec * time.as_secs_f64()).ceil() as u64
    }
}
