//! What etcd's manual says a store does, as plainly as it can be written. It shares no code with ours.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Range, RangeInclusive};

use bytes::Bytes;
use retcd_formats::Refusal;
use retcd_formats::etcdserverpb::compare::TargetUnion;
use retcd_formats::etcdserverpb::request_op::Request;
use retcd_formats::etcdserverpb::{PutRequest, TxnRequest};
use retcd_formats::logpb::logged_request::Store;
use retcd_formats::mvccpb::KeyValue;

pub type Keys = Range<Bytes>;

pub struct Model {
    /// Every change of each key, oldest first. A deletion has version 0.
    versions: BTreeMap<Bytes, Vec<KeyValue>>,
    /// The same in the order they were made.
    changes: Vec<KeyValue>,
    pub leases: BTreeSet<i64>,
    pub revision: i64,
    pub compacted: i64,
}

/// What is compared of a response. All but transactions give only the revision.
#[derive(Debug, Default, PartialEq)]
pub struct Answer {
    pub revision: i64,
    pub succeeded: bool,
    pub ranges: Vec<Vec<KeyValue>>,
    pub deleted: Vec<i64>,
}

impl Model {
    pub fn new() -> Model {
        let (versions, changes, leases) = Default::default();
        Model { versions, changes, leases, revision: 1, compacted: -1 }
    }

    pub fn range(&self, keys: &Keys, revision: i64) -> Vec<KeyValue> {
        let at_revision = |versions: &Vec<KeyValue>| {
            versions[..versions.partition_point(|kv| kv.mod_revision <= revision)].last().cloned()
        };
        let found = self.versions.range(keys.clone()).filter_map(|(_, versions)| at_revision(versions));
        found.filter(|kv| kv.version > 0).collect()
    }

    pub fn changes(&self, keys: &Keys, revisions: RangeInclusive<i64>) -> Vec<KeyValue> {
        let later = &self.changes[self.changes.partition_point(|kv| kv.mod_revision < *revisions.start())..];
        let within = later.iter().take_while(|kv| kv.mod_revision <= *revisions.end());
        within.filter(|kv| keys.contains(&kv.key)).cloned().collect()
    }

    pub fn apply(&mut self, request: &Store) -> Result<Answer, Refusal> {
        let (changes_before, mut answer) = (self.changes.len(), Answer::default());
        match request {
            Store::Txn(txn) => answer = self.txn(txn)?,
            Store::LeaseGrant(grant) if !self.leases.insert(grant.id) => return Err(Refusal::LeaseExists),
            Store::LeaseGrant(_) => {}
            Store::LeaseRevoke(revoke) if !self.leases.remove(&revoke.id) => {
                return Err(Refusal::LeaseNotFound);
            }
            Store::LeaseRevoke(revoke) => {
                _ = self.delete(&crate::calls::all_keys(), |kv| kv.lease == revoke.id)
            }
            Store::Compaction(to) if to.revision <= self.compacted => return Err(Refusal::Compacted),
            Store::Compaction(to) if to.revision > self.revision => return Err(Refusal::FutureRevision),
            Store::Compaction(to) => self.compacted = to.revision,
            other => panic!("nobody has asked for {other:?}"),
        }
        self.revision += i64::from(self.changes.len() > changes_before);
        Ok(Answer { revision: self.revision, ..answer })
    }

    fn txn(&mut self, txn: &TxnRequest) -> Result<Answer, Refusal> {
        let succeeded = txn.compare.iter().all(|compare| {
            let modified = self.current(&compare.key).map_or(0, |kv| kv.mod_revision);
            compare.target_union == Some(TargetUnion::ModRevision(modified))
        });
        let requests =
            || if succeeded { &txn.success } else { &txn.failure }.iter().flat_map(|op| &op.request);
        let lacks_its_lease = |request: &Request| matches!(request, Request::RequestPut(put) if put.lease != 0 && !self.leases.contains(&put.lease));
        if requests().any(lacks_its_lease) {
            return Err(Refusal::LeaseNotFound);
        }
        let mut answer = Answer { succeeded, ..Answer::default() };
        for request in requests() {
            match request {
                Request::RequestPut(put) => self.put(put),
                Request::RequestRange(range) => {
                    answer.ranges.push(self.range(&(range.key.clone()..range.range_end.clone()), i64::MAX))
                }
                Request::RequestDeleteRange(range) => {
                    answer.deleted.push(self.delete(&(range.key.clone()..range.range_end.clone()), |_| true))
                }
                Request::RequestTxn(_) => panic!("nobody has nested a transaction"),
            }
        }
        Ok(answer)
    }

    fn current(&self, key: &Bytes) -> Option<&KeyValue> {
        self.versions.get(key)?.last().filter(|kv| kv.version > 0)
    }

    fn put(&mut self, PutRequest { key, value, lease, .. }: &PutRequest) {
        let (before, mod_revision) = (self.current(key), self.revision + 1);
        self.record(KeyValue {
            key: key.clone(),
            value: value.clone(),
            lease: *lease,
            create_revision: before.map_or(mod_revision, |kv| kv.create_revision),
            version: before.map_or(0, |kv| kv.version) + 1,
            mod_revision,
        });
    }

    fn delete(&mut self, keys: &Keys, is_doomed: impl Fn(&KeyValue) -> bool) -> i64 {
        let doomed = Vec::from_iter(self.range(keys, i64::MAX).into_iter().filter(is_doomed));
        for kv in &doomed {
            self.record(KeyValue {
                key: kv.key.clone(),
                mod_revision: self.revision + 1,
                ..Default::default()
            });
        }
        doomed.len() as i64
    }

    fn record(&mut self, change: KeyValue) {
        self.versions.entry(change.key.clone()).or_default().push(change.clone());
        self.changes.push(change);
    }
}
