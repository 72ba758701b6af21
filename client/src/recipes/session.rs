//! Sessions, whose leases tie locks, candidacies and barrier keys to the life of a process. A session ends
//! when it is closed or dropped, or when its lease cannot be renewed in time.

use std::collections::HashSet;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::lease::LastRenewal;
use crate::{Client, Error, Refusal, Result};

/// A lease that is kept alive in the background. What is held under it ends if this process does.
///
/// Once every clone and everything held under it is dropped, the lease is left to expire.
#[derive(Clone, Debug)]
pub struct Session(Arc<SessionState>);

#[derive(Debug)]
struct SessionState {
    client: Client,
    lease: i64,
    ended: CancellationToken,
    _ends_when_dropped: DropGuard,
    reserved: Mutex<HashSet<Bytes>>,
    freed: Notify,
}

/// The exclusive use of a key within a session. A lock's key is named only for the lease, so without this,
/// two tasks of one session would both believe that they hold the lock.
#[derive(Debug)]
pub(super) struct KeyReservation {
    pub session: Session,
    pub key: Bytes,
}

impl Session {
    /// `ttl_secs` is how long others wait after this process has died.
    pub async fn new(client: &Client, ttl_secs: i64) -> Result<Session> {
        let asked = Instant::now();
        let granted = client.lease_grant(ttl_secs).await?;
        let mut renewals = client.keep_alive_after(granted.id, Some(LastRenewal::new(asked, granted.ttl)));
        let ended = CancellationToken::new();
        let ends_with_renewals = ended.clone().drop_guard();
        tokio::spawn(ended.clone().run_until_cancelled_owned(async move {
            while let Ok(Some(_)) = renewals.message().await {}
            drop(ends_with_renewals);
        }));
        Ok(Session(Arc::new(SessionState {
            client: client.clone(),
            lease: granted.id,
            _ends_when_dropped: ended.clone().drop_guard(),
            ended,
            reserved: Default::default(),
            freed: Notify::new(),
        })))
    }

    /// The client that it was made with.
    pub fn client(&self) -> &Client {
        &self.0.client
    }

    /// The lease's id, to attach keys to.
    pub fn lease(&self) -> i64 {
        self.0.lease
    }

    /// Waits until the lease is gone, or could be: that is, when no renewal got through in its time.
    pub async fn expired(&self) {
        self.0.ended.cancelled().await;
    }

    /// Revokes the lease, which at once releases all that is held under it.
    pub async fn close(self) -> Result<()> {
        self.0.ended.cancel();
        match self.client().lease_revoke(self.lease()).await {
            Ok(_) | Err(Error::Refused(Refusal::LeaseNotFound)) => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// Runs `work`, but fails with [`Error::LeaseExpired`] as soon as the session ends.
    pub(super) async fn while_alive<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        match self.0.ended.run_until_cancelled(work).await {
            None | Some(Err(Error::Refused(Refusal::LeaseNotFound))) => Err(Error::LeaseExpired),
            Some(outcome) => outcome,
        }
    }

    pub(super) fn try_reserve(&self, key: &Bytes) -> Option<KeyReservation> {
        let is_free = self.0.reserved.lock().insert(key.clone());
        if is_free { Some(KeyReservation { session: self.clone(), key: key.clone() }) } else { None }
    }

    /// Waits until no other task of this session uses the key.
    pub(super) async fn reserve(&self, key: &Bytes) -> Result<KeyReservation> {
        self.while_alive(async {
            loop {
                let freed = self.0.freed.notified();
                match self.try_reserve(key) {
                    Some(reservation) => return Ok(reservation),
                    None => freed.await,
                }
            }
        })
        .await
    }
}

impl Drop for KeyReservation {
    fn drop(&mut self) {
        self.session.0.reserved.lock().remove(&self.key);
        self.session.0.freed.notify_waiters();
    }
}
