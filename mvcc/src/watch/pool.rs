//! The pool keeps each encoded event in memory once, however many replies hold it. It also counts the memory
//! that all watch replies take.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use hashbrown::HashMap;
use parking_lot::Mutex;
use retcd_formats::{Revision, RowRevision};

use crate::{Result, StoreFault};

/// What an event takes besides its bytes: its own fields, and its entry in a table that is partly empty.
const EVENT_OVERHEAD_BYTES: usize = 160;
/// A table of this capacity is not worth shrinking.
const IDLE_CAPACITY: usize = 4096;

#[derive(Default)]
pub(super) struct EventPool {
    events: Mutex<HashMap<EventId, Weak<EncodedEvent>>>,
    used_bytes: AtomicUsize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct EventId {
    pub revision: RowRevision,
    pub with_previous: bool,
}

/// One element of a `WatchResponse`'s `events`, with its field tag and length.
pub(super) struct EncodedEvent {
    pub encoded: Box<[u8]>,
    id: EventId,
    charge: MemoryCharge,
}

/// Memory that counts as used until this is dropped.
pub(super) struct MemoryCharge {
    pool: Arc<EventPool>,
    bytes: usize,
}

impl EventPool {
    pub fn used_bytes(&self) -> usize {
        self.used_bytes.load(Ordering::Relaxed)
    }

    pub fn charge(self: &Arc<Self>, bytes: usize) -> MemoryCharge {
        self.used_bytes.fetch_add(bytes, Ordering::Relaxed);
        MemoryCharge { pool: Arc::clone(self), bytes }
    }

    /// Returns the event that some reply already holds, or else makes it with `encode`.
    pub fn share(
        self: &Arc<Self>,
        id: EventId,
        encode: impl FnOnce() -> Result<Vec<u8>, StoreFault>,
    ) -> Result<Arc<EncodedEvent>, StoreFault> {
        let known = self.events.lock().get(&id).and_then(Weak::upgrade);
        if let Some(event) = known {
            return Ok(event);
        }
        let encoded = encode()?.into_boxed_slice();
        let charge = self.charge(encoded.len() + EVENT_OVERHEAD_BYTES);
        let event = Arc::new(EncodedEvent { encoded, id, charge });
        self.events.lock().insert(id, Arc::downgrade(&event));
        Ok(event)
    }
}

impl EncodedEvent {
    pub fn revision(&self) -> Revision {
        self.id.revision.main
    }
}

impl Drop for EncodedEvent {
    fn drop(&mut self) {
        let mut events = self.charge.pool.events.lock();
        // Another thread may have encoded the same event again, and the entry then belongs to that copy.
        if events.get(&self.id).is_some_and(|entry| entry.strong_count() == 0) {
            events.remove(&self.id);
        }
        if events.capacity() > IDLE_CAPACITY && events.len() < events.capacity() / 8 {
            events.shrink_to_fit();
        }
    }
}

impl MemoryCharge {
    pub fn set(&mut self, bytes: usize) {
        if bytes != self.bytes {
            self.pool.used_bytes.fetch_add(bytes, Ordering::Relaxed);
            self.pool.used_bytes.fetch_sub(self.bytes, Ordering::Relaxed);
            self.bytes = bytes;
        }
    }
}

impl Drop for MemoryCharge {
    fn drop(&mut self) {
        self.pool.used_bytes.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}
