//! Just enough of an HTTP/2 client to call one gRPC method, without I/O.
//!
//! A general client costs about as much as the server under test. This one keeps to flow control and
//! to the server's settings, and counts a call only if it ends with `grpc-status: 0`.

use bytes::{Bytes, BytesMut};
use prost::Message;

use super::hpack::{self, StatusReader};

// Frame types.
const DATA: u8 = 0;
const HEADERS: u8 = 1;
const RST_STREAM: u8 = 3;
const SETTINGS: u8 = 4;
const PING: u8 = 6;
const GOAWAY: u8 = 7;
const WINDOW_UPDATE: u8 = 8;

// Frame flags.
const END_STREAM: u8 = 1;
const ACK: u8 = 1;
const END_HEADERS: u8 = 4;
const PADDED_OR_PRIORITY: u8 = 0x28;

// Identifiers of settings.
const HEADER_TABLE_SIZE: usize = 1;
const MAX_CONCURRENT_STREAMS: usize = 3;
const INITIAL_WINDOW_SIZE: usize = 4;

const HEAD_BYTES: usize = 9;
/// Each gRPC message is preceded by a compression flag and its length.
const PREFIX_BYTES: usize = 5;
const FRAME_BYTES_MAX: usize = 16_384;
const FIRST_WINDOW_BYTES: usize = 65_535;
pub const OUR_WINDOW_BYTES: u32 = 1 << 30;

/// The state of one HTTP/2 connection. The caller identifies each call by a tag of type `T`.
pub struct Session<T> {
    /// The bytes that the caller must write to the socket, and then remove.
    pub output: Vec<u8>,
    input: Vec<u8>,
    first_headers: Vec<u8>,
    statuses: StatusReader,
    next_stream: u32,
    open: Vec<OpenCall<T>>,
    open_max: usize,
    ended: Vec<OpenCall<T>>,
    /// The send window of a new stream. It is unknown until the server's settings arrive.
    first_stream_window: Option<usize>,
    windows: Windows,
    /// What the server may send on a stream before we have read it.
    our_stream_window_bytes: u32,
}

struct OpenCall<T> {
    tag: T,
    stream: u32,
    windows: Windows,
    received: BytesMut,
}

/// Flow control in both directions, for a stream or for the connection.
struct Windows {
    sendable_bytes: usize,
    unreturned_bytes: u32,
}

impl<T> Session<T> {
    pub fn new(authority: &str, path: &str, our_stream_window_bytes: u32) -> Session<T> {
        let mut output = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".to_vec();
        let setting = [&[0, INITIAL_WINDOW_SIZE as u8][..], &our_stream_window_bytes.to_be_bytes()].concat();
        frame(&mut output, SETTINGS, 0, 0, &setting);
        frame(&mut output, WINDOW_UPDATE, 0, 0, &OUR_WINDOW_BYTES.to_be_bytes());
        Session {
            output,
            input: Vec::new(),
            first_headers: hpack::first_request(authority, path),
            statuses: StatusReader::default(),
            next_stream: 1,
            open: Vec::new(),
            open_max: usize::MAX,
            ended: Vec::new(),
            first_stream_window: None,
            windows: Windows::new(FIRST_WINDOW_BYTES),
            our_stream_window_bytes,
        }
    }

    pub fn open_calls(&self) -> usize {
        self.open.len()
    }

    /// Makes a unary call, unless the server has no room for all of it.
    pub fn try_call(&mut self, request: &impl Message, tag: T) -> bool {
        let room = self.windows.sendable_bytes.min(self.first_stream_window.unwrap_or(0));
        if PREFIX_BYTES + request.encoded_len() > room {
            return false;
        }
        if !self.try_open(tag) {
            return false;
        }
        self.send(request, END_STREAM)
    }

    /// Opens a stream, unless the server allows none yet.
    pub fn try_open(&mut self, tag: T) -> bool {
        let Some(window) = self.first_stream_window.filter(|_| self.open.len() < self.open_max) else {
            return false;
        };
        let stream = self.next_stream;
        let headers = if stream == 1 { &self.first_headers[..] } else { hpack::LATER_REQUEST };
        frame(&mut self.output, HEADERS, END_HEADERS, stream, headers);
        self.next_stream += 2;
        self.open.push(OpenCall { tag, stream, windows: Windows::new(window), received: BytesMut::new() });
        true
    }

    /// Sends on the stream that was opened last, if the server has room.
    pub fn try_send(&mut self, request: &impl Message) -> bool {
        self.send(request, 0)
    }

    /// The next whole message of the stream that was opened last.
    pub fn take_message(&mut self) -> Option<Bytes> {
        split_message(&mut self.open.last_mut()?.received)
    }

    /// A call that has ended well, and its answer if that is exactly one message.
    pub fn take_ended(&mut self) -> Option<(T, Option<Bytes>)> {
        let OpenCall { tag, mut received, .. } = self.ended.pop()?;
        let message = split_message(&mut received);
        Some((tag, message.filter(|_| received.is_empty())))
    }

    pub fn receive(&mut self, bytes: &[u8]) -> Result<(), String> {
        let mut input = std::mem::take(&mut self.input);
        input.extend_from_slice(bytes);
        let mut rest = &input[..];
        while let Some((head, after)) = rest.split_first_chunk::<HEAD_BYTES>() {
            let Some((payload, after)) = after.split_at_checked(number(&head[..3])) else { break };
            self.take_frame(head[3], head[4], number(&head[5..]) as u32, payload)?;
            rest = after;
        }
        input.drain(..input.len() - rest.len());
        self.input = input;
        Ok(())
    }

    fn send(&mut self, request: &impl Message, flags: u8) -> bool {
        let len = request.encoded_len();
        let bytes = PREFIX_BYTES + len;
        assert!(bytes <= FRAME_BYTES_MAX, "a request must fit one frame");
        let has_room =
            |call: &&mut OpenCall<T>| bytes <= call.windows.sendable_bytes.min(self.windows.sendable_bytes);
        let Some(call) = self.open.last_mut().filter(has_room) else { return false };
        call.windows.sendable_bytes -= bytes;
        self.windows.sendable_bytes -= bytes;
        frame_head(&mut self.output, DATA, flags, call.stream, bytes);
        self.output.push(0);
        self.output.extend((len as u32).to_be_bytes());
        request.encode_raw(&mut self.output);
        true
    }

    fn take_frame(&mut self, kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Result<(), String> {
        let position = self.open.iter().position(|call| call.stream == stream);
        match (kind, position) {
            (DATA, Some(position)) if flags == 0 => {
                let call = &mut self.open[position];
                call.received.extend_from_slice(payload);
                call.windows.consume(payload.len(), self.our_stream_window_bytes, stream, &mut self.output);
                self.windows.consume(payload.len(), OUR_WINDOW_BYTES, 0, &mut self.output);
            }
            (HEADERS, Some(position)) if flags & (END_HEADERS | PADDED_OR_PRIORITY) == END_HEADERS => {
                let is_ok = self.statuses.says_ok(payload).ok_or("a header block is malformed")?;
                if flags & END_STREAM != 0 {
                    if !is_ok {
                        return Err("a call did not end with grpc-status 0".into());
                    }
                    self.ended.push(self.open.swap_remove(position));
                }
            }
            (DATA | HEADERS, _) => {
                return Err(format!(
                    "stream {stream} has an unexpected frame: type {kind}, flags {flags:#x}"
                ));
            }
            (SETTINGS, _) if flags & ACK == 0 => self.apply_settings(payload)?,
            (PING, _) if flags & ACK == 0 => frame(&mut self.output, PING, ACK, 0, payload),
            (WINDOW_UPDATE, _) if stream == 0 => self.windows.sendable_bytes += number(payload),
            (WINDOW_UPDATE, Some(position)) => self.open[position].windows.sendable_bytes += number(payload),
            (RST_STREAM, Some(_)) => return Err(format!("a call was reset with code {}", number(payload))),
            (GOAWAY, _) => return Err(format!("the server sent GOAWAY {}", payload.escape_ascii())),
            _ => {}
        }
        Ok(())
    }

    fn apply_settings(&mut self, settings: &[u8]) -> Result<(), String> {
        let window = self.first_stream_window.get_or_insert(FIRST_WINDOW_BYTES);
        for setting in settings.chunks_exact(6) {
            match (number(&setting[..2]), number(&setting[2..])) {
                (HEADER_TABLE_SIZE, table_bytes) if table_bytes < 4096 => {
                    return Err("the header table is too small".into());
                }
                (MAX_CONCURRENT_STREAMS, streams) => self.open_max = streams,
                (INITIAL_WINDOW_SIZE, bytes) => {
                    let before = std::mem::replace(window, bytes);
                    for OpenCall { windows, .. } in &mut self.open {
                        windows.sendable_bytes = (windows.sendable_bytes + bytes).saturating_sub(before);
                    }
                }
                _ => {}
            }
        }
        frame(&mut self.output, SETTINGS, ACK, 0, &[]);
        Ok(())
    }
}

impl Windows {
    fn new(sendable_bytes: usize) -> Windows {
        Windows { sendable_bytes, unreturned_bytes: 0 }
    }

    /// Counts received bytes, and sends a WINDOW_UPDATE once they exceed half of the window.
    fn consume(&mut self, bytes: usize, window_bytes: u32, stream: u32, out: &mut Vec<u8>) {
        self.unreturned_bytes += bytes as u32;
        if self.unreturned_bytes > window_bytes / 2 {
            frame(out, WINDOW_UPDATE, 0, stream, &std::mem::take(&mut self.unreturned_bytes).to_be_bytes());
        }
    }
}

/// Removes the first gRPC message from `received`, if all of it has arrived.
fn split_message(received: &mut BytesMut) -> Option<Bytes> {
    let end = PREFIX_BYTES + number(received.get(1..PREFIX_BYTES)?);
    if end > received.len() {
        return None;
    }
    Some(received.split_to(end).split_off(PREFIX_BYTES).freeze())
}

fn frame(out: &mut Vec<u8>, kind: u8, flags: u8, stream: u32, payload: &[u8]) {
    frame_head(out, kind, flags, stream, payload.len());
    out.extend_from_slice(payload);
}

fn frame_head(out: &mut Vec<u8>, kind: u8, flags: u8, stream: u32, payload_bytes: usize) {
    out.extend_from_slice(&(payload_bytes as u32).to_be_bytes()[1..]);
    out.extend_from_slice(&[kind, flags]);
    out.extend_from_slice(&stream.to_be_bytes());
}

fn number(big_endian: &[u8]) -> usize {
    big_endian.iter().fold(0, |number, &byte| number << 8 | usize::from(byte))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn feed(
        session: &mut Session<()>,
        kind: u8,
        flags: u8,
        stream: u32,
        payload: &[u8],
    ) -> Result<(), String> {
        let mut bytes = Vec::new();
        frame(&mut bytes, kind, flags, stream, payload);
        bytes.chunks(5).try_for_each(|piece| session.receive(piece))
    }

    fn greeted() -> Session<()> {
        let mut session = Session::new("a", "/b", OUR_WINDOW_BYTES);
        feed(&mut session, SETTINGS, 0, 0, &[]).unwrap();
        session
    }

    #[test]
    fn only_one_whole_message_with_status_0_is_an_answer() {
        let answer = |data: &[u8], trailers: &[u8]| {
            let mut session = greeted();
            assert!(session.try_call(&1u32, ()));
            feed(&mut session, DATA, 0, 1, data).unwrap();
            feed(&mut session, HEADERS, END_HEADERS | END_STREAM, 1, trailers).ok()?;
            session.take_ended()?.1
        };
        let message = b"\0\0\0\0\x03abc";
        let ok = b"\x40\x0bgrpc-status\x010";
        assert_eq!(answer(message, ok), Some("abc".into()));
        assert_eq!(answer(message, b"\x40\x0bgrpc-status\x018"), None);
        assert_eq!(answer(message, b"\x88"), None);
        assert_eq!(answer(&message[..7], ok), None);
        assert_eq!(answer(&message.repeat(2), ok), None);
    }

    #[test]
    fn a_stream_waits_for_room_in_both_windows() {
        let mut session = greeted();
        let request = vec![0u8; 16_000];
        let more = 16_000u32.to_be_bytes();
        assert!(session.try_open(()) && (0..4).all(|_| session.try_send(&request)));
        assert!(!session.try_call(&request, ()));
        feed(&mut session, WINDOW_UPDATE, 0, 0, &more).unwrap();
        assert!(!session.try_send(&request));
        feed(&mut session, WINDOW_UPDATE, 0, 1, &more).unwrap();
        assert!(session.try_send(&request));
    }
}
