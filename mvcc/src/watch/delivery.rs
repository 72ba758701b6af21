//! Matches a stretch of rows against many watchers at once. New batches and passes over history are both
//! delivered this way, at a cost of their rows plus their events.

use std::ops::Range;
use std::sync::Arc;

use hashbrown::HashMap;
use retcd_formats::{Revision, RowRevision};

use super::events::{EventEncoder, EventSelection, RunBuilder};
use super::horizon::CompactionHorizon;
use super::hub::{WatchHub, WatcherPosition};
use super::pool::EncodedEvent;
use crate::View;
use crate::row::Row;

/// A batch is sent in deliveries of about this much memory, and the limit is enforced after each.
const DELIVERY_BYTES_MAX: usize = 2 << 20;

/// The events of some consecutive whole revisions, for the current watchers or for those of one pass.
#[derive(Default)]
pub(super) struct Delivery {
    pub recipients: Vec<Recipients>,
    /// The slots of the watchers that cannot take their events now, each with the revision at which it must
    /// resume.
    pub left_behind: Vec<(usize, Revision)>,
    /// The first revision that was left out because the delivery was full.
    pub stopped_at: Option<Revision>,
}

/// The watchers of one range that want the same events.
pub(super) struct Recipients {
    selection: EventSelection,
    pub slots: Vec<usize>,
    pub events: RunBuilder,
    /// The revision for which they need a previous value that cannot be read. Their events end before it.
    damaged_at: Option<Revision>,
}

impl WatchHub {
    /// Sends the events between the hub's view and `view`.
    pub fn advance(&mut self, view: Arc<View>) {
        let before = std::mem::replace(&mut self.view, Arc::clone(&view));
        assert!(
            view.revision >= before.revision,
            "the revision never falls, or watchers would be sent one twice"
        );
        assert!(view.compacted >= before.compacted, "the compacted revision never falls");
        if view.compacted != before.compacted {
            self.horizon = CompactionHorizon::of_new_compaction(&view);
        }
        let mut next = before.revision.next();
        while next <= view.revision && !self.watchers.is_empty() {
            let encoder = EventEncoder { view: &view, pool: &self.pool, oldest: view.floor };
            let rows = view.rows(RowRevision::first_of(next));
            let collected = itertools::process_results(rows, |rows| {
                Delivery::collect(self, None, &encoder, rows, DELIVERY_BYTES_MAX)
            });
            // New rows are read from the db if their batch was committed before it was published.
            let Ok(delivery) = collected else {
                self.leave_current_behind(next);
                return;
            };
            next = delivery.stopped_at.unwrap_or(view.revision.next());
            self.deliver(delivery, None);
            self.end_delivery(None);
        }
    }

    /// Queues a delivery's events for their watchers. `read_through`, if given, is the revision in the header
    /// of each watcher's last reply. Otherwise that header has the revision of the reply's last event.
    pub fn deliver(&mut self, delivery: Delivery, read_through: Option<Revision>) {
        for recipients in delivery.recipients {
            let Recipients { slots, events, damaged_at, .. } = recipients;
            let read_through = read_through.map(|revision| damaged_at.map_or(revision, Revision::previous));
            let runs = events.finish(read_through, &self.pool);
            for slot in slots {
                self.send_events(slot, &runs);
                if let Some(revision) = damaged_at {
                    self.leave_at_damage(slot, revision);
                }
            }
        }
        for (slot, revision) in delivery.left_behind {
            self.set_position(slot, WatcherPosition::Behind(revision));
        }
    }
}

impl Delivery {
    /// Collects for the current watchers, or for those of a pass, until it holds `bytes_max` of memory.
    /// The rows must ascend.
    pub fn collect<'a>(
        hub: &WatchHub,
        pass: Option<usize>,
        encoder: &EventEncoder<'_>,
        rows: impl Iterator<Item = Row<'a>>,
        bytes_max: usize,
    ) -> Delivery {
        let intervals = pass.map_or(&hub.intervals, |pass| &hub.passes.get(pass).intervals);
        let mut delivery = Delivery::default();
        let mut recipients_of_group: HashMap<usize, Range<usize>> = HashMap::new();
        let mut groups = Vec::new();
        let mut bytes = 0;
        let mut revision = Revision::ZERO;
        for row in rows {
            if row.main() != revision && bytes >= bytes_max {
                delivery.stopped_at = Some(row.main());
                break;
            }
            revision = row.main();
            intervals.holding(row.fields.key, &mut |group| groups.push(group));
            // The row's event without and with the previous value. Each is encoded when it is first wanted.
            let mut events: [Option<Arc<EncodedEvent>>; 2] = [None, None];
            let mut is_previous_damaged = false;
            for group in groups.drain(..) {
                // A group's watchers are admitted at the first row in their range.
                let admitted = recipients_of_group
                    .entry(group)
                    .or_insert_with(|| delivery.admit(hub, pass, group, revision))
                    .clone();
                for recipients in &mut delivery.recipients[admitted] {
                    let selection = recipients.selection;
                    if !selection.wants(row.key) || recipients.damaged_at.is_some() {
                        continue;
                    }
                    let event = &mut events[usize::from(selection.prev_kv)];
                    let has_failed = selection.prev_kv && is_previous_damaged;
                    if event.is_none() && !has_failed {
                        // The fault is not kept, since each watcher meets it again on its own stream.
                        *event = encoder.event(&row, selection.prev_kv).ok();
                        bytes += event.as_ref().map_or(0, |event| event.encoded.len());
                    }
                    let Some(event) = event else {
                        is_previous_damaged = true;
                        recipients.events.abandon(revision);
                        recipients.damaged_at = Some(revision);
                        continue;
                    };
                    recipients.events.push(Arc::clone(event), encoder.pool);
                    bytes += size_of::<Arc<EncodedEvent>>();
                }
            }
        }
        delivery
    }

    /// Divides the watchers of a group, whose first event is at `revision`, by the events that they want.
    /// Returns the positions of their entries in `recipients`.
    fn admit(
        &mut self,
        hub: &WatchHub,
        pass: Option<usize>,
        group: usize,
        revision: Revision,
    ) -> Range<usize> {
        let first = self.recipients.len();
        match pass {
            Some(pass) => {
                for &slot in &hub.passes.get(pass).members[&group] {
                    self.admit_watcher(hub, slot, revision, first);
                }
            }
            None => {
                for &slot in &hub.groups[group].members {
                    if hub.watchers[slot].position == WatcherPosition::Current {
                        self.admit_watcher(hub, slot, revision, first);
                    }
                }
            }
        }
        first..self.recipients.len()
    }

    /// Adds a watcher to the recipients of its group, which start at position `first`. It is left behind
    /// instead if it starts after `revision` or its stream is full, and skipped if it starts in the future.
    fn admit_watcher(&mut self, hub: &WatchHub, slot: usize, revision: Revision, first: usize) {
        let watcher = &hub.watchers[slot];
        let start_revision = watcher.options.start_revision;
        let selection = watcher.options.selection;
        if start_revision > hub.view.revision {
            return;
        }
        if start_revision > revision || hub.streams[watcher.stream].outbox.is_full() {
            self.left_behind.push((slot, revision.max(start_revision)));
            return;
        }
        match self.recipients[first..].iter_mut().find(|known| known.selection == selection) {
            Some(recipients) => recipients.slots.push(slot),
            None => {
                let events = RunBuilder::default();
                self.recipients.push(Recipients { selection, slots: vec![slot], events, damaged_at: None });
            }
        }
    }
}
