//! The dialing side of TLS, both for clients of the API and for members that dial their peers.

use std::path::PathBuf;
use std::sync::Arc;

use tokio::io::{AsyncRead, AsyncWrite};

use crate::handshake;
use crate::protocol::{HTTP1, HTTP2, TlsProtocol};
use crate::reload::{Reloader, TlsPaths, Trust};
use crate::settings::TlsSettings;
use crate::status::FileStatus;
use crate::verify::AllowedNames;
use crate::{Error, Stream, require};

/// The TLS options of a client of the API.
#[derive(Clone, Debug, Default)]
pub struct DialOptions {
    /// The authorities to trust. Without this file, the system's are trusted.
    pub ca_file: Option<PathBuf>,
    pub cert_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
    pub skips_verification: bool,
    /// Whether to refuse to present a certificate that has a common name, even one that comes as a renewal.
    pub refuses_common_name: bool,
}

#[derive(Clone)]
pub struct Connector {
    reloader: Arc<Reloader>,
    allowed: Arc<AllowedNames>,
}

impl Connector {
    /// A connector for gRPC, which asks for HTTP/2. It reads the files, and fails if one is unusable.
    pub fn new(dialing: &DialOptions) -> Result<Connector, Error> {
        let reloader = Reloader::load(dialing.paths()?, TlsProtocol::new(HTTP2))?;
        Ok(Connector { reloader: Arc::new(reloader), allowed: Arc::default() })
    }

    /// A connector for the HTTP/1 pages beside the API, such as `/metrics`.
    pub fn for_http1(dialing: &DialOptions) -> Result<Connector, Error> {
        let reloader = Reloader::load(dialing.paths()?, TlsProtocol::new(HTTP1))?;
        Ok(Connector { reloader: Arc::new(reloader), allowed: Arc::default() })
    }

    /// A connector for requests to other members. With `auto_tls` it verifies nothing, since no authority has
    /// signed their certificates.
    pub fn to_peers(settings: &TlsSettings) -> Result<Connector, Error> {
        let (cert_file, key_file) = settings.dialing_files();
        let dialing = DialOptions {
            ca_file: settings.trusted_ca_file.clone(),
            cert_file,
            key_file,
            skips_verification: settings.auto_tls,
            refuses_common_name: false,
        };
        let paths = dialing.paths()?;
        // A member that is dialed sends Raft's messages too, so revoking it must hold in this direction as well.
        let paths = TlsPaths { revocations: settings.crl_file.clone(), ..paths };
        let reloader = Reloader::load(paths, TlsProtocol::new(HTTP1).limited_by(settings)?)?;
        Ok(Connector { reloader: Arc::new(reloader), allowed: Arc::new(AllowedNames::of(settings)) })
    }

    /// The status of each TLS file, for monitoring.
    pub async fn files(&self) -> Vec<FileStatus> {
        self.reloader.files().await
    }

    /// Does the handshake. `host` is the name or address that the server's certificate must be valid for. The
    /// caller must apply a timeout.
    pub async fn connect<S: AsyncRead + AsyncWrite + Unpin>(
        &self,
        io: S,
        host: &str,
    ) -> Result<Stream<S>, Error> {
        let material = self.reloader.current().await;
        let allowed = Arc::clone(&self.allowed);
        handshake::connect(io, material, allowed, host).await
    }
}

impl DialOptions {
    fn paths(&self) -> Result<TlsPaths, Error> {
        require!(
            self.cert_file.is_some() == self.key_file.is_some(),
            "a certificate and its key must be given together"
        );
        Ok(TlsPaths {
            identity: self.cert_file.clone().zip(self.key_file.clone()).map(Into::into),
            anchors: Trust::new(!self.skips_verification, self.ca_file.as_deref()),
            revocations: None,
            refuses_common_name: self.refuses_common_name,
        })
    }
}
