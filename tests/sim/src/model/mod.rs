//! What etcd's manual says a store does, as plainly as it can be written. It shares no code with retcd's store.

mod guards;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Range, RangeInclusive};
use std::rc::Rc;

use bytes::Bytes;
use retcd_core::LoggedChange;
use retcd_formats::etcdserverpb::compare::{CompareTarget, TargetUnion};
use retcd_formats::etcdserverpb::request_op::Request;
use retcd_formats::etcdserverpb::{PutRequest, TxnRequest};
use retcd_formats::logpb::logged_request::StoreRequest;
use retcd_formats::mvccpb::KeyValue;
use retcd_formats::{EtcdVersion, Refusal, Revision};

use self::guards::Strictness;
pub use self::guards::{Guards, QUARTER_KEYS, ROLE, SimCaller, USER};

/// How many keys there are.
pub const KEYS: u8 = 40;

pub type KeySpan = Range<Bytes>;

pub fn key(number: u8) -> Bytes {
    format!("/key/{number:02}").into()
}

pub struct SimModel {
    version: EtcdVersion,
    /// Every change of each key, oldest first. A deletion has version 0.
    versions: BTreeMap<Bytes, Vec<KeyValue>>,
    /// The same changes in the order they were made.
    changes: Vec<KeyValue>,
    pub leases: BTreeSet<i64>,
    pub revision: Revision,
    pub compacted: Revision,
    /// The history keeps these for each entry, so they are copied only when they change.
    pub guards: Rc<Guards>,
}

/// What is compared of a response. Only a transaction gives more than the revision.
#[derive(Debug, Default, PartialEq)]
pub struct ModelAnswer {
    pub revision: Revision,
    pub succeeded: bool,
    pub ranges: Vec<Vec<KeyValue>>,
    pub deleted: Vec<i64>,
}

impl SimModel {
    pub fn new(version: EtcdVersion) -> SimModel {
        SimModel {
            version,
            versions: BTreeMap::new(),
            changes: Vec::new(),
            leases: BTreeSet::new(),
            revision: Revision::FIRST,
            compacted: Revision::NOT_COMPACTED,
            guards: Rc::new(Guards::new()),
        }
    }

    pub fn current(&self, key: &Bytes) -> Option<&KeyValue> {
        self.versions.get(key)?.last().filter(|kv| kv.version > 0)
    }

    /// The field of a key that a comparison looks at. It is 0 if there is no such key.
    pub fn compared_field(&self, key: &Bytes, target: CompareTarget) -> TargetUnion {
        let current = self.current(key);
        match target {
            CompareTarget::Mod => TargetUnion::ModRevision(current.map_or(0, |kv| kv.mod_revision)),
            CompareTarget::Lease => TargetUnion::Lease(current.map_or(0, |kv| kv.lease)),
            other => panic!("nobody has compared by {other:?}"),
        }
    }

    pub fn range(&self, keys: &KeySpan, revision: Revision) -> Vec<KeyValue> {
        let mut found = Vec::new();
        for (_, versions) in self.versions.range(keys.clone()) {
            let newest = versions.iter().rfind(|kv| kv.mod_revision <= revision.0);
            found.extend(newest.filter(|kv| kv.version > 0).cloned());
        }
        found
    }

    pub fn changes(&self, keys: &KeySpan, revisions: RangeInclusive<Revision>) -> Vec<KeyValue> {
        let first = self.changes.partition_point(|kv| kv.mod_revision < revisions.start().0);
        let within = self.changes[first..].iter().take_while(|kv| kv.mod_revision <= revisions.end().0);
        within.filter(|kv| keys.contains(&kv.key)).cloned().collect()
    }

    /// Applies a committed entry, and gives the answer that its client is due.
    pub fn apply(&mut self, change: &LoggedChange, caller: &SimCaller) -> Result<ModelAnswer, Refusal> {
        let keys_of_lease = |lease| self.keys_of_lease(lease);
        let Err(refusal) = self.guards.check(change, caller, Strictness::ALL, &keys_of_lease) else {
            return self.execute(change);
        };
        if self.guards.check(change, caller, Strictness::of(self.version), &keys_of_lease).is_err() {
            return Err(refusal);
        }
        // Members of this version apply the entry all the same. Its client may not see what it has read, and must
        // not be told that it has failed.
        self.execute(change)?;
        Err(Refusal::Timeout)
    }

    fn execute(&mut self, change: &LoggedChange) -> Result<ModelAnswer, Refusal> {
        let changes_before = self.changes.len();
        let mut answer = ModelAnswer::default();
        match change {
            LoggedChange::Admin(request) => Rc::make_mut(&mut self.guards).change_accounts(request)?,
            LoggedChange::Store(StoreRequest::Alarm(request)) => {
                Rc::make_mut(&mut self.guards).change_alarms(request)
            }
            LoggedChange::Store(StoreRequest::Txn(txn)) => answer = self.txn(txn)?,
            LoggedChange::Store(StoreRequest::LeaseGrant(grant)) => self.grant(grant.id)?,
            LoggedChange::Store(StoreRequest::LeaseRevoke(revoke)) => self.revoke(revoke.id)?,
            LoggedChange::Store(StoreRequest::Compaction(compaction)) => {
                self.compact(Revision(compaction.revision))?
            }
            // A checkpoint moves only deadlines, and the history checks those against what was promised.
            LoggedChange::Store(StoreRequest::LeaseCheckpoint(_)) => {}
            LoggedChange::Store(other) => panic!("nobody has asked for {other:?}"),
        }
        if self.changes.len() > changes_before {
            self.revision = self.revision.next();
        }
        Ok(ModelAnswer { revision: self.revision, ..answer })
    }

    fn txn(&mut self, txn: &TxnRequest) -> Result<ModelAnswer, Refusal> {
        let succeeded = txn
            .compare
            .iter()
            .all(|compare| compare.target_union == Some(self.compared_field(&compare.key, compare.target())));
        let branch = if succeeded { &txn.success } else { &txn.failure };
        let requests: Vec<_> = branch.iter().flat_map(|op| &op.request).collect();
        for request in &requests {
            if let Request::RequestPut(put) = request
                && put.lease != 0
                && !self.leases.contains(&put.lease)
            {
                return Err(Refusal::LeaseNotFound);
            }
        }
        let mut answer = ModelAnswer { succeeded, ..ModelAnswer::default() };
        for request in requests {
            match request {
                Request::RequestPut(put) => self.put(put),
                Request::RequestRange(range) => answer
                    .ranges
                    .push(self.range(&(range.key.clone()..range.range_end.clone()), Revision::MAX)),
                Request::RequestDeleteRange(range) => {
                    let found = self.range(&(range.key.clone()..range.range_end.clone()), Revision::MAX);
                    answer.deleted.push(found.len() as i64);
                    for kv in found {
                        self.delete(kv.key);
                    }
                }
                Request::RequestTxn(_) => panic!("nobody has nested a transaction"),
            }
        }
        Ok(answer)
    }

    fn grant(&mut self, lease: i64) -> Result<(), Refusal> {
        let is_new = self.leases.insert(lease);
        if is_new { Ok(()) } else { Err(Refusal::LeaseExists) }
    }

    fn revoke(&mut self, lease: i64) -> Result<(), Refusal> {
        self.leases.take(&lease).ok_or(Refusal::LeaseNotFound)?;
        for key in self.keys_of_lease(lease) {
            self.delete(key);
        }
        Ok(())
    }

    fn compact(&mut self, revision: Revision) -> Result<(), Refusal> {
        if revision <= self.compacted {
            return Err(Refusal::Compacted);
        }
        if revision > self.revision {
            return Err(Refusal::FutureRevision);
        }
        self.compacted = revision;
        Ok(())
    }

    fn keys_of_lease(&self, lease: i64) -> Vec<Bytes> {
        let is_attached = |key: &&Bytes| self.current(key).is_some_and(|kv| kv.lease == lease);
        self.versions.keys().filter(is_attached).cloned().collect()
    }

    fn put(&mut self, PutRequest { key, value, lease, .. }: &PutRequest) {
        let before = self.current(key);
        let mod_revision = self.revision.next().0;
        self.record(KeyValue {
            key: key.clone(),
            value: value.clone(),
            lease: *lease,
            create_revision: before.map_or(mod_revision, |kv| kv.create_revision),
            version: before.map_or(0, |kv| kv.version) + 1,
            mod_revision,
        });
    }

    fn delete(&mut self, key: Bytes) {
        self.record(KeyValue { key, mod_revision: self.revision.next().0, ..Default::default() });
    }

    fn record(&mut self, change: KeyValue) {
        self.versions.entry(change.key.clone()).or_default().push(change.clone());
        self.changes.push(change);
    }
}
