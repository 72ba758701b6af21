//! A member inside your own program, on your tokio runtime.
//!
//! It logs through [`tracing`], handles no signals, and runs four threads of its own. Members in one
//! process share their metrics.

use std::fmt::{self, Display};
use std::io;
use std::path::Path;
use std::sync::Arc;

pub use retcd_client::{Builder, Client};
use retcd_config::{ParsedArgs, ProgramAction};
use tempfile::TempDir;
use tokio::io::DuplexStream;

use crate::LocalMember;
pub use crate::error::Error;

/// Flags that act on the whole process. They are refused, because the host program sets that up.
const PROCESS_FLAGS: [&str; 7] = [
    "enable-log-rotation",
    "log-format",
    "log-level",
    "log-outputs",
    "log-rotation-config-json",
    "logger",
    "memory-mlock",
];

/// A member's settings, by the names of etcd's flags. `ETCD_*` variables are not read.
///
/// ```
/// use retcd_server::embed::{Config, Server};
///
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let dir = tempfile::tempdir()?;
/// let config = Config::loopback(dir.path()).set("snapshot-count", 5000).set("max-request-bytes", 4 << 20);
/// let server = Server::start(config).await?.ready().await?;
/// assert!(server.client_urls()[0].starts_with("http://127.0.0.1:"));
/// server.stop().await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Config {
    flags: Vec<String>,
}

/// A member that answers its peers, but not yet clients.
#[must_use = "dropping it stops the member"]
pub struct Starting(Server);

/// A member that serves clients. Dropping it without [`Server::stop`] is as safe as a crash.
#[must_use = "dropping it stops the member"]
pub struct Server {
    member: LocalMember,
    client_urls: Vec<String>,
    dial: Arc<dyn Fn() -> Option<DuplexStream> + Send + Sync>,
    /// This field is last, so that the dir is removed only after the member has been told to stop.
    temporary_dir: Option<TempDir>,
}

impl Config {
    /// etcd's defaults, with its ports 2379 and 2380 on localhost.
    pub fn new(data_dir: impl AsRef<Path>) -> Config {
        Config { flags: Vec::new() }.set("data-dir", data_dir.as_ref().display())
    }

    /// Settings for a single-member cluster, on loopback ports that the system chooses.
    pub fn loopback(data_dir: impl AsRef<Path>) -> Config {
        const ANY_PORT: &str = "http://127.0.0.1:0";
        Config::new(data_dir)
            .set("listen-client-urls", ANY_PORT)
            .set("advertise-client-urls", ANY_PORT)
            .set("listen-peer-urls", ANY_PORT)
    }

    /// Sets the flag `--name`. The last value wins. Mistakes are reported by [`Server::start`].
    pub fn set(mut self, name: &str, value: impl Display) -> Config {
        self.flags.push(format!("--{name}={value}"));
        self
    }

    fn resolve(&self) -> Result<retcd_config::MemberConfig, Error> {
        let ParsedArgs { command, warnings } =
            retcd_config::parse(&self.flags, &[]).map_err(Error::refused)?;
        let ProgramAction::Serve(config) = command else {
            return Err(Error::refused(
                "help, version and preflight are commands of the retcd program; remove them",
            ));
        };
        if let Some(flag) = PROCESS_FLAGS.iter().find(|flag| config.given(flag)) {
            return Err(Error::refused(format_args!(
                "{flag} is for the retcd program; an embedded member logs to your tracing subscriber, and locks no memory"
            )));
        }
        for warning in &warnings {
            tracing::warn!("{warning}");
        }
        Ok(*config)
    }
}

impl Starting {
    /// Waits, for however long, until the member has caught up with a quorum of its cluster. One that has
    /// found its db damaged is first healed.
    pub async fn ready(mut self) -> Result<Server, Error> {
        self.0.member.ready().await?;
        Ok(self.0)
    }
}

impl Server {
    /// Recovers the data dir and binds the ports. Start all the initial members of a cluster before waiting
    /// for any of them to be ready.
    pub async fn start(config: Config) -> Result<Starting, Error> {
        let mut member = LocalMember::start(config.resolve()?).await?;
        let client_urls = member.settle_client_urls().iter().map(ToString::to_string).collect();
        let dial = Arc::new(member.in_memory_dialer());
        Ok(Starting(Server { member, client_urls, dial, temporary_dir: None }))
    }

    /// A ready member for a test: [`Config::loopback`], in a dir that is removed with it.
    pub async fn temporary() -> Result<Server, Error> {
        let dir = TempDir::with_prefix("retcd-").map_err(|cause| {
            Error::refused(format_args!("cannot make a temporary dir: {cause}; check TMPDIR"))
        })?;
        let config = Config::loopback(dir.path().join("data")).set("bcrypt-cost", 4);
        let mut starting = Server::start(config).await?;
        starting.0.temporary_dir = Some(dir);
        starting.ready().await
    }

    /// A client whose calls never leave the process. Like any other, it must log in if auth is on, and it is
    /// refused while the member is fenced.
    pub fn client(&self) -> Client {
        self.client_builder().connect_lazily().expect("the default settings are valid")
    }

    /// A builder for a client like [`Server::client`], for choosing its settings.
    pub fn client_builder(&self) -> Builder {
        let dial = Arc::clone(&self.dial);
        Client::builder(["http://embedded:0"]).dial_with(move |_| {
            std::future::ready(dial().ok_or_else(|| io::Error::other("the embedded member has stopped")))
        })
    }

    /// The URLs on which the member serves other processes, with the ports that the system chose.
    pub fn client_urls(&self) -> &[String] {
        &self.client_urls
    }

    /// Waits until the member cannot go on: its disk failed, or it was removed. Then [`stop`](Self::stop) it.
    pub async fn failure(&mut self) -> Error {
        self.member.failure().await
    }

    /// Transfers the leadership if this member has it, lets calls finish, and closes the data dir.
    pub async fn stop(self) -> Result<(), Error> {
        self.member.stop().await
    }
}

impl fmt::Debug for Starting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Starting").field(&self.0).finish()
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").field("client_urls", &self.client_urls).finish_non_exhaustive()
    }
}
