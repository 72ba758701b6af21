//! Runs one handshake, on either side. Each gets a rustls configuration of its own, made from the files as
//! they are now.

use std::io;
use std::net::Ipv4Addr;
use std::sync::Arc;

use rustls::client::Resumption;
use rustls::pki_types::ServerName;
use rustls::server::NoServerSessionStorage;
use rustls::{ClientConfig, HandshakeKind, PeerIncompatible, ServerConfig};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::certificate::Certificate;
use crate::material::TlsMaterial;
use crate::protocol::TlsProtocol;
use crate::sni::{self, SniFilter};
use crate::tickets::Tickets;
use crate::verify::{AllowedNames, ChainVerifier};
use crate::{Error, Stream, signing};

/// The server's side. Returns the stream, and the client's verified certificate if one is demanded.
pub async fn accept<S: AsyncRead + AsyncWrite + Unpin>(
    io: S,
    material: Arc<TlsMaterial>,
    allowed: Arc<AllowedNames>,
) -> Result<(Stream<SniFilter<S>>, Option<Certificate>), Error> {
    let TlsProtocol { provider, versions, applications } = &material.protocol;
    let identity =
        material.identity.as_ref().ok_or_else(|| Error("there is no certificate to show".into()))?;
    let io = SniFilter::new(io).await.map_err(explain)?;
    let mut provider = Arc::clone(provider);
    if io.has_hidden_name() {
        for suite in &mut Arc::make_mut(&mut provider).cipher_suites {
            *suite = sni::restoring_suite(*suite);
        }
    }
    let verifier = ChainVerifier::new(Arc::clone(&material), allowed, None);
    let mut config = ServerConfig::builder_with_provider(provider)
        .with_protocol_versions(versions)?
        .with_client_cert_verifier(verifier.clone())
        .with_cert_resolver(signing::shown(identity));
    config.alpn_protocols = applications.clone();
    config.session_storage = Arc::new(NoServerSessionStorage {});
    config.send_tls13_tickets = 0;
    // Resuming hashes a part of the hello, in which a hidden name could not be restored.
    if !io.has_hidden_name()
        && let Some(tickets) = Tickets::new(&material, &verifier)
    {
        config.ticketer = tickets;
        config.send_tls13_tickets = 1;
    }
    let ended = TlsAcceptor::from(Arc::new(config)).accept(io).await;
    if let Ok(stream) = &ended
        && stream.get_ref().1.handshake_kind() == Some(HandshakeKind::Resumed)
    {
        verifier.verify_resumed(stream.get_ref().1.peer_certificates().unwrap_or_default())?;
    }
    // The verdict is looked at first, because it says more about a refusal than rustls's error does.
    let verified = verifier.verdict()?;
    Ok((ended.map_err(explain)?.into(), verified))
}

/// The client's side. `host` is what the server's certificate must be valid for.
pub async fn connect<S: AsyncRead + AsyncWrite + Unpin>(
    io: S,
    material: Arc<TlsMaterial>,
    allowed: Arc<AllowedNames>,
    host: &str,
) -> Result<Stream<S>, Error> {
    let TlsProtocol { provider, versions, applications } = &material.protocol;
    let verifier = ChainVerifier::new(Arc::clone(&material), allowed, Some(host));
    let config = ClientConfig::builder_with_provider(Arc::clone(provider))
        .with_protocol_versions(versions)?
        .dangerous()
        .with_custom_certificate_verifier(verifier.clone());
    let mut config = match &material.identity {
        Some(identity) => config.with_client_cert_resolver(signing::shown(identity)),
        None => config.with_no_client_auth(),
    };
    config.alpn_protocols = applications.clone();
    config.resumption = Resumption::disabled();
    // This name is only sent as SNI, and plays no part in verification. None is sent for an address, so a
    // host that is no valid name, such as a socket's path, is replaced by one.
    let announced = ServerName::try_from(host.to_owned()).unwrap_or(Ipv4Addr::UNSPECIFIED.into());
    let ended = TlsConnector::from(Arc::new(config)).connect(announced, io).await;
    verifier.verdict()?;
    Ok(ended.map_err(explain)?.into())
}

fn explain(error: io::Error) -> Error {
    match error.downcast::<rustls::Error>() {
        Ok(error) => Error::from(error),
        Err(error) => Error(error.to_string()),
    }
}

impl From<rustls::Error> for Error {
    fn from(error: rustls::Error) -> Error {
        use PeerIncompatible::*;
        let cause = match error {
            rustls::Error::NoCertificatesPresented => {
                "the other end did not return a certificate; give it one from a trusted authority"
            }
            rustls::Error::PeerIncompatible(NoCipherSuitesInCommon | NoKxGroupsInCommon) => {
                "there is no cipher suite or curve in common; allow ECDHE on X25519, P-256 or P-384, with AES-GCM \
                 or ChaCha20, at both ends"
            }
            // The last of these is the error that a hello of TLS 1.1 or older causes.
            rustls::Error::PeerIncompatible(
                Tls12NotOffered
                | Tls12NotOfferedOrEnabled
                | SupportedVersionsExtensionRequired
                | ServerDoesNotSupportTls12Or13
                | ServerTlsVersionIsDisabledByOurConfig
                | SignatureAlgorithmsExtensionRequired,
            ) => "there is no TLS version in common; allow 1.2 or 1.3 at both ends",
            _ => return Error(error.to_string()),
        };
        Error(cause.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::chain::Anchors;
    use crate::files::{FromFiles, TlsIdentity};
    use crate::protocol::HTTP2;
    use crate::{RemoteKind, SelfSigned, TlsSettings, TlsVersion};

    #[tokio::test]
    async fn a_server_must_hold_the_key_of_the_certificate_that_it_shows() {
        let identity = || {
            let dir = tempfile::tempdir().unwrap();
            SelfSigned::in_dir(dir.path()).create(&["localhost"], 1, RemoteKind::Clients).unwrap();
            TlsIdentity::load([&dir.path().join("cert.pem"), &dir.path().join("key.pem")]).unwrap()
        };
        let owner = identity();
        let other = identity();
        let thief = TlsIdentity { leaf: owner.leaf.clone(), ..other };
        let anchors = Arc::new(Anchors { file: "ca.pem".into(), certificates: vec![owner.leaf.clone()] });
        for (server, is_genuine) in [(Arc::new(owner), true), (Arc::new(thief), false)] {
            for max_version in [TlsVersion::Tls12, TlsVersion::Tls13] {
                let material = |identity, anchors| {
                    let settings = TlsSettings { max_version, ..TlsSettings::default() };
                    let protocol = TlsProtocol::new(HTTP2).limited_by(&settings).unwrap();
                    Arc::new(TlsMaterial {
                        protocol,
                        identity,
                        anchors,
                        revocations: None,
                        ticket_key: Default::default(),
                    })
                };
                let (near, far) = tokio::io::duplex(1 << 16);
                let (_, dialed) = tokio::join!(
                    accept(far, material(Some(server.clone()), None), Arc::default()),
                    connect(near, material(None, Some(anchors.clone())), Arc::default(), "localhost"),
                );
                let refusal = dialed.err().map(|error| error.to_string());
                assert_eq!(
                    refusal.as_deref(),
                    (!is_genuine).then_some("invalid peer certificate: BadSignature")
                );
            }
        }
    }
}
