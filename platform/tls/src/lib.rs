//! TLS for listeners and dialers. Internal to retcd.
//!
//! A certificate that works with etcd must work here. rustls by itself refuses many that do, such as those of
//! X.509 version 1. So rustls only runs the protocol (`handshake`), and calls `verify`, which checks
//! certificates by Go's rules with `certificate`, `chain`, `constraints` and `revocations`.
//!
//! The files are read again for each connection (`reload`), and a change ends all sessions that could be
//! resumed (`tickets`). So a renewal or a revocation holds from the next connection on.
//!
//! ```
//! use retcd_tls::{Acceptor, Connector, DialOptions, RemoteKind, SelfSigned};
//!
//! let dir = tempfile::tempdir()?;
//! let own = SelfSigned::in_dir(dir.path());
//! own.create(&["localhost"], 1, RemoteKind::Clients)?;
//! let settings = own.replacing(Default::default());
//! let acceptor = Acceptor::new(&settings, RemoteKind::Clients)?;
//! let connector = Connector::new(&DialOptions { ca_file: settings.cert_file, ..DialOptions::default() })?;
//! # tokio::runtime::Runtime::new()?.block_on(async {
//! let (near, far) = tokio::io::duplex(4096);
//! let (accepted, dialed) = tokio::join!(acceptor.accept(far, None), connector.connect(near, "localhost"));
//! assert!(accepted?.common_name.is_none() && dialed.is_ok());
//! # Ok::<(), Box<dyn std::error::Error>>(()) })?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod accept;
mod address;
mod alternative_names;
mod audit;
mod certificate;
mod chain;
mod connect;
mod constraints;
mod encoding;
mod files;
mod handshake;
pub mod keys;
mod material;
mod protocol;
mod reload;
mod revocations;
mod self_signed;
mod settings;
mod signing;
mod sni;
mod status;
mod system_anchors;
mod tickets;
mod verify;

pub use accept::{AcceptedStream, Acceptor};
pub use audit::{Audit, audit, days_left};
pub use connect::{Connector, DialOptions};
pub use protocol::is_offered;
pub use self_signed::SelfSigned;
pub use settings::{TlsSettings, TlsVersion};
pub use sni::{SniFilter, hides_server_name};
pub use status::FileStatus;
pub use tokio_rustls::TlsStream as Stream;
pub use verify::verify_client_chain;

/// Who is at the other end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RemoteKind {
    Clients,
    /// Peers speak only HTTP/1, and their certificates must name the address that they call from.
    Peers,
}

/// The text names the file or the certificate, what is wrong with it, and the next step.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

impl From<Error> for std::io::Error {
    fn from(error: Error) -> std::io::Error {
        std::io::Error::other(error)
    }
}

/// Returns the message as the error unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)*) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error(format!($($message)*)));
        }
    };
}
use require;
