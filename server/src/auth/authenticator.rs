//! Identifies the caller by its token or client certificate. A token outranks a certificate.

use std::sync::Arc;
use std::time::SystemTime;

use http::HeaderValue;
use retcd_config::MemberConfig;
use retcd_core::Caller;
use retcd_formats::{LogIndex, Refusal};
use retcd_net::ConnectionPermit;

use super::TokenProvider;
use crate::runtime::{MemberHandle, note_call};

/// The credentials that a call came with. A stream keeps them, and is identified anew for each request.
#[derive(Clone, Default)]
pub struct CallCredentials {
    pub token: Option<HeaderValue>,
    /// The common name of a verified client certificate. It is empty if the certificate has none, which, as
    /// in etcd, is a login with no permissions.
    pub common_name: Option<Arc<str>>,
    /// The connection's permit. Once a call has identified its caller, the connection is no longer closed to
    /// make room for another.
    pub connection_permit: ConnectionPermit,
}

/// An identified caller, with the auth revision at which it was identified. The default is anonymous.
#[derive(Default)]
pub struct CallingUser {
    name: Option<Arc<[u8]>>,
    auth_revision: u64,
}

/// Identifies callers for all services.
#[derive(Clone)]
pub struct Authenticator {
    handle: MemberHandle,
    pub tokens: TokenProvider,
    trusts_common_names: bool,
}

impl CallingUser {
    pub fn caller(&self) -> Caller<'_> {
        Caller { name: self.name.as_deref().unwrap_or_default(), auth_revision: self.auth_revision }
    }
}

impl Authenticator {
    pub fn new(handle: &MemberHandle, tokens: TokenProvider, config: &MemberConfig) -> Authenticator {
        Authenticator { handle: handle.clone(), tokens, trusts_common_names: config.client_cert_auth }
    }

    /// Identifies the caller. One without credentials is anonymous, which is not an error here.
    pub async fn identify(&self, credentials: &CallCredentials) -> Result<CallingUser, Refusal> {
        let user = self.user_of(credentials).await;
        if matches!(user, Err(Refusal::InvalidAuthToken)) {
            tracing::warn!("invalid auth token");
        }
        let user = user?;
        if user.name.is_some() {
            note_call(|notes| notes.user.clone_from(&user.name));
        }
        // With auth off, any call is enough for the connection to keep its permit.
        if user.name.is_some() || !self.handle.state().auth.is_enabled() {
            credentials.connection_permit.keep();
        }
        Ok(user)
    }

    /// Identifies the caller of a read of keys. A token with a later auth revision than this member's is
    /// refused. It was issued for accounts that the member does not know, because the member is behind or was
    /// restored from an older backup.
    pub async fn identify_reader(&self, credentials: &CallCredentials) -> Result<CallingUser, Refusal> {
        let user = self.identify(credentials).await?;
        if user.auth_revision > self.handle.state().auth.revision() {
            return Err(Refusal::AuthOldRevision);
        }
        Ok(user)
    }

    /// A token takes precedence over a certificate. With auth off, the token is ignored.
    async fn user_of(&self, credentials: &CallCredentials) -> Result<CallingUser, Refusal> {
        if let Some(token) = &credentials.token
            && self.handle.state().auth.is_enabled()
        {
            let token = token.to_str().map_err(|_| Refusal::InvalidAuthToken)?;
            return self.token_user(token.strip_prefix("Bearer ").unwrap_or(token)).await;
        }
        if let Some(name) = &credentials.common_name
            && self.trusts_common_names
        {
            let name: Arc<[u8]> = Arc::clone(name).into();
            return Ok(CallingUser { name: Some(name), auth_revision: self.handle.state().auth.revision() });
        }
        Ok(CallingUser::default())
    }

    /// Identifies the caller, and refuses an anonymous one if auth is on.
    pub async fn require_user(&self, credentials: &CallCredentials) -> Result<CallingUser, Refusal> {
        let user = self.identify(credentials).await?;
        if user.name.is_none() && self.handle.state().auth.is_enabled() {
            Err(Refusal::UserEmpty)
        } else {
            Ok(user)
        }
    }

    /// Identifies the caller, who must have the root role if auth is on.
    pub async fn require_root(&self, credentials: &CallCredentials) -> Result<CallingUser, Refusal> {
        let user = self.identify(credentials).await?;
        self.handle.state().auth.permit_admin(user.caller())?;
        Ok(user)
    }

    async fn token_user(&self, token: &str) -> Result<CallingUser, Refusal> {
        match &self.tokens {
            TokenProvider::None => Err(Refusal::InvalidAuthToken),
            TokenProvider::Simple => self.simple_token_user(token).await,
            TokenProvider::Signed(jwt) => {
                let holder = jwt.holder(token, SystemTime::now()).ok_or(Refusal::InvalidAuthToken)?;
                let name = Some(holder.name).filter(|name| !name.is_empty()).map(Into::into);
                Ok(CallingUser { name, auth_revision: holder.auth_revision })
            }
        }
    }

    async fn simple_token_user(&self, token: &str) -> Result<CallingUser, Refusal> {
        let applied = self.handle.state().applied;
        let look_up = || {
            // The revision is read first. A token that is revoked in between then has an old revision, and
            // gives no access.
            let auth_revision = self.handle.state().auth.revision();
            let name = self.handle.shared.tokens.user(token, self.handle.now())?;
            Some(CallingUser { name: Some(name), auth_revision })
        };
        let mut user = look_up();
        // A simple token ends in the index of the log entry before its login. If this member has not applied
        // that login, the token may still be valid, so the member catches up and looks again.
        let index = || token.rsplit_once('.')?.1.parse().ok().map(LogIndex);
        if user.is_none() && index().is_some_and(|index| index >= applied) {
            Box::pin(self.handle.linearize()).await?;
            user = look_up();
        }
        user.ok_or(Refusal::InvalidAuthToken)
    }
}
