//! The checks of KV requests that need no state. They run before a request is proposed, never when it is
//! applied.

use std::collections::BTreeSet;

use retcd_formats::etcdserverpb::range_request::{SortOrder, SortTarget};
use retcd_formats::etcdserverpb::request_op::Request;
use retcd_formats::etcdserverpb::{DeleteRangeRequest, PutRequest, RangeRequest, RequestOp, TxnRequest};
use retcd_formats::{KeyRange, Refusal};

use super::range_set::KeyRangeSet;

pub fn range(request: &RangeRequest) -> Result<(), Refusal> {
    key(&request.key)?;
    let known =
        SortOrder::try_from(request.sort_order).is_ok() && SortTarget::try_from(request.sort_target).is_ok();
    require(known, Refusal::InvalidSortOption)
}

/// Why RangeStream cannot serve a valid request, if it cannot.
pub fn unstreamable(request: &RangeRequest) -> Option<&'static str> {
    match (request.sort_order(), request.sort_target()) {
        (SortOrder::None, _) | (SortOrder::Ascend, SortTarget::Key) => {
            super::range::has_filters(request).then_some("RangeStream does not support revision filters")
        }
        _ => Some("RangeStream does not support custom sort orders"),
    }
}

pub fn put(request: &PutRequest) -> Result<(), Refusal> {
    key(&request.key)?;
    require(!request.ignore_value || request.value.is_empty(), Refusal::ValueProvided)?;
    require(!request.ignore_lease || request.lease == 0, Refusal::LeaseProvided)
}

pub fn delete_range(request: &DeleteRangeRequest) -> Result<(), Refusal> {
    key(&request.key)
}

pub fn txn(request: &TxnRequest, ops_max: usize) -> Result<(), Refusal> {
    check_txn_shape(request, ops_max)?;
    for ops in [&request.success, &request.failure] {
        // Most branches hold a single plain operation, which cannot conflict with itself.
        let may_conflict = ops.len() > 1 || nested(ops).next().is_some();
        if may_conflict {
            TxnWrites::of(ops)?;
            check_kept_keys(ops)?;
        }
    }
    Ok(())
}

/// The keys that a list of operations may keep or delete, whichever nested branches run.
struct KeptAndDeleted<'a> {
    /// The keys of puts with `ignore_value` or `ignore_lease`.
    kept: Vec<&'a [u8]>,
    deleted: KeyRangeSet<'a>,
}

/// Refuses a put that keeps the value or the lease of a key which the same transaction has just deleted.
/// etcd accepts such a put, and then every member crashes on applying it, so it must never get into the log.
fn check_kept_keys(ops: &[RequestOp]) -> Result<KeptAndDeleted<'_>, Refusal> {
    let mut kept = Vec::new();
    let mut deleted = KeyRangeSet::default();
    for op in ops {
        match &op.request {
            Some(Request::RequestDeleteRange(delete)) => {
                deleted.add(KeyRange::new(&delete.key, &delete.range_end))
            }
            Some(Request::RequestPut(put)) if put.ignore_value || put.ignore_lease => {
                require(!deleted.contains(&put.key), Refusal::DuplicateKey)?;
                kept.push(&put.key[..]);
            }
            Some(Request::RequestTxn(nested)) => {
                let success = check_kept_keys(&nested.success)?;
                let failure = check_kept_keys(&nested.failure)?;
                for key in success.kept.into_iter().chain(failure.kept) {
                    require(!deleted.contains(key), Refusal::DuplicateKey)?;
                    kept.push(key);
                }
                deleted.add_all(success.deleted);
                deleted.add_all(failure.deleted);
            }
            _ => {}
        }
    }
    Ok(KeptAndDeleted { kept, deleted })
}

/// Checks the number of operations, and each operation by itself. A nested transaction may have as many
/// operations as its parent's longest list leaves of `ops_max`.
fn check_txn_shape(request: &TxnRequest, ops_max: usize) -> Result<(), Refusal> {
    let longest = request.compare.len().max(request.success.len()).max(request.failure.len());
    let ops_left = ops_max.checked_sub(longest).ok_or(Refusal::TooManyOps)?;
    for compare in &request.compare {
        key(&compare.key)?;
    }
    for op in request.success.iter().chain(&request.failure) {
        match &op.request {
            Some(Request::RequestRange(request)) => range(request)?,
            Some(Request::RequestPut(request)) => put(request)?,
            Some(Request::RequestDeleteRange(request)) => delete_range(request)?,
            Some(Request::RequestTxn(request)) => check_txn_shape(request, ops_left)?,
            None => return Err(Refusal::KeyNotFound),
        }
    }
    Ok(())
}

/// What a list of operations may write. A key may not be put twice, or both put and deleted.
///
/// etcd misses two such conflicts, so retcd must accept them too: a delete to the end of the keyspace, and a
/// delete in a nested transaction that follows the one with the put.
#[derive(Default)]
struct TxnWrites<'a> {
    puts: BTreeSet<&'a [u8]>,
    deletes: KeyRangeSet<'a>,
}

impl<'a> TxnWrites<'a> {
    fn of(ops: &'a [RequestOp]) -> Result<TxnWrites<'a>, Refusal> {
        let mut writes = TxnWrites::default();
        for op in ops {
            if let Some(Request::RequestDeleteRange(delete)) = &op.request {
                let range = KeyRange::new(&delete.key, &delete.range_end);
                if !matches!(range, KeyRange::From(_)) {
                    writes.deletes.add(range);
                }
            }
        }
        for txn in nested(ops) {
            // Only one branch runs, so the two may write the same keys.
            let success = TxnWrites::of(&txn.success)?;
            let failure = TxnWrites::of(&txn.failure)?;
            for &key in success.puts.union(&failure.puts) {
                writes.put(key)?;
            }
            writes.deletes.add_all(success.deletes);
            writes.deletes.add_all(failure.deletes);
        }
        for op in ops {
            if let Some(Request::RequestPut(put)) = &op.request {
                writes.put(&put.key)?;
            }
        }
        Ok(writes)
    }

    fn put(&mut self, key: &'a [u8]) -> Result<(), Refusal> {
        let is_first_put = self.puts.insert(key);
        require(is_first_put && !self.deletes.contains(key), Refusal::DuplicateKey)
    }
}

fn nested(ops: &[RequestOp]) -> impl Iterator<Item = &TxnRequest> {
    ops.iter().filter_map(|op| match &op.request {
        Some(Request::RequestTxn(txn)) => Some(txn),
        _ => None,
    })
}

fn key(key: &[u8]) -> Result<(), Refusal> {
    require(!key.is_empty(), Refusal::EmptyKey)
}

fn require(condition: bool, refusal: Refusal) -> Result<(), Refusal> {
    if condition { Ok(()) } else { Err(refusal) }
}
