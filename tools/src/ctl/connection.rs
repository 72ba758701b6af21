//! The global flags that say where the cluster is and how to log in to it, and the clients that are built
//! from them.

use std::time::Duration;

use clap::Args;
use retcd_client::{Builder, Client, Tls};
use retcd_config::{clean_list, parse_duration, parse_integer};
use retcd_dns::{SrvRecord, SrvService};
use retcd_tls::DialOptions;

use super::terminal::ask_password;
use crate::failure::warn;
use crate::{Exit, Result};

const COMMAND_TIMEOUT: Duration = Duration::from_secs(5);
const REQUEST_BYTES_MAX: usize = 2 << 20;

#[derive(Args)]
#[command(next_help_heading = "Connection")]
pub(super) struct ConnectionFlags {
    /// Members, as host:port, a URL or unix:PATH
    #[arg(long, global = true, default_value = "127.0.0.1:2379", value_delimiter = ',', value_name = "LIST")]
    pub endpoints: Vec<String>,
    /// Take the endpoints from this domain's SRV records
    #[arg(short, long, global = true, value_name = "DOMAIN")]
    discovery_srv: Option<String>,
    /// The suffix of the SRV service, for a domain with several clusters
    #[arg(long, global = true, value_name = "NAME")]
    discovery_srv_name: Option<String>,
    /// Accept plain endpoints from SRV records. If false, certificates must name the domain
    #[arg(long, global = true, default_value = "true")]
    insecure_discovery: bool,
    /// The time allowed for one attempt to connect
    #[arg(long, global = true, default_value = "2s", value_parser = parse_duration, value_name = "TIME")]
    dial_timeout: Duration,
    /// The time allowed for a call [default: 5s, and for `snapshot save` and `member promote --wait` no
    /// limit]
    #[arg(long, global = true, value_parser = parse_duration, value_name = "TIME")]
    pub command_timeout: Option<Duration>,
    /// Ping a member that has been silent for this long, but at least 10s; 0 never pings
    #[arg(long, global = true, default_value = "2s", value_parser = parse_duration, value_name = "TIME")]
    keepalive_time: Duration,
    /// Leave a member that does not answer a ping in this time
    #[arg(long, global = true, default_value = "6s", value_parser = parse_duration, value_name = "TIME")]
    keepalive_timeout: Duration,
    /// The largest request; 0 means 2 MiB
    #[arg(long, global = true, default_value_t = 0, value_parser = parse_integer::<i64>, value_name = "N")]
    max_request_bytes: i64,
    /// The largest answer; 0 means 2 GiB
    #[arg(long, global = true, default_value_t = 0, value_parser = parse_integer::<i64>, value_name = "N")]
    max_recv_bytes: i64,
    #[command(flatten)]
    pub access: AccessFlags,
}

/// How to be let in to one cluster. The ids differ from those of commands' own arguments.
#[derive(Args, Default)]
pub(super) struct AccessFlags {
    /// Trust the authorities in this file, instead of the system's
    #[arg(long = "cacert", global = true, value_name = "FILE")]
    pub ca_file: Option<String>,
    /// Show this certificate
    #[arg(long = "cert", global = true, value_name = "FILE")]
    pub cert_file: Option<String>,
    /// The certificate's private key
    #[arg(long = "key", global = true, value_name = "FILE")]
    pub key_file: Option<String>,
    /// If false, use TLS for endpoints without a scheme even when no file is given
    #[arg(long, global = true, default_value = "true")]
    pub insecure_transport: bool,
    /// Use TLS, and accept any certificate
    #[arg(long, global = true)]
    pub insecure_skip_tls_verify: bool,
    /// Log in as NAME or NAME:PASSWORD; a missing password is asked for
    #[arg(long = "user", global = true, value_name = "NAME")]
    pub login_name: Option<String>,
    /// The password, which lets --user hold a colon
    #[arg(long = "password", global = true, value_name = "PASSWORD")]
    pub login_password: Option<String>,
    /// A token to present instead of logging in
    #[arg(long, global = true, value_name = "TOKEN")]
    pub auth_jwt_token: Option<String>,
    #[arg(skip)]
    pub server_name: Option<String>,
}

impl ConnectionFlags {
    /// Looks up the endpoints and asks for a missing password. This is done before any call, so that it
    /// counts against no timeout.
    pub fn prepare(mut self) -> Result<ConnectionFlags> {
        self.endpoints = clean_list(&self.endpoints);
        if let Some(domain) = self.discovery_srv.take().filter(|domain| !domain.is_empty()) {
            let found = retcd_dns::look_up(
                SrvService::Clients,
                &domain,
                self.discovery_srv_name.as_deref().unwrap_or_default(),
            );
            self.endpoints =
                found.map_err(|cause| Exit::Error.because(cause))?.iter().map(SrvRecord::url).collect();
            if !self.insecure_discovery {
                for plain in self.endpoints.extract_if(.., |url| url.starts_with("http://")) {
                    warn(format_args!("ignoring discovered insecure endpoint {plain:?}"));
                }
                self.access.server_name = Some(domain);
            }
        }
        Ok(ConnectionFlags { access: self.access.complete("Password: ")?, ..self })
    }

    pub fn client(&self) -> Result<Client> {
        start(self.builder())
    }

    /// A client that talks only to this endpoint.
    pub fn client_at(&self, endpoint: &str) -> Result<Client> {
        start(self.builder_for(&[endpoint.into()], &self.access))
    }

    pub fn builder(&self) -> Builder {
        self.builder_for(&self.endpoints, &self.access)
    }

    pub fn builder_for(&self, endpoints: &[String], access: &AccessFlags) -> Builder {
        let mut builder = Client::builder(endpoints)
            .timeout(self.timeout())
            .dial_timeout(if self.dial_timeout.is_zero() { Duration::MAX } else { self.dial_timeout })
            .ping(self.keepalive_time, self.keepalive_timeout)
            .request_bytes_max(self.request_bytes_max());
        if self.max_recv_bytes > 0 {
            builder = builder.answer_bytes_max(self.max_recv_bytes as usize);
        }
        if let Some(tls) = access.tls() {
            builder = builder.tls(tls);
        }
        match (&access.auth_jwt_token, &access.login_name, &access.login_password) {
            (Some(token), ..) => builder.token(token),
            (None, Some(name), Some(password)) => builder.user(name, password),
            _ => builder,
        }
    }

    pub fn timeout(&self) -> Duration {
        self.command_timeout.unwrap_or(COMMAND_TIMEOUT)
    }

    pub fn request_bytes_max(&self) -> usize {
        if self.max_request_bytes > 0 { self.max_request_bytes as usize } else { REQUEST_BYTES_MAX }
    }

    /// The endpoints that were given, or with `--cluster` the client URLs of all members.
    pub async fn targets(&self, whole_cluster: bool) -> Result<Vec<String>> {
        if !whole_cluster {
            return Ok(self.endpoints.clone());
        }
        let members = self.client()?.member_list().await?.members;
        Ok(members.into_iter().flat_map(|member| member.client_ur_ls).collect())
    }
}

impl AccessFlags {
    /// Checks the TLS flags, treats empty credentials as unset, and splits `NAME:PASSWORD`. If a user has no
    /// password and there is no token, it asks for the password with `prompt`.
    pub fn complete(mut self, prompt: &str) -> Result<AccessFlags> {
        if [&self.ca_file, &self.cert_file, &self.key_file].into_iter().flatten().any(String::is_empty) {
            return Err(Exit::BadArguments.because("a TLS file's name is empty; is a variable unset?"));
        }
        if self.cert_file.is_some() != self.key_file.is_some() {
            return Err(Exit::BadArguments.because("a certificate and its key must be given together"));
        }
        for text in [&mut self.login_name, &mut self.login_password, &mut self.auth_jwt_token] {
            text.take_if(|text| text.is_empty());
        }
        if let (Some(user), None, None) =
            (self.login_name.clone(), &self.login_password, &self.auth_jwt_token)
        {
            let (name, password) = match user.split_once(':') {
                Some((name, password)) => (name.into(), password.into()),
                None => (user, ask_password(prompt)?),
            };
            self.login_name = Some(name);
            self.login_password = Some(password);
        }
        Ok(self)
    }

    pub fn asks_for_tls(&self) -> bool {
        self.tls().is_some()
    }

    /// The TLS settings for connections that bypass the gRPC client, such as those to `/metrics`.
    pub fn dialing(&self) -> DialOptions {
        let [ca_file, cert_file, key_file] =
            [&self.ca_file, &self.cert_file, &self.key_file].map(|file| file.as_ref().map(Into::into));
        DialOptions {
            ca_file,
            cert_file,
            key_file,
            skips_verification: self.insecure_skip_tls_verify,
            refuses_common_name: false,
        }
    }

    /// The gRPC client's TLS settings, or `None` if no flag asks for TLS.
    fn tls(&self) -> Option<Tls> {
        let mut tls = (!self.insecure_transport).then(Tls::new);
        if let Some(file) = &self.ca_file {
            tls = Some(tls.unwrap_or_default().ca_file(file));
        }
        if let (Some(certificate), Some(key)) = (&self.cert_file, &self.key_file) {
            tls = Some(tls.unwrap_or_default().identity_files(certificate, key));
        }
        if let Some(name) = &self.server_name {
            tls = Some(tls.unwrap_or_default().server_name(name));
        }
        if self.insecure_skip_tls_verify {
            tls = Some(tls.unwrap_or_default().insecure_skip_verification());
        }
        tls
    }
}

fn start(builder: Builder) -> Result<Client> {
    builder.connect_lazily().map_err(|cause| Exit::BadArguments.because(cause))
}
