//! The `grpc-message` and `grpc-timeout` headers, which the member and the gRPC proxy must both write and
//! read as Go does. The one gRPC response that a listener makes by itself is here too.

use std::time::Duration;

use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue, Response, StatusCode};
use percent_encoding::{AsciiSet, CONTROLS, percent_decode, percent_encode};
use tokio::time::Instant;

/// Go's words for a call whose deadline has passed.
pub const DEADLINE_EXCEEDED: &str = "context deadline exceeded";
/// The message for a call that was still waiting when its gate closed.
pub const INTERRUPTED: &str = "etcdserver: this member has stopped serving; a write may still take effect";

/// The ASCII bytes that are escaped in a message. All bytes outside ASCII are escaped too.
const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');
const TIMEOUT_DIGITS_MAX: usize = 8;
const UNAVAILABLE: &str = "14";

/// The value of `grpc-message`. As in Go, no more is escaped than must be, since some clients match the raw text.
pub fn message_header(message: &[u8]) -> HeaderValue {
    let mut text = percent_encode(message, ESCAPED).to_string();
    // HTTP/2 forbids a space at either end of a value.
    if text.starts_with(' ') {
        text.replace_range(..1, "%20");
    }
    if text.ends_with(' ') {
        text.replace_range(text.len() - 1.., "%20");
    }
    HeaderValue::try_from(text).expect("the text is printable ASCII")
}

/// Rewrites a `grpc-message` that tonic has written, which escapes spaces and punctuation too.
pub fn normalize_message(headers: &mut HeaderMap) {
    if let Some(value) = headers.get_mut("grpc-message") {
        let message: Vec<u8> = percent_decode(value.as_bytes()).collect();
        *value = message_header(&message);
    }
}

/// When a call that arrives now with this `grpc-timeout` must end. `None` if that is beyond the clock's range.
pub fn deadline(timeout: &HeaderValue) -> Result<Option<Instant>, String> {
    match parse_timeout(timeout.as_bytes()) {
        Some(timeout) => Ok(Instant::now().checked_add(timeout)),
        None => Err(format!(
            "malformed grpc-timeout: {timeout:?} is not up to 8 digits and one of H, M, S, m, u, n"
        )),
    }
}

/// The response with [`INTERRUPTED`]. It means Unavailable both in gRPC and in plain HTTP.
pub(crate) fn interrupted_response() -> Response<()> {
    let mut response = Response::new(());
    *response.status_mut() = StatusCode::SERVICE_UNAVAILABLE;
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    headers.insert("grpc-status", HeaderValue::from_static(UNAVAILABLE));
    headers.insert("grpc-message", message_header(INTERRUPTED.as_bytes()));
    response
}

fn parse_timeout(text: &[u8]) -> Option<Duration> {
    let (unit, digits) = text.split_last()?;
    if digits.len() > TIMEOUT_DIGITS_MAX || !digits.iter().all(u8::is_ascii_digit) {
        return None;
    }
    let count: u64 = str::from_utf8(digits).ok()?.parse().ok()?;
    match unit {
        b'H' => Some(Duration::from_secs(count * 3600)),
        b'M' => Some(Duration::from_secs(count * 60)),
        b'S' => Some(Duration::from_secs(count)),
        b'm' => Some(Duration::from_millis(count)),
        b'u' => Some(Duration::from_micros(count)),
        b'n' => Some(Duration::from_nanos(count)),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_keeps_its_printable_characters() {
        for (message, expected) in [
            ("etcdserver: mvcc: required revision has been compacted", None),
            ("\"quoted\" <#?`{}>", None),
            ("100% caf\u{e9}\r\n\x7f", Some("100%25 caf%C3%A9%0D%0A%7F")),
            (" both ends ", Some("%20both ends%20")),
            (" ", Some("%20")),
        ] {
            assert_eq!(message_header(message.as_bytes()), expected.unwrap_or(message));
        }
    }

    #[test]
    fn a_timeout_is_up_to_eight_digits_and_a_unit() {
        for (text, nanos) in [("0n", 0), ("7u", 7_000), ("00000002m", 2_000_000), ("1M", 60_000_000_000)] {
            assert_eq!(parse_timeout(text.as_bytes()), Some(Duration::from_nanos(nanos)), "{text}");
        }
        assert_eq!(parse_timeout(b"99999999H"), Some(Duration::from_secs(99_999_999 * 3600)));
        for text in ["", "S", "5", "5s", "-5S", "+5S", "1.5S", "123456789n"] {
            assert_eq!(parse_timeout(text.as_bytes()), None, "{text}");
        }
    }
}
