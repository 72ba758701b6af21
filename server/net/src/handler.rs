//! What the user of a listener provides and is told: the [`Handler`] of its requests, the options for serving
//! them, and what is known of each caller. It is the same for HTTP/1 and HTTP/2.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use http::{Request, Response};

use crate::{Body, ConnectionPermit, UnsentBytes};

/// Answers the requests that arrive at a listener.
pub trait Handler: Send + Sync + 'static {
    /// The future runs on the connection's task, so it must not block. It is dropped if the client cancels.
    fn handle(&self, request: Request<Body>, remote: &Remote) -> impl Future<Output = Response<Body>> + Send;
}

/// An extension for a response that has no body. It says that the request has had no effect, and may be sent
/// to another server. Over HTTP/2, the stream is then reset with REFUSED_STREAM in place of the response.
#[derive(Clone, Copy, Debug)]
pub struct RefusedStream;

/// The other end of a connection.
#[derive(Clone, Debug, Default)]
pub struct Remote {
    /// `None` on a Unix socket.
    pub address: Option<SocketAddr>,
    pub is_tls: bool,
    /// `None` without a verified certificate, and empty if that has no common name.
    pub common_name: Option<Arc<str>>,
    pub unsent: UnsentBytes,
    pub connection_permit: ConnectionPermit,
}

#[derive(Clone, Copy, Debug)]
pub struct ServeOptions {
    /// Whom the port serves, as the log calls it, such as `client`.
    pub endpoint: &'static str,
    /// The timeout for the handshakes, and for the head of each HTTP/1 request.
    pub greeting_timeout: Duration,
    pub streams_max: u32,
    /// After how long a silent HTTP/2 client is pinged, and how long it then has to answer.
    pub ping: Option<(Duration, Duration)>,
}

impl Default for ServeOptions {
    fn default() -> ServeOptions {
        ServeOptions {
            endpoint: "client",
            greeting_timeout: Duration::from_secs(120),
            streams_max: u32::MAX,
            ping: None,
        }
    }
}
