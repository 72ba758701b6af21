//! Reads requests and writes responses with tonic's framing, for the four ways in which the proxy serves a
//! call: unary, server streaming, bidirectional streaming, and forwarding the bytes to a member.

use std::io;

use futures_util::stream::{self, BoxStream};
use futures_util::{Stream, StreamExt, TryStreamExt};
use http::{Request, Response};
use http_body::Body as _;
use http_body_util::{BodyExt, BodyStream};
use prost::Message;
use retcd_client::{Client, Refusal};
use retcd_net::{Body, grpc};
use tokio::time::{Instant, timeout_at};
use tonic::codec::{Codec, EncodeBody};
use tonic::codegen::Service;
use tonic::{Status, Streaming};
use tonic_prost::ProstCodec;

/// A client's call whose messages have not been read yet.
pub(super) struct IncomingCall {
    request: Request<Body>,
    request_bytes_max: usize,
}

pub(super) type ResponseStream<A> = BoxStream<'static, Result<A, Status>>;

/// Runs a call until the client's deadline, and encodes its status message as a member does.
pub(super) async fn serve<F>(request: Request<Body>, call: impl FnOnce(Request<Body>) -> F) -> Response<Body>
where
    F: Future<Output = Result<Response<Body>, Status>>,
{
    let answered = async {
        let timeout = request.headers().get("grpc-timeout");
        let deadline = timeout.map(grpc::deadline).transpose().map_err(Status::internal)?.flatten();
        let Some(deadline) = deadline else { return call(request).await };
        if deadline <= Instant::now() {
            return Err(deadline_exceeded());
        }
        let response = timeout_at(deadline, call(request)).await.map_err(|_| deadline_exceeded())??;
        Ok(response.map(|body| with_deadline(deadline, body)))
    };
    let mut response = answered.await.unwrap_or_else(Status::into_http);
    grpc::normalize_message(response.headers_mut());
    response
}

/// Makes a body fail at the deadline. A forwarded body may then be in the middle of a message, so its stream
/// is reset, as Go's server does.
fn with_deadline(deadline: Instant, body: Body) -> Body {
    if body.is_end_stream() {
        return body;
    }
    Body::from_frames(stream::unfold(body, move |mut body| async move {
        let frame = match timeout_at(deadline, body.frame()).await {
            Ok(frame) => frame?,
            Err(late) => Err(late.into()),
        };
        Some((frame, body))
    }))
}

fn deadline_exceeded() -> Status {
    Status::deadline_exceeded(grpc::DEADLINE_EXCEEDED)
}

impl IncomingCall {
    pub fn new(request: Request<Body>, request_bytes_max: usize) -> IncomingCall {
        IncomingCall { request, request_bytes_max }
    }

    pub async fn unary<M, A, F>(self, answer: impl FnOnce(M) -> F) -> Result<Response<Body>, Status>
    where
        M: Message + Default + 'static,
        A: Message + Default + 'static,
        F: Future<Output = retcd_client::Result<A>>,
    {
        let request = self.only_request().await?;
        let response = answer(request).await?;
        Ok(respond(stream::iter([Ok(response)])))
    }

    pub async fn server_streaming<M, A, F>(
        self,
        answer: impl FnOnce(M) -> F,
    ) -> Result<Response<Body>, Status>
    where
        M: Message + Default + 'static,
        A: Message + Default + 'static,
        F: Future<Output = retcd_client::Result<ResponseStream<A>>>,
    {
        let request = self.only_request().await?;
        let responses = answer(request).await?;
        Ok(respond(responses))
    }

    /// Serves a bidirectional stream. If `interruption` completes first, the stream ends with its status.
    pub async fn bidi_streaming<M, A>(
        self,
        answer: impl FnOnce(Streaming<M>) -> ResponseStream<A>,
        interruption: impl Future<Output = Status> + Send + 'static,
    ) -> Result<Response<Body>, Status>
    where
        M: Message + Default + 'static,
        A: Message + Default + 'static,
    {
        // `select` goes on until both streams end. So a `None` item marks the last answer, and `scan` stops there.
        let answers = answer(self.requests()).map(Some).chain(stream::iter([None]));
        let interruption = stream::once(interruption).map(|status| Some(Err(status)));
        let both = stream::select(answers, interruption).scan((), |(), answer| std::future::ready(answer));
        Ok(respond(both))
    }

    /// Forwards the call to a member without decoding its messages.
    pub async fn forward(self, client: &Client) -> Result<Response<Body>, Status> {
        let (mut head, body) = self.request.into_parts();
        head.uri = head.uri.path().parse().map_err(|_| Status::unimplemented("unknown method"))?;
        let response =
            client.transport().call(Request::from_parts(head, tonic::body::Body::new(body))).await?;
        Ok(response.map(|body| if body.is_end_stream() { Body::default() } else { streamed(body) }))
    }

    async fn only_request<M: Message + Default + 'static>(self) -> Result<M, Status> {
        let bytes_max = self.request_bytes_max;
        match self.requests::<M>().message().await? {
            Some(request) if request.encoded_len() > bytes_max => {
                Err(retcd_rpc::status(Refusal::RequestTooLarge))
            }
            request => request.ok_or_else(|| Status::internal("the call has no request")),
        }
    }

    fn requests<M: Message + Default + 'static>(self) -> Streaming<M> {
        let decoder = ProstCodec::<M, M>::default().decoder();
        Streaming::new_request(
            decoder,
            self.request.into_body(),
            None,
            Some(self.request_bytes_max.saturating_add(retcd_net::OVERSIZE_BYTES_READ)),
        )
    }
}

fn respond<A: Message + Default + 'static>(
    answers: impl Stream<Item = Result<A, Status>> + Send + 'static,
) -> Response<Body> {
    let encoder = ProstCodec::<A, A>::default().encoder();
    let mut response =
        Response::new(streamed(EncodeBody::new_server(encoder, answers, None, Default::default(), None)));
    response.headers_mut().insert(http::header::CONTENT_TYPE, tonic::metadata::GRPC_CONTENT_TYPE);
    response
}

/// Converts a gRPC body. If the body breaks, it ends with the status `Unavailable`, on which clients retry.
fn streamed(body: impl http_body::Body<Data = bytes::Bytes, Error = Status> + Send + 'static) -> Body {
    let with_status = BodyStream::new(body).or_else(|broken| async move {
        let mut trailers = http::HeaderMap::new();
        Status::unavailable(broken.message()).add_header(&mut trailers).map_err(io::Error::other)?;
        Ok(http_body::Frame::trailers(trailers))
    });
    Body::from_frames(with_status.map_ok(|mut frame| {
        if let Some(trailers) = frame.trailers_mut() {
            grpc::normalize_message(trailers);
        }
        frame
    }))
}
