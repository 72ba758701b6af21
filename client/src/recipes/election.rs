//! Leader election. Each candidate has a key below the election's name, and the one with the oldest key is
//! the leader. The value of that key is what the leader publishes.

use bytes::Bytes;
use futures_util::stream;

use super::{Guard, Session, oldest_first, wait_for_change, wait_until_none};
use crate::keys::{copy, join};
use crate::pb::{KeyValue, RangeRequest, RangeResponse};
use crate::{Answers, Client, Error, Get, Keys, Put, Result, Txn, Watch};

/// An election. Candidates lead one at a time, in the order in which they campaigned. The leader publishes a
/// value.
///
/// ```
/// use retcd_client::recipes::{Election, Session};
///
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let member = retcd_server::embed::Server::temporary().await?;
/// # let client = member.client();
/// let election = Election::new(&client, "scheduler");
/// let leadership = election.campaign(&Session::new(&client, 10).await?, "10.0.0.7").await?;
/// assert_eq!(election.leader().await?.unwrap().value, "10.0.0.7");
/// leadership.resign().await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Election {
    client: Client,
    prefix: Bytes,
}

/// Proof of being the leader. Dropping it resigns in the background.
#[derive(Debug)]
#[must_use = "dropping it resigns"]
pub struct Leadership(Guard);

impl Election {
    /// No other keys may begin with `name` and a slash.
    pub fn new(client: &Client, name: impl AsRef<[u8]>) -> Election {
        Election { client: client.clone(), prefix: join(name.as_ref(), "/") }
    }

    /// Becomes a candidate, and waits to lead. Dropping the future withdraws. The session must have been made
    /// with this election's client.
    pub async fn campaign(&self, session: &Session, value: impl AsRef<[u8]>) -> Result<Leadership> {
        let value = copy(value);
        let reservation = session.reserve(&Guard::lease_key(session, &self.prefix)).await?;
        let guard = Guard::join(reservation, value).await?;
        guard.wait_behind(&self.prefix).await.map(Leadership)
    }

    /// The leader's key and value, or `None` if there is no candidate.
    pub async fn leader(&self) -> Result<Option<KeyValue>> {
        Ok(self.first().await?.kvs.pop())
    }

    /// The leader now, and whenever it or its value has changed. A slow reader skips to the latest.
    pub fn observe(&self) -> Answers<KeyValue> {
        Answers::new(stream::try_unfold((self.clone(), 0), |(election, reported)| async move {
            loop {
                let mut first = election.first().await?;
                let watch = match first.kvs.pop() {
                    Some(leader) if leader.mod_revision == reported => Watch::new(leader.key),
                    Some(leader) => return Ok(Some((leader.clone(), (election, leader.mod_revision)))),
                    None => Watch::new(Keys::prefix(&election.prefix)),
                };
                wait_for_change(&election.client, watch, first.header).await?;
            }
        }))
    }

    async fn first(&self) -> Result<RangeResponse> {
        self.client.send(oldest_first(Keys::prefix(&self.prefix)).limit(1)).await
    }
}

impl Leadership {
    /// The leader's key, with the means to fence writes.
    pub fn guard(&self) -> &Guard {
        &self.0
    }

    /// Publishes another value, without an election.
    pub async fn proclaim(&self, value: impl AsRef<[u8]>) -> Result<()> {
        let put = Put::new(self.0.key(), value).lease(self.0.session().lease());
        let answer = self.0.client().send(Txn::new().when(self.0.is_held()).then(put)).await?;
        if answer.succeeded { Ok(()) } else { Err(Error::ClaimLost) }
    }

    /// Waits until this term may be over, and says why.
    pub async fn lost(&self) -> Error {
        let own = Get(RangeRequest { max_create_revision: self.0.revision(), ..Get::new(self.0.key()).0 });
        let client = self.0.client().with_timeout(None);
        match self.0.session().while_alive(wait_until_none(&client, own)).await {
            Ok(()) => Error::ClaimLost,
            Err(error) => error,
        }
    }

    /// Lets the next candidate lead.
    pub async fn resign(self) -> Result<()> {
        self.0.unlock().await
    }
}
