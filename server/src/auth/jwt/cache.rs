//! A cache of the tokens whose signatures have been checked, so that each is checked only once. Its size is
//! bounded, and expired tokens are evicted first.

use std::collections::HashMap;

use super::Claims;

/// The total length of the cached tokens. It allows about 8,000 tokens that are signed with RSA-2048.
const TOKEN_BYTES_MAX: usize = 4 << 20;

#[derive(Default)]
pub struct TokenCache {
    claims: HashMap<Box<str>, Claims>,
    token_bytes: usize,
}

impl TokenCache {
    pub fn get(&self, token: &str) -> Option<&Claims> {
        self.claims.get(token)
    }

    pub fn insert(&mut self, token: &str, claims: Claims, now_unix_secs: u64) {
        if self.token_bytes + token.len() > TOKEN_BYTES_MAX {
            self.evict(now_unix_secs);
        }
        if self.claims.insert(token.into(), claims).is_none() {
            self.token_bytes += token.len();
        }
    }

    /// Drops the expired tokens, and others until the cache is half full, so that evictions are rare. The
    /// map's arbitrary order decides which live tokens stay.
    fn evict(&mut self, now_unix_secs: u64) {
        let mut kept_bytes = 0;
        self.claims.retain(|token, claims| {
            let stays = now_unix_secs < claims.valid_unix_secs.end && kept_bytes < TOKEN_BYTES_MAX / 2;
            if stays {
                kept_bytes += token.len();
            }
            stays
        });
        self.token_bytes = kept_bytes;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::auth::jwt::TokenHolder;

    #[test]
    fn it_stays_bounded_and_drops_expired_tokens_first() {
        let until = |end| Claims {
            holder: TokenHolder { name: "a".into(), auth_revision: 1 },
            valid_unix_secs: 0..end,
        };
        let mut cache = TokenCache::default();
        let token = |n| format!("{n:01000}");
        cache.insert("live", until(9), 5);
        for n in 0..10_000 {
            cache.insert(&token(n), until(5), 5);
        }
        assert!(cache.get("live").is_some() && cache.get(&token(0)).is_none());
        for n in 0..10_000 {
            cache.insert(&token(n), until(9), 5);
        }
        assert!(cache.claims.keys().map(|token| token.len()).sum::<usize>() <= TOKEN_BYTES_MAX);
    }
}
