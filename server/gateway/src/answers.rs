//! Reads the messages in the body of a gRPC response, and turns each into JSON. Memory for a large message is
//! reserved first, and its JSON is written on a blocking thread.

use std::sync::Arc;

use bytes::{Buf, Bytes, BytesMut};
use http::Response;
use http_body_util::BodyExt;
use prost_reflect::{DynamicMessage, MessageDescriptor, SerializeOptions};
use retcd_net::{Body, PREFIX_BYTES};
use tonic::Code;

use crate::GatewayBackend;
use crate::status::GrpcStatus;

/// A larger message is converted on a blocking thread, or it would hold up the other connections of this one.
const INLINE_BYTES_MAX: usize = 256 << 10;
/// Memory is reserved only for messages of at least this size.
const RESERVED_BYTES_MIN: usize = 1 << 20;
/// How many times its size is reserved for a message. It is held encoded, as a tree of fields, and as JSON.
const COPIES: usize = 5;
const AS_ETCD: SerializeOptions = SerializeOptions::new().use_proto_field_name(true);

pub struct ResponseReader<H> {
    backend: Arc<H>,
    reservation: Option<Box<dyn Send + Sync>>,
    kind: MessageDescriptor,
    body: Body,
    arrived: BytesMut,
}

impl<H: GatewayBackend> ResponseReader<H> {
    pub fn of(
        response: Response<Body>,
        kind: MessageDescriptor,
        backend: &Arc<H>,
    ) -> Result<ResponseReader<H>, GrpcStatus> {
        GrpcStatus::check(response.headers())?;
        Ok(ResponseReader {
            backend: Arc::clone(backend),
            reservation: None,
            kind,
            body: response.into_body(),
            arrived: BytesMut::new(),
        })
    }

    /// The JSON of a unary call's one message.
    pub async fn only(mut self) -> Result<Vec<u8>, GrpcStatus> {
        let message = self.message().await?.ok_or_else(|| internal("the call ended without an answer"))?;
        // A large answer is counted as a success only once its status has been read.
        self.message().await?;
        self.json(message, "", "").await
    }

    /// The next message of a stream, as the line `{"result":...}`.
    pub async fn next_line(&mut self) -> Result<Option<Vec<u8>>, GrpcStatus> {
        let Some(message) = self.message().await? else { return Ok(None) };
        self.json(message, "{\"result\":", "}\n").await.map(Some)
    }

    async fn message(&mut self) -> Result<Option<Bytes>, GrpcStatus> {
        loop {
            if let Some(&[_, len @ ..]) = self.arrived.first_chunk::<PREFIX_BYTES>() {
                let len = u32::from_be_bytes(len) as usize;
                if len >= RESERVED_BYTES_MIN && self.reservation.is_none() {
                    let reserved = self.backend.reserve(len.saturating_mul(COPIES)).await;
                    self.reservation =
                        Some(reserved.map_err(|cause| GrpcStatus::new(Code::ResourceExhausted, cause))?);
                }
                if self.arrived.len() >= PREFIX_BYTES + len {
                    self.arrived.advance(PREFIX_BYTES);
                    return Ok(Some(self.arrived.split_to(len).freeze()));
                }
            }
            let Some(frame) = self.body.frame().await.transpose().map_err(internal)? else { return Ok(None) };
            if let Some(trailers) = frame.trailers_ref() {
                GrpcStatus::check(trailers)?;
            }
            if let Some(data) = frame.data_ref() {
                self.arrived.extend_from_slice(data);
            }
        }
    }

    /// Converts a message to JSON, with `before` and `after` around it.
    async fn json(
        &mut self,
        message: Bytes,
        before: &str,
        after: &'static str,
    ) -> Result<Vec<u8>, GrpcStatus> {
        let kind = self.kind.clone();
        let is_small = message.len() <= INLINE_BYTES_MAX;
        let mut json = Vec::from(before);
        let reservation = self.reservation.take();
        let write = move || {
            let _until_written = reservation;
            let message = DynamicMessage::decode(kind, message).map_err(internal)?;
            message
                .serialize_with_options(&mut serde_json::Serializer::new(&mut json), &AS_ETCD)
                .map_err(internal)?;
            json.extend(after.bytes());
            Ok(json)
        };
        if is_small { write() } else { tokio::task::spawn_blocking(write).await.map_err(internal)? }
    }
}

fn internal(cause: impl ToString) -> GrpcStatus {
    GrpcStatus::new(Code::Internal, cause)
}
