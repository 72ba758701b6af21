//! A frame: a length word, a protobuf record, then zeros up to a multiple of 8 bytes.
//!
//! The alignment keeps a length word inside one sector, so that a crash cannot tear it.

use bytes::Bytes;
use prost::Message;
use prost::encoding::{decode_varint, encode_varint};
use retcd_formats::{FormatError, decode, raftpb, walpb};

pub(crate) const WORD_BYTES: usize = 8;
/// The most that a record's fields take before its data.
pub(crate) const RECORD_HEAD_BYTES_MAX: usize = 14;
/// Protobuf's own limit.
const RECORD_BYTES_MAX: u64 = i32::MAX as u64;

const TYPE_TAG: u8 = 0x08;
const CRC_TAG: u8 = 0x10;
const DATA_TAG: u8 = 0x1a;
const CRC_VARINT_BYTES_MAX: usize = 5;

#[derive(Clone, Debug, PartialEq)]
pub struct Frame {
    /// Of its length word, in its segment.
    pub offset: u64,
    pub record: walpb::Record,
}

/// What a record says.
#[derive(Clone, Debug, PartialEq)]
pub enum Content {
    Metadata(walpb::Metadata),
    Entry(raftpb::Entry),
    HardState(raftpb::HardState),
    /// Opens a segment with the running CRC that the one before it ended on.
    Crc(u32),
    Snapshot(walpb::Snapshot),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Metadata = 1,
    Entry = 2,
    HardState = 3,
    Crc = 4,
    Snapshot = 5,
}

impl Frame {
    pub fn decode(&self) -> Result<Content, FormatError> {
        let data = self.record.data.clone().unwrap_or_default();
        Ok(match Kind::of(self.record.r#type()) {
            Some(Kind::Metadata) => Content::Metadata(decode_exactly("the metadata", data)?),
            Some(Kind::Entry) => Content::Entry(decode_exactly("an entry", data)?),
            Some(Kind::HardState) => Content::HardState(decode_exactly("a hard state", data)?),
            Some(Kind::Crc) if data.is_empty() => Content::Crc(self.record.crc()),
            Some(Kind::Crc) => return Err(FormatError::new("a CRC record", "it has data")),
            Some(Kind::Snapshot) => Content::Snapshot(decode_exactly("a snapshot record", data)?),
            None => {
                return Err(FormatError::new(
                    "a record",
                    format!("type {} is unknown", self.record.r#type()),
                ));
            }
        })
    }
}

/// No CRC covers a record's type, so fields that its type does not have are a sign of damage.
fn decode_exactly<M: Message + Default>(what: &'static str, data: Bytes) -> Result<M, FormatError> {
    let len = data.len();
    let message: M = decode(what, data)?;
    if message.encoded_len() == len {
        Ok(message)
    } else {
        Err(FormatError::new(what, "it has foreign fields"))
    }
}

impl Kind {
    pub fn of(number: i64) -> Option<Kind> {
        let all = [Kind::Metadata, Kind::Entry, Kind::HardState, Kind::Crc, Kind::Snapshot];
        all.into_iter().find(|&kind| kind as i64 == number)
    }
}

/// Appends the frame of a record, with whatever CRC that holds.
pub fn encode_frame(record: &walpb::Record, out: &mut Vec<u8>) {
    frame(out, |out| record.encode_raw(out));
}

/// Frames that are waiting to be written, and the CRC that runs through them.
#[derive(Debug, Default)]
pub(crate) struct Encoder {
    pub bytes: Vec<u8>,
    pub crc: u32,
}

impl Encoder {
    pub fn continuing(crc: u32) -> Encoder {
        Encoder { bytes: Vec::new(), crc }
    }

    pub fn running_crc(&mut self) {
        let record = walpb::Record { r#type: Some(Kind::Crc as i64), crc: Some(self.crc), data: None };
        encode_frame(&record, &mut self.bytes);
    }

    /// As bytes, because etcd wants them the same in every segment.
    pub fn metadata(&mut self, encoded: &[u8]) {
        self.record(Kind::Metadata, encoded.len(), |out| out.extend_from_slice(encoded));
    }

    pub fn entry(&mut self, entry: &raftpb::Entry) {
        self.message(Kind::Entry, entry);
    }

    /// Zeros are written out, as by every etcd.
    pub fn hard_state(&mut self, state: &raftpb::HardState) {
        let (term, vote, commit) = (Some(state.term()), Some(state.vote()), Some(state.commit()));
        self.message(Kind::HardState, &raftpb::HardState { term, vote, commit });
    }

    /// Zeros are written out, as by every etcd.
    pub fn snapshot(&mut self, snapshot: &walpb::Snapshot) {
        let (index, term) = (Some(snapshot.index()), Some(snapshot.term()));
        self.message(Kind::Snapshot, &walpb::Snapshot { index, term, ..snapshot.clone() });
    }

    fn message(&mut self, kind: Kind, message: &impl Message) {
        self.record(kind, message.encoded_len(), |out| message.encode_raw(out));
    }

    /// The CRC comes before the data that it covers, and its length depends on its value. Fifteen
    /// times in sixteen that is the longest, so the data is encoded in place and seldom moved.
    fn record(&mut self, kind: Kind, data_len: usize, encode_data: impl FnOnce(&mut Vec<u8>)) {
        frame(&mut self.bytes, |out| {
            out.extend_from_slice(&[TYPE_TAG, kind as u8, CRC_TAG]);
            let crc_field = out.len()..out.len() + CRC_VARINT_BYTES_MAX;
            out.resize(crc_field.end, 0);
            out.push(DATA_TAG);
            encode_varint(data_len as u64, out);
            let data_start = out.len();
            encode_data(out);
            self.crc = crc32c::crc32c_append(self.crc, &out[data_start..]);

            let mut unused = &mut out[crc_field.clone()];
            encode_varint(self.crc.into(), &mut unused);
            let unused = crc_field.end - unused.len()..crc_field.end;
            out.drain(unused);
        });
    }
}

fn frame(out: &mut Vec<u8>, encode_record: impl FnOnce(&mut Vec<u8>)) {
    let start = out.len();
    out.extend_from_slice(&[0; WORD_BYTES]);
    encode_record(out);
    let len = out.len() - start - WORD_BYTES;
    out[start..][..WORD_BYTES].copy_from_slice(&length_word(len as u64).to_le_bytes());
    out.resize(start + frame_bytes(len), 0);
}

/// The top byte repeats how much padding the length calls for.
fn length_word(len: u64) -> u64 {
    match len.next_multiple_of(WORD_BYTES as u64) - len {
        0 => len,
        padding => (0x80 | padding) << 56 | len,
    }
}

/// `None` if no writer would have made this word.
pub(crate) fn record_len(word: u64) -> Option<usize> {
    let len = word & (u64::MAX >> 8);
    (len <= RECORD_BYTES_MAX && length_word(len) == word).then_some(len as usize)
}

pub(crate) fn frame_bytes(record_len: usize) -> usize {
    WORD_BYTES + record_len.next_multiple_of(WORD_BYTES)
}

/// The length that a record gives itself in its first fields: a witness for the length word, which
/// no CRC covers. `None` unless `head` reaches to the start of its data.
pub(crate) fn declared_len(head: &[u8]) -> Option<usize> {
    let [TYPE_TAG, _, CRC_TAG, rest @ ..] = head else { return None };
    let mut rest = rest;
    decode_varint(&mut rest).ok()?;
    let data_len = match rest.split_off_first()? {
        &DATA_TAG => decode_varint(&mut rest).ok()?,
        _ => return Some(head.len() - rest.len() - 1),
    };
    usize::try_from(data_len).ok()?.checked_add(head.len() - rest.len())
}
