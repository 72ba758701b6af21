//! A member that needs entries which the leader has discarded gets a snapshot, from etcd to retcd and the
//! other way.

use futures_util::{StreamExt, stream};
use retcd_formats::etcdserverpb::watch_request::RequestUnion;
use retcd_formats::etcdserverpb::*;
use retcd_interop::Served;
use retcd_interop::cluster::{Cluster, Links, PASSWORD, RETCD, get, put, server, short_log};
use retcd_testkit::wait_until;
use tonic::Code;

retcd_testkit::for_each_version!(from 3.5: a_retcd_learner_joins_etcd, an_etcd_learner_joins_retcd);

fn a_retcd_learner_joins_etcd(version: &str) {
    learner_joins(version, version, RETCD);
}

fn an_etcd_learner_joins_retcd(version: &str) {
    learner_joins(version, RETCD, version);
}

fn learner_joins(version: &str, leader: &str, learner: &str) {
    let mut cluster = Cluster::unstarted(1);
    let pin = format!("--etcd-version={version}");
    cluster[0].add_flags(&short_log(version));
    if leader == RETCD {
        cluster.start(0, leader, &[&pin]);
    } else {
        cluster.start(0, leader, &[]);
    }
    cluster.wait_for_version(0, version, version);
    retcd_interop::write_randomly(&cluster.client(0), &mut fastrand::Rng::with_seed(1), 150);
    let (n, id) = cluster.add(true);
    let promote = format!("member promote {id:x}");
    assert!(cluster.ctl(0, &promote).unwrap_err().contains("which is in sync with leader"));

    cluster[n].spawn(&server(learner), &[]);
    cluster[n].wait_for_log("received and saved database snapshot");
    cluster.wait_for_version(n, version, version);
    let client = cluster.client(n);
    client.answer(client.kv().range(RangeRequest { serializable: true, ..get("k") }));
    assert!(
        client
            .wait(client.kv().put(put("k", "v")))
            .unwrap_err()
            .message()
            .contains("not supported for learner")
    );

    wait_until("the learner is promoted", || cluster.ctl(0, &promote).ok());
    wait_until("it knows so", || (!cluster.status(n).is_learner).then_some(()));
    cluster.make_leader(n);
    cluster.write(n, 5);
    let expected = Served::by(&cluster[0]);
    cluster[n].kill();
    cluster.start(n, learner, &[]);
    cluster[0].wait_ready();
    Served::by(&cluster[n]).assert_same(&expected, "after a restart");
    assert_eq!(voters_known_to(&cluster, n), 2);
}

fn voters_known_to(cluster: &Cluster, n: usize) -> usize {
    cluster.ctl(n, "member list").unwrap().lines().filter(|line| line.ends_with("false")).count()
}

#[test]
fn watches_leases_and_rights_are_right_after_a_snapshot() {
    for leader in [RETCD, "3.6"] {
        let mut cluster = Cluster::unstarted(3);
        let links = Links::between(&mut cluster);
        for member in cluster.iter_mut() {
            member.add_flags(&short_log("3.6"));
        }
        cluster.start_all(&[leader, leader, RETCD]);
        cluster.make_leader(0);
        cluster.enable_auth();
        let lagging = cluster.client(2);
        let root = cluster.client(0);
        let app = lagging.as_user("app", PASSWORD).unwrap();
        let start = cluster.write(2, 1);
        let mut watches = [start, start + 30].map(|start_revision| {
            let create = WatchCreateRequest {
                key: "key".into(),
                range_end: "kez".into(),
                start_revision,
                ..Default::default()
            };
            let requests =
                stream::iter([WatchRequest { request_union: Some(RequestUnion::CreateRequest(create)) }]);
            let mut responses = lagging.answer(lagging.watch().watch(requests.chain(stream::pending())));
            assert!(lagging.wait(responses.message()).unwrap().unwrap().created);
            (start_revision, responses)
        });

        links.cut_off(&[2]);
        let lease = root.answer(root.lease().lease_grant(LeaseGrantRequest { ttl: 600, id: 0 })).id;
        root.answer(root.kv().put(PutRequest { lease, ..put("key-leased", "v") }));
        cluster.ctl(0, "role revoke-permission app --prefix app").unwrap();
        let last = cluster.write(0, 60);
        let defragmenting = std::thread::spawn(move || {
            for _ in 0..20 {
                // The snapshot changes a role, and so ends every token.
                if let Err(status) = lagging.wait(lagging.maintenance().defragment(DefragmentRequest {})) {
                    assert_eq!(status.code(), Code::Unauthenticated);
                }
            }
        });
        links.cut_off(&[]);
        cluster[2].wait_for_log("received and saved database snapshot");
        defragmenting.join().unwrap();

        for (first, responses) in &mut watches {
            let mut seen = Vec::new();
            while seen.last() != Some(&last) {
                seen.extend(
                    app.wait(responses.message())
                        .unwrap()
                        .unwrap()
                        .events
                        .iter()
                        .map(|event| event.kv.as_ref().unwrap().mod_revision),
                );
            }
            assert_eq!(seen, (*first..=last).collect::<Vec<_>>());
        }
        let app = cluster.client(2).as_user("app", PASSWORD).unwrap();
        assert_eq!(app.wait(app.kv().put(put("app", "v"))).unwrap_err().code(), Code::PermissionDenied);
        cluster.make_leader(2);
        assert!(
            cluster.ctl(0, &format!("lease timetolive --keys {lease:x}")).unwrap().contains("key-leased")
        );
        cluster.ctl(1, &format!("lease revoke {lease:x}")).unwrap();
        cluster.swap(2, RETCD, &[]);
        cluster.assert_equal_hashes(&[0, 1, 2]);
    }
}
