//! Leases that nobody renews, under the gate that logs what is left of them. These tests mostly sleep.

use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use retcd_formats::etcdserverpb::*;
use retcd_interop::cluster::{Cluster, PATIENCE, RETCD};
use retcd_testkit::wait_until;

const ID: i64 = 7;
const GATE: &str = "--feature-gates=LeaseCheckpoint=true";

fn with_a_lease(version: &str, flags: &[&str], ttl: i64) -> Cluster {
    let cluster = Cluster::of(&[version], flags);
    cluster.wait_for_version(0, "3.7", "3.7");
    let client = cluster.client(0);
    client.answer(client.lease().lease_grant(LeaseGrantRequest { ttl, id: ID }));
    cluster
}

/// -1 once it is gone.
fn secs_left(cluster: &Cluster) -> i64 {
    let (client, request) = (cluster.client(0), LeaseTimeToLiveRequest { id: ID, keys: false });
    wait_until("it answers", || client.attempt(PATIENCE, client.lease().lease_time_to_live(request)).ok()).ttl
}

#[test]
fn graceful_restarts_do_not_keep_a_lease_alive() {
    let ends_after = |version, flags| {
        let (mut cluster, start) = (with_a_lease(version, flags, 20), Instant::now());
        (1..50).map(Duration::from_secs).find(|&second| {
            sleep(second.saturating_sub(start.elapsed()));
            if second.as_secs() % 7 == 0 {
                cluster.swap(0, version, &[]);
            }
            secs_left(&cluster) == -1
        })?;
        Some(start.elapsed().as_secs())
    };
    let [gated, ungated, etcd] = thread::scope(|scope| {
        [(RETCD, &[GATE][..]), (RETCD, &[]), ("3.7", &[GATE])]
            .map(|(version, flags)| scope.spawn(move || ends_after(version, flags)))
            .map(|run| run.join().unwrap())
    });
    assert!(gated.is_some_and(|secs| (19..50).contains(&secs)), "{gated:?}");
    assert_eq!((ungated, etcd), (None, None));
}

#[test]
fn a_crash_gives_a_long_lease_back_five_minutes_at_most() {
    const TTL: i64 = 3600;
    let mut clusters = [RETCD, "3.7"].map(|version| (version, with_a_lease(version, &[GATE], TTL)));
    let start = Instant::now();
    sleep(Duration::from_secs(315));
    for (version, cluster) in &mut clusters {
        cluster[0].kill();
        let passed = start.elapsed().as_secs() as i64;
        cluster.start(0, version, &[]);
        let given_back = secs_left(cluster) - (TTL - passed);
        println!("{version} gives back {given_back} s");
        assert!(*version != RETCD || (-2..=300).contains(&given_back), "{given_back}");
    }
}
