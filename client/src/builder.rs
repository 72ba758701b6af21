//! The settings of a client: its endpoints, TLS, credentials, timeouts and size limits.

use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use futures_util::{FutureExt, TryFutureExt};
use tokio::io::{AsyncRead, AsyncWrite};

use crate::client::{CallLimits, owned};
use crate::request::Repeat;
use crate::transport::{ClientIo, Dialer, LoginCredentials, PingSettings, Transport};
use crate::{Client, Result, Tls};

/// Servers disconnect a client that pings more often than they allow. gRPC's own clients have this same
/// minimum.
const PING_INTERVAL_MIN: Duration = Duration::from_secs(10);

/// The settings of a [`Client`].
///
/// ```no_run
/// use retcd_client::{Client, Tls};
///
/// # async fn example() -> retcd_client::Result<()> {
/// let client = Client::builder(["https://10.0.0.1:2379", "https://10.0.0.2:2379"])
///     .tls(Tls::new().ca_file("ca.pem").identity_files("app.pem", "app-key.pem"))
///     .user("app", "secret")
///     .connect()
///     .await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
#[must_use]
pub struct Builder {
    endpoints: Vec<String>,
    dialer: Dialer,
    credentials: LoginCredentials,
    limits: CallLimits,
}

impl Client {
    /// Connects with the default settings. See [`Client::builder`] for the forms of an endpoint.
    pub async fn connect(endpoints: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Client> {
        Client::builder(endpoints).connect().await
    }

    /// Each endpoint is `host:port`, `http://host:port`, `https://host:port`, `unix:PATH` or `unixs:PATH`.
    pub fn builder(endpoints: impl IntoIterator<Item = impl AsRef<str>>) -> Builder {
        Builder::new(owned(endpoints))
    }
}

impl Builder {
    pub(crate) fn new(endpoints: Vec<String>) -> Builder {
        let dialer = Dialer {
            tls: None,
            timeout: Duration::from_secs(5),
            ping: Some(PingSettings { interval: PING_INTERVAL_MIN, timeout: Duration::from_secs(5) }),
            custom: None,
        };
        let limits = CallLimits {
            timeout: Some(Duration::from_secs(15)),
            request_bytes_max: 2 << 20,
            answer_bytes_max: i32::MAX as usize,
        };
        Builder { endpoints, dialer, credentials: LoginCredentials::None, limits }
    }

    /// Logs in as this user, and again whenever the token expires. It is no error if auth is off.
    pub fn user(self, name: impl Into<String>, password: impl Into<String>) -> Builder {
        Builder {
            credentials: LoginCredentials::User { name: name.into(), password: password.into() },
            ..self
        }
    }

    /// Presents a token that was signed elsewhere, instead of logging in.
    pub fn token(self, token: impl Into<String>) -> Builder {
        Builder { credentials: LoginCredentials::Token(token.into()), ..self }
    }

    /// Sets the TLS settings, and turns TLS on for endpoints that have no scheme.
    pub fn tls(mut self, tls: Tls) -> Builder {
        self.dialer.tls = Some(tls);
        self
    }

    /// The time for one call with its retries, or for a stream to begin. 15 s unless set.
    pub fn timeout(mut self, timeout: impl Into<Option<Duration>>) -> Builder {
        self.limits.timeout = timeout.into();
        self
    }

    /// The time for one attempt to connect to one member. 5 s unless set.
    pub fn dial_timeout(mut self, timeout: Duration) -> Builder {
        self.dialer.timeout = timeout;
        self
    }

    /// While a call is open, pings a member that has been silent for `interval` (at least 10 s, the default),
    /// and closes the connection if no reply comes within `timeout` (5 s). A zero interval turns pings off.
    pub fn ping(mut self, interval: Duration, timeout: Duration) -> Builder {
        self.dialer.ping = if interval.is_zero() {
            None
        } else {
            Some(PingSettings { interval: interval.max(PING_INTERVAL_MIN), timeout })
        };
        self
    }

    /// The largest request to send. 2 MiB unless set.
    pub fn request_bytes_max(mut self, bytes: usize) -> Builder {
        self.limits.request_bytes_max = bytes;
        self
    }

    /// The largest answer to accept. 2 GiB unless set.
    pub fn answer_bytes_max(mut self, bytes: usize) -> Builder {
        self.limits.answer_bytes_max = bytes;
        self
    }

    /// Opens connections with `dial`, which is given the endpoint: for a tunnel, or a server in this process.
    pub fn dial_with<F, S>(mut self, dial: impl Fn(&str) -> F + Send + Sync + 'static) -> Builder
    where
        F: Future<Output = io::Result<S>> + Send + 'static,
        S: AsyncRead + AsyncWrite + Send + Unpin + 'static,
    {
        self.dialer.custom =
            Some(Arc::new(move |endpoint| dial(endpoint).map_ok(|io| Box::new(io) as ClientIo).boxed()));
        self
    }

    /// Waits until one member has been reached, and has accepted the login.
    pub async fn connect(self) -> Result<Client> {
        let client = self.connect_lazily()?;
        // An attempt starts only once there is a connection and a login, so an empty one waits for both.
        client.retrying(Repeat::Freely, || async { Ok(()) }).await?;
        Ok(client)
    }

    /// Checks the settings and connects in the background. Panics outside a tokio runtime.
    pub fn connect_lazily(self) -> Result<Client> {
        let transport = Transport::new(&self.endpoints, self.dialer, self.credentials)?;
        Ok(Client::new(transport, self.limits))
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").field("endpoints", &self.endpoints).finish_non_exhaustive()
    }
}
