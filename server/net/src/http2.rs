//! An HTTP/2 connection. Its requests all run on its one task: that costs no task for each, and
//! whatever answers are ready together leave in one write.

use std::future::{pending, poll_fn};
use std::io;
use std::pin::{Pin, pin};
use std::task::{Poll, ready};

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use h2::server::SendResponse;
use h2::{Reason, RecvStream, SendStream};
use http::{Request, Response};
use http_body::Body as _;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::body::Kind;
use crate::cork::Corked;
use crate::peeked::Peeked;
use crate::{Body, Handler, Remote, ServeOptions, keepalive};

const STREAM_WINDOW_BYTES: u32 = 1 << 20;
const CONNECTION_WINDOW_BYTES: u32 = 8 << 20;
/// A streamed body is asked for its next piece only while less than this waits to be written. So a client
/// that has a large window and stops reading its socket holds little for each of its streams.
const STREAM_BUFFER_BYTES: usize = 32 << 10;
const HEADER_BYTES_MAX: u32 = 64 << 10;
/// h2 hangs up after 20 calls that are cancelled before it has handed them over. A busy client
/// whose deadline passes cancels many more.
const CANCELLED_UNSEEN_MAX: usize = 16 << 10;

pub(crate) async fn serve<H: Handler>(
    io: Peeked,
    remote: &Remote,
    handler: &H,
    options: ServeOptions,
    stopping: &CancellationToken,
) -> io::Result<()> {
    let mut builder = h2::server::Builder::new();
    builder
        .initial_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .max_send_buffer_size(STREAM_BUFFER_BYTES)
        .max_header_list_size(HEADER_BYTES_MAX)
        .max_pending_accept_reset_streams(CANCELLED_UNSEEN_MAX)
        // Each late frame of a stream that we have ended counts, over the connection's whole life.
        .max_local_error_reset_streams(None);
    if options.streams_max != u32::MAX {
        builder.max_concurrent_streams(options.streams_max);
    }
    let (io, cork) = Corked::pair(io);
    let mut connection =
        timeout(options.greeting_timeout, builder.handshake(io)).await?.map_err(io::Error::other)?;
    let pings = connection.ping_pong().expect("this is its first use");
    let mut gone_silent = pin!(async {
        let Some((interval, patience)) = options.ping else { return pending().await };
        keepalive::until_silent(pings, interval, patience, || cork.last_heard()).await;
    });
    let (mut stop, mut is_stopping) = (pin!(stopping.cancelled()), false);
    let mut calls = FuturesUnordered::new();
    poll_fn(|context| {
        if !is_stopping && stop.as_mut().poll(context).is_ready() {
            is_stopping = true;
            connection.graceful_shutdown();
        }
        loop {
            while let Poll::Ready(Some(_ended_or_reset)) = calls.poll_next_unpin(context) {}
            // This also encodes what the calls have queued.
            let mut is_idle = true;
            while let Poll::Ready(accepted) = connection.poll_accept(context) {
                let Some((request, respond)) = accepted.transpose().map_err(io::Error::other)? else {
                    return Poll::Ready(Ok(()));
                };
                calls.push(answer(request, respond, remote, handler));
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

async fn answer<H: Handler>(
    request: Request<RecvStream>,
    mut respond: SendResponse<Bytes>,
    remote: &Remote,
    handler: &H,
) -> Result<(), h2::Error> {
    let (mut stream, body) = {
        let _busy = remote.connection_permit.begin_request();
        let mut handled = pin!(handler.handle(request.map(|body| Body(Kind::Http2(body))), remote));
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
        Kind::Whole { data, trailers } => {
            stream.send_data(remote.unsent.count(data), trailers.is_none())?;
            trailers.map_or(Ok(()), |trailers| stream.send_trailers(trailers))
        }
        kind => send_in_pieces(stream, Body(kind)).await,
    }
}

async fn send_in_pieces(mut stream: SendStream<Bytes>, mut body: Body) -> Result<(), h2::Error> {
    loop {
        let frame = poll_fn(|context| match Pin::new(&mut body).poll_frame(context) {
            Poll::Ready(frame) => Poll::Ready(Ok(frame)),
            Poll::Pending => stream.poll_reset(context).map(|reset| Err(reset_error(reset))),
        });
        match frame.await?.map(|frame| frame.map(http_body::Frame::into_data)) {
            None => return stream.send_data(Bytes::new(), true),
            Some(Ok(Ok(data))) => stream.send_data(data, false)?,
            Some(Ok(Err(trailers))) => {
                return stream.send_trailers(trailers.into_trailers().unwrap_or_default());
            }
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
    reset.map_or_else(|error| error, h2::Error::from)
}
