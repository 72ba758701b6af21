//! Parses `--auth-token`, which is a kind of token followed by options, as in
//! `jwt,sign-method=RS256,ttl=10m`.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use crate::validate::require;
use crate::{MemberConfig, parse_duration};

const JWT_OPTIONS: [&str; 4] = ["sign-method", "pub-key", "priv-key", "ttl"];
const JWT_TTL: Duration = Duration::from_secs(300);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TokenKind {
    /// Nobody can log in with a password.
    None,
    Simple,
    Jwt(JwtSettings),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct JwtSettings {
    pub sign_method: String,
    pub public_key: Option<PathBuf>,
    pub private_key: Option<PathBuf>,
    pub ttl: Duration,
}

impl MemberConfig {
    pub fn token_kind(&self) -> Result<TokenKind, String> {
        let (kind, options) = self.token_options()?;
        let option = |name| options.get(name).copied().filter(|value| !value.is_empty());
        match kind {
            "" => Ok(TokenKind::None),
            "simple" => Ok(TokenKind::Simple),
            "jwt" => Ok(TokenKind::Jwt(JwtSettings {
                sign_method: option("sign-method")
                    .ok_or("--auth-token=jwt needs a sign-method, such as RS256")?
                    .into(),
                public_key: option("pub-key").map(PathBuf::from),
                private_key: option("priv-key").map(PathBuf::from),
                ttl: option("ttl")
                    .map_or(Ok(JWT_TTL), parse_duration)
                    .map_err(|cause| format!("the ttl of --auth-token: {cause}"))?,
            })),
            _ => Err("--auth-token must be simple or jwt, then any options as ,NAME=VALUE".into()),
        }
    }

    pub(crate) fn advise_on_tokens(&self, warnings: &mut Vec<String>) {
        let Ok((kind, options)) = self.token_options() else { return };
        let unknown = options.into_keys().filter(|name| kind != "jwt" || !JWT_OPTIONS.contains(name));
        warnings.extend(unknown.map(|name| format!("the option {name:?} of --auth-token has no effect")));
        if kind != "simple" && self.given("auth-token-ttl") {
            warnings
                .push("--auth-token-ttl has no effect but on simple tokens; a JWT has the option ttl".into());
        }
    }

    fn token_options(&self) -> Result<(&str, BTreeMap<&str, &str>), String> {
        let mut parts = self.auth_token.split(',');
        let mut options = BTreeMap::new();
        let kind = parts.next().unwrap_or_default();
        for part in parts {
            let (name, value) =
                part.split_once('=').ok_or("each option of --auth-token is written ,NAME=VALUE")?;
            let earlier = options.insert(name, value);
            require!(earlier.is_none(), "--auth-token has the option {name:?} twice; keep one");
        }
        Ok((kind, options))
    }
}
