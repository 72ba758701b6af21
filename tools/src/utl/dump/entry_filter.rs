//! Selects the entries that `dump wal` shows. The flags and the names of the types are those of
//! etcd-dump-logs.

use std::ops::Range;
use std::path::PathBuf;

use clap::{Args, ValueEnum};
use retcd_disk::OsDisk;
use retcd_formats::etcdserverpb::TxnRequest;
use retcd_formats::etcdserverpb::request_op::Request;
use retcd_formats::logpb::LoggedRequest;
use retcd_formats::logpb::logged_request::StoreRequest;
use retcd_formats::{KeyRange, LogIndex, Payload};
use retcd_snap::SnapName;
use retcd_wal::{Frame, RecordContent};

use super::KeyFilter;
use crate::Result;
use crate::utl::keys::OwnedKeyRange;

#[derive(Args)]
pub(super) struct EntryFlags {
    /// Only entries from this index on
    #[arg(long, value_name = "INDEX", conflicts_with = "start_snap")]
    start_index: Option<u64>,
    /// Only entries after the snapshot in this .snap file
    #[arg(long, value_name = "FILE")]
    start_snap: Option<PathBuf>,
    /// Only entries before this index
    #[arg(long, value_name = "INDEX")]
    end_index: Option<u64>,
    /// Only entries of these types
    #[arg(long, value_name = "TYPES", value_delimiter = ',', ignore_case = true)]
    entry_type: Vec<EntryType>,
    #[command(flatten)]
    keys: KeyFilter,
}

#[derive(Clone, Copy, ValueEnum)]
#[value(rename_all = "verbatim")]
enum EntryType {
    Normal,
    ConfigChange,
    /// Of the v2 API
    Request,
    /// Of the v3 API
    InternalRaftRequest,
    IRRRange,
    IRRPut,
    IRRDeleteRange,
    IRRTxn,
    IRRCompaction,
    IRRLeaseGrant,
    IRRLeaseRevoke,
    IRRLeaseCheckpoint,
}

pub(super) struct EntryFilter<'a> {
    indexes: Range<LogIndex>,
    types: &'a [EntryType],
    keys: Option<OwnedKeyRange>,
}

impl EntryFlags {
    /// The filter that the flags describe, or `None` if none was given. Only without a filter are the records
    /// shown that are not entries.
    pub fn filter(&self) -> Result<Option<EntryFilter<'_>>> {
        let snapshot =
            self.start_snap.as_ref().map(|path| retcd_snap::read_snap_file(&OsDisk, path)).transpose()?;
        let start = snapshot
            .map(|snapshot| SnapName::of(&snapshot).index.saturating_add(1))
            .or(self.start_index.map(LogIndex));
        let types = &*self.entry_type;
        let keys = self.keys.keys();
        let is_given = start.is_some() || self.end_index.is_some() || !types.is_empty() || keys.is_some();
        let indexes = start.unwrap_or_default()..self.end_index.map_or(LogIndex::MAX, LogIndex);
        Ok(is_given.then_some(EntryFilter { indexes, types, keys }))
    }
}

impl EntryFilter<'_> {
    /// Whether the frame is shown. One that cannot be decoded passes, so that its damage is reported.
    pub fn passes(&self, frame: &Frame) -> bool {
        let entry = match frame.decode() {
            Ok(RecordContent::Entry(entry)) => entry,
            other => return other.is_err(),
        };
        let is_wanted = |payload: Payload| {
            (self.types.is_empty() || self.types.iter().any(|wanted| wanted.includes(&payload)))
                && self.keys.as_ref().is_none_or(|keys| names(store_request(&payload), keys.range()))
        };
        self.indexes.contains(&entry.log_index()) && Payload::decode(&entry).ok().is_none_or(is_wanted)
    }
}

impl EntryType {
    fn includes(self, payload: &Payload) -> bool {
        use EntryType::*;
        match self {
            Normal => !ConfigChange.includes(payload),
            ConfigChange => matches!(payload, Payload::MemberChange { .. }),
            Request => matches!(payload, Payload::V2(_)),
            InternalRaftRequest => matches!(payload, Payload::Request(_)),
            _ => matches!(
                (self, store_request(payload)),
                (IRRRange, Some(StoreRequest::Range(_)))
                    | (IRRPut, Some(StoreRequest::Put(_)))
                    | (IRRDeleteRange, Some(StoreRequest::DeleteRange(_)))
                    | (IRRTxn, Some(StoreRequest::Txn(_)))
                    | (IRRCompaction, Some(StoreRequest::Compaction(_)))
                    | (IRRLeaseGrant, Some(StoreRequest::LeaseGrant(_)))
                    | (IRRLeaseRevoke, Some(StoreRequest::LeaseRevoke(_)))
                    | (IRRLeaseCheckpoint, Some(StoreRequest::LeaseCheckpoint(_)))
            ),
        }
    }
}

fn store_request(payload: &Payload) -> Option<&StoreRequest> {
    if let Payload::Request(LoggedRequest { store_request: store, .. }) = payload {
        store.as_ref()
    } else {
        None
    }
}

/// Whether the request names one of the keys, by itself or within a range.
fn names(request: Option<&StoreRequest>, keys: KeyRange<'_>) -> bool {
    match request {
        Some(StoreRequest::Put(put)) => keys.contains(&put.key),
        Some(StoreRequest::Range(range)) => overlaps(keys, &range.key, &range.range_end),
        Some(StoreRequest::DeleteRange(range)) => overlaps(keys, &range.key, &range.range_end),
        Some(StoreRequest::Txn(txn)) => txn_names(txn, keys),
        _ => false,
    }
}

/// Whether any comparison or request of the transaction, at any depth, names one of the keys.
fn txn_names(outermost: &TxnRequest, keys: KeyRange<'_>) -> bool {
    let mut waiting = vec![outermost];
    while let Some(txn) = waiting.pop() {
        let requests = txn.success.iter().chain(&txn.failure).filter_map(|op| op.request.as_ref());
        for request in requests {
            let is_named = match request {
                Request::RequestPut(put) => keys.contains(&put.key),
                Request::RequestRange(range) => overlaps(keys, &range.key, &range.range_end),
                Request::RequestDeleteRange(range) => overlaps(keys, &range.key, &range.range_end),
                Request::RequestTxn(nested) => {
                    waiting.push(nested);
                    continue;
                }
            };
            if is_named {
                return true;
            }
        }
        if txn.compare.iter().any(|compare| overlaps(keys, &compare.key, &compare.range_end)) {
            return true;
        }
    }
    false
}

fn overlaps(keys: KeyRange<'_>, key: &[u8], range_end: &[u8]) -> bool {
    keys.overlaps(KeyRange::new(key, range_end))
}
