//! The calls that read, write and delete keys, and the builders for their requests. A builder can also be a
//! step of a transaction.

use futures_util::TryStreamExt;

use crate::keys::copy;
use crate::pb::range_request::{SortOrder, SortTarget};
use crate::pb::*;
use crate::request::operation;
use crate::{Answers, Client, Keys, Result};

/// A read, for [`Client::send`] or a [`Txn`](crate::Txn). Rarer options are fields of [`RangeRequest`].
#[derive(Clone, Debug)]
#[must_use]
pub struct Get(pub(crate) RangeRequest);

/// A write, for [`Client::send`] or a [`Txn`](crate::Txn). Rarer options are fields of [`PutRequest`].
#[derive(Clone, Debug)]
#[must_use]
pub struct Put(PutRequest);

/// A deletion, for [`Client::send`] or a [`Txn`](crate::Txn).
#[derive(Clone, Debug)]
#[must_use]
pub struct Delete(DeleteRangeRequest);

operation!(Get, RangeRequest -> RangeResponse, RequestRange);
operation!(Put, PutRequest -> PutResponse, RequestPut);
operation!(Delete, DeleteRangeRequest -> DeleteRangeResponse, RequestDeleteRange);

impl Client {
    /// Reads keys as they are now.
    pub async fn get(&self, keys: impl Into<Keys>) -> Result<RangeResponse> {
        self.send(Get::new(keys)).await
    }

    /// Sets a key.
    pub async fn put(&self, key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> Result<PutResponse> {
        self.send(Put::new(key, value)).await
    }

    /// Deletes keys.
    pub async fn delete(&self, keys: impl Into<Keys>) -> Result<DeleteRangeResponse> {
        self.send(Delete::new(keys)).await
    }

    /// Discards the history before `revision`.
    pub async fn compact(&self, revision: i64) -> Result<CompactionResponse> {
        self.send(CompactionRequest { revision, physical: false }).await
    }

    /// Reads a large range in pieces, all at one revision. Only the last has `header`, `more` and `count`.
    ///
    /// This is RangeStream, which needs retcd or etcd 3.7, and keys in their own order.
    pub async fn get_in_pieces(&self, Get(mut range): Get) -> Result<Answers<RangeResponse>> {
        self.namespace.prefix_range(&mut range);
        let pieces = self.read_stream("/etcdserverpb.KV/RangeStream", range).await?;
        let namespace = self.namespace.clone();
        Ok(Answers::new(pieces.map_ok(move |piece: RangeStreamResponse| {
            let mut piece = piece.range_response.unwrap_or_default();
            namespace.strip_range(&mut piece);
            piece
        })))
    }
}

impl Get {
    /// A linearizable read of the newest revision, in key order.
    pub fn new(keys: impl Into<Keys>) -> Get {
        let (key, range_end) = keys.into().into_bounds();
        Get(RangeRequest { key, range_end, ..Default::default() })
    }

    /// Returns at most this many keys.
    pub fn limit(self, limit: i64) -> Get {
        Get(RangeRequest { limit, ..self.0 })
    }

    /// Reads as of this revision.
    pub fn revision(self, revision: i64) -> Get {
        Get(RangeRequest { revision, ..self.0 })
    }

    /// Sorts before the limit is applied.
    pub fn sort(self, target: SortTarget, order: SortOrder) -> Get {
        Get(RangeRequest { sort_target: target.into(), sort_order: order.into(), ..self.0 })
    }

    /// Asks only one member, which needs no quorum and may be behind.
    pub fn serializable(self) -> Get {
        Get(RangeRequest { serializable: true, ..self.0 })
    }

    /// Leaves out the values.
    pub fn keys_only(self) -> Get {
        Get(RangeRequest { keys_only: true, ..self.0 })
    }

    /// Returns only the number of keys.
    pub fn count_only(self) -> Get {
        Get(RangeRequest { count_only: true, ..self.0 })
    }
}

impl Put {
    /// Sets the key, and detaches it from any lease.
    pub fn new(key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> Put {
        Put(PutRequest { key: copy(key), value: copy(value), ..Default::default() })
    }

    /// Attaches the key to this lease, so that it is deleted when the lease ends.
    pub fn lease(self, lease: i64) -> Put {
        Put(PutRequest { lease, ..self.0 })
    }

    /// Also returns what the key held.
    pub fn prev_kv(self) -> Put {
        Put(PutRequest { prev_kv: true, ..self.0 })
    }
}

impl Delete {
    /// Deletes those of the keys that exist.
    pub fn new(keys: impl Into<Keys>) -> Delete {
        let (key, range_end) = keys.into().into_bounds();
        Delete(DeleteRangeRequest { key, range_end, prev_kv: false })
    }

    /// Also returns what was deleted.
    pub fn prev_kv(self) -> Delete {
        Delete(DeleteRangeRequest { prev_kv: true, ..self.0 })
    }
}
