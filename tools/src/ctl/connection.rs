//! The flags that say where the cluster is and who is asking, and the connection that they give.

use std::error::Error;
use std::time::Duration;

use clap::Args;
use futures_util::future::select_ok;
use retcd_config::parse_duration;
use retcd_formats::Refusal;
use retcd_formats::etcdserverpb::AuthenticateRequest;
use retcd_rpc::auth_client::AuthClient;
use retcd_rpc::kv_client::KvClient;
use retcd_rpc::watch_client::WatchClient;
use tokio::time::{Instant, sleep, timeout_at};
use tonic::Request;
use tonic::metadata::AsciiMetadataValue;
use tonic::transport::{Channel, Endpoint};

use crate::{Exit, Result};

pub(super) const RETRY_PAUSE: Duration = Duration::from_millis(200);
const REQUEST_BYTES_MAX: usize = 2 << 20;

#[derive(Args)]
#[command(next_help_heading = "Connection")]
pub(super) struct Connector {
    /// Members to try, as host:port, http://host:port or unix:PATH
    #[arg(long, global = true, default_value = "127.0.0.1:2379", value_delimiter = ',', value_name = "LIST")]
    endpoints: Vec<String>,
    /// The time allowed for one attempt to connect
    #[arg(long, global = true, default_value = "2s", value_parser = parse_duration, value_name = "TIME")]
    dial_timeout: Duration,
    /// The time allowed for a command that does not run until it is stopped
    #[arg(long, global = true, default_value = "5s", value_parser = parse_duration, value_name = "TIME")]
    command_timeout: Duration,
    /// Ping a member that has been silent for this long, but at least 10s; 0 never pings
    #[arg(long, global = true, default_value = "2s", value_parser = parse_duration, value_name = "TIME")]
    keepalive_time: Duration,
    /// Leave a member that does not answer a ping in this time
    #[arg(long, global = true, default_value = "6s", value_parser = parse_duration, value_name = "TIME")]
    keepalive_timeout: Duration,
    /// The largest request; 0 means 2 MiB
    #[arg(long, global = true, default_value_t = 0, value_name = "N")]
    max_request_bytes: usize,
    /// The largest answer; 0 means 2 GiB
    #[arg(long, global = true, default_value_t = 0, value_name = "N")]
    max_recv_bytes: usize,
    /// Log in as NAME or NAME:PASSWORD; a missing password is asked for
    #[arg(long, global = true, value_name = "NAME")]
    user: Option<String>,
    /// The password, which lets --user hold a colon
    #[arg(long, global = true)]
    password: Option<String>,
    /// A token to present instead of logging in
    #[arg(long, global = true, value_name = "TOKEN")]
    auth_jwt_token: Option<String>,
}

/// One member, and the token that it gave.
pub(super) struct Connection {
    channel: Channel,
    token: Option<AsciiMetadataValue>,
    request_bytes_max: usize,
    answer_bytes_max: usize,
}

impl Connector {
    /// Checks the endpoints and completes the credentials, before any timeout runs.
    pub fn prepare(mut self) -> Result<Connector> {
        self.endpoints.iter().try_for_each(|text| self.endpoint(text).map(drop))?;
        self.user.take_if(|user| user.is_empty());
        if let (Some(user), None) = (self.user.clone(), &self.password) {
            let (name, password) = match user.split_once(':') {
                Some((name, password)) => (name.into(), password.into()),
                None => (user, ask_password()?),
            };
            (self.user, self.password) = (Some(name), Some(password));
        }
        Ok(self)
    }

    /// Connects and makes a call, both within the command timeout.
    ///
    /// Only connecting is retried: a write that failed on the way back may have been applied.
    pub async fn call<T>(&self, call: impl AsyncFnOnce(Connection) -> Result<T>) -> Result<T> {
        let deadline = Instant::now() + self.command_timeout;
        let mut obstacle = "no member accepted a connection".to_owned();
        let attempts = async {
            loop {
                match self.dial().await {
                    Ok(channel) => {
                        obstacle = "the member did not answer; a write may still take effect".into();
                        return call(self.log_in(channel).await?).await;
                    }
                    Err(cause) => obstacle = cause,
                }
                sleep(RETRY_PAUSE).await;
            }
        };
        let outcome = timeout_at(deadline, attempts).await;
        outcome.unwrap_or_else(|_| {
            Err(Exit::Error.because(format_args!("context deadline exceeded ({obstacle})")))
        })
    }

    /// Whichever endpoint accepts first.
    pub async fn dial(&self) -> Result<Channel, String> {
        let attempts = self.endpoints.iter().map(|text| {
            Box::pin(async move {
                let endpoint = self.endpoint(text).map_err(|failure| failure.message)?;
                let connected = endpoint.connect().await;
                connected.map_err(|cause| format!("cannot reach {text}: {}", root_cause(&cause)))
            })
        });
        Ok(select_ok(attempts).await?.0)
    }

    pub async fn log_in(&self, channel: Channel) -> Result<Connection> {
        let mut token = self.auth_jwt_token.clone();
        if let (None, Some(name), Some(password)) = (&token, self.user.clone(), self.password.clone()) {
            match AuthClient::new(channel.clone()).authenticate(AuthenticateRequest { name, password }).await
            {
                Ok(answer) => token = Some(answer.into_inner().token),
                Err(status) if status.message() == Refusal::AuthNotEnabled.to_string() => {}
                Err(status) => return Err(Exit::BadConnection.because(status.message())),
            }
        }
        let token = token.map(|token| token.parse()).transpose();
        Ok(Connection {
            channel,
            token: token.map_err(|_| Exit::BadArguments.because("the token is not printable text"))?,
            request_bytes_max: self.request_bytes_max(),
            answer_bytes_max: if self.max_recv_bytes == 0 { i32::MAX as usize } else { self.max_recv_bytes },
        })
    }

    pub fn request_bytes_max(&self) -> usize {
        if self.max_request_bytes == 0 { REQUEST_BYTES_MAX } else { self.max_request_bytes }
    }

    fn endpoint(&self, text: &str) -> Result<Endpoint> {
        let malformed = || {
            Exit::BadArguments
                .because(format_args!("the endpoint {text:?} is not host:port, a URL or unix:PATH"))
        };
        let uri = match text.trim() {
            secure if secure.starts_with("https:") || secure.starts_with("unixs:") => {
                return Err(
                    Exit::Unsupported.because(format_args!("{text}: retcdctl has no TLS; use etcdctl"))
                );
            }
            uri if uri.starts_with("http://") || uri.starts_with("unix:") => uri.to_owned(),
            other if other.contains("://") => return Err(malformed()),
            port if port.starts_with(':') => format!("http://localhost{port}"),
            authority => format!("http://{authority}"),
        };
        let mut endpoint = Endpoint::from_shared(uri).map_err(|_| malformed())?;
        if !self.dial_timeout.is_zero() {
            endpoint = endpoint.connect_timeout(self.dial_timeout);
        }
        if !self.keepalive_time.is_zero() {
            // gRPC's floor. Servers drop a client that pings more often than they allow.
            let interval = self.keepalive_time.max(Duration::from_secs(10));
            endpoint =
                endpoint.http2_keep_alive_interval(interval).keep_alive_timeout(self.keepalive_timeout);
        }
        Ok(endpoint)
    }
}

impl Connection {
    pub fn kv(&self) -> KvClient<Channel> {
        KvClient::new(self.channel.clone())
            .max_encoding_message_size(self.request_bytes_max)
            .max_decoding_message_size(self.answer_bytes_max)
    }

    pub fn watch(&self) -> WatchClient<Channel> {
        WatchClient::new(self.channel.clone()).max_decoding_message_size(self.answer_bytes_max)
    }

    pub fn request<T>(&self, message: T) -> Request<T> {
        let mut request = Request::new(message);
        if let Some(token) = &self.token {
            request.metadata_mut().insert("token", token.clone());
        }
        request
    }
}

fn ask_password() -> Result<String> {
    rpassword::prompt_password("Password: ").map_err(|cause| {
        Exit::Error.because(format_args!(
            "cannot ask for the password ({cause}); give --password or ETCDCTL_PASSWORD"
        ))
    })
}

fn root_cause(mut error: &dyn Error) -> &dyn Error {
    while let Some(source) = error.source() {
        error = source;
    }
    error
}
