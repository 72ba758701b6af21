//! How HTTP connections are reused, and closed when a caller stalls.

use std::time::Duration;

use http::{Request, Response};
use retcd_config::Url;
use retcd_net::{Body, Handler, HttpClient, Listener, Remote, ServeOptions, Shutdown, SocketOptions};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

/// Answers with the caller's address.
struct Mirror;

impl Handler for Mirror {
    async fn handle(&self, _: Request<Body>, remote: &Remote) -> Response<Body> {
        Response::new(remote.address.unwrap().to_string().into())
    }
}

fn serve(options: ServeOptions) -> Url {
    let listener = Listener::bind(&"http://127.0.0.1:0".parse().unwrap(), &SocketOptions::default()).unwrap();
    let url = listener.url().clone();
    listener.serve(Mirror.into(), options, &Shutdown::default()).unwrap();
    url
}

#[tokio::test]
async fn a_caller_that_stalls_before_its_request_is_hung_up_on() {
    let url = serve(ServeOptions { greeting_timeout: Duration::from_millis(200), ..ServeOptions::default() });
    for sent in [
        "",
        "GE",
        "GET / HTTP/1.1\r\nHost: a",
        "GET / HTTP/1.1\r\nHost: a\r\n\r\nGET / HTTP/1.1\r\nHo",
        "PRI * HTTP/2.0\r\n",
    ] {
        let mut caller = TcpStream::connect(url.authority()).await.unwrap();
        caller.write_all(sent.as_bytes()).await.unwrap();
        let ended = tokio::time::timeout(Duration::from_secs(60), caller.read_to_end(&mut Vec::new())).await;
        assert!(ended.is_ok(), "still connected after {sent:?}");
    }
}

/// A follower forwards each renewal and TimeToLive, and must not pay a handshake for each.
#[tokio::test]
async fn requests_in_a_row_share_connections() {
    let url = serve(ServeOptions::default());
    let client = HttpClient::new(SocketOptions::default());
    let mut addresses = std::collections::HashSet::new();
    for _ in 0..100 {
        let response = client.send(&url, Request::default()).await.unwrap();
        addresses.insert(response.into_body().collect(100).await.unwrap());
    }
    // A connection can come back to the pool just after the next request has looked.
    assert!(addresses.len() <= 2, "{addresses:?}");
}
