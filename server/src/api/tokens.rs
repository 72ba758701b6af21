//! The kind of token that a login earns.

use std::sync::Arc;

use retcd_config::{Config, TokenKind};
use retcd_jwt::Jwt;

use crate::Error;

#[derive(Clone)]
pub enum Tokens {
    /// Only a certificate can say who is calling.
    None,
    /// Random, and known to every member from the log.
    Simple,
    Signed(Arc<Jwt>),
}

impl Tokens {
    /// Reads the keys, if there are any.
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
