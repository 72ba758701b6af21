//! Writes protobuf fields one by one. Responses are built this way so that stored bytes, which are already
//! encoded, can be copied in without being decoded.

use prost::encoding::{WireType, encode_key, encode_varint, encoded_len_varint, key_len};

/// An integer, enum or bool field of proto3, left out if zero.
pub fn put_int(out: &mut Vec<u8>, field: u32, value: i64) {
    if value != 0 {
        encode_key(field, WireType::Varint, out);
        encode_varint(value as u64, out);
    }
}

/// A bytes field of proto3, left out if empty.
pub fn put_bytes(out: &mut Vec<u8>, field: u32, value: &[u8]) {
    if !value.is_empty() {
        put_encoded(out, field, value);
    }
}

/// A message field whose content is already encoded.
pub fn put_encoded(out: &mut Vec<u8>, field: u32, message: &[u8]) {
    put_prefix(out, field, message.len());
    out.extend_from_slice(message);
}

/// The start of a message field; the caller writes exactly `len` bytes next.
pub fn put_prefix(out: &mut Vec<u8>, field: u32, len: usize) {
    encode_key(field, WireType::LengthDelimited, out);
    encode_varint(len as u64, out);
}

/// A message field whose length is known only once `write` has appended its content.
pub fn put_nested<T>(out: &mut Vec<u8>, field: u32, write: impl FnOnce(&mut Vec<u8>) -> T) -> T {
    let start = out.len();
    let result = write(out);
    let len = out.len() - start;
    put_prefix(out, field, len);
    let prefix_len = out.len() - start - len;
    out[start..].rotate_right(prefix_len);
    result
}

pub fn int_len(field: u32, value: i64) -> usize {
    if value == 0 { 0 } else { key_len(field) + encoded_len_varint(value as u64) }
}

pub fn bytes_len(field: u32, value: &[u8]) -> usize {
    if value.is_empty() { 0 } else { encoded_len(field, value.len()) }
}

/// The size of a message field with `len` bytes of content.
pub fn encoded_len(field: u32, len: usize) -> usize {
    key_len(field) + encoded_len_varint(len as u64) + len
}
