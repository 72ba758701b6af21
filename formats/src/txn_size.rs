//! How much memory an encoded transaction takes once it is decoded.
//!
//! An operation can be two bytes on the wire, and is well over a hundred in memory. So a large transaction
//! is measured first, which allocates nothing, and a huge one that cannot be valid is never decoded.

use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};

use crate::Refusal;
use crate::etcdserverpb::{Compare, RequestOp};
use crate::nested_txn::DEPTH_MAX;

const COMPARE: u32 = 1;
const SUCCESS: u32 = 2;
const FAILURE: u32 = 3;
/// The fields of an operation. The last of them is a nested transaction.
const OPERATIONS: std::ops::RangeInclusive<u32> = 1..=4;
/// Below our own levels, prost decodes this many more before it gives up.
const PROST_LEVELS: usize = 49;
/// A `Vec` never has room for fewer.
const CAPACITY_MIN: usize = 4;

/// What an encoded `TxnRequest` shows without being decoded.
#[derive(Debug, Default)]
pub struct TxnSize {
    /// `usize::MAX` if it is nested too deeply to be decoded.
    pub decoded_bytes: usize,
    /// Set if it has too many operations, or an empty one. It may have other faults that etcd would name first.
    pub refusal: Option<Refusal>,
}

impl TxnSize {
    /// Malformed bytes are measured as far as they can be read, and left for the decoder to report.
    pub fn of(encoded: &[u8], ops_max: usize) -> TxnSize {
        let mut size = TxnSize::default();
        size.add(encoded, ops_max, DEPTH_MAX + PROST_LEVELS);
        size
    }

    /// As in etcd, each level of nesting may use what its longest list leaves of `ops_max`.
    fn add(&mut self, txn: &[u8], ops_max: usize, levels_left: usize) {
        let count = |wanted| message_fields(txn).filter(|(field, _)| *field == wanted).count();
        let [compares, successes, failures] = [COMPARE, SUCCESS, FAILURE].map(count);
        let longest = compares.max(successes).max(failures);
        if longest > ops_max {
            self.refusal.get_or_insert(Refusal::TooManyOps);
        }
        let list_bytes = capacity(compares) * size_of::<Compare>()
            + (capacity(successes) + capacity(failures)) * size_of::<RequestOp>();
        self.decoded_bytes = self.decoded_bytes.saturating_add(list_bytes);

        for (_, op) in message_fields(txn).filter(|(field, _)| [SUCCESS, FAILURE].contains(field)) {
            if !message_fields(op).any(|(field, _)| OPERATIONS.contains(&field)) {
                self.refusal.get_or_insert(Refusal::KeyNotFound);
            }
            for (_, nested) in message_fields(op).filter(|(field, _)| field == OPERATIONS.end()) {
                if levels_left == 0 {
                    self.refusal.get_or_insert(Refusal::TooManyOps);
                    self.decoded_bytes = usize::MAX;
                    return;
                }
                self.add(nested, ops_max.saturating_sub(longest), levels_left - 1);
            }
        }
    }
}

fn capacity(len: usize) -> usize {
    if len == 0 { 0 } else { len.next_power_of_two().max(CAPACITY_MIN) }
}

/// The length-delimited fields of a message, up to the first byte that is malformed.
fn message_fields(mut message: &[u8]) -> impl Iterator<Item = (u32, &[u8])> {
    std::iter::from_fn(move || {
        while !message.is_empty() {
            let (field, wire_type) = decode_key(&mut message).ok()?;
            if wire_type == WireType::LengthDelimited {
                let len = usize::try_from(decode_varint(&mut message).ok()?).ok()?;
                return Some((field, message.split_off(..len)?));
            }
            skip_field(wire_type, field, &mut message, DecodeContext::default()).ok()?;
        }
        None
    })
}
