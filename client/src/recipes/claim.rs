//! A key under a session's lease that marks a place in a line.

use std::sync::Arc;

use bytes::Bytes;
use tokio::runtime::Handle;

use super::session::KeyReservation;
use super::{Session, timed_key, wait_until_none};
use crate::keys::join;
use crate::pb::RangeRequest;
use crate::pb::range_request::{SortOrder, SortTarget};
use crate::pb::response_op::Response;
use crate::retry::Repeat;
use crate::{Client, Compare, Delete, Error, Get, Keys, Put, Request, Result, Txn};

/// A held lock. Dropping it releases the lock in the background.
///
/// A process can be paused for longer than its lease, so a lock alone does not keep two writers apart.
/// Put [`Guard::is_held`] in each transaction, or hand [`Guard::revision`] to other systems as a fencing token.
#[derive(Debug)]
#[must_use = "dropping it releases the lock"]
pub struct Guard {
    reservation: Arc<KeyReservation>,
    /// Zero while it is not known whether the key was made.
    revision: i64,
    is_released: bool,
    runtime: Handle,
}

impl Guard {
    /// The key that stands for the holder.
    pub fn key(&self) -> &[u8] {
        &self.reservation.key
    }

    /// The revision that made the key. Of two holders that exclude each other, the later has the greater.
    pub fn revision(&self) -> i64 {
        self.revision
    }

    /// A condition that holds for as long as the lock does.
    pub fn is_held(&self) -> Compare {
        Compare::create_revision(self.key()).equals(self.revision)
    }

    /// Releases the lock, and waits until the cluster knows.
    pub async fn unlock(mut self) -> Result<()> {
        self.client().send_as(Repeat::Freely, self.removal().into_message()).await?;
        self.is_released = true;
        Ok(())
    }

    pub(super) fn session(&self) -> &Session {
        &self.reservation.session
    }

    pub(super) fn client(&self) -> &Client {
        self.session().client()
    }

    /// The session's key in the line `prefix`.
    pub(super) fn lease_key(session: &Session, prefix: &[u8]) -> Bytes {
        join(prefix, format!("{:x}", session.lease()))
    }

    /// Joins a line under a key that is named for the time.
    pub(super) async fn join_timed(session: &Session, prefix: &[u8]) -> Result<Guard> {
        loop {
            match Guard::join(session.reserve(&timed_key(prefix)).await?, Bytes::new()).await {
                Err(Error::ClaimLost) => continue,
                outcome => return outcome,
            }
        }
    }

    /// Makes the key. Fails with [`Error::ClaimLost`] if another session has it.
    pub(super) async fn join(reservation: KeyReservation, value: Bytes) -> Result<Guard> {
        let mut guard = Guard {
            reservation: Arc::new(reservation),
            revision: 0,
            is_released: false,
            runtime: Handle::current(),
        };
        // In a task, so that if the caller gives up, the key is removed after it was made and not before.
        let joining = tokio::spawn(async move {
            let (key, lease) = (guard.key(), guard.session().lease());
            let create = Txn::new().when(Compare::absent(key)).then(Put::new(key, value).lease(lease));
            let sent = guard.client().send_as(Repeat::Freely, create.otherwise(Get::new(key)).into_message());
            let mut answer = guard.session().while_alive(sent).await?;
            guard.revision = match answer.responses.pop().and_then(|step| step.response) {
                // An earlier attempt got through.
                Some(Response::ResponseRange(found)) => {
                    found.kvs.iter().find(|pair| pair.lease == lease).ok_or(Error::ClaimLost)?.create_revision
                }
                _ => answer.header.unwrap_or_default().revision,
            };
            Ok(guard)
        });
        joining.await.unwrap_or_else(|cause| Err(Error::Disconnected(cause.to_string())))
    }

    /// The keys that begin with `prefix` and were made before this one, the youngest first.
    pub(super) fn keys_ahead(&self, prefix: &[u8]) -> Get {
        let Get(youngest_first) = Get::new(Keys::prefix(prefix)).sort(SortTarget::Create, SortOrder::Descend);
        Get(RangeRequest { max_create_revision: self.revision - 1, ..youngest_first })
    }

    pub(super) async fn wait_behind(self, prefix: &[u8]) -> Result<Guard> {
        self.session().while_alive(wait_until_none(self.client(), self.keys_ahead(prefix))).await?;
        self.confirmed().await
    }

    pub(super) async fn confirmed(self) -> Result<Guard> {
        let is_held =
            self.client().send(Txn::new().when(self.is_held()).then(Get::new(self.key()))).await?.succeeded;
        if is_held { Ok(self) } else { Err(Error::ClaimLost) }
    }

    /// Conditional, so that an attempt that arrives late cannot remove a later claim.
    fn removal(&self) -> Txn {
        let is_ours = match self.revision {
            0 => Compare::lease(self.key()).equals(self.session().lease()),
            _ => self.is_held(),
        };
        Txn::new().when(is_ours).then(Delete::new(self.key()))
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        if self.is_released {
            return;
        }
        let (reservation, client, removal) =
            (Arc::clone(&self.reservation), self.client().with_timeout(None), self.removal());
        self.runtime.spawn(async move {
            let removed =
                reservation.session.while_alive(client.send_as(Repeat::Freely, removal.into_message())).await;
            if let Err(error @ (Error::Refused(_) | Error::Rpc(_))) = removed {
                tracing::warn!(%error, "cannot release a lock; it is held until its session ends");
            }
        });
    }
}
