//! Compares each imported key with what the cluster has, decides whether to write it, and writes in batches.
//! Without `--overwrite`, a key that someone else creates meanwhile is left as it is.

use std::collections::HashMap;

use retcd_client::pb::response_op::Response;
use retcd_client::pb::{KeyValue, LeaseGrantRequest};
use retcd_client::{self as client, Client, Compare, Get, Put, Refusal, Txn};

use super::input::ExportedKey;
use super::{Import, LostLeases};
use crate::{Failure, Result};

/// This stays below etcd's default limit of 128 operations, against which a nested transaction counts
/// together with its parent.
const BATCH_KEYS_MAX: usize = 120;
const BATCH_BYTES_MAX: usize = 512 << 10;
/// How often a batch is retried because a lease expired between checking it and writing the key.
const LEASE_RETRIES_MAX: usize = 3;

pub(super) struct ImportWriter<'a> {
    client: Client,
    flags: &'a Import,
    pending: Vec<ExportedKey>,
    /// The current batch size. It is halved whenever a batch turns out to exceed the cluster's limits.
    batch_keys_max: usize,
    is_lease_alive: HashMap<i64, bool>,
    pub counts: ImportCounts,
}

#[derive(Clone, Copy, Default)]
pub(super) struct ImportCounts {
    pub created: u64,
    pub overwritten: u64,
    pub unchanged: u64,
    pub kept: u64,
    pub skipped: u64,
}

impl ImportCounts {
    pub fn total(self) -> u64 {
        self.created + self.overwritten + self.unchanged + self.kept + self.skipped
    }
}

impl<'a> ImportWriter<'a> {
    pub fn new(client: Client, flags: &'a Import) -> ImportWriter<'a> {
        ImportWriter {
            client,
            flags,
            pending: Vec::new(),
            batch_keys_max: BATCH_KEYS_MAX,
            is_lease_alive: HashMap::new(),
            counts: ImportCounts::default(),
        }
    }

    /// Queues a key. The queue is flushed first if it is full, or if it has this key already.
    pub async fn push(&mut self, entry: ExportedKey) -> Result {
        let bytes: usize =
            self.pending.iter().chain([&entry]).map(|entry| entry.key.len() + entry.value.len()).sum();
        let is_repeat = self.pending.iter().any(|earlier| earlier.key == entry.key);
        if is_repeat || bytes > BATCH_BYTES_MAX || self.pending.len() >= self.batch_keys_max {
            self.flush().await?;
        }
        self.pending.push(entry);
        Ok(())
    }

    pub async fn flush(&mut self) -> Result {
        let pending = std::mem::take(&mut self.pending);
        let mut lease_retries = 0;
        let mut rest = &pending[..];
        while !rest.is_empty() {
            let batch = &rest[..rest.len().min(self.batch_keys_max)];
            match self.write(batch).await {
                Ok(counts) => {
                    self.counts = counts;
                    rest = &rest[batch.len()..];
                }
                Err(error) if is_too_much(&error) && batch.len() > 1 => self.batch_keys_max = batch.len() / 2,
                Err(error)
                    if error.refusal() == Some(Refusal::LeaseNotFound)
                        && lease_retries < LEASE_RETRIES_MAX =>
                {
                    self.is_lease_alive.clear();
                    lease_retries += 1;
                }
                Err(error) => {
                    let Failure { exit, message } = error.into();
                    return Err(exit.because(format_args!("at line {}: {message}", batch[0].line)));
                }
            }
        }
        Ok(())
    }

    /// Writes one batch in one transaction. It returns the counts with this batch added, and leaves
    /// `self.counts` alone so that a failed batch can be retried.
    async fn write(&mut self, batch: &[ExportedKey]) -> client::Result<ImportCounts> {
        let mut counts = self.counts;
        let mut txn = Txn::new();
        let mut has_writes = false;
        for (entry, present) in batch.iter().zip(self.read(batch).await?) {
            let is_same =
                |lease| present.as_ref().is_some_and(|pair| pair.value == entry.value && pair.lease == lease);
            if is_same(entry.lease) {
                counts.unchanged += 1;
                continue;
            }
            // The lease is looked up only now, so that none is granted for a key that is not written.
            let is_wanted = present.is_none() || self.flags.overwrite;
            match self.lease_for(entry, is_wanted).await? {
                Some(lease) if is_same(lease) => counts.unchanged += 1,
                _ if !is_wanted => counts.kept += 1,
                None => counts.skipped += 1,
                Some(lease) => {
                    let put = Put::new(&entry.key, &entry.value).lease(lease);
                    if present.is_some() {
                        counts.overwritten += 1;
                    } else {
                        counts.created += 1;
                    }
                    has_writes = true;
                    txn = if self.flags.overwrite {
                        txn.then(put)
                    } else {
                        txn.then(Txn::new().when(Compare::absent(&entry.key)).then(put))
                    };
                }
            }
        }
        if has_writes && !self.flags.dry_run {
            let steps = self.client.send(txn).await?.responses.into_iter().flat_map(|step| step.response);
            let made_meanwhile = steps
                .filter(|step| matches!(step, Response::ResponseTxn(create) if !create.succeeded))
                .count();
            counts.created -= made_meanwhile as u64;
            counts.kept += made_meanwhile as u64;
        }
        Ok(counts)
    }

    /// What the cluster now has for each key of the batch, in order.
    async fn read(
        &self,
        batch: &[ExportedKey],
    ) -> client::Result<impl Iterator<Item = Option<KeyValue>> + use<>> {
        let reads = batch.iter().fold(Txn::new(), |txn, entry| txn.then(Get::new(&entry.key)));
        Ok(self.client.send(reads).await?.responses.into_iter().map(|step| match step.response {
            Some(Response::ResponseRange(mut found)) => found.kvs.pop(),
            _ => None,
        }))
    }

    /// The lease to write the key with, or `None` to leave the key out.
    async fn lease_for(&mut self, entry: &ExportedKey, may_grant: bool) -> client::Result<Option<i64>> {
        let id = entry.lease;
        if id != 0 && !self.is_lease_alive.contains_key(&id) {
            let with_keys = false;
            let is_alive = self.client.lease_time_to_live(id, with_keys).await?.ttl >= 0;
            self.is_lease_alive.insert(id, is_alive);
        }
        match (self.flags.lost_leases, entry.lease_ttl_secs) {
            _ if id == 0 || self.is_lease_alive[&id] => Ok(Some(id)),
            (LostLeases::Detach, _) => Ok(Some(0)),
            (LostLeases::Regrant, Some(ttl)) if may_grant => {
                if !self.flags.dry_run {
                    self.client.send(LeaseGrantRequest { id, ttl }).await?;
                }
                self.is_lease_alive.insert(id, true);
                Ok(Some(id))
            }
            _ => Ok(None),
        }
    }
}

/// Whether the request exceeded a limit of the client, of gRPC or of the member. Nothing was applied then.
fn is_too_much(error: &client::Error) -> bool {
    match error {
        client::Error::Invalid(_) => true,
        client::Error::Rpc(status) => status.message().contains("larger than max"),
        _ => matches!(error.refusal(), Some(Refusal::TooManyOps | Refusal::RequestTooLarge)),
    }
}
