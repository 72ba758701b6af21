//! Working out what a damaged frame held. A record states its own length, and CRC-32C tells which
//! single bit was flipped, so those two kinds of damage lose nothing.

use prost::Message;
use retcd_formats::walpb;

use crate::Frame;
use crate::frame::{RECORD_HEAD_BYTES_MAX, declared_len};

/// Worse damage passes for one flipped bit once in 2^32 / bits, which is 1 in 256 at this size.
pub(crate) const MENDED_BYTES_MAX: usize = 2 << 20;
/// CRC-32C's, with its bits reversed.
const POLYNOMIAL: u32 = 0x82F6_3B78;

/// The record that `bytes` encode, if it follows from `crc` and means something.
pub(crate) fn verified(bytes: &[u8], crc: u32) -> Option<walpb::Record> {
    let frame = Frame { offset: 0, record: walpb::Record::decode(bytes).ok()? };
    let follows = frame.record.crc == Some(crc32c::crc32c_append(crc, frame.record.data()));
    (follows && frame.decode().is_ok()).then_some(frame.record)
}

/// The record that differs from `bytes` in one bit, and follows from `crc`.
pub(crate) fn with_one_bit_flipped(mut bytes: Vec<u8>, crc: u32) -> Option<walpb::Record> {
    let (len, in_data) = (bytes.len(), flipped_data_bit(&bytes, crc));
    (0..len.min(RECORD_HEAD_BYTES_MAX) * 8).chain(in_data).find_map(|bit| {
        bytes[bit / 8] ^= 1 << (bit % 8);
        let is_framed = declared_len(&bytes).is_none_or(|declared| declared == len);
        let record = is_framed.then(|| verified(&bytes, crc)).flatten();
        bytes[bit / 8] ^= 1 << (bit % 8);
        record
    })
}

/// A CRC is linear: the difference that a bit makes depends only on its distance from the end.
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
    use crate::frame::{Encoder, WORD_BYTES, record_len};

    #[test]
    fn any_one_bit_is_found_and_two_are_not_taken_for_one() {
        let mut frames = Encoder::continuing(7);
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
