//! Checks that need no state. They run before a request is proposed, never when it is applied.

use std::collections::BTreeSet;

use retcd_formats::etcdserverpb::range_request::{SortOrder, SortTarget};
use retcd_formats::etcdserverpb::request_op::Request;
use retcd_formats::etcdserverpb::{DeleteRangeRequest, PutRequest, RangeRequest, RequestOp, TxnRequest};
use retcd_formats::{KeyRange, Refusal};

use super::spans::Spans;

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
    txn_shape(request, ops_max)?;
    // A lone plain operation cannot clash with itself, and is all that most transactions hold.
    let may_clash = |ops: &&Vec<RequestOp>| ops.len() > 1 || nested(ops).next().is_some();
    [&request.success, &request.failure]
        .into_iter()
        .filter(may_clash)
        .try_for_each(|ops| Writes::of(ops).and_then(|_| keeps_nothing_deleted(ops)).map(drop))
}

/// etcd lets a put through that keeps the value or lease of a key which the same transaction has just
/// deleted, and then every member crashes on applying it. No such entry may get into the log.
///
/// Returns the keys of which something may be kept, and those that may be deleted.
fn keeps_nothing_deleted(ops: &[RequestOp]) -> Result<(Vec<&[u8]>, Spans<'_>), Refusal> {
    let (mut kept, mut deleted) = (Vec::new(), Spans::default());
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
                let (success, failure) =
                    (keeps_nothing_deleted(&nested.success)?, keeps_nothing_deleted(&nested.failure)?);
                require(
                    !success.0.iter().chain(&failure.0).any(|key| deleted.contains(key)),
                    Refusal::DuplicateKey,
                )?;
                kept.extend(success.0.into_iter().chain(failure.0));
                deleted.add_all(success.1);
                deleted.add_all(failure.1);
            }
            _ => {}
        }
    }
    Ok((kept, deleted))
}

/// Each level of nesting may use what its longest list leaves of `ops_max`.
fn txn_shape(request: &TxnRequest, ops_max: usize) -> Result<(), Refusal> {
    let longest = request.compare.len().max(request.success.len()).max(request.failure.len());
    let ops_left = ops_max.checked_sub(longest).ok_or(Refusal::TooManyOps)?;
    request.compare.iter().try_for_each(|compare| key(&compare.key))?;
    request.success.iter().chain(&request.failure).try_for_each(|op| match &op.request {
        Some(Request::RequestRange(request)) => range(request),
        Some(Request::RequestPut(request)) => put(request),
        Some(Request::RequestDeleteRange(request)) => delete_range(request),
        Some(Request::RequestTxn(request)) => txn_shape(request, ops_left),
        None => Err(Refusal::KeyNotFound),
    })
}

/// What a list of operations may write. A key may not be put twice, or both put and deleted.
///
/// etcd misses two clashes, and so must we: a delete to the end of the keyspace, and a delete in a
/// nested transaction that follows the one with the put.
#[derive(Default)]
struct Writes<'a> {
    puts: BTreeSet<&'a [u8]>,
    deletes: Spans<'a>,
}

impl<'a> Writes<'a> {
    fn of(ops: &'a [RequestOp]) -> Result<Writes<'a>, Refusal> {
        let mut writes = Writes::default();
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
            let (success, failure) = (Writes::of(&txn.success)?, Writes::of(&txn.failure)?);
            success.puts.union(&failure.puts).try_for_each(|key| writes.put(key))?;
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
        require(self.puts.insert(key) && !self.deletes.contains(key), Refusal::DuplicateKey)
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
