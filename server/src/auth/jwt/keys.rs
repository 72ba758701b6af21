//! Loads the keys that `--auth-token` names, and signs and verifies with them. A key that does not fit the
//! signing method is refused when it is loaded.

use std::path::Path;

use aws_lc_rs::hmac;
use retcd_config::JwtSettings;
use retcd_tls::keys::{KeyKind, PrivateKey, PublicKey, Scheme};

use super::method::SigningMethod;

pub enum SigningKeys {
    Secret(Box<hmac::Key>),
    /// Without the private key, tokens are accepted and none are issued.
    Pair(Scheme, PublicKey, Option<PrivateKey>),
}

impl SigningKeys {
    pub fn load(settings: &JwtSettings) -> Result<SigningKeys, String> {
        match SigningMethod::named(&settings.sign_method)? {
            SigningMethod::Secret(algorithm) => SigningKeys::load_secret(settings, algorithm),
            SigningMethod::Pair(scheme) => SigningKeys::load_pair(settings, scheme),
        }
    }

    fn load_secret(settings: &JwtSettings, algorithm: hmac::Algorithm) -> Result<SigningKeys, String> {
        let file = settings.private_key.as_deref().ok_or_else(|| needs(settings, "priv-key"))?;
        let parse = |bytes: &[u8]| (!bytes.is_empty()).then(|| hmac::Key::new(algorithm, bytes));
        let secret = read(file, "secret", parse)?;
        Ok(SigningKeys::Secret(Box::new(secret)))
    }

    fn load_pair(settings: &JwtSettings, scheme: Scheme) -> Result<SigningKeys, String> {
        let wanted = match scheme.key_kind() {
            KeyKind::Rsa => "an RSA key of 1024 to 8192 bits",
            KeyKind::Ecdsa(hash) => {
                hash.pick(["an ECDSA key on P-256", "an ECDSA key on P-384", "an ECDSA key on P-521"])
            }
            KeyKind::Ed25519 => "an Ed25519 key",
        };
        let mut private = None;
        if let Some(file) = settings.private_key.as_deref() {
            let what = format!("unencrypted private key in PEM form that is {wanted}");
            private = Some(read(file, &what, PrivateKey::from_pem)?);
        }
        let mut given = None;
        if let Some(file) = settings.public_key.as_deref() {
            let what = format!("public key or certificate in PEM form with {wanted}");
            given = Some(read(file, &what, PublicKey::from_pem)?);
        }
        let derived = private.as_ref().map(PrivateKey::public);
        let public = given.or(derived.cloned()).ok_or_else(|| needs(settings, "priv-key or pub-key"))?;
        if derived.is_some_and(|derived| *derived != public) {
            return Err(
                "the pub-key and priv-key of --auth-token do not match; priv-key alone is enough".into()
            );
        }
        if public.kind() != scheme.key_kind() {
            return Err(needs(settings, &format!("{wanted}; change one of the two")));
        }
        Ok(SigningKeys::Pair(scheme, public, private))
    }

    pub fn sign(&self, message: &[u8]) -> Result<Vec<u8>, &'static str> {
        match self {
            SigningKeys::Secret(secret) => Ok(hmac::sign(secret, message).as_ref().to_vec()),
            SigningKeys::Pair(_, _, None) => Err("auth: token signing attempted with verify-only key"),
            SigningKeys::Pair(scheme, _, Some(private)) => private
                .sign(*scheme, message)
                .ok_or("cannot sign a token: the key is too small for its sign-method; use a larger one"),
        }
    }

    pub fn verify(&self, message: &[u8], signature: &[u8]) -> bool {
        match self {
            SigningKeys::Secret(secret) => hmac::verify(secret, message, signature).is_ok(),
            SigningKeys::Pair(scheme, public, _) => public.verify(*scheme, message, signature),
        }
    }
}

/// The error for a signing method that lacks `what`.
fn needs(settings: &JwtSettings, what: &str) -> String {
    format!("--auth-token with sign-method={} needs {what}", settings.sign_method)
}

/// Reads and parses a key file. `what` names the expected content, for the error.
fn read<T>(file: &Path, what: &str, parse: impl Fn(&[u8]) -> Option<T>) -> Result<T, String> {
    let path = file.display();
    let bytes = std::fs::read(file).map_err(|cause| {
        format!("--auth-token: cannot read {path}: {cause}; check the path and its owner")
    })?;
    parse(&bytes).ok_or_else(|| format!("--auth-token: {path} holds no {what}; check the path"))
}
