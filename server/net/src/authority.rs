//! Serving clients whose `:authority` is no host name, as etcd does. h2 refuses all their calls.
//!
//! etcd's Go client 3.5.0 sends its list of endpoints there, and several clients send the path of a Unix
//! socket. Such a value is overwritten before h2 reads it. A connection whose first request has a proper
//! one is not looked at again.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, BytesMut};
use httlib_huffman::DecoderSpeed;
use http::uri::Authority;
use tokio::io::{AsyncRead, ReadBuf};

const PREFACE_BYTES: usize = 24;
const FRAME_HEAD_BYTES: usize = 9;
/// h2 hangs up on a larger frame.
const PAYLOAD_BYTES_MAX: usize = 16 << 10;
const HEADERS: u8 = 1;
const PADDED: u8 = 0x08;
const PRIORITY: u8 = 0x20;
/// In HPACK's static table.
const AUTHORITY_INDEX: usize = 1;
const HUFFMAN: u8 = 0x80;

pub(crate) struct AuthorityRewriter {
    held: BytesMut,
    /// How many bytes, held or yet to come, need no further look.
    cleared: usize,
    has_rewritten: bool,
}

impl AuthorityRewriter {
    pub fn new() -> AuthorityRewriter {
        AuthorityRewriter { held: BytesMut::new(), cleared: PREFACE_BYTES, has_rewritten: false }
    }

    /// Whether the rest of the connection can be read without it.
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
                self.cleared = self.look_at_frame().unwrap_or(0);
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

    /// How many bytes that clears, or `None` if more of the frame is needed.
    fn look_at_frame(&mut self) -> Option<usize> {
        let (&mut [a, b, c, kind, flags, ..], rest) =
            self.held.split_first_chunk_mut::<FRAME_HEAD_BYTES>()?;
        let len = u32::from_be_bytes([0, a, b, c]) as usize;
        if kind == HEADERS && len <= PAYLOAD_BYTES_MAX {
            let fields_at = usize::from(flags & PADDED != 0) + 5 * usize::from(flags & PRIORITY != 0);
            self.has_rewritten |= rest.get_mut(..len)?.get_mut(fields_at..).and_then(rewrite).is_some();
            if !self.has_rewritten {
                return Some(usize::MAX);
            }
        }
        Some(FRAME_HEAD_BYTES + len)
    }
}

/// `None` if the block spells out no bad authority. The new value is as long on the wire, and no longer once
/// decoded, so h2's table of headers keeps every entry that the client's has.
fn rewrite(block: &mut [u8]) -> Option<()> {
    let mut at = 0;
    loop {
        let (index_bits, has_value) = match block.get(at)? {
            0x80.. => (7, false),
            0x40.. => (6, true),
            0x20.. => (5, false),
            _ => (4, true),
        };
        let index = number(block, &mut at, index_bits)?;
        if !has_value {
            continue;
        }
        let is_authority = match index {
            0 => string(block, &mut at)?.0 == b":authority",
            index => index == AUTHORITY_INDEX,
        };
        let start = at;
        let (value, wire_bytes) = string(block, &mut at)?;
        if is_authority {
            return (Authority::try_from(&value[..]).is_err() && wire_bytes <= value.len()).then(|| {
                block[start] &= !HUFFMAN;
                block[at - wire_bytes..at].fill(b'x');
            });
        }
    }
}

/// It begins in the low `bits` of a byte, and if it fills those, goes on in seven bits of each that follows.
fn number(block: &[u8], at: &mut usize, bits: u32) -> Option<usize> {
    let mut next = || block.get(*at).map(|&byte| usize::from(byte)).inspect(|_| *at += 1);
    let full = (1 << bits) - 1;
    let mut sum = next()? & full;
    if sum < full {
        return Some(sum);
    }
    for shift in [0, 7, 14] {
        let byte = next()?;
        sum += (byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(sum);
        }
    }
    None
}

/// Decoded, and with the length that it has on the wire.
fn string(block: &[u8], at: &mut usize) -> Option<(Vec<u8>, usize)> {
    let (is_coded, len) = (block.get(*at)? & HUFFMAN != 0, number(block, at, 7)?);
    let (wire, mut text) = (block.get(*at..*at + len)?, Vec::new());
    match is_coded {
        true => httlib_huffman::decode(wire, &mut text, DecoderSpeed::FourBits).ok()?,
        false => text.extend(wire),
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
        match is_coded {
            true => httlib_huffman::encode(authority.as_bytes(), &mut value).unwrap(),
            false => value.extend(authority.bytes()),
        }
        let length = value.len() as u8 | if is_coded { HUFFMAN } else { 0 };
        let block = [&b"\x83\x86\x44\x02/a"[..], name, &[length], &value].concat();
        [&[0, 0, block.len() as u8, HEADERS, 4, 0, 0, 0, 1], &block[..], b"\0\0\x02\0\0\0\0\0\x01hi"].concat()
    }

    /// What comes out after the preface, if it goes in `piece` bytes at a time.
    fn rewritten(frames: &[u8], piece: usize) -> Vec<u8> {
        let (mut rewriter, mut out) = (AuthorityRewriter::new(), Vec::new());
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
                let (bad, good) =
                    (request("/tmp/e.sock", is_coded, name), request("etcd:2379", is_coded, name));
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
