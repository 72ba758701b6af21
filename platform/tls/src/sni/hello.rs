//! Finding the server name in a ClientHello (RFC 8446, sections 4.1.2 and 5.1). Whatever is malformed is left for
//! rustls to refuse.

use std::borrow::Cow;
use std::ops::Range;

use rustls::pki_types::ServerName;

const RECORD_HEADER_BYTES: usize = 5;
const MESSAGE_HEADER_BYTES: usize = 4;
const CHANGE_CIPHER_SPEC_RECORD: u8 = 20;
const HANDSHAKE_RECORD: u8 = 22;
const CLIENT_HELLO: u8 = 1;
/// The protocol version and the random bytes.
const FIXED_FIELDS_BYTES: usize = 2 + 32;
const SERVER_NAME_EXTENSION: [u8; 2] = [0, 0];
/// The number that a hidden server name extension gets. It is from the range for private use.
const HIDDEN_EXTENSION: [u8; 2] = [0xff, 0x53];

/// This and the next two limits bound the work for an untrusted hello, which is scanned anew after each read.
const RECORDS_MAX: usize = 16;
const RECORD_BYTES_MAX: usize = 16 << 10;
const MESSAGE_BYTES_MAX: usize = 64 << 10;

/// What a client's bytes begin with.
pub enum HelloScan {
    Incomplete,
    /// A hello whose odd server name is now hidden.
    Hidden {
        len: usize,
    },
    /// A ChangeCipherSpec record, which may stand between two hellos and means nothing there.
    Filler {
        len: usize,
    },
    Other,
}

/// Classifies the start of a client's bytes. If that is a hello with an odd server name, hides the name in
/// place.
pub fn scan(records: &mut [u8]) -> HelloScan {
    // Where the parts of the message lie. Nearly always it is in one record.
    let mut parts: Vec<Range<usize>> = Vec::new();
    while parts.len() < RECORDS_MAX {
        let start = parts.last().map_or(0, |part| part.end);
        let Some(&[kind, _, _, high, low]) = records[start..].first_chunk() else {
            return HelloScan::Incomplete;
        };
        let len = usize::from(u16::from_be_bytes([high, low]));
        let is_filler = kind == CHANGE_CIPHER_SPEC_RECORD && parts.is_empty();
        if (kind != HANDSHAKE_RECORD && !is_filler) || len > RECORD_BYTES_MAX {
            return HelloScan::Other;
        }
        let end = start + RECORD_HEADER_BYTES + len;
        if records.len() < end {
            return HelloScan::Incomplete;
        }
        if is_filler {
            return HelloScan::Filler { len: end };
        }
        parts.push(end - len..end);

        let mut header = parts.iter().cloned().flatten().map(|at| records[at]);
        let (Some(kind), Some(high), Some(middle), Some(low)) =
            (header.next(), header.next(), header.next(), header.next())
        else {
            continue;
        };
        let message_len = MESSAGE_HEADER_BYTES + u32::from_be_bytes([0, high, middle, low]) as usize;
        if kind != CLIENT_HELLO || message_len > MESSAGE_BYTES_MAX {
            return HelloScan::Other;
        }
        if parts.iter().map(Range::len).sum::<usize>() >= message_len {
            let is_hidden = hide_odd_name(records, &parts);
            return if is_hidden { HelloScan::Hidden { len: end } } else { HelloScan::Other };
        }
    }
    HelloScan::Other
}

/// Whether a listener would hide the server name in a client's first bytes. It is public for the fuzzer.
pub fn hides_server_name(records: &[u8]) -> bool {
    matches!(scan(&mut records.to_vec()), HelloScan::Hidden { .. })
}

/// Undoes the hiding in handshake messages that begin with a hello. Any others are returned as they are.
pub fn as_sent(messages: &[u8]) -> Cow<'_, [u8]> {
    let Some((at, _)) = find_extension(messages, HIDDEN_EXTENSION) else { return messages.into() };
    let mut restored = messages.to_vec();
    restored[at..at + 2].copy_from_slice(&SERVER_NAME_EXTENSION);
    restored.into()
}

/// Hides a server name that rustls would refuse, and returns whether there was one. `parts` are where the
/// hello lies in `records`.
fn hide_odd_name(records: &mut [u8], parts: &[Range<usize>]) -> bool {
    let mut message = Vec::new();
    for part in parts {
        message.extend_from_slice(&records[part.clone()]);
    }
    let Some((at, extension)) = find_extension(&message, SERVER_NAME_EXTENSION) else { return false };
    if host_name(extension).is_none_or(|name| ServerName::try_from(name).is_ok()) {
        return false;
    }
    let places = parts.iter().cloned().flatten().skip(at);
    for (place, byte) in places.zip(HIDDEN_EXTENSION) {
        records[place] = byte;
    }
    true
}

/// Returns where the extension's number stands in the message, and its contents.
fn find_extension(message: &[u8], wanted: [u8; 2]) -> Option<(usize, &[u8])> {
    if message.first() != Some(&CLIENT_HELLO) {
        return None;
    }
    let mut rest = message.get(MESSAGE_HEADER_BYTES + FIXED_FIELDS_BYTES..)?;
    let _session_id = take_vector::<1>(&mut rest)?;
    let _cipher_suites = take_vector::<2>(&mut rest)?;
    let _compression_methods = take_vector::<1>(&mut rest)?;
    let mut extensions = take_vector::<2>(&mut rest)?;
    let extensions_end = message.len() - rest.len();
    loop {
        let at = extensions_end - extensions.len();
        let number = extensions.split_off(..2)?;
        let contents = take_vector::<2>(&mut extensions)?;
        if number == wanted {
            return Some((at, contents));
        }
    }
}

fn host_name(mut extension: &[u8]) -> Option<&[u8]> {
    let mut names = take_vector::<2>(&mut extension)?;
    let _kind = names.split_off_first()?;
    take_vector::<2>(&mut names)
}

/// Takes a field that follows its length, which is `N` bytes long.
fn take_vector<'a, const N: usize>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let len = bytes.split_off(..N)?.iter().fold(0, |len, byte| (len << 8) | usize::from(*byte));
    bytes.split_off(..len)
}
