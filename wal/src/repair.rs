//! Works out what a damaged frame held.
//!
//! A record states its own length, and CRC-32C shows which single bit was flipped. So neither a damaged
//! length word nor one flipped bit loses anything.

use prost::Message;
use retcd_formats::walpb;

use crate::Frame;
use crate::frame::{RECORD_HEAD_BYTES_MAX, declared_len};

/// The longest record that is repaired. Worse damage is mistaken for one flipped bit with a chance of the
/// record's bits in 2^32, which is 1 in 256 at this size.
pub(crate) const REPAIRED_BYTES_MAX: usize = 2 << 20;
/// The polynomial of CRC-32C, with its bits reversed.
const POLYNOMIAL: u32 = 0x82F6_3B78;

/// The record that `bytes` encode, if its CRC continues from `crc` and its data decodes.
pub(crate) fn verified(bytes: &[u8], crc: u32) -> Option<walpb::Record> {
    let frame = Frame { offset: 0, record: walpb::Record::decode(bytes).ok()? };
    let follows = frame.record.crc == Some(crc32c::crc32c_append(crc, frame.record.data()));
    (follows && frame.decode().is_ok()).then_some(frame.record)
}

/// The valid record that differs from `bytes` in exactly one bit, if there is one.
pub(crate) fn with_one_bit_flipped(mut bytes: Vec<u8>, crc: u32) -> Option<walpb::Record> {
    let len = bytes.len();
    // The CRC does not cover the fields before the data, so each of their bits is tried.
    let head_bits = 0..len.min(RECORD_HEAD_BYTES_MAX) * 8;
    let data_bit = flipped_data_bit(&bytes, crc);
    for bit in head_bits.chain(data_bit) {
        bytes[bit / 8] ^= 1 << (bit % 8);
        let is_framed = declared_len(&bytes).is_none_or(|declared| declared == len);
        if is_framed && let Some(record) = verified(&bytes, crc) {
            return Some(record);
        }
        bytes[bit / 8] ^= 1 << (bit % 8);
    }
    None
}

/// Which bit of the record's data, if flipped, would explain its wrong CRC. The result counts from the start
/// of `bytes`.
///
/// A CRC is linear, so the difference that one bit makes depends only on its distance from the end.
fn flipped_data_bit(bytes: &[u8], crc: u32) -> Option<usize> {
    let record = walpb::Record::decode(bytes).ok()?;
    let difference = record.crc() ^ crc32c::crc32c_append(crc, record.data());
    let one_bit_earlier = |value: &u32| Some((value >> 1) ^ ((value & 1) * POLYNOMIAL));
    let differences = std::iter::successors(Some(POLYNOMIAL), one_bit_earlier);
    let from_end = differences.take(record.data().len() * 8).position(|value| value == difference)?;
    Some(bytes.len() * 8 - 1 - from_end)
}

#[cfg(test)]
mod tests {
    use retcd_formats::raftpb::Entry;

    use super::*;
    use crate::frame::{FrameEncoder, WORD_BYTES, record_len};

    #[test]
    fn any_one_bit_is_found_and_two_are_not_taken_for_one() {
        let mut frames = FrameEncoder::continuing(7);
        frames.entry(&Entry {
            index: Some(9),
            term: Some(2),
            data: Some(vec![b'x'; 200].into()),
            r#type: None,
        });
        let (word, rest) = frames.bytes.split_first_chunk::<WORD_BYTES>().unwrap();
        let whole = &rest[..record_len(u64::from_le_bytes(*word)).unwrap()];
        for bit in 0..whole.len() * 8 {
            let mut bytes = whole.to_vec();
            bytes[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(with_one_bit_flipped(bytes.clone(), 7), verified(whole, 7), "bit {bit}");
            // The top bits of the CRC's varint mean nothing.
            let harmless = verified(&bytes, 7);
            bytes[(bit / 8 + 50) % whole.len()] ^= 4;
            assert_eq!(with_one_bit_flipped(bytes, 7), harmless, "bit {bit} and another");
        }
    }
}
