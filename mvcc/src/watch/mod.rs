//! Watches. A watcher is either up to date, and is sent each batch's events as the batch is published,
//! or behind, and is then only a revision number until its stream has room and reads the history.

mod events;
mod hub;
mod intervals;
mod reply;
mod stream;

use std::sync::Arc;

use parking_lot::Mutex;

use self::hub::Hub;
pub use self::reply::WatchReply;
pub use self::stream::WatchStream;
use crate::{Fault, Result, View};

#[derive(Clone)]
pub struct Watches(Arc<Mutex<Hub>>);

#[derive(Clone, Copy, Debug)]
pub struct WatchStats {
    pub streams: usize,
    pub watchers: usize,
    pub watchers_behind: usize,
    pub replies_pending: usize,
    pub events_sent: u64,
}

impl Watches {
    pub fn new(view: Arc<View>) -> Watches {
        Watches(Arc::new(Mutex::new(Hub::new(view))))
    }

    /// Watchers that allow it get replies of `fragment_bytes` or more in fragments.
    pub fn open_stream(&self, fragment_bytes: usize) -> WatchStream {
        WatchStream::new(self.clone(), fragment_bytes)
    }

    /// Runs `publish`, which makes `view` readable, and sends the events that lead up to it. No watch
    /// is created in between, so a new one never starts before a revision that its client has read.
    pub fn advance(&self, view: Arc<View>, publish: impl FnOnce()) -> Result<(), Fault> {
        let mut hub = self.0.lock();
        publish();
        hub.advance(view)
    }

    /// Like [`Watches::advance`], for a view that comes from a snapshot. What lies between may be long or
    /// compacted, so each watcher reads it for itself.
    pub fn jump(&self, view: Arc<View>, publish: impl FnOnce()) {
        let mut hub = self.0.lock();
        publish();
        hub.jump(view);
    }

    /// The number of watchers, with long keys counting as further ones.
    pub fn weight(&self) -> usize {
        self.0.lock().weight()
    }

    pub fn stats(&self) -> WatchStats {
        self.0.lock().stats()
    }
}
