//! Software transactional memory. A closure's reads are recorded and its writes are buffered. They are then
//! committed in one transaction, whose conditions fail if something conflicts, and in that case the closure
//! runs again.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;

use crate::keys::copy;
use crate::pb::KeyValue;
use crate::{Client, Compare, Delete, Error, Get, Put, Result, Txn};

/// The isolation level of a transaction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Isolation {
    /// Like `Serializable`, and nothing that it writes has changed since its first read.
    #[default]
    SerializableSnapshot,
    /// Like `RepeatableRead`, and all reads see the revision of the first.
    Serializable,
    /// It commits only if nothing that it read has changed.
    RepeatableRead,
    /// It reads what is committed, and always commits.
    ReadCommitted,
}

/// One attempt at a transaction. Writes are held back until it commits, and its own reads see them.
#[derive(Debug)]
pub struct Stm {
    client: Client,
    isolation: Isolation,
    accesses: Arc<Mutex<ReadWriteSets>>,
}

#[derive(Debug, Default)]
struct ReadWriteSets {
    /// The revision of the first read, or 0 before there has been one.
    revision: i64,
    reads: BTreeMap<Bytes, Option<KeyValue>>,
    writes: BTreeMap<Bytes, Option<Bytes>>,
}

impl Client {
    /// Runs `body` and commits its writes, again and again until nothing conflicts. An error commits nothing.
    ///
    /// ```
    /// use retcd_client::recipes::Isolation;
    ///
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let member = retcd_server::embed::Server::temporary().await?;
    /// # let client = member.client();
    /// client.put("inbox", "letter").await?;
    /// client.stm(Isolation::default(), |mut stm| async move {
    ///     if let Some(letter) = stm.get("inbox").await? {
    ///         stm.delete("inbox");
    ///         stm.put("archive", letter);
    ///     }
    ///     retcd_client::Result::<()>::Ok(())
    /// }).await?;
    /// assert_eq!(client.get("archive").await?.kvs[0].value, "letter");
    /// # Ok(()) }
    /// ```
    pub async fn stm<T, E: From<Error>, F: Future<Output = Result<T, E>>>(
        &self,
        isolation: Isolation,
        mut body: impl FnMut(Stm) -> F,
    ) -> Result<T, E> {
        loop {
            let accesses = Arc::default();
            let outcome =
                body(Stm { client: self.clone(), isolation, accesses: Arc::clone(&accesses) }).await?;
            let commit = std::mem::take(&mut *accesses.lock()).into_txn(isolation);
            if self.send(commit).await?.succeeded {
                return Ok(outcome);
            }
        }
    }
}

impl Stm {
    /// The key's value, if it exists.
    pub async fn get(&mut self, key: impl AsRef<[u8]>) -> Result<Option<Bytes>> {
        let key = copy(key);
        let revision = {
            let accesses = self.accesses.lock();
            match (accesses.writes.get(&key), accesses.reads.get(&key)) {
                (Some(written), _) => return Ok(written.clone()),
                (None, Some(read)) => return Ok(read.as_ref().map(|pair| pair.value.clone())),
                (None, None) => accesses.revision,
            }
        };
        let is_pinned = matches!(self.isolation, Isolation::SerializableSnapshot | Isolation::Serializable);
        let mut found =
            self.client.send(Get::new(&key).revision(if is_pinned { revision } else { 0 })).await?;
        let mut accesses = self.accesses.lock();
        if revision == 0 {
            accesses.revision = found.header.unwrap_or_default().revision;
        }
        let read = accesses.reads.entry(key).or_insert(found.kvs.pop());
        Ok(read.as_ref().map(|pair| pair.value.clone()))
    }

    /// Sets the key at the commit.
    pub fn put(&mut self, key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) {
        self.accesses.lock().writes.insert(copy(key), Some(copy(value)));
    }

    /// Deletes the key at the commit.
    pub fn delete(&mut self, key: impl AsRef<[u8]>) {
        self.accesses.lock().writes.insert(copy(key), None);
    }
}

impl ReadWriteSets {
    fn into_txn(self, isolation: Isolation) -> Txn {
        let mut txn = Txn::new();
        if isolation != Isolation::ReadCommitted {
            for (key, read) in &self.reads {
                let mod_revision = read.as_ref().map_or(0, |pair| pair.mod_revision);
                txn = txn.when(Compare::mod_revision(key).equals(mod_revision));
            }
        }
        let guards_writes = isolation == Isolation::SerializableSnapshot && self.revision != 0;
        for (key, written) in self.writes {
            if guards_writes && !self.reads.contains_key(&key) {
                txn = txn.when(Compare::mod_revision(&key).less_than(self.revision + 1));
            }
            txn = match written {
                Some(value) => txn.then(Put::new(key, value)),
                None => txn.then(Delete::new(key)),
            };
        }
        txn
    }
}
