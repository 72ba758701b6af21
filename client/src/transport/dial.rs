//! Opens one HTTP/2 connection to a member, over TCP, a Unix socket or a custom dialer, with TLS if the
//! endpoint asks for it. A connection counts as open only once the member has answered a health check on it.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use http::{Request, Uri};
use http_body_util::{BodyExt, Limited};
use hyper::client::conn::http2::{self, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use retcd_tls::Connector;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::UnixStream;
use tokio::task::JoinHandle;
use tonic::body::Body;

use super::endpoint::ParsedEndpoint;
use crate::backoff::Backoff;
use crate::error::root_cause;
use crate::{Error, Result, Tls};

/// The most that is buffered for a stream which nobody reads. It takes two thousand such streams to fill the
/// window of the connection.
const STREAM_WINDOW_BYTES: u32 = 1 << 20;
const CONNECTION_WINDOW_BYTES: u32 = i32::MAX as u32;
/// The body of a health check's response whose status is NOT_SERVING, with gRPC's five bytes of framing.
const NOT_SERVING: &[u8] = b"\0\0\0\0\x02\x08\x02";
/// A longer response to a health check is not read to its end.
const HEALTH_BYTES_MAX: usize = 1024;

pub trait ClientDuplex: AsyncRead + AsyncWrite + Send + Unpin {}
impl<S: AsyncRead + AsyncWrite + Send + Unpin> ClientDuplex for S {}
pub type ClientIo = Box<dyn ClientDuplex>;
type DialFn = dyn Fn(&str) -> BoxFuture<'static, io::Result<ClientIo>> + Send + Sync;
type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// The settings for opening connections.
#[derive(Clone)]
pub struct Dialer {
    pub tls: Option<Tls>,
    pub timeout: Duration,
    pub ping: Option<PingSettings>,
    pub custom: Option<Arc<DialFn>>,
}

/// A member that has been silent for `interval` is pinged, and must reply within `timeout`.
#[derive(Clone, Copy)]
pub struct PingSettings {
    pub interval: Duration,
    pub timeout: Duration,
}

/// How to reach one member.
pub struct MemberRoute {
    pub endpoint: ParsedEndpoint,
    dialer: Dialer,
    connector: Option<Connector>,
}

pub struct Http2Connection {
    pub sender: SendRequest<Body>,
    pub closed: JoinHandle<hyper::Result<()>>,
    /// False if the member has said that it serves no clients for now, as a fenced one does.
    pub is_serving: bool,
}

impl MemberRoute {
    pub fn new(endpoint: &str, dialer: &Dialer) -> Result<MemberRoute> {
        let endpoint = ParsedEndpoint::parse(endpoint, dialer.tls.is_some())?;
        let connector = if endpoint.is_tls {
            let files = dialer.tls.clone().unwrap_or_default().files;
            Some(Connector::new(&files).map_err(|cause| Error::Invalid(cause.to_string()))?)
        } else {
            None
        };
        Ok(MemberRoute { endpoint, dialer: dialer.clone(), connector })
    }

    /// Makes one attempt to connect. The error names the endpoint and the cause.
    pub async fn connect(&self) -> Result<Http2Connection, String> {
        let cause = match tokio::time::timeout(self.dialer.timeout, self.handshake()).await {
            Ok(Ok(connection)) => return Ok(connection),
            Ok(Err(cause)) => root_cause(&*cause),
            Err(_) => format!("no answer within {:?}", self.dialer.timeout),
        };
        Err(format!("cannot reach {}: {cause}", self.endpoint.text))
    }

    /// Points a request at this member.
    pub fn address(&self, request: &mut Request<Body>) {
        let path = request.uri().path_and_query().map_or("/", |path| path.as_str());
        let uri = Uri::builder().scheme(self.endpoint.scheme()).authority(self.endpoint.authority.clone());
        *request.uri_mut() = uri.path_and_query(path).build().expect("each part is from a valid URI");
    }

    /// Repeats the health check until the member serves clients again.
    pub async fn wait_until_serving(&self, mut sender: SendRequest<Body>) {
        let mut backoff = Backoff::new();
        loop {
            backoff.pause().await;
            if matches!(self.check_health(&mut sender).await, Ok(true)) {
                return;
            }
        }
    }

    async fn handshake(&self) -> Result<Http2Connection, BoxError> {
        let mut io = self.open().await?;
        if let Some(connector) = &self.connector {
            let name = self.dialer.tls.as_ref().and_then(|tls| tls.server_name.as_deref());
            io = Box::new(connector.connect(io, name.unwrap_or(self.endpoint.host())).await?);
        }
        let mut http2 = http2::Builder::new(TokioExecutor::new());
        http2.timer(TokioTimer::new()).initial_stream_window_size(STREAM_WINDOW_BYTES);
        http2.initial_connection_window_size(CONNECTION_WINDOW_BYTES);
        if let Some(PingSettings { interval, timeout }) = self.dialer.ping {
            http2.keep_alive_interval(interval).keep_alive_timeout(timeout);
        }
        // With TLS 1.3, a refused client certificate is noticed only after the TLS handshake, and may look
        // like a plain reset.
        let explain = |cause: hyper::Error| {
            let hint = if self.endpoint.is_tls { "want a client certificate" } else { "want TLS" };
            format!("{}; the member may be stopping, or {hint}", root_cause(&cause))
        };
        let (mut sender, driver) = http2.handshake(TokioIo::new(io)).await.map_err(explain)?;
        let closed = tokio::spawn(driver);

        // A port accepts connections before its member serves them, and after the member has hung. So a
        // health check is sent, and any response shows that the member is up.
        let is_serving = self.check_health(&mut sender).await.map_err(explain)?;
        Ok(Http2Connection { sender, closed, is_serving })
    }

    /// Returns whether the member serves clients. Any response but NOT_SERVING counts as a yes, since
    /// learners and some proxies refuse the check.
    async fn check_health(&self, sender: &mut SendRequest<Body>) -> hyper::Result<bool> {
        let check = Request::post("/grpc.health.v1.Health/Check").header("content-type", "application/grpc");
        let empty_message = String::from("\0\0\0\0\0");
        let check = check.header("te", "trailers").body(Body::new(empty_message));
        let mut check = check.expect("the path and the headers are valid");
        self.address(&mut check);
        let response = sender.send_request(check).await?;
        let Ok(body) = Limited::new(response.into_body(), HEALTH_BYTES_MAX).collect().await else {
            return Ok(true);
        };
        Ok(body.to_bytes() != NOT_SERVING)
    }

    async fn open(&self) -> io::Result<ClientIo> {
        match (&self.dialer.custom, &self.endpoint.socket_file) {
            (Some(dial), _) => dial(&self.endpoint.text).await,
            (None, Some(path)) => Ok(Box::new(UnixStream::connect(path).await?)),
            (None, None) => {
                let port = self.endpoint.authority.port_u16().expect("an endpoint has a port");
                let stream = retcd_dns::connect(self.endpoint.host(), port).await?;
                stream.set_nodelay(true)?;
                Ok(Box::new(stream))
            }
        }
    }
}
