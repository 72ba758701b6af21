//! gRPC as it is on the wire, where a client library would hide the difference.

use std::time::Duration;

use bytes::Bytes;
use h2::client::{ResponseFuture, SendRequest};
use http::{HeaderMap, Request};
use retcd_testkit::Member;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::{answer, started};

const PATIENCE: Duration = Duration::from_secs(60);

async fn connect(member: &Member) -> SendRequest<Bytes> {
    let socket = TcpStream::connect(member.client_address()).await.unwrap();
    let (sender, connection) = h2::client::handshake(socket).await.unwrap();
    tokio::spawn(connection);
    sender
}

fn call(sender: &mut SendRequest<Bytes>, path: &str, grpc_timeout: &str, message: &[u8]) -> ResponseFuture {
    let request = Request::post(format!("http://localhost{path}")).header("content-type", "application/grpc");
    let request = request.header("te", "trailers").header("grpc-timeout", grpc_timeout);
    let (response, mut body) = sender.send_request(request.body(()).unwrap(), false).unwrap();
    body.send_data([&[0, 0, 0, 0, message.len() as u8], message].concat().into(), true).unwrap();
    response
}

/// The status and its raw message, or that the stream was reset.
async fn outcome(response: ResponseFuture) -> String {
    let ended = async {
        let (head, mut body) = response.await?.into_parts();
        while body.data().await.transpose()?.is_some() {}
        Ok::<HeaderMap, h2::Error>(body.trailers().await?.unwrap_or(head.headers))
    };
    match timeout(PATIENCE, ended).await.expect("the call ends") {
        Ok(headers) => {
            let text = |name| headers.get(name).map_or("", |value| value.to_str().unwrap());
            format!("{} {}", text("grpc-status"), text("grpc-message"))
        }
        Err(reset) => format!("reset {:?}", reset.reason().unwrap()),
    }
}

#[tokio::test]
async fn a_status_message_keeps_its_spaces() {
    let member = started(&[]);
    let response = call(&mut connect(&member).await, "/etcdserverpb.KV/Put", "1M", b"");
    assert_eq!(outcome(response).await, "3 etcdserver: key is not provided");
}

#[tokio::test]
async fn a_call_or_a_stream_ends_at_its_timeout() {
    let member = started(&[]);
    let mut sender = connect(&member).await;
    answer(&member, "", "lease/grant", json!({"ID": 1, "TTL": 600}));
    answer(&member, "", "lease/grant", json!({"ID": 2, "TTL": 600}));
    answer(&member, "", "lock/lock", json!({"name": "YQ==", "lease": 1}));

    let lock_a_under_lease_2 = b"\x0a\x01a\x10\x02";
    let watch_a = b"\x0a\x03\x0a\x01a";
    let put_b = b"\x0a\x01b";
    for (path, grpc_timeout, message) in [
        ("/v3lockpb.Lock/Lock", "200m", &lock_a_under_lease_2[..]),
        ("/etcdserverpb.Watch/Watch", "200000u", watch_a),
        ("/etcdserverpb.KV/Put", "0n", put_b),
    ] {
        let ended = outcome(call(&mut sender, path, grpc_timeout, message)).await;
        // In etcd the handler, whose error has no code, races with a timer that resets the stream.
        assert!(ended.ends_with(" context deadline exceeded") || ended == "reset CANCEL", "{path}: {ended}");
    }
    let ended = outcome(call(&mut sender, "/etcdserverpb.KV/Put", "soon", put_b)).await;
    assert!(ended.starts_with("13 malformed grpc-timeout"), "{ended}");

    retcd_testkit::wait_until("only the holder's key is left", || {
        let all = answer(&member, "", "kv/range", json!({"key": "AA==", "range_end": "AA=="}));
        (all["count"] == "1").then_some(())
    });
}

/// This client never answers a ping, as if the ping were stuck behind other data.
#[tokio::test]
async fn only_a_silent_client_is_dropped_for_an_unanswered_ping() {
    let member = started(&["--grpc-keepalive-interval=1s", "--grpc-keepalive-timeout=2s"]);
    let mut socket = TcpStream::connect(member.client_address()).await.unwrap();
    let no_settings = b"\0\0\0\x04\0\0\0\0\0";
    let window_update = b"\0\0\x04\x08\0\0\0\0\0\0\0\0\x01";
    socket.write_all(&[&b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"[..], no_settings].concat()).await.unwrap();
    let (mut reader, mut writer) = socket.split();
    let mut received = Vec::new();
    let mut closed = std::pin::pin!(reader.read_to_end(&mut received));
    for _ in 0..40 {
        writer.write_all(window_update).await.unwrap();
        assert!(timeout(Duration::from_millis(100), &mut closed).await.is_err(), "a busy client was dropped");
    }
    timeout(PATIENCE, closed).await.expect("a silent client is dropped").unwrap();
    let ping_header = b"\0\0\x08\x06\0\0\0\0\0";
    assert!(received.windows(ping_header.len()).any(|bytes| bytes == ping_header));
}
