//! Asking a proxy for a connection to a peer, by HTTP's CONNECT or by SOCKS 5.

use std::future::{Ready, ready};
use std::io;
use std::task::{Context, Poll};

use http::Uri;
use hyper_util::client::legacy::connect::proxy::{SocksV5, Tunnel};
use hyper_util::rt::TokioIo;
use retcd_config::Url;
use tower_service::Service;

use super::{Proxy, ProxyProtocol};
use crate::error::with_causes;
use crate::socket::Io;

/// A connector that yields a connection that is already open. hyper-util would otherwise dial the proxy
/// itself.
struct OpenConnection(Option<Io>);

impl Proxy {
    /// Asks this proxy, to which `io` is connected, for a tunnel to the peer `to`.
    pub async fn tunnel(&self, io: Io, to: &Url) -> io::Result<Io> {
        let destination: Uri = format!("https://{}", to.authority()).parse().map_err(io::Error::other)?;
        let opened = OpenConnection(Some(io));
        let tunnel = if self.protocol == ProxyProtocol::Socks5 {
            let mut socks = SocksV5::new(Uri::default(), opened);
            if let Some(login) = &self.login {
                socks = socks.with_auth(login.user.clone(), login.password.clone());
            }
            socks.call(destination).await.map_err(with_causes)?
        } else {
            let mut connect = Tunnel::new(Uri::default(), opened);
            if let Some(authorization) = self.authorization() {
                connect = connect.with_auth(authorization);
            }
            connect.call(destination).await.map_err(with_causes)?
        };
        Ok(tunnel.into_inner())
    }
}

impl Service<Uri> for OpenConnection {
    type Response = TokioIo<Io>;
    type Error = io::Error;
    type Future = Ready<io::Result<TokioIo<Io>>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _proxy: Uri) -> Self::Future {
        ready(self.0.take().map(TokioIo::new).ok_or_else(|| io::ErrorKind::NotConnected.into()))
    }
}
