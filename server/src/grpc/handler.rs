//! From an HTTP request to a call of the API, and from its reply to a response.

use std::pin::pin;

use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue, Request, Response};
use http_body::Frame;
use retcd_formats::Refusal;
use retcd_net::{Body, Handler, Remote};
use retcd_traces::Tracer;

use super::failure::success_trailers;
use super::meter::{Measurement, Meter};
use super::{Code, Failure, Frames, MeterOptions, Method, Reply, Requests, Result};
use crate::api::{Api, Call, Credentials};

pub struct Grpc {
    pub api: Api,
    pub message_bytes_max: usize,
    pub meter: MeterOptions,
    pub tracer: Option<Tracer>,
}

/// The headers that mean something here.
#[derive(Default)]
struct Metadata<'a> {
    token: Option<&'a HeaderValue>,
    authorization: Option<&'a HeaderValue>,
    requires_leader: bool,
    client_version: &'a [u8],
    encoding: &'a [u8],
}

impl Handler for Grpc {
    fn handle(&self, request: Request<Body>, remote: &Remote) -> impl Future<Output = Response<Body>> + Send {
        // Outside the future, so that a waiting call does not hold its headers.
        let begun = self.begin(request, remote);
        async move {
            let (call, requests, mut measurement) = match begun {
                Ok(begun) => begun,
                Err(failure) => return refused(&failure),
            };
            let reply = {
                let called = pin!(self.api.call(call, requests));
                self.api.node.follow(called, measurement.slow_after(), &mut measurement.waits).await
            };
            let body = match reply {
                Ok(Reply::Whole(frames)) => {
                    measurement.sent(&frames);
                    measurement.code = Code::Ok;
                    Body::with_trailers(frames.bytes.into(), success_trailers())
                }
                Ok(Reply::Stream(stream)) => streamed(stream, measurement),
                Err(failure) => {
                    measurement.code = failure.code();
                    return refused(&failure);
                }
            };
            response(HeaderMap::with_capacity(1), body)
        }
    }
}

impl retcd_gateway::Backend for Grpc {
    async fn reserve(&self, bytes: usize) -> Result<Box<dyn Send + Sync>, String> {
        let loan = self.api.lend_for_read(bytes, "use gRPC").await;
        Ok(Box::new(loan.map_err(|failure| failure.to_string())?))
    }
}

impl Grpc {
    fn begin(&self, request: Request<Body>, remote: &Remote) -> Result<(Call, Requests, Measurement)> {
        let (head, body) = request.into_parts();
        let unknown =
            || Failure::new(Code::Unimplemented, format_args!("unknown method {}", head.uri.path()));
        let (method, metadata) =
            (Method::at(head.uri.path()).ok_or_else(unknown)?, Metadata::of(&head.headers));
        if !matches!(metadata.encoding, b"" | b"identity" | b"gzip") {
            let cause = format!(
                "grpc: Decompressor is not installed for grpc-encoding \"{}\"",
                metadata.encoding.escape_ascii()
            );
            return Err(Failure::new(Code::Unimplemented, cause));
        }
        str::from_utf8(metadata.client_version).map_err(|_| Refusal::InvalidClientApiVersion)?;
        let token = metadata.token.or(metadata.authorization).cloned();
        let credentials = Credentials { token, common_name: remote.common_name.clone() };
        let mut measurement = Measurement::start(method, metadata.client_version, remote.address, self.meter);
        if let Some(tracer) = &self.tracer {
            let (service, name, _) = method.describe();
            measurement.span = tracer.begin(service, name, &head.headers, remote.address);
        }
        Ok((
            Call {
                method,
                credentials,
                requires_leader: metadata.requires_leader,
                unsent: remote.unsent.clone(),
            },
            Requests::new(body, self.message_bytes_max, Meter::of(method)),
            measurement,
        ))
    }
}

impl<'a> Metadata<'a> {
    fn of(headers: &'a HeaderMap) -> Metadata<'a> {
        let mut metadata = Metadata::default();
        for (name, value) in headers {
            match name.as_str() {
                "token" => _ = metadata.token.get_or_insert(value),
                "authorization" => _ = metadata.authorization.get_or_insert(value),
                "hasleader" => metadata.requires_leader = value == "true",
                "client-api-version" => metadata.client_version = value.as_bytes(),
                "grpc-encoding" => metadata.encoding = value.as_bytes(),
                _ => {}
            }
        }
        metadata
    }
}

fn streamed(stream: BoxStream<'static, Result<Frames>>, measurement: Measurement) -> Body {
    Body::from_frames(futures_util::stream::unfold(Some((stream, measurement)), |state| async {
        let (mut stream, mut measurement) = state?;
        let (code, trailers) = match stream.next().await {
            Some(Ok(frames)) => {
                measurement.sent(&frames);
                return Some((Ok(Frame::data(frames.into_bytes())), Some((stream, measurement))));
            }
            Some(Err(failure)) => (failure.code(), failure.trailers()),
            None => (Code::Ok, success_trailers()),
        };
        measurement.code = code;
        drop(measurement);
        Some((Ok(Frame::trailers(trailers)), None))
    }))
}

fn refused(failure: &Failure) -> Response<Body> {
    response(failure.trailers(), Body::default())
}

fn response(mut headers: HeaderMap, body: Body) -> Response<Body> {
    headers.insert(CONTENT_TYPE, const { HeaderValue::from_static("application/grpc") });
    let mut response = Response::new(body);
    *response.headers_mut() = headers;
    response
}
