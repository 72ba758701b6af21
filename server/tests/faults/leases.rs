//! Leases on one member, and the locks and elections that are built on them.

use retcd_formats::Refusal;
use retcd_formats::etcdserverpb::*;
use retcd_formats::v3electionpb::{CampaignRequest, LeaderRequest, ProclaimRequest, ResignRequest};
use retcd_formats::v3lockpb::{LockRequest, UnlockRequest};
use retcd_interop::Client;
use retcd_rpc::election_client::ElectionClient;
use retcd_rpc::lock_client::LockClient;
use retcd_testkit::wait_until;

use crate::server::{PATIENCE, Server, Watch, assert_refused, put, range, revisions, watch};

fn grant(client: &Client, ttl: i64) -> i64 {
    client.answer(client.lease().lease_grant(LeaseGrantRequest { ttl, id: 0 })).id
}

fn wait_for_keys(client: &Client, count: i64) {
    let found = || client.answer(client.kv().range(range("\0", "\0"))).count;
    wait_until(&format!("there are {count} keys"), || (found() == count).then_some(()));
}

#[test]
fn a_renewal_finds_a_new_lease_and_no_revoked_one() {
    let server = Server::start(&[]);
    for _ in 0..50 {
        let id = grant(&server, 60);
        assert_eq!(server.renew(id, PATIENCE).unwrap(), 60);
        server.answer(server.lease().lease_revoke(LeaseRevokeRequest { id }));
        assert_eq!(server.renew(id, PATIENCE).unwrap(), 0);
    }
}

#[test]
fn expiry_deletes_a_leases_keys_together_also_after_a_restart() {
    let server = Server::start(&["--heartbeat-interval=20", "--election-timeout=200"]);
    let lease = grant(&server, 3);
    for n in 0..5 {
        server.answer(server.kv().put(PutRequest { lease, ..put(&format!("k{n}"), "v") }));
    }
    let server = server.kill_and_restart();
    assert_eq!(revisions(&Watch::open(&server, watch("k", "l", 7)).0.next()), [7; 5]);
    assert_eq!(
        server
            .answer(server.lease().lease_time_to_live(LeaseTimeToLiveRequest { id: lease, keys: false }))
            .ttl,
        -1
    );
}

#[test]
fn a_lock_waiter_whose_lease_ends_does_not_get_the_lock() {
    let server = Server::start(&[]);
    let lock = |client: &Client, lease| {
        client.wait(LockClient::new(client.channel()).lock(LockRequest { name: "l".into(), lease }))
    };
    let held = lock(&server, grant(&server, 600)).unwrap().into_inner();
    let [lost, next] = [(); 2].map(|()| grant(&server, 600));
    let [first, second] = [(); 2].map(|()| Client::of(&server.member));
    std::thread::scope(|scope| {
        let loser = scope.spawn(|| lock(&first, lost));
        wait_for_keys(&server, 2);
        let winner = scope.spawn(|| lock(&second, next));
        wait_for_keys(&server, 3);
        server.answer(server.lease().lease_revoke(LeaseRevokeRequest { id: lost }));
        let released =
            server.answer(LockClient::new(server.channel()).unlock(UnlockRequest { key: held.key }));
        assert_refused(loser.join().unwrap(), Refusal::SessionExpired);
        assert!(
            winner.join().unwrap().unwrap().into_inner().header.unwrap().revision
                >= released.header.unwrap().revision
        );
    });
}

#[test]
fn a_lock_waiter_that_gives_up_leaves_the_queue() {
    let server = Server::start(&[]);
    let lock = |lease| {
        let mut locks = LockClient::new(server.channel());
        async move { locks.lock(LockRequest { name: "l".into(), lease }).await }
    };
    server.answer(lock(grant(&server, 600)));
    let waiting = lock(grant(&server, 600));
    let waiter = server.wait(async { Some(tokio::spawn(waiting)) }).unwrap();
    wait_for_keys(&server, 2);
    waiter.abort();
    wait_for_keys(&server, 1);
}

#[test]
fn an_observer_sees_each_leader_and_each_value() {
    let server = Server::start(&[]);
    let elections = || ElectionClient::new(server.channel());
    let mut observed = server.answer(elections().observe(LeaderRequest { name: "e".into() }));
    let mut next_value = || server.wait(observed.message()).unwrap().unwrap().kv.unwrap().value;
    for name in ["ann", "bob"] {
        let campaign = CampaignRequest { name: "e".into(), lease: grant(&server, 600), value: name.into() };
        let leader = server.answer(elections().campaign(campaign)).leader;
        assert_eq!(next_value(), name);
        server.answer(elections().proclaim(ProclaimRequest { leader: leader.clone(), value: "news".into() }));
        assert_eq!(next_value(), "news");
        server.answer(elections().resign(ResignRequest { leader }));
    }
}

#[test]
fn under_its_gate_a_lease_counts_on_through_a_clean_stop() {
    const GATE: &[&str] = &["--feature-gates=LeaseCheckpoint=true"];
    let mut server = Server::start(GATE);
    let request = LeaseTimeToLiveRequest { id: grant(&server, 600), keys: false };
    let left = |server: &Server| server.answer(server.lease().lease_time_to_live(request)).ttl;
    wait_until("some of its time has passed", || (left(&server) <= 595).then_some(()));
    server.member.stop();
    assert!(left(&Server::on(server.member, GATE)) <= 597);
}
