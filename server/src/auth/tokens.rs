//! The kind of auth token that a login returns, as chosen by `--auth-token`.

use std::sync::Arc;

use retcd_config::{MemberConfig, TokenKind};

use super::jwt::Jwt;
use crate::Error;

#[derive(Clone)]
pub enum TokenProvider {
    /// No tokens are issued, so only a client certificate can identify a caller.
    None,
    /// Random tokens, which every member learns from the log.
    Simple,
    /// JSON Web Tokens, which any member with the key can verify.
    Signed(Arc<Jwt>),
}

impl TokenProvider {
    /// Reads the setting, and the key files if the tokens are signed.
    pub fn load(config: &MemberConfig) -> Result<TokenProvider, Error> {
        Ok(match config.token_kind().map_err(Error::refused)? {
            TokenKind::None => TokenProvider::None,
            TokenKind::Simple => TokenProvider::Simple,
            TokenKind::Jwt(settings) => {
                TokenProvider::Signed(Arc::new(Jwt::new(&settings).map_err(Error::refused)?))
            }
        })
    }
}
