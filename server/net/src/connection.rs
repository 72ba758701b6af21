//! Serves one accepted connection. After the greeting has shown its protocol, HTTP/1 is served here with
//! hyper, and HTTP/2 in the `http2` module.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;

use http::Request;
use hyper_util::rt::{TokioIo, TokioTimer};
use retcd_config::Url;
use tokio_util::sync::CancellationToken;

use crate::greeting::greet;
use crate::peeked::Peeked;
use crate::socket::Io;
use crate::{Body, ConnectionGate, ConnectionPermit, Handler, Remote, ServeOptions, TlsOptions, http2};

pub(crate) struct AcceptedConnection {
    pub io: Io,
    pub address: Option<SocketAddr>,
    pub connection_permit: ConnectionPermit,
    /// The listener's URL, or `None` for a connection within this process.
    pub url: Option<Arc<Url>>,
    pub gate: Option<ConnectionGate>,
}

/// `ending` is cancelled when the listener stops, or when the connection's gate closes.
pub(crate) async fn serve<H: Handler>(
    AcceptedConnection { io, address, connection_permit, url, gate }: AcceptedConnection,
    tls: Option<TlsOptions>,
    handler: Arc<H>,
    options: ServeOptions,
    ending: CancellationToken,
) {
    let served = async {
        let log_rejection = |error: &io::Error| {
            tracing::warn!(
                "remote-addr" = address.map(tracing::field::display),
                "listen-url" = url.as_deref().map(Url::as_str),
                %error,
                "rejected connection on {} endpoint",
                options.endpoint
            );
        };
        let greeted =
            tokio::time::timeout(options.greeting_timeout, Box::pin(greet(io, address, tls, log_rejection)));
        let Some(greeted) = ending.run_until_cancelled(greeted).await else { return Ok(()) };
        let (mut io, remote) = greeted??;
        if let Some(gate) = &gate
            && gate.is_closed()
            && io.is_http2()
        {
            let held = tokio::time::timeout(options.greeting_timeout, Box::pin(gate.hold(&mut io)));
            let Some(held) = ending.run_until_cancelled(held).await else { return Ok(()) };
            held??;
        }
        let remote = Remote { connection_permit, ..remote };
        // The futures are boxed, so that a connection holds the state of only its own protocol.
        if io.is_http2() {
            Box::pin(http2::serve(io, &remote, &*handler, options, &ending, gate.as_ref())).await
        } else {
            Box::pin(serve_http1(io, &remote, &*handler, options, &ending)).await
        }
    };
    if let Err(error) = served.await {
        tracing::debug!(remote = ?address, %error, "a connection ended");
    }
}

async fn serve_http1<H: Handler>(
    io: Peeked,
    remote: &Remote,
    handler: &H,
    options: ServeOptions,
    ending: &CancellationToken,
) -> io::Result<()> {
    let service = hyper::service::service_fn(|request: Request<hyper::body::Incoming>| async move {
        let _busy = remote.connection_permit.begin_request();
        Ok::<_, Infallible>(handler.handle(request.map(Body::from), remote).await)
    });
    let mut builder = hyper::server::conn::http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(options.greeting_timeout).title_case_headers(true);
    let mut connection = pin!(builder.serve_connection(TokioIo::new(io), service).with_upgrades());
    if let Some(ended) = ending.run_until_cancelled(connection.as_mut()).await {
        return ended.map_err(io::Error::other);
    }
    connection.as_mut().graceful_shutdown();
    connection.await.map_err(io::Error::other)
}
