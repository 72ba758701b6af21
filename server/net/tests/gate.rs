//! How a gate sends clients away when it closes, and keeps them away until it opens.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream;
use h2::Reason;
use h2::client::{ResponseFuture, SendRequest};
use http::{Request, Response, StatusCode};
use retcd_config::Url;
use retcd_net::{
    Body, ConnectionGate, Handler, Listener, RefusedStream, Remote, ServeOptions, Shutdown, SocketOptions,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::task::JoinHandle;
use tokio::time::timeout;

/// What grpc-go sends before it waits for the server: the preface, and an empty SETTINGS frame.
const GREETING: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";
const SETTINGS: u8 = 4;
/// Only a test that fails waits this long.
const PATIENCE: Duration = Duration::from_secs(60);

struct Routes;

impl Handler for Routes {
    async fn handle(&self, request: Request<Body>, _: &Remote) -> Response<Body> {
        let path = request.uri().path().to_owned();
        match path.as_str() {
            "/unanswered" => pending().await,
            "/endless" => Response::new(Body::from_chunks(stream::pending())),
            "/refused" => Response::builder().extension(RefusedStream).body(Body::default()).unwrap(),
            _ => Response::new("served".into()),
        }
    }
}

struct GatedServer {
    url: Url,
    gate: ConnectionGate,
    shutdown: Shutdown,
}

impl GatedServer {
    fn start(options: ServeOptions) -> GatedServer {
        let shutdown = Shutdown::default();
        let gate = shutdown.new_gate();
        let any_port = "http://127.0.0.1:0".parse().unwrap();
        let listener = Listener::bind(&any_port, &SocketOptions::default()).unwrap().with_gate(&gate);
        let url = listener.url().clone();
        listener.serve(Arc::new(Routes), options, &shutdown).unwrap();
        GatedServer { url, gate, shutdown }
    }

    /// A client that sends requests without waiting for the server, and the task that ends with its
    /// connection.
    async fn connect(&self) -> (SendRequest<Bytes>, JoinHandle<Result<(), h2::Error>>) {
        let socket = TcpStream::connect(self.url.authority()).await.unwrap();
        let (client, connection) = h2::client::handshake(socket).await.unwrap();
        (client, tokio::spawn(connection))
    }

    /// A connection on which the client waits for the server's SETTINGS.
    async fn greet(&self) -> TcpStream {
        let mut socket = TcpStream::connect(self.url.authority()).await.unwrap();
        socket.write_all(GREETING).await.unwrap();
        socket
    }
}

async fn send(client: &SendRequest<Bytes>, path: &str) -> ResponseFuture {
    let request = Request::get(format!("http://server{path}")).body(()).unwrap();
    let end_of_stream = true;
    let mut client = client.clone().ready().await.unwrap();
    client.send_request(request, end_of_stream).unwrap().0
}

async fn assert_is_served(client: &SendRequest<Bytes>) {
    let response = timeout(PATIENCE, send(client, "/").await).await.unwrap().unwrap();
    assert_eq!(response.status(), StatusCode::OK);
}

async fn first_frame_kind(socket: &mut TcpStream) -> u8 {
    let mut head = [0; 9];
    timeout(PATIENCE, socket.read_exact(&mut head)).await.unwrap().unwrap();
    head[3]
}

#[tokio::test]
async fn a_closing_fails_the_waiting_calls_and_ends_the_connection_even_if_it_is_undone_at_once() {
    let server = GatedServer::start(ServeOptions::default());
    let (client, connection) = server.connect().await;
    let unanswered = send(&client, "/unanswered").await;
    // Requests arrive in order, so the first is waiting once the second has been served.
    assert_is_served(&client).await;

    server.gate.close();
    server.gate.open();
    let response = timeout(PATIENCE, unanswered).await.unwrap().unwrap();
    assert_eq!(response.headers()["grpc-status"], "14");
    _ = timeout(PATIENCE, connection).await.expect("the connection ends");

    let (client, _connection) = server.connect().await;
    assert_is_served(&client).await;
}

#[tokio::test]
async fn a_stream_that_goes_on_is_cut_off_with_its_connection() {
    let server = GatedServer::start(ServeOptions::default());
    let (client, _connection) = server.connect().await;
    let mut body = send(&client, "/endless").await.await.unwrap().into_body();
    server.gate.close();
    let error = timeout(PATIENCE, body.data()).await.unwrap().unwrap().unwrap_err();
    // Go's watches resume after a lost connection, but not after a stream that was cancelled.
    assert_ne!(error.reason(), Some(Reason::CANCEL));
}

#[tokio::test]
async fn a_client_that_waits_for_settings_gets_none_while_the_gate_is_closed() {
    let options = ServeOptions { greeting_timeout: Duration::from_millis(200), ..ServeOptions::default() };
    let server = GatedServer::start(options);
    server.gate.close();
    let mut received = Vec::new();
    let mut socket = server.greet().await;
    // The connection may be reset, if the server hangs up before it has read the greeting.
    _ = timeout(PATIENCE, socket.read_to_end(&mut received)).await.expect("the server hangs up");
    assert!(received.is_empty(), "{received:?}");
}

#[tokio::test]
async fn a_client_that_sends_at_once_passes_a_closed_gate_and_the_others_follow_when_it_opens() {
    let server = GatedServer::start(ServeOptions::default());
    server.gate.close();
    let mut waiting = server.greet().await;
    let (client, _connection) = server.connect().await;
    assert_is_served(&client).await;

    server.gate.open();
    assert_eq!(first_frame_kind(&mut waiting).await, SETTINGS);
    assert_is_served(&client).await;
}

#[tokio::test]
async fn a_held_connection_cannot_fill_the_memory() {
    let server = GatedServer::start(ServeOptions::default());
    server.gate.close();
    let mut socket = server.greet().await;
    // This is a frame of 8 KiB, of a kind that HTTP/2 ignores.
    socket.write_all(&[0, 0x20, 0, 0xEE, 0, 0, 0, 0, 0]).await.unwrap();
    socket.write_all(&[0; 8 << 10]).await.unwrap();
    assert_eq!(first_frame_kind(&mut socket).await, SETTINGS);
}

#[tokio::test]
async fn a_stop_does_not_wait_for_a_held_connection() {
    let server = GatedServer::start(ServeOptions::default());
    server.gate.close();
    let _held = server.greet().await;
    let (client, _connection) = server.connect().await;
    assert_is_served(&client).await;
    timeout(PATIENCE, server.shutdown.run(2 * PATIENCE)).await.unwrap();
}

#[tokio::test]
async fn a_request_that_the_handler_has_not_touched_is_reset_as_refused() {
    let server = GatedServer::start(ServeOptions::default());
    let (client, _connection) = server.connect().await;
    let error = send(&client, "/refused").await.await.unwrap_err();
    assert_eq!(error.reason(), Some(Reason::REFUSED_STREAM));
    assert_is_served(&client).await;
}
