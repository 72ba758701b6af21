//! `retcd discovery-service`, which serves etcd's v2 discovery protocol. It keeps its tokens in an embedded
//! member, or in the cluster that `--endpoints` names.

use std::io::{self, Error};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use clap::Args;
use retcd_client::{Client, Tls};
use retcd_config::{TlsSettings, Url, parse_duration};
use retcd_discovery::V2DiscoveryService;
use retcd_net::{Listener, ServeOptions, Shutdown, SocketOptions, TlsOptions};
use retcd_tls::{Acceptor, RemoteKind};

use super::system::report_ready;
use crate::embed::{Config, Server};

/// Serves etcd's v2 discovery protocol. GET /new?size=3 gives a URL for --discovery
#[derive(Args)]
pub struct DiscoveryService {
    /// Where to listen
    #[arg(long, default_value = "http://127.0.0.1:8087", value_name = "URL")]
    listen_url: Url,
    /// How the URLs of new tokens begin [default: as the request for them did]
    #[arg(long, value_name = "URL")]
    advertise_url: Option<String>,
    /// The certificate for an https --listen-url
    #[arg(long, value_name = "FILE", requires = "key_file")]
    cert_file: Option<PathBuf>,
    /// That certificate's key
    #[arg(long, value_name = "FILE", requires = "cert_file")]
    key_file: Option<PathBuf>,
    /// How long a token lasts
    #[arg(long, default_value = "168h", value_parser = parse_duration, value_name = "TIME")]
    token_ttl: Duration,
    /// Where its own member keeps the tokens
    #[arg(long, default_value = "discovery.etcd", value_name = "DIR", conflicts_with = "endpoints")]
    data_dir: PathBuf,
    /// Keep them in this cluster instead
    #[arg(long, value_delimiter = ',', value_name = "HOST:PORT,...")]
    endpoints: Vec<String>,
    /// The authorities that may sign that cluster's certificates
    #[arg(long, value_name = "FILE", requires = "endpoints")]
    cacert: Option<PathBuf>,
    /// The certificate to show it
    #[arg(long, value_name = "FILE", requires_all = ["endpoints", "key"])]
    cert: Option<PathBuf>,
    /// That certificate's key
    #[arg(long, value_name = "FILE", requires = "cert")]
    key: Option<PathBuf>,
    /// Who to log in as
    #[arg(
        long,
        value_name = "NAME:PASSWORD",
        requires = "endpoints",
        env = "RETCD_DISCOVERY_SERVICE_USER",
        hide_env_values = true
    )]
    user: Option<String>,
}

impl DiscoveryService {
    pub async fn run(self) -> io::Result<()> {
        if self.listen_url.is_tls() != self.cert_file.is_some() || self.token_ttl < Duration::from_secs(1) {
            return Err(Error::other(
                "--cert-file goes with an https --listen-url, and --token-ttl is at least 1s",
            ));
        }
        let files = TlsSettings {
            cert_file: self.cert_file.clone(),
            key_file: self.key_file.clone(),
            ..Default::default()
        };
        let acceptor =
            self.listen_url.is_tls().then(|| Acceptor::new(&files, RemoteKind::Clients)).transpose()?;
        let listener = Listener::bind(&self.listen_url, &SocketOptions::default())
            .map_err(|cause| Error::other(format!("cannot listen on {}: {cause}", self.listen_url)))?;

        let (mut member, store) = if self.endpoints.is_empty() {
            let config = Config::loopback(&self.data_dir).set("auto-compaction-retention", "1h");
            let starting = Server::start(config).await.map_err(Error::other)?;
            let member = starting.ready().await.map_err(Error::other)?;
            let store = member.client();
            (Some(member), store)
        } else {
            (None, self.given_store()?)
        };
        let service = Arc::new(V2DiscoveryService::new(store, self.token_ttl, self.advertise_url));
        let shutdown = Shutdown::default();
        tracing::info!(url = %listener.url(), "serving discovery");
        listener.with_tls(acceptor.map(TlsOptions::only)).serve(
            Arc::clone(&service),
            ServeOptions::default(),
            &shutdown,
        )?;
        report_ready();
        tokio::select! {
            () = service.expire_tokens() => Ok(()),
            Some(failure) = async { Some(member.as_mut()?.failure().await) } => Err(Error::other(failure)),
        }
    }

    /// A client for the cluster that `--endpoints` names.
    fn given_store(&self) -> io::Result<Client> {
        let mut builder = Client::builder(&self.endpoints);
        if self.cacert.is_some() || self.cert.is_some() {
            let mut tls = Tls::new();
            if let Some(cacert) = &self.cacert {
                tls = tls.ca_file(cacert);
            }
            if let (Some(cert), Some(key)) = (&self.cert, &self.key) {
                tls = tls.identity_files(cert, key);
            }
            builder = builder.tls(tls);
        }
        if let Some(user) = &self.user {
            let (name, password) =
                user.split_once(':').ok_or_else(|| Error::other("--user is not like NAME:PASSWORD"))?;
            builder = builder.user(name, password);
        }
        builder.connect_lazily().map_err(Error::other)
    }
}
