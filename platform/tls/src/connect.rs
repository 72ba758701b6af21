//! The side that dials.

use std::path::PathBuf;
use std::sync::Arc;

use tokio::io::{AsyncRead, AsyncWrite};

use crate::handshake;
use crate::protocol::{HTTP1, HTTP2, Protocol};
use crate::reload::{Paths, Store, Trust};
use crate::settings::TlsSettings;
use crate::status::FileStatus;
use crate::verify::Allowed;
use crate::{Error, Stream, require};

/// How a client of the API connects.
#[derive(Clone, Debug, Default)]
pub struct Dialing {
    /// Without it, the system's authorities are trusted.
    pub ca_file: Option<PathBuf>,
    pub cert_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
    pub skips_verification: bool,
    /// Refuses a certificate with a common name, also as a renewal.
    pub is_nameless: bool,
}

#[derive(Clone)]
pub struct Connector {
    store: Arc<Store>,
    allowed: Arc<Allowed>,
}

impl Connector {
    /// For gRPC: it asks for HTTP/2. Reads the files, and fails if one is unusable.
    pub fn new(dialing: &Dialing) -> Result<Connector, Error> {
        let store = Store::load(dialing.paths()?, Protocol::new(HTTP2))?;
        Ok(Connector { store: Arc::new(store), allowed: Arc::default() })
    }

    /// For the pages beside the API, such as `/metrics`.
    pub fn for_http1(dialing: &Dialing) -> Result<Connector, Error> {
        let store = Store::load(dialing.paths()?, Protocol::new(HTTP1))?;
        Ok(Connector { store: Arc::new(store), allowed: Arc::default() })
    }

    /// For requests to other members. With self-signed certificates there is nobody to vouch for them.
    pub fn to_peers(settings: &TlsSettings) -> Result<Connector, Error> {
        let (cert_file, key_file) = settings.dialing_files();
        let (ca_file, skips_verification) = (settings.trusted_ca_file.clone(), settings.auto_tls);
        let paths =
            Dialing { ca_file, cert_file, key_file, skips_verification, is_nameless: false }.paths()?;
        // A member that is dialed sends Raft's messages too, so revoking it must hold in this direction as well.
        let paths = Paths { revocations: settings.crl_file.clone(), ..paths };
        let store = Store::load(paths, Protocol::new(HTTP1).limited_by(settings)?)?;
        Ok(Connector { store: Arc::new(store), allowed: Arc::new(Allowed::of(settings)) })
    }

    pub async fn files(&self) -> Vec<FileStatus> {
        self.store.files().await
    }

    /// `host` is the name or address that the certificate must be valid for. The caller bounds the wait.
    pub async fn connect<S: AsyncRead + AsyncWrite + Unpin>(
        &self,
        io: S,
        host: &str,
    ) -> Result<Stream<S>, Error> {
        let (material, allowed) = (self.store.current().await, Arc::clone(&self.allowed));
        handshake::connect(io, material, allowed, host).await
    }
}

impl Dialing {
    fn paths(&self) -> Result<Paths, Error> {
        require!(
            self.cert_file.is_some() == self.key_file.is_some(),
            "a certificate and its key must be given together"
        );
        Ok(Paths {
            identity: self.cert_file.clone().zip(self.key_file.clone()).map(Into::into),
            anchors: Trust::new(!self.skips_verification, self.ca_file.as_deref()),
            revocations: None,
            is_nameless: self.is_nameless,
        })
    }
}
