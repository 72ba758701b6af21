//! Serves an HTTP/2 connection. All its requests run on its one task. That saves a task for each request, and
//! responses that are ready together leave in one write.

use std::future::{pending, poll_fn};
use std::io;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use h2::server::SendResponse;
use h2::{Reason, SendStream};
use http::Response;
use http_body::Body as _;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::body::BodyKind;
use crate::cork::Corked;
use crate::peeked::Peeked;
use crate::{Body, Handler, Remote, ServeOptions, keepalive};

const STREAM_WINDOW_BYTES: u32 = 1 << 20;
const CONNECTION_WINDOW_BYTES: u32 = 8 << 20;
/// A streamed body is asked for its next piece only while less than this waits to be written. So a client
/// that has a large window and stops reading its socket holds little for each of its streams.
const STREAM_BUFFER_BYTES: usize = 32 << 10;
const HEADER_BYTES_MAX: u32 = 64 << 10;
/// By default h2 closes a connection after 20 calls that are cancelled before it has handed them over. A busy
/// client whose deadline passes cancels many more.
const CANCELLED_UNSEEN_MAX: usize = 16 << 10;

pub(crate) async fn serve<H: Handler>(
    io: Peeked,
    remote: &Remote,
    handler: &H,
    options: ServeOptions,
    stopping: &CancellationToken,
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
    let mut stop = pin!(stopping.cancelled());
    let mut is_stopping = false;
    let mut calls = FuturesUnordered::new();
    poll_fn(|context| {
        if !is_stopping && stop.as_mut().poll(context).is_ready() {
            is_stopping = true;
            connection.graceful_shutdown();
        }
        loop {
            advance_all(&mut calls, context);
            // Polling for new requests also encodes the frames that the calls have queued.
            let mut is_idle = true;
            while let Poll::Ready(accepted) = connection.poll_accept(context) {
                let Some((request, respond)) = accepted.transpose().map_err(io::Error::other)? else {
                    return Poll::Ready(Ok(()));
                };
                let request = request.map(|body| Body(BodyKind::Http2(body)));
                calls.push(answer(handler.handle(request, remote), respond, remote));
                // The call starts at once, while its state is still in the processor's cache.
                advance_all(&mut calls, context);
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

/// Runs the calls that can go on, and drops those that have ended or were reset.
fn advance_all(calls: &mut FuturesUnordered<impl Future>, context: &mut Context<'_>) {
    while let Poll::Ready(Some(_ended)) = calls.poll_next_unpin(context) {}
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

/// Runs the handler for one request and sends its response. The handler is dropped if the client resets the
/// stream.
async fn answer(
    handled: impl Future<Output = Response<Body>>,
    mut respond: SendResponse<Bytes>,
    remote: &Remote,
) -> Result<(), h2::Error> {
    let (mut stream, body) = {
        let _busy = remote.connection_permit.begin_request();
        let mut handled = pin!(handled);
        let response = poll_fn(|context| match handled.as_mut().poll(context) {
            Poll::Ready(response) => Poll::Ready(Ok(response)),
            Poll::Pending => respond.poll_reset(context).map(|reset| Err(reset_error(reset))),
        });
        let (head, body) = response.await?.into_parts();
        let is_empty = body.is_end_stream();
        let stream = respond.send_response(Response::from_parts(head, ()), is_empty)?;
        if is_empty {
            return Ok(());
        }
        (stream, body)
    };
    match body.0 {
        BodyKind::Buffered { data, trailers } => {
            stream.send_data(remote.unsent.count(data), trailers.is_none())?;
            if let Some(trailers) = trailers {
                stream.send_trailers(trailers)?;
            }
            Ok(())
        }
        kind => send_in_pieces(stream, Body(kind)).await,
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
