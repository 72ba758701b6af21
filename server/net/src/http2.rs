//! Serves an HTTP/2 connection. All its requests run on its one task. That saves a task for each request, and
//! responses that are ready together leave in one write.

use std::future::{pending, poll_fn};
use std::io;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use h2::server::SendResponse;
use h2::{Reason, SendStream};
use http::Response;
use http_body::Body as _;
use tokio::time::{Sleep, sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::body::BodyKind;
use crate::cork::Corked;
use crate::peeked::Peeked;
use crate::{Body, ConnectionGate, Handler, RefusedStream, Remote, ServeOptions, grpc, keepalive};

const STREAM_WINDOW_BYTES: u32 = 1 << 20;
const CONNECTION_WINDOW_BYTES: u32 = 8 << 20;
/// A streamed body is asked for its next piece only while less than this waits to be written. So a client
/// that has a large window and stops reading its socket holds little for each of its streams.
const STREAM_BUFFER_BYTES: usize = 32 << 10;
const HEADER_BYTES_MAX: u32 = 64 << 10;
/// By default h2 closes a connection after 20 calls that are cancelled before it has handed them over. A busy
/// client whose deadline passes cancels many more.
const CANCELLED_UNSEEN_MAX: usize = 16 << 10;
/// How long the responses that have begun may take to end, once the connection's gate has closed. The
/// connection is then cut, which every gRPC client reports as Unavailable.
const DRAIN_TIME_MAX: Duration = Duration::from_secs(2);

/// The response that a request is owed. If this is dropped before its time, the client is told that the call
/// was interrupted. So a closing gate can fail the calls that wait, and none of them has to watch the gate.
struct OwedResponse {
    respond: SendResponse<Bytes>,
    is_owed: bool,
}

/// A response whose head has been sent, and whose body is still to come in pieces.
struct BegunResponse {
    stream: SendStream<Bytes>,
    body: Body,
}

impl Drop for OwedResponse {
    fn drop(&mut self) {
        if self.is_owed {
            let end_of_stream = true;
            _ = self.respond.send_response(grpc::interrupted_response(), end_of_stream);
        }
    }
}

/// `ending` is cancelled when the listener stops, or when `gate` closes.
pub(crate) async fn serve<H: Handler>(
    io: Peeked,
    remote: &Remote,
    handler: &H,
    options: ServeOptions,
    ending: &CancellationToken,
    gate: Option<&ConnectionGate>,
) -> io::Result<()> {
    let builder = h2_builder(options.streams_max);
    let (io, cork) = Corked::pair(io);
    let mut connection =
        timeout(options.greeting_timeout, builder.handshake(io)).await?.map_err(io::Error::other)?;
    let pings = connection.ping_pong().expect("this is its first use");
    let mut gone_silent = pin!(async {
        let Some((interval, patience)) = options.ping else { return pending().await };
        keepalive::until_silent(pings, interval, patience, || cork.last_heard()).await;
    });
    let mut end = pin!(ending.cancelled());
    let mut is_ending = false;
    // This is set once the gate has closed.
    let mut drain_timer: Option<Pin<Box<Sleep>>> = None;
    let mut calls = FuturesUnordered::new();
    let mut bodies = FuturesUnordered::new();
    poll_fn(|context| {
        if !is_ending && end.as_mut().poll(context).is_ready() {
            is_ending = true;
            connection.graceful_shutdown();
            if gate.is_some_and(|gate| !gate.is_stopping()) {
                drain_timer = Some(Box::pin(sleep(DRAIN_TIME_MAX)));
            }
        }
        if let Some(timer) = &mut drain_timer
            && timer.as_mut().poll(context).is_ready()
        {
            return Poll::Ready(Err(io::Error::other("its gate has closed, and it did not end by itself")));
        }
        let is_shut_out = drain_timer.is_some();
        loop {
            while let Some(BegunResponse { stream, body }) = advance_calls(&mut calls, context) {
                bodies.push(send_in_pieces(stream, body));
            }
            if is_shut_out && !calls.is_empty() {
                // Each call fails as its `OwedResponse` is dropped.
                calls.clear();
            }
            if !bodies.is_empty() {
                while let Poll::Ready(Some(_ended_or_reset)) = bodies.poll_next_unpin(context) {}
            }
            // Polling for new requests also encodes the frames that the calls have queued.
            let mut is_idle = true;
            while let Poll::Ready(accepted) = connection.poll_accept(context) {
                let Some((request, mut respond)) = accepted.transpose().map_err(io::Error::other)? else {
                    return Poll::Ready(Ok(()));
                };
                if is_shut_out {
                    respond.send_reset(Reason::REFUSED_STREAM);
                } else {
                    let handled = handler.handle(request.map(|body| Body(BodyKind::Http2(body))), remote);
                    calls.push(answer(handled, OwedResponse { respond, is_owed: true }, remote));
                    // The call starts at once, while its state is still in the processor's cache.
                    while let Some(BegunResponse { stream, body }) = advance_calls(&mut calls, context) {
                        bodies.push(send_in_pieces(stream, body));
                    }
                }
                is_idle = false;
            }
            if is_idle {
                if let Poll::Ready(Err(error)) = cork.poll_drain(context) {
                    return Poll::Ready(Err(error));
                }
                ready!(gone_silent.as_mut().poll(context));
                return Poll::Ready(Err(io::Error::other("the client did not answer a ping")));
            }
        }
    })
    .await
}

/// Runs the calls that can go on, until one has begun a streamed response or none can.
fn advance_calls(
    calls: &mut FuturesUnordered<impl Future<Output = Result<Option<BegunResponse>, h2::Error>>>,
    context: &mut Context<'_>,
) -> Option<BegunResponse> {
    while let Poll::Ready(Some(answered)) = calls.poll_next_unpin(context) {
        if let Ok(Some(begun)) = answered {
            return Some(begun);
        }
    }
    None
}

fn h2_builder(streams_max: u32) -> h2::server::Builder {
    let mut builder = h2::server::Builder::new();
    builder
        .initial_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .max_send_buffer_size(STREAM_BUFFER_BYTES)
        .max_header_list_size(HEADER_BYTES_MAX)
        .max_pending_accept_reset_streams(CANCELLED_UNSEEN_MAX)
        // This limit would count each late frame of a stream that we have ended, over the connection's life.
        .max_local_error_reset_streams(None);
    if streams_max != u32::MAX {
        builder.max_concurrent_streams(streams_max);
    }
    builder
}

/// Runs the handler for one request and sends its response, but for a streamed body, which is returned. The
/// handler is dropped if the client resets the stream.
async fn answer(
    handled: impl Future<Output = Response<Body>>,
    mut owed: OwedResponse,
    remote: &Remote,
) -> Result<Option<BegunResponse>, h2::Error> {
    let _busy = remote.connection_permit.begin_request();
    let mut handled = pin!(handled);
    let response = poll_fn(|context| match handled.as_mut().poll(context) {
        Poll::Ready(response) => Poll::Ready(Ok(response)),
        Poll::Pending => owed.respond.poll_reset(context).map(|reset| Err(reset_error(reset))),
    });
    let response = response.await;
    owed.is_owed = false;
    let (head, body) = response?.into_parts();
    let is_empty = body.is_end_stream();
    if is_empty && head.extensions.get::<RefusedStream>().is_some() {
        owed.respond.send_reset(Reason::REFUSED_STREAM);
        return Ok(None);
    }
    let mut stream = owed.respond.send_response(Response::from_parts(head, ()), is_empty)?;
    if is_empty {
        return Ok(None);
    }
    match body.0 {
        BodyKind::Buffered { data, trailers } => {
            stream.send_data(remote.unsent.count(data), trailers.is_none())?;
            if let Some(trailers) = trailers {
                stream.send_trailers(trailers)?;
            }
            Ok(None)
        }
        kind => Ok(Some(BegunResponse { stream, body: Body(kind) })),
    }
}

/// Sends a streamed body, at the pace that the client's flow control allows.
async fn send_in_pieces(mut stream: SendStream<Bytes>, mut body: Body) -> Result<(), h2::Error> {
    loop {
        let frame = poll_fn(|context| match Pin::new(&mut body).poll_frame(context) {
            Poll::Ready(frame) => Poll::Ready(Ok(frame)),
            Poll::Pending => stream.poll_reset(context).map(|reset| Err(reset_error(reset))),
        });
        match frame.await? {
            None => {
                let end_of_stream = true;
                return stream.send_data(Bytes::new(), end_of_stream);
            }
            Some(Ok(frame)) => match frame.into_data() {
                Ok(data) => {
                    let end_of_stream = false;
                    stream.send_data(data, end_of_stream)?;
                }
                Err(trailers) => return stream.send_trailers(trailers.into_trailers().unwrap_or_default()),
            },
            Some(Err(error)) => {
                let timed_out = error.kind() == io::ErrorKind::TimedOut;
                stream.send_reset(if timed_out { Reason::CANCEL } else { Reason::INTERNAL_ERROR });
                return Ok(());
            }
        }
        // The next piece is made only once the client has room. An idle stream keeps no share of
        // the connection's window, or many of them would use it up.
        stream.reserve_capacity(1);
        while stream.capacity() == 0 {
            poll_fn(|context| stream.poll_capacity(context)).await.ok_or(Reason::CANCEL)??;
        }
        stream.reserve_capacity(0);
    }
}

fn reset_error(reset: Result<Reason, h2::Error>) -> h2::Error {
    match reset {
        Ok(reason) => h2::Error::from(reason),
        Err(error) => error,
    }
}
