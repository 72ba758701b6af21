//! Verifies the other end's certificates. This happens within the handshake, so that the other end gets an
//! alert if it is refused.

use std::fmt;
use std::sync::{Arc, OnceLock};

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{CertificateError, DigitallySignedStruct, DistinguishedName, SignatureScheme};
use x509_parser::time::ASN1Time;

use crate::certificate::{Certificate, KeyPurpose};
use crate::chain::Anchors;
use crate::files::{FileContents, FromFiles};
use crate::material::TlsMaterial;
use crate::revocations::RevocationLists;
use crate::settings::{TlsSettings, TlsVersion};
use crate::{Error, require, signing, sni};

/// A listener names its authorities to clients only if it has at most this many. More might not fit in a
/// handshake.
const AUTHORITIES_NAMED_MAX: usize = 64;
/// A refusal is cut to this length, because it quotes an untrusted certificate and is logged.
const REFUSAL_BYTES_MAX: usize = 4096;

/// The names of which a trusted certificate must also have one. An empty list allows all.
#[derive(Default)]
pub struct AllowedNames {
    common_names: Vec<String>,
    hostnames: Vec<String>,
}

/// rustls's verifier for one handshake, on either side. It keeps its verdict for the caller.
pub struct ChainVerifier {
    material: Arc<TlsMaterial>,
    allowed: Arc<AllowedNames>,
    /// The host that was dialed. `None` on the side that accepts.
    server: Option<String>,
    /// The authorities that are named to a client, which chooses by them if it has several certificates.
    authorities: Vec<DistinguishedName>,
    verdict: OnceLock<Result<Certificate, Error>>,
    first_expiry: OnceLock<i64>,
}

impl AllowedNames {
    pub fn of(settings: &TlsSettings) -> AllowedNames {
        AllowedNames {
            common_names: settings.allowed_cns.clone(),
            hostnames: settings.allowed_hostnames.clone(),
        }
    }

    pub fn check(&self, leaf: &Certificate) -> Result<(), Error> {
        let AllowedNames { common_names, hostnames } = self;
        require!(
            common_names.is_empty()
                || common_names.contains(&leaf.subject.common.clone().unwrap_or_default()),
            "{leaf} has none of the allowed CNs {common_names:?}; reissue it with one, or allow its own"
        );
        require!(
            hostnames.is_empty() || hostnames.iter().any(|host| leaf.is_valid_for(host)),
            "{leaf} is valid for {}, and for none of the allowed host names {hostnames:?}; reissue it with one in its subjectAltName",
            leaf.names
        );
        Ok(())
    }
}

impl ChainVerifier {
    pub fn new(
        material: Arc<TlsMaterial>,
        allowed: Arc<AllowedNames>,
        server: Option<&str>,
    ) -> Arc<ChainVerifier> {
        let mut authorities: Vec<DistinguishedName> = Vec::new();
        if server.is_none()
            && let Some(anchors) = &material.anchors
            && anchors.certificates.len() <= AUTHORITIES_NAMED_MAX
        {
            authorities =
                anchors.certificates.iter().map(|anchor| anchor.subject.der.clone().into()).collect();
        }
        let server = server.map(str::to_owned);
        Arc::new(ChainVerifier {
            material,
            allowed,
            server,
            authorities,
            verdict: OnceLock::new(),
            first_expiry: OnceLock::new(),
        })
    }

    /// The other end's certificate, or why it was refused. It is `None` until one has been presented.
    pub fn verdict(&self) -> Result<Option<Certificate>, Error> {
        self.verdict
            .get()
            .cloned()
            .transpose()
            .map_err(|Error(text)| Error(text[..text.floor_char_boundary(REFUSAL_BYTES_MAX)].to_owned()))
    }

    /// Verifies the certificates of a resumed session as if they were presented anew, since rustls does not
    /// ask about them. The caller must then look at [`ChainVerifier::verdict`].
    pub fn verify_resumed(&self, chain: &[CertificateDer<'_>]) -> Result<(), Error> {
        match chain.split_first() {
            Some((leaf, intermediates)) => {
                // A refusal is not lost here: it is recorded in the verdict.
                _ = self.admit(leaf, intermediates);
            }
            None => {
                require!(self.material.anchors.is_none(), "the resumed session has no certificate");
            }
        }
        Ok(())
    }

    /// When the next of the client's certificates or of the authorities expires, in seconds since 1970.
    pub fn first_expiry(&self) -> Option<i64> {
        self.first_expiry.get().copied()
    }

    fn note_expiry(&self, leaf: &Certificate, intermediates: &[CertificateDer<'_>], anchors: &Anchors) {
        let intermediates: Vec<_> =
            intermediates.iter().filter_map(|der| Certificate::parse(der).ok()).collect();
        let all = [leaf].into_iter().chain(&intermediates).chain(&anchors.certificates);
        let now = ASN1Time::now().timestamp();
        let coming = all.map(|link| link.validity.not_after.timestamp()).filter(|expiry| *expiry >= now);
        _ = self.first_expiry.set(coming.min().unwrap_or(now));
    }

    /// Verifies the chain, and records the verdict.
    fn admit(&self, leaf: &[u8], intermediates: &[CertificateDer<'_>]) -> Result<(), rustls::Error> {
        let verdict = self.verdict.get_or_init(|| self.verify_chain(leaf, intermediates));
        match verdict {
            Ok(_) => Ok(()),
            // This error only chooses the alert, `bad_certificate`. The cause stays in the verdict.
            Err(_) => Err(CertificateError::BadEncoding.into()),
        }
    }

    /// Returns the leaf if the chain passes every check. Without anchors, it only needs a usable key.
    fn verify_chain(&self, leaf: &[u8], intermediates: &[CertificateDer<'_>]) -> Result<Certificate, Error> {
        let leaf = Certificate::parse(leaf)?;
        leaf.key()?;
        let Some(anchors) = &self.material.anchors else { return Ok(leaf) };
        let usage = if self.server.is_some() { KeyPurpose::Server } else { KeyPurpose::Client };
        check_chain(&leaf, intermediates, usage, anchors, self.material.revocations.as_deref())?;
        match &self.server {
            Some(host) => check_host(&leaf, host)?,
            None => self.note_expiry(&leaf, intermediates, anchors),
        }
        self.allowed.check(&leaf)?;
        Ok(leaf)
    }

    /// Checks that the other end holds the key of the certificate that was admitted.
    fn check_signature(
        &self,
        message: &[u8],
        signed: &DigitallySignedStruct,
        version: TlsVersion,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let is_tls13 = version == TlsVersion::Tls13;
        let key = self.verdict.get().and_then(|leaf| leaf.as_ref().ok()?.key().ok());
        // In TLS 1.2 a client signs the handshake's messages themselves, and not their hash.
        let message = if self.server.is_none() && !is_tls13 { sni::as_sent(message) } else { message.into() };
        if key.is_some_and(|key| signing::holds(key, signed, &message, is_tls13)) {
            Ok(HandshakeSignatureValid::assertion())
        } else {
            Err(CertificateError::BadSignature.into())
        }
    }
}

/// The methods that rustls's two verifier traits have in common.
macro_rules! signature_checks {
    () => {
        fn verify_tls12_signature(
            &self,
            message: &[u8],
            _: &CertificateDer<'_>,
            signed: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, rustls::Error> {
            self.check_signature(message, signed, TlsVersion::Tls12)
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            _: &CertificateDer<'_>,
            signed: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, rustls::Error> {
            self.check_signature(message, signed, TlsVersion::Tls13)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            signing::offered()
        }
    };
}

impl ServerCertVerifier for ChainVerifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        self.admit(leaf, intermediates).map(|()| ServerCertVerified::assertion())
    }

    signature_checks!();
}

impl ClientCertVerifier for ChainVerifier {
    fn offer_client_auth(&self) -> bool {
        self.material.anchors.is_some()
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &self.authorities
    }

    fn verify_client_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        self.admit(leaf, intermediates).map(|()| ClientCertVerified::assertion())
    }

    signature_checks!();
}

impl fmt::Debug for ChainVerifier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ChainVerifier").field("server", &self.server).finish_non_exhaustive()
    }
}

/// The verdict that a listener gives on the certificates that a client shows, leaf first and in DER.
/// `trusted` and `revoked` are what its CA file and its CRL file hold.
pub fn verify_client_chain(shown: &[Vec<u8>], trusted: &[u8], revoked: &[u8]) -> Result<(), Error> {
    let contents = |name: &str, bytes: &[u8]| [FileContents { path: name.into(), bytes: bytes.to_vec() }];
    let anchors = Anchors::parse(&contents("the CA file", trusted))?;
    let revocations = RevocationLists::parse(&contents("the CRL file", revoked))?;
    let (leaf, intermediates) =
        shown.split_first().ok_or_else(|| Error("no certificate was shown".into()))?;
    check_chain(&Certificate::parse(leaf)?, intermediates, KeyPurpose::Client, &anchors, Some(&revocations))
}

/// Checks that there is a valid path to an anchor, and that no presented certificate is revoked.
fn check_chain(
    leaf: &Certificate,
    intermediates: &[impl AsRef<[u8]>],
    usage: KeyPurpose,
    anchors: &Anchors,
    revocations: Option<&RevocationLists>,
) -> Result<(), Error> {
    let intermediates: Vec<_> =
        intermediates.iter().map(|der| Certificate::parse(der.as_ref())).collect::<Result<_, _>>()?;
    anchors.verify(leaf, &intermediates, usage)?;
    if let Some(revocations) = revocations {
        revocations.check(leaf)?;
        for intermediate in &intermediates {
            revocations.check(intermediate)?;
        }
    }
    Ok(())
}

pub fn check_host(leaf: &Certificate, host: &str) -> Result<(), Error> {
    require!(
        leaf.is_valid_for(host),
        "{leaf} is valid for {}, not {host}; reissue it with that in its subjectAltName",
        leaf.names
    );
    Ok(())
}
