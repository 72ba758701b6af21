//! The puts in a log that does not go back to any base, as witnesses of a db's rows.
//!
//! No file says which revision an entry made. But rows are a subsequence of the logged puts, so the
//! two can be lined up from their ends. A row that matches no put is either older than the log or
//! altered, and it is altered if older rows do match and a put of its shape lies where it should.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::hash::{BuildHasher, RandomState};

use retcd_formats::etcdserverpb::compare::TargetUnion;
use retcd_formats::etcdserverpb::request_op::Request;
use retcd_formats::etcdserverpb::{PutRequest, TxnRequest};
use retcd_formats::logpb::logged_request::Store;
use retcd_formats::raftpb::Entry;
use retcd_formats::{KeyValueRef, LeaseId, RowKey};
use retcd_mvcc::{Ledger, Row};

use crate::entries::{operations, store_request};
use crate::{Error, Evidence, Result};

pub(crate) struct Witness {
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
    /// Clients repeat a "create if absent" that fails for ever, so that may match a row from long before.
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
}

/// What an altered row should hold.
pub(crate) struct Correction {
    pub row: RowKey,
    pub key: Vec<u8>,
    pub encoded: Vec<u8>,
}

impl Witness {
    /// From the unbroken entries on both sides of `applied`.
    pub fn around(evidence: &Evidence, applied: u64) -> Result<Witness> {
        let (puts, sorted, later, vague_keys) = Default::default();
        let mut witness = Witness { hasher: RandomState::new(), puts, sorted, later, vague_keys };
        let span = evidence.log.state.spans().find(|span| span.contains(&applied)).unwrap_or_default();
        evidence.for_each_entry(span, |entry| {
            for (put, is_anchor) in puts_of(entry) {
                let print = witness.print(&put.key, &put.value, LeaseId(put.lease));
                if entry.index() > applied {
                    witness.later.insert(print);
                } else if put.ignore_value || put.ignore_lease {
                    witness.vague_keys.insert(print.key);
                } else {
                    witness.puts.push(Put { print, index: entry.index(), is_anchor });
                }
            }
            Ok(())
        })?;
        let mut sorted = Vec::from_iter(0..witness.puts.len());
        sorted.sort_by_key(|&position| witness.puts[position].print);
        Ok(Witness { sorted, ..witness })
    }

    /// The entry that wrote a row, if only one could have.
    pub fn index_of(&self, row: &Row<'_>) -> Option<u64> {
        match *self.positions_of(self.print_of(row)?) {
            [only] => Some(self.puts[only].index),
            _ => None,
        }
    }

    pub fn examine(&self, evidence: &Evidence, ledger: &Ledger) -> Result<Testimony> {
        let mut rows = VecDeque::new();
        ledger.for_each_row(|row| {
            rows.extend(self.print_of(row).map(|print| (row.key, print)));
            rows.drain(..rows.len().saturating_sub(self.puts.len() + 1));
            Ok::<(), Error>(())
        })?;
        let is_ahead =
            |(_, last): &(_, Print)| self.positions_of(*last).is_empty() && self.later.contains(last);
        let mut testimony = Testimony { is_ahead: rows.back().is_some_and(is_ahead), ..Testimony::default() };

        // Unmatched rows wait for an older match, which bounds their place, and then for an anchor.
        let (mut unmatched, mut placed, mut suspects) = (Vec::new(), Vec::new(), BTreeMap::new());
        let mut end = self.puts.len();
        for &(row, print) in rows.iter().rev() {
            let positions = self.positions_of(print);
            let Some(&position) = positions[..positions.partition_point(|&at| at < end)].last() else {
                unmatched.push((row, print));
                continue;
            };
            for (row, print) in unmatched.drain(..) {
                let alike = self.puts[position + 1..end].iter().filter(|put| put.print.resembles(print));
                placed.push((row, Vec::from_iter(alike.map(|put| put.index))));
            }
            end = position;
            if self.puts[position].is_anchor {
                suspects.extend(placed.drain(..).filter(|(_, indexes)| !indexes.is_empty()));
                testimony.since_revision = Some(row.revision.main);
            }
        }
        if !suspects.is_empty() {
            testimony.corrections = corrections(evidence, ledger, &suspects)?;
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
    ledger: &Ledger,
    suspects: &BTreeMap<RowKey, Vec<u64>>,
) -> Result<Vec<Correction>> {
    let mut puts = BTreeMap::from_iter(suspects.values().flatten().map(|index| (*index, Vec::new())));
    let indexes =
        puts.keys().next().copied().unwrap_or(0)..puts.keys().next_back().map_or(0, |last| last + 1);
    evidence.for_each_entry(indexes, |entry| {
        if let Some(wanted) = puts.get_mut(&entry.index()) {
            *wanted = puts_of(entry);
        }
        Ok(())
    })?;
    let mut found = Vec::new();
    ledger.for_each_row(|Row { key: row, fields, .. }| {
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

/// Each with whether it can be an anchor.
fn puts_of(entry: &Entry) -> Vec<(PutRequest, bool)> {
    match store_request(entry) {
        Some(Store::Put(put)) => vec![(put, true)],
        Some(Store::Txn(txn)) => {
            let puts = operations(&txn).into_iter().filter_map(|operation| match operation {
                Request::RequestPut(put) => Some((put.clone(), is_tried_once(&txn))),
                _ => None,
            });
            puts.collect()
        }
        _ => Vec::new(),
    }
}

/// Whether it has no condition, or one that a client would read afresh before it tried again.
fn is_tried_once(txn: &TxnRequest) -> bool {
    txn.compare.iter().all(|compare| matches!(compare.target_union, Some(TargetUnion::ModRevision(1..))))
}
