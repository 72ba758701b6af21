//! The keys that `--auth-token` names.

use std::path::Path;

use aws_lc_rs::hmac;
use retcd_config::JwtSettings;
use retcd_tls::keys::{KeyKind, PrivateKey, PublicKey, Scheme};

use crate::method::Method;

pub enum Keys {
    Secret(Box<hmac::Key>),
    /// Without the private key, tokens are accepted and none are issued.
    Pair(Scheme, PublicKey, Option<PrivateKey>),
}

impl Keys {
    pub fn load(settings: &JwtSettings) -> Result<Keys, String> {
        let needs =
            |what: &str| format!("--auth-token with sign-method={} needs {what}", settings.sign_method);
        let (public_file, private_file) = (settings.public_key.as_deref(), settings.private_key.as_deref());
        let scheme = match Method::named(&settings.sign_method)? {
            Method::Pair(scheme) => scheme,
            Method::Secret(algorithm) => {
                let secret =
                    |bytes: &[u8]| (!bytes.is_empty()).then(|| hmac::Key::new(algorithm, bytes).into());
                return read(private_file.ok_or_else(|| needs("priv-key"))?, "secret", secret)
                    .map(Keys::Secret);
            }
        };
        let wanted = match scheme.key_kind() {
            KeyKind::Rsa => "an RSA key of 1024 to 8192 bits",
            KeyKind::Ecdsa(hash) => {
                hash.pick(["an ECDSA key on P-256", "an ECDSA key on P-384", "an ECDSA key on P-521"])
            }
            KeyKind::Ed25519 => "an Ed25519 key",
        };
        let private = private_file
            .map(|file| {
                read(
                    file,
                    &format!("unencrypted private key in PEM form that is {wanted}"),
                    PrivateKey::from_pem,
                )
            })
            .transpose()?;
        let given = public_file
            .map(|file| {
                read(
                    file,
                    &format!("public key or certificate in PEM form with {wanted}"),
                    PublicKey::from_pem,
                )
            })
            .transpose()?;
        let derived = private.as_ref().map(PrivateKey::public);
        let public = given.or(derived.cloned()).ok_or_else(|| needs("priv-key or pub-key"))?;
        if derived.is_some_and(|derived| *derived != public) {
            return Err(
                "the pub-key and priv-key of --auth-token do not match; priv-key alone is enough".into()
            );
        }
        if public.kind() != scheme.key_kind() {
            return Err(needs(&format!("{wanted}; change one of the two")));
        }
        Ok(Keys::Pair(scheme, public, private))
    }

    pub fn sign(&self, message: &[u8]) -> Result<Vec<u8>, &'static str> {
        match self {
            Keys::Secret(secret) => Ok(hmac::sign(secret, message).as_ref().to_vec()),
            Keys::Pair(_, _, None) => Err("auth: token signing attempted with verify-only key"),
            Keys::Pair(scheme, _, Some(private)) => private
                .sign(*scheme, message)
                .ok_or("cannot sign a token: the key is too small for its sign-method; use a larger one"),
        }
    }

    pub fn verify(&self, message: &[u8], signature: &[u8]) -> bool {
        match self {
            Keys::Secret(secret) => hmac::verify(secret, message, signature).is_ok(),
            Keys::Pair(scheme, public, _) => public.verify(*scheme, message, signature),
        }
    }
}

fn read<T>(file: &Path, what: &str, parse: impl Fn(&[u8]) -> Option<T>) -> Result<T, String> {
    let path = file.display();
    let bytes = std::fs::read(file).map_err(|cause| {
        format!("--auth-token: cannot read {path}: {cause}; check the path and its owner")
    })?;
    parse(&bytes).ok_or_else(|| format!("--auth-token: {path} holds no {what}; check the path"))
}
