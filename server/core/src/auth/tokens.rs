//! etcd's simple tokens. Every member learns each token from the log, and keeps it in memory only. A token
//! expires on each member separately, once it has not been used there for the TTL.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::RwLock;

#[derive(Clone)]
pub struct SimpleTokens {
    table: Arc<RwLock<TokenTable>>,
    ttl: Duration,
}

#[derive(Default)]
struct TokenTable {
    tokens: HashMap<String, SimpleToken>,
    /// When an insertion next removes the expired tokens.
    next_cleanup: Duration,
}

struct SimpleToken {
    user: Arc<[u8]>,
    /// Atomic, so that using a token takes only the read lock.
    last_used_secs: AtomicU64,
}

impl SimpleTokens {
    pub(crate) fn new(ttl: Duration) -> SimpleTokens {
        SimpleTokens { table: Arc::default(), ttl }
    }

    /// Returns the user of a token that has not expired, and extends its life.
    pub fn user(&self, token: &str, now: Duration) -> Option<Arc<[u8]>> {
        let table = self.table.read();
        let token = table.tokens.get(token).filter(|token| self.is_alive(token, now))?;
        token.last_used_secs.fetch_max(now.as_secs(), Ordering::Relaxed);
        Some(Arc::clone(&token.user))
    }

    pub(crate) fn insert(&self, token: &str, user: &[u8], now: Duration) {
        let mut table = self.table.write();
        if now >= table.next_cleanup {
            table.tokens.retain(|_, token| self.is_alive(token, now));
            table.next_cleanup = now.saturating_add(self.ttl / 4);
        }
        let entry = SimpleToken { user: user.into(), last_used_secs: now.as_secs().into() };
        table.tokens.insert(token.to_owned(), entry);
    }

    /// Removes the tokens of every user for whose name `of_user` is true.
    pub(crate) fn revoke(&self, of_user: impl Fn(&[u8]) -> bool) {
        self.table.write().tokens.retain(|_, token| !of_user(&token.user));
    }

    fn is_alive(&self, token: &SimpleToken, now: Duration) -> bool {
        now.as_secs().saturating_sub(token.last_used_secs.load(Ordering::Relaxed)) <= self.ttl.as_secs()
    }
}
