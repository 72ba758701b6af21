//! Acknowledged writes survive a kill, and a write that is refused leaves nothing behind.

use std::sync::atomic::{AtomicI64, Ordering};

use retcd_formats::Refusal;
use retcd_formats::etcdserverpb::request_op::Request::{RequestDeleteRange, RequestPut, RequestRange};
use retcd_formats::etcdserverpb::*;
use retcd_interop::Client;
use retcd_testkit::{for_seeds, wait_until};

use crate::server::{Server, assert_refused, delete, put, range, txn};

fn hash(client: &Client) -> (i64, u32) {
    let hashed = client.answer(client.maintenance().hash_kv(HashKvRequest { revision: 0 }));
    (hashed.header.unwrap().revision, hashed.hash)
}

#[test]
fn a_kill_under_load_loses_no_answered_write_and_repeats_none() {
    for_seeds(1, |rng| {
        let mut server = Server::start(&["--snapshot-count=100", "--backend-batch-interval=5ms"]);
        for _ in 0..5 {
            let answered = AtomicI64::new(0);
            let goal = server.revision() + rng.i64(50..400);
            std::thread::scope(|scope| {
                for client in [(); 4].map(|()| Client::of(&server.member)) {
                    let answered = &answered;
                    scope.spawn(move || {
                        while let Ok(written) = client.wait(client.kv().put(put("counter", "x"))) {
                            answered
                                .fetch_max(written.into_inner().header.unwrap().revision, Ordering::Relaxed);
                        }
                    });
                }
                wait_until("enough is written", || (answered.load(Ordering::Relaxed) >= goal).then_some(()));
                server.member.kill();
            });
            server = Server::on(server.member, &["--snapshot-count=100", "--backend-batch-interval=5ms"]);
            let counter = server.everything(0).unwrap().kvs.remove(0);
            let answered = answered.into_inner();
            assert!(
                (answered..=answered + 4).contains(&counter.mod_revision),
                "{counter:?} after {answered}"
            );
            assert_eq!(counter.version, counter.mod_revision - 1);
        }
    });
}

#[test]
fn a_compaction_at_a_delete_does_not_lower_the_revision() {
    for physical in [false, true] {
        let server = Server::start(&[]);
        server.answer(server.kv().put(put("k", "v")));
        server.answer(server.kv().delete_range(delete("k", "")));
        server.answer(server.kv().compact(CompactionRequest { revision: 3, physical }));
        assert_eq!(server.kill_and_restart().revision(), 3);
    }
}

#[test]
fn a_snapshot_after_only_alarms_and_refusals_can_be_started_from() {
    let server = Server::start(&["--snapshot-count=3"]);
    for _ in 0..10 {
        server.answer(server.maintenance().alarm(AlarmRequest { action: 2, member_id: 1, alarm: 1 }));
        assert_refused(
            server.wait(server.lease().lease_revoke(LeaseRevokeRequest { id: 5 })),
            Refusal::LeaseNotFound,
        );
    }
    let snaps = server.member.data_dir().join("member/snap");
    let is_snap =
        |entry: std::fs::DirEntry| entry.path().extension().is_some_and(|extension| extension == "snap");
    wait_until("a snapshot is taken", || snaps.read_dir().unwrap().flatten().any(is_snap).then_some(()));
    assert_eq!(server.kill_and_restart().revision(), 1);
}

#[test]
fn an_entry_above_ten_megabytes_is_read_back() {
    let server = Server::start(&["--max-request-bytes=20000000", "--backend-batch-interval=1h"]);
    let value: Vec<u8> = (0..12_000_000u32).map(|n| n as u8).collect();
    server.answer(server.kv().put(put("large", value.clone())));
    assert!(server.kill_and_restart().everything(0).unwrap().kvs[0].value == value);
}

#[test]
fn defragmentation_changes_no_hash_and_reuses_no_leftover() {
    let server = Server::start(&[]);
    retcd_interop::write_randomly(&server, &mut fastrand::Rng::with_seed(1), 200);
    let before = hash(&server);
    let leftover = server.member.data_dir().join("member/snap/db.tmp");
    std::fs::copy(server.member.db(), &leftover).unwrap();
    server.answer(server.maintenance().defragment(DefragmentRequest {}));
    assert_eq!(hash(&server), before);

    std::fs::write(&leftover, "half a copy").unwrap();
    let server = server.kill_and_restart();
    assert_eq!((hash(&server), leftover.exists()), (before, false));
}

#[test]
fn a_transaction_that_fails_part_way_writes_nothing() {
    for flags in [&["--etcd-version=3.7"], &["--etcd-version=3.5"], &["--etcd-version=3.4"]] {
        let server = Server::start(flags);
        for _ in 0..3 {
            server.answer(server.kv().put(put("k", "v")));
        }
        server.compact(4);
        let write = || RequestPut(put("new", "v"));
        for (second, refusal) in [
            (RequestRange(RangeRequest { revision: 2, ..range("k", "") }), Refusal::Compacted),
            (RequestRange(RangeRequest { revision: 99, ..range("k", "") }), Refusal::FutureRevision),
            (RequestPut(PutRequest { lease: 9, ..put("k", "v") }), Refusal::LeaseNotFound),
            (RequestPut(PutRequest { ignore_value: true, ..put("absent", "") }), Refusal::KeyNotFound),
        ] {
            assert_refused(server.wait(server.kv().txn(txn([write(), second]))), refusal);
        }
        assert_eq!(server.kill_and_restart().revision(), 4);
    }
}

#[test]
fn a_transaction_that_would_crash_etcd_never_reaches_the_log() {
    let server = Server::start(&[]);
    server.answer(server.kv().put(put("k", "v")));
    let last_index = || server.answer(server.maintenance().status(StatusRequest {})).raft_index;
    let before = last_index();
    let keep = RequestPut(PutRequest { ignore_lease: true, ..put("k", "w") });
    let fatal = txn([RequestDeleteRange(delete("a", "\0")), keep.clone()]);
    assert_refused(server.wait(server.kv().txn(fatal)), Refusal::DuplicateKey);
    assert_eq!(last_index(), before);
    let harmless = server.answer(server.kv().txn(txn([keep, RequestDeleteRange(delete("a", "\0"))])));
    assert!(harmless.succeeded);
}
