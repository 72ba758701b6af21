//! Sockets and HTTP, for clients and peers alike. It knows nothing of etcd's API. Internal to retcd.
//!
//! A [`Listener`] serves HTTP/1 and HTTP/2 on one port, and gives every request to a [`Handler`].
//! An [`HttpClient`] makes the HTTP/1 requests that members send each other.
//!
//! ```
//! use retcd_net::{Body, Handler, HttpClient, Listener, Remote, ServeOptions, Shutdown, SocketOptions};
//!
//! struct Hello;
//! impl Handler for Hello {
//!     async fn handle(&self, _: http::Request<Body>, _: &Remote) -> http::Response<Body> {
//!         http::Response::new("hello".into())
//!     }
//! }
//! # tokio::runtime::Runtime::new()?.block_on(async {
//! let listener = Listener::bind(&"http://127.0.0.1:0".parse()?, &SocketOptions::default())?;
//! let url = listener.url().clone();
//! listener.serve(Hello.into(), ServeOptions::default(), &Shutdown::default())?;
//!
//! let response = HttpClient::new(SocketOptions::default()).send(&url, http::Request::default()).await?;
//! assert_eq!(response.into_body().collect(100).await?, "hello");
//! # Ok::<(), Box<dyn std::error::Error>>(()) })?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod admission;
mod authority;
mod body;
mod client;
mod connection;
mod connection_permit;
mod cork;
mod error;
mod gate;
mod greeting;
pub mod grpc;
mod handler;
mod http2;
mod keepalive;
mod listener;
mod peeked;
mod proxy;
pub mod respond;
mod socket;
mod unfinished;
mod unsent;

pub use admission::Admission;
pub use body::Body;
pub use client::HttpClient;
pub use connection_permit::ConnectionPermit;
pub use gate::ConnectionGate;
pub use greeting::TlsOptions;
pub use handler::{Handler, RefusedStream, Remote, ServeOptions};
pub use listener::{Listener, Shutdown};
pub use peeked::with_rewritten_authority;
pub use proxy::Proxies;
pub use socket::SocketOptions;
pub use unfinished::PartialRequestQuota;
pub use unsent::UnsentBytes;

/// The size of the prefix of each gRPC message: a byte that says whether it is compressed, and its length.
pub const PREFIX_BYTES: usize = 5;
/// A gRPC request that exceeds the limit by at most this much is still read, and refused in etcd's words.
pub const OVERSIZE_BYTES_READ: usize = 512 << 10;

/// Whether this is a gRPC request. One over HTTP/1 never counts, because a web page could send it, and would
/// get round the checks on its `Host`.
pub fn is_grpc<B>(request: &http::Request<B>) -> bool {
    let kind = request.headers().get(http::header::CONTENT_TYPE);
    request.version() == http::Version::HTTP_2
        && kind.is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc"))
}
