//! The puts in a log that does not go back to any base, as witnesses of a db's rows.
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
use retcd_formats::logpb::logged_request::{Admin, Store};
use retcd_formats::raftpb::Entry;
use retcd_formats::schema::{self, Bucket};
use retcd_formats::{KeyValueRef, LeaseId, Payload, RowKey};
use retcd_mvcc::{Committed, OfflineStore, Row};

use crate::entries::operations;
use crate::{Error, Evidence, Result};

/// A write that is sent twice fails once, so one anchor can still mislead.
const ANCHORS_MIN: usize = 3;

pub(crate) struct LoggedPuts {
    hasher: RandomState,
    /// In log order, through the db's last entry.
    puts: Vec<Put>,
    /// Positions in `puts`, by print and then ascending.
    sorted: Vec<usize>,
    /// Those of the entries after the db's last.
    later: HashSet<Print>,
    /// Keys that were put with `ignore_value` or `ignore_lease`, whose rows are like no put.
    vague_keys: HashSet<u64>,
}

struct Put {
    print: Print,
    index: u64,
    is_anchor: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Print {
    key: u64,
    value: u64,
    lease: LeaseId,
    bytes: usize,
}

#[derive(Default)]
pub(crate) struct Testimony {
    pub since_revision: Option<i64>,
    pub corrections: Vec<Correction>,
    /// The last row was put after the entry that the db claims as its last.
    pub is_ahead: bool,
    /// The log has made rows up to that entry, and the db has none of them.
    pub is_stranger: bool,
}

/// What an altered row should hold.
pub(crate) struct Correction {
    pub row: RowKey,
    pub key: Vec<u8>,
    pub encoded: Vec<u8>,
}

impl LoggedPuts {
    /// From the unbroken entries on both sides of the db's last.
    pub fn around(evidence: &Evidence, db: &Committed) -> Result<LoggedPuts> {
        let (puts, sorted, later, vague_keys) = Default::default();
        let mut logged_puts = LoggedPuts { hasher: RandomState::new(), puts, sorted, later, vague_keys };
        let (applied, has_alarm) =
            (db.applied.index, !db.tables.rows(Bucket::Alarm, |_, _| Ok(()))?.is_empty());
        let has_auth = db.tables.get(schema::AUTH_ENABLED, |flag| Ok(flag == [1]))?.unwrap_or(false);
        let span = evidence.log.state.spans().find(|span| span.contains(&applied)).unwrap_or_default();
        // Before this position, alarms and auth were not as the db has them.
        let mut settled = 0;
        evidence.for_each_entry(span, |entry| {
            let Some(logged) = Logged::of(entry) else { return Ok(()) };
            if entry.index() <= applied && logged.changes_alarms_or_auth {
                settled = logged_puts.puts.len();
            }
            let is_allowed = !has_alarm && (!has_auth || logged.is_by_root);
            for (put, is_sure) in logged.puts {
                let print = logged_puts.print(&put.key, &put.value, LeaseId(put.lease));
                if entry.index() > applied {
                    logged_puts.later.insert(print);
                } else if put.ignore_value || put.ignore_lease {
                    logged_puts.vague_keys.insert(print.key);
                } else {
                    logged_puts.puts.push(Put {
                        print,
                        index: entry.index(),
                        is_anchor: is_sure && is_allowed,
                    });
                }
            }
            Ok(())
        })?;
        logged_puts.puts[..settled].iter_mut().for_each(|put| put.is_anchor = false);
        let mut sorted = Vec::from_iter(0..logged_puts.puts.len());
        sorted.sort_by_key(|&position| logged_puts.puts[position].print);
        Ok(LoggedPuts { sorted, ..logged_puts })
    }

    /// The entry that wrote a row, if only one could have.
    pub fn index_of(&self, row: &Row<'_>) -> Option<u64> {
        match *self.positions_of(self.print_of(row)?) {
            [only] => Some(self.puts[only].index),
            _ => None,
        }
    }

    pub fn examine(&self, evidence: &Evidence, offline_store: &OfflineStore) -> Result<Testimony> {
        let mut rows = VecDeque::new();
        offline_store.for_each_row(|row| {
            rows.extend(self.print_of(row).map(|print| (row.key, print)));
            rows.drain(..rows.len().saturating_sub(self.puts.len() + 1));
            Ok::<(), Error>(())
        })?;
        let is_ahead =
            |(_, last): &(_, Print)| self.positions_of(*last).is_empty() && self.later.contains(last);
        let is_stranger = self.puts.iter().any(|put| put.is_anchor)
            && rows.iter().all(|(_, print)| self.positions_of(*print).is_empty());
        let mut testimony =
            Testimony { is_ahead: rows.back().is_some_and(is_ahead), is_stranger, ..Testimony::default() };

        // Unmatched rows wait for an older match, which bounds their place, and then for anchors.
        let (mut unmatched, mut suspects) = (Vec::new(), BTreeMap::new());
        let (mut end, mut anchors) = (self.puts.len(), Vec::new());
        for &(row, print) in rows.iter().rev() {
            let positions = self.positions_of(print);
            let Some(&position) = positions[..positions.partition_point(|&at| at < end)].last() else {
                unmatched.push((row, print));
                continue;
            };
            for (row, print) in unmatched.drain(..) {
                let alike = self.puts[position + 1..end].iter().filter(|put| put.print.resembles(print));
                suspects.insert(row, Vec::from_iter(alike.map(|put| put.index)));
            }
            end = position;
            anchors.extend(self.puts[position].is_anchor.then_some(row));
        }
        let since = anchors.into_iter().nth_back(ANCHORS_MIN - 1);
        suspects.retain(|row, indexes| since.is_some_and(|since| since < *row) && !indexes.is_empty());
        testimony.since_revision = since.map(|row| row.revision.main);
        if !suspects.is_empty() {
            testimony.corrections = corrections(evidence, offline_store, &suspects)?;
        }
        Ok(testimony)
    }

    fn positions_of(&self, print: Print) -> &[usize] {
        let from = &self.sorted[self.sorted.partition_point(|&at| self.puts[at].print < print)..];
        &from[..from.partition_point(|&at| self.puts[at].print == print)]
    }

    fn print_of(&self, Row { key, fields, .. }: &Row<'_>) -> Option<Print> {
        let print = (!key.tombstone).then(|| self.print(fields.key, fields.value, fields.lease));
        print.filter(|print| !self.vague_keys.contains(&print.key))
    }

    fn print(&self, key: &[u8], value: &[u8], lease: LeaseId) -> Print {
        let bytes = key.len() + value.len();
        Print { key: self.hasher.hash_one(key), value: self.hasher.hash_one(value), lease, bytes }
    }
}

impl Print {
    /// Damage in place keeps the length, and seldom hits both the key and the value.
    fn resembles(self, other: Print) -> bool {
        self.bytes == other.bytes && (self.key == other.key || self.value == other.value)
    }
}

/// Takes for each suspect row the put, among those of its entries, that differs in the fewest bytes.
fn corrections(
    evidence: &Evidence,
    offline_store: &OfflineStore,
    suspects: &BTreeMap<RowKey, Vec<u64>>,
) -> Result<Vec<Correction>> {
    let mut puts = BTreeMap::from_iter(suspects.values().flatten().map(|index| (*index, Vec::new())));
    let indexes =
        puts.keys().next().copied().unwrap_or(0)..puts.keys().next_back().map_or(0, |last| last + 1);
    evidence.for_each_entry(indexes, |entry| {
        if let Some(wanted) = puts.get_mut(&entry.index()) {
            *wanted = Logged::of(entry).map(|logged| logged.puts).unwrap_or_default();
        }
        Ok(())
    })?;
    let mut found = Vec::new();
    offline_store.for_each_row(|Row { key: row, fields, .. }| {
        let distance = |put: &&PutRequest| {
            let (ours, theirs) = (fields.key.iter().chain(fields.value), put.key.iter().chain(&put.value));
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

/// What a witness needs of a logged request.
struct Logged {
    /// Each with whether it would succeed unless it is refused.
    puts: Vec<(PutRequest, bool)>,
    changes_alarms_or_auth: bool,
    is_by_root: bool,
}

impl Logged {
    fn of(entry: &Entry) -> Option<Logged> {
        let read = |payload: &Payload| {
            let Payload::Request(request) = payload else { return None };
            let changes_alarms =
                matches!(&request.store, Some(Store::Alarm(alarm)) if alarm.action() != AlarmAction::Get);
            let changes_auth = matches!(request.admin, Some(Admin::AuthEnable(_) | Admin::AuthDisable(_)));
            Some(Logged {
                puts: puts_of(request.store.as_ref()),
                changes_alarms_or_auth: changes_alarms || changes_auth,
                is_by_root: request.header.as_ref().is_some_and(|header| header.username == ROOT),
            })
        };
        Payload::visit(entry, read).ok().flatten()
    }
}

fn puts_of(request: Option<&Store>) -> Vec<(PutRequest, bool)> {
    match request {
        Some(Store::Put(put)) => vec![(put.clone(), put.lease == 0)],
        Some(Store::Txn(txn)) => {
            let puts = operations(txn).into_iter().filter_map(|operation| match operation {
                Request::RequestPut(put) => Some((put.clone(), put.lease == 0 && is_tried_once(txn, put))),
                _ => None,
            });
            puts.collect()
        }
        _ => Vec::new(),
    }
}

/// Whether it is a lone put on no condition, or on that its key is as it was read. Clients read again
/// before they retry that, but repeat a "create if absent" for ever.
fn is_tried_once(txn: &TxnRequest, put: &PutRequest) -> bool {
    let is_on_own_revision = |compare: &Compare| {
        compare.key == put.key && matches!(compare.target_union, Some(TargetUnion::ModRevision(1..)))
    };
    let is_lone =
        matches!(&txn.success[..], [RequestOp { request: Some(Request::RequestPut(only)) }] if only == put);
    is_lone && txn.compare.iter().all(is_on_own_revision)
}
