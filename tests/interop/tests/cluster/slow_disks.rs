//! A member whose syncs take five seconds causes no needless election and costs no client its lease.

use std::thread;
use std::time::{Duration, Instant};

use retcd_formats::etcdserverpb::*;
use retcd_interop::Stall;
use retcd_interop::cluster::{Cluster, PATIENCE, RETCD, get, put};
use retcd_testkit::wait_until;

const STALL: Duration = Duration::from_secs(5);
const TTL_SECS: i64 = 3;

fn led_by_the_first(versions: [&str; 3], flags: &[&str]) -> Cluster {
    let cluster = Cluster::of(&versions, &[&["--election-timeout=1000"], flags].concat());
    cluster.make_leader(0);
    cluster.assert_equal_hashes(&[0, 1, 2]);
    cluster
}

#[test]
fn a_stalled_follower_causes_no_election() {
    // With the third member down, the leader keeps its quorum only if the stalled one answers heartbeats.
    let elects = |follower| {
        let mut cluster = led_by_the_first([RETCD, follower, RETCD], &[]);
        cluster[2].kill();
        let before = cluster.status(0);
        let stall = Stall::of(&cluster[1], STALL);
        let client = cluster.client(0);
        _ = client.attempt(2 * STALL, client.kv().put(put("k", "v")));
        wait_until("a sync has been held", || stall.has_held_a_sync().then_some(()));
        drop(stall);
        cluster.assert_equal_hashes(&[0, 1]);
        cluster.status(0).raft_term != before.raft_term
    };
    assert_eq!((elects(RETCD), elects("3.7")), (false, true));
}

/// Whether a lease that is renewed through member `n` outlives a stall of the leader.
fn keeps_a_lease(cluster: &Cluster, n: usize) -> bool {
    let client = cluster.client(n);
    let writer = cluster.client(0);
    let lease = client.answer(client.lease().lease_grant(LeaseGrantRequest { ttl: TTL_SECS, id: 0 })).id;
    client.answer(client.kv().put(PutRequest { lease, ..put("leased", "v") }));
    let stall = Stall::of(&cluster[0], STALL);
    let start = Instant::now();
    thread::scope(|scope| {
        scope.spawn(|| writer.attempt(2 * STALL, writer.kv().put(put("k", "v"))));
        let mut stall = Some(stall);
        while start.elapsed() < 2 * STALL {
            _ = client.renew(lease, 2 * STALL);
            stall.take_if(|stall| stall.has_held_a_sync());
            // This paces the renewals, which go on until long after the lease would have expired.
            thread::sleep(Duration::from_millis(300));
        }
        assert!(stall.is_none(), "no sync was held");
    });
    let read = || client.attempt(PATIENCE, client.kv().range(get("leased"))).ok();
    wait_until("the cluster answers", read).count == 1
}

#[test]
fn a_stalled_leader_hands_over_and_costs_no_lease() {
    for (others, n, gates) in [(RETCD, 0, "true"), ("3.7", 1, "true"), (RETCD, 0, "false")] {
        let gates = format!("--feature-gates=FastLeaseKeepAlive={gates}");
        let cluster = led_by_the_first([RETCD, others, others], &[&gates]);
        assert!(keeps_a_lease(&cluster, n));
        assert_ne!(cluster.leader(), 0);
        cluster[0].wait_for_log("handing over the lead");
        cluster.assert_equal_hashes(&[0, 1, 2]);
    }
    let etcd = led_by_the_first(["3.7"; 3], &[]);
    println!("etcd keeps the lease: {}", keeps_a_lease(&etcd, 0));
}

#[test]
fn with_etcds_defaults_a_stalled_leader_stays_and_the_log_blames_the_disk() {
    let cluster = led_by_the_first([RETCD; 3], &["--etcd-defaults"]);
    assert!(keeps_a_lease(&cluster, 1));
    assert_eq!(cluster.leader(), 0);
    let log = cluster[0].log();
    let slow = log.lines().rfind(|line| line.contains("request stats") && line.contains("KV/Put")).unwrap();
    let slow: serde_json::Value = serde_json::from_str(slow).unwrap();
    let [disk, others @ ..] = ["disk", "queue", "network", "apply"]
        .map(|wait| retcd_config::parse_duration(slow[wait].as_str().unwrap()).unwrap());
    assert!(disk > others.into_iter().sum::<Duration>(), "{slow}");
}

#[test]
fn a_leader_that_is_behind_renews_no_lease_whose_revocation_was_answered() {
    let cluster = led_by_the_first([RETCD; 3], &[]);
    let client = cluster.client(1);
    let id = client.answer(client.lease().lease_grant(LeaseGrantRequest { ttl: 600, id: 0 })).id;
    cluster.assert_equal_hashes(&[0, 1, 2]);
    let _stall = Stall::of(&cluster[0], STALL);
    client.answer(client.lease().lease_revoke(LeaseRevokeRequest { id }));
    assert_eq!(client.renew(id, 2 * STALL).ok(), Some(0));
}

#[test]
fn only_with_unsafe_no_fsync_is_a_write_answered_while_syncs_hang() {
    for version in [RETCD, "3.7"] {
        let is_answered = |flags: &[&str]| {
            let cluster = Cluster::of(&[version], flags);
            let _stall = Stall::of(&cluster[0], 2 * STALL);
            let client = cluster.client(0);
            client.attempt(STALL, client.kv().put(put("k", "v"))).is_ok()
        };
        assert_eq!([is_answered(&[]), is_answered(&["--unsafe-no-fsync"])], [false, true], "{version}");
    }
}
