//! The signatures by which each end of a handshake proves that it holds its key.

use std::sync::Arc;

use rustls::sign::{CertifiedKey, Signer, SigningKey, SingleCertAndKey};
use rustls::{DigitallySignedStruct, SignatureAlgorithm, SignatureScheme};

use crate::files::TlsIdentity;
use crate::keys::{Hash, KeyKind, PrivateKey, PublicKey, Scheme};

/// The supported schemes, each with its name in TLS, in order of preference.
const SCHEMES: [(SignatureScheme, Scheme); 10] = [
    (SignatureScheme::ECDSA_NISTP256_SHA256, Scheme::Ecdsa(Hash::Sha256)),
    (SignatureScheme::ECDSA_NISTP384_SHA384, Scheme::Ecdsa(Hash::Sha384)),
    (SignatureScheme::ECDSA_NISTP521_SHA512, Scheme::Ecdsa(Hash::Sha512)),
    (SignatureScheme::ED25519, Scheme::Ed25519),
    (SignatureScheme::RSA_PSS_SHA256, Scheme::RsaPss(Hash::Sha256)),
    (SignatureScheme::RSA_PSS_SHA384, Scheme::RsaPss(Hash::Sha384)),
    (SignatureScheme::RSA_PSS_SHA512, Scheme::RsaPss(Hash::Sha512)),
    (SignatureScheme::RSA_PKCS1_SHA256, Scheme::Rsa(Hash::Sha256)),
    (SignatureScheme::RSA_PKCS1_SHA384, Scheme::Rsa(Hash::Sha384)),
    (SignatureScheme::RSA_PKCS1_SHA512, Scheme::Rsa(Hash::Sha512)),
];

#[derive(Debug)]
struct OwnKey(Arc<PrivateKey>);

/// The key with the scheme that both ends support.
#[derive(Debug)]
struct NegotiatedSigner {
    key: Arc<PrivateKey>,
    named: SignatureScheme,
    scheme: Scheme,
}

pub fn offered() -> Vec<SignatureScheme> {
    SCHEMES.map(|(named, _)| named).to_vec()
}

/// Whether a handshake's signature is valid. TLS 1.3 ties each hash to one curve, and has only PSS for RSA.
pub fn holds(key: &PublicKey, signed: &DigitallySignedStruct, message: &[u8], is_tls13: bool) -> bool {
    SCHEMES.into_iter().any(|(named, scheme)| {
        let is_legal = !is_tls13 || (scheme.key_kind() == key.kind() && !matches!(scheme, Scheme::Rsa(_)));
        named == signed.scheme && is_legal && key.verify(scheme, message, signed.signature())
    })
}

/// The certificate and key in rustls's form. As in etcd, the certificate is presented whichever authorities
/// the other end names.
pub fn shown(identity: &TlsIdentity) -> Arc<SingleCertAndKey> {
    let chain = [&identity.leaf].into_iter().chain(&identity.intermediates);
    let key = Arc::new(OwnKey(Arc::clone(&identity.key)));
    Arc::new(CertifiedKey::new(chain.map(|link| link.der.clone().into()).collect(), key).into())
}

impl SigningKey for OwnKey {
    fn choose_scheme(&self, offered: &[SignatureScheme]) -> Option<Box<dyn Signer>> {
        let kind = self.0.public().kind();
        let (named, scheme) = SCHEMES
            .into_iter()
            .find(|(named, scheme)| scheme.key_kind() == kind && offered.contains(named))?;
        Some(Box::new(NegotiatedSigner { key: Arc::clone(&self.0), named, scheme }))
    }

    fn algorithm(&self) -> SignatureAlgorithm {
        match self.0.public().kind() {
            KeyKind::Rsa => SignatureAlgorithm::RSA,
            KeyKind::Ecdsa(_) => SignatureAlgorithm::ECDSA,
            KeyKind::Ed25519 => SignatureAlgorithm::ED25519,
        }
    }
}

impl Signer for NegotiatedSigner {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, rustls::Error> {
        let too_small = || format!("the key cannot sign with {:?}; use a larger one", self.named);
        self.key.sign(self.scheme, message).ok_or_else(|| rustls::Error::General(too_small()))
    }

    fn scheme(&self) -> SignatureScheme {
        self.named
    }
}
