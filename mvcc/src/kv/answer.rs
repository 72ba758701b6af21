//! The answer to a write.
//!
//! Apply does only what changes state. It notes the shape of the answer, and for each range or previous
//! value the moment at which to read it. The member that was asked reads those afterwards, from views, so
//! that a large answer neither holds up other writes nor costs the other members anything.

use std::sync::Arc;

use retcd_formats::etcdserverpb::RangeRequest;
use retcd_formats::wire;

use super::{HeaderFields, RangeCursor, Weight};
use crate::index::Moment;
use crate::{Fault, Pin, Pins, Result, View};

/// Enough for a header and for a transaction of one operation.
const FRAME_BYTES_USUAL: usize = 64;
const PARTS_USUAL: usize = 8;

pub enum WriteAnswer {
    /// An encoded response.
    Complete(Vec<u8>),
    Outline(Box<Outline>),
}

/// A response whose key-values have yet to be read.
pub struct Outline {
    parts: Vec<Part>,
    pub reads: Vec<DeferredRead>,
    /// Keeps the revisions of the reads from being compacted away.
    pub pin: Pin,
}

/// A range of a transaction, or the previous values of a put or a delete.
pub struct DeferredRead {
    request: RangeRequest,
    moment: Moment,
    /// The field that previous values go in. Without one, this is the body of a `RangeResponse`.
    previous_field: Option<u32>,
}

/// All of a response but its reads.
pub struct Frame {
    pub bytes: Vec<u8>,
    /// For each read, the position in `bytes` where it belongs.
    pub gaps: Vec<usize>,
}

#[derive(Clone, Copy)]
enum Part {
    Header {
        header_fields: HeaderFields,
        revision: i64,
    },
    Int {
        field: u32,
        value: i64,
    },
    /// A nested message begins. While lengths are worked out, `len` first holds where it does.
    Begin {
        field: u32,
        len: usize,
    },
    End {
        begin: usize,
    },
    Read,
}

/// Notes an answer as its write is applied. If nobody here waits for one, it notes nothing.
pub(crate) struct Outliner {
    header_fields: Option<HeaderFields>,
    parts: Vec<Part>,
    reads: Vec<DeferredRead>,
}

impl Outliner {
    /// The answer begins with its header, whose revision is known only at the end.
    pub fn new(header_fields: Option<HeaderFields>) -> Outliner {
        let mut parts = Vec::new();
        if let Some(header_fields) = header_fields {
            parts.reserve(PARTS_USUAL);
            parts.push(Part::Header { header_fields, revision: 0 });
        }
        Outliner { header_fields, parts, reads: Vec::new() }
    }

    /// The header of a response inside a transaction, which has only a revision.
    pub fn inner_header(&mut self, revision: i64) {
        self.push(Part::Header { header_fields: HeaderFields::default(), revision });
    }

    pub fn int(&mut self, field: u32, value: i64) {
        self.push(Part::Int { field, value });
    }

    /// A message field with what `content` notes.
    pub fn nested<T>(&mut self, field: u32, content: impl FnOnce(&mut Outliner) -> T) -> T {
        let begin = self.parts.len();
        self.push(Part::Begin { field, len: 0 });
        let result = content(self);
        self.push(Part::End { begin });
        result
    }

    /// The keys, and the totals after them, that the request finds at `moment`.
    pub fn range(&mut self, request: &RangeRequest, moment: Moment) {
        self.read(|| DeferredRead { request: request.clone(), moment, previous_field: None });
    }

    /// The keys that `request` finds at `moment`, each as a `field`.
    pub fn previous(&mut self, field: u32, request: RangeRequest, moment: Moment) {
        self.read(|| DeferredRead { request, moment, previous_field: Some(field) });
    }

    pub fn finish(mut self, revision: i64, pins: &Pins) -> WriteAnswer {
        let Some(header_fields) = self.header_fields else { return WriteAnswer::default() };
        self.parts[0] = Part::Header { header_fields, revision };
        let Some(oldest) = self.reads.iter().map(|read| read.moment.whole_revision()).min() else {
            return frame(&mut self.parts, &[]).bytes.into();
        };
        let outline = Outline { parts: self.parts, reads: self.reads, pin: pins.pin_uncompacted(oldest) };
        WriteAnswer::Outline(Box::new(outline))
    }

    fn read(&mut self, read: impl FnOnce() -> DeferredRead) {
        if self.header_fields.is_some() {
            self.parts.push(Part::Read);
            self.reads.push(read());
        }
    }

    fn push(&mut self, part: Part) {
        if self.header_fields.is_some() {
            self.parts.push(part);
        }
    }
}

impl WriteAnswer {
    /// The whole response, however large. `view` must be one that was sealed after the write.
    pub fn encode(self, view: &Arc<View>) -> Result<Vec<u8>> {
        match self {
            WriteAnswer::Complete(encoded) => Ok(encoded),
            WriteAnswer::Outline(mut outline) => {
                let view = outline.pin.view(view);
                outline.encode(&view)
            }
        }
    }
}

impl Default for WriteAnswer {
    fn default() -> WriteAnswer {
        WriteAnswer::Complete(Vec::new())
    }
}

impl From<Vec<u8>> for WriteAnswer {
    fn from(encoded: Vec<u8>) -> WriteAnswer {
        WriteAnswer::Complete(encoded)
    }
}

impl Outline {
    /// `read_lens` has the size of each read.
    pub fn frame(&mut self, read_lens: &[usize]) -> Frame {
        frame(&mut self.parts, read_lens)
    }

    /// The whole response, however large.
    pub fn encode(&mut self, view: &View) -> Result<Vec<u8>> {
        let mut contents = Vec::new();
        let mut read_lens = Vec::with_capacity(self.reads.len());
        for read in &self.reads {
            let start = contents.len();
            read.encode(view, &mut contents)?;
            read_lens.push(contents.len() - start);
        }
        let Frame { bytes, gaps } = self.frame(&read_lens);
        let mut out = Vec::with_capacity(bytes.len() + contents.len());
        let (mut framed, mut contents) = (0, &contents[..]);
        for (gap, len) in gaps.into_iter().zip(read_lens) {
            out.extend_from_slice(&bytes[framed..gap]);
            out.extend_from_slice(&contents[..len]);
            framed = gap;
            contents = &contents[len..];
        }
        out.extend_from_slice(&bytes[framed..]);
        Ok(out)
    }
}

impl DeferredRead {
    /// The read in pieces, unless it has to be sorted or filtered as a whole.
    pub fn cursor(&self, view: &View) -> Option<RangeCursor> {
        if !RangeCursor::serves(&self.request) && !self.request.count_only {
            return None;
        }
        let cursor = RangeCursor::at(view, &self.request, self.moment);
        Some(match self.previous_field {
            Some(field) => cursor.of_previous_values(field),
            None => cursor,
        })
    }

    pub fn encode(&self, view: &View, out: &mut Vec<u8>) -> Result<()> {
        match self.cursor(view) {
            Some(cursor) => cursor.fill_to_end(view, out),
            None => Ok(view.sorted_range(&self.request, self.moment, out)?),
        }
    }

    /// How many keys it would go through. It is quick.
    pub fn keys_visited(&self, view: &View) -> i64 {
        view.keys_visited_at(&self.request, self.moment)
    }

    pub fn weigh(&self, view: &View) -> Result<Weight, Fault> {
        view.weigh_at(&self.request, self.moment)
    }
}

/// A message begins with its length, so a first pass works those out.
fn frame(parts: &mut [Part], read_lens: &[usize]) -> Frame {
    let mut position = 0;
    let mut lens = read_lens.iter();
    for at in 0..parts.len() {
        match parts[at] {
            Part::Header { header_fields, revision } => position += header_fields.header_len(revision),
            Part::Int { field, value } => position += wire::int_len(field, value),
            Part::Begin { field, .. } => parts[at] = Part::Begin { field, len: position },
            Part::End { begin } => {
                let Part::Begin { field, len: start } = parts[begin] else {
                    unreachable!("an end names its beginning")
                };
                let len = position - start;
                parts[begin] = Part::Begin { field, len };
                position = start + wire::encoded_len(field, len);
            }
            Part::Read => position += lens.next().expect("a length for each read"),
        }
    }

    let mut frame = Frame { bytes: Vec::with_capacity(FRAME_BYTES_USUAL), gaps: Vec::new() };
    for part in parts {
        match *part {
            Part::Header { header_fields, revision } => header_fields.put_header(revision, &mut frame.bytes),
            Part::Int { field, value } => wire::put_int(&mut frame.bytes, field, value),
            Part::Begin { field, len } => wire::put_prefix(&mut frame.bytes, field, len),
            Part::End { .. } => {}
            Part::Read => frame.gaps.push(frame.bytes.len()),
        }
    }
    frame
}
