//! The answer to a write.
//!
//! Apply does only what changes state. It records the outline of the answer, and for each range or previous
//! value the point in history at which to read it. The member that was asked does those reads afterwards,
//! from views, so that a large answer neither delays other writes nor costs the other members anything.

use std::sync::Arc;

use retcd_formats::etcdserverpb::RangeRequest;
use retcd_formats::{Revision, wire};

use super::{HeaderFields, MemoryEstimate, RangeCursor};
use crate::index::ReadPoint;
use crate::{Pin, Pins, Result, StoreFault, View};

/// Initial capacities, which are enough for a header and a transaction of one operation.
const FRAME_BYTES_USUAL: usize = 64;
const PARTS_USUAL: usize = 8;

/// What apply returns for a write: its response, or an outline if the response has key-values to read.
pub enum WriteAnswer {
    /// An encoded response.
    Complete(Vec<u8>),
    Outline(Box<Outline>),
}

/// A response whose key-values have yet to be read.
pub struct Outline {
    parts: Vec<AnswerPart>,
    pub reads: Vec<DeferredRead>,
    /// Keeps the revisions of the reads from being compacted away.
    pub pin: Pin,
}

/// A range of a transaction, or the previous values of a put or a delete.
pub struct DeferredRead {
    request: RangeRequest,
    point: ReadPoint,
    /// For previous values, the number of the field that they go in. `None` for the body of a
    /// `RangeResponse`.
    previous_field: Option<u32>,
}

/// An encoded response with gaps where the results of its reads belong.
pub struct AnswerFrame {
    pub bytes: Vec<u8>,
    /// For each read, the position in `bytes` where it belongs.
    pub gaps: Vec<usize>,
}

/// One element of a response, in the order of its encoding.
#[derive(Clone, Copy)]
enum AnswerPart {
    Header {
        header_fields: HeaderFields,
        revision: Revision,
    },
    Int {
        field: u32,
        value: i64,
    },
    /// The start of a nested message. While [`frame`] computes lengths, `len` first holds the position at
    /// which the message starts.
    Begin {
        field: u32,
        len: usize,
    },
    /// The end of the nested message whose `Begin` is the part at position `begin`.
    End {
        begin: usize,
    },
    /// The place of the next deferred read.
    Read,
}

/// Records an answer while its write is applied. It records nothing if `header_fields` is `None`, which means
/// that no client of this member waits for the answer.
pub(crate) struct OutlineBuilder {
    header_fields: Option<HeaderFields>,
    parts: Vec<AnswerPart>,
    reads: Vec<DeferredRead>,
}

impl OutlineBuilder {
    /// The answer begins with its header, whose revision is known only at the end.
    pub fn new(header_fields: Option<HeaderFields>) -> OutlineBuilder {
        let mut parts = Vec::new();
        if let Some(header_fields) = header_fields {
            parts.reserve(PARTS_USUAL);
            parts.push(AnswerPart::Header { header_fields, revision: Revision::ZERO });
        }
        OutlineBuilder { header_fields, parts, reads: Vec::new() }
    }

    /// The header of a response inside a transaction, which has only a revision.
    pub fn inner_header(&mut self, revision: Revision) {
        self.push(AnswerPart::Header { header_fields: HeaderFields::default(), revision });
    }

    pub fn int(&mut self, field: u32, value: i64) {
        self.push(AnswerPart::Int { field, value });
    }

    /// Records a message field, whose content is whatever `content` records.
    pub fn nested<T>(&mut self, field: u32, content: impl FnOnce(&mut OutlineBuilder) -> T) -> T {
        let begin = self.parts.len();
        self.push(AnswerPart::Begin { field, len: 0 });
        let result = content(self);
        self.push(AnswerPart::End { begin });
        result
    }

    /// Records a read of the keys that `request` finds at `point`, followed by the range's totals.
    pub fn range(&mut self, request: &RangeRequest, point: ReadPoint) {
        self.read(|| DeferredRead { request: request.clone(), point, previous_field: None });
    }

    /// Records a read of the keys that `request` finds at `point`, each to be encoded as the field `field`.
    pub fn previous(&mut self, field: u32, request: RangeRequest, point: ReadPoint) {
        self.read(|| DeferredRead { request, point, previous_field: Some(field) });
    }

    /// Ends the answer with `revision` in its header. If it has reads, their oldest revision is pinned.
    pub fn finish(mut self, revision: Revision, pins: &Pins) -> WriteAnswer {
        let Some(header_fields) = self.header_fields else { return WriteAnswer::default() };
        self.parts[0] = AnswerPart::Header { header_fields, revision };
        let Some(oldest) = self.reads.iter().map(|read| read.point.whole_revision()).min() else {
            return frame(&mut self.parts, &[]).bytes.into();
        };
        let outline = Outline { parts: self.parts, reads: self.reads, pin: pins.pin_uncompacted(oldest) };
        WriteAnswer::Outline(Box::new(outline))
    }

    fn read(&mut self, read: impl FnOnce() -> DeferredRead) {
        if self.header_fields.is_some() {
            self.parts.push(AnswerPart::Read);
            self.reads.push(read());
        }
    }

    fn push(&mut self, part: AnswerPart) {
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
    /// Encodes everything but the reads. `read_lens` gives the encoded length of each read.
    pub fn frame(&mut self, read_lens: &[usize]) -> AnswerFrame {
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
        let AnswerFrame { bytes, gaps } = self.frame(&read_lens);
        let mut out = Vec::with_capacity(bytes.len() + contents.len());
        let mut framed = 0;
        let mut contents = &contents[..];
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
    /// A cursor that does the read in pieces, or `None` if it must be sorted or filtered as a whole.
    pub fn cursor(&self, view: &View) -> Option<RangeCursor> {
        if !RangeCursor::serves(&self.request) && !self.request.count_only {
            return None;
        }
        let cursor = RangeCursor::at(view, &self.request, self.point);
        Some(match self.previous_field {
            Some(field) => cursor.of_previous_values(field),
            None => cursor,
        })
    }

    pub fn encode(&self, view: &View, out: &mut Vec<u8>) -> Result<()> {
        match self.cursor(view) {
            Some(cursor) => cursor.fill_to_end(view, out),
            None => Ok(view.sorted_range(&self.request, self.point, out)?),
        }
    }

    /// How many keys the read would visit. This is only a count in the index, so it is fast.
    pub fn keys_visited(&self, view: &View) -> i64 {
        view.keys_visited_at(&self.request, self.point)
    }

    pub fn estimate_memory(&self, view: &View) -> Result<MemoryEstimate, StoreFault> {
        view.estimate_memory_at(&self.request, self.point)
    }
}

/// Encodes the parts, and leaves a gap for each read.
fn frame(parts: &mut [AnswerPart], read_lens: &[usize]) -> AnswerFrame {
    set_message_lengths(parts, read_lens);
    let mut frame = AnswerFrame { bytes: Vec::with_capacity(FRAME_BYTES_USUAL), gaps: Vec::new() };
    for part in parts {
        match *part {
            AnswerPart::Header { header_fields, revision } => {
                header_fields.put_header(revision, &mut frame.bytes)
            }
            AnswerPart::Int { field, value } => wire::put_int(&mut frame.bytes, field, value),
            AnswerPart::Begin { field, len } => wire::put_prefix(&mut frame.bytes, field, len),
            AnswerPart::End { .. } => {}
            AnswerPart::Read => frame.gaps.push(frame.bytes.len()),
        }
    }
    frame
}

/// A nested message is preceded by its length, so the lengths must be known before anything is encoded.
fn set_message_lengths(parts: &mut [AnswerPart], read_lens: &[usize]) {
    let mut position = 0;
    let mut lens = read_lens.iter();
    for at in 0..parts.len() {
        match parts[at] {
            AnswerPart::Header { header_fields, revision } => position += header_fields.header_len(revision),
            AnswerPart::Int { field, value } => position += wire::int_len(field, value),
            AnswerPart::Begin { field, .. } => parts[at] = AnswerPart::Begin { field, len: position },
            AnswerPart::End { begin } => {
                let AnswerPart::Begin { field, len: start } = parts[begin] else {
                    unreachable!("an end names its beginning")
                };
                let len = position - start;
                parts[begin] = AnswerPart::Begin { field, len };
                position = start + wire::encoded_len(field, len);
            }
            AnswerPart::Read => position += lens.next().expect("a length for each read"),
        }
    }
}
