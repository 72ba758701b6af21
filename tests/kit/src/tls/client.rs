//! A blocking client that shows any certificate, and accepts any server.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::sign::{CertifiedKey, Signer, SigningKey, SingleCertAndKey};
use rustls::{ClientConfig, ClientConnection, DigitallySignedStruct, SignatureAlgorithm, SignatureScheme};

use super::Credential;
use super::key::{Key, Signing};
use crate::http;

/// What the client proposes. By default that is all it knows, and no application protocol.
#[derive(Clone, Default)]
pub struct Offer {
    pub is_only_tls12: bool,
    /// Only the cipher suites whose names contain this text are offered.
    pub suites: &'static str,
    pub applications: &'static [&'static str],
}

pub struct Secured<S: Read + Write>(rustls::StreamOwned<ClientConnection, S>);

/// A client that tries to resume its previous session on each new connection.
pub struct ResumingClient(Arc<ClientConfig>);

pub struct Fetched {
    pub is_resumed: bool,
    pub text: String,
}

#[derive(Debug)]
struct AnyServer;

/// In TLS 1.3 a refusal of `caller` shows only at the first read.
pub fn connect(address: SocketAddr, caller: Option<&Credential>) -> io::Result<Secured<TcpStream>> {
    Offer::default().connect(address, caller)
}

impl Offer {
    pub fn connect(
        &self,
        address: SocketAddr,
        caller: Option<&Credential>,
    ) -> io::Result<Secured<TcpStream>> {
        self.secure(http::connect(address)?, caller)
    }

    pub fn secure<S: Read + Write>(&self, io: S, caller: Option<&Credential>) -> io::Result<Secured<S>> {
        self.client(caller).secure(io)
    }

    pub fn client(&self, caller: Option<&Credential>) -> ResumingClient {
        let mut provider = default_provider();
        provider.cipher_suites.retain(|suite| format!("{suite:?}").contains(self.suites));
        let versions = if self.is_only_tls12 { &[&rustls::version::TLS12] } else { rustls::ALL_VERSIONS };
        let config = ClientConfig::builder_with_provider(provider.into()).with_protocol_versions(versions);
        let config = config.unwrap().dangerous().with_custom_certificate_verifier(Arc::new(AnyServer));
        let mut config = match caller {
            Some(caller) => {
                let chain = caller.shown.iter().cloned().map(Into::into).collect();
                let shown = CertifiedKey::new(chain, Arc::new(caller.key.clone()));
                config.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(shown)))
            }
            None => config.with_no_client_auth(),
        };
        config.alpn_protocols = self.applications.iter().map(|name| name.as_bytes().to_vec()).collect();
        ResumingClient(config.into())
    }
}

impl ResumingClient {
    /// Each request has a connection of its own.
    pub fn get(&self, address: SocketAddr, path: &str) -> io::Result<Fetched> {
        let secured = self.secure(http::connect(address)?)?;
        let is_resumed = secured.0.conn.handshake_kind() == Some(rustls::HandshakeKind::Resumed);
        let text = http::send(Box::new(secured), &format!("GET {path}"), &[], "")?.text();
        Ok(Fetched { is_resumed, text })
    }

    fn secure<S: Read + Write>(&self, mut io: S) -> io::Result<Secured<S>> {
        let mut connection =
            ClientConnection::new(Arc::clone(&self.0), "127.0.0.1".try_into().unwrap()).unwrap();
        while connection.is_handshaking() {
            connection.complete_io(&mut io)?;
        }
        Ok(Secured(rustls::StreamOwned::new(connection, io)))
    }
}

impl<S: Read + Write> Secured<S> {
    /// The server's certificates, in DER.
    pub fn shown(&self) -> Vec<Vec<u8>> {
        self.0.conn.peer_certificates().unwrap().iter().map(|link| link.to_vec()).collect()
    }

    /// The name of the negotiated cipher suite. Those of TLS 1.3 start with `TLS13_`.
    pub fn suite(&self) -> String {
        format!("{:?}", self.0.conn.negotiated_cipher_suite().unwrap())
    }

    pub fn application(&self) -> Option<&str> {
        self.0.conn.alpn_protocol().map(|name| str::from_utf8(name).unwrap())
    }
}

impl<S: Read + Write> Read for Secured<S> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

impl<S: Read + Write> Write for Secured<S> {
    /// Flushed, so that it behaves like the socket that it stands in for.
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.0.write(bytes)?;
        self.0.flush().map(|()| written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

impl Key {
    fn in_handshakes(&self) -> (SignatureAlgorithm, SignatureScheme, Signing) {
        use SignatureScheme::*;
        match self {
            Key::Rsa(_) => (SignatureAlgorithm::RSA, RSA_PSS_SHA256, Signing::Pss),
            Key::Ecdsa(_, hash) => match hash.output_len() {
                32 => (SignatureAlgorithm::ECDSA, ECDSA_NISTP256_SHA256, Signing::Sha256),
                48 => (SignatureAlgorithm::ECDSA, ECDSA_NISTP384_SHA384, Signing::Sha384),
                _ => (SignatureAlgorithm::ECDSA, ECDSA_NISTP521_SHA512, Signing::Sha512),
            },
            Key::Ed25519(_) => (SignatureAlgorithm::ED25519, ED25519, Signing::Sha512),
        }
    }
}

impl SigningKey for Key {
    fn choose_scheme(&self, offered: &[SignatureScheme]) -> Option<Box<dyn Signer>> {
        offered.contains(&self.scheme()).then(|| Box::new(self.clone()) as _)
    }

    fn algorithm(&self) -> SignatureAlgorithm {
        self.in_handshakes().0
    }
}

impl Signer for Key {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, rustls::Error> {
        Ok(Key::sign(self, self.in_handshakes().2, message))
    }

    fn scheme(&self) -> SignatureScheme {
        self.in_handshakes().1
    }
}

impl ServerCertVerifier for AnyServer {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.verify_tls12_signature(message, certificate, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        default_provider().signature_verification_algorithms.supported_schemes()
    }
}
