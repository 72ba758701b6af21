//! Encodes and decodes frames. A frame is a length word, a protobuf record, and then zeros up to a multiple
//! of 8 bytes.
//!
//! The alignment keeps a length word inside one sector, so that a crash cannot tear it.

use bytes::Bytes;
use prost::Message;
use prost::encoding::{decode_varint, encode_varint};
use retcd_formats::{FormatError, decode, raftpb, walpb};

pub(crate) const WORD_BYTES: usize = 8;
/// The most that a record's fields take before its data.
pub(crate) const RECORD_HEAD_BYTES_MAX: usize = 14;
/// The longest record, which is protobuf's own limit on a message.
const RECORD_BYTES_MAX: u64 = i32::MAX as u64;

const TYPE_TAG: u8 = 0x08;
const CRC_TAG: u8 = 0x10;
const DATA_TAG: u8 = 0x1a;
const CRC_VARINT_BYTES_MAX: usize = 5;

/// A record that was read from a segment.
#[derive(Clone, Debug, PartialEq)]
pub struct Frame {
    /// The offset of the frame's length word in its segment.
    pub offset: u64,
    pub record: walpb::Record,
}

/// The decoded data of a record.
#[derive(Clone, Debug, PartialEq)]
pub enum RecordContent {
    Metadata(walpb::Metadata),
    Entry(raftpb::Entry),
    HardState(raftpb::HardState),
    /// Opens a segment with the running CRC that the one before it ended on.
    Crc(u32),
    Snapshot(walpb::Snapshot),
}

/// The values of a record's `type` field, as etcd numbers them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum RecordType {
    Metadata = 1,
    Entry = 2,
    HardState = 3,
    Crc = 4,
    Snapshot = 5,
}

impl Frame {
    pub fn decode(&self) -> Result<RecordContent, FormatError> {
        let data = self.record.data.clone().unwrap_or_default();
        Ok(match RecordType::of(self.record.r#type()) {
            Some(RecordType::Metadata) => RecordContent::Metadata(decode_exactly("the metadata", data)?),
            Some(RecordType::Entry) => RecordContent::Entry(decode_exactly("an entry", data)?),
            Some(RecordType::HardState) => RecordContent::HardState(decode_exactly("a hard state", data)?),
            Some(RecordType::Crc) if data.is_empty() => RecordContent::Crc(self.record.crc()),
            Some(RecordType::Crc) => return Err(FormatError::new("a CRC record", "it has data")),
            Some(RecordType::Snapshot) => RecordContent::Snapshot(decode_exactly("a snapshot record", data)?),
            None => {
                return Err(FormatError::new(
                    "a record",
                    format!("type {} is unknown", self.record.r#type()),
                ));
            }
        })
    }
}

/// Decodes a message, and refuses fields that it does not define. No CRC covers a record's type, so such
/// fields are a sign that the type is damaged.
fn decode_exactly<M: Message + Default>(what: &'static str, data: Bytes) -> Result<M, FormatError> {
    let len = data.len();
    let message: M = decode(what, data)?;
    if message.encoded_len() == len {
        Ok(message)
    } else {
        Err(FormatError::new(what, "it has foreign fields"))
    }
}

impl RecordType {
    pub fn of(number: i64) -> Option<RecordType> {
        let all = [
            RecordType::Metadata,
            RecordType::Entry,
            RecordType::HardState,
            RecordType::Crc,
            RecordType::Snapshot,
        ];
        all.into_iter().find(|&kind| kind as i64 == number)
    }
}

/// Appends the frame of a record. The record's CRC is written as it is, not computed.
pub fn encode_frame(record: &walpb::Record, out: &mut Vec<u8>) {
    frame(out, |out| record.encode_raw(out));
}

/// Frames that are waiting to be written, and the CRC that runs through them.
#[derive(Debug, Default)]
pub(crate) struct FrameEncoder {
    pub bytes: Vec<u8>,
    pub crc: u32,
    /// The sum of the types of the records in `bytes`.
    pub type_sum: u64,
}

impl FrameEncoder {
    /// An empty encoder whose first record continues the running CRC `crc`.
    pub fn continuing(crc: u32) -> FrameEncoder {
        FrameEncoder { bytes: Vec::new(), crc, type_sum: 0 }
    }

    /// Adds the CRC record with which a segment begins.
    pub fn running_crc(&mut self) {
        let record = walpb::Record { r#type: Some(RecordType::Crc as i64), crc: Some(self.crc), data: None };
        encode_frame(&record, &mut self.bytes);
        self.type_sum += RecordType::Crc as u64;
    }

    /// Adds the metadata. It is passed already encoded, because etcd requires the same bytes in every
    /// segment.
    pub fn metadata(&mut self, encoded: &[u8]) {
        self.record(RecordType::Metadata, encoded.len(), |out| out.extend_from_slice(encoded));
    }

    pub fn entry(&mut self, entry: &raftpb::Entry) {
        self.message(RecordType::Entry, entry);
    }

    /// Adds a hard state. Fields that are zero are written too, as every release of etcd writes them.
    pub fn hard_state(&mut self, state: &raftpb::HardState) {
        let state = raftpb::HardState {
            term: Some(state.term()),
            vote: Some(state.vote()),
            commit: Some(state.commit()),
        };
        self.message(RecordType::HardState, &state);
    }

    /// Adds a snapshot record. An index or term of zero is written too, as every release of etcd writes it.
    pub fn snapshot(&mut self, snapshot: &walpb::Snapshot) {
        let snapshot = walpb::Snapshot {
            index: Some(snapshot.index()),
            term: Some(snapshot.term()),
            ..snapshot.clone()
        };
        self.message(RecordType::Snapshot, &snapshot);
    }

    fn message(&mut self, kind: RecordType, message: &impl Message) {
        self.record(kind, message.encoded_len(), |out| message.encode_raw(out));
    }

    /// Adds a record, encoding its data in place.
    ///
    /// The CRC comes before the data that it covers, and the length of its varint depends on its value. So
    /// room is left for the longest varint, and the data is moved back only if the CRC turns out shorter,
    /// which happens one time in sixteen.
    fn record(&mut self, kind: RecordType, data_len: usize, encode_data: impl FnOnce(&mut Vec<u8>)) {
        self.type_sum += kind as u64;
        frame(&mut self.bytes, |out| {
            out.extend_from_slice(&[TYPE_TAG, kind as u8, CRC_TAG]);
            let crc_field = out.len()..out.len() + CRC_VARINT_BYTES_MAX;
            out.resize(crc_field.end, 0);
            out.push(DATA_TAG);
            encode_varint(data_len as u64, out);
            let data_start = out.len();
            encode_data(out);
            assert_eq!(out.len() - data_start, data_len, "a record's data is as long as the record declares");
            self.crc = crc32c::crc32c_append(self.crc, &out[data_start..]);

            let mut unused = &mut out[crc_field.clone()];
            encode_varint(self.crc.into(), &mut unused);
            let unused = crc_field.end - unused.len()..crc_field.end;
            out.drain(unused);
        });
    }
}

/// Appends a frame around the record that `encode_record` appends.
fn frame(out: &mut Vec<u8>, encode_record: impl FnOnce(&mut Vec<u8>)) {
    let start = out.len();
    out.extend_from_slice(&[0; WORD_BYTES]);
    encode_record(out);
    let len = out.len() - start - WORD_BYTES;
    out[start..][..WORD_BYTES].copy_from_slice(&length_word(len as u64).to_le_bytes());
    out.resize(start + frame_bytes(len), 0);
}

/// The length word for a record of `len` bytes. If the record needs padding, the top byte says how much.
fn length_word(len: u64) -> u64 {
    match len.next_multiple_of(WORD_BYTES as u64) - len {
        0 => len,
        padding => (0x80 | padding) << 56 | len,
    }
}

/// The record length in a length word, or `None` if no writer would have made this word.
pub(crate) fn record_len(word: u64) -> Option<usize> {
    let len = word & (u64::MAX >> 8);
    (len <= RECORD_BYTES_MAX && length_word(len) == word).then_some(len as usize)
}

/// How many bytes a frame takes, with its length word and padding.
pub(crate) fn frame_bytes(record_len: usize) -> usize {
    WORD_BYTES + record_len.next_multiple_of(WORD_BYTES)
}

/// The length that a record's first fields imply. It is used to cross-check the length word, which no CRC
/// covers. Returns `None` unless `head` reaches to the start of the record's data.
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
