//! Turns an HTTP request into a call of the API, and its reply into an HTTP response. The headers, the
//! client's deadline and the metrics are handled here, in the same way for every method.

use std::future;
use std::io;
use std::pin::{Pin, pin};

use futures_util::stream::BoxStream;
use futures_util::{FutureExt, StreamExt};
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue, Request, Response};
use http_body::Frame;
use retcd_formats::{GrpcMethod, Refusal};
use retcd_net::{Body, Handler, RefusedStream, Remote};
use retcd_telemetry::traces::Tracer;
use tokio::time::{Instant, sleep_until, timeout_at};

use crate::api::{Api, CallContext};
use crate::auth::CallCredentials;
use crate::grpc::{
    BodyPiece, CallError, CallMeasurement, Code, GrpcReply, MessageBoundary, Meter, MeterOptions,
    RequestReader, Result, success_trailers,
};

pub struct Grpc {
    pub api: Api,
    pub message_bytes_max: usize,
    pub meter: MeterOptions,
    pub tracer: Option<Tracer>,
}

/// The request headers that the server uses.
#[derive(Default)]
struct Metadata<'a> {
    token: Option<&'a HeaderValue>,
    authorization: Option<&'a HeaderValue>,
    requires_leader: bool,
    client_version: &'a [u8],
    encoding: &'a [u8],
    timeout: Option<&'a HeaderValue>,
}

/// A call whose headers have been read.
struct AcceptedCall {
    call: CallContext,
    requests: RequestReader,
    measurement: CallMeasurement,
    deadline: Option<Instant>,
}

impl Handler for Grpc {
    fn handle(&self, request: Request<Body>, remote: &Remote) -> impl Future<Output = Response<Body>> + Send {
        // The headers are read outside the future, so that a waiting call keeps neither them nor a second copy
        // of what was read from them.
        let AcceptedCall { call, requests, mut measurement, deadline } = match self.begin(request, remote) {
            Ok(accepted) => accepted,
            Err(failure) => return future::ready(failure_response(&failure)).boxed(),
        };
        // Its state takes kilobytes, of which a call uses a part. Boxed here, it is built in place, not copied.
        Box::pin(async move {
            let reply = {
                let called = pin!(self.api.call(&call, requests));
                let called = pin!(with_deadline(deadline, called));
                self.api.handle.trace_call(called, measurement.slow_after(), &mut measurement.notes).await
            };
            let body = match reply {
                Ok(GrpcReply::Buffered(piece)) => {
                    measurement.sent(&piece);
                    measurement.end(Code::Ok);
                    Body::with_trailers(piece.bytes.into(), success_trailers())
                }
                Ok(GrpcReply::Stream(stream)) => streamed_body(stream, measurement),
                Err(failure) => {
                    measurement.end(failure.code());
                    return failure_response(&failure);
                }
            };
            response(HeaderMap::with_capacity(1), body)
        })
    }
}

impl Grpc {
    fn begin(&self, request: Request<Body>, remote: &Remote) -> Result<AcceptedCall> {
        let (head, body) = request.into_parts();
        let Some(method) = GrpcMethod::from_path(head.uri.path()) else {
            return Err(CallError::new(
                Code::Unimplemented,
                format_args!("unknown method {}", head.uri.path()),
            ));
        };
        let metadata = Metadata::of(&head.headers);
        if !matches!(metadata.encoding, b"" | b"identity" | b"gzip") {
            let cause = format!(
                "grpc: Decompressor is not installed for grpc-encoding \"{}\"",
                metadata.encoding.escape_ascii()
            );
            return Err(CallError::new(Code::Unimplemented, cause));
        }
        str::from_utf8(metadata.client_version).map_err(|_| Refusal::InvalidClientApiVersion)?;
        let deadline = match metadata.timeout {
            Some(timeout) => {
                retcd_net::grpc::deadline(timeout).map_err(|cause| CallError::new(Code::Internal, cause))?
            }
            None => None,
        };
        let token = metadata.token.or(metadata.authorization).cloned();
        let credentials = CallCredentials {
            token,
            common_name: remote.common_name.clone(),
            connection_permit: remote.connection_permit.clone(),
        };
        let mut measurement =
            CallMeasurement::start(method, metadata.client_version, remote.address, self.meter);
        if let Some(tracer) = &self.tracer {
            measurement.span = tracer.begin(method.service(), method.name(), &head.headers, remote.address);
        }
        let call = CallContext {
            method,
            credentials,
            requires_leader: metadata.requires_leader,
            unsent: remote.unsent.clone(),
        };
        let requests = RequestReader::new(body, self.message_bytes_max, Meter::of(method));
        Ok(AcceptedCall { call, requests, measurement, deadline })
    }
}

/// Ends a call, or the stream that it answers with, at the client's deadline. That is the same as if the
/// client had cancelled it: a write that has been proposed may still take effect.
async fn with_deadline(
    deadline: Option<Instant>,
    called: Pin<&mut impl Future<Output = Result<GrpcReply>>>,
) -> Result<GrpcReply> {
    let Some(deadline) = deadline else { return called.await };
    if deadline <= Instant::now() {
        return Err(CallError::deadline_exceeded());
    }
    match timeout_at(deadline, called).await {
        Ok(Ok(reply @ GrpcReply::Stream(_))) => {
            Ok(reply.until(sleep_until(deadline).map(|()| CallError::deadline_exceeded())))
        }
        Ok(outcome) => outcome,
        Err(_) => Err(CallError::deadline_exceeded()),
    }
}

impl<'a> Metadata<'a> {
    fn of(headers: &'a HeaderMap) -> Metadata<'a> {
        let mut metadata = Metadata::default();
        for (name, value) in headers {
            match name.as_str() {
                "token" if metadata.token.is_none() => metadata.token = Some(value),
                "authorization" if metadata.authorization.is_none() => metadata.authorization = Some(value),
                "hasleader" => metadata.requires_leader = value == "true",
                "client-api-version" => metadata.client_version = value.as_bytes(),
                "grpc-encoding" => metadata.encoding = value.as_bytes(),
                "grpc-timeout" => metadata.timeout = Some(value),
                _ => {}
            }
        }
        metadata
    }
}

/// Sends each piece of a stream, and then its status. The measurement ends with the stream.
fn streamed_body(stream: BoxStream<'static, Result<BodyPiece>>, measurement: CallMeasurement) -> Body {
    let start = Some((stream, measurement, MessageBoundary::default()));
    Body::from_frames(futures_util::stream::unfold(start, |state| async {
        let (mut stream, mut measurement, mut boundary) = state?;
        let (code, last) = match stream.next().await {
            Some(Ok(piece)) => {
                measurement.sent(&piece);
                boundary.pass(&piece);
                return Some((Ok(Frame::data(piece.bytes.into())), Some((stream, measurement, boundary))));
            }
            // After half a message, Go clients ignore the trailers and report an unexpected EOF. They do
            // report a reset stream for what it is.
            Some(Err(failure)) if boundary.is_inside_message() => (failure.code(), Err(break_off(failure))),
            Some(Err(failure)) => (failure.code(), Ok(Frame::trailers(failure.trailers()))),
            None => (Code::Ok, Ok(Frame::trailers(success_trailers()))),
        };
        measurement.end(code);
        Some((last, None))
    }))
}

/// The error that resets a stream. A reset cannot carry the cause to the client, so the cause is logged.
fn break_off(failure: CallError) -> io::Error {
    tracing::warn!(error = %failure, "broke off an answer that was partly sent");
    let kind =
        if failure.code() == Code::DeadlineExceeded { io::ErrorKind::TimedOut } else { io::ErrorKind::Other };
    io::Error::new(kind, failure)
}

pub(super) fn failure_response(failure: &CallError) -> Response<Body> {
    let mut failed = response(failure.trailers(), Body::default());
    if matches!(failure, CallError::Unprocessed(_)) {
        // Go clients send even a write again if its stream is refused, but never after a status.
        failed.extensions_mut().insert(RefusedStream);
    }
    failed
}

fn response(mut headers: HeaderMap, body: Body) -> Response<Body> {
    headers.insert(CONTENT_TYPE, const { HeaderValue::from_static("application/grpc") });
    let mut response = Response::new(body);
    *response.headers_mut() = headers;
    response
}

#[cfg(test)]
mod tests {
    use futures_util::stream;

    use super::*;

    /// The first half of a message of eight bytes.
    fn first_half() -> Result<BodyPiece> {
        let mut piece = BodyPiece::default();
        piece.begin(8, |_| ());
        piece.extend(b"half");
        Ok(piece)
    }

    fn second_half() -> Result<BodyPiece> {
        Ok(BodyPiece::continuation(b"rest".to_vec()))
    }

    /// Each frame as its length or its status, or the kind of error that resets the stream.
    fn outline(reply: GrpcReply) -> Vec<String> {
        let GrpcReply::Stream(stream) = reply else { panic!("a stream") };
        let never = std::time::Duration::MAX;
        let options = MeterOptions { times_handling: false, slow_call: never, slow_read: never };
        let mut body = streamed_body(stream, CallMeasurement::start(GrpcMethod::Range, b"", None, options));
        let context = &mut std::task::Context::from_waker(std::task::Waker::noop());
        let mut outline = Vec::new();
        while let std::task::Poll::Ready(Some(frame)) = http_body::Body::poll_frame(pin!(&mut body), context)
        {
            outline.push(match frame.map(Frame::into_trailers) {
                Ok(Ok(trailers)) => format!("status {}", trailers["grpc-status"].to_str().unwrap()),
                Ok(Err(data)) => format!("{} bytes", data.data_ref().unwrap().len()),
                Err(error) => format!("reset: {}", error.kind()),
            });
        }
        outline
    }

    #[test]
    fn a_failure_resets_the_stream_inside_a_message_and_has_trailers_after_it() {
        let timeout = || Err(CallError::new(Code::DeadlineExceeded, "unread"));
        let cut = stream::iter([first_half(), timeout()]);
        assert_eq!(outline(GrpcReply::Stream(cut.boxed())), ["9 bytes", "reset: timed out"]);
        let whole = stream::iter([first_half(), second_half(), timeout()]);
        assert_eq!(outline(GrpcReply::Stream(whole.boxed())), ["9 bytes", "4 bytes", "status 4"]);
    }

    #[test]
    fn an_interruption_waits_for_the_end_of_the_message() {
        let (interrupt, interruption) = tokio::sync::oneshot::channel::<()>();
        let mut interrupt = Some(interrupt);
        let pieces = stream::iter([first_half(), second_half(), first_half()]);
        let interrupted_after_first = pieces.inspect(move |_| drop(interrupt.take()));
        let reply = GrpcReply::Stream(interrupted_after_first.boxed());
        let reply = reply.until(interruption.map(|_| Refusal::NoLeader.into()));
        assert_eq!(outline(reply), ["9 bytes", "4 bytes", "status 14"]);
    }
}
