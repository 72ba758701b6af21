//! The signing methods of RFC 7518 and RFC 8037, by the names that `sign-method` takes.

use aws_lc_rs::hmac;
use retcd_tls::keys::{Hash, Scheme};

#[derive(Clone, Copy)]
pub enum SigningMethod {
    Secret(hmac::Algorithm),
    Pair(Scheme),
}

impl SigningMethod {
    pub fn named(name: &str) -> Result<SigningMethod, String> {
        let unknown = || {
            format!(
                "unknown sign-method {name:?} in --auth-token; use EdDSA, or one of RS, PS, ES and HS with 256, 384 or 512"
            )
        };
        let (family, hash) = match name.split_at_checked(2) {
            Some(("Ed", "DSA")) => return Ok(SigningMethod::Pair(Scheme::Ed25519)),
            Some((family, "256")) => (family, Hash::Sha256),
            Some((family, "384")) => (family, Hash::Sha384),
            Some((family, "512")) => (family, Hash::Sha512),
            _ => return Err(unknown()),
        };
        Ok(match family {
            "HS" => {
                SigningMethod::Secret(hash.pick([hmac::HMAC_SHA256, hmac::HMAC_SHA384, hmac::HMAC_SHA512]))
            }
            "RS" => SigningMethod::Pair(Scheme::Rsa(hash)),
            // etcd 3.4 signs with the longest salt that fits.
            "PS" => SigningMethod::Pair(Scheme::RsaPssAnySalt(hash)),
            "ES" => SigningMethod::Pair(Scheme::EcdsaFixed(hash)),
            _ => return Err(unknown()),
        })
    }
}
