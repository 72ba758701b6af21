//! The listening side of TLS. An [`Acceptor`] does the handshake and, on a peer port, then checks that the
//! caller's certificate matches the address that it calls from.

use std::net::IpAddr;
use std::sync::Arc;

use tokio::io::{AsyncRead, AsyncWrite};

use crate::handshake;
use crate::protocol::{EITHER_HTTP, HTTP1, TlsProtocol};
use crate::reload::{Reloader, TlsPaths, Trust};
use crate::settings::TlsSettings;
use crate::sni::SniFilter;
use crate::status::FileStatus;
use crate::verify::AllowedNames;
use crate::{Error, RemoteKind, Stream, address, require};

#[derive(Clone)]
pub struct Acceptor {
    reloader: Arc<Reloader>,
    allowed: Arc<AllowedNames>,
    checks_address: bool,
}

pub struct AcceptedStream<S> {
    pub stream: Stream<SniFilter<S>>,
    /// `None` without a verified certificate, and empty if that has no common name.
    pub common_name: Option<String>,
}

impl Acceptor {
    /// Reads the files, and fails if one is unusable.
    pub fn new(settings: &TlsSettings, remote_kind: RemoteKind) -> Result<Acceptor, Error> {
        let verifies = settings.demands_certificates();
        let paths = TlsPaths {
            identity: settings.cert_file.clone().zip(settings.key_file.clone()).map(Into::into),
            anchors: Trust::new(verifies, settings.trusted_ca_file.as_deref()),
            revocations: settings.crl_file.clone().filter(|_| verifies),
            refuses_common_name: false,
        };
        require!(paths.identity.is_some(), "listening with TLS needs a certificate and its key");
        let protocol = TlsProtocol::new(if remote_kind == RemoteKind::Peers { HTTP1 } else { EITHER_HTTP });
        Ok(Acceptor {
            reloader: Arc::new(Reloader::load(paths, protocol.limited_by(settings)?)?),
            allowed: Arc::new(AllowedNames::of(settings)),
            checks_address: remote_kind == RemoteKind::Peers && !settings.skip_client_san_verification,
        })
    }

    /// The status of each TLS file, for monitoring.
    pub async fn files(&self) -> Vec<FileStatus> {
        self.reloader.files().await
    }

    /// Does the handshake with a caller whose address is `from`, which is `None` on a Unix socket. The caller
    /// of this function must apply a timeout. Files are read and names are resolved on other threads.
    pub async fn accept<S: AsyncRead + AsyncWrite + Unpin>(
        &self,
        io: S,
        from: Option<IpAddr>,
    ) -> Result<AcceptedStream<S>, Error> {
        let material = self.reloader.current().await;
        let allowed = Arc::clone(&self.allowed);
        let (stream, verified) = handshake::accept(io, material, allowed).await?;
        if self.checks_address
            && let Some(leaf) = &verified
            && let Some(from) = from
        {
            address::check(leaf, from).await?;
        }
        Ok(AcceptedStream {
            stream,
            common_name: verified.map(|leaf| leaf.subject.common.unwrap_or_default()),
        })
    }
}
