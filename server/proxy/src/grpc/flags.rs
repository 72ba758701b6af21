//! The flags of `grpc-proxy start`. This module checks them, and builds the client and the listeners that
//! they describe. The doc comments of the flags are the text of `--help`.

use std::ffi::OsString;
use std::io::{self, Error};
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Args;
use retcd_client::{Client, Tls};
use retcd_config::{TlsSettings, TlsVersion, Url, clean_list, parse_duration, parse_integer};
use retcd_net::{Listener, ServeOptions, SocketOptions, TlsOptions};
use retcd_tls::{Acceptor, DialOptions, RemoteKind, SelfSigned};

use crate::srv::SrvFlags;
use crate::values::{UnlessEmpty, size_or, tls_version_or, unless_empty, without_path};

/// Serves etcd's gRPC API for a cluster, sharing watches and lease renewals, and caching serializable reads
#[derive(Args)]
pub struct GrpcProxy {
    /// The members
    #[arg(long, default_value = "127.0.0.1:2379", value_delimiter = ',', value_name = "HOST:PORT,...")]
    endpoints: Vec<String>,
    /// How often to take the endpoints from the cluster's member list; 0 is never
    #[arg(long, default_value = "0s", value_parser = parse_duration, value_name = "TIME")]
    pub(super) endpoints_auto_sync_interval: Duration,
    #[command(flatten)]
    srv: SrvFlags,
    /// Where to listen
    #[arg(long, default_value = "127.0.0.1:23790", value_name = "HOST:PORT")]
    listen_addr: String,
    /// A URL that serves only metrics and health
    #[arg(long, default_value = "", value_parser = |text: &str| unless_empty::<Url>(without_path(text)), value_name = "URL", hide_default_value = true)]
    metrics_addr: UnlessEmpty<Url>,
    /// The address that member lists give for this proxy. If it is empty, they name the members
    #[arg(long, default_value = "127.0.0.1:23790", value_name = "HOST:PORT")]
    pub(super) advertise_client_url: String,
    /// Register below this key, and list all proxies that have as the members
    #[arg(long, default_value = "", value_parser = unless_empty::<String>, value_name = "KEY", hide_default_value = true)]
    pub(super) resolver_prefix: UnlessEmpty<String>,
    /// How long the registration outlives the proxy
    #[arg(long, default_value_t = 0, value_parser = parse_integer::<i64>, value_name = "SECONDS")]
    pub(super) resolver_ttl: i64,
    /// A prefix for every key, which clients do not see
    #[arg(long, default_value = "", value_name = "PREFIX", hide_default_value = true)]
    pub(super) namespace: String,
    /// Never answer a read with a lower revision than an earlier answer had
    #[arg(long)]
    pub(super) experimental_serializable_ordering: bool,
    /// Not supported
    #[arg(long, value_name = "PREFIX")]
    experimental_leasing_prefix: Option<String>,
    /// The largest request to pass on; 0 means 2 MiB
    #[arg(long, default_value_t = 1_572_864, value_parser = |text: &str| size_or(text, 2 << 20), value_name = "BYTES")]
    pub(super) max_send_bytes: usize,
    /// The largest answer to take from a member; 0 means 2 GiB
    #[arg(long, default_value_t = i32::MAX as usize, value_parser = |text: &str| size_or(text, i32::MAX as usize), value_name = "BYTES")]
    max_recv_bytes: usize,
    /// Log each call's method and caller
    #[arg(long)]
    pub(super) experimental_enable_grpc_logging: bool,
    /// Log at the level debug
    #[arg(long)]
    pub debug: bool,
    /// Serve /debug/pprof/
    #[arg(long)]
    pub(super) enable_pprof: bool,
    #[command(flatten)]
    to_members: ToMembers,
    #[command(flatten)]
    to_clients: ToClients,
}

#[derive(Args)]
#[command(next_help_heading = "Towards the members")]
struct ToMembers {
    /// The certificate to show. It must have no common name, or every client would be that user
    #[arg(long, default_value = "", value_parser = unless_empty::<PathBuf>, value_name = "FILE", hide_default_value = true)]
    cert: UnlessEmpty<PathBuf>,
    /// That certificate's key
    #[arg(long, default_value = "", value_parser = unless_empty::<PathBuf>, value_name = "FILE", hide_default_value = true)]
    key: UnlessEmpty<PathBuf>,
    /// The authorities that may sign their certificates
    #[arg(long, default_value = "", value_parser = unless_empty::<PathBuf>, value_name = "FILE", hide_default_value = true)]
    cacert: UnlessEmpty<PathBuf>,
    /// Use TLS, and accept any certificate
    #[arg(long)]
    insecure_skip_tls_verify: bool,
    /// The silence after which a member is pinged: at least 10s, or 0 for never
    #[arg(long, default_value = "10s", value_parser = parse_duration, value_name = "TIME")]
    dial_keepalive_time: Duration,
    /// The time allowed for answering that
    #[arg(long, default_value = "20s", value_parser = parse_duration, value_name = "TIME")]
    dial_keepalive_timeout: Duration,
    /// Has no effect: members are pinged only while a call is open
    #[arg(long)]
    permit_without_stream: bool,
}

#[derive(Args)]
#[command(next_help_heading = "Towards the clients")]
struct ToClients {
    /// Serve TLS with this certificate
    #[arg(long, default_value = "", value_parser = unless_empty::<PathBuf>, value_name = "FILE", hide_default_value = true)]
    cert_file: UnlessEmpty<PathBuf>,
    /// That certificate's key
    #[arg(long, default_value = "", value_parser = unless_empty::<PathBuf>, value_name = "FILE", hide_default_value = true)]
    key_file: UnlessEmpty<PathBuf>,
    /// Demand a certificate from one of these authorities
    #[arg(long, default_value = "", value_parser = unless_empty::<PathBuf>, value_name = "FILE", hide_default_value = true)]
    trusted_ca_file: UnlessEmpty<PathBuf>,
    /// Refuse the certificates on this list. It has no effect without --trusted-ca-file
    #[arg(long, default_value = "", value_parser = unless_empty::<PathBuf>, value_name = "FILE", hide_default_value = true)]
    client_crl_file: UnlessEmpty<PathBuf>,
    /// Serve TLS with a self-signed certificate, if none is given
    #[arg(long)]
    auto_tls: bool,
    /// How long that is valid
    #[arg(long, default_value_t = 1, value_name = "YEARS", value_parser = parse_integer::<u64>)]
    self_signed_cert_validity: u64,
    /// Where that is kept
    #[arg(long, default_value = "default.proxy", value_name = "DIR")]
    data_dir: OsString,
    /// The suites of TLS 1.2, by their IANA names
    #[arg(long, value_delimiter = ',', value_name = "NAME,...")]
    listen_cipher_suites: Vec<String>,
    #[arg(long, default_value = "TLS1.2", value_parser = |text: &str| tls_version_or(text, TlsVersion::Tls12), value_name = "VERSION")]
    tls_min_version: TlsVersion,
    #[arg(long, default_value = "TLS1.3", value_parser = |text: &str| tls_version_or(text, TlsVersion::Tls13), value_name = "VERSION")]
    tls_max_version: TlsVersion,
    /// The calls that one connection may have open; 0 is no limit
    #[arg(long, default_value_t = u32::MAX, value_parser = parse_integer::<u32>, value_name = "COUNT")]
    max_concurrent_streams: u32,
    /// The time between pings to a client; 0 is never
    #[arg(long, default_value = "2h", value_parser = parse_duration, value_name = "TIME")]
    grpc_keepalive_interval: Duration,
    /// The time allowed for answering one
    #[arg(long, default_value = "20s", value_parser = parse_duration, value_name = "TIME")]
    grpc_keepalive_timeout: Duration,
    /// Has no effect: no client is dropped for pinging
    #[arg(long, value_parser = parse_duration, value_name = "TIME")]
    grpc_keepalive_min_time: Option<Duration>,
}

impl GrpcProxy {
    /// Warns about flags that have no effect, and refuses combinations that cannot work.
    pub(super) fn check(&self) -> io::Result<()> {
        let ineffective = [
            ("permit-without-stream", self.to_members.permit_without_stream),
            ("grpc-keepalive-min-time", self.to_clients.grpc_keepalive_min_time.is_some()),
            (
                "client-crl-file",
                self.to_clients.client_crl_file.is_some() && self.to_clients.trusted_ca_file.is_none(),
            ),
        ];
        for (flag, is_given) in ineffective {
            if is_given {
                tracing::warn!("--{flag} has no effect; see --help");
            }
        }
        if self.experimental_leasing_prefix.as_ref().is_some_and(|prefix| !prefix.is_empty()) {
            return Err(Error::other("retcd has no leasing; remove --experimental-leasing-prefix"));
        }
        let pairs = [
            ("--cert and --key", self.to_members.cert.is_some(), self.to_members.key.is_some()),
            (
                "--cert-file and --key-file",
                self.to_clients.cert_file.is_some(),
                self.to_clients.key_file.is_some(),
            ),
            (
                "--resolver-prefix and a --resolver-ttl above 0",
                self.resolver_prefix.is_some(),
                self.resolver_ttl > 0,
            ),
        ];
        for (flags, has_first, has_second) in pairs {
            if has_first != has_second {
                return Err(Error::other(format!("{flags} go together; give both or neither")));
            }
        }
        if self.resolver_prefix.is_some() && self.advertise_client_url.is_empty() {
            return Err(Error::other("--resolver-prefix needs an --advertise-client-url to register"));
        }
        Ok(())
    }

    /// The files with which to reach the members over TLS, if any is given.
    pub(super) fn dialing(&self) -> Option<DialOptions> {
        let ToMembers { cert, key, cacert, insecure_skip_tls_verify, .. } = &self.to_members;
        if cert.is_none() && cacert.is_none() && !*insecure_skip_tls_verify {
            return None;
        }
        Some(DialOptions {
            ca_file: cacert.clone(),
            cert_file: cert.clone(),
            key_file: key.clone(),
            skips_verification: *insecure_skip_tls_verify,
            refuses_common_name: true,
        })
    }

    /// Builds the client for the cluster. It has no timeout: a call may take as long as its caller waits.
    pub(super) async fn client(&self) -> io::Result<Client> {
        let found = self
            .srv
            .targets()
            .await?
            .map(|targets| Vec::from_iter(targets.iter().map(retcd_dns::SrvRecord::url)));
        let mut builder = Client::builder(found.clone().unwrap_or_else(|| clean_list(&self.endpoints)))
            .timeout(None)
            .ping(self.to_members.dial_keepalive_time, self.to_members.dial_keepalive_timeout)
            .request_bytes_max(usize::MAX)
            .answer_bytes_max(self.max_recv_bytes);
        let domain =
            self.srv.discovery_srv.as_ref().filter(|_| found.is_some() && !self.srv.insecure_discovery);
        if let Some(files) = self.dialing().or(domain.map(|_| DialOptions::default())) {
            builder = builder.tls(client_tls(files, domain));
        }
        builder.connect_lazily().map_err(Error::other)
    }

    /// Binds the main listener, and the one for `--metrics-addr` if that is given.
    pub(super) fn listeners(&self) -> io::Result<(Listener, Option<Listener>)> {
        let place = self.listen_addr.strip_prefix("http://").unwrap_or(&self.listen_addr);
        let is_tls = self.to_clients.cert_file.is_some() || self.to_clients.auto_tls;
        let url = match place.strip_prefix("unix://") {
            Some(path) => format!("unix{}://{path}", if is_tls { "s" } else { "" }),
            None => format!("http{}://{place}", if is_tls { "s" } else { "" }),
        };
        let url: Url = url.parse().map_err(|cause| Error::other(format!("--listen-addr: {cause}")))?;
        let tls = self.to_clients.tls(url.host())?;
        let bind = |url: &Url| {
            let bound = Listener::bind(url, &SocketOptions::default());
            bound
                .map(|bound| bound.with_tls(tls.clone()))
                .map_err(|cause| Error::other(format!("cannot listen on {url}: {cause}")))
        };
        Ok((bind(&url)?, self.metrics_addr.as_ref().map(bind).transpose()?))
    }

    pub(super) fn serve_options(&self) -> ServeOptions {
        let ToClients { grpc_keepalive_interval: interval, grpc_keepalive_timeout: timeout, .. } =
            self.to_clients;
        let ping = (!interval.is_zero() && !timeout.is_zero()).then_some((interval, timeout));
        let streams_max = match self.to_clients.max_concurrent_streams {
            0 => u32::MAX,
            count => count,
        };
        ServeOptions { streams_max, ping, ..ServeOptions::default() }
    }
}

/// The TLS settings towards the members. With an SRV `domain`, their certificates must be valid for it.
fn client_tls(files: DialOptions, domain: Option<&String>) -> Tls {
    let mut tls = Tls::new();
    if let Some(ca_file) = files.ca_file {
        tls = tls.ca_file(ca_file);
    }
    if let Some(domain) = domain {
        tls = tls.server_name(domain);
    }
    if let Some((certificate, key)) = files.cert_file.zip(files.key_file) {
        tls = tls.identity_files(certificate, key).nameless();
    }
    if files.skips_verification {
        tls = tls.insecure_skip_verification();
    }
    tls
}

impl ToClients {
    fn tls(&self, host: &str) -> io::Result<Option<TlsOptions>> {
        let mut settings = TlsSettings {
            cert_file: self.cert_file.clone(),
            key_file: self.key_file.clone(),
            trusted_ca_file: self.trusted_ca_file.clone(),
            crl_file: self.client_crl_file.clone().filter(|_| self.trusted_ca_file.is_some()),
            cipher_suites: clean_list(&self.listen_cipher_suites),
            min_version: self.tls_min_version,
            max_version: self.tls_max_version,
            ..TlsSettings::default()
        };
        if self.tls_min_version > self.tls_max_version {
            return Err(Error::other("--tls-min-version is above --tls-max-version"));
        }
        if self.cert_file.is_none() && self.auto_tls {
            if !(1..1000).contains(&self.self_signed_cert_validity) {
                return Err(Error::other("--self-signed-cert-validity must be from 1 to 999 years"));
            }
            let files = SelfSigned::in_dir(&Path::new(&self.data_dir).join("fixtures/proxy"));
            if !files.exists() {
                files.create(&[host], self.self_signed_cert_validity, RemoteKind::Clients)?;
            }
            settings = files.replacing(settings);
        }
        match (&settings.cert_file, &self.trusted_ca_file) {
            (Some(_), _) => Ok(Some(TlsOptions::only(Acceptor::new(&settings, RemoteKind::Clients)?))),
            (None, Some(_)) => {
                Err(Error::other("--trusted-ca-file needs --cert-file, or it would keep nobody out"))
            }
            (None, None) => Ok(None),
        }
    }
}
