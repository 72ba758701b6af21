//! Skips the fields that Go's protobuf libraries keep as unknown, so that prost can decode the rest.
//!
//! etcd logs a client's request with its unknown fields, byte for byte, and Go is laxer about those than
//! prost. It takes groups of any depth, groups that end with another number, overlong varints, and (in 3.7)
//! a known number with the wrong wire type. None of that has a meaning, and none of it may stop apply.

use std::ops::Range;
use std::sync::LazyLock;

use bytes::Bytes;
use prost_reflect::{DescriptorPool, Kind, MessageDescriptor};

const VARINT: u64 = 0;
const FIXED_64: u64 = 1;
const DELIMITED: u64 = 2;
const GROUP_START: u64 = 3;
const GROUP_END: u64 = 4;
const FIXED_32: u64 = 5;
const VARINT_BYTES_MAX: usize = 10;

/// The key of a varint with field number 15, which no message that a client can get into the log has.
const FILLER_KEY: u8 = 15 << 3;

static MESSAGES: LazyLock<DescriptorPool> =
    LazyLock::new(|| DescriptorPool::decode(crate::DESCRIPTORS).expect("the build made them"));

/// A message in which each unknown field has been overwritten with ones that prost skips. They take the
/// same space, so the lengths of the messages around them stay right.
pub(crate) struct KnownFields {
    pub encoded: Bytes,
    /// How many messages deep it goes.
    pub depth: usize,
}

struct PendingMessage {
    kind: MessageDescriptor,
    span: Range<usize>,
    depth: usize,
}

/// One key and its value. The start and the end of a group are each one of these.
struct WireToken {
    number: u64,
    wire_type: u64,
    value: Range<usize>,
}

impl KnownFields {
    /// `message` is the full name of its type. Gives `None` if not even Go could read the bytes.
    pub fn of(message: &str, encoded: &[u8]) -> Option<KnownFields> {
        let kind = MESSAGES.get_message_by_name(message).expect("the name of a message");
        let mut bytes = encoded.to_vec();
        let mut deepest = 0;
        // This uses a work list instead of recursion, because the depth is not known yet.
        let mut pending = vec![PendingMessage { kind, span: 0..bytes.len(), depth: 1 }];
        while let Some(PendingMessage { kind, span, depth }) = pending.pop() {
            deepest = deepest.max(depth);
            let mut start = span.start;
            while start < span.end {
                let field = read_field(&bytes[..span.end], start)?;
                let end = field.value.end;
                match known_kind(&kind, &field) {
                    Some(Kind::Message(kind)) => {
                        pending.push(PendingMessage { kind, span: field.value, depth: depth + 1 })
                    }
                    Some(_) => {}
                    None => fill(&mut bytes[start..end]),
                }
                start = end;
            }
        }
        Some(KnownFields { encoded: bytes.into(), depth: deepest })
    }
}

/// The field's type, if the message has a field with that number and wire type. No logged message has
/// fixed-size or packed fields.
fn known_kind(message: &MessageDescriptor, field: &WireToken) -> Option<Kind> {
    let kind = message.get_field(u32::try_from(field.number).ok()?)?.kind();
    let expected = match kind {
        Kind::Message(_) | Kind::Bytes | Kind::String => DELIMITED,
        _ => VARINT,
    };
    (field.wire_type == expected).then_some(kind)
}

/// Like [`read_token`], but a group is one field, whose value ends where the group does.
fn read_field(bytes: &[u8], start: usize) -> Option<WireToken> {
    let mut field = read_token(bytes, start)?;
    let mut open_groups = match field.wire_type {
        GROUP_START => 1usize,
        GROUP_END => return None,
        _ => 0,
    };
    while open_groups > 0 {
        let inner = read_token(bytes, field.value.end)?;
        match inner.wire_type {
            GROUP_START => open_groups += 1,
            GROUP_END => open_groups -= 1,
            _ => {}
        }
        field.value.end = inner.value.end;
    }
    Some(field)
}

fn read_token(bytes: &[u8], start: usize) -> Option<WireToken> {
    let (key, after_key) = read_varint(bytes, start)?;
    let wire_type = key & 7;
    let value = match wire_type {
        VARINT => after_key..read_varint(bytes, after_key)?.1,
        FIXED_64 => after_key..after_key + 8,
        FIXED_32 => after_key..after_key + 4,
        GROUP_START | GROUP_END => after_key..after_key,
        DELIMITED => {
            let (len, after_len) = read_varint(bytes, after_key)?;
            after_len..after_len.checked_add(usize::try_from(len).ok()?)?
        }
        _ => return None,
    };
    (value.end <= bytes.len()).then_some(WireToken { number: key >> 3, wire_type, value })
}

/// Returns the value and the position after it. Bits beyond the 64th are dropped, as gogo drops them.
fn read_varint(bytes: &[u8], start: usize) -> Option<(u64, usize)> {
    let mut value = 0;
    for (count, byte) in bytes[start..].iter().take(VARINT_BYTES_MAX).enumerate() {
        value |= u64::from(byte & 0x7f) << (7 * count);
        if byte & 0x80 == 0 {
            return Some((value, start + count + 1));
        }
    }
    None
}

/// Overwrites a field with filler fields of the same total length. A field takes at least two bytes, as does
/// a filler. An odd length is reached by encoding one filler's zero in two bytes.
fn fill(field: &mut [u8]) {
    let (first, rest) = field.split_at_mut(2 + field.len() % 2);
    match first {
        [_, _] => first.copy_from_slice(&[FILLER_KEY, 0]),
        _ => first.copy_from_slice(&[FILLER_KEY, 0x80, 0]),
    }
    for pair in rest.chunks_mut(2) {
        pair.copy_from_slice(&[FILLER_KEY, 0]);
    }
}
