//! Cuts a request body into JSON objects as they arrive. It only matches braces, and leaves the parsing to
//! `transcode`. The size of each object is bounded, and so is the memory of all that are half sent.

use std::io;
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use retcd_net::{Body, PartialRequestQuota};
use tonic::Code;

use crate::status::GrpcStatus;

const DRAIN_TIME_MAX: Duration = Duration::from_secs(5);

pub struct JsonRequestReader {
    body: Body,
    bytes_max: usize,
    drains: bool,
    arrived: BytesMut,
    unfinished: PartialRequestQuota,
    scan: ObjectScan,
}

/// How far the search for the end of an object has come. No byte is looked at twice.
#[derive(Default)]
struct ObjectScan {
    at: usize,
    depth: usize,
    in_string: bool,
}

impl JsonRequestReader {
    /// `bytes_max` bounds each object. A stream may hold any number of them.
    pub fn new(body: Body, bytes_max: usize) -> JsonRequestReader {
        JsonRequestReader {
            body,
            bytes_max,
            drains: false,
            arrived: BytesMut::new(),
            unfinished: PartialRequestQuota::default(),
            scan: ObjectScan::default(),
        }
    }

    /// Makes [`JsonRequestReader::only`] drain the body, because an HTTP/1 client that is still sending when
    /// its connection closes never sees the response.
    pub fn read_to_its_end(self) -> JsonRequestReader {
        JsonRequestReader { drains: true, ..self }
    }

    /// The request of a call that takes just one. An empty body is an empty request.
    pub async fn only(mut self) -> Result<Bytes, GrpcStatus> {
        let first = self.next().await;
        if self.drains {
            let drain = async { while let Ok(Some(_)) = self.body.chunk().await {} };
            _ = tokio::time::timeout(DRAIN_TIME_MAX, drain).await;
        }
        Ok(first?.unwrap_or(Bytes::from_static(b"{}")))
    }

    pub async fn next(&mut self) -> Result<Option<Bytes>, GrpcStatus> {
        loop {
            let object = self.take()?;
            if object.as_ref().map_or(self.arrived.len(), Bytes::len) > self.bytes_max {
                let cause = format!("the request is larger than {} bytes of JSON", self.bytes_max);
                return Err(GrpcStatus::new(Code::ResourceExhausted, cause + "; see --max-request-bytes"));
            }
            if object.is_some() {
                self.unfinished = PartialRequestQuota::default();
                return Ok(object);
            }
            if self.arrived.is_empty() {
                // Free the buffer, or an idle stream would keep the memory of its last object.
                self.arrived = BytesMut::new();
            }
            let chunk = self.unfinished.next_chunk(&mut self.body, self.arrived.len(), self.bytes_max).await;
            match chunk.map_err(broken_off)? {
                Some(chunk) => self.arrived.extend_from_slice(&chunk),
                None if self.arrived.is_empty() => return Ok(None),
                None => return Err(GrpcStatus::invalid("unexpected EOF")),
            }
        }
    }

    /// Takes the first object out of `arrived`, if all of it is there.
    fn take(&mut self) -> Result<Option<Bytes>, GrpcStatus> {
        let JsonRequestReader { arrived, scan, .. } = self;
        if scan.at == 0 {
            arrived.advance(arrived.len() - arrived.trim_ascii_start().len());
            if let Some(first) = arrived.first().filter(|first| **first != b'{') {
                let first = first.escape_ascii();
                return Err(GrpcStatus::invalid(format_args!(
                    "a request is a JSON object, and cannot begin with '{first}'"
                )));
            }
        }
        while let Some(byte) = arrived.get(scan.at) {
            scan.at += 1;
            match (byte, scan.in_string) {
                (b'"', _) => scan.in_string = !scan.in_string,
                (b'\\', true) => scan.at += 1,
                (b'{', false) => scan.depth += 1,
                (b'}', false) if scan.depth > 1 => scan.depth -= 1,
                (b'}', false) => {
                    let object = arrived.split_to(scan.at).freeze();
                    *scan = ObjectScan::default();
                    return Ok(Some(object));
                }
                _ => {}
            }
        }
        Ok(None)
    }
}

fn broken_off(cause: io::Error) -> GrpcStatus {
    let is_refusal = cause.kind() == io::ErrorKind::QuotaExceeded;
    GrpcStatus::new(if is_refusal { Code::ResourceExhausted } else { Code::Cancelled }, cause)
}

#[cfg(test)]
mod tests {
    use futures_util::{FutureExt, stream};

    use super::*;

    fn cut(text: &'static str, chunk_bytes: usize, bytes_max: usize) -> Result<Vec<Bytes>, GrpcStatus> {
        let chunks = text.as_bytes().chunks(chunk_bytes).map(|chunk| Ok(Bytes::from(chunk)));
        let mut requests = JsonRequestReader::new(Body::from_chunks(stream::iter(chunks)), bytes_max);
        std::iter::from_fn(|| requests.next().now_or_never().unwrap().transpose()).collect()
    }

    #[test]
    fn objects_are_the_same_however_the_body_is_chunked() {
        let text = " {\"a\":\"}\\\"{\\\\\"}{}\r\n\t{\"b\":{\"c\":[{}]}}\n";
        for chunk_bytes in 1..=text.len() {
            assert_eq!(
                cut(text, chunk_bytes, 16).unwrap(),
                [r#"{"a":"}\"{\\"}"#, "{}", r#"{"b":{"c":[{}]}}"#]
            );
            assert_eq!(cut(text, chunk_bytes, 15).unwrap_err().code, Code::ResourceExhausted);
        }
    }

    #[test]
    fn a_body_cannot_end_inside_an_object() {
        assert_eq!(cut(r#"{}{"a":"\"#, 3, 99), Err(GrpcStatus::invalid("unexpected EOF")));
    }
}
