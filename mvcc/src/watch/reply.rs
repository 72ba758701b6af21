//! One response on a watch stream. It refers to its events instead of copying them, so the connection can
//! write them out in pieces.

use std::ops::Range;
use std::sync::Arc;

use retcd_formats::{Revision, wire};

use super::events::EventRun;
use super::pool::EncodedEvent;
use crate::HeaderFields;

/// A `WatchResponse` whose events are already encoded, and are shared with other replies.
#[derive(Clone, Default)]
pub struct WatchReply {
    pub(super) revision: Revision,
    pub(super) watch_id: i64,
    pub(super) created: bool,
    pub(super) canceled: bool,
    pub(super) compact_revision: Revision,
    pub(super) cancel_reason: Box<str>,
    pub(super) run: Option<Arc<EventRun>>,
    /// Which of the run's events this reply has. Only a fragment has fewer than all.
    pub(super) part: Range<usize>,
    pub(super) events_bytes: usize,
    pub(super) may_fragment: bool,
    pub(super) fragment: bool,
}

impl WatchReply {
    /// The watch id of replies that concern the whole stream, or a watch that was refused.
    pub(super) const NO_WATCH: i64 = -1;
    /// The most that the fields other than the events take in a reply that has events.
    const HEAD_BYTES_MAX: usize = 64;

    pub(super) fn of_events(watch_id: i64, run: &Arc<EventRun>, may_fragment: bool) -> WatchReply {
        WatchReply {
            revision: run.revision,
            watch_id,
            run: Some(Arc::clone(run)),
            part: 0..run.events.len(),
            events_bytes: run.bytes,
            may_fragment,
            ..WatchReply::default()
        }
    }

    pub fn encode(&self, header_fields: HeaderFields, out: &mut Vec<u8>) {
        self.encode_head(header_fields, out);
        for event in self.events() {
            out.extend_from_slice(&event.encoded);
        }
    }

    /// Appends all fields but the events, which follow them in the message.
    pub fn encode_head(&self, header_fields: HeaderFields, out: &mut Vec<u8>) {
        header_fields.put_header(self.revision, out);
        wire::put_int(out, 2, self.watch_id);
        wire::put_int(out, 3, self.created.into());
        wire::put_int(out, 4, self.canceled.into());
        wire::put_int(out, 5, self.compact_revision.0);
        wire::put_bytes(out, 6, self.cancel_reason.as_bytes());
        wire::put_int(out, 7, self.fragment.into());
    }

    /// The encoding of the event at position `number`, or `None` after the last event.
    pub fn encoded_event(&self, number: usize) -> Option<&[u8]> {
        self.events().get(number).map(|event| &*event.encoded)
    }

    /// The length of all encoded events.
    pub fn events_bytes(&self) -> usize {
        self.events_bytes
    }

    /// The approximate length of the encoded message.
    pub fn size_bytes(&self) -> usize {
        Self::HEAD_BYTES_MAX + self.cancel_reason.len() + self.events_bytes
    }

    pub(super) fn is_progress(&self) -> bool {
        self.run.is_none() && !self.created && !self.canceled
    }

    /// Splits off a first fragment, if the watcher allows that and the reply would reach `bytes_max`.
    pub(super) fn split_fragment(&mut self, bytes_max: usize) -> Option<WatchReply> {
        let room = bytes_max.saturating_sub(Self::HEAD_BYTES_MAX);
        if !self.may_fragment || self.events_bytes < room {
            return None;
        }
        let mut taken_bytes = 0;
        for (taken, event) in self.events().iter().enumerate() {
            if taken > 0 && taken_bytes + event.encoded.len() >= room {
                let part = self.part.start..self.part.start + taken;
                self.part.start = part.end;
                self.events_bytes -= taken_bytes;
                return Some(WatchReply { part, events_bytes: taken_bytes, fragment: true, ..self.clone() });
            }
            taken_bytes += event.encoded.len();
        }
        None
    }

    fn events(&self) -> &[Arc<EncodedEvent>] {
        self.run.as_ref().map_or(&[], |run| &run.events[self.part.clone()])
    }
}
