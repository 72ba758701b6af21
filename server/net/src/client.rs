//! The HTTP/1 client for requests to other members. It reuses idle connections, and dials through a proxy if
//! one is configured.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use http::header::{HOST, PROXY_AUTHORIZATION};
use http::{HeaderValue, Request, Response};
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use retcd_config::Url;
use retcd_tls::Connector;
use tokio::time::timeout;

use crate::error::with_causes;
use crate::proxy::{Proxy, ProxyProtocol};
use crate::socket::Io;
use crate::{Body, Proxies, SocketOptions};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
/// How long an idle connection is reused. etcd closes one after 5 s of silence, and a request must not race
/// with that.
const IDLE_TIME_MAX: Duration = Duration::from_millis(4500);
const IDLE_CONNECTIONS_MAX: usize = 64;

#[derive(Clone)]
pub struct HttpClient {
    options: SocketOptions,
    tls: Option<Connector>,
    proxies: Arc<Proxies>,
    /// The idle connections, with the most recently used one last.
    idle: Arc<Mutex<Vec<IdleConnection>>>,
}

struct IdleConnection {
    url: Url,
    since: Instant,
    sender: SendRequest<Body>,
}

impl HttpClient {
    pub fn new(options: SocketOptions) -> HttpClient {
        HttpClient { options, tls: None, proxies: Arc::default(), idle: Arc::default() }
    }

    pub fn with_tls(self, tls: Option<Connector>) -> HttpClient {
        HttpClient { tls, ..self }
    }

    pub fn with_proxies(self, proxies: Proxies) -> HttpClient {
        HttpClient { proxies: Arc::new(proxies), ..self }
    }

    /// Sends a request whose URI is only a path. It is never retried, and the caller must apply a timeout.
    pub async fn send(&self, url: &Url, mut request: Request<Body>) -> io::Result<Response<Body>> {
        let host = HeaderValue::from_str(url.authority()).ok().filter(|host| !host.is_empty());
        request.headers_mut().insert(HOST, host.unwrap_or(HeaderValue::from_static("localhost")));
        let proxy = self.proxies.for_url(url);
        if let Some(proxy) = proxy.filter(|proxy| proxy.forwards(url)) {
            let absolute = format!("http://{}{}", url.authority(), request.uri());
            *request.uri_mut() = absolute.parse().map_err(io::Error::other)?;
            if let Some(login) = proxy.authorization() {
                request.headers_mut().append(PROXY_AUTHORIZATION, login);
            }
        }
        let mut sender = match self.take_idle(url) {
            Some(sender) => sender,
            None => self.connect(url, proxy).await?,
        };
        let response = sender.send_request(request).await.map_err(with_causes)?;
        self.reuse_when_ready(url.clone(), sender);
        Ok(response.map(Body::from))
    }

    /// Puts the connection among the idle ones once its current response is over.
    fn reuse_when_ready(&self, url: Url, mut sender: SendRequest<Body>) {
        let idle = Arc::clone(&self.idle);
        tokio::spawn(async move {
            // The connection is ready for another request once the response has been read to its end.
            if sender.ready().await.is_ok() {
                let mut idle = idle.lock();
                if idle.len() == IDLE_CONNECTIONS_MAX {
                    idle.remove(0);
                }
                idle.push(IdleConnection { url, since: Instant::now(), sender });
            }
        });
    }

    fn take_idle(&self, url: &Url) -> Option<SendRequest<Body>> {
        let mut idle = self.idle.lock();
        idle.retain(|connection| connection.since.elapsed() < IDLE_TIME_MAX && connection.sender.is_ready());
        let at = idle.iter().rposition(|connection| connection.url == *url)?;
        Some(idle.remove(at).sender)
    }

    async fn connect(&self, url: &Url, proxy: Option<&Proxy>) -> io::Result<SendRequest<Body>> {
        let mut io = match proxy {
            None => timeout(CONNECT_TIMEOUT, self.options.connect(url)).await??,
            Some(proxy) => self.connect_through(proxy, url).await.map_err(|cause| {
                let Proxy { host, port, .. } = proxy;
                io::Error::other(format!(
                    "through the proxy {host}:{port}: {cause}; to dial directly, set NO_PROXY"
                ))
            })?,
        };
        if url.is_tls() {
            io = self.secure(io, if url.host().is_empty() { "localhost" } else { url.host() }).await?;
        }
        let (sender, connection) = handshake(TokioIo::new(io)).await.map_err(with_causes)?;
        tokio::spawn(connection);
        Ok(sender)
    }

    async fn connect_through(&self, proxy: &Proxy, url: &Url) -> io::Result<Io> {
        let mut io = timeout(CONNECT_TIMEOUT, self.options.connect_tcp(&proxy.host, proxy.port)).await??;
        if proxy.protocol == ProxyProtocol::Https {
            // As in etcd, the proxy's certificate is verified like a peer's.
            io = self.secure(io, &proxy.host).await?;
        }
        if proxy.forwards(url) {
            return Ok(io);
        }
        timeout(HANDSHAKE_TIMEOUT, proxy.tunnel(io, url)).await?
    }

    async fn secure(&self, io: Io, host: &str) -> io::Result<Io> {
        let unprepared = "it needs TLS; give --peer-trusted-ca-file, or --peer-auto-tls";
        let tls = self.tls.as_ref().ok_or_else(|| io::Error::other(unprepared))?;
        Ok(Box::new(timeout(HANDSHAKE_TIMEOUT, tls.connect(io, host)).await??))
    }
}
