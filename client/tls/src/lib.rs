//! TLS for listeners and dialers, on a vendored OpenSSL. Internal to retcd.
//!
//! A certificate that works with etcd must work here, and no other. OpenSSL's verdicts differ from
//! Go's in both directions, so it does the protocol and the signatures, and `chain` does the judging.
//! The files are read again for each connection, and no session is resumed, so a renewal or a
//! revocation holds from the next connection on.
//!
//! ```
//! use retcd_tls::{Acceptor, Audience, Connector, Dialing, SelfSigned};
//!
//! let dir = tempfile::tempdir()?;
//! let own = SelfSigned::in_dir(dir.path());
//! own.create(&["localhost"], 1, Audience::Clients)?;
//! let settings = own.replacing(Default::default());
//! let acceptor = Acceptor::new(&settings, Audience::Clients)?;
//! let connector = Connector::new(&Dialing { ca_file: settings.cert_file, ..Dialing::default() })?;
//! # tokio::runtime::Runtime::new()?.block_on(async {
//! let (near, far) = tokio::io::duplex(4096);
//! let (accepted, dialed) = tokio::join!(acceptor.accept(far, None), connector.connect(near, "localhost"));
//! assert!(accepted?.common_name.is_none() && dialed.is_ok());
//! # Ok::<(), Box<dyn std::error::Error>>(()) })?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod accept;
mod address;
mod audit;
mod certificate;
mod chain;
mod connect;
mod files;
mod protocol;
mod reload;
mod self_signed;
mod settings;
mod verify;

pub use accept::{Accepted, Acceptor};
pub use audit::{Audit, audit, days_left};
pub use connect::{Connector, Dialing};
pub use files::private_key;
pub use self_signed::SelfSigned;
pub use settings::{TlsSettings, TlsVersion, is_broken_suite};
pub use tokio_openssl::SslStream as Stream;

/// Who is at the other end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Audience {
    Clients,
    /// They speak only HTTP/1, and their certificates must name the address that they call from.
    Peers,
}

/// The text names the file or the certificate, what is wrong with it, and the next step.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

impl From<openssl::error::ErrorStack> for Error {
    fn from(stack: openssl::error::ErrorStack) -> Error {
        let reasons: Vec<_> = stack.errors().iter().filter_map(|error| error.reason()).collect();
        Error(if reasons.is_empty() { stack.to_string() } else { reasons.join(": ") })
    }
}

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
