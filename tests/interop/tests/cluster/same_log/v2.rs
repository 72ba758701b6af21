//! etcd 3.5 may serve the v2 API beside retcd, whose files must then hold its keys.

use fastrand::Rng;
use retcd_interop::cluster::{Cluster, RETCD};
use retcd_testkit::{Member, for_seeds, http, wait_until};

const FORM: [&str; 1] = ["Content-Type: application/x-www-form-urlencoded"];

#[test]
fn v2_writes_through_etcd_are_in_the_snapshot_that_retcd_leaves() {
    for_seeds(1, |rng| {
        let mut cluster = Cluster::unstarted(3);
        cluster[0].add_flags(&["--enable-v2"]);
        cluster.start_all(&["3.5", RETCD, RETCD]);
        cluster.wait_for_version(0, "3.5", "3.5");
        cluster.make_leader(0);
        let (_, learner) = cluster.add(true);
        let mut successes = 0;
        for round in 0..4 {
            for _ in 0..60 {
                if write_randomly(&cluster[0], rng) {
                    successes += 1;
                }
            }
            // After a kill retcd finds the v2 writes in its log, and after a stop in its snapshot.
            if round % 2 == 0 {
                cluster[2].kill();
            } else {
                cluster[2].stop();
            }
            cluster.start(2, RETCD, &[]);
        }
        assert!(successes > 40, "only {successes} writes succeeded");
        cluster.ctl(0, &format!("member remove {learner:x}")).unwrap();
        cluster[0].send("PUT /v2/keys/brief", &FORM, "value=1&ttl=1");
        wait_until("a key expires", || {
            (cluster[0].send("GET /v2/keys/brief", &[], "").status == 404).then_some(())
        });

        cluster.assert_equal_hashes(&[0, 1, 2]);
        cluster.swap(2, "3.5", &["--enable-v2"]);
        // The index of this key shows whether both have counted all the changes before it alike.
        cluster[0].send("PUT /v2/keys/last", &FORM, "value=1");
        assert_eq!(tree(&cluster[2]), tree(&cluster[0]));
    });
}

/// Makes one random v2 write, and returns whether it succeeded.
fn write_randomly(member: &Member, rng: &mut Rng) -> bool {
    let path =
        Vec::from_iter((0..rng.usize(1..4)).map(|_| ["a", "b", "%C3%BC%22"][rng.usize(..3)])).join("/");
    let options = [
        "dir=true",
        "recursive=true",
        "prevExist=true",
        "prevExist=false",
        "prevValue=1",
        "ttl=9000",
        "refresh=true&ttl=8000",
    ];
    let mut query = Vec::from_iter(options.into_iter().filter(|_| rng.u8(..6) == 0).map(String::from));
    if rng.u8(..6) == 0 {
        let found = json_of(member, &format!("GET /v2/keys/{path}"));
        query.push(format!("prevIndex={}", found["node"]["modifiedIndex"].as_u64().unwrap_or(1)));
    }
    let method = ["PUT", "PUT", "PUT", "POST", "DELETE", "DELETE"][rng.usize(..6)];
    let body = if query.iter().any(|option| option.starts_with("refresh")) {
        String::new()
    } else {
        format!("value={}", rng.u8(..3))
    };
    let target = format!("{method} /v2/keys/{path}?{}", query.join("&"));
    http::send(member.connect(), &target, &FORM, &body).unwrap().status < 300
}

/// Every key with its indexes and its expiry. The time that is left depends on when it is asked for.
fn tree(member: &Member) -> serde_json::Value {
    fn drop_ttls(node: &mut serde_json::Value) {
        node.as_object_mut().unwrap().remove("ttl");
        if let Some(children) = node.get_mut("nodes").and_then(|nodes| nodes.as_array_mut()) {
            for child in children {
                drop_ttls(child);
            }
        }
    }
    let mut root = json_of(member, "GET /v2/keys/?recursive=true&sorted=true&quorum=true")["node"].take();
    drop_ttls(&mut root);
    root
}

fn json_of(member: &Member, target: &str) -> serde_json::Value {
    serde_json::from_slice(&member.send(target, &[], "").bytes()).unwrap()
}
