//! How much memory an encoded transaction takes once it is decoded.
//!
//! An operation can be two bytes on the wire, and is well over a hundred in memory. So a large transaction
//! is measured first, which allocates nothing, and a huge one that cannot be valid is never decoded.

use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};

use crate::Refusal;
use crate::etcdserverpb::{Compare, RequestOp};
use crate::nested_txn::{COMPARE_FIELD, DEPTH_MAX, FAILURE_FIELD, NESTED_TXN_FIELD, SUCCESS_FIELD};

/// The fields of a `RequestOp`, one for each kind of operation.
const OPERATIONS: std::ops::RangeInclusive<u32> = 1..=4;
/// How many more levels prost decodes below `DEPTH_MAX` before it fails.
const PROST_LEVELS: usize = 49;
/// The smallest capacity that a growing `Vec` allocates.
const CAPACITY_MIN: usize = 4;

/// What an encoded `TxnRequest` shows without being decoded.
#[derive(Debug, Default)]
pub struct TxnSize {
    /// The memory of its lists once it is decoded, or `usize::MAX` if it is nested too deeply to be decoded.
    pub decoded_bytes: usize,
    /// Set if it has too many operations, or an empty one. It may have other faults that etcd would name
    /// first.
    pub refusal: Option<Refusal>,
}

impl TxnSize {
    /// Malformed bytes are measured as far as they can be read, and left for the decoder to report.
    pub fn of(encoded: &[u8], ops_max: usize) -> TxnSize {
        let mut size = TxnSize::default();
        size.add(encoded, ops_max, DEPTH_MAX + PROST_LEVELS);
        size
    }

    /// Measures one transaction and those nested in it. As in etcd, a nested transaction may have as many
    /// operations as its parent's longest list leaves of `ops_max`.
    fn add(&mut self, txn: &[u8], ops_max: usize, levels_left: usize) {
        let count = |wanted| message_fields(txn).filter(|(field, _)| *field == wanted).count();
        let [compares, successes, failures] = [COMPARE_FIELD, SUCCESS_FIELD, FAILURE_FIELD].map(count);
        let longest = compares.max(successes).max(failures);
        if longest > ops_max {
            self.refusal.get_or_insert(Refusal::TooManyOps);
        }
        let list_bytes = capacity(compares) * size_of::<Compare>()
            + (capacity(successes) + capacity(failures)) * size_of::<RequestOp>();
        self.decoded_bytes = self.decoded_bytes.saturating_add(list_bytes);

        for (_, op) in message_fields(txn).filter(|(field, _)| [SUCCESS_FIELD, FAILURE_FIELD].contains(field))
        {
            if !message_fields(op).any(|(field, _)| OPERATIONS.contains(&field)) {
                self.refusal.get_or_insert(Refusal::KeyNotFound);
            }
            for (_, nested) in message_fields(op).filter(|(field, _)| *field == NESTED_TXN_FIELD) {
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

/// The capacity of a `Vec` after `len` pushes.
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
