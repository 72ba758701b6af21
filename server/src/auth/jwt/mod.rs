//! JSON web tokens with etcd's claims, so that etcd and retcd accept each other's tokens.
//!
//! [`Jwt`] signs and verifies with the method and keys that `--auth-token` names. It caches the claims of
//! verified tokens, and checks at every use whether a token has expired.

mod cache;
mod keys;
mod method;

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
use parking_lot::RwLock;
use retcd_config::JwtSettings;
use serde_json::{Value, json};

use self::cache::TokenCache;
use self::keys::SigningKeys;

/// Issues and verifies tokens.
pub struct Jwt {
    method: String,
    keys: SigningKeys,
    ttl: Duration,
    verified: RwLock<TokenCache>,
}

/// The user to whom a token was issued.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TokenHolder {
    pub name: Arc<str>,
    /// The auth revision at which the token was issued. Any later change to users or roles outdates the
    /// token.
    pub auth_revision: u64,
}

#[derive(Clone)]
struct Claims {
    holder: TokenHolder,
    valid_unix_secs: Range<u64>,
}

impl Jwt {
    /// Reads the keys. The error names the cause and the next step.
    pub fn new(settings: &JwtSettings) -> Result<Jwt, String> {
        Ok(Jwt {
            keys: SigningKeys::load(settings)?,
            method: settings.sign_method.clone(),
            ttl: settings.ttl,
            verified: RwLock::default(),
        })
    }

    /// Signs a token for a user. With RSA this takes a millisecond or more.
    pub fn issue(&self, name: &str, auth_revision: u64, now: SystemTime) -> Result<String, String> {
        let header = json!({"alg": self.method, "typ": "JWT"});
        let claims = json!({"exp": unix_secs(now + self.ttl), "revision": auth_revision, "username": name});
        let signed = [header, claims].map(|part| BASE64.encode(part.to_string())).join(".");
        let signature = self.keys.sign(signed.as_bytes())?;
        Ok(format!("{signed}.{}", BASE64.encode(signature)))
    }

    /// Returns the user of a token that is valid at `now`. Only a token's first use costs a check of its
    /// signature.
    pub fn holder(&self, token: &str, now: SystemTime) -> Option<TokenHolder> {
        let cached = self.verified.read().get(token).cloned();
        let claims = match cached {
            Some(claims) => claims,
            None => {
                let claims = self.verify(token)?;
                self.verified.write().insert(token, claims.clone(), unix_secs(now));
                claims
            }
        };
        claims.valid_unix_secs.contains(&unix_secs(now)).then_some(claims.holder)
    }

    fn verify(&self, token: &str) -> Option<Claims> {
        let (signed, signature) = token.rsplit_once('.')?;
        // The signature is checked by the configured method, never by the one that the token names. Nothing
        // in the token is parsed before its signature has been verified.
        if !self.keys.verify(signed.as_bytes(), &BASE64.decode(signature).ok()?) {
            return None;
        }
        let parse = |part| serde_json::from_slice::<Value>(&BASE64.decode(part).ok()?).ok();
        let (header, claims) = signed.split_once('.')?;
        let header = parse(header)?;
        if header["alg"] != *self.method {
            return None;
        }
        let claims = parse(claims)?;
        let number = |value: &Value| value.as_u64().or_else(|| Some(value.as_f64()? as u64));
        let time = |name, unbounded| claims.get(name).map_or(Some(unbounded), number);
        Some(Claims {
            holder: TokenHolder {
                name: claims["username"].as_str()?.into(),
                auth_revision: number(&claims["revision"])?,
            },
            valid_unix_secs: time("nbf", 0)?..time("exp", u64::MAX)?,
        })
    }
}

fn unix_secs(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs()
}

#[test]
fn a_token_names_its_holder_until_it_expires() {
    let secret = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&secret, "long and random").unwrap();
    let ttl = std::time::Duration::from_secs(60);
    let now = SystemTime::now();
    let settings = JwtSettings {
        sign_method: "HS256".into(),
        public_key: None,
        private_key: Some(secret.path().into()),
        ttl,
    };
    let jwt = Jwt::new(&settings).unwrap();
    let token = jwt.issue("root", 7, now).unwrap();
    assert_eq!(jwt.holder(&token, now).map(|holder| holder.auth_revision), Some(7));
    assert_eq!(jwt.holder(&token, now + ttl), None);
}
