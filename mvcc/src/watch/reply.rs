use bytes::Bytes;
use prost::encoding::{decode_key, decode_varint};
use retcd_formats::wire;

use crate::Stamp;

/// A `WatchResponse` whose events are already encoded.
#[derive(Clone, Debug, Default)]
pub struct WatchReply {
    pub(super) revision: i64,
    pub(super) watch_id: i64,
    pub(super) created: bool,
    pub(super) canceled: bool,
    pub(super) compact_revision: i64,
    pub(super) cancel_reason: String,
    pub(super) events: Bytes,
    pub(super) may_fragment: bool,
    pub(super) fragment: bool,
}

impl WatchReply {
    /// The id of replies that concern the whole stream, or a watch that never came to be.
    pub(super) const NO_WATCH: i64 = -1;
    /// The most that the fields other than the events take in a reply that has events.
    const HEAD_BYTES_MAX: usize = 64;

    pub fn encode(&self, stamp: Stamp, out: &mut Vec<u8>) {
        stamp.put_header(self.revision, out);
        wire::put_int(out, 2, self.watch_id);
        wire::put_int(out, 3, self.created.into());
        wire::put_int(out, 4, self.canceled.into());
        wire::put_int(out, 5, self.compact_revision);
        wire::put_bytes(out, 6, self.cancel_reason.as_bytes());
        wire::put_int(out, 7, self.fragment.into());
        out.extend_from_slice(&self.events);
    }

    pub fn size_bytes(&self) -> usize {
        size_of::<WatchReply>() + self.events.len()
    }

    /// Splits off a first fragment, if the watcher allows that and the reply would reach `bytes_max`.
    pub(super) fn split_fragment(&mut self, bytes_max: usize) -> Option<WatchReply> {
        let room = bytes_max.saturating_sub(Self::HEAD_BYTES_MAX);
        if !self.may_fragment || self.events.len() < room {
            return None;
        }
        let (mut rest, mut taken) = (&self.events[..], 0);
        while !rest.is_empty() {
            let len =
                decode_key(&mut rest).and_then(|_| decode_varint(&mut rest)).expect("we framed these events");
            rest = &rest[len as usize..];
            let end = self.events.len() - rest.len();
            if taken > 0 && end >= room {
                return Some(WatchReply {
                    events: self.events.split_to(taken),
                    fragment: true,
                    ..self.clone()
                });
            }
            taken = end;
        }
        None
    }
}
