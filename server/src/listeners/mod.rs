//! Binds and serves the member's ports. They are bound before anything is written, so a port that is taken
//! leaves the data dir unchanged. TLS is added afterwards, since self-signed certificates are kept in the
//! data dir.

mod connection_limits;
mod tls;

use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use retcd_config::{Gate, MemberConfig, Url};
use retcd_net::{
    Admission, ConnectionGate, Handler, HttpClient, Listener, Proxies, ServeOptions, Shutdown, SocketOptions,
    TlsOptions,
};
use retcd_tls::Acceptor;

pub use self::connection_limits::ConnectionLimits;
pub use self::tls::{MemberTls, TlsSide};
use crate::Error;
use crate::error::ErrorCause;

pub struct Listeners {
    pub peers: ListenerGroup,
    pub clients: ListenerGroup,
    pub client_http: ListenerGroup,
    pub metrics: ListenerGroup,
    pub connection_limits: ConnectionLimits,
}

/// The listeners of one flag.
pub struct ListenerGroup {
    purpose: &'static str,
    listeners: Vec<Listener>,
    /// Plain URLs whose address is also listed with TLS. The TLS listener on that address accepts both.
    shared: Vec<Url>,
    options: ServeOptions,
}

impl Listeners {
    pub fn bind(config: &MemberConfig) -> Result<Listeners, Error> {
        let sockets = SocketOptions { reuse_port: config.socket_reuse_port, ..SocketOptions::default() };
        let pings = !config.grpc_keepalive_interval.is_zero() && !config.grpc_keepalive_timeout.is_zero();
        let for_clients = ServeOptions {
            streams_max: config.max_concurrent_streams.try_into().unwrap_or(u32::MAX),
            ping: pings.then_some((config.grpc_keepalive_interval, config.grpc_keepalive_timeout)),
            ..ServeOptions::default()
        };
        let for_peers = ServeOptions {
            endpoint: "peer",
            greeting_timeout: config.raft_read_timeout,
            ..ServeOptions::default()
        };
        let connection_limits = ConnectionLimits::new(config);
        Ok(Listeners {
            peers: ListenerGroup::bind(
                &config.listen_peer_urls,
                "listen-peer-urls",
                "peer traffic",
                &peer_sockets(config),
                for_peers,
                &connection_limits.peers,
            )?,
            clients: ListenerGroup::bind(
                &config.listen_client_urls,
                "listen-client-urls",
                "client traffic",
                &sockets,
                for_clients,
                &connection_limits.clients,
            )?,
            client_http: ListenerGroup::bind(
                &config.listen_client_http_urls,
                "listen-client-http-urls",
                "client traffic",
                &sockets,
                for_clients,
                &connection_limits.clients,
            )?,
            metrics: ListenerGroup::bind(
                &config.listen_metrics_urls,
                "listen-metrics-urls",
                "metrics",
                &sockets,
                ServeOptions { endpoint: "metrics", ..for_clients },
                &connection_limits.metrics,
            )?,
            connection_limits,
        })
    }

    /// Adds TLS to the listeners. Handshakes will run on the current runtime, wherever the connections are
    /// then served.
    pub fn secured(self, tls: &MemberTls) -> Listeners {
        Listeners {
            peers: self.peers.secured(&tls.peers),
            clients: self.clients.secured(&tls.clients),
            client_http: self.client_http.secured(&tls.clients),
            metrics: self.metrics.secured(&tls.clients),
            connection_limits: self.connection_limits,
        }
    }
}

impl ListenerGroup {
    /// Binds the URLs of `flag`. `purpose` is what the log says that they serve.
    fn bind(
        urls: &[Url],
        flag: &'static str,
        purpose: &'static str,
        sockets: &SocketOptions,
        options: ServeOptions,
        admission: &Arc<Admission>,
    ) -> Result<ListenerGroup, Error> {
        let mut listeners = Vec::new();
        let mut shared = Vec::new();
        for url in urls {
            if !url.is_tls() && urls.iter().any(|other| other.is_tls() && is_same_address(url, other)) {
                shared.push(url.clone());
                continue;
            }
            let listener = Listener::bind(url, sockets).map_err(|cause| ErrorCause::Listen {
                url: url.clone(),
                flag,
                cause,
            })?;
            listeners.push(listener.with_admission(admission));
        }
        Ok(ListenerGroup { purpose, listeners, shared, options })
    }

    fn secured(self, acceptor: &Option<Acceptor>) -> ListenerGroup {
        let secure = |listener: Listener| {
            let admits_plain = self.shared.iter().any(|url| is_same_address(url, listener.url()));
            listener.with_tls(
                acceptor.clone().map(|acceptor| TlsOptions { admits_plain, ..TlsOptions::only(acceptor) }),
            )
        };
        ListenerGroup { listeners: self.listeners.into_iter().map(secure).collect(), ..self }
    }

    pub fn behind(self, gate: &ConnectionGate) -> ListenerGroup {
        let listeners = self.listeners.into_iter().map(|listener| listener.with_gate(gate)).collect();
        ListenerGroup { listeners, ..self }
    }

    pub fn urls(&self) -> Vec<Url> {
        self.listeners.iter().map(|listener| listener.url().clone()).collect()
    }

    /// Begins to serve the listeners on the current runtime.
    pub fn serve<H: Handler>(self, handler: Arc<H>, shutdown: &Shutdown) -> io::Result<()> {
        for listener in self.listeners {
            let manner = match (self.options.endpoint, listener.url().is_tls()) {
                ("client", true) => " securely",
                ("client", false) => " insecurely; this is strongly discouraged!",
                _ => "",
            };
            tracing::info!(address = %listener.url(), "serving {}{manner}", self.purpose);
            listener.serve(Arc::clone(&handler), self.options, shutdown)?;
        }
        Ok(())
    }
}

/// The HTTP client for requests to other members.
pub fn peer_client(config: &MemberConfig, tls: &MemberTls) -> HttpClient {
    HttpClient::new(peer_sockets(config))
        .with_tls(tls.to_peers.clone())
        .with_proxies(Proxies::from_environment())
}

fn is_same_address(a: &Url, b: &Url) -> bool {
    match (a.is_unix(), b.is_unix()) {
        (true, true) => a.unix_path() == b.unix_path(),
        (false, false) => a.port() != 0 && a.authority() == b.authority(),
        _ => false,
    }
}

fn peer_sockets(config: &MemberConfig) -> SocketOptions {
    let mut advertised =
        config.initial_advertise_peer_urls.iter().filter_map(|url| url.host().parse::<IpAddr>().ok());
    let routable = advertised.find(|address| !address.is_loopback() && !address.is_unspecified());
    SocketOptions {
        reuse_port: config.socket_reuse_port,
        write_timeout: Some(config.raft_write_timeout),
        local_address: routable.filter(|_| config.gate(Gate::SetMemberLocalAddr)),
    }
}
