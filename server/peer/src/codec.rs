//! The framing of the two streams between a pair of members. All integers are 8 bytes, big-endian.

use bytes::{Buf, BufMut, Bytes, BytesMut};
use prost::Message as _;
use prost::encoding::{DecodeContext, decode_key, skip_field};
use retcd_formats::raftpb::{Entry, Message, MessageType};
use retcd_formats::{FormatError, MemberId, decode};

/// etcd's own limit on a message. Memory is allocated only as the bytes arrive.
pub(crate) const MESSAGE_BYTES_MAX: usize = 512 << 20;
/// A bound on the entries in one message. etcd fills a message with 1 MiB of them, and the smallest takes 4
/// bytes.
const ENTRIES_MAX: u64 = 1 << 20;
/// The number of `entries` among the fields of a Raft message.
const ENTRIES_FIELD: u32 = 7;
const WHAT: &str = "a peer's message";

const APPENDS_HEARTBEAT: u8 = 0;
/// The short form of an append, which continues the previous message. It holds a count, each entry with its
/// length, and the commit index.
const APPENDS_ENTRIES: u8 = 1;
const APPENDS_MESSAGE: u8 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StreamKind {
    /// Carries any message, each after its length.
    General,
    /// Carries only appends, so that they do not hold up heartbeats. Each frame begins with a byte for its
    /// type.
    Appends,
}

impl StreamKind {
    /// The stream's name in etcd's log.
    pub(crate) fn name(self) -> &'static str {
        match self {
            StreamKind::General => "stream Message",
            StreamKind::Appends => "stream MsgApp v2",
        }
    }

    pub(crate) const ALL: [StreamKind; 2] = [StreamKind::General, StreamKind::Appends];

    /// The path at which the stream is requested. The caller's id is appended to it.
    pub(crate) fn path(self) -> &'static str {
        match self {
            StreamKind::General => "/raft/stream/message/",
            StreamKind::Appends => "/raft/stream/msgapp/",
        }
    }

    /// Adds a message's frame to `out`. Appends are always sent whole, since the short form would save only
    /// some 30 bytes a batch.
    pub fn encode(self, message: &Message, out: &mut Vec<u8>) {
        let len = message.encoded_len();
        out.reserve(len + 9);
        if self == StreamKind::Appends {
            out.push(APPENDS_MESSAGE);
        }
        out.put_u64(len as u64);
        message.encode_raw(out);
    }

    /// The frame that keeps an idle stream open.
    pub(crate) fn heartbeat(self) -> Vec<u8> {
        let mut frame = Vec::new();
        match self {
            StreamKind::Appends => frame.push(APPENDS_HEARTBEAT),
            StreamKind::General => {
                let kind = Some(MessageType::MsgHeartbeat.into());
                self.encode(&Message { r#type: kind, ..Message::default() }, &mut frame);
            }
        }
        frame
    }
}

/// Reads one stream, from its first byte.
pub struct StreamDecoder {
    kind: StreamKind,
    buffer: BytesMut,
    /// The fields that the short form of an append leaves out.
    next_append: Message,
    /// Set while an append in the short form is being read.
    short_form: Option<ShortAppendProgress>,
}

#[derive(Clone, Copy)]
struct ShortAppendProgress {
    entries_left: u64,
    bytes_read: usize,
}

impl StreamDecoder {
    pub fn new(kind: StreamKind, from: MemberId, to: MemberId) -> StreamDecoder {
        let next_append = Message {
            r#type: Some(MessageType::MsgApp.into()),
            from: Some(from.0),
            to: Some(to.0),
            ..Message::default()
        };
        StreamDecoder { kind, buffer: BytesMut::new(), next_append, short_form: None }
    }

    pub fn feed(&mut self, bytes: &[u8]) {
        self.buffer.extend_from_slice(bytes);
    }

    /// Returns `None` if more bytes are needed. After an error the stream cannot be read any further.
    pub fn next_message(&mut self) -> Result<Option<Message>, FormatError> {
        match self.kind {
            StreamKind::General => self.next_general(),
            StreamKind::Appends => self.next_append(),
        }
    }

    fn next_general(&mut self) -> Result<Option<Message>, FormatError> {
        while let Some(frame) = self.take_sized(0)? {
            let message = decode_message(WHAT, frame)?;
            let is_stream_heartbeat =
                message.r#type() == MessageType::MsgHeartbeat && message.from() == 0 && message.to() == 0;
            if !is_stream_heartbeat {
                return Ok(Some(message));
            }
        }
        Ok(None)
    }

    fn next_append(&mut self) -> Result<Option<Message>, FormatError> {
        while self.short_form.is_none() {
            match (self.buffer.first(), self.number_at(1)) {
                (None, _) | (Some(&(APPENDS_ENTRIES | APPENDS_MESSAGE)), None) => return Ok(None),
                (Some(&APPENDS_HEARTBEAT), _) => self.buffer.advance(1),
                (Some(&APPENDS_MESSAGE), _) => return self.whole_append(),
                (Some(&APPENDS_ENTRIES), Some(count @ ..=ENTRIES_MAX)) => {
                    self.buffer.advance(9);
                    self.short_form = Some(ShortAppendProgress { entries_left: count, bytes_read: 0 });
                }
                (Some(&APPENDS_ENTRIES), Some(count)) => {
                    return Err(FormatError::new(WHAT, format_args!("it claims {count} entries")));
                }
                (Some(kind), _) => {
                    return Err(FormatError::new(WHAT, format_args!("no frame has type {kind}")));
                }
            }
        }
        self.short_append()
    }

    fn whole_append(&mut self) -> Result<Option<Message>, FormatError> {
        let Some(frame) = self.take_sized(1)? else { return Ok(None) };
        let message = decode_message(WHAT, frame)?;
        let next = &mut self.next_append;
        next.term = message.term;
        next.log_term = message.term;
        next.index = message.entries.last().map_or(message.index, |last| last.index);
        Ok(Some(message))
    }

    fn short_append(&mut self) -> Result<Option<Message>, FormatError> {
        while let Some(progress) = self.short_form
            && progress.entries_left > 0
        {
            let Some(frame) = self.take_sized(0)? else { return Ok(None) };
            let bytes_read = checked_len((progress.bytes_read + frame.len()) as u64)?;
            self.short_form =
                Some(ShortAppendProgress { entries_left: progress.entries_left - 1, bytes_read });
            self.next_append.entries.push(decode::<Entry>(WHAT, frame)?);
        }
        let Some(commit) = self.number_at(0) else { return Ok(None) };
        self.buffer.advance(8);
        self.short_form = None;
        let entries = std::mem::take(&mut self.next_append.entries);
        let message = Message { commit: Some(commit), ..self.next_append.clone() };
        self.next_append.index = Some(message.index().wrapping_add(entries.len() as u64));
        Ok(Some(Message { entries, ..message }))
    }

    /// Takes `skipped` bytes, a length, and that many bytes, once they are all there.
    fn take_sized(&mut self, skipped: usize) -> Result<Option<Bytes>, FormatError> {
        let Some(len) = self.number_at(skipped) else { return Ok(None) };
        let len = checked_len(len)?;
        if self.buffer.len() < skipped + 8 + len {
            return Ok(None);
        }
        self.buffer.advance(skipped + 8);
        Ok(Some(self.buffer.split_to(len).freeze()))
    }

    fn number_at(&self, offset: usize) -> Option<u64> {
        self.buffer.get(offset..)?.first_chunk().copied().map(u64::from_be_bytes)
    }
}

/// Decodes a whole message, however it arrived. Its entries are counted first, because one that takes two
/// bytes on the wire takes some forty times as much in memory.
pub(crate) fn decode_message(what: &'static str, bytes: Bytes) -> Result<Message, FormatError> {
    let malformed = |cause| FormatError::new(what, cause);
    let mut rest = &bytes[..];
    let mut entries = 0;
    while !rest.is_empty() {
        let (field, wire_type) = decode_key(&mut rest).map_err(malformed)?;
        skip_field(wire_type, field, &mut rest, DecodeContext::default()).map_err(malformed)?;
        entries += u64::from(field == ENTRIES_FIELD);
        if entries > ENTRIES_MAX {
            return Err(FormatError::new(what, format_args!("it has more than {ENTRIES_MAX} entries")));
        }
    }
    decode(what, bytes)
}

fn checked_len(len: u64) -> Result<usize, FormatError> {
    let too_long =
        || FormatError::new(WHAT, format_args!("it claims {len} bytes; the limit is {MESSAGE_BYTES_MAX}"));
    usize::try_from(len).ok().filter(|&len| len <= MESSAGE_BYTES_MAX).ok_or_else(too_long)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn append(index: u64, count: u64) -> Message {
        let entry = |index| Entry { term: Some(7), index: Some(index), data: Some("x".into()), r#type: None };
        Message {
            term: Some(7),
            log_term: Some(7),
            index: Some(index),
            commit: Some(index),
            entries: (index + 1..=index + count).map(entry).collect(),
            ..decoder(StreamKind::Appends).next_append
        }
    }

    fn decoder(kind: StreamKind) -> StreamDecoder {
        StreamDecoder::new(kind, MemberId(1), MemberId(2))
    }

    fn encode_short(message: &Message, out: &mut Vec<u8>) {
        out.push(APPENDS_ENTRIES);
        out.put_u64(message.entries.len() as u64);
        for entry in &message.entries {
            out.put_u64(entry.encoded_len() as u64);
            entry.encode_raw(out);
        }
        out.put_u64(message.commit());
    }

    #[test]
    fn messages_survive_any_cutting_of_the_stream() {
        retcd_testkit::for_seeds(50, |rng| {
            let kind = StreamKind::ALL[rng.usize(..2)];
            let mut sent = Vec::new();
            let mut bytes = Vec::new();
            let mut index = 10;
            for turn in 0..20 {
                let message = append(index, rng.u64(..4));
                index += message.entries.len() as u64;
                if kind == StreamKind::Appends && turn > 0 && rng.bool() {
                    encode_short(&message, &mut bytes);
                } else {
                    kind.encode(&message, &mut bytes);
                }
                bytes.extend(kind.heartbeat().repeat(rng.usize(..2)));
                sent.push(message);
            }
            let mut decoder = decoder(kind);
            let mut received = Vec::new();
            for piece in bytes.chunks(rng.usize(1..40)) {
                decoder.feed(piece);
                received.extend(std::iter::from_fn(|| decoder.next_message().unwrap()));
            }
            assert_eq!(received, sent);
        });
    }

    #[test]
    fn the_limit_on_entries_holds_for_whole_messages_on_both_streams() {
        let entries = vec![Entry::default(); ENTRIES_MAX as usize + 1];
        let message = Message { entries, ..append(1, 0) };
        for kind in StreamKind::ALL {
            let mut decoder = decoder(kind);
            let mut bytes = Vec::new();
            kind.encode(&message, &mut bytes);
            decoder.feed(&bytes);
            let error = decoder.next_message().map(drop).unwrap_err().to_string();
            assert!(error.contains("more than 1048576 entries"), "{error}");
        }
    }

    #[test]
    fn absurd_frames_are_named() {
        for (kind, bytes, cause) in [
            (StreamKind::General, &[0xff; 8][..], "it claims 18446744073709551615 bytes"),
            (StreamKind::General, &[0, 0, 0, 0, 0, 0, 0, 1, 0xff], "is malformed"),
            (StreamKind::Appends, &[9], "no frame has type 9"),
            (StreamKind::Appends, &[1, 0, 0, 1, 0, 0, 0, 0, 0], "it claims 1099511627776 entries"),
            (StreamKind::Appends, &[2, 0, 0, 1, 0, 0, 0, 0, 0], "it claims 1099511627776 bytes"),
        ] {
            let mut decoder = decoder(kind);
            decoder.feed(bytes);
            let error = decoder.next_message().unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
