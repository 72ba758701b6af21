//! retcd follows the version of etcd that it shares a cluster with, also through upgrades and downgrades.

use retcd_formats::etcdserverpb::request_op::Request::{RequestPut, RequestRange, RequestTxn};
use retcd_formats::etcdserverpb::*;
use retcd_interop::cluster::{Cluster, PASSWORD, RETCD, get, put, server};
use retcd_testkit::wait_until;

retcd_testkit::for_each_version!(from 3.5: disputed_transactions_end_as_on_a_go_member, a_mix_founds_a_cluster_of_the_go_version);

fn txn(requests: impl IntoIterator<Item = request_op::Request>) -> TxnRequest {
    TxnRequest {
        success: requests.into_iter().map(|request| RequestOp { request: Some(request) }).collect(),
        ..Default::default()
    }
}

fn disputed_transactions_end_as_on_a_go_member(version: &str) {
    let mut cluster = Cluster::of(&[version, version, RETCD, version], &[]);
    cluster.wait_for_version(2, version, version);
    cluster.write(0, 5);
    cluster.client(0).compact(5);
    let root = cluster.client(0);
    let lease = root.answer(root.lease().lease_grant(LeaseGrantRequest { ttl: 600, id: 0 })).id;
    root.answer(root.kv().put(PutRequest { lease, ..put("secret", "v") }));
    cluster
        .ctl(0, "role add app")
        .and_then(|_| cluster.ctl(0, "role grant-permission app write blind"))
        .unwrap();
    cluster.ctl(0, "user add root:secret").and_then(|_| cluster.ctl(0, "user add app:secret")).unwrap();
    for line in ["role grant-permission app --prefix readwrite app", "user grant-role app app", "auth enable"]
    {
        cluster.ctl(0, line).unwrap();
    }
    cluster.has_auth = true;

    let app = cluster.client(0).as_user("app", PASSWORD).unwrap();
    let doubtful = [
        RequestRange(RangeRequest { revision: 2, ..get("app") }),
        RequestRange(RangeRequest { revision: 9999, ..get("app") }),
        RequestRange(get("secret")),
        RequestPut(put("secret", "w")),
        RequestPut(PutRequest { prev_kv: true, ..put("blind", "w") }),
        RequestPut(PutRequest { lease, ..put("app-leased", "w") }),
    ];
    for request in doubtful.into_iter().flat_map(|request| [request.clone(), RequestTxn(txn([request]))]) {
        assert!(app.wait(app.kv().txn(txn([RequestPut(put("app", "w")), request.clone()]))).is_err());
        // The proposer may well differ from the other etcd members: that is the fault. retcd sides with most.
        let [theirs, ours] = [1, 2].map(|n| cluster.client(n).everything(0).unwrap());
        assert_eq!(
            (ours.header.unwrap().revision, ours.kvs),
            (theirs.header.unwrap().revision, theirs.kvs),
            "{request:?}"
        );
    }
    cluster.assert_equal_hashes(&[1, 2]);
}

fn a_mix_founds_a_cluster_of_the_go_version(version: &str) {
    let mut cluster = Cluster::of(&[RETCD, RETCD, version], &[]);
    for n in 0..3 {
        cluster.wait_for_version(n, version, version);
    }
    cluster.assert_equal_hashes(&[0, 1, 2]);
    cluster.swap(0, version, &[]);
    cluster.assert_equal_hashes(&[0, 1, 2]);
}

#[test]
fn a_rolling_upgrade_waits_for_the_flag_and_can_be_undone_until_the_last_member() {
    let mut cluster = Cluster::of(&["3.6", RETCD, RETCD], &[]);
    cluster.wait_for_version(1, "3.6", "3.6");
    cluster.swap(0, "3.7", &[]);
    cluster.swap(1, RETCD, &["--etcd-version=3.7"]);
    cluster.wait_for_version(1, "3.7", "3.6");
    cluster.swap(2, RETCD, &[]);
    cluster[2].wait_for_log("restart with --etcd-version=3.7");
    cluster.swap(1, "3.6", &[]);
    cluster.assert_equal_hashes(&[0, 1, 2]);

    for n in 1..3 {
        cluster.swap(n, RETCD, &["--etcd-version=3.7"]);
    }
    cluster.make_leader(2);
    for n in 0..3 {
        cluster.wait_for_version(n, "3.7", "3.7");
    }
    assert_eq!(cluster.status(1).storage_version, "3.7.0");
    cluster[1].stop();
    cluster[1].spawn(&server(RETCD), &["--etcd-version=3.6"]);
    assert_eq!(cluster[1].wait_exit().code(), Some(1));
    assert!(cluster[1].log().contains("etcdctl downgrade enable"));
    cluster.start(1, "3.7", &[]);
    cluster.assert_equal_hashes(&[0, 1, 2]);
}

#[test]
fn retcd_alone_upgrades_from_3_4_to_3_7() {
    let mut cluster = Cluster::unstarted(3);
    for member in cluster.iter_mut() {
        member.spawn(&server(RETCD), &["--etcd-version=3.4"]);
    }
    cluster.wait_for_version(0, "3.4", "3.4");
    for version in ["3.5", "3.6", "3.7"] {
        cluster.write(0, 5);
        for n in 0..3 {
            cluster.swap(n, RETCD, &[&format!("--etcd-version={version}")]);
        }
        for n in 0..3 {
            cluster.wait_for_version(n, version, version);
        }
        cluster.swap(0, version, &[]);
        cluster.assert_equal_hashes(&[0, 1, 2]);
    }
}

#[test]
fn a_downgrade_can_be_cancelled_and_ends_by_itself() {
    for leader in [0, 1] {
        let mut cluster = Cluster::of(&[RETCD, "3.7", RETCD], &[]);
        cluster.wait_for_version(0, "3.7", "3.7");
        cluster.make_leader(leader);
        cluster.write(0, 5);
        assert!(
            cluster
                .ctl(0, "downgrade validate 3.5")
                .unwrap_err()
                .contains("invalid downgrade target version")
        );
        assert_eq!(
            cluster.ctl(0, "downgrade validate 3.6").unwrap(),
            "Downgrade validate success, cluster version 3.7\n"
        );
        cluster.ctl(2, "downgrade enable 3.6").unwrap();
        for n in 0..3 {
            wait_until("the storage is 3.6", || (cluster.status(n).storage_version == "3.6.0").then_some(()));
        }
        if leader == 0 {
            cluster.ctl(0, "downgrade cancel").unwrap();
            assert!(!cluster.status(0).downgrade_info.unwrap().enabled);
            for n in [0, 2] {
                cluster.swap(n, RETCD, &["--etcd-version=3.7"]);
            }
            cluster.wait_for_version(1, "3.7", "3.7");
            cluster.ctl(0, "downgrade enable 3.6").unwrap();
            for n in 0..3 {
                wait_until("the storage is 3.6", || {
                    (cluster.status(n).storage_version == "3.6.0").then_some(())
                });
            }
        }
        cluster.swap(1, "3.6", &[]);
        cluster.swap(2, "3.6", &[]);
        cluster.swap(0, RETCD, &[]);
        cluster.make_leader(leader);
        wait_until("the downgrade ends", || {
            (!cluster.status(0).downgrade_info.unwrap().enabled).then_some(())
        });
        cluster.swap(0, "3.6", &[]);
        cluster.assert_equal_hashes(&[0, 1, 2]);
    }
}

#[test]
fn a_downgrade_that_is_over_or_never_began_cannot_be_cancelled() {
    const REFUSAL: &str = "no inflight downgrade job";
    // The leader is never to log the end, so the second refusal rests on the members' versions alone.
    let cluster = Cluster::of(&[RETCD; 3], &["--downgrade-check-time=1h"]);
    cluster.wait_for_version(0, "3.7", "3.7");
    assert!(cluster.ctl(0, "downgrade cancel").unwrap_err().contains(REFUSAL));
    cluster.ctl(0, "downgrade enable 3.6").unwrap();
    for n in 0..3 {
        cluster.wait_for_version(n, "3.6", "3.6");
    }
    assert!(cluster.ctl(0, "downgrade cancel").unwrap_err().contains(REFUSAL));

    for cluster in [cluster, Cluster::of(&["3.7"], &[])] {
        let (has_succeeded, output) = cluster.retcdctl(0, "downgrade cancel");
        assert!(
            !has_succeeded && output.contains(REFUSAL) && output.contains("restart the members"),
            "{output}"
        );
    }
}
