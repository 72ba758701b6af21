//! Keeps the client's auth token, and logs in when there is none or it was refused. Concurrent calls share
//! one login.

use std::sync::Arc;

use http::HeaderValue;
use http::uri::PathAndQuery;
use parking_lot::Mutex;
use tonic::client::Grpc;
use tonic_prost::ProstCodec;

use super::pool::Pool;
use crate::pb::{AuthenticateRequest, AuthenticateResponse};
use crate::request::Rpc;
use crate::{Error, Refusal, Result};

#[derive(Clone)]
pub enum LoginCredentials {
    None,
    User { name: String, password: String },
    Token(String),
}

pub struct Login {
    password: Option<AuthenticateRequest>,
    /// `None` when the next call must log in first.
    current: Mutex<Option<Arc<LoginToken>>>,
    /// Held during a login. Each login costs the member a bcrypt hash, so concurrent callers wait for the
    /// same one.
    logging_in: tokio::sync::Mutex<()>,
}

/// The outcome of one login. It has no token while auth is off.
pub struct LoginToken {
    pub token: Option<HeaderValue>,
}

impl Login {
    pub fn new(credentials: LoginCredentials) -> Result<Login> {
        let (password, current) = match credentials {
            LoginCredentials::None => (None, Some(LoginToken::new(None)?)),
            LoginCredentials::Token(token) => (None, Some(LoginToken::new(Some(token))?)),
            LoginCredentials::User { name, password } => (Some(AuthenticateRequest { name, password }), None),
        };
        Ok(Login { password, current: current.into(), logging_in: Default::default() })
    }

    /// A copy that starts with the current token, and renews it independently.
    pub fn fork(&self) -> Login {
        let current = self.current.lock().clone().into();
        Login { password: self.password.clone(), current, logging_in: Default::default() }
    }

    pub fn has_password(&self) -> bool {
        self.password.is_some()
    }

    /// Whether the token was given, and so can never be renewed.
    pub fn has_fixed_token(&self) -> bool {
        !self.has_password()
            && self.current.lock().as_ref().is_some_and(|login_token| login_token.token.is_some())
    }

    /// Returns the current token, after logging in if there is none.
    pub async fn login_token(&self, pool: &Pool) -> Result<Arc<LoginToken>> {
        let current = || self.current.lock().clone();
        if let Some(login_token) = current() {
            return Ok(login_token);
        }
        let _logging_in = self.logging_in.lock().await;
        if let Some(login_token) = current() {
            return Ok(login_token);
        }
        let request = tonic::Request::new(self.password.clone().unwrap_or_default());
        let path = PathAndQuery::from_static(AuthenticateRequest::PATH);
        let codec = ProstCodec::default();
        let answer = Grpc::new(pool.clone()).unary::<_, AuthenticateResponse, _>(request, path, codec).await;
        let token = match answer.map_err(Error::from) {
            Ok(answer) => Some(answer.into_inner().token),
            Err(Error::Refused(Refusal::AuthNotEnabled)) => None,
            Err(error) => return Err(error),
        };
        let login_token = LoginToken::new(token)?;
        *self.current.lock() = Some(Arc::clone(&login_token));
        Ok(login_token)
    }

    /// Makes the next call log in again, unless the `refused` token has been replaced already.
    pub fn discard(&self, refused: &Arc<LoginToken>) {
        let mut current = self.current.lock();
        let is_current = current.as_ref().is_some_and(|token| Arc::ptr_eq(token, refused));
        if self.has_password() && is_current {
            *current = None;
        }
    }
}

impl LoginToken {
    fn new(token: Option<String>) -> Result<Arc<LoginToken>> {
        let token = token.map(HeaderValue::try_from).transpose();
        let mut token = token.map_err(|_| Error::Invalid("the token is not printable text".into()))?;
        if let Some(token) = &mut token {
            token.set_sensitive(true);
        }
        Ok(Arc::new(LoginToken { token }))
    }
}
