//! Distributed queues. Each item is a key. A consumer takes one by deleting it in a transaction, so no two
//! consumers get the same item.

use bytes::Bytes;

use super::{oldest_first, timed_key, wait_for_change};
use crate::keys::{copy, join};
use crate::pb::range_request::{SortOrder, SortTarget};
use crate::pb::watch_create_request::FilterType;
use crate::{Client, Compare, Delete, Error, Get, Keys, Put, Result, Txn, Watch};

/// First in, first out, for any number of producers and consumers.
///
/// An item goes to at most one consumer. It is lost if that one fails, or drops the future, while taking it.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let member = retcd_server::embed::Server::temporary().await?;
/// # let client = member.client();
/// let jobs = retcd_client::recipes::Queue::new(&client, "jobs");
/// jobs.push("backup").await?;
/// assert_eq!(jobs.pop().await?, "backup");
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Queue {
    client: Client,
    name: Bytes,
}

/// A [`Queue`] whose items with the lowest priority number come first.
#[derive(Clone, Debug)]
pub struct PriorityQueue {
    client: Client,
    prefix: Bytes,
}

impl Queue {
    /// No other keys may begin with `name` and a slash.
    pub fn new(client: &Client, name: impl AsRef<[u8]>) -> Queue {
        Queue { client: client.clone(), name: copy(name) }
    }

    /// Adds an item at the end.
    pub async fn push(&self, item: impl AsRef<[u8]>) -> Result<()> {
        loop {
            let key = timed_key(&self.name);
            let create = Txn::new().when(Compare::absent(&key)).then(Put::new(&key, &item));
            if self.client.send(create).await?.succeeded {
                return Ok(());
            }
        }
    }

    /// Takes the oldest item, waiting for one if need be.
    pub async fn pop(&self) -> Result<Bytes> {
        take_first(&self.client, Keys::prefix(join(&self.name, "/")), oldest_first).await
    }
}

impl PriorityQueue {
    /// No other keys may begin with `name` and a slash.
    pub fn new(client: &Client, name: impl AsRef<[u8]>) -> PriorityQueue {
        PriorityQueue { client: client.clone(), prefix: join(name.as_ref(), "/") }
    }

    /// Adds an item after the others of its priority.
    pub async fn push(&self, item: impl AsRef<[u8]>, priority: u16) -> Result<()> {
        let level = join(&self.prefix, format!("{priority:05}"));
        // Every producer of this priority writes this key. Its revision shows whether another producer added
        // an item between the read and the write below.
        let conflict_key = join(b"__", &level);
        let last =
            Get::new(Keys::prefix(&level)).sort(SortTarget::Key, SortOrder::Descend).limit(1).keys_only();
        loop {
            let found = self.client.send(last.clone()).await?;
            let sequence = match found.kvs.first() {
                Some(pair) => sequence_after(&pair.key)?,
                None => 0,
            };
            let read_revision = found.header.unwrap_or_default().revision;
            let append = Txn::new()
                .when(Compare::mod_revision(&conflict_key).less_than(read_revision + 1))
                .then(Put::new(&conflict_key, ""))
                .then(Put::new(join(&level, format!("/{sequence:016}")), &item));
            if self.client.send(append).await?.succeeded {
                return Ok(());
            }
        }
    }

    /// Takes the most urgent item, waiting for one if need be.
    pub async fn pop(&self) -> Result<Bytes> {
        take_first(&self.client, Keys::prefix(&self.prefix), Get::new).await
    }
}

/// Deletes the first item in the order of `in_order`, and returns its value. Waits while there is none.
async fn take_first(client: &Client, items: Keys, in_order: fn(Keys) -> Get) -> Result<Bytes> {
    loop {
        let mut found = client.send(in_order(items.clone()).limit(1)).await?;
        let Some(first) = found.kvs.pop() else {
            wait_for_change(client, Watch::new(items.clone()).filter(FilterType::Nodelete), found.header)
                .await?;
            continue;
        };
        let untouched = Compare::mod_revision(&first.key).equals(first.mod_revision);
        if client.send(Txn::new().when(untouched).then(Delete::new(&first.key))).await?.succeeded {
            return Ok(first.value);
        }
    }
}

fn sequence_after(key: &[u8]) -> Result<u64> {
    let next = String::from_utf8_lossy(key)
        .rsplit('/')
        .next()
        .and_then(|last| last.parse::<u64>().ok()?.checked_add(1));
    next.ok_or_else(|| {
        Error::Invalid(format!("{} is not an item of this queue; delete it", key.escape_ascii()))
    })
}
