//! Watches. A watcher is either current or behind, which etcd calls synced and unsynced. A current watcher is
//! sent each batch's events as the batch is published. One that is behind is only a revision number, until
//! its stream has room and reads the history. Either way it gets each revision's events once, in order.
//!
//! Catching up never costs watchers times rows. A watcher that has missed few events looks them up in the
//! revision index, and the others share passes over the history (`catch_up.rs`). An event is in memory
//! once, whoever waits for it (`pool.rs`). When all that is queued outgrows its limit, the streams that have
//! waited longest lose their queues, and their watchers fall behind (`outbox.rs`).
//!
//! Work that is done for many watchers at once never fails. Where it meets damage, the watchers that it
//! cannot serve fall behind, and each then looks up only its own rows. So a fault ends only the stream of a
//! watcher that needs the damaged row, after all that watcher's earlier events.

mod catch_up;
mod delivery;
mod events;
mod horizon;
mod hub;
mod intervals;
mod outbox;
mod passes;
mod pool;
mod reply;
mod stream;

use std::sync::Arc;

use parking_lot::Mutex;

use self::hub::WatchHub;
pub use self::reply::WatchReply;
pub use self::stream::WatchStream;
use crate::View;

/// A handle on all the watches of a member, shared between apply and the clients' streams.
#[derive(Clone)]
pub struct Watches(Arc<Mutex<WatchHub>>);

#[derive(Clone, Copy, Debug)]
pub struct WatchStats {
    pub streams: usize,
    pub watchers: usize,
    pub watchers_behind: usize,
    pub replies_pending: usize,
    pub events_sent: u64,
    /// The memory of all replies and their events, both queued and being sent.
    pub memory_bytes: usize,
    /// How many rows have been read for watchers that were behind.
    pub history_rows_read: u64,
}

impl Watches {
    pub fn new(view: Arc<View>) -> Watches {
        Watches(Arc::new(Mutex::new(WatchHub::new(view))))
    }

    /// Limits the memory of queued replies. There is no limit until this is called.
    pub fn limit_memory(&self, bytes: usize) {
        self.0.lock().memory_bytes_max = bytes;
    }

    /// Opens one client's stream. Watchers that allow it get replies of `fragment_bytes` or more in
    /// fragments.
    pub fn open_stream(&self, fragment_bytes: usize) -> WatchStream {
        WatchStream::new(self.clone(), fragment_bytes)
    }

    /// Runs `publish`, which makes `view` readable, and sends the events that lead up to it. No watch
    /// is created in between, so a new one never starts before a revision that its client has read.
    /// A watcher whose events need a damaged row falls behind.
    pub fn advance(&self, view: Arc<View>, publish: impl FnOnce()) {
        let mut hub = self.0.lock();
        publish();
        hub.advance(view);
    }

    /// Like [`Watches::advance`], for a view of the same history that was loaded from another db. The
    /// revisions in between, if there are any, may be many or compacted, so the watchers fall behind and read
    /// them as history. A view that is behind the last one is treated as by [`Watches::start_over`].
    pub fn jump(&self, view: Arc<View>, publish: impl FnOnce()) {
        let mut hub = self.0.lock();
        publish();
        hub.jump(view);
    }

    /// Like [`Watches::jump`], for a view of another history. What the watchers have been sent may not have
    /// happened in it, so every stream that is open fails at its next poll.
    pub fn start_over(&self, view: Arc<View>, publish: impl FnOnce()) {
        let mut hub = self.0.lock();
        publish();
        hub.start_over(view);
    }

    /// The number of watchers, where long keys count as further watchers for the memory that they take.
    pub fn weight(&self) -> usize {
        self.0.lock().weight()
    }

    pub fn stats(&self) -> WatchStats {
        self.0.lock().stats()
    }
}
