//! Encoding rows as the `events` of watch responses, once for all watchers that want the same.

use bytes::Bytes;
use retcd_formats::{KeyValueRef, wire};

use crate::view::Row;
use crate::{Fault, Result, View};

pub(super) const EVENTS_FIELD: u32 = 11;
/// Revisions share a response up to this size, well under the 4 MiB that many clients accept.
const RUN_BYTES_MAX: usize = 256 << 10;

/// What a watcher wants of the events in its range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Selection {
    pub puts: bool,
    pub deletes: bool,
    pub prev_kv: bool,
}

/// The events of one response: whole revisions, of which `revision` is the last.
#[derive(Clone)]
pub(super) struct Run {
    pub revision: i64,
    pub count: usize,
    pub events: Bytes,
}

pub(super) struct Encoder<'a> {
    view: &'a View,
    selection: Selection,
    /// The oldest revision at which a previous value may be looked up.
    oldest: i64,
    runs: Vec<Run>,
    open: Vec<u8>,
    /// The revisions in `open` that are complete, without their bytes, and how many bytes those are.
    whole: (Run, usize),
    revision: i64,
    count: usize,
}

impl<'a> Encoder<'a> {
    pub fn new(view: &'a View, selection: Selection, oldest: i64) -> Encoder<'a> {
        let whole = (Run { revision: 0, count: 0, events: Bytes::new() }, 0);
        Encoder { view, selection, oldest, runs: Vec::new(), open: Vec::new(), whole, revision: 0, count: 0 }
    }

    pub fn has_full_run(&self) -> bool {
        !self.runs.is_empty() || self.open.len() >= RUN_BYTES_MAX
    }

    pub fn push(&mut self, row: &Row<'_>) -> Result<(), Fault> {
        if !if row.key.tombstone { self.selection.deletes } else { self.selection.puts } {
            return Ok(());
        }
        if row.main() != self.revision {
            self.whole =
                (Run { revision: self.revision, count: self.count, events: Bytes::new() }, self.open.len());
            self.revision = row.main();
        }
        self.encode(row)?;
        self.count += 1;
        if self.open.len() > RUN_BYTES_MAX && self.whole.1 > 0 {
            let rest = self.open.split_off(std::mem::take(&mut self.whole.1));
            self.runs.push(Run { events: std::mem::replace(&mut self.open, rest).into(), ..self.whole.0 });
            self.count -= self.whole.0.count;
        }
        Ok(())
    }

    pub fn finish(mut self) -> Vec<Run> {
        if !self.open.is_empty() {
            self.runs.push(Run { revision: self.revision, count: self.count, events: self.open.into() });
        }
        self.runs
    }

    fn encode(&mut self, row: &Row<'_>) -> Result<(), Fault> {
        let (main, deleted) = (row.main(), row.key.tombstone);
        let has_previous =
            self.selection.prev_kv && main > self.oldest && (deleted || row.fields.create_revision != main);
        let previous = if has_previous { self.view.get(row.fields.key, main - 1)? } else { None };
        let deletion = KeyValueRef { mod_revision: main, ..row.fields };

        let kv_len = if deleted { deletion.encoded_len() } else { row.encoded.len() };
        let previous_len = previous.map_or(0, |previous| wire::encoded_len(3, previous.encoded.len()));
        let out = &mut self.open;
        wire::put_prefix(
            out,
            EVENTS_FIELD,
            wire::int_len(1, deleted.into()) + wire::encoded_len(2, kv_len) + previous_len,
        );
        wire::put_int(out, 1, deleted.into());
        match deleted {
            true => deletion.encode_as_field(out, 2),
            false => wire::put_encoded(out, 2, row.encoded),
        }
        if let Some(previous) = previous {
            wire::put_encoded(out, 3, previous.encoded);
        }
        Ok(())
    }
}
