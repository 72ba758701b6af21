//! Public keys: reading them from PEM or a certificate, and verifying signatures with them.

use std::ops::RangeInclusive;

use aws_lc_rs::signature::{self as lc, UnparsedPublicKey, VerificationAlgorithm};
use rsa::Pss;
use rsa::pkcs1::DecodeRsaPublicKey;
use rsa::sha2::Digest;
use x509_parser::num_bigint::BigUint;
use x509_parser::oid_registry as oids;
use x509_parser::prelude::{FromDer, SubjectPublicKeyInfo};
use x509_parser::public_key::RSAPublicKey;

use super::{Hash, KeyKind, Scheme, with_digest};

const RSA_BITS: RangeInclusive<u64> = 1024..=8192;
const AWS_LC_RSA_BITS_MIN: u64 = 2048;

#[derive(Clone, PartialEq, Eq)]
pub struct PublicKey {
    kind: KeyKind,
    /// The key as a certificate holds it: PKCS#1 for RSA, and otherwise a point.
    bytes: Vec<u8>,
}

impl PublicKey {
    pub fn kind(&self) -> KeyKind {
        self.kind
    }

    pub fn verify(&self, scheme: Scheme, message: &[u8], signature: &[u8]) -> bool {
        match self.algorithm(scheme) {
            Some(algorithm) => {
                UnparsedPublicKey::new(algorithm, &self.bytes).verify(message, signature).is_ok()
            }
            None => self.kind == KeyKind::Rsa && self.verify_rare_rsa(scheme, message, signature).is_some(),
        }
    }

    pub(crate) fn from_info(info: &SubjectPublicKeyInfo<'_>) -> Option<PublicKey> {
        let curve = || {
            let named = info.algorithm.parameters.as_ref()?.as_oid().ok()?;
            let curves = [oids::OID_EC_P256, oids::OID_NIST_EC_P384, oids::OID_NIST_EC_P521];
            [Hash::Sha256, Hash::Sha384, Hash::Sha512]
                .into_iter()
                .find(|it| *it.pick(curves.each_ref()) == named)
        };
        let kind = match &info.algorithm.algorithm {
            id if *id == oids::OID_PKCS1_RSAENCRYPTION => KeyKind::Rsa,
            id if *id == oids::OID_KEY_TYPE_EC_PUBLIC_KEY => KeyKind::Ecdsa(curve()?),
            id if *id == oids::OID_SIG_ED25519 => KeyKind::Ed25519,
            _ => return None,
        };
        PublicKey::new(kind, &info.subject_public_key.data)
    }

    /// Returns `None` for an RSA key that is malformed or of an unsupported size.
    pub(crate) fn new(kind: KeyKind, bytes: &[u8]) -> Option<PublicKey> {
        let key = PublicKey { kind, bytes: bytes.to_vec() };
        if kind == KeyKind::Rsa && !RSA_BITS.contains(&key.rsa_bits()?) {
            return None;
        }
        Some(key)
    }

    fn rsa_bits(&self) -> Option<u64> {
        Some(BigUint::from_bytes_be(RSAPublicKey::from_der(&self.bytes).ok()?.1.modulus).bits())
    }

    /// AWS-LC's algorithm for this key and scheme, if it has one.
    fn algorithm(&self, scheme: Scheme) -> Option<&'static dyn VerificationAlgorithm> {
        Some(match (self.kind, scheme) {
            (KeyKind::Rsa, _) if self.rsa_bits()? < AWS_LC_RSA_BITS_MIN => return None,
            (KeyKind::Rsa, Scheme::Rsa(hash)) => hash.pick([
                &lc::RSA_PKCS1_2048_8192_SHA256,
                &lc::RSA_PKCS1_2048_8192_SHA384,
                &lc::RSA_PKCS1_2048_8192_SHA512,
            ]),
            (KeyKind::Rsa, Scheme::RsaPss(hash)) => hash.pick([
                &lc::RSA_PSS_2048_8192_SHA256,
                &lc::RSA_PSS_2048_8192_SHA384,
                &lc::RSA_PSS_2048_8192_SHA512,
            ]),
            (KeyKind::Ecdsa(curve), Scheme::Ecdsa(hash)) => hash.pick(curve.pick([
                [&lc::ECDSA_P256_SHA256_ASN1, &lc::ECDSA_P256_SHA384_ASN1, &lc::ECDSA_P256_SHA512_ASN1],
                [&lc::ECDSA_P384_SHA256_ASN1, &lc::ECDSA_P384_SHA384_ASN1, &lc::ECDSA_P384_SHA512_ASN1],
                [&lc::ECDSA_P521_SHA256_ASN1, &lc::ECDSA_P521_SHA384_ASN1, &lc::ECDSA_P521_SHA512_ASN1],
            ])),
            (KeyKind::Ecdsa(curve), Scheme::EcdsaFixed(hash)) if curve == hash => hash.pick([
                &lc::ECDSA_P256_SHA256_FIXED,
                &lc::ECDSA_P384_SHA384_FIXED,
                &lc::ECDSA_P521_SHA512_FIXED,
            ]),
            (KeyKind::Ed25519, Scheme::Ed25519) => &lc::ED25519,
            _ => return None,
        })
    }

    /// Verifies with the `rsa` crate what AWS-LC does not: small keys, and PSS with any salt. `Some` means
    /// valid.
    fn verify_rare_rsa(&self, scheme: Scheme, message: &[u8], signature: &[u8]) -> Option<()> {
        let key = rsa::PublicKey::from_pkcs1_der(&self.bytes).ok()?;
        let verdict = match scheme {
            Scheme::Rsa(hash) => with_digest!(hash, D => key.pkcs1v15_verify::<D>(message, signature)),
            Scheme::RsaPss(hash) => with_digest!(hash, D => key.pss_verify::<D>(message, signature)),
            Scheme::RsaPssAnySalt(hash) => with_digest!(hash, D => {
                key.verify(Pss::<D> { salt_len: None, ..Pss::new() }, &D::digest(message), signature)
            }),
            _ => return None,
        };
        verdict.ok()
    }
}
