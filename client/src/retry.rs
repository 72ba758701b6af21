//! When a call is sent again.

use std::time::Duration;

use crate::{Client, Error, Refusal, Result};

const PAUSE_FIRST: Duration = Duration::from_millis(10);
const PAUSE_MAX: Duration = Duration::from_secs(1);
/// A fresh token is stale only if the accounts changed once more.
const LOGINS_MAX: usize = 3;
/// A call is refused if the accounts change between its arrival and its turn. Go's client tries as often.
const OLD_REVISIONS_MAX: usize = 100;

#[derive(Clone, Copy, PartialEq)]
pub enum Repeat {
    /// Applying it twice does no harm.
    Freely,
    IfNotApplied,
}

/// Pauses that double. They are jittered, so that clients do not all return at once.
pub(crate) struct Backoff(Duration);

impl Backoff {
    pub fn new() -> Backoff {
        Backoff(PAUSE_FIRST)
    }

    pub async fn pause(&mut self) {
        tokio::time::sleep(self.0.mul_f32(0.5 + fastrand::f32() / 2.0)).await;
        self.0 = PAUSE_MAX.min(self.0 * 2);
    }
}

impl Client {
    /// Makes attempts, each once there is a connection and a login, until the client's timeout.
    pub(crate) async fn retrying<T, F>(&self, repeat: Repeat, mut attempt: impl FnMut() -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let (mut is_in_flight, mut last_error) = (false, None);
        let attempts = async {
            let (mut backoff, mut logins, mut old_revisions) = (Backoff::new(), 0, 0);
            loop {
                let prepared = self.transport.prepare().await;
                is_in_flight = prepared.is_ok();
                let error = match prepared {
                    Ok(login_token) => match attempt().await {
                        Ok(answer) => return Ok(answer),
                        // A stream gives its refusal in a message or a trailer, where the transport does not look.
                        Err(error) if error.blames_token() => {
                            self.transport.discard(&login_token);
                            error
                        }
                        // Auth was off at the login, and the member has taken the certificate for the caller.
                        Err(Error::Refused(Refusal::PermissionDenied))
                            if login_token.token.is_none() && self.transport.can_log_in() =>
                        {
                            self.transport.discard(&login_token);
                            Refusal::UserEmpty.into()
                        }
                        Err(error) => error,
                    },
                    Err(error) => error,
                };
                let may_repeat = match error.refusal() {
                    Some(Refusal::NotForLearner) => self.endpoints().len() > 1,
                    // Nothing was applied. Under a certificate the member takes the revision anew for each call.
                    Some(Refusal::AuthOldRevision) if !self.transport.has_fixed_token() => {
                        old_revisions += 1;
                        old_revisions < OLD_REVISIONS_MAX
                    }
                    _ if error.blames_token() => {
                        logins += 1;
                        self.transport.can_log_in() && logins <= LOGINS_MAX
                    }
                    _ => error.is_transient() && (repeat == Repeat::Freely || !is_in_flight),
                };
                if !may_repeat {
                    return Err(error);
                }
                tracing::debug!(%error, "trying a call again");
                (is_in_flight, last_error) = (false, Some(error));
                backoff.pause().await;
            }
        };
        let Some(timeout) = self.limits.timeout else { return attempts.await };
        let outcome = tokio::time::timeout(timeout, attempts).await;
        outcome.unwrap_or_else(|_| match self.transport.pool().why_unreachable() {
            _ if is_in_flight => Err(Error::TimedOut),
            Some(failure) => Err(Error::Unreachable(failure)),
            None => Err(last_error.unwrap_or_else(|| Error::Unreachable("the login got no answer".into()))),
        })
    }
}
