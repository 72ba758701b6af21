//! Watchers that move from member to member, and must see each change of their keys once and in order.

use std::task::{Context, Poll, Waker};

use fastrand::Rng;
use prost::Message;
use retcd_core::SharedState;
use retcd_formats::Revision;
use retcd_formats::etcdserverpb::{WatchCreateRequest, WatchResponse};
use retcd_formats::mvccpb::event::EventType;
use retcd_mvcc::{HeaderFields, StoreFault, WatchStream};

use crate::history::SimHistory;
use crate::model::KeySpan;
use crate::workload;

pub struct SimWatcher {
    keys: KeySpan,
    /// The first revision of which it has not heard.
    pub next: Revision,
}

impl SimWatcher {
    pub fn new(rng: &mut Rng) -> SimWatcher {
        SimWatcher {
            keys: if rng.bool() { workload::all_keys() } else { workload::some_keys(rng) },
            next: Revision::FIRST,
        }
    }

    /// Opens the watch at a member, which may be behind the watcher or have compacted what it needs.
    pub fn resume_at(&self, shared: &SharedState) -> WatchStream {
        let mut stream = shared.watches.open_stream(usize::MAX);
        let KeySpan { start: key, end: range_end } = self.keys.clone();
        stream.create(
            &WatchCreateRequest { key, range_end, start_revision: self.next.0, ..Default::default() },
            |_| Ok(()),
        );
        stream
    }

    /// Checks the replies that are ready, and says whether the watch goes on.
    pub fn read(&mut self, stream: &mut WatchStream, history: &mut SimHistory) -> Result<bool, StoreFault> {
        let Poll::Ready(replies) = stream.poll_replies(&mut Context::from_waker(Waker::noop()), 4096, true)
        else {
            return Ok(true);
        };
        for reply in replies? {
            let mut encoded = Vec::new();
            reply.encode(HeaderFields::default(), &mut encoded);
            let response = WatchResponse::decode(&*encoded).expect("a response");
            if response.canceled {
                self.take_cancellation(Revision(response.compact_revision), history);
                return Ok(false);
            }
            if !response.created {
                self.take_events(response, history);
            }
        }
        Ok(true)
    }

    fn take_cancellation(&mut self, compact_revision: Revision, history: &mut SimHistory) {
        // The compaction's own revision counts as compacted too, where its deletions may have been removed.
        let is_justified = (self.next.next()..=history.model.compacted.next()).contains(&compact_revision);
        assert!(is_justified, "a watch at {} was cancelled for {compact_revision}", self.next);
        self.next = compact_revision;
        history.coverage.note("watch compacted");
    }

    /// A response without events is a progress notice, which says that there were none up to its revision.
    fn take_events(&mut self, WatchResponse { header, events, .. }: WatchResponse, history: &mut SimHistory) {
        let mut changes = Vec::new();
        for event in events {
            let is_deletion = event.r#type() == EventType::Delete;
            let kv = event.kv.expect("a key");
            assert_eq!(is_deletion, kv.version == 0, "the type of the event at {}", kv.mod_revision);
            changes.push(kv);
        }
        let through =
            Revision(changes.last().map_or(header.expect("a header").revision, |kv| kv.mod_revision));
        let possible = self.next.previous()..=history.model.revision;
        assert!(possible.contains(&through), "a watch at {} is told of {through}", self.next);
        let expected = history.model.changes(&self.keys, self.next..=through);
        assert!(changes == expected, "the events of revisions {} to {through} differ", self.next);
        self.next = through.next();
        history.coverage.note(if changes.is_empty() { "watch progress" } else { "watch events" });
    }
}
