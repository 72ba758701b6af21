//! Barriers. A [`Barrier`] blocks its waiters while one key exists. A [`DoubleBarrier`] has a key for each
//! party, and the last party to enter writes a `ready` key that releases the others.

use bytes::Bytes;

use super::{Guard, Session, oldest_first, wait_for_change, wait_until_none};
use crate::keys::{copy, join};
use crate::pb::RangeRequest;
use crate::pb::watch_create_request::FilterType;
use crate::{Client, Compare, Delete, Error, Get, Keys, Put, Result, Txn, Watch};

/// A barrier at which any number of clients wait until it is released.
#[derive(Clone, Debug)]
pub struct Barrier {
    client: Client,
    key: Bytes,
}

/// A fixed number of parties begin a piece of work together, and end it together.
#[derive(Clone, Debug)]
pub struct DoubleBarrier {
    session: Session,
    waiters: Bytes,
    ready: Bytes,
    parties: usize,
}

/// One party inside a [`DoubleBarrier`]. Dropping it leaves without waiting for the others.
#[derive(Debug)]
#[must_use = "dropping it leaves the barrier"]
pub struct Entered {
    barrier: DoubleBarrier,
    place: Guard,
}

impl Barrier {
    /// The barrier is held while the key `name` exists.
    pub fn new(client: &Client, name: impl AsRef<[u8]>) -> Barrier {
        Barrier { client: client.clone(), key: copy(name) }
    }

    /// Holds the barrier. Returns false if it was held already.
    pub async fn hold(&self) -> Result<bool> {
        let create = Txn::new().when(Compare::absent(&self.key)).then(Put::new(&self.key, ""));
        Ok(self.client.send(create).await?.succeeded)
    }

    /// Releases the barrier.
    pub async fn release(&self) -> Result<()> {
        self.client.delete(&self.key).await.map(drop)
    }

    /// Waits until the barrier is not held, or has been released since this call began.
    pub async fn wait(&self) -> Result<()> {
        let Some(held) = self.client.get(&self.key).await?.kvs.pop() else { return Ok(()) };
        let this_hold = RangeRequest { max_create_revision: held.create_revision, ..Get::new(&self.key).0 };
        wait_until_none(&self.client, Get(this_hold)).await
    }
}

impl DoubleBarrier {
    /// All parties must give the same number.
    pub fn new(session: &Session, name: impl AsRef<[u8]>, parties: usize) -> DoubleBarrier {
        let waiters = join(name.as_ref(), "/waiters");
        let ready = join(name.as_ref(), "/ready");
        DoubleBarrier { session: session.clone(), waiters, ready, parties }
    }

    /// Waits until all parties have entered. One too many is refused.
    pub async fn enter(&self) -> Result<Entered> {
        let place = Guard::join_timed(&self.session, &self.waiters).await?;
        let client = self.session.client();
        let line = oldest_first(Keys::prefix(&self.waiters)).keys_only().revision(place.revision());
        let position = client.send(line).await?.kvs.len();
        if position > self.parties {
            place.unlock().await?;
            return Err(Error::Invalid(format!("the barrier already has its {} parties", self.parties)));
        }
        if position == self.parties {
            client.put(&self.ready, "").await?;
        } else {
            self.session.while_alive(self.wait_until_ready(place.revision())).await?;
        }
        Ok(Entered { barrier: self.clone(), place })
    }

    async fn wait_until_ready(&self, entered: i64) -> Result<()> {
        let client = self.session.client();
        loop {
            let found = client.get(&self.ready).await?;
            if found.kvs.iter().any(|ready| ready.mod_revision > entered) {
                return Ok(());
            }
            wait_for_change(client, Watch::new(&self.ready).filter(FilterType::Nodelete), found.header)
                .await?;
        }
    }
}

impl Entered {
    /// Waits until all parties have left.
    pub async fn leave(self) -> Result<()> {
        let Entered { barrier: DoubleBarrier { session, waiters, ready, .. }, place } = self;
        let client = session.client();
        let everyone = Keys::prefix(&waiters);
        let mut inside = client.send(oldest_first(everyone.clone()).keys_only()).await?.kvs;
        let youngest = inside.pop().map_or(0, |pair| pair.create_revision);
        let this_round =
            Get(RangeRequest { max_create_revision: youngest, ..oldest_first(everyone.clone()).0 });
        // Parties that use the Go client wait for the oldest key, so its owner must leave last.
        if inside.first().is_some_and(|oldest| oldest.key == place.key()) {
            let others = RangeRequest { min_create_revision: place.revision() + 1, ..this_round.0.clone() };
            session.while_alive(wait_until_none(client, Get(others))).await?;
        }
        place.unlock().await?;
        session.while_alive(wait_until_none(client, this_round)).await?;
        client.send(Txn::new().when(Compare::absent(everyone)).then(Delete::new(ready))).await.map(drop)
    }
}
