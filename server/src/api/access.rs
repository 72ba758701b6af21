//! Finding out who is calling. What they may do is for [`retcd_core::Auth`] to say.

use std::sync::Arc;
use std::time::SystemTime;

use http::HeaderValue;
use retcd_config::Config;
use retcd_core::Caller;
use retcd_formats::Refusal;
use retcd_net::ConnectionPermit;

use super::Tokens;
use crate::runtime::{Node, note_call};

/// What a call came with. A stream keeps them, and is identified anew for each request.
#[derive(Clone, Default)]
pub struct Credentials {
    pub token: Option<HeaderValue>,
    /// It is empty for a verified certificate without one. As in etcd, that is a login with no permissions.
    pub common_name: Option<Arc<str>>,
    /// That of the connection, which keeps it once a call has shown who is calling.
    pub connection_permit: ConnectionPermit,
}

/// The default is nobody.
#[derive(Default)]
pub struct User {
    name: Option<Arc<[u8]>>,
    auth_revision: u64,
}

#[derive(Clone)]
pub struct Access {
    node: Node,
    pub tokens: Tokens,
    trusts_common_names: bool,
}

impl User {
    pub fn caller(&self) -> Caller<'_> {
        Caller { name: self.name.as_deref().unwrap_or_default(), auth_revision: self.auth_revision }
    }
}

impl Access {
    pub fn new(node: &Node, tokens: Tokens, config: &Config) -> Access {
        Access { node: node.clone(), tokens, trusts_common_names: config.client_cert_auth }
    }

    pub async fn identify(&self, credentials: &Credentials) -> Result<User, Refusal> {
        let user = self.user_of(credentials).await;
        if matches!(user, Err(Refusal::InvalidAuthToken)) {
            tracing::warn!("invalid auth token");
        }
        let user = user?;
        if user.name.is_some() {
            note_call(|notes| notes.user.clone_from(&user.name));
        }
        // With auth off, a caller need not say any more than what it wants.
        if user.name.is_some() || !self.node.state().auth.is_enabled() {
            credentials.connection_permit.keep();
        }
        Ok(user)
    }

    /// For a read of keys. A token of a later auth revision than this member's was issued for accounts that
    /// the member does not know: it is behind, or has been restored from before them.
    pub async fn identify_reader(&self, credentials: &Credentials) -> Result<User, Refusal> {
        let user = self.identify(credentials).await?;
        if user.auth_revision > self.node.state().auth.revision() {
            return Err(Refusal::AuthOldRevision);
        }
        Ok(user)
    }

    /// A token outranks a certificate, and with auth off it is not looked at.
    async fn user_of(&self, credentials: &Credentials) -> Result<User, Refusal> {
        let name = match (&credentials.token, &credentials.common_name) {
            (Some(token), _) if self.node.state().auth.is_enabled() => {
                let token = token.to_str().map_err(|_| Refusal::InvalidAuthToken)?;
                return self.holder(token.strip_prefix("Bearer ").unwrap_or(token)).await;
            }
            (_, Some(name)) if self.trusts_common_names => Arc::clone(name).into(),
            _ => return Ok(User::default()),
        };
        Ok(self.as_of_now(name))
    }

    /// With auth on, anybody but nobody.
    pub async fn require_user(&self, credentials: &Credentials) -> Result<User, Refusal> {
        let user = self.identify(credentials).await?;
        if user.name.is_none() && self.node.state().auth.is_enabled() {
            Err(Refusal::UserEmpty)
        } else {
            Ok(user)
        }
    }

    pub async fn require_root(&self, credentials: &Credentials) -> Result<User, Refusal> {
        let user = self.identify(credentials).await?;
        self.node.state().auth.permit_admin(user.caller()).map(|()| user)
    }

    async fn holder(&self, token: &str) -> Result<User, Refusal> {
        match &self.tokens {
            Tokens::None => Err(Refusal::InvalidAuthToken),
            Tokens::Simple => self.simple_holder(token).await,
            Tokens::Signed(jwt) => {
                let holder = jwt.holder(token, SystemTime::now()).ok_or(Refusal::InvalidAuthToken)?;
                let name = Some(holder.name).filter(|name| !name.is_empty()).map(Into::into);
                Ok(User { name, auth_revision: holder.auth_revision })
            }
        }
    }

    async fn simple_holder(&self, token: &str) -> Result<User, Refusal> {
        let applied = self.node.state().applied;
        let look_up = || {
            // In this order, a token that is revoked meanwhile has an old revision, and gives no access.
            let auth_revision = self.node.state().auth.revision();
            let name = self.node.shared.tokens.user(token, self.node.now())?;
            Some(User { name: Some(name), auth_revision })
        };
        let mut user = look_up();
        // It ends in the index of the entry before its own. Another member may have applied that sooner.
        let index = || token.rsplit_once('.')?.1.parse::<u64>().ok();
        if user.is_none() && index().is_some_and(|index| index >= applied) {
            Box::pin(self.node.linearize()).await?;
            user = look_up();
        }
        user.ok_or(Refusal::InvalidAuthToken)
    }

    fn as_of_now(&self, name: Arc<[u8]>) -> User {
        User { name: Some(name), auth_revision: self.node.state().auth.revision() }
    }
}
