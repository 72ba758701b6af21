//! A call over a WebSocket: the client's messages are the request's body, and each line of the
//! response is a message.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{SinkExt, StreamExt, stream};
use http::header::{
    CONNECTION, COOKIE, SEC_WEBSOCKET_ACCEPT, SEC_WEBSOCKET_KEY, SEC_WEBSOCKET_PROTOCOL, UPGRADE,
};
use http::{HeaderMap, HeaderName, Request, Response, StatusCode};
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use retcd_net::{Body, PartialRequestQuota};
use tokio::io::AsyncRead;
use tokio::sync::mpsc;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;
use tokio_tungstenite::tungstenite::protocol::{Role, WebSocketConfig};
use tokio_tungstenite::tungstenite::{Message, Utf8Bytes};
use tokio_util::io::{ReaderStream, StreamReader};

use crate::GatewayBackend;
use crate::call::GatewayCall;
use crate::requests::JsonRequestReader;
use crate::status::GrpcStatus;

/// How long the client has to take the last response and to answer the close frame.
const CLOSE_TIME_MAX: Duration = Duration::from_secs(5);
const READ_BUFFER_BYTES: usize = 4 << 10;
/// The size of the header of a client's ping or pong: its kind, length and mask.
const CONTROL_HEADER_BYTES: usize = 6;

pub fn is_requested(request: &Request<Body>) -> bool {
    let lists =
        |header, word| items(request.headers(), header, ',').any(|item| item.eq_ignore_ascii_case(word));
    lists(CONNECTION, "upgrade") && lists(UPGRADE, "websocket")
}

/// Returns the response that upgrades the connection, and runs the call on a new task once that is done.
pub fn accept<H: GatewayBackend>(
    mut request: Request<Body>,
    mut call: GatewayCall<H>,
    bytes_max: usize,
) -> Result<Response<Body>, GrpcStatus> {
    let headers = request.headers();
    let key = headers
        .get(SEC_WEBSOCKET_KEY)
        .ok_or_else(|| GrpcStatus::invalid("a WebSocket needs a Sec-WebSocket-Key"))?;
    let mut response = Response::builder()
        .status(StatusCode::SWITCHING_PROTOCOLS)
        .header(CONNECTION, "Upgrade")
        .header(UPGRADE, "websocket")
        .header(SEC_WEBSOCKET_ACCEPT, derive_accept_key(key.as_bytes()));
    // A page cannot set headers on a WebSocket, so its token comes as a protocol or a cookie.
    if let ["Bearer", token] = items(headers, SEC_WEBSOCKET_PROTOCOL, ',').collect::<Vec<_>>()[..] {
        call.authorize(token);
        response = response.header(SEC_WEBSOCKET_PROTOCOL, "Bearer");
    }
    if let Some(token) = items(headers, COOKIE, ';').find_map(|cookie| cookie.strip_prefix("token=")) {
        call.authorize(token);
    }
    let upgrade = hyper::upgrade::on(&mut request);
    tokio::spawn(async move {
        if let Ok(connection) = upgrade.await {
            serve(connection, call, bytes_max).await;
        }
    });
    Ok(response.body(Body::default()).expect("the headers are well formed"))
}

async fn serve<H: GatewayBackend>(connection: Upgraded, call: GatewayCall<H>, bytes_max: usize) {
    let limits = WebSocketConfig::default()
        .read_buffer_size(READ_BUFFER_BYTES)
        .max_message_size(Some(bytes_max))
        .max_frame_size(Some(bytes_max));
    let (reader, writer) = tokio::io::split(TokioIo::new(connection));
    let held_bytes = Arc::new(AtomicUsize::new(0));
    let connection = tokio::io::join(counted(reader, Arc::clone(&held_bytes), bytes_max), writer);
    let socket = WebSocketStream::from_raw_socket(connection, Role::Server, Some(limits));
    let (mut outgoing, mut incoming) = socket.await.split();
    let (arrive, mut arrived) = mpsc::channel::<Bytes>(1);
    let body = Body::from_chunks(stream::poll_fn(move |context| arrived.poll_recv(context)).map(Ok));
    // Reading goes on after the call has all it needs, in order to answer pings and to notice a close frame.
    let read = async {
        while let Some(Ok(message)) = incoming.next().await {
            if message.is_text() || message.is_binary() {
                held_bytes.store(0, Relaxed);
                _ = arrive.send(message.into_data()).await;
            } else {
                // A ping may come between the fragments of a message, so only its own bytes are subtracted.
                let rest = held_bytes.load(Relaxed).saturating_sub(CONTROL_HEADER_BYTES + message.len());
                held_bytes.store(rest, Relaxed);
            }
        }
    };
    let write = async {
        let mut lines = call.run(JsonRequestReader::new(body, bytes_max)).await.into_body();
        while let Ok(Some(mut line)) = lines.chunk().await {
            line.truncate(line.trim_ascii_end().len());
            let Ok(text) = Utf8Bytes::try_from(line) else { break };
            if outgoing.send(Message::Text(text)).await.is_err() {
                break;
            }
        }
    };
    tokio::select! {
        () = read => {}
        () = write => {}
    }
    let close = async {
        _ = outgoing.close().await;
        while let Some(Ok(_)) = incoming.next().await {}
    };
    _ = tokio::time::timeout(CLOSE_TIME_MAX, close).await;
}

/// Adds what it reads to `held_bytes`, and fails once half-sent requests hold too much, or for too long.
fn counted(
    reader: impl AsyncRead + Send + 'static,
    held_bytes: Arc<AtomicUsize>,
    bytes_max: usize,
) -> impl AsyncRead + Unpin {
    let body = Body::from_chunks(ReaderStream::with_capacity(reader, READ_BUFFER_BYTES));
    let start = (body, PartialRequestQuota::default(), held_bytes);
    let chunks = stream::try_unfold(start, move |(mut body, mut unfinished, held_bytes)| async move {
        let chunk = unfinished.next_chunk(&mut body, held_bytes.load(Relaxed), bytes_max).await?;
        held_bytes.fetch_add(chunk.as_ref().map_or(0, Bytes::len), Relaxed);
        io::Result::Ok(chunk.map(|chunk| (chunk, (body, unfinished, held_bytes))))
    });
    StreamReader::new(Box::pin(chunks.fuse()))
}

/// The trimmed items of a header that holds a list.
fn items(headers: &HeaderMap, name: HeaderName, separator: char) -> impl Iterator<Item = &str> {
    let values = headers.get_all(name).into_iter().filter_map(|value| value.to_str().ok());
    values.flat_map(move |value| value.split(separator)).map(str::trim)
}
