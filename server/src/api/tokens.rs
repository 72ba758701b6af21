//! The kind of auth token that a login returns, as chosen by `--auth-token`.

use std::sync::Arc;

use retcd_config::{Config, TokenKind};
use retcd_jwt::Jwt;

use crate::Error;

#[derive(Clone)]
pub enum Tokens {
    /// No tokens are issued, so only a client certificate can identify a caller.
    None,
    /// Random tokens, which every member learns from the log.
    Simple,
    /// JSON Web Tokens, which any member with the key can verify.
    Signed(Arc<Jwt>),
}

impl Tokens {
    /// Reads the setting, and the key files if the tokens are signed.
    pub fn load(config: &Config) -> Result<Tokens, Error> {
        Ok(match config.token_kind().map_err(Error::refused)? {
            TokenKind::None => Tokens::None,
            TokenKind::Simple => Tokens::Simple,
            TokenKind::Jwt(settings) => {
                Tokens::Signed(Arc::new(Jwt::new(&settings).map_err(Error::refused)?))
            }
        })
    }
}
