//! Checks a db's rows against the puts in a log that does not go back to any base, and so cannot be replayed.
//!
//! No file says which revision an entry made. But rows are a subsequence of the logged puts, so the
//! two can be lined up from their ends. A row that matches no put is either older than the log or
//! altered, and it is altered if older rows are known to be in the log and a put of its shape lies where
//! it should. The log also holds puts that failed, and one of those may repeat a row from long before.
//! So only an *anchor*, a put that had no cause to fail, shows that its row is in the log.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::hash::{BuildHasher, RandomState};

use retcd_core::ROOT;
use retcd_formats::etcdserverpb::alarm_request::AlarmAction;
use retcd_formats::etcdserverpb::compare::TargetUnion;
use retcd_formats::etcdserverpb::request_op::Request;
use retcd_formats::etcdserverpb::{Compare, PutRequest, RequestOp, TxnRequest};
use retcd_formats::logpb::logged_request::{AdminRequest, StoreRequest};
use retcd_formats::raftpb::Entry;
use retcd_formats::schema::{self, EtcdBucket};
use retcd_formats::{KeyValueRef, LeaseId, LogIndex, Payload, Revision, RowKey};
use retcd_mvcc::{CommittedDb, OfflineStore, Row};

use crate::entries::operations;
use crate::{DirContents, Error, Result};

/// How many anchors must precede a row before it is known to be in the log. A write that is sent twice fails
/// once, so one anchor can still mislead.
const ANCHORS_MIN: usize = 3;

pub(crate) struct LoggedPuts {
    hasher: RandomState,
    /// The puts in log order, through the db's last entry.
    puts: Vec<LoggedPut>,
    /// The positions in `puts`, sorted by fingerprint and then ascending.
    sorted: Vec<usize>,
    /// The puts of the entries after the db's last.
    later: HashSet<PutFingerprint>,
    /// The hashes of keys that were put with `ignore_value` or `ignore_lease`, whose rows match no put.
    unmatchable_keys: HashSet<u64>,
}

struct LoggedPut {
    fingerprint: PutFingerprint,
    index: LogIndex,
    is_anchor: bool,
}

/// What a put and its row have in common: hashes of the key and the value, the lease, and their total length.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct PutFingerprint {
    key: u64,
    value: u64,
    lease: LeaseId,
    bytes: usize,
}

/// The result of comparing a db's rows with the logged puts.
#[derive(Default)]
pub(crate) struct PutComparison {
    /// The rows after this revision are known to be in the log, and have been compared.
    pub since_revision: Option<Revision>,
    pub corrections: Vec<Correction>,
    /// Whether the last row was put after the entry that the db claims as its last.
    pub is_ahead: bool,
    /// Whether the log has made rows up to that entry, and the db has none of them.
    pub is_foreign: bool,
}

/// What an altered row should hold.
pub(crate) struct Correction {
    pub row: RowKey,
    pub key: Vec<u8>,
    pub encoded: Vec<u8>,
}

impl LoggedPuts {
    /// Collects the puts of the consecutive entries on both sides of the db's last entry.
    pub fn around(dir_contents: &DirContents, db: &CommittedDb) -> Result<LoggedPuts> {
        let mut logged_puts = LoggedPuts {
            hasher: RandomState::new(),
            puts: Vec::new(),
            sorted: Vec::new(),
            later: HashSet::new(),
            unmatchable_keys: HashSet::new(),
        };
        let applied = db.applied.index;
        let has_alarm = !db.reader.rows(EtcdBucket::Alarm, |_, _| Ok(()))?.is_empty();
        let has_auth = db.reader.get(schema::AUTH_ENABLED, |flag| Ok(flag == [1]))?.unwrap_or(false);
        let span = dir_contents.log.state.spans().find(|span| span.contains(&applied)).unwrap_or_default();
        // Before this position, alarms and auth were not as the db has them.
        let mut settled = 0;
        dir_contents.for_each_entry(span, |entry| {
            let Some(logged) = LoggedWrite::of(entry) else { return Ok(()) };
            if entry.log_index() <= applied && logged.changes_alarms_or_auth {
                settled = logged_puts.puts.len();
            }
            let is_allowed = !has_alarm && (!has_auth || logged.is_by_root);
            for (put, is_sure) in logged.puts {
                let fingerprint = logged_puts.fingerprint(&put.key, &put.value, LeaseId(put.lease));
                if entry.log_index() > applied {
                    logged_puts.later.insert(fingerprint);
                } else if put.ignore_value || put.ignore_lease {
                    logged_puts.unmatchable_keys.insert(fingerprint.key);
                } else {
                    logged_puts.puts.push(LoggedPut {
                        fingerprint,
                        index: entry.log_index(),
                        is_anchor: is_sure && is_allowed,
                    });
                }
            }
            Ok(())
        })?;
        for put in &mut logged_puts.puts[..settled] {
            put.is_anchor = false;
        }
        let mut sorted = Vec::from_iter(0..logged_puts.puts.len());
        sorted.sort_by_key(|&position| logged_puts.puts[position].fingerprint);
        Ok(LoggedPuts { sorted, ..logged_puts })
    }

    /// The entry that wrote a row, if only one could have.
    pub fn index_of(&self, row: &Row<'_>) -> Option<LogIndex> {
        match *self.positions_of(self.fingerprint_of(row)?) {
            [only] => Some(self.puts[only].index),
            _ => None,
        }
    }

    /// Lines the db's last rows up with the puts, and finds the rows that have been altered.
    pub fn examine(&self, dir_contents: &DirContents, offline_store: &OfflineStore) -> Result<PutComparison> {
        // Only the newest rows can be in the log, so at most one more is kept than there are puts.
        let mut rows = VecDeque::new();
        offline_store.for_each_row(|row| {
            if let Some(fingerprint) = self.fingerprint_of(row) {
                rows.push_back((row.key, fingerprint));
            }
            if rows.len() > self.puts.len() + 1 {
                rows.pop_front();
            }
            Ok::<(), Error>(())
        })?;
        let is_ahead = |(_, last): &(_, PutFingerprint)| {
            self.positions_of(*last).is_empty() && self.later.contains(last)
        };
        let is_foreign = self.puts.iter().any(|put| put.is_anchor)
            && rows.iter().all(|(_, fingerprint)| self.positions_of(*fingerprint).is_empty());
        let mut comparison = PutComparison {
            is_ahead: rows.back().is_some_and(is_ahead),
            is_foreign,
            ..PutComparison::default()
        };

        // The rows are matched from the newest back. An unmatched row becomes a suspect once an older row
        // matches, which bounds where its put can be. It stays one only if enough anchors are older than it.
        let mut unmatched = Vec::new();
        let mut suspects = BTreeMap::new();
        let mut anchors = Vec::new();
        let mut end = self.puts.len();
        for &(row, fingerprint) in rows.iter().rev() {
            let positions = self.positions_of(fingerprint);
            let Some(&position) = positions[..positions.partition_point(|&at| at < end)].last() else {
                unmatched.push((row, fingerprint));
                continue;
            };
            for (row, fingerprint) in unmatched.drain(..) {
                let alike =
                    self.puts[position + 1..end].iter().filter(|put| put.fingerprint.resembles(fingerprint));
                suspects.insert(row, Vec::from_iter(alike.map(|put| put.index)));
            }
            end = position;
            if self.puts[position].is_anchor {
                anchors.push(row);
            }
        }
        let since = anchors.into_iter().nth_back(ANCHORS_MIN - 1);
        suspects.retain(|row, indexes| since.is_some_and(|since| since < *row) && !indexes.is_empty());
        comparison.since_revision = since.map(|row| row.revision.main);
        if !suspects.is_empty() {
            comparison.corrections = corrections(dir_contents, offline_store, &suspects)?;
        }
        Ok(comparison)
    }

    /// The positions in `puts` that have this fingerprint, ascending.
    fn positions_of(&self, fingerprint: PutFingerprint) -> &[usize] {
        let from = &self.sorted[self.sorted.partition_point(|&at| self.puts[at].fingerprint < fingerprint)..];
        &from[..from.partition_point(|&at| self.puts[at].fingerprint == fingerprint)]
    }

    fn fingerprint_of(&self, Row { key, fields, .. }: &Row<'_>) -> Option<PutFingerprint> {
        if key.tombstone {
            return None;
        }
        let fingerprint = self.fingerprint(fields.key, fields.value, fields.lease);
        if self.unmatchable_keys.contains(&fingerprint.key) { None } else { Some(fingerprint) }
    }

    fn fingerprint(&self, key: &[u8], value: &[u8], lease: LeaseId) -> PutFingerprint {
        let bytes = key.len() + value.len();
        PutFingerprint { key: self.hasher.hash_one(key), value: self.hasher.hash_one(value), lease, bytes }
    }
}

impl PutFingerprint {
    /// Whether one could be a damaged copy of the other. Damage in place keeps the length, and seldom hits
    /// both the key and the value.
    fn resembles(self, other: PutFingerprint) -> bool {
        self.bytes == other.bytes && (self.key == other.key || self.value == other.value)
    }
}

/// Takes for each suspect row the put, among those of its entries, that differs in the fewest bytes.
fn corrections(
    dir_contents: &DirContents,
    offline_store: &OfflineStore,
    suspects: &BTreeMap<RowKey, Vec<LogIndex>>,
) -> Result<Vec<Correction>> {
    let mut puts = BTreeMap::from_iter(suspects.values().flatten().map(|index| (*index, Vec::new())));
    let start = puts.keys().next().copied().unwrap_or(LogIndex::ZERO);
    let end = puts.keys().next_back().map_or(LogIndex::ZERO, |last| last.next());
    dir_contents.for_each_entry(start..end, |entry| {
        if let Some(wanted) = puts.get_mut(&entry.log_index()) {
            *wanted = LoggedWrite::of(entry).map(|logged| logged.puts).unwrap_or_default();
        }
        Ok(())
    })?;
    let mut found = Vec::new();
    offline_store.for_each_row(|Row { key: row, fields, .. }| {
        let distance = |put: &&PutRequest| {
            let ours = fields.key.iter().chain(fields.value);
            let theirs = put.key.iter().chain(&put.value);
            ours.zip(theirs).filter(|(a, b)| a != b).count()
        };
        let candidates = suspects.get(row).into_iter().flatten().flat_map(|index| &puts[index]);
        let fits =
            |put: &&PutRequest| (put.key.len(), put.value.len()) == (fields.key.len(), fields.value.len());
        if let Some(put) = candidates.map(|(put, _)| put).filter(fits).rev().min_by_key(distance) {
            let mut encoded = Vec::new();
            KeyValueRef { key: &put.key, value: &put.value, lease: LeaseId(put.lease), ..*fields }
                .encode(&mut encoded);
            found.push(Correction { row: *row, key: put.key.to_vec(), encoded });
        }
        Ok::<(), Error>(())
    })?;
    Ok(found)
}

/// What the comparison needs to know of a logged request.
struct LoggedWrite {
    /// Its puts, each with whether it is sure to succeed unless an alarm or auth refuses it.
    puts: Vec<(PutRequest, bool)>,
    changes_alarms_or_auth: bool,
    is_by_root: bool,
}

impl LoggedWrite {
    fn of(entry: &Entry) -> Option<LoggedWrite> {
        let read = |payload: &Payload| {
            let Payload::Request(request) = payload else { return None };
            let changes_alarms = matches!(&request.store_request, Some(StoreRequest::Alarm(alarm)) if alarm.action() != AlarmAction::Get);
            let changes_auth = matches!(
                request.admin_request,
                Some(AdminRequest::AuthEnable(_) | AdminRequest::AuthDisable(_))
            );
            Some(LoggedWrite {
                puts: puts_of(request.store_request.as_ref()),
                changes_alarms_or_auth: changes_alarms || changes_auth,
                is_by_root: request.header.as_ref().is_some_and(|header| header.username == ROOT),
            })
        };
        Payload::visit(entry, read).ok().flatten()
    }
}

fn puts_of(request: Option<&StoreRequest>) -> Vec<(PutRequest, bool)> {
    match request {
        Some(StoreRequest::Put(put)) => vec![(put.clone(), put.lease == 0)],
        Some(StoreRequest::Txn(txn)) => {
            let puts = operations(txn).into_iter().filter_map(|operation| match operation {
                Request::RequestPut(put) => Some((put.clone(), put.lease == 0 && is_tried_once(txn, put))),
                _ => None,
            });
            puts.collect()
        }
        _ => Vec::new(),
    }
}

/// Whether the transaction is a single put, either without a condition or on condition that its key is as it
/// was read. Clients read again before they retry that, whereas they repeat a "create if absent" for ever.
fn is_tried_once(txn: &TxnRequest, put: &PutRequest) -> bool {
    let is_on_own_revision = |compare: &Compare| {
        compare.key == put.key && matches!(compare.target_union, Some(TargetUnion::ModRevision(1..)))
    };
    let is_lone =
        matches!(&txn.success[..], [RequestOp { request: Some(Request::RequestPut(only)) }] if only == put);
    is_lone && txn.compare.iter().all(is_on_own_revision)
}
