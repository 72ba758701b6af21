//! A minimal HTTP/1 client for v2 discovery. It opens a connection for each request, directly or through an
//! HTTP proxy, and bounds both the number of redirects and the size of the response.

use std::io::{self, Error};

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http::header::{AUTHORIZATION, CONTENT_TYPE, HOST, LOCATION, PROXY_AUTHORIZATION};
use http::request::Builder;
use http::{HeaderName, Method, Request, Response, Uri};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use retcd_net::Body;
use retcd_tls::{Connector, DialOptions};
use tokio::io::{AsyncRead, AsyncWrite};

const REDIRECTS_MAX: usize = 10;
const ANSWER_BYTES_MAX: usize = 8 << 20;

/// Sends a form and reads the whole response. It follows redirects, because the public service redirects each
/// request to its cluster.
pub(super) async fn fetch(
    method: Method,
    mut url: String,
    form: String,
    proxy: Option<&Uri>,
) -> io::Result<Response<Bytes>> {
    for _ in 0..REDIRECTS_MAX {
        let uri: Uri = url.parse().map_err(Error::other)?;
        let (head, body) = send(method.clone(), &uri, form.clone(), proxy).await?.into_parts();
        let location = head.headers.get(LOCATION).and_then(|location| location.to_str().ok());
        match location.filter(|_| head.status.is_redirection()) {
            Some(path) if path.starts_with('/') => {
                url = format!("{}://{}{path}", uri.scheme_str().unwrap_or("http"), host_and_port(&uri))
            }
            Some(other) => url = other.to_owned(),
            None => return Ok(Response::from_parts(head, Body::from(body).collect(ANSWER_BYTES_MAX).await?)),
        }
    }
    Err(Error::other("it redirects for ever"))
}

async fn send(
    method: Method,
    uri: &Uri,
    form: String,
    proxy: Option<&Uri>,
) -> io::Result<Response<Incoming>> {
    let host = host_and_port(uri);
    let path = uri.path_and_query().map_or("/", |path| path.as_str());
    let request = Request::builder().method(method).header(CONTENT_TYPE, "application/x-www-form-urlencoded");
    let request = with_login(request.header(HOST, &host).uri(path), AUTHORIZATION, uri);
    let next_hop = proxy.unwrap_or(uri);
    let socket = retcd_dns::connect(bare_host(next_hop), port(next_hop)).await?;
    match (uri.scheme_str() == Some("https"), proxy) {
        (false, None) => exchange(socket, request, form).await,
        (false, Some(proxy)) => {
            let request = with_login(request.uri(format!("http://{host}{path}")), PROXY_AUTHORIZATION, proxy);
            exchange(socket, request, form).await
        }
        (true, None) => exchange(secure(socket, uri).await?, request, form).await,
        (true, Some(proxy)) => {
            let connect = with_login(Request::connect(&host).header(HOST, &host), PROXY_AUTHORIZATION, proxy);
            let answer = exchange(socket, connect, String::new()).await?;
            if !answer.status().is_success() {
                return Err(Error::other(format!("the proxy answers {}", answer.status())));
            }
            let tunnel = TokioIo::new(hyper::upgrade::on(answer).await.map_err(Error::other)?);
            exchange(secure(tunnel, uri).await?, request, form).await
        }
    }
}

async fn exchange(
    io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    request: Builder,
    form: String,
) -> io::Result<Response<Incoming>> {
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(io)).await.map_err(Error::other)?;
    tokio::spawn(connection.with_upgrades());
    sender.send_request(request.body(Body::from(form)).map_err(Error::other)?).await.map_err(Error::other)
}

async fn secure<S: AsyncRead + AsyncWrite + Unpin>(io: S, uri: &Uri) -> io::Result<retcd_tls::Stream<S>> {
    Ok(Connector::new(&DialOptions::default())?.connect(io, bare_host(uri)).await?)
}

fn host_and_port(uri: &Uri) -> String {
    format!("{}:{}", uri.host().unwrap_or_default(), port(uri))
}

/// The host, without the brackets of an IPv6 address.
fn bare_host(uri: &Uri) -> &str {
    uri.host().unwrap_or_default().trim_matches(['[', ']'])
}

fn port(uri: &Uri) -> u16 {
    uri.port_u16().unwrap_or(if uri.scheme_str() == Some("https") { 443 } else { 80 })
}

/// Adds the URI's `user:password`, if it has one, as basic authentication in `header`.
fn with_login(request: Builder, header: HeaderName, uri: &Uri) -> Builder {
    match uri.authority().and_then(|authority| authority.as_str().rsplit_once('@')) {
        Some((login, _)) => request.header(header, format!("Basic {}", BASE64_STANDARD.encode(login))),
        None => request,
    }
}
