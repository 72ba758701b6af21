//! Keys of every kind, also those too weak to be accepted. None of this shares code with the product.

use std::sync::Arc;

use aws_lc_rs::digest::{self, Digest};
use aws_lc_rs::encoding::{AsDer, Pkcs8V1Der};
use aws_lc_rs::rsa::KeySize;
use aws_lc_rs::signature::{self as lc, EcdsaKeyPair, Ed25519KeyPair, KeyPair, RsaKeyPair};
use rsa::pkcs1::EncodeRsaPrivateKey;
use rsa::pkcs8::{DecodePrivateKey, EncodePrivateKey, EncodePublicKey};
use rsa::sha2::{Sha256, Sha384, Sha512};

use super::der::{der, oid, pem, sequence};

#[derive(Clone, Copy, Debug)]
pub enum KeyKind {
    Rsa(usize),
    P256,
    P384,
    P521,
    Ed25519,
}

/// An Ed25519 key signs in its one way, whatever is asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signing {
    /// Only by an ECDSA key.
    Sha1,
    Sha256,
    Sha384,
    Sha512,
    /// With SHA-256, and only by an RSA key.
    Pss,
}

#[derive(Clone, Debug)]
pub enum Key {
    Rsa(Arc<rsa::PrivateKey>),
    Ecdsa(Arc<EcdsaKeyPair>, &'static digest::Algorithm),
    Ed25519(Arc<Ed25519KeyPair>),
}

impl Key {
    pub fn generate(kind: KeyKind) -> Key {
        let ecdsa = |curve, hash| Key::Ecdsa(EcdsaKeyPair::generate(curve).unwrap().into(), hash);
        match kind {
            // aws-lc generates keys much faster, but only the `rsa` crate can make small ones.
            KeyKind::Rsa(2048) => {
                let made: Pkcs8V1Der<'_> = RsaKeyPair::generate(KeySize::Rsa2048).unwrap().as_der().unwrap();
                Key::Rsa(rsa::PrivateKey::from_pkcs8_der(made.as_ref()).unwrap().into())
            }
            KeyKind::Rsa(bits) => {
                Key::Rsa(rsa::PrivateKey::new_unchecked(&mut getrandom::SysRng, bits).unwrap().into())
            }
            KeyKind::P256 => ecdsa(&lc::ECDSA_P256_SHA256_ASN1_SIGNING, &digest::SHA256),
            KeyKind::P384 => ecdsa(&lc::ECDSA_P384_SHA384_ASN1_SIGNING, &digest::SHA384),
            KeyKind::P521 => ecdsa(&lc::ECDSA_P521_SHA512_ASN1_SIGNING, &digest::SHA512),
            KeyKind::Ed25519 => Key::Ed25519(Ed25519KeyPair::generate().unwrap().into()),
        }
    }

    /// PKCS#1 for RSA and SEC1 for ECDSA, as kubeadm and cfssl write them.
    pub fn usual_pem(&self) -> String {
        match self {
            Key::Rsa(key) => pem("RSA PRIVATE KEY", key.to_pkcs1_der().unwrap().as_bytes()),
            Key::Ecdsa(key, _) => pem("EC PRIVATE KEY", key.private_key().as_der().unwrap().as_ref()),
            Key::Ed25519(_) => self.pkcs8_pem(),
        }
    }

    pub fn pkcs8_pem(&self) -> String {
        match self {
            Key::Rsa(key) => pem("PRIVATE KEY", key.to_pkcs8_der().unwrap().as_bytes()),
            Key::Ecdsa(key, _) => pem("PRIVATE KEY", key.to_pkcs8v1().unwrap().as_ref()),
            Key::Ed25519(key) => pem("PRIVATE KEY", key.to_pkcs8v1().unwrap().as_ref()),
        }
    }

    /// The public key in the form in which a certificate holds it.
    pub fn public_der(&self) -> Vec<u8> {
        match self {
            Key::Rsa(key) => key.as_public_key().to_public_key_der().unwrap().into_vec(),
            Key::Ecdsa(key, _) => key.public_key().as_der().unwrap().as_ref().to_vec(),
            Key::Ed25519(key) => key.public_key().as_der().unwrap().as_ref().to_vec(),
        }
    }

    pub fn sign(&self, signing: Signing, message: &[u8]) -> Vec<u8> {
        match (self, signing) {
            (Key::Rsa(key), Signing::Sha256) => key.pkcs1v15_sign::<Sha256>(message).unwrap(),
            (Key::Rsa(key), Signing::Sha384) => key.pkcs1v15_sign::<Sha384>(message).unwrap(),
            (Key::Rsa(key), Signing::Sha512) => key.pkcs1v15_sign::<Sha512>(message).unwrap(),
            (Key::Rsa(key), Signing::Pss) => key.pss_sign::<Sha256>(message).unwrap(),
            (Key::Ecdsa(key, own), Signing::Sha1 | Signing::Sha256 | Signing::Sha384 | Signing::Sha512) => {
                let hashes =
                    [&digest::SHA1_FOR_LEGACY_USE_ONLY, &digest::SHA256, &digest::SHA384, &digest::SHA512];
                // ECDSA reads a hash as a number, cut to the curve's length, so any can pass for the key's own.
                let hash = digest::digest(hashes[signing as usize], message);
                let mut number = vec![0; own.output_len().saturating_sub(hash.as_ref().len())];
                number.extend(hash.as_ref().iter().take(own.output_len()));
                key.sign_digest(&Digest::import_less_safe(&number, own).unwrap()).unwrap().as_ref().to_vec()
            }
            (Key::Ed25519(key), _) => key.sign(message).as_ref().to_vec(),
            _ => panic!("this key cannot sign with {signing:?}"),
        }
    }

    /// The algorithm identifier by which a certificate names such a signature.
    pub fn identifier(&self, signing: Signing) -> Vec<u8> {
        let null = der(5, &[]);
        let place = signing as usize;
        match self {
            Key::Rsa(_) if signing == Signing::Pss => {
                let sha256 = sequence(&[oid("2.16.840.1.101.3.4.2.1"), null]);
                let mask = sequence(&[oid("1.2.840.113549.1.1.8"), sha256.clone()]);
                let parameters = [der(0xa0, &sha256), der(0xa1, &mask), der(0xa2, &der(2, &[32]))];
                sequence(&[oid("1.2.840.113549.1.1.10"), sequence(&parameters)])
            }
            Key::Rsa(_) => sequence(&[oid(&format!("1.2.840.113549.1.1.{}", [5, 11, 12, 13][place])), null]),
            Key::Ecdsa(..) => {
                sequence(&[oid(&format!("1.2.840.10045.4.{}", ["1", "3.2", "3.3", "3.4"][place]))])
            }
            Key::Ed25519(_) => sequence(&[oid("1.3.101.112")]),
        }
    }
}
