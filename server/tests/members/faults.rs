//! A cluster works while a minority of its members is down, cut off or paused. A member without a quorum
//! answers no write and no linearizable read.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use retcd_formats::etcdserverpb::watch_request::RequestUnion;
use retcd_formats::etcdserverpb::*;
use retcd_interop::cluster::{Cluster, Links, PATIENCE, RETCD, get, put};
use retcd_testkit::{http_get, wait_until};

const BRIEFLY: Duration = Duration::from_millis(700);

#[track_caller]
fn assert_has_no_quorum(cluster: &Cluster, n: usize) {
    let client = cluster.client(n);
    assert!(client.attempt(BRIEFLY, client.kv().range(get("key0"))).is_err());
    assert!(client.attempt(BRIEFLY, client.kv().put(put("unanswered", "v"))).is_err());
    assert_eq!(client.answer(client.kv().range(RangeRequest { serializable: true, ..get("key0") })).count, 1);
    let health = || {
        http_get(cluster[n].client_address(), "/health")
            .ok()
            .filter(|(_, body)| body.contains("RAFT NO LEADER"))
    };
    assert_eq!(wait_until("it knows that it has no leader", health).0, 503);
}

fn survives_a_minority_and_no_more(size: usize) {
    let mut cluster = Cluster::unstarted(size);
    let links = Links::between(&mut cluster);
    cluster.start_all(&vec![RETCD; size]);
    let all = cluster.all();
    let minority = size / 2;
    let (few, most) = all.split_at(minority);
    cluster.write(0, 10);
    cluster.assert_equal_hashes(&all);

    cluster.make_leader(0);
    links.cut_off(few);
    assert_has_no_quorum(&cluster, 0);
    cluster.assert_equal_hashes(most);
    links.cut_off(&[]);
    cluster.assert_equal_hashes(&all);

    cluster.make_leader(0);
    for &n in few.iter() {
        cluster[n].kill();
    }
    cluster.assert_equal_hashes(most);
    cluster[minority].kill();
    assert_has_no_quorum(&cluster, size - 1);
    cluster.start_all(&vec![RETCD; minority + 1]);
    cluster.assert_equal_hashes(&all);
}

#[test]
fn three_members_survive_a_minority_and_no_more() {
    survives_a_minority_and_no_more(3);
}

#[test]
fn five_members_survive_a_minority_and_no_more() {
    survives_a_minority_and_no_more(5);
}

#[test]
fn a_watch_that_requires_a_leader_ends_without_one() {
    let mut cluster = Cluster::of(&[RETCD; 2], &[]);
    let client = cluster.client(0);
    let watch = || {
        let create = WatchRequest {
            request_union: Some(RequestUnion::CreateRequest(WatchCreateRequest {
                key: "k".into(),
                ..Default::default()
            })),
        };
        let mut request = tonic::Request::new(stream::iter([create]).chain(stream::pending()));
        request.metadata_mut().insert("hasleader", "true".parse().unwrap());
        client.wait(client.watch().watch(request))
    };
    let mut responses = watch().unwrap().into_inner();
    assert!(client.wait(responses.message()).unwrap().unwrap().created);
    cluster[1].kill();
    assert_eq!(client.wait(responses.message()).unwrap_err().message(), "etcdserver: no leader");
    assert_eq!(watch().unwrap_err().message(), "etcdserver: no leader");
}

#[test]
fn a_leader_that_was_paused_serves_nothing_stale_and_ends_no_live_lease() {
    let mut cluster = Cluster::of(&[RETCD; 3], &[]);
    cluster.make_leader(0);
    let old = cluster.client(0);
    let other = cluster.client(1);
    let lease = old.answer(old.lease().lease_grant(LeaseGrantRequest { ttl: 3, id: 0 })).id;
    old.answer(old.kv().put(PutRequest { lease, ..put("leased", "v") }));

    cluster[0].pause();
    // The pause outlasts the TTL, so by the old leader's clock the lease has expired. The sleep paces renewals.
    let paused = std::time::Instant::now();
    while paused.elapsed() < Duration::from_secs(4) {
        assert_ne!(other.renew(lease, PATIENCE).ok(), Some(0));
        std::thread::sleep(Duration::from_millis(100));
    }
    let revision = cluster.write(1, 1);

    // The read is sent while the old leader is paused, so it is among the first things that it sees on waking.
    let mut kv = old.kv();
    let mut read = std::pin::pin!(kv.range(get("key0")));
    let unanswered = old.attempt(BRIEFLY, &mut read).unwrap_err();
    assert_eq!(unanswered.code(), tonic::Code::DeadlineExceeded);
    cluster[0].resume();
    assert_eq!(old.answer(read).header.unwrap().revision, revision);

    // The old leader must not revoke the lease now. There is no event to wait for, so this watches for a while.
    for _ in 0..5 {
        assert_eq!(old.renew(lease, PATIENCE).ok(), Some(3));
        std::thread::sleep(Duration::from_millis(100));
    }
    wait_until("the lease ends once nobody renews it", || {
        (other.answer(other.kv().range(get("leased"))).count == 0).then_some(())
    });
}

#[test]
fn a_stopping_leader_hands_over_first() {
    let mut cluster = Cluster::of(&[RETCD; 3], &[]);
    cluster.make_leader(0);
    let old = cluster.id(0);
    cluster[0].stop();
    assert!((1..3).any(|n| ![0, old].contains(&cluster.status(n).leader)));
    assert!(cluster[0].log().contains("leadership transfer finished"));
}

#[test]
fn no_member_applies_a_transaction_whose_range_is_compacted() {
    use request_op::Request::{RequestPut, RequestRange};
    for version in ["3.7", "3.5"] {
        let cluster = Cluster::of(&[RETCD; 3], &[&format!("--etcd-version={version}")]);
        for n in 0..3 {
            cluster.wait_for_version(n, version, version);
        }
        let revision = cluster.write(0, 3);
        cluster.client(0).compact(revision);
        let success =
            [RequestPut(put("new", "v")), RequestRange(RangeRequest { revision: 2, ..get("key0") })]
                .map(|request| RequestOp { request: Some(request) });
        for client in (0..3).map(|n| cluster.client(n)) {
            let txn = TxnRequest { success: success.to_vec(), ..Default::default() };
            assert!(client.wait(client.kv().txn(txn)).unwrap_err().message().ends_with("has been compacted"));
        }
        for n in 0..3 {
            assert_eq!(cluster.client(n).revision(), revision);
        }
    }
}
