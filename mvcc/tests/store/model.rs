//! Checks the store against the simplest model that gives the same answers: a list of every change.

use std::collections::BTreeMap;

use crate::rig::{Rig, drain, refusal};
use bytes::Bytes;
use fastrand::Rng;
use prost::Message;
use retcd_formats::etcdserverpb::compare::{CompareResult, CompareTarget, TargetUnion};
use retcd_formats::etcdserverpb::range_request::{SortOrder, SortTarget};
use retcd_formats::etcdserverpb::request_op::Request;
use retcd_formats::etcdserverpb::*;
use retcd_formats::mvccpb::{Event, KeyValue};
use retcd_formats::{KeyRange, LeaseId, Refusal, Revision};
use retcd_mvcc::{HeaderFields, Pin, RangeCursor, TxnPlan};

#[derive(Clone, Default)]
struct Model {
    history: Vec<Event>,
    compacted: i64,
}

fn kv(event: &Event) -> &KeyValue {
    event.kv.as_ref().unwrap()
}

impl Model {
    fn revision(&self) -> i64 {
        self.history.last().map_or(1, |event| kv(event).mod_revision)
    }

    fn at(&self, range: KeyRange<'_>, revision: i64) -> Vec<KeyValue> {
        let past =
            self.history.iter().map(kv).filter(|kv| kv.mod_revision <= revision && range.contains(&kv.key));
        let newest: BTreeMap<_, _> = past.map(|kv| (&kv.key, kv)).collect();
        newest.into_values().filter(|kv| kv.version > 0).cloned().collect()
    }

    fn write(&mut self, op: &Request, revision: i64) {
        match op {
            Request::RequestPut(put) => {
                let prev_kv = self.at(KeyRange::One(&put.key), revision).pop();
                let (create_revision, version) =
                    prev_kv.as_ref().map_or((revision, 1), |kv| (kv.create_revision, kv.version + 1));
                let kv = KeyValue {
                    key: put.key.clone(),
                    value: put.value.clone(),
                    create_revision,
                    mod_revision: revision,
                    version,
                    lease: put.lease,
                };
                self.history.push(Event { r#type: 0, kv: Some(kv), prev_kv });
            }
            Request::RequestDeleteRange(delete) => {
                let deleted = self.at(KeyRange::new(&delete.key, &delete.range_end), revision);
                self.delete(deleted, revision);
            }
            _ => unreachable!(),
        }
    }

    fn delete(&mut self, deleted: Vec<KeyValue>, mod_revision: i64) {
        for old in deleted {
            let kv = KeyValue { key: old.key.clone(), mod_revision, ..KeyValue::default() };
            self.history.push(Event { r#type: 1, kv: Some(kv), prev_kv: Some(old) });
        }
    }

    fn range(&self, request: &RangeRequest) -> Result<RangeResponse, Refusal> {
        let revision = match request.revision {
            0 => self.revision(),
            future if future > self.revision() => return Err(Refusal::FutureRevision),
            old if old < self.compacted => return Err(Refusal::Compacted),
            revision => revision,
        };
        let mut kvs = self.at(KeyRange::new(&request.key, &request.range_end), revision);
        let count = kvs.len() as i64;
        kvs.retain(|kv| !request.count_only && kv.mod_revision >= request.min_mod_revision);
        let rank = |kv: &KeyValue| match request.sort_target() {
            SortTarget::Key => (0, kv.key.clone()),
            SortTarget::Version => (kv.version, Bytes::new()),
            SortTarget::Create => (kv.create_revision, Bytes::new()),
            SortTarget::Mod => (kv.mod_revision, Bytes::new()),
            SortTarget::Value => (0, kv.value.clone()),
        };
        match request.sort_order() {
            SortOrder::Descend => kvs.sort_by_key(|kv| std::cmp::Reverse(rank(kv))),
            _ => kvs.sort_by_key(rank),
        }
        let more = request.limit > 0 && kvs.len() as i64 > request.limit;
        if more {
            kvs.truncate(request.limit as usize);
        }
        if request.keys_only {
            for kv in &mut kvs {
                kv.value.clear();
                if request.sort_target() != SortTarget::Value {
                    kv.lease = 0;
                }
            }
        }
        Ok(RangeResponse {
            header: Some(HeaderFields::default().header(Revision(self.revision()))),
            kvs,
            more,
            count,
        })
    }
}

fn key(rng: &mut Rng) -> Bytes {
    format!("k{}", rng.u32(..150)).into()
}

fn span(rng: &mut Rng) -> (Bytes, Bytes) {
    (key(rng), [Bytes::new(), key(rng), "\0".into()][rng.usize(..3)].clone())
}

fn random_range(rng: &mut Rng, revision: i64) -> RangeRequest {
    let (key, range_end) = span(rng);
    let sorted = rng.u8(..3) == 0;
    RangeRequest {
        key,
        range_end,
        limit: rng.i64(0..8),
        revision: if rng.bool() { 0 } else { rng.i64(1..revision + 3) },
        sort_order: if sorted { rng.i32(1..3) } else { 0 },
        sort_target: if sorted { rng.i32(0..5) } else { 0 },
        keys_only: rng.u8(..4) == 0,
        count_only: rng.u8(..8) == 0,
        min_mod_revision: if rng.u8(..6) == 0 { rng.i64(1..=revision) } else { 0 },
        ..RangeRequest::default()
    }
}

fn random_txn(rng: &mut Rng, rig: &mut Rig, model: &mut Model) {
    let mut ops = Vec::new();
    for _ in 0..rng.usize(1..4) {
        let value = vec![rng.u8(..); [0, 9, 600, 5000][rng.usize(..4)]].into();
        let lease = Some(rng.i64(1..12)).filter(|&id| rig.store.leases().contains(LeaseId(id))).unwrap_or(0);
        let (start, range_end) = if rng.u8(..10) == 0 { span(rng) } else { (key(rng), Bytes::new()) };
        ops.push(RequestOp {
            request: Some(match rng.u8(..4) {
                0 => Request::RequestDeleteRange(DeleteRangeRequest { key: start, range_end, prev_kv: true }),
                _ => Request::RequestPut(PutRequest { key: start, value, lease, ..PutRequest::default() }),
            }),
        });
    }
    let compared = key(rng);
    let version = rng.i64(0..3);
    let holds = model.at(KeyRange::One(&compared), i64::MAX).pop().map_or(0, |kv| kv.version) < version;
    let compare = Compare {
        result: CompareResult::Less.into(),
        target: CompareTarget::Version.into(),
        key: compared,
        target_union: Some(TargetUnion::Version(version)),
        ..Compare::default()
    };
    let failure = ops.split_off(1);
    let inner = TxnRequest { compare: vec![compare], success: ops, failure };
    let outer = TxnRequest {
        success: vec![RequestOp { request: Some(Request::RequestTxn(inner.clone())) }],
        ..Default::default()
    };
    if retcd_mvcc::validate::txn(&outer, 128).is_err() || puts_after_deleting_to_the_end(&inner.failure) {
        return;
    }
    let revision = model.revision() + 1;
    let branch = if holds { &inner.success } else { &inner.failure };
    for op in branch {
        model.write(op.request.as_ref().unwrap(), revision);
    }
    let plan = TxnPlan::new(rig.store.view(), &outer).unwrap();
    let answer = rig.store.txn(&plan, Some(HeaderFields::default())).unwrap();
    let answer = answer.encode(&std::sync::Arc::new(rig.store.view().clone())).unwrap();
    assert_eq!(TxnResponse::decode(&*answer).unwrap().header.unwrap().revision, model.revision());
}

/// One key twice in one revision has no previous value between the two, which the model does not know.
fn puts_after_deleting_to_the_end(ops: &[RequestOp]) -> bool {
    ops.len() > 1
        && ops
            .iter()
            .any(|op| matches!(&op.request, Some(Request::RequestDeleteRange(d)) if d.range_end == "\0"))
}

struct CheckedWatch {
    stream: retcd_mvcc::WatchStream,
    request: WatchCreateRequest,
    /// The first revision not yet seen.
    next: i64,
}

impl CheckedWatch {
    fn start(rng: &mut Rng, rig: &Rig, model: &Model) -> CheckedWatch {
        let (key, range_end) = span(rng);
        // Half of the watches start at 0, which stands for the next revision.
        let start_revision = rng.i64(1..model.revision() + 9) * rng.i64(0..2);
        let range_end = if range_end != "\0" && range_end <= key { Bytes::new() } else { range_end };
        let filters = vec![rng.i32(0..6)];
        let request = WatchCreateRequest {
            key,
            range_end,
            start_revision,
            filters,
            prev_kv: rng.bool(),
            ..Default::default()
        };
        let mut stream = rig.watches.open_stream(usize::MAX);
        stream.create(&request, |_| Ok(()));
        CheckedWatch {
            stream,
            request,
            next: if start_revision == 0 { model.revision() + 1 } else { start_revision },
        }
    }

    /// Compares the events so far with the model's. Returns false once a compaction has canceled the watch.
    fn check(&mut self, model: &Model) -> bool {
        let replies = drain(&mut self.stream);
        let range = KeyRange::new(&self.request.key, &self.request.range_end);
        let wanted = |event: &&Event| {
            kv(event).mod_revision >= self.next
                && range.contains(&kv(event).key)
                && event.r#type != self.request.filters[0]
        };
        let expected: Vec<_> = model.history.iter().filter(wanted).collect();
        let seen: Vec<_> = replies.iter().flat_map(|reply| &reply.events).collect();
        for (seen, expected) in seen.iter().zip(&expected) {
            assert_eq!((seen.r#type, &seen.kv), (expected.r#type, &expected.kv));
            if !self.request.prev_kv || kv(seen).mod_revision > model.compacted || seen.prev_kv.is_some() {
                assert_eq!(seen.prev_kv, expected.prev_kv.clone().filter(|_| self.request.prev_kv));
            }
        }
        let canceled = replies.last().is_some_and(|reply| reply.canceled);
        assert!(seen.len() == expected.len() || canceled && seen.len() < expected.len());
        if canceled {
            // After a restart, the compaction's own revision may count as compacted too.
            let first_watchable = model.compacted + i64::from(self.next == model.compacted);
            assert!(self.next <= model.compacted);
            assert_eq!(replies.last().unwrap().compact_revision, first_watchable);
        }
        self.next = self.next.max(model.revision() + 1);
        !canceled
    }
}

#[test]
fn ranges_watches_and_hashes_agree_with_a_model() {
    retcd_testkit::for_seeds(12, |rng| {
        let mut rig = Rig::new();
        let mut model = Model::default();
        let mut durable = model.clone();
        let mut sealed = model.clone();
        let mut watches: Vec<CheckedWatch> = Vec::new();
        let mut old = (rig.seal(), model.clone());
        for _ in 0..1500 {
            match rng.u8(..100) {
                0..50 => random_txn(rng, &mut rig, &mut model),
                50..53 => drop(rig.store.grant(LeaseId(rng.i64(1..5)), 10, Default::default())),
                53..55 => {
                    let id = rng.i64(1..5);
                    let deleted =
                        model.at(KeyRange::ALL, i64::MAX).into_iter().filter(|kv| kv.lease == id).collect();
                    model.delete(deleted, model.revision() + 1);
                    let _ = rig.store.revoke(LeaseId(id));
                }
                55 => {
                    let revision = rng.i64(1..model.revision() + 2);
                    let allowed = revision > model.compacted && revision <= model.revision();
                    assert_eq!(rig.store.compact(Revision(revision)).is_ok(), allowed);
                    model.compacted = if allowed { revision } else { model.compacted };
                }
                56..72 => {
                    let (view, model) =
                        if rng.bool() { (rig.store.view(), &model) } else { (&*old.0, &old.1) };
                    let request = random_range(rng, model.revision());
                    let mut answer = Vec::new();
                    let result = view.range(&request, HeaderFields::default(), &mut answer).map_err(refusal);
                    assert_eq!(
                        result.map(|()| RangeResponse::decode(&*answer).unwrap()),
                        model.range(&request),
                        "{request:?}"
                    );
                }
                72..92 => {
                    let view = rig.seal();
                    sealed = model.clone();
                    match rng.u8(..8) {
                        0 => old = (view, model.clone()),
                        1 if watches.len() < 12 => watches.push(CheckedWatch::start(rng, &rig, &model)),
                        2 => watches.retain_mut(|watch| rng.u8(..4) > 0 || watch.check(&model)),
                        _ => {}
                    }
                }
                92..99 => {
                    let hash = rig.store.view().hash_kv(Revision::CURRENT).unwrap();
                    rig.commit(rng.usize(..60));
                    durable = sealed.clone();
                    let is_cached =
                        rig.store.view().committed_db().finished_compaction == Revision(model.revision());
                    assert!(is_cached || hash == rig.store.view().hash_kv(Revision::CURRENT).unwrap());
                }
                _ => {
                    rig = rig.crash(rng.u64(..));
                    model = durable.clone();
                    sealed = durable.clone();
                    old = (rig.seal(), model.clone());
                    watches = Vec::new();
                }
            }
        }
        rig.settle();
        for watch in &mut watches {
            watch.check(&model);
        }
        let kept = model.history.iter().filter(|event| kv(event).mod_revision >= model.compacted).count()
            + model
                .at(KeyRange::ALL, model.compacted)
                .iter()
                .filter(|kv| kv.mod_revision < model.compacted)
                .count();
        assert_eq!(rig.stored_rows(), kept);
    });
}

#[test]
fn a_pinned_listing_outlives_any_compaction() {
    let mut rig = Rig::new();
    for key in 0..30 {
        rig.put(&format!("k{key:02}"), "old");
    }
    let request = RangeRequest { key: "k".into(), range_end: "l".into(), ..Default::default() };
    let mut cursor = RangeCursor::start(&rig.seal(), &request).unwrap();
    let size = cursor.clone().skip(rig.store.view(), usize::MAX).unwrap();
    let first_view = rig.seal();
    let pin = rig.store.pins().pin(&first_view, cursor.revision());
    let unread = cursor.clone();

    for key in 0..30 {
        rig.put(&format!("k{key:02}"), "new");
    }
    rig.store.compact(Revision(61)).unwrap();
    let mut answer = Vec::new();
    while !cursor.is_done() {
        rig.settle();
        cursor.fill(rig.store.view(), 40, &mut answer).unwrap();
    }
    assert_eq!(answer.len(), size);
    let kvs = RangeResponse::decode(&*answer).unwrap().kvs;
    assert!(kvs.len() == 30 && kvs.iter().all(|kv| kv.value == "old"));

    rig.now += std::time::Duration::from_secs(31);
    rig.settle();
    assert_eq!(rig.stored_rows(), 30, "the compaction no longer waits");
    let newest = rig.seal();
    assert_eq!(refusal(unread.clone().fill(&newest, 40, &mut Vec::new()).unwrap_err()), Refusal::Compacted);
    let read_with = |pin: Pin| {
        let mut again = Vec::new();
        unread.clone().fill(&pin.view(&newest), usize::MAX, &mut again).unwrap();
        again
    };
    assert_eq!(read_with(pin), answer);
    assert_eq!(read_with(rig.store.pins().pin(&first_view, unread.revision())), answer, "a late pin");
}

#[test]
fn a_pinned_listing_outlives_its_store() {
    let mut rig = Rig::new();
    rig.put("k", "old");
    let view = rig.seal();
    let request = RangeRequest { key: "k".into(), range_end: "l".into(), ..Default::default() };
    let mut cursor = RangeCursor::start(&view, &request).unwrap();
    let pin = rig.store.pins().pin(&view, cursor.revision());
    rig.store.pins().retire(rig.store.view());

    let mut from_snapshot = Rig::new();
    for _ in 0..3 {
        from_snapshot.put("k", "new");
    }
    from_snapshot.store.compact(Revision(4)).unwrap();
    from_snapshot.settle();
    let mut answer = Vec::new();
    cursor.fill(&pin.view(&from_snapshot.seal()), usize::MAX, &mut answer).unwrap();
    assert_eq!(RangeResponse::decode(&*answer).unwrap().kvs[0].value, "old");
}
