//! One call through the gateway. Its JSON requests are passed to the gRPC service, and the service's messages
//! become an HTTP response: one object for a unary call, and a line for each message of a stream.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderName, HeaderValue, Request, Response, StatusCode};
use prost_reflect::{MessageDescriptor, MethodDescriptor};
use retcd_net::{Body, Remote};
use tokio::sync::oneshot;
use tokio::time::Instant;
use tonic::Code;

use crate::answers::ResponseReader;
use crate::requests::JsonRequestReader;
use crate::status::GrpcStatus;
use crate::{GatewayBackend, json_response, transcode};

pub struct GatewayCall<H> {
    grpc: Arc<H>,
    method: &'static MethodDescriptor,
    metadata: HeaderMap,
    remote: Remote,
    deadline: Deadline,
}

#[derive(Clone, Copy)]
struct Deadline(Option<Instant>);

impl<H: GatewayBackend> GatewayCall<H> {
    pub fn new(
        grpc: Arc<H>,
        method: &'static MethodDescriptor,
        headers: &HeaderMap,
        remote: &Remote,
    ) -> Result<GatewayCall<H>, GrpcStatus> {
        let mut metadata = HeaderMap::new();
        for (name, value) in headers {
            let passed_on = match name.as_str() {
                "authorization" | "traceparent" | "tracestate" => Some(name.clone()),
                name => name.strip_prefix("grpc-metadata-").and_then(|name| name.parse::<HeaderName>().ok()),
            };
            if let Some(name) = passed_on {
                metadata.append(name, value.clone());
            }
        }
        // A browser offers its certificate to any page that asks, so here a certificate is never a login.
        let remote = Remote { common_name: None, ..remote.clone() };
        Ok(GatewayCall { grpc, method, metadata, remote, deadline: Deadline::of(headers)? })
    }

    /// Adds an auth token to the call's metadata, after any that it has already.
    pub fn authorize(&mut self, token: &str) {
        if let Ok(token) = HeaderValue::try_from(token) {
            self.metadata.append(AUTHORIZATION, token);
        }
    }

    pub async fn run(self, requests: JsonRequestReader) -> Response<Body> {
        let answered = if self.method.is_client_streaming() {
            self.run_bidirectional(requests).await
        } else if self.method.is_server_streaming() {
            self.run_server_streaming(requests).await
        } else {
            self.deadline.bound(self.run_unary(requests)).await
        };
        let mut response = match answered {
            Ok(response) => response,
            Err(status) => return status.response(),
        };
        response
            .headers_mut()
            .insert("grpc-metadata-content-type", HeaderValue::from_static("application/grpc"));
        response
    }

    async fn run_unary(&self, requests: JsonRequestReader) -> Result<Response<Body>, GrpcStatus> {
        let request = transcode::frame(&self.method.input(), &requests.only().await?)?;
        let answers = self.send(request.into()).await?;
        Ok(json_response(StatusCode::OK, answers.only().await?))
    }

    async fn run_server_streaming(&self, requests: JsonRequestReader) -> Result<Response<Body>, GrpcStatus> {
        let request = transcode::frame(&self.method.input(), &requests.only().await?)?;
        Ok(self.stream(request.into()).await)
    }

    /// Runs a call with a stream of requests. As in etcd, a malformed request ends the requests and not the
    /// responses. But if it is the first, there would never be a response, and so the client gets the error.
    async fn run_bidirectional(&self, requests: JsonRequestReader) -> Result<Response<Body>, GrpcStatus> {
        let (report, first_is_malformed) = oneshot::channel();
        let frames = stream::unfold(
            (requests, self.method.input(), Some(report)),
            |(mut requests, kind, report)| async {
                match next_frame(&mut requests, &kind).await {
                    Ok(frame) => Some((Ok(frame?.into()), (requests, kind, None))),
                    Err(status) => {
                        // Only the first request has a `report`. After a later one, the stream of requests just ends.
                        let report = report?;
                        _ = report.send(status);
                        std::future::pending().await
                    }
                }
            },
        );
        tokio::select! {
            response = self.stream(Body::from_chunks(frames)) => Ok(response),
            Ok(status) = first_is_malformed => Err(status),
        }
    }

    /// Streams the responses. The head waits for the first, so that a call that is refused outright has an
    /// HTTP status to match.
    async fn stream(&self, requests: Body) -> Response<Body> {
        let deadline = self.deadline;
        let begun = deadline.bound(async {
            let mut answers = self.send(requests).await?;
            Ok(answers.next_line().await?.map(|first| (first, answers)))
        });
        let (first, answers) = match begun.await {
            Ok(Some(begun)) => begun,
            Ok(None) => return Response::default(),
            Err(status) => return json_response(status.http_status(), status.line()),
        };
        let rest = stream::unfold(Some(answers), move |answers| async move {
            let mut answers = answers?;
            match deadline.bound(answers.next_line()).await {
                Ok(line) => Some((line?, Some(answers))),
                Err(status) => Some((status.line(), None)),
            }
        });
        json_response(
            StatusCode::OK,
            Body::from_chunks(stream::iter([first]).chain(rest).map(|line| Ok(line.into()))),
        )
    }

    async fn send(&self, requests: Body) -> Result<ResponseReader<H>, GrpcStatus> {
        let path = format!("/{}/{}", self.method.parent_service().full_name(), self.method.name());
        let mut request = Request::post(path).body(requests).expect("protobuf names are fit for a path");
        *request.headers_mut() = self.metadata.clone();
        ResponseReader::of(self.grpc.handle(request, &self.remote).await, self.method.output(), &self.grpc)
    }
}

async fn next_frame(
    requests: &mut JsonRequestReader,
    kind: &MessageDescriptor,
) -> Result<Option<Vec<u8>>, GrpcStatus> {
    requests.next().await?.map(|json| transcode::frame(kind, &json)).transpose()
}

impl Deadline {
    /// Reads the `grpc-timeout` header. A timeout of zero means none.
    fn of(headers: &HeaderMap) -> Result<Deadline, GrpcStatus> {
        let Some(header) = headers.get("grpc-timeout") else { return Ok(Deadline(None)) };
        let text = String::from_utf8_lossy(header.as_bytes());
        let units = [
            ('H', Duration::from_secs(3600)),
            ('M', Duration::from_secs(60)),
            ('S', Duration::from_secs(1)),
            ('m', Duration::from_millis(1)),
            ('u', Duration::from_micros(1)),
            ('n', Duration::from_nanos(1)),
        ];
        let parse =
            |(suffix, unit): (char, Duration)| unit.checked_mul(text.strip_suffix(suffix)?.parse().ok()?);
        let time = units.into_iter().find_map(parse);
        let time = time.ok_or_else(|| GrpcStatus::invalid(format_args!("invalid grpc-timeout: {text}")))?;
        if time.is_zero() {
            return Ok(Deadline(None));
        }
        Ok(Deadline(Instant::now().checked_add(time)))
    }

    /// Runs `work`, and fails if the deadline passes first.
    async fn bound<T>(self, work: impl Future<Output = Result<T, GrpcStatus>>) -> Result<T, GrpcStatus> {
        let Some(deadline) = self.0 else { return work.await };
        let exceeded = |_| GrpcStatus::new(Code::DeadlineExceeded, "context deadline exceeded");
        tokio::time::timeout_at(deadline, work).await.map_err(exceeded)?
    }
}
