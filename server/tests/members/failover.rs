//! Members fail while clients write. The others elect a new leader, and no acknowledged write is lost.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use retcd_formats::etcdserverpb::DefragmentRequest;
use retcd_interop::cluster::{Cluster, Links, MemberFault, PATIENCE, RETCD, put};
use retcd_interop::{Client, Controllers};
use retcd_testkit::{Member, for_seeds, program, wait_until};

#[test]
fn every_write_that_a_killed_leader_acknowledged_is_on_every_member() {
    let mut cluster = Cluster::of(&[RETCD; 3], &[]);
    let mut acknowledged = BTreeMap::new();
    for round in 0..3 {
        let leader = cluster.leader();
        let old_term = cluster.status(leader).raft_term;
        let client = cluster.client(leader);
        for n in 0..20 {
            let request = put(&format!("{round}/{n}"), "v");
            let written = wait_until("a put is answered", || {
                client.attempt(PATIENCE, client.kv().put(request.clone())).ok()
            });
            acknowledged.insert(request.key, written.header.unwrap().revision);
        }
        cluster[leader].kill();
        let successor = cluster.leader_among(&[(leader + 1) % 3, (leader + 2) % 3]);
        assert!(cluster.status(successor).raft_term > old_term);
        cluster.start(leader, RETCD, &[]);
    }

    cluster.assert_equal_hashes(&[0, 1, 2]);
    for n in 0..3 {
        let kvs = cluster.client(n).everything(0).unwrap().kvs;
        let stored: BTreeMap<Bytes, i64> = kvs.into_iter().map(|kv| (kv.key, kv.mod_revision)).collect();
        for (key, revision) in &acknowledged {
            assert_eq!(stored.get(key), Some(revision), "{key:?} on member {n}");
        }
    }
}

/// The controllers fail the test if an acknowledged write is missing from the history that their watchers see.
#[test]
fn a_leader_that_is_killed_paused_or_cut_off_amid_writes_loses_none() {
    for_seeds(1, |rng| {
        let mut cluster = Cluster::unstarted(3);
        let links = Links::between(&mut cluster);
        cluster.start_all(&[RETCD; 3]);
        let urls = cluster.urls.clone();
        Controllers::run(&urls, &mut rng.fork(), |controllers| {
            for (leader, fault) in MemberFault::ALL.into_iter().enumerate() {
                cluster.make_leader(leader);
                controllers.wait_for_writes(rng.i64(20..60));
                fault.inject(&mut cluster, &links, leader);
                let successor = cluster.leader_among(&[(leader + 1) % 3, (leader + 2) % 3]);
                cluster.write(successor, 5);
                fault.heal(&mut cluster, &links, leader, RETCD);
                controllers.wait_for_writes(20);
            }
        });
        cluster.assert_equal_hashes(&[0, 1, 2]);
    });
}

#[test]
fn kills_of_a_lone_member_lose_nothing() {
    for_seeds(1, |rng| {
        let mut member = Member::new();
        let retcd = program("retcd");
        member.add_flags(&["--snapshot-count=100"]);
        member.start(&retcd, &[]);
        Controllers::run(&[member.client_url()], &mut rng.fork(), |controllers| {
            for _ in 0..25 {
                if rng.u8(..4) > 0 {
                    controllers.wait_for_writes(rng.i64(1..40));
                }
                let client = Client::of(&member);
                let moment = Duration::from_micros(rng.u64(..20_000));
                if rng.bool() {
                    _ = client.attempt(moment, client.maintenance().defragment(DefragmentRequest {}));
                } else {
                    // This waits for nothing: it makes the kill fall at a random point of the work.
                    std::thread::sleep(moment);
                }
                member.kill();
                member.spawn(&retcd, &[]);
            }
        });
    });
}
