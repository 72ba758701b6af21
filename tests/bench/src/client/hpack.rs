//! The part of HTTP/2 header compression (RFC 7541) that the load needs: it encodes one fixed request, and
//! finds out whether a response has `grpc-status: 0`.

use std::collections::VecDeque;

const STATIC_ENTRIES: usize = 61;
/// No more entries fit into the 4096 bytes of table that a server may use. Keeping entries that the server
/// has evicted does no harm.
const DYNAMIC_ENTRIES_MAX: usize = 128;

/// Strings are compared as they were sent, plain or Huffman-coded, and never decoded.
const STATUS: [&[u8]; 2] = [b"grpc-status", b"\x9a\xca\xc8\xb2\x12\x34\xda\x8f"];
const ZERO: [&[u8]; 2] = [b"0", b"\x07"];

/// The same headers as [`first_request`], by their places in the table.
pub const LATER_REQUEST: &[u8] = &[0x83, 0x86, 0xc1, 0xc0, 0xbf, 0xbe];

/// `POST` and `http` from the static table, then four headers that enter the dynamic one.
pub fn first_request(authority: &str, path: &str) -> Vec<u8> {
    let mut block = vec![0x83, 0x86];
    for (name, value) in [
        (&b"\x44"[..], path),
        (b"\x41", authority),
        (b"\x5f", "application/grpc"),
        (b"\x40\x02te", "trailers"),
    ] {
        assert!(value.len() < 127, "the length must fit one byte");
        block.extend([name, &[value.len() as u8], value.as_bytes()].concat());
    }
    block
}

#[derive(Default)]
pub struct StatusReader {
    /// The server's dynamic table, newest first.
    table: VecDeque<Field>,
}

#[derive(Clone, Copy, Default)]
struct Field {
    is_status: bool,
    is_zero: bool,
}

impl StatusReader {
    /// Whether the block holds `grpc-status: 0`; `None` if it is malformed. Every header block of the
    /// connection must be passed in, because each may add to the dynamic table.
    pub fn says_ok(&mut self, mut block: &[u8]) -> Option<bool> {
        let mut is_ok = false;
        while let Some(&first) = block.first() {
            let field = match first {
                // An indexed field.
                0x80.. => self.field(integer(&mut block, 0x7f)?)?,
                // A literal that is added to the table.
                0x40.. => {
                    let field = self.literal(&mut block, 0x3f)?;
                    self.table.truncate(DYNAMIC_ENTRIES_MAX);
                    self.table.push_front(field);
                    field
                }
                // A change of the table's size, which is skipped.
                0x20.. => {
                    integer(&mut block, 0x1f)?;
                    Field::default()
                }
                // A literal that is not added to the table.
                _ => self.literal(&mut block, 0x0f)?,
            };
            is_ok |= field.is_status && field.is_zero;
        }
        Some(is_ok)
    }

    fn field(&self, index: usize) -> Option<Field> {
        match index.checked_sub(STATIC_ENTRIES + 1) {
            Some(place) => self.table.get(place).copied(),
            // The static table does not have `grpc-status`.
            None => Some(Field::default()),
        }
    }

    fn literal(&self, block: &mut &[u8], mask: u8) -> Option<Field> {
        let is_status = match integer(block, mask)? {
            0 => string_is(block, STATUS)?,
            index => self.field(index)?.is_status,
        };
        Some(Field { is_status, is_zero: string_is(block, ZERO)? })
    }
}

/// Consumes a string, and compares it with the plain or the Huffman-coded spelling, as its first bit says.
fn string_is(block: &mut &[u8], spellings: [&[u8]; 2]) -> Option<bool> {
    let spelling = spellings[usize::from(block.first()? >> 7)];
    let len = integer(block, 0x7f)?;
    Some(block.split_off(..len)? == spelling)
}

/// Consumes an integer that begins in the bits `mask` of the first byte.
fn integer(block: &mut &[u8], mask: u8) -> Option<usize> {
    let prefix = block.split_off_first()? & mask;
    let more = if prefix == mask { prost::encoding::decode_varint(block).ok()? } else { 0 };
    usize::try_from(more).ok()?.checked_add(prefix.into())
}
