//! Watchers that move from member to member, and must see each change of their keys once and in order.

use std::task::{Context, Poll, Waker};

use fastrand::Rng;
use prost::Message;
use retcd_core::SharedState;
use retcd_formats::etcdserverpb::{WatchCreateRequest, WatchResponse};
use retcd_formats::mvccpb::event::EventType;
use retcd_mvcc::{Fault, HeaderFields, WatchStream};

use crate::calls;
use crate::history::History;
use crate::model::Keys;

pub struct Watcher {
    keys: Keys,
    /// The first revision of which it has not heard.
    pub next: i64,
}

impl Watcher {
    pub fn new(rng: &mut Rng) -> Watcher {
        Watcher { keys: if rng.bool() { calls::all_keys() } else { calls::some_keys(rng) }, next: 1 }
    }

    /// The member may be behind it, or have compacted what it needs.
    pub fn resume_at(&self, shared: &SharedState) -> WatchStream {
        let (mut stream, Keys { start: key, end: range_end }) =
            (shared.watches.open_stream(usize::MAX), self.keys.clone());
        stream.create(
            &WatchCreateRequest { key, range_end, start_revision: self.next, ..Default::default() },
            |_| Ok(()),
        );
        stream
    }

    /// Says whether the watch goes on.
    pub fn read(&mut self, stream: &mut WatchStream, history: &mut History) -> Result<bool, Fault> {
        let Poll::Ready(replies) = stream.poll_replies(&mut Context::from_waker(Waker::noop()), 4096, true)
        else {
            return Ok(true);
        };
        Ok(replies?.iter().all(|reply| {
            let mut encoded = Vec::new();
            reply.encode(HeaderFields::default(), &mut encoded);
            self.take(WatchResponse::decode(&*encoded).expect("a response"), history)
        }))
    }

    fn take(&mut self, response: WatchResponse, history: &mut History) -> bool {
        let WatchResponse { header, created, canceled, compact_revision, events, .. } = response;
        if canceled {
            // After a restart or a snapshot, a compaction's own revision may count as compacted too.
            let last =
                history.model.compacted.max(self.next + i64::from(self.next <= history.model.compacted));
            let lost = self.next + 1..=last;
            assert!(
                lost.contains(&compact_revision),
                "a watch at {} was cancelled for {compact_revision}",
                self.next
            );
            self.next = compact_revision;
            history.coverage.note("watch compacted");
        } else if !created {
            let changes = Vec::from_iter(events.iter().map(|event| event.kv.clone().expect("a key")));
            let through = changes.last().map_or(header.expect("a header").revision, |kv| kv.mod_revision);
            assert!(
                (self.next - 1..=history.model.revision).contains(&through),
                "a watch at {} is told of {through}",
                self.next
            );
            let expected = history.model.changes(&self.keys, self.next..=through);
            assert!(changes == expected, "the events of revisions {} to {through} differ", self.next);
            assert!(
                events
                    .iter()
                    .zip(&changes)
                    .all(|(event, kv)| (event.r#type() == EventType::Delete) == (kv.version == 0))
            );
            self.next = through + 1;
            history.coverage.note(if events.is_empty() { "watch progress" } else { "watch events" });
        }
        !canceled
    }
}
