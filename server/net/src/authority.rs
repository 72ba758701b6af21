//! Serves clients whose `:authority` is not a host name, as etcd does. h2 would refuse all their calls.
//!
//! etcd's Go client 3.5.0 sends its list of endpoints there, and several clients send the path of a Unix
//! socket. Such a value is overwritten before h2 reads it. If a connection's first request needs no
//! rewriting, the rest of the connection is not inspected.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, BytesMut};
use httlib_huffman::DecoderSpeed;
use http::uri::Authority;
use tokio::io::{AsyncRead, ReadBuf};

pub(crate) const PREFACE_BYTES: usize = 24;
pub(crate) const FRAME_HEAD_BYTES: usize = 9;
/// h2 closes the connection on a larger frame, so such a frame is not buffered or rewritten.
const PAYLOAD_BYTES_MAX: usize = 16 << 10;
pub(crate) const HEADERS: u8 = 1;
const PADDED: u8 = 0x08;
const PRIORITY: u8 = 0x20;
/// The index of `:authority` in HPACK's static table.
const AUTHORITY_INDEX: usize = 1;
/// The bit in the first byte of an HPACK string that says that it is Huffman-coded.
const HUFFMAN: u8 = 0x80;

/// A filter on the bytes that an HTTP/2 client sends. It holds each HEADERS frame back until it is whole.
pub(crate) struct AuthorityRewriter {
    /// Bytes that have been read from the socket and not yet passed on.
    held: BytesMut,
    /// How many bytes, held or yet to come, can be passed on without inspection.
    cleared: usize,
    has_rewritten: bool,
}

impl AuthorityRewriter {
    pub fn new() -> AuthorityRewriter {
        AuthorityRewriter { held: BytesMut::new(), cleared: PREFACE_BYTES, has_rewritten: false }
    }

    /// Whether the rest of the connection can be read without the rewriter. That is so once `cleared` has
    /// been set to `usize::MAX`, from which it counts down, and nothing is held.
    pub fn is_done(&self) -> bool {
        self.cleared > isize::MAX as usize && self.held.is_empty()
    }

    pub fn poll_read(
        &mut self,
        io: &mut (impl AsyncRead + Unpin),
        context: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        loop {
            if self.cleared == 0 {
                self.cleared = self.inspect_frame().unwrap_or(0);
            }
            if self.cleared > 0 && !self.held.is_empty() {
                let len = self.cleared.min(self.held.len()).min(buf.remaining());
                buf.put_slice(&self.held[..len]);
                self.held.advance(len);
                self.cleared -= len;
                return Poll::Ready(Ok(()));
            }
            let mut space = [0; 4096];
            let mut arrived = ReadBuf::new(&mut space);
            ready!(Pin::new(&mut *io).poll_read(context, &mut arrived))?;
            if arrived.filled().is_empty() {
                return Poll::Ready(Ok(()));
            }
            self.held.extend_from_slice(arrived.filled());
        }
    }

    /// Inspects the frame at the start of `held`, and rewrites it if necessary. Returns how many bytes can now
    /// be passed on, or `None` if more of the frame is needed.
    fn inspect_frame(&mut self) -> Option<usize> {
        let (&mut [high, middle, low, kind, flags, ..], rest) =
            self.held.split_first_chunk_mut::<FRAME_HEAD_BYTES>()?;
        let len = u32::from_be_bytes([0, high, middle, low]) as usize;
        if kind == HEADERS && len <= PAYLOAD_BYTES_MAX {
            let payload = rest.get_mut(..len)?;
            let pad_length_bytes: usize = if flags & PADDED != 0 { 1 } else { 0 };
            let priority_bytes: usize = if flags & PRIORITY != 0 { 5 } else { 0 };
            if let Some(block) = payload.get_mut(pad_length_bytes + priority_bytes..) {
                self.has_rewritten |= rewrite(block).is_some();
            }
            if !self.has_rewritten {
                // The first request needed no rewriting, so all the rest is passed on.
                return Some(usize::MAX);
            }
        }
        Some(FRAME_HEAD_BYTES + len)
    }
}

/// Overwrites a bad authority in an HPACK header block. Returns `None` if the block spells out none.
///
/// The new value has the same length on the wire, and is no longer than the old one once decoded. So h2's
/// dynamic table keeps every entry that the client's has.
fn rewrite(block: &mut [u8]) -> Option<()> {
    let mut at = 0;
    loop {
        // The leading bits say how the field is represented (RFC 7541, section 6).
        let (index_bits, has_value) = match block.get(at)? {
            0x80.. => (7, false), // An indexed field.
            0x40.. => (6, true),  // A literal that is added to the dynamic table.
            0x20.. => (5, false), // An update of the table's size.
            _ => (4, true),       // A literal that is not added.
        };
        let index = read_integer(block, &mut at, index_bits)?;
        if !has_value {
            continue;
        }
        let is_authority = match index {
            0 => read_string(block, &mut at)?.0 == b":authority",
            index => index == AUTHORITY_INDEX,
        };
        let start = at;
        let (value, wire_bytes) = read_string(block, &mut at)?;
        if !is_authority {
            continue;
        }
        if Authority::try_from(&value[..]).is_ok() || wire_bytes > value.len() {
            return None;
        }
        block[start] &= !HUFFMAN;
        block[at - wire_bytes..at].fill(b'x');
        return Some(());
    }
}

/// Reads an HPACK integer. It begins in the low `bits` of a byte, and if it fills those, goes on in seven bits
/// of each byte that follows.
fn read_integer(block: &[u8], at: &mut usize, bits: u32) -> Option<usize> {
    let full: usize = (1 << bits) - 1;
    let mut sum = usize::from(*block.get(*at)?) & full;
    *at += 1;
    if sum < full {
        return Some(sum);
    }
    for shift in [0, 7, 14] {
        let byte = usize::from(*block.get(*at)?);
        *at += 1;
        sum += (byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(sum);
        }
    }
    None
}

/// Reads an HPACK string. Returns its decoded text, and the length that the text has on the wire.
fn read_string(block: &[u8], at: &mut usize) -> Option<(Vec<u8>, usize)> {
    let is_coded = block.get(*at)? & HUFFMAN != 0;
    let len = read_integer(block, at, 7)?;
    let wire = block.get(*at..*at + len)?;
    let mut text = Vec::new();
    if is_coded {
        httlib_huffman::decode(wire, &mut text, DecoderSpeed::FourBits).ok()?;
    } else {
        text.extend(wire);
    }
    *at += len;
    Some((text, len))
}

#[cfg(test)]
mod tests {
    use std::task::Waker;

    use super::*;

    fn request(authority: &str, is_coded: bool, name: &[u8]) -> Vec<u8> {
        let mut value = Vec::new();
        if is_coded {
            httlib_huffman::encode(authority.as_bytes(), &mut value).unwrap();
        } else {
            value.extend(authority.bytes());
        }
        let length = value.len() as u8 | if is_coded { HUFFMAN } else { 0 };
        let block = [&b"\x83\x86\x44\x02/a"[..], name, &[length], &value].concat();
        [&[0, 0, block.len() as u8, HEADERS, 4, 0, 0, 0, 1], &block[..], b"\0\0\x02\0\0\0\0\0\x01hi"].concat()
    }

    /// What comes out after the preface, if it goes in `piece` bytes at a time.
    fn rewritten(frames: &[u8], piece: usize) -> Vec<u8> {
        let mut rewriter = AuthorityRewriter::new();
        let mut out = Vec::new();
        for mut piece in [&[0; PREFACE_BYTES], frames].concat().chunks(piece) {
            loop {
                let mut space = [0; 5];
                let mut buf = ReadBuf::new(&mut space);
                assert!(
                    rewriter
                        .poll_read(&mut piece, &mut Context::from_waker(Waker::noop()), &mut buf)
                        .is_ready()
                );
                match buf.filled() {
                    [] => break,
                    read => out.extend(read),
                }
            }
        }
        out.split_off(PREFACE_BYTES)
    }

    #[test]
    fn only_a_bad_authority_is_overwritten_however_it_is_spelt_and_cut() {
        for (piece, name) in [(1, &b"\x41"[..]), (7, b"\x01"), (1000, b"\x40\x0a:authority")] {
            for (is_coded, wire_bytes) in [(false, 11), (true, 8)] {
                let bad = request("/tmp/e.sock", is_coded, name);
                let good = request("etcd:2379", is_coded, name);
                let expected = request(&"x".repeat(wire_bytes), false, name);
                assert_eq!(rewritten(&bad.repeat(2), piece), expected.repeat(2));
                let proper_at_first = [good, bad].concat();
                assert_eq!(rewritten(&proper_at_first, piece), proper_at_first);
            }
        }
    }

    #[test]
    fn no_block_panics() {
        retcd_testkit::for_seeds(5, |rng| {
            for _ in 0..20_000 {
                let mut block = request("/tmp/e.sock", true, b"\x41").split_off(FRAME_HEAD_BYTES);
                for _ in 0..rng.usize(1..8) {
                    let at = rng.usize(..block.len());
                    block[at] = if rng.bool() { 0xff } else { rng.u8(..) };
                }
                let before = block.clone();
                assert!(rewrite(&mut block).is_some() || block == before);
            }
        });
    }
}
