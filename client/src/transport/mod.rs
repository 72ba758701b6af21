//! Delivers an HTTP request to some member that is up, with the client's auth token. `endpoint` parses an
//! address, `dial` makes a connection to it, `pool` keeps a connection to each member, and `login` keeps the
//! token.

mod dial;
mod endpoint;
mod login;
mod pool;

use std::fmt;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::{Request, Response};
use tonic::Status;
use tonic::body::Body;
use tonic::codegen::Service;

pub(crate) use self::dial::{ClientIo, Dialer, PingSettings};
use self::login::Login;
pub(crate) use self::login::{LoginCredentials, LoginToken};
use self::pool::Pool;
use crate::{Error, Result};

/// A client's connections and login as a tower service, which any tonic client can run on.
///
/// A request waits, for however long, until a member is up, and is sent at most once. Unless it has a
/// `token` or `authorization` header it gets the client's token; if that is refused, the next request
/// gets a new one. Namespaces, timeouts and size limits do not apply.
#[derive(Clone)]
pub struct Transport {
    pool: Pool,
    login: Arc<Login>,
}

impl Transport {
    pub(crate) fn new(
        endpoints: &[String],
        dialer: Dialer,
        credentials: LoginCredentials,
    ) -> Result<Transport> {
        Ok(Transport { login: Arc::new(Login::new(credentials)?), pool: Pool::new(endpoints, dialer)? })
    }

    pub(crate) fn at(&self, endpoint: &str) -> Result<Transport> {
        Ok(Transport { pool: self.pool.at(endpoint)?, login: Arc::new(self.login.fork()) })
    }

    pub(crate) fn with_token(&self, token: String) -> Result<Transport> {
        Ok(Transport {
            pool: self.pool.clone(),
            login: Arc::new(Login::new(LoginCredentials::Token(token))?),
        })
    }

    pub(crate) fn pool(&self) -> &Pool {
        &self.pool
    }

    pub(crate) fn can_log_in(&self) -> bool {
        self.login.has_password()
    }

    pub(crate) fn has_fixed_token(&self) -> bool {
        self.login.has_fixed_token()
    }

    pub(crate) fn discard(&self, refused: &Arc<LoginToken>) {
        self.login.discard(refused);
    }

    /// Waits until there is a connection and a login, so that a request can be sent at once.
    pub(crate) async fn prepare(&self) -> Result<Arc<LoginToken>> {
        self.pool.wait_for_any().await;
        self.login.login_token(&self.pool).await
    }

    async fn send(self, mut request: Request<Body>) -> Result<Response<Body>> {
        if ["token", "authorization"].iter().any(|name| request.headers().contains_key(*name)) {
            return self.pool.send(request).await;
        }
        let login_token = self.login.login_token(&self.pool).await?;
        if let Some(token) = &login_token.token {
            request.headers_mut().insert("token", token.clone());
        }
        let response = self.pool.send(request).await?;
        let status = Status::from_header_map(response.headers());
        if status.is_some_and(|status| Error::from(status).blames_token()) {
            self.discard(&login_token);
        }
        Ok(response)
    }
}

impl Service<Request<Body>> for Transport {
    type Response = Response<Body>;
    type Error = Status;
    type Future = BoxFuture<'static, Result<Response<Body>, Status>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Status>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        self.clone().send(request).map(|outcome| Ok(outcome?)).boxed()
    }
}

impl fmt::Debug for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transport").field("endpoints", &self.pool.endpoints()).finish_non_exhaustive()
    }
}
