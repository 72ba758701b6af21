//! Reads the request messages of a call from its HTTP body. A message is refused as soon as its prefix shows
//! it to be too large, and the same limit holds after decompression.

use std::io::{self, Read};

use bytes::{Buf, Bytes, BytesMut};
use prost::Message;
use retcd_net::PREFIX_BYTES;
use retcd_net::{Body, PartialRequestQuota};
use tonic::Code;

use super::meter::Meter;
use super::{CallError, Result};

/// The messages that a client sends in one call.
pub struct RequestReader {
    body: Body,
    /// Bytes that have arrived and are not yet taken, as long as they lie in one chunk of the body.
    chunk: Bytes,
    /// Holds those bytes instead of `chunk` while a message spans several chunks.
    joined: BytesMut,
    unfinished: PartialRequestQuota,
    bytes_max: usize,
    meter: &'static Meter,
}

impl RequestReader {
    pub fn new(body: Body, bytes_max: usize, meter: &'static Meter) -> RequestReader {
        RequestReader {
            body,
            chunk: Bytes::new(),
            joined: BytesMut::new(),
            unfinished: PartialRequestQuota::default(),
            bytes_max,
            meter,
        }
    }

    /// Reads and decodes the request of a call that takes exactly one.
    pub async fn only<M: Message + Default>(self) -> Result<M> {
        decode(self.only_encoded().await?)
    }

    /// Like [`RequestReader::only`], for a caller that must inspect the message before it is decoded.
    pub async fn only_encoded(mut self) -> Result<Bytes> {
        let Some(message) = self.next_encoded().await? else {
            return Err(CallError::new(Code::Internal, "grpc: the call has no request message"));
        };
        crate::runtime::note_call(|notes| notes.request_bytes = message.len());
        Ok(message)
    }

    /// Waits for the next message, or returns `None` once the client has sent all. This is cancel-safe.
    pub async fn next<M: Message + Default>(&mut self) -> Result<Option<M>> {
        self.next_encoded().await?.map(decode).transpose()
    }

    /// Returns the next message if it has already arrived in full, without waiting.
    pub fn take<M: Message + Default>(&mut self) -> Result<Option<M>> {
        self.take_encoded()?.map(decode).transpose()
    }

    async fn next_encoded(&mut self) -> Result<Option<Bytes>> {
        loop {
            if let Some(message) = self.take_encoded()? {
                return Ok(Some(message));
            }
            let chunk = self.unfinished.next_chunk(&mut self.body, self.joined.len(), self.bytes_max).await;
            match chunk.map_err(body_failure)? {
                Some(chunk) if self.chunk.is_empty() && self.joined.is_empty() => self.chunk = chunk,
                Some(chunk) => {
                    self.joined.extend_from_slice(&std::mem::take(&mut self.chunk));
                    self.joined.extend_from_slice(&chunk);
                }
                None if self.chunk.is_empty() && self.joined.is_empty() => return Ok(None),
                None => {
                    return Err(CallError::new(Code::Internal, "grpc: the request ends inside a message"));
                }
            }
        }
    }

    fn take_encoded(&mut self) -> Result<Option<Bytes>> {
        let arrived = if self.joined.is_empty() { &self.chunk[..] } else { &self.joined[..] };
        let Some(&[compressed, len @ ..]) = arrived.first_chunk::<PREFIX_BYTES>() else { return Ok(None) };
        let len = u32::from_be_bytes(len) as usize;
        self.check_len(len, "received message")?;
        if arrived.len() < PREFIX_BYTES + len {
            return Ok(None);
        }
        if !self.joined.is_empty() {
            self.chunk = std::mem::take(&mut self.joined).freeze();
        }
        self.chunk.advance(PREFIX_BYTES);
        self.unfinished = PartialRequestQuota::default();
        let message = self.chunk.split_to(len);
        if self.chunk.is_empty() {
            // Release the buffer, or an idle stream would keep that of its last message.
            self.chunk = Bytes::new();
        }
        self.meter.received(len);
        if compressed == 0 { Ok(Some(message)) } else { self.decompress(&message).map(Some) }
    }

    /// Decompresses with gzip, which is the only compression that the handler accepts.
    fn decompress(&self, compressed: &[u8]) -> Result<Bytes> {
        let mut message = Vec::new();
        let decoder = flate2::bufread::GzDecoder::new(compressed);
        decoder.take(self.bytes_max as u64 + 1).read_to_end(&mut message).map_err(|error| {
            CallError::new(
                Code::Internal,
                format_args!("grpc: failed to decompress the received message: {error}"),
            )
        })?;
        self.check_len(message.len(), "received message after decompression")?;
        Ok(message.into())
    }

    fn check_len(&self, len: usize, what: &str) -> Result<()> {
        if len > self.bytes_max {
            let cause = format!("grpc: {what} larger than max ({len} vs. {})", self.bytes_max);
            return Err(CallError::new(Code::ResourceExhausted, cause));
        }
        Ok(())
    }
}

pub fn decode<M: Message + Default>(message: Bytes) -> Result<M> {
    M::decode(message).map_err(|error| {
        CallError::new(Code::Internal, format_args!("grpc: error unmarshalling request: {error}"))
    })
}

/// The status for a body that could not be read: either this member refused it, or the client went away.
fn body_failure(cause: io::Error) -> CallError {
    let is_refusal = cause.kind() == io::ErrorKind::QuotaExceeded;
    CallError::new(if is_refusal { Code::ResourceExhausted } else { Code::Cancelled }, cause)
}
