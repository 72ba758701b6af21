//! Distributed locks. Each contender creates a key below the lock's name, and waits until the older keys that
//! conflict with it are gone.

use bytes::Bytes;

use super::{Guard, Session};
use crate::Result;
use crate::keys::join;

/// A lock that is granted in the order in which it was asked for. It is not reentrant.
///
/// ```
/// use retcd_client::recipes::{Mutex, Session};
/// use retcd_client::{Put, Txn};
///
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let member = retcd_server::embed::Server::temporary().await?;
/// # let client = member.client();
/// let mutex = Mutex::new(&Session::new(&client, 10).await?, "locks/report");
/// let guard = mutex.lock().await?;
/// assert!(mutex.try_lock().await?.is_none());
/// client.send(Txn::new().when(guard.is_held()).then(Put::new("report", "done"))).await?;
/// guard.unlock().await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Mutex {
    session: Session,
    prefix: Bytes,
}

/// A lock for many readers or one writer, granted in the order in which it was asked for.
#[derive(Clone, Debug)]
pub struct RwLock {
    session: Session,
    prefix: Bytes,
}

impl Mutex {
    /// No other keys may begin with `name` and a slash.
    pub fn new(session: &Session, name: impl AsRef<[u8]>) -> Mutex {
        Mutex { session: session.clone(), prefix: join(name.as_ref(), "/") }
    }

    /// Waits for the lock. Dropping the future gives up the place in the queue.
    pub async fn lock(&self) -> Result<Guard> {
        let reservation = self.session.reserve(&Guard::lease_key(&self.session, &self.prefix)).await?;
        Guard::join(reservation, Bytes::new()).await?.wait_behind(&self.prefix).await
    }

    /// Takes the lock if nobody holds or awaits it.
    pub async fn try_lock(&self) -> Result<Option<Guard>> {
        let Some(reservation) = self.session.try_reserve(&Guard::lease_key(&self.session, &self.prefix))
        else {
            return Ok(None);
        };
        let guard = Guard::join(reservation, Bytes::new()).await?;
        let ahead = guard.client().send(guard.keys_ahead(&self.prefix).limit(1)).await?;
        if ahead.kvs.is_empty() {
            return guard.confirmed().await.map(Some);
        }
        guard.unlock().await?;
        Ok(None)
    }
}

impl RwLock {
    /// No other keys may begin with `name` and a slash.
    pub fn new(session: &Session, name: impl AsRef<[u8]>) -> RwLock {
        RwLock { session: session.clone(), prefix: join(name.as_ref(), "/") }
    }

    /// Waits until the writers that came earlier are done.
    pub async fn read(&self) -> Result<Guard> {
        let guard = Guard::join_timed(&self.session, &join(&self.prefix, "read")).await?;
        guard.wait_behind(&join(&self.prefix, "write")).await
    }

    /// Waits until all that came earlier are done.
    pub async fn write(&self) -> Result<Guard> {
        Guard::join_timed(&self.session, &join(&self.prefix, "write")).await?.wait_behind(&self.prefix).await
    }
}
