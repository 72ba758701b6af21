//! Just enough of an HTTP/2 client to repeat one unary gRPC method, without I/O.
//!
//! A general client costs about as much as the server under test. This one keeps to flow control and
//! to the server's settings, and counts a call only if it ends with `grpc-status: 0`.

use std::time::Instant;

use crate::hpack::{self, StatusReader};

const DATA: u8 = 0;
const HEADERS: u8 = 1;
const RST_STREAM: u8 = 3;
const SETTINGS: u8 = 4;
const PING: u8 = 6;
const GOAWAY: u8 = 7;
const WINDOW_UPDATE: u8 = 8;

const END_STREAM: u8 = 1;
const ACK: u8 = 1;
const END_HEADERS: u8 = 4;
const PADDED_OR_PRIORITY: u8 = 0x28;

const HEAD_BYTES: usize = 9;
const FRAME_BYTES_MAX: usize = 16_384;
const FIRST_WINDOW_BYTES: usize = 65_535;
const OUR_WINDOW_BYTES: u32 = 1 << 30;

pub struct Session {
    /// For the caller to send and drain.
    pub output: Vec<u8>,
    input: Vec<u8>,
    first_headers: Vec<u8>,
    statuses: StatusReader,
    next_stream: u32,
    open: Vec<Call>,
    open_max: usize,
    answer_bytes_min: usize,
    has_settings: bool,
    connection_window: usize,
    stream_window: usize,
    unreturned_bytes: u32,
}

struct Call {
    stream: u32,
    sent: Instant,
    answer_bytes: usize,
}

impl Session {
    pub fn new(authority: &str, path: &str, open_max: usize, answer_bytes_min: usize) -> Session {
        let mut output = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".to_vec();
        frame(&mut output, SETTINGS, 0, 0, &[&[0, 4][..], &OUR_WINDOW_BYTES.to_be_bytes()].concat());
        frame(&mut output, WINDOW_UPDATE, 0, 0, &OUR_WINDOW_BYTES.to_be_bytes());
        Session {
            output,
            input: Vec::new(),
            first_headers: hpack::first_request(authority, path),
            statuses: StatusReader::default(),
            next_stream: 1,
            open: Vec::new(),
            open_max,
            answer_bytes_min,
            has_settings: false,
            connection_window: FIRST_WINDOW_BYTES,
            stream_window: FIRST_WINDOW_BYTES,
            unreturned_bytes: 0,
        }
    }

    /// Starts a call, unless enough are open or the server's windows cannot take all of `body`.
    pub fn try_call(&mut self, body: &[u8], now: Instant) -> bool {
        let fits = body.len() <= self.connection_window.min(self.stream_window);
        if !self.has_settings || self.open.len() >= self.open_max || !fits {
            return false;
        }
        let stream = self.next_stream;
        let headers = if stream == 1 { &self.first_headers[..] } else { hpack::LATER_REQUEST };
        frame(&mut self.output, HEADERS, END_HEADERS, stream, headers);
        let mut pieces = body.chunks(FRAME_BYTES_MAX);
        while let Some(piece) = pieces.next() {
            frame(&mut self.output, DATA, if pieces.len() == 0 { END_STREAM } else { 0 }, stream, piece);
        }
        self.connection_window -= body.len();
        self.next_stream += 2;
        self.open.push(Call { stream, sent: now, answer_bytes: 0 });
        true
    }

    /// Tells `answered` when each call that these bytes complete was started.
    pub fn receive(&mut self, bytes: &[u8], answered: &mut impl FnMut(Instant)) -> Result<(), String> {
        let mut input = std::mem::take(&mut self.input);
        input.extend_from_slice(bytes);
        let mut rest = &input[..];
        while let Some((head, after)) = rest.split_first_chunk::<HEAD_BYTES>() {
            let Some((payload, after)) = after.split_at_checked(number(&head[..3])) else { break };
            if let Some(sent) = self.take(head[3], head[4], number(&head[5..]) as u32, payload)? {
                answered(sent);
            }
            rest = after;
        }
        input.drain(..input.len() - rest.len());
        self.input = input;
        Ok(())
    }

    fn take(&mut self, kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Result<Option<Instant>, String> {
        match kind {
            DATA if flags == 0 => {
                let call = self.position(stream)?;
                self.open[call].answer_bytes += payload.len();
                self.unreturned_bytes += payload.len() as u32;
                if self.unreturned_bytes > OUR_WINDOW_BYTES / 2 {
                    let returned = std::mem::take(&mut self.unreturned_bytes);
                    frame(&mut self.output, WINDOW_UPDATE, 0, 0, &returned.to_be_bytes());
                }
            }
            HEADERS if flags & (END_HEADERS | PADDED_OR_PRIORITY) == END_HEADERS => {
                let is_ok = self.statuses.says_ok(payload).ok_or("a header block is malformed")?;
                if flags & END_STREAM != 0 {
                    return self.finish(stream, is_ok).map(Some);
                }
            }
            DATA | HEADERS => {
                return Err(format!("a frame of type {kind} has the unexpected flags {flags:#x}"));
            }
            SETTINGS if flags & ACK == 0 => self.settle(payload)?,
            PING if flags & ACK == 0 => frame(&mut self.output, PING, ACK, 0, payload),
            WINDOW_UPDATE if stream == 0 => self.connection_window += number(payload),
            RST_STREAM if self.position(stream).is_ok() => {
                return Err(format!("a call was reset with code {}", number(payload)));
            }
            GOAWAY => return Err(format!("the server sent GOAWAY {}", payload.escape_ascii())),
            _ => {}
        }
        Ok(None)
    }

    fn finish(&mut self, stream: u32, is_ok: bool) -> Result<Instant, String> {
        let call = self.open.swap_remove(self.position(stream)?);
        match call.answer_bytes {
            _ if !is_ok => Err("a call did not end with grpc-status 0".into()),
            bytes if bytes < self.answer_bytes_min => Err(format!("an answer has only {bytes} bytes")),
            _ => Ok(call.sent),
        }
    }

    fn settle(&mut self, settings: &[u8]) -> Result<(), String> {
        for setting in settings.chunks_exact(6) {
            match (number(&setting[..2]), number(&setting[2..])) {
                (1, table_bytes) if table_bytes < 4096 => return Err("the header table is too small".into()),
                (3, streams) if streams < self.open_max => {
                    return Err(format!("only {streams} calls may be open"));
                }
                (4, bytes) => self.stream_window = bytes,
                _ => {}
            }
        }
        self.has_settings = true;
        frame(&mut self.output, SETTINGS, ACK, 0, &[]);
        Ok(())
    }

    fn position(&self, stream: u32) -> Result<usize, String> {
        self.open
            .iter()
            .position(|call| call.stream == stream)
            .ok_or_else(|| format!("stream {stream} is not open"))
    }
}

fn frame(out: &mut Vec<u8>, kind: u8, flags: u8, stream: u32, payload: &[u8]) {
    out.extend_from_slice(&(payload.len() as u32).to_be_bytes()[1..]);
    out.extend_from_slice(&[kind, flags]);
    out.extend_from_slice(&stream.to_be_bytes());
    out.extend_from_slice(payload);
}

fn number(big_endian: &[u8]) -> usize {
    big_endian.iter().fold(0, |number, &byte| number << 8 | usize::from(byte))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn feed(
        session: &mut Session,
        kind: u8,
        flags: u8,
        stream: u32,
        payload: &[u8],
    ) -> Result<usize, String> {
        let (mut bytes, mut answers) = (Vec::new(), 0);
        frame(&mut bytes, kind, flags, stream, payload);
        bytes.chunks(5).try_for_each(|piece| session.receive(piece, &mut |_| answers += 1))?;
        Ok(answers)
    }

    #[test]
    fn only_a_full_answer_with_status_0_counts() {
        let outcome = |answer: &[u8], trailers: &[u8]| {
            let mut session = Session::new("a", "/b", 1, 3);
            feed(&mut session, SETTINGS, 0, 0, &[])?;
            assert!(session.try_call(b"x", Instant::now()) && !session.try_call(b"x", Instant::now()));
            feed(&mut session, DATA, 0, 1, answer)?;
            feed(&mut session, HEADERS, END_HEADERS | END_STREAM, 1, trailers)
        };
        assert_eq!(outcome(b"abc", b"\x40\x0bgrpc-status\x010"), Ok(1));
        assert!(outcome(b"abc", b"\x40\x0bgrpc-status\x018").is_err());
        assert!(outcome(b"abc", b"\x88").is_err());
        assert!(outcome(b"ab", b"\x40\x0bgrpc-status\x010").is_err());
    }

    #[test]
    fn a_call_waits_for_room_in_the_window() {
        let (mut session, body) = (Session::new("a", "/b", 9, 0), [0; 40_000]);
        feed(&mut session, SETTINGS, 0, 0, &[]).unwrap();
        assert!(session.try_call(&body, Instant::now()) && !session.try_call(&body, Instant::now()));
        feed(&mut session, WINDOW_UPDATE, 0, 0, &40_000u32.to_be_bytes()).unwrap();
        assert!(session.try_call(&body, Instant::now()));
    }
}
