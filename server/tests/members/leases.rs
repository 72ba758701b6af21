//! Leases outlive a change of leader, and the new leader renews them and lets them expire.

use std::time::Duration;

use retcd_formats::etcdserverpb::*;
use retcd_interop::cluster::{Cluster, PATIENCE, RETCD, get, put};
use retcd_testkit::wait_until;

#[test]
fn after_the_leader_is_killed_a_renewed_lease_lives_and_an_abandoned_one_expires() {
    const TTL_SECS: i64 = 5;
    let mut cluster = Cluster::of(&[RETCD; 3], &[]);
    cluster.make_leader(0);
    let client = cluster.client(1);
    let put_under_a_new_lease = |key: &str| {
        let lease = client.answer(client.lease().lease_grant(LeaseGrantRequest { ttl: TTL_SECS, id: 0 })).id;
        client.answer(client.kv().put(PutRequest { lease, ..put(key, "v") }));
        lease
    };
    let exists = |key: &str| {
        let read = || client.attempt(PATIENCE, client.kv().range(get(key))).ok();
        wait_until("a read is answered", read).count == 1
    };
    let renewed = put_under_a_new_lease("renewed");
    put_under_a_new_lease("abandoned");

    cluster[0].kill();
    cluster.leader_among(&[1, 2]);
    assert!(exists("abandoned"), "the election has cut a lease short");
    wait_until("the abandoned lease has expired", || {
        assert_ne!(client.renew(renewed, Duration::from_secs(1)).ok(), Some(0));
        (!exists("abandoned")).then_some(())
    });
    assert_eq!(wait_until("a renewal is answered", || client.renew(renewed, PATIENCE).ok()), TTL_SECS);
    assert!(exists("renewed"));

    cluster.start(0, RETCD, &[]);
    cluster.assert_equal_hashes(&[0, 1, 2]);
}

#[test]
fn a_checkpointed_lease_counts_on_through_elections_and_restarts_until_it_is_renewed() {
    let mut cluster = Cluster::of(&[RETCD; 3], &["--feature-gates=LeaseCheckpoint=true"]);
    cluster.make_leader(0);
    let client = cluster.client(0);
    let id = client.answer(client.lease().lease_grant(LeaseGrantRequest { ttl: 600, id: 0 })).id;
    let left = || {
        wait_until("the leader answers", || {
            client
                .attempt(
                    PATIENCE,
                    client.lease().lease_time_to_live(LeaseTimeToLiveRequest { id, keys: false }),
                )
                .ok()
        })
        .ttl
    };
    wait_until("some of its time has passed", || (left() <= 593).then_some(()));
    for n in [1, 2, 0] {
        cluster.make_leader(n);
        assert!((560..=597).contains(&left()), "{}", left());
    }
    for member in cluster.iter_mut() {
        member.kill();
    }
    cluster.start_all(&[RETCD; 3]);
    assert!((560..=597).contains(&left()), "{}", left());

    assert_eq!(cluster.client(1).renew(id, PATIENCE).ok(), Some(600));
    let leader = cluster.leader();
    cluster[leader].kill();
    cluster.start(leader, RETCD, &[]);
    assert!(left() >= 598, "{}", left());
}
