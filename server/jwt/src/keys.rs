//! The keys that `--auth-token` names.

use std::path::Path;

use openssl::pkey::{PKey, Private, Public};
use openssl::rsa::Rsa;
use openssl::x509::X509;
use retcd_config::JwtSettings;

use crate::method::{Method, Scheme};

pub enum Keys {
    Secret(PKey<Private>),
    /// Without the private key, tokens are accepted and none are issued.
    Pair(PKey<Public>, Option<PKey<Private>>),
}

impl Keys {
    pub fn load(settings: &JwtSettings, method: &Method) -> Result<Keys, String> {
        let missing = |options| format!("--auth-token with sign-method={} needs {options}", method.name);
        let (public_file, private_file) = (settings.public_key.as_deref(), settings.private_key.as_deref());
        if method.scheme == Scheme::Hmac {
            let secret = |bytes: &[u8]| {
                Some(bytes).filter(|bytes| !bytes.is_empty()).and_then(|bytes| PKey::hmac(bytes).ok())
            };
            return read(private_file.ok_or_else(|| missing("priv-key"))?, "secret", secret)
                .map(Keys::Secret);
        }
        let private = private_file
            .map(|file| read(file, "unencrypted private key in PEM form", retcd_tls::private_key))
            .transpose()?;
        let given = public_file
            .map(|file| read(file, "public key or certificate in PEM form", public_key))
            .transpose()?;
        let derived = || PKey::public_key_from_der(&private.as_ref()?.public_key_to_der().ok()?).ok();
        let public = given.or_else(derived).ok_or_else(|| missing("priv-key or pub-key"))?;
        if private.as_ref().is_some_and(|private| !public.public_eq(private)) {
            return Err(
                "the pub-key and priv-key of --auth-token do not match; priv-key alone is enough".into()
            );
        }
        method.check_key(&public).map(|()| Keys::Pair(public, private))
    }

    pub fn signing(&self) -> Option<&PKey<Private>> {
        match self {
            Keys::Secret(secret) => Some(secret),
            Keys::Pair(_, private) => private.as_ref(),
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

/// OpenSSL would ask on the terminal for the passphrase of a private key that is given here by mistake.
fn public_key(pem: &[u8]) -> Option<PKey<Public>> {
    if pem.windows(9).any(|word| word == b"ENCRYPTED") {
        return None;
    }
    let pkcs1 = |_| PKey::from_rsa(Rsa::public_key_from_pem_pkcs1(pem)?);
    PKey::public_key_from_pem(pem).or_else(pkcs1).or_else(|_| X509::from_pem(pem)?.public_key()).ok()
}
