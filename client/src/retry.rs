//! Decides when a call is sent again. A call that is safe to repeat is retried after any transient error. Any
//! other call is retried only if it cannot have been applied: it was never sent, its stream was refused,
//! or it was refused by a learner or because of its token.

use std::sync::Arc;

use crate::backoff::Backoff;
use crate::request::Repeat;
use crate::transport::LoginToken;
use crate::{Client, Error, Refusal, Result};

/// The most new logins for one call. A fresh token is refused only if users or roles have changed again.
const LOGINS_MAX: usize = 3;
/// The most attempts at a call that is refused because users or roles changed between its arrival and its
/// apply. Go's client tries as often.
const OLD_REVISIONS_MAX: usize = 100;

/// How often one call has been refused for each reason that has a limit on retries.
#[derive(Default)]
struct RefusalCounts {
    bad_tokens: usize,
    old_revisions: usize,
}

impl Client {
    /// Makes attempts until one succeeds, one fails for good, or the client's timeout passes. Each attempt
    /// starts once there is a connection and a login.
    pub(crate) async fn retrying<T, F>(&self, repeat: Repeat, mut attempt: impl FnMut() -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        // Whether the current attempt may have reached a member.
        let mut is_in_flight = false;
        let mut last_error = None;
        let attempts = async {
            let mut backoff = Backoff::new();
            let mut counts = RefusalCounts::default();
            loop {
                let prepared = self.transport.prepare().await;
                is_in_flight = prepared.is_ok();
                let error = match prepared {
                    Ok(login_token) => match attempt().await {
                        Ok(answer) => return Ok(answer),
                        Err(error) => self.discard_token_if_refused(&login_token, error),
                    },
                    Err(error) => error,
                };
                let has_done_nothing = !is_in_flight || matches!(error, Error::Unreachable(_));
                let is_safe_to_repeat = repeat == Repeat::Freely || has_done_nothing;
                let may_repeat = self.count_failure(&error, is_safe_to_repeat, &mut counts);
                if !may_repeat {
                    return Err(error);
                }
                tracing::debug!(%error, "trying a call again");
                is_in_flight = false;
                last_error = Some(error);
                backoff.pause().await;
            }
        };
        let Some(timeout) = self.limits.timeout else { return attempts.await };
        let outcome = tokio::time::timeout(timeout, attempts).await;
        outcome.unwrap_or_else(|_| Err(self.timeout_error(is_in_flight, last_error)))
    }

    /// Makes the next attempt log in again if the error shows that the token is no good. Returns the error to
    /// go on with.
    fn discard_token_if_refused(&self, login_token: &Arc<LoginToken>, error: Error) -> Error {
        // A stream reports this in a message or a trailer, where the transport does not look for it.
        if error.blames_token() {
            self.transport.discard(login_token);
            return error;
        }
        // Auth was off at the login, so the call had no token, and the member took the user from the certificate.
        let is_denied = matches!(error, Error::Refused(Refusal::PermissionDenied));
        if is_denied && login_token.token.is_none() && self.transport.can_log_in() {
            self.transport.discard(login_token);
            return Refusal::UserEmpty.into();
        }
        error
    }

    /// Counts a failed attempt, and returns whether to make another.
    fn count_failure(&self, error: &Error, is_safe_to_repeat: bool, counts: &mut RefusalCounts) -> bool {
        match error.refusal() {
            Some(Refusal::NotForLearner) => self.endpoints().len() > 1,
            // Nothing was applied. With a certificate, the member looks up the auth revision anew for each call.
            Some(Refusal::AuthOldRevision) if !self.transport.has_fixed_token() => {
                counts.old_revisions += 1;
                counts.old_revisions < OLD_REVISIONS_MAX
            }
            _ if error.blames_token() => {
                counts.bad_tokens += 1;
                self.transport.can_log_in() && counts.bad_tokens <= LOGINS_MAX
            }
            _ => error.is_transient() && is_safe_to_repeat,
        }
    }

    /// The error for a call whose time has run out.
    fn timeout_error(&self, is_in_flight: bool, last_error: Option<Error>) -> Error {
        if is_in_flight {
            return Error::TimedOut;
        }
        match self.transport.pool().why_unreachable() {
            Some(cause) => Error::Unreachable(cause),
            None => last_error.unwrap_or_else(|| Error::Unreachable("the login got no answer".into())),
        }
    }
}
