//! A member reuses free pages to stay within its quota, and `retcdctl space reclaim` ends a NOSPACE alarm.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use retcd_formats::etcdserverpb::*;
use retcd_interop::cluster::{Cluster, RETCD, put};
use retcd_interop::{Client, Served};
use retcd_testkit::wait_until;

const QUOTA_BYTES: usize = 24 << 20;

fn with_quota(versions: &[&str]) -> Cluster {
    let cluster =
        Cluster::of(versions, &[&format!("--quota-backend-bytes={QUOTA_BYTES}"), "--backend-batch-limit=10"]);
    cluster.make_leader(0);
    cluster
}

/// Puts a value of this size. Returns false if it is refused for lack of space.
fn write(client: &Client, key: &str, bytes: usize) -> bool {
    let written = client.wait(client.kv().put(put(key, &"v".repeat(bytes))));
    assert!(
        written.as_ref().err().is_none_or(|error| error.message().contains("space exceeded")),
        "{written:?}"
    );
    written.is_ok()
}

/// Whether ten quotas of writes to a compacted store raise no alarm.
fn outlasts_churn(cluster: &Cluster) -> bool {
    let client = cluster.client(0);
    // What stays lies scattered, so the holes between are too small for the larger values that follow.
    for n in 0..400 {
        assert!(write(&client, &format!("kept/{n}"), 2000) && write(&client, &format!("kept/{n}b"), 2000));
        assert!((0..8).all(|_| write(&client, "small", 4500)));
    }
    let round = |_| {
        client.compact(client.revision());
        (0..40).all(|_| write(&client, "large", QUOTA_BYTES / 100))
    };
    let lasted = (0..25).all(round);
    assert_eq!(cluster.ctl(0, "alarm list").unwrap().is_empty(), lasted);
    lasted
}

#[test]
fn steady_churn_runs_through_ten_quotas_with_no_alarm() {
    assert_eq!([RETCD, "3.7"].map(|version| outlasts_churn(&with_quota(&[version]))), [true, false]);
}

#[test]
fn a_member_that_cannot_defragment_raises_the_alarm_and_goes_on_serving() {
    let cluster = with_quota(&[RETCD]);
    std::fs::create_dir(cluster[0].db().with_file_name("db.tmp.0")).unwrap();
    assert!(!outlasts_churn(&cluster));
    assert!(cluster.status(0).db_size < QUOTA_BYTES as i64 * 3 / 2);
    assert_eq!(cluster.ctl(0, "get kept/7 --keys-only").unwrap().trim(), "kept/7");
}

#[test]
fn space_reclaim_ends_nospace_in_a_mixed_cluster_once_there_is_room() {
    let cluster = with_quota(&[RETCD, "3.5", RETCD]);
    let client = cluster.client(0);
    let mut numbers = 0..2000;
    // The first runs of `space reclaim` succeed, because they still find some free pages.
    let said = wait_until("there is nothing left to reclaim", || {
        assert!(numbers.any(|n| !write(&client, &format!("/registry/events/{n}"), 50_000)));
        let (succeeded, said) = cluster.retcdctl(1, "space reclaim");
        (!succeeded).then_some(said)
    });
    cluster[0].wait_for_log("\"largest-prefixes\":\"/registry/events/: ");
    assert!(said.contains("the NOSPACE alarm stays") && said.contains("delete keys"), "{said}");
    assert!(!write(&client, "k", 1));

    cluster.ctl(0, "del --prefix /registry/events/").unwrap();
    let (succeeded, said) = cluster.retcdctl(1, "space reclaim");
    let last = said.lines().rfind(|line| line.starts_with("Defragmented")).unwrap();
    assert!(succeeded && last.contains(cluster[0].name()) && said.contains("Lifted the NOSPACE"), "{said}");
    assert!((0..3).all(|n| cluster.status(n).db_size < 1 << 20));
    cluster.assert_equal_hashes(&[0, 1, 2]);
}

#[test]
fn etcd_opens_a_db_that_was_defragmented_amid_writes_and_compactions() {
    let mut cluster = Cluster::of(&[RETCD, "3.7"], &[]);
    let admin = cluster.client(0);
    let is_done = AtomicBool::new(false);
    assert!((0..200).all(|n| write(&admin, &format!("bulk/{n}"), 50_000)));
    thread::scope(|scope| {
        scope.spawn(|| {
            let client = cluster.client(0);
            let mut rng = fastrand::Rng::with_seed(1);
            while !is_done.load(Ordering::Relaxed) {
                client.answer(client.lease().lease_grant(LeaseGrantRequest { ttl: 3600, id: 0 }));
                assert!((0..5).all(|_| write(
                    &client,
                    &format!("bulk/{}", rng.u8(..200)),
                    rng.usize(..50_000)
                )));
                let compaction = CompactionRequest { revision: client.revision(), physical: false };
                client.answer(client.kv().compact(compaction));
            }
        });
        for _ in 0..20 {
            admin.answer(admin.maintenance().defragment(DefragmentRequest {}));
        }
        is_done.store(true, Ordering::Relaxed);
    });
    cluster.assert_equal_hashes(&[0, 1]);
    admin.compact(admin.revision());
    let before = Served::by(&cluster[0]);
    cluster[0].kill();
    cluster.start(0, "3.7", &[]);
    Served::by(&cluster[0]).assert_same(&before, "on etcd");
}
