//! The key that stands for one holder or waiter of a lock, an election or a barrier. It is attached to a
//! session's lease, so it disappears if its owner dies. Waiters are served in the order of their keys' create
//! revisions.

use std::sync::Arc;

use bytes::Bytes;
use tokio::runtime::Handle;

use super::session::KeyReservation;
use super::{Session, timed_key, wait_until_none};
use crate::keys::join;
use crate::pb::RangeRequest;
use crate::pb::range_request::{SortOrder, SortTarget};
use crate::pb::response_op::Response;
use crate::request::Repeat;
use crate::{Client, Compare, Delete, Error, Get, Keys, Put, Request, Result, Txn};

/// A held lock. Dropping it releases the lock in the background.
///
/// A process can be paused for longer than its lease, so a lock alone does not keep two writers apart.
/// Put [`Guard::is_held`] in each transaction, or hand [`Guard::revision`] to other systems as a fencing token.
#[derive(Debug)]
#[must_use = "dropping it releases the lock"]
pub struct Guard {
    reservation: Arc<KeyReservation>,
    /// The create revision of the key, or zero while it is not known whether the key was created.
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

    /// The session's key below `prefix`, which is named for its lease.
    pub(super) fn lease_key(session: &Session, prefix: &[u8]) -> Bytes {
        join(prefix, format!("{:x}", session.lease()))
    }

    /// Creates a key below `prefix` that is named for the time. If that name is taken, tries a later one.
    pub(super) async fn join_timed(session: &Session, prefix: &[u8]) -> Result<Guard> {
        loop {
            match Guard::join(session.reserve(&timed_key(prefix)).await?, Bytes::new()).await {
                Err(Error::ClaimLost) => continue,
                outcome => return outcome,
            }
        }
    }

    /// Creates the key. Fails with [`Error::ClaimLost`] if another session has it.
    pub(super) async fn join(reservation: KeyReservation, value: Bytes) -> Result<Guard> {
        let mut guard = Guard {
            reservation: Arc::new(reservation),
            revision: 0,
            is_released: false,
            runtime: Handle::current(),
        };
        // This runs in a task that owns the guard. If the caller gives up, the guard is then dropped, and the
        // key deleted, after the key was created and not before.
        let joining = tokio::spawn(async move {
            let key = guard.key();
            let lease = guard.session().lease();
            let create = Txn::new().when(Compare::absent(key)).then(Put::new(key, value).lease(lease));
            let sent = guard.client().send_as(Repeat::Freely, create.otherwise(Get::new(key)).into_message());
            let mut answer = guard.session().while_alive(sent).await?;
            guard.revision = match answer.responses.pop().and_then(|step| step.response) {
                // The key exists. If it has this lease, an earlier attempt of this call created it.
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

    /// Waits until every older key below `prefix` is gone.
    pub(super) async fn wait_behind(self, prefix: &[u8]) -> Result<Guard> {
        self.session().while_alive(wait_until_none(self.client(), self.keys_ahead(prefix))).await?;
        self.confirmed().await
    }

    /// Checks that the key still exists, since it may have been deleted during a wait.
    pub(super) async fn confirmed(self) -> Result<Guard> {
        let check = Txn::new().when(self.is_held()).then(Get::new(self.key()));
        let is_held = self.client().send(check).await?.succeeded;
        if is_held { Ok(self) } else { Err(Error::ClaimLost) }
    }

    /// The transaction that deletes the key. It is conditional, so that an attempt which arrives late cannot
    /// delete a later key of the same name.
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
        let reservation = Arc::clone(&self.reservation);
        let client = self.client().with_timeout(None);
        let removal = self.removal();
        self.runtime.spawn(async move {
            let removed =
                reservation.session.while_alive(client.send_as(Repeat::Freely, removal.into_message())).await;
            if let Err(error @ (Error::Refused(_) | Error::Rpc(_))) = removed {
                tracing::warn!(%error, "cannot release a lock; it is held until its session ends");
            }
        });
    }
}
