//! The queue of replies that wait for one stream's client. Queued events can be evicted: dropped from the
//! queue to free memory. That rewinds their watchers, which later read them again from the history.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use retcd_formats::Revision;

use super::WatchReply;
use super::pool::MemoryCharge;

/// A stream that has this much unsent gets no more events until it has room again.
const BYTES_MAX: usize = 1 << 20;
/// An empty outbox shrinks to this capacity, however much a burst has needed.
const IDLE_REPLIES: usize = 16;

pub(super) struct StreamOutbox {
    replies: VecDeque<WatchReply>,
    /// What the replies will take on the wire. In memory, their events are shared.
    bytes: usize,
    /// The memory of the queue itself. Events and runs are charged separately.
    charge: MemoryCharge,
}

impl StreamOutbox {
    pub fn new(charge: MemoryCharge) -> StreamOutbox {
        StreamOutbox { replies: VecDeque::new(), bytes: 0, charge }
    }

    pub fn len(&self) -> usize {
        self.replies.len()
    }

    pub fn is_empty(&self) -> bool {
        self.replies.is_empty()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn is_full(&self) -> bool {
        self.bytes >= BYTES_MAX
    }

    pub fn push(&mut self, reply: WatchReply) {
        self.bytes += reply.size_bytes();
        self.replies.push_back(reply);
        self.update_charge();
    }

    /// Takes replies until they have `bytes_max` or more, and splits those that may be fragmented.
    pub fn take(&mut self, bytes_max: usize, fragment_bytes: usize) -> Vec<WatchReply> {
        let mut taken = Vec::new();
        let mut taken_bytes = 0;
        while taken_bytes < bytes_max
            && let Some(mut reply) = self.replies.pop_front()
        {
            taken_bytes += reply.size_bytes();
            while let Some(fragment) = reply.split_fragment(fragment_bytes) {
                taken.push(fragment);
            }
            taken.push(reply);
        }
        self.bytes -= taken_bytes;
        if self.replies.is_empty() {
            self.replies.shrink_to(IDLE_REPLIES);
            self.update_charge();
        }
        taken
    }

    /// Drops all events. Returns, by watch id, the revision from which each watch must be sent them again.
    pub fn evict_events(&mut self) -> BTreeMap<i64, Revision> {
        let mut resume_at = BTreeMap::new();
        // Replies before a cancellation belong to a watch that has ended, though its id may be in use again.
        let mut ended = BTreeSet::new();
        for reply in self.replies.iter().rev() {
            if reply.canceled {
                ended.insert(reply.watch_id);
            } else if let Some(run) = &reply.run
                && !ended.contains(&reply.watch_id)
            {
                resume_at.insert(reply.watch_id, run.first_revision);
            }
        }
        // A progress notice says that all earlier events were sent, so it is dropped if any of them is.
        let mut has_dropped_events = false;
        self.replies.retain(|reply| {
            has_dropped_events |= reply.run.is_some();
            if reply.is_progress() { !has_dropped_events } else { reply.run.is_none() }
        });
        self.replies.shrink_to_fit();
        self.bytes = self.replies.iter().map(WatchReply::size_bytes).sum();
        self.update_charge();
        resume_at
    }

    fn update_charge(&mut self) {
        // The capacity of an idle outbox is not charged, since it is part of what any stream costs.
        let slots = self.replies.capacity().saturating_sub(IDLE_REPLIES);
        self.charge.set(slots * size_of::<WatchReply>());
    }
}
