//! The token, and getting a new one.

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
pub enum Credentials {
    None,
    User { name: String, password: String },
    Token(String),
}

pub struct Login {
    password: Option<AuthenticateRequest>,
    /// `None` when a login is due.
    current: Mutex<Option<Arc<LoginToken>>>,
    /// A login costs the member a bcrypt, so callers share one.
    logging_in: tokio::sync::Mutex<()>,
}

/// The outcome of one login. It has no token while auth is off.
pub struct LoginToken {
    pub token: Option<HeaderValue>,
}

impl Login {
    pub fn new(credentials: Credentials) -> Result<Login> {
        let (password, current) = match credentials {
            Credentials::None => (None, Some(LoginToken::new(None)?)),
            Credentials::Token(token) => (None, Some(LoginToken::new(Some(token))?)),
            Credentials::User { name, password } => (Some(AuthenticateRequest { name, password }), None),
        };
        Ok(Login { password, current: current.into(), logging_in: Default::default() })
    }

    /// Starts from this token, and is independent from then on.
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

    pub async fn login_token(&self, pool: &Pool) -> Result<Arc<LoginToken>> {
        let current = || self.current.lock().clone();
        if let Some(login_token) = current() {
            return Ok(login_token);
        }
        let _alone = self.logging_in.lock().await;
        if let Some(login_token) = current() {
            return Ok(login_token);
        }
        let request = tonic::Request::new(self.password.clone().unwrap_or_default());
        let (path, codec) = (PathAndQuery::from_static(AuthenticateRequest::PATH), ProstCodec::default());
        let answer = Grpc::new(pool.clone()).unary::<_, AuthenticateResponse, _>(request, path, codec).await;
        let login_token = LoginToken::new(match answer.map_err(Error::from) {
            Ok(answer) => Some(answer.into_inner().token),
            Err(Error::Refused(Refusal::AuthNotEnabled)) => None,
            Err(error) => return Err(error),
        })?;
        Ok(Arc::clone(self.current.lock().insert(login_token)))
    }

    /// Makes a login due, unless there has been one since the `refused` ticket.
    pub fn discard(&self, refused: &Arc<LoginToken>) {
        self.current.lock().take_if(|login_token| self.has_password() && Arc::ptr_eq(login_token, refused));
    }
}

impl LoginToken {
    fn new(token: Option<String>) -> Result<Arc<LoginToken>> {
        let token = token.map(HeaderValue::try_from).transpose();
        let mut token = token.map_err(|_| Error::Invalid("the token is not printable text".into()))?;
        token.iter_mut().for_each(|token| token.set_sensitive(true));
        Ok(Arc::new(LoginToken { token }))
    }
}
