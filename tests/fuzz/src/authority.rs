//! The target for the rewriter of HTTP/2's `:authority`, which reads a client's bytes before h2 does.
//!
//! For any bytes, reading ends, and gives the same result however they are cut into reads. Only header
//! values change, and a stream that needs no rewriting passes through unchanged.

use std::io;
use std::ops::Range;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker};

use bytes::{Buf, Bytes};
use tokio::io::{AsyncRead, AsyncReadExt, ReadBuf};

use crate::FuzzTarget;

/// The input is all that a client sends. It counts as accepted if an authority in it is rewritten.
pub const AUTHORITY: FuzzTarget = FuzzTarget { name: "authority", samples, accepts };

const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
const FRAME_HEAD_BYTES: usize = 9;
const PAYLOAD_BYTES_MAX: usize = 16 << 10;

const DATA: u8 = 0;
const HEADERS: u8 = 1;
const SETTINGS: u8 = 4;

const END_HEADERS: u8 = 0x04;
const PADDED: u8 = 0x08;
const PRIORITY: u8 = 0x20;

/// The bit in the first byte of an HPACK string that says that it is Huffman-coded.
const HUFFMAN: u8 = 0x80;
/// The longest HPACK string whose length fits in that byte.
const SHORT_STRING_BYTES_MAX: usize = 126;

const GOOD_AUTHORITY: &[u8] = b"etcd:2379";
const BAD_AUTHORITY: &[u8] = b"/tmp/e.sock";

/// A reader that has seen the end of the stream this often is taken to be in an endless loop.
const READS_AT_END_MAX: usize = 8;

fn accepts(sent: &[u8]) -> bool {
    let received = receive_whole(sent);
    // The pieces fall inside frame heads, and are both smaller and larger than the reads.
    let piece_bytes = 2 + sent.len() % 29;
    assert_eq!(receive(sent, 1, 64), received, "it matters how the stream is cut");
    assert_eq!(receive(sent, piece_bytes, 1), received, "it matters how the stream is cut");

    check_that_only_headers_change(sent, &received);
    assert_eq!(receive_whole(&received), received, "a rewritten stream was rewritten again");
    check_that_proper_requests_pass(sent, piece_bytes);
    !sent.starts_with(&received)
}

/// No whole frame is lost, and no byte moves. A byte may only change within a HEADERS frame, and only by
/// becoming part of the new value, or by losing the Huffman bit.
fn check_that_only_headers_change(sent: &[u8], received: &[u8]) {
    assert!(received.len() <= sent.len(), "bytes were added");
    let mut header_payloads: Vec<Range<usize>> = Vec::new();
    let mut whole_bytes = PREFACE.len().min(sent.len());
    while let Some(&[high, middle, low, kind, ..]) = sent[whole_bytes..].first_chunk::<FRAME_HEAD_BYTES>() {
        let start = whole_bytes + FRAME_HEAD_BYTES;
        let end = start + u32::from_be_bytes([0, high, middle, low]) as usize;
        if end > sent.len() {
            break;
        }
        if kind == HEADERS {
            header_payloads.push(start..end);
        }
        whole_bytes = end;
    }
    assert!(received.len() >= whole_bytes, "a whole frame was lost");

    for (at, (&before, &after)) in sent.iter().zip(received).enumerate() {
        if after != before {
            let is_in_headers = header_payloads.iter().any(|payload| payload.contains(&at));
            assert!(is_in_headers, "byte {at} changed outside a HEADERS frame");
            assert!(after == b'x' || after == (before & !HUFFMAN), "byte {at} became {after:#x}");
        }
    }
}

/// Puts `bytes` into streams in places where they must not be touched, whatever they are.
fn check_that_proper_requests_pass(bytes: &[u8], piece_bytes: usize) {
    let path = &bytes[..bytes.len().min(SHORT_STRING_BYTES_MAX)];
    let data = &bytes[..bytes.len().min(PAYLOAD_BYTES_MAX)];
    let proper = [request(path, GOOD_AUTHORITY), frame(DATA, 0, data)].concat();

    // After a proper first request, nothing is inspected.
    let sent = [PREFACE, proper.as_slice(), bytes].concat();
    assert_eq!(receive(&sent, piece_bytes, 64), sent, "a stream that began properly was changed");

    // After a bad one every request is inspected, and only the bad authority changes.
    let stream = |authority: &[u8]| [PREFACE.to_vec(), request(path, authority), proper.clone()].concat();
    let expected = stream(&[b'x'; BAD_AUTHORITY.len()]);
    assert_eq!(receive(&stream(BAD_AUTHORITY), piece_bytes, 64), expected, "the wrong bytes were rewritten");
}

fn receive_whole(sent: &[u8]) -> Vec<u8> {
    receive(sent, usize::MAX, PAYLOAD_BYTES_MAX)
}

/// What the server gets in reads of up to `read_bytes`, if `sent` arrives in pieces of `piece_bytes`.
fn receive(sent: &[u8], piece_bytes: usize, read_bytes: usize) -> Vec<u8> {
    let socket =
        SlowSocket { unread: Bytes::copy_from_slice(sent), piece_bytes, is_ready: false, reads_at_end: 0 };
    let mut reading = pin!(async move {
        let io = tokio::io::join(socket, tokio::io::sink());
        let mut connection = retcd_net::with_rewritten_authority(io).await.expect("the socket never fails");
        let mut received: Vec<u8> = Vec::new();
        let mut buffer = vec![0u8; read_bytes];
        loop {
            let len = connection.read(&mut buffer).await.expect("the socket never fails");
            if len == 0 {
                return received;
            }
            received.extend_from_slice(&buffer[..len]);
            assert!(received.len() <= sent.len(), "more was read than was sent");
        }
    });
    // The socket makes its reader wait at most once for each byte, so this many polls are enough.
    let mut context = Context::from_waker(Waker::noop());
    for _ in 0..=sent.len() {
        if let Poll::Ready(received) = reading.as_mut().poll(&mut context) {
            return received;
        }
    }
    panic!("the reader is still waiting after the end of the stream");
}

/// Yields its bytes in pieces, and makes the reader wait before each.
struct SlowSocket {
    unread: Bytes,
    piece_bytes: usize,
    is_ready: bool,
    reads_at_end: usize,
}

impl AsyncRead for SlowSocket {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let socket = self.get_mut();
        if socket.unread.is_empty() {
            socket.reads_at_end += 1;
            assert!(socket.reads_at_end <= READS_AT_END_MAX, "the reader ignores the end of the stream");
            return Poll::Ready(Ok(()));
        }
        if !socket.is_ready {
            socket.is_ready = true;
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        socket.is_ready = false;
        let len = socket.piece_bytes.min(socket.unread.len()).min(buf.remaining());
        buf.put_slice(&socket.unread[..len]);
        socket.unread.advance(len);
        Poll::Ready(Ok(()))
    }
}

/// Streams that spell a bad authority in each of the ways that the rewriter has to read.
fn samples() -> Vec<Vec<u8>> {
    // `/tmp/e.sock` in Huffman code, under an indexed name.
    let coded = b"\x83\x86\x41\x88\x61\x34\xd6\xc1\x57\x41\xc9\xd7";
    // A padding length and a priority, then a table size of several bytes, a literal name, and the padding.
    let padded = b"\x02\0\0\0\0\x10\x3f\xe1\x1f\x00\x0a:authority\x0b/tmp/e.sock\0\0";
    let first_requests = [
        request(b"/etcdserverpb.KV/Range", BAD_AUTHORITY),
        frame(HEADERS, END_HEADERS, coded),
        frame(HEADERS, END_HEADERS | PADDED | PRIORITY, padded),
    ];
    let mut samples = Vec::new();
    for first in first_requests {
        let settings = frame(SETTINGS, 0, b"");
        let data = frame(DATA, 0, b"hi");
        let second = request(b"/a", b"#initially=[a:1;b:1]");
        samples.push([PREFACE.to_vec(), settings, first, data, second].concat());
    }
    samples
}

/// The HEADERS frame of a POST. Both values must be short strings.
fn request(path: &[u8], authority: &[u8]) -> Vec<u8> {
    // `:method: POST` and `:scheme: http`, from HPACK's static table.
    let mut block: Vec<u8> = vec![0x83, 0x86];
    // Literal values for the names `:path` and `:authority`.
    for (name, value) in [(0x44, path), (0x41, authority)] {
        block.push(name);
        block.push(value.len() as u8);
        block.extend_from_slice(value);
    }
    frame(HEADERS, END_HEADERS, &block)
}

/// A frame on stream 1. The rewriter never looks at the stream id.
fn frame(kind: u8, flags: u8, payload: &[u8]) -> Vec<u8> {
    let [_, high, middle, low] = (payload.len() as u32).to_be_bytes();
    let mut frame = vec![high, middle, low, kind, flags, 0, 0, 0, 1];
    frame.extend_from_slice(payload);
    frame
}
