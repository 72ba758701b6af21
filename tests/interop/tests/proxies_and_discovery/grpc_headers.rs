//! Shows, on the wire, that the gRPC proxy keeps the spaces in `grpc-message` and honours `grpc-timeout`.

use std::time::Duration;

use bytes::Bytes;
use h2::client::SendRequest;
use retcd_testkit::{Member, program};

use crate::Front;

/// The raw `grpc-message`, or that the stream was reset.
async fn outcome(
    sender: &mut SendRequest<Bytes>,
    method: &str,
    grpc_timeout: &str,
    message: &[u8],
) -> String {
    let request = http::Request::post(format!("http://localhost/etcdserverpb.{method}"));
    let request = request.header("content-type", "application/grpc").header("grpc-timeout", grpc_timeout);
    let (response, mut body) = sender.send_request(request.body(()).unwrap(), false).unwrap();
    body.send_data([&[0, 0, 0, 0, message.len() as u8], message].concat().into(), true).unwrap();
    let ended = async {
        let (head, mut body) = response.await?.into_parts();
        while body.data().await.transpose()?.is_some() {}
        Ok::<_, h2::Error>(body.trailers().await?.unwrap_or(head.headers))
    };
    match tokio::time::timeout(Duration::from_secs(60), ended).await.expect("the call ends") {
        Ok(headers) => headers["grpc-message"].to_str().unwrap().to_owned(),
        Err(reset) => format!("reset {:?}", reset.reason().unwrap()),
    }
}

#[tokio::test]
async fn the_proxy_keeps_spaces_and_deadlines() {
    let mut member = Member::new();
    member.start(&program("retcd"), &[]);
    let proxy =
        Front::start(&format!("grpc-proxy start --listen-addr ADDRESS --endpoints {}", member.client_url()));
    let socket = tokio::net::TcpStream::connect(proxy.port.address()).await.unwrap();
    let (mut sender, connection) = h2::client::handshake(socket).await.unwrap();
    tokio::spawn(connection);

    assert_eq!(outcome(&mut sender, "KV/Put", "1M", b"").await, "etcdserver: key is not provided");
    let watch_a = b"\x0a\x03\x0a\x01a";
    assert_eq!(outcome(&mut sender, "Watch/Watch", "500m", watch_a).await, "reset CANCEL");
    member.pause();
    assert_eq!(outcome(&mut sender, "KV/Put", "200m", b"\x0a\x01a").await, "context deadline exceeded");
}
