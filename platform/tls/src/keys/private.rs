//! Private keys: reading them from PEM, and signing with them.

use std::fmt;

use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{self as lc, EcdsaKeyPair, Ed25519KeyPair, KeyPair, RsaEncoding, RsaKeyPair};
use rsa::pkcs1::{DecodeRsaPrivateKey, EncodeRsaPublicKey};
use rsa::pkcs8::DecodePrivateKey;

use super::{Hash, KeyKind, PublicKey, Scheme, with_digest};
use crate::encoding::pem_blocks;

pub struct PrivateKey {
    secret: Secret,
    public: PublicKey,
}

enum Secret {
    Rsa(RsaKeyPair),
    /// An RSA key of fewer than 2048 bits. Go accepts those but AWS-LC refuses them, so they are handled by a
    /// second library, the `rsa` crate.
    SmallRsa(Box<rsa::PrivateKey>),
    Ecdsa(EcdsaKeyPair),
    Ed25519(Ed25519KeyPair),
}

impl PrivateKey {
    /// Reads a key in PKCS#1, PKCS#8 or SEC1 form, without a passphrase. As in Go, the label need not say
    /// which.
    pub fn from_pem(text: &[u8]) -> Option<PrivateKey> {
        let block =
            pem_blocks(text).into_iter().flatten().find(|block| block.tag().ends_with("PRIVATE KEY"))?;
        let der = block.contents();
        rsa(der).or_else(|| ecdsa(der)).or_else(|| ed25519(der)).or_else(|| small_rsa(der))
    }

    pub fn public(&self) -> &PublicKey {
        &self.public
    }

    /// Signs the message. Returns `None` if the scheme does not suit this key.
    pub fn sign(&self, scheme: Scheme, message: &[u8]) -> Option<Vec<u8>> {
        if scheme.key_kind() != self.public.kind() {
            return None;
        }
        let random = SystemRandom::new();
        let sign_rsa = |key: &RsaKeyPair, padding: &'static dyn RsaEncoding| {
            let mut signature = vec![0; key.public_modulus_len()];
            key.sign(padding, &random, message, &mut signature).ok().map(|()| signature)
        };
        let sign_ecdsa = |key: &EcdsaKeyPair| Some(key.sign(&random, message).ok()?.as_ref().to_vec());
        match (&self.secret, scheme) {
            (Secret::Rsa(key), Scheme::Rsa(hash)) => sign_rsa(
                key,
                hash.pick([&lc::RSA_PKCS1_SHA256, &lc::RSA_PKCS1_SHA384, &lc::RSA_PKCS1_SHA512]),
            ),
            (Secret::Rsa(key), Scheme::RsaPss(hash) | Scheme::RsaPssAnySalt(hash)) => {
                sign_rsa(key, hash.pick([&lc::RSA_PSS_SHA256, &lc::RSA_PSS_SHA384, &lc::RSA_PSS_SHA512]))
            }
            (Secret::SmallRsa(key), Scheme::Rsa(hash)) => {
                with_digest!(hash, D => key.pkcs1v15_sign::<D>(message).ok())
            }
            (Secret::SmallRsa(key), Scheme::RsaPss(hash) | Scheme::RsaPssAnySalt(hash)) => {
                with_digest!(hash, D => key.pss_sign::<D>(message).ok())
            }
            (Secret::Ecdsa(key), Scheme::Ecdsa(_)) => sign_ecdsa(key),
            (Secret::Ecdsa(key), Scheme::EcdsaFixed(hash)) => {
                let fixed = hash.pick([
                    &lc::ECDSA_P256_SHA256_FIXED_SIGNING,
                    &lc::ECDSA_P384_SHA384_FIXED_SIGNING,
                    &lc::ECDSA_P521_SHA512_FIXED_SIGNING,
                ]);
                sign_ecdsa(&key.with_algorithm(fixed).ok()?)
            }
            (Secret::Ed25519(key), Scheme::Ed25519) => Some(key.try_sign(message).ok()?.as_ref().to_vec()),
            _ => None,
        }
    }
}

impl fmt::Debug for PrivateKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PrivateKey").field("kind", &self.public.kind()).finish_non_exhaustive()
    }
}

fn rsa(der: &[u8]) -> Option<PrivateKey> {
    let key = RsaKeyPair::from_der(der).or_else(|_| RsaKeyPair::from_pkcs8(der)).ok()?;
    Some(PrivateKey {
        public: PublicKey::new(KeyKind::Rsa, key.public_key().as_ref())?,
        secret: Secret::Rsa(key),
    })
}

/// Reads an RSA key that AWS-LC has refused.
fn small_rsa(der: &[u8]) -> Option<PrivateKey> {
    let key =
        rsa::PrivateKey::from_pkcs1_der(der).ok().or_else(|| rsa::PrivateKey::from_pkcs8_der(der).ok())?;
    let public = PublicKey::new(KeyKind::Rsa, key.as_public_key().to_pkcs1_der().ok()?.as_bytes())?;
    Some(PrivateKey { public, secret: Secret::SmallRsa(Box::new(key)) })
}

fn ecdsa(der: &[u8]) -> Option<PrivateKey> {
    let curves = [
        (Hash::Sha256, &lc::ECDSA_P256_SHA256_ASN1_SIGNING),
        (Hash::Sha384, &lc::ECDSA_P384_SHA384_ASN1_SIGNING),
        (Hash::Sha512, &lc::ECDSA_P521_SHA512_ASN1_SIGNING),
    ];
    curves.into_iter().find_map(|(hash, algorithm)| {
        let key = EcdsaKeyPair::from_private_key_der(algorithm, der).ok()?;
        let public = PublicKey::new(KeyKind::Ecdsa(hash), key.public_key().as_ref())?;
        Some(PrivateKey { public, secret: Secret::Ecdsa(key) })
    })
}

fn ed25519(der: &[u8]) -> Option<PrivateKey> {
    let key = Ed25519KeyPair::from_pkcs8_maybe_unchecked(der).ok()?;
    let public = PublicKey::new(KeyKind::Ed25519, key.public_key().as_ref())?;
    Some(PrivateKey { public, secret: Secret::Ed25519(key) })
}
