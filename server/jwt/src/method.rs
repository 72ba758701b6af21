//! The signatures of RFC 7518 and RFC 8037.

use openssl::bn::BigNum;
use openssl::ecdsa::EcdsaSig;
use openssl::error::ErrorStack;
use openssl::hash::MessageDigest;
use openssl::nid::Nid;
use openssl::pkey::{Id, PKey, Private, Public};
use openssl::rsa::Padding;
use openssl::sign::{RsaPssSaltlen, Signer, Verifier};

use crate::keys::Keys;

/// When verifying, OpenSSL takes this to mean whatever length the signer chose.
const ANY_SALT: RsaPssSaltlen = RsaPssSaltlen::MAXIMUM_LENGTH;

pub struct Method {
    pub name: String,
    pub scheme: Scheme,
    digest: MessageDigest,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scheme {
    Hmac,
    Rsa,
    RsaPss,
    /// A signature is two numbers of this many bytes.
    Ecdsa(Nid, usize),
    Ed25519,
}

impl Method {
    pub fn named(name: &str) -> Result<Method, String> {
        let unknown = || {
            format!(
                "unknown sign-method {name:?} in --auth-token; use EdDSA, or one of RS, PS, ES and HS with 256, 384 or 512"
            )
        };
        let (family, bits) = name.split_at_checked(2).ok_or_else(unknown)?;
        let (digest, ecdsa) = match bits {
            _ if name == "EdDSA" => {
                return Ok(Method {
                    name: name.into(),
                    scheme: Scheme::Ed25519,
                    digest: MessageDigest::null(),
                });
            }
            "256" => (MessageDigest::sha256(), Scheme::Ecdsa(Nid::X9_62_PRIME256V1, 32)),
            "384" => (MessageDigest::sha384(), Scheme::Ecdsa(Nid::SECP384R1, 48)),
            "512" => (MessageDigest::sha512(), Scheme::Ecdsa(Nid::SECP521R1, 66)),
            _ => return Err(unknown()),
        };
        let scheme = match family {
            "HS" => Scheme::Hmac,
            "RS" => Scheme::Rsa,
            "PS" => Scheme::RsaPss,
            "ES" => ecdsa,
            _ => return Err(unknown()),
        };
        Ok(Method { name: name.into(), scheme, digest })
    }

    pub fn check_key(&self, key: &PKey<Public>) -> Result<(), String> {
        let (fits, kind) = match self.scheme {
            Scheme::Ecdsa(curve, _) => {
                let fits = key.ec_key().is_ok_and(|key| key.group().curve_name() == Some(curve));
                (fits, format!("an ECDSA key on {}", curve.short_name().unwrap_or_default()))
            }
            Scheme::Ed25519 => (key.id() == Id::ED25519, "an Ed25519 key".into()),
            _ => (key.id() == Id::RSA && key.bits() >= 1024, "an RSA key of at least 1024 bits".into()),
        };
        if fits {
            Ok(())
        } else {
            Err(format!("--auth-token with sign-method={} needs {kind}; change one of the two", self.name))
        }
    }

    pub fn sign(&self, key: &PKey<Private>, message: &[u8]) -> Result<Vec<u8>, ErrorStack> {
        let mut signer = match self.scheme {
            Scheme::Ed25519 => Signer::new_without_digest(key)?,
            _ => Signer::new(self.digest, key)?,
        };
        if self.scheme == Scheme::RsaPss {
            signer.set_rsa_padding(Padding::PKCS1_PSS)?;
            signer.set_rsa_pss_saltlen(RsaPssSaltlen::DIGEST_LENGTH)?;
        }
        let signature = signer.sign_oneshot_to_vec(message)?;
        let Scheme::Ecdsa(_, bytes) = self.scheme else { return Ok(signature) };
        let numbers = EcdsaSig::from_der(&signature)?;
        Ok([numbers.r().to_vec_padded(bytes as i32)?, numbers.s().to_vec_padded(bytes as i32)?].concat())
    }

    pub fn verify(&self, keys: &Keys, message: &[u8], signature: &[u8]) -> bool {
        let is_same = |own: Vec<u8>| own.len() == signature.len() && openssl::memcmp::eq(&own, signature);
        match keys {
            Keys::Secret(secret) => self.sign(secret, message).is_ok_and(is_same),
            Keys::Pair(public, _) => self.verify_with(public, message, signature).unwrap_or(false),
        }
    }

    fn verify_with(&self, key: &PKey<Public>, message: &[u8], signature: &[u8]) -> Result<bool, ErrorStack> {
        let mut verifier = match self.scheme {
            Scheme::Ed25519 => Verifier::new_without_digest(key)?,
            _ => Verifier::new(self.digest, key)?,
        };
        if self.scheme == Scheme::RsaPss {
            verifier.set_rsa_padding(Padding::PKCS1_PSS)?;
            verifier.set_rsa_pss_saltlen(ANY_SALT)?;
        }
        match self.scheme {
            Scheme::Ecdsa(_, bytes) if signature.len() != 2 * bytes => Ok(false),
            Scheme::Ecdsa(_, bytes) => {
                let (r, s) =
                    (BigNum::from_slice(&signature[..bytes])?, BigNum::from_slice(&signature[bytes..])?);
                verifier.verify_oneshot(&EcdsaSig::from_private_components(r, s)?.to_der()?, message)
            }
            _ => verifier.verify_oneshot(signature, message),
        }
    }
}
