//! The calls for leases, and the loop that keeps a lease alive. The client counts a lease's time from when it
//! sent the request, so it never believes in a lease for longer than the cluster does.

use std::time::Duration;

use futures_util::stream;
use tokio::time::{Instant, sleep_until};

use crate::backoff::Backoff;
use crate::pb::*;
use crate::{Answers, Client, Error, Refusal, Result};

/// Ten years. A TTL from a member is capped at this, so that adding it to an `Instant` cannot overflow.
const TTL_SECS_MAX: i64 = 10 * 365 * 24 * 3600;

/// The last successful grant or renewal of a lease. Its time is that of the request, not of the response, so
/// the expiry computed from it is never too late.
#[derive(Clone, Copy)]
pub(crate) struct LastRenewal {
    requested_at: Instant,
    ttl: Duration,
}

impl Client {
    /// Grants a lease. The member may grant more time than was asked for.
    pub async fn lease_grant(&self, ttl_secs: i64) -> Result<LeaseGrantResponse> {
        self.send(LeaseGrantRequest { ttl: ttl_secs, id: 0 }).await
    }

    /// Ends a lease, and deletes its keys.
    pub async fn lease_revoke(&self, id: i64) -> Result<LeaseRevokeResponse> {
        self.send(LeaseRevokeRequest { id }).await
    }

    /// Renews a lease once, which resets its time to live.
    pub async fn lease_renew(&self, id: i64) -> Result<LeaseKeepAliveResponse> {
        let answer = self.send(LeaseKeepAliveRequest { id }).await?;
        if answer.ttl > 0 { Ok(answer) } else { Err(Refusal::LeaseNotFound.into()) }
    }

    /// The lease's remaining time to live, which is -1 if it no longer exists.
    pub async fn lease_time_to_live(&self, id: i64, with_keys: bool) -> Result<LeaseTimeToLiveResponse> {
        self.send(LeaseTimeToLiveRequest { id, keys: with_keys }).await
    }

    /// The ids of all leases.
    pub async fn lease_list(&self) -> Result<LeaseLeasesResponse> {
        self.send(LeaseLeasesRequest {}).await
    }

    /// Renews a lease now and after each third of its time, for as long as this is read. It ends with
    /// [`Error::LeaseExpired`]. A [`Session`](crate::recipes::Session) does the same in the background.
    pub fn lease_keep_alive(&self, id: i64) -> Answers<LeaseKeepAliveResponse> {
        self.keep_alive_after(id, None)
    }

    /// Like [`Client::lease_keep_alive`], but with `last` the first renewal waits until it is due.
    pub(crate) fn keep_alive_after(
        &self,
        id: i64,
        last: Option<LastRenewal>,
    ) -> Answers<LeaseKeepAliveResponse> {
        Answers::new(stream::try_unfold((self.clone(), last), move |(client, last)| async move {
            let renewed = match last {
                Some(last) => client.renew_when_due(id, last).await,
                None => client.renew_now(id).await,
            };
            match renewed {
                Ok((answer, renewal)) => Ok(Some((answer, (client, Some(renewal))))),
                Err(Error::Refused(Refusal::LeaseNotFound)) => Err(Error::LeaseExpired),
                Err(error) => Err(error),
            }
        }))
    }

    /// Waits for a third of the TTL, and then tries to renew the lease until it would have expired.
    async fn renew_when_due(
        &self,
        id: i64,
        last: LastRenewal,
    ) -> Result<(LeaseKeepAliveResponse, LastRenewal)> {
        sleep_until(last.requested_at + last.ttl / 3).await;
        // Each attempt gets a quarter of the TTL, so that a member which hangs leaves time to ask another.
        let client = self.with_timeout(last.ttl / 4);
        let mut backoff = Backoff::new();
        let attempts = async {
            loop {
                match client.renew_now(id).await {
                    Err(error) if error.is_transient() => backoff.pause().await,
                    outcome => return outcome,
                }
            }
        };
        tokio::time::timeout_at(last.requested_at + last.ttl, attempts)
            .await
            .unwrap_or(Err(Error::LeaseExpired))
    }

    async fn renew_now(&self, id: i64) -> Result<(LeaseKeepAliveResponse, LastRenewal)> {
        let requested_at = Instant::now();
        let answer = self.lease_renew(id).await?;
        Ok((answer, LastRenewal::new(requested_at, answer.ttl)))
    }
}

impl LastRenewal {
    pub fn new(requested_at: Instant, ttl_secs: i64) -> LastRenewal {
        LastRenewal { requested_at, ttl: Duration::from_secs(ttl_secs.clamp(1, TTL_SECS_MAX) as u64) }
    }
}
