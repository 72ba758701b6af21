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
use crate::row::Row;
use crate::{Result, StoreFault, View};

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
}

impl WatchHub {
    /// Sends the events between the hub's view and `view`.
    pub fn advance(&mut self, view: Arc<View>) -> Result<(), StoreFault> {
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
            let delivery = Delivery::collect(self, None, &encoder, rows, DELIVERY_BYTES_MAX)?;
            next = delivery.stopped_at.unwrap_or(view.revision.next());
            self.deliver(delivery, None);
            self.end_delivery(None);
        }
        Ok(())
    }

    /// Queues a delivery's events for their watchers. `read_through`, if given, is the revision in the header
    /// of each watcher's last reply. Otherwise that header has the revision of the reply's last event.
    pub fn deliver(&mut self, delivery: Delivery, read_through: Option<Revision>) {
        for recipients in delivery.recipients {
            let runs = recipients.events.finish(read_through, &self.pool);
            for slot in recipients.slots {
                self.send_events(slot, &runs);
            }
        }
        for (slot, revision) in delivery.left_behind {
            self.set_position(slot, WatcherPosition::Behind(revision));
        }
    }
}

impl Delivery {
    /// Collects for the current watchers, or for those of a pass, until it holds `bytes_max` of memory.
    pub fn collect<'a>(
        hub: &WatchHub,
        pass: Option<usize>,
        encoder: &EventEncoder<'_>,
        rows: impl Iterator<Item = Result<Row<'a>, StoreFault>>,
        bytes_max: usize,
    ) -> Result<Delivery, StoreFault> {
        let intervals = pass.map_or(&hub.intervals, |pass| &hub.passes.get(pass).intervals);
        let mut delivery = Delivery::default();
        let mut recipients_of_group: HashMap<usize, Range<usize>> = HashMap::new();
        let mut groups = Vec::new();
        let mut bytes = 0;
        let mut revision = Revision::ZERO;
        for row in rows {
            let row = row?;
            if row.main() != revision && bytes >= bytes_max {
                delivery.stopped_at = Some(row.main());
                break;
            }
            revision = row.main();
            intervals.holding(row.fields.key, &mut |group| groups.push(group));
            // The row's event without and with the previous value. Each is encoded when it is first wanted.
            let mut events: [Option<Arc<EncodedEvent>>; 2] = [None, None];
            for group in groups.drain(..) {
                // A group's watchers are admitted at the first row in their range.
                let admitted = recipients_of_group
                    .entry(group)
                    .or_insert_with(|| delivery.admit(hub, pass, group, revision))
                    .clone();
                for recipients in &mut delivery.recipients[admitted] {
                    let selection = recipients.selection;
                    if !selection.wants(&row) {
                        continue;
                    }
                    let event = match &mut events[usize::from(selection.prev_kv)] {
                        Some(event) => event,
                        unmade => {
                            let event = encoder.event(&row, selection.prev_kv)?;
                            bytes += event.encoded.len();
                            unmade.insert(event)
                        }
                    };
                    recipients.events.push(Arc::clone(event), encoder.pool);
                    bytes += size_of::<Arc<EncodedEvent>>();
                }
            }
        }
        Ok(delivery)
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
                self.recipients.push(Recipients { selection, slots: vec![slot], events });
            }
        }
    }
}
