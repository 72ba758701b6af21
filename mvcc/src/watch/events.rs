//! Encodes rows as watch events, and divides a watcher's events into runs, one for each response. A run
//! always holds whole revisions.

use std::sync::Arc;

use retcd_formats::{KeyValueRef, Revision, RowKey, wire};

use super::pool::{EncodedEvent, EventId, EventPool, MemoryCharge};
use crate::row::Row;
use crate::{Result, StoreFault, View};

/// The field number of `events` in a `WatchResponse`.
const EVENTS_FIELD: u32 = 11;
/// The field numbers of one event.
const TYPE: u32 = 1;
const KV: u32 = 2;
const PREV_KV: u32 = 3;
/// Revisions share a response up to this size. A response that has begun cannot be evicted to free
/// memory if its client stops reading, so it is small.
const RUN_BYTES_MAX: usize = 32 << 10;

/// What a watcher wants of the events in its range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct EventSelection {
    pub puts: bool,
    pub deletes: bool,
    pub prev_kv: bool,
}

/// The events of one response, which are whole revisions. Watchers that want the same events share it.
pub(super) struct EventRun {
    pub first_revision: Revision,
    /// The revision in the response's header. No event up to this revision is still to come.
    pub revision: Revision,
    pub events: Vec<Arc<EncodedEvent>>,
    pub bytes: usize,
    _charge: MemoryCharge,
}

pub(super) struct EventEncoder<'a> {
    pub view: &'a View,
    pub pool: &'a Arc<EventPool>,
    /// The oldest revision at which a previous value may be looked up.
    pub oldest: Revision,
}

/// Takes events in revision order, and makes runs of them.
#[derive(Default)]
pub(super) struct RunBuilder {
    runs: Vec<Arc<EventRun>>,
    events: Vec<Arc<EncodedEvent>>,
    bytes: usize,
    /// How many of `events` belong to revisions before the last one.
    whole_events: usize,
}

impl EventSelection {
    pub fn wants(self, row: RowKey) -> bool {
        if row.tombstone { self.deletes } else { self.puts }
    }
}

impl EventEncoder<'_> {
    /// The row's event, shared with any reply that already holds it. It fails only if the previous value
    /// cannot be read.
    pub fn event(&self, row: &Row<'_>, prev_kv: bool) -> Result<Arc<EncodedEvent>, StoreFault> {
        let key_existed = row.key.tombstone || row.fields.create_revision != row.main();
        let with_previous = prev_kv && key_existed && row.main() > self.oldest;
        let id = EventId { revision: row.key.revision, with_previous };
        self.pool.share(id, || {
            let previous =
                if with_previous { self.view.get(row.fields.key, row.main().previous())? } else { None };
            Ok(encode(row, previous))
        })
    }
}

impl RunBuilder {
    pub fn push(&mut self, event: Arc<EncodedEvent>, pool: &Arc<EventPool>) {
        if self.events.last().is_some_and(|last| last.revision() != event.revision()) {
            self.whole_events = self.events.len();
        }
        self.bytes += event.encoded.len();
        self.events.push(event);
        if self.bytes > RUN_BYTES_MAX && self.whole_events > 0 {
            let last_revision = self.events.split_off(self.whole_events);
            let earlier_revisions = std::mem::replace(&mut self.events, last_revision);
            let run = EventRun::new(earlier_revisions, pool);
            self.bytes -= run.bytes;
            self.whole_events = 0;
            self.runs.push(Arc::new(run));
        }
    }

    /// Takes back the events of `revision`, which cannot be completed. No later event may have been pushed.
    pub fn abandon(&mut self, revision: Revision) {
        while let Some(event) = self.events.pop_if(|event| event.revision() == revision) {
            self.bytes -= event.encoded.len();
        }
    }

    /// Returns the runs. `read_through`, if given, is the revision in the last run's header. Otherwise that
    /// header has the revision of the last event.
    pub fn finish(mut self, read_through: Option<Revision>, pool: &Arc<EventPool>) -> Vec<Arc<EventRun>> {
        if !self.events.is_empty() {
            let mut run = EventRun::new(self.events, pool);
            run.revision = read_through.unwrap_or(run.revision);
            self.runs.push(Arc::new(run));
        }
        self.runs
    }
}

impl EventRun {
    /// There must be at least one event.
    fn new(events: Vec<Arc<EncodedEvent>>, pool: &Arc<EventPool>) -> EventRun {
        EventRun {
            first_revision: events[0].revision(),
            revision: events[events.len() - 1].revision(),
            bytes: events.iter().map(|event| event.encoded.len()).sum(),
            _charge: pool.charge(size_of::<EventRun>() + events.capacity() * size_of::<Arc<EncodedEvent>>()),
            events,
        }
    }
}

fn encode(row: &Row<'_>, previous: Option<Row<'_>>) -> Vec<u8> {
    let deleted = row.key.tombstone;
    let deletion = KeyValueRef { mod_revision: row.main(), ..row.fields };
    let kv_len = if deleted { deletion.encoded_len() } else { row.encoded.len() };
    let previous_len = previous.map_or(0, |previous| wire::encoded_len(PREV_KV, previous.encoded.len()));
    let len = wire::int_len(TYPE, deleted.into()) + wire::encoded_len(KV, kv_len) + previous_len;

    let mut out = Vec::with_capacity(wire::encoded_len(EVENTS_FIELD, len));
    wire::put_prefix(&mut out, EVENTS_FIELD, len);
    let start = out.len();
    wire::put_int(&mut out, TYPE, deleted.into());
    if deleted {
        deletion.encode_as_field(&mut out, KV);
    } else {
        wire::put_encoded(&mut out, KV, row.encoded);
    }
    if let Some(previous) = previous {
        wire::put_encoded(&mut out, PREV_KV, previous.encoded);
    }
    assert_eq!(out.len() - start, len, "an event is as long as its prefix says");
    out
}
