//! `retcdctl doctor` reports the health of mixed clusters, and a member reports a divergence by itself.

use retcd_interop::cluster::{Cluster, RETCD, server};
use retcd_testkit::tls::{Credential, Spec};
use retcd_testkit::{Member, command, http_get, program, wait_until};
use serde_json::Value;

use crate::procedures::corrupt;

/// Each finding as `level topic: finding`, after checking that the exit code and the remedies go with them.
fn findings(cluster: &Cluster) -> String {
    let (succeeded, said) = cluster.retcdctl(0, "doctor -w json --command-timeout=2s");
    let report: Value = serde_json::from_str(&said).unwrap_or_else(|_| panic!("{said}"));
    assert_eq!(succeeded, report["verdict"] != "fail");
    let line = |finding: &Value| {
        let [level, topic, text] = ["level", "topic", "finding"].map(|name| finding[name].as_str().unwrap());
        assert_eq!(finding["remedy"].is_null(), level == "ok");
        format!("{level} {topic}: {text}\n")
    };
    report["findings"].as_array().unwrap().iter().map(line).collect()
}

#[track_caller]
fn assert_finds(cluster: &Cluster, expected: &[&str]) {
    let found = findings(cluster);
    for text in expected.iter() {
        assert!(found.contains(text), "no {text:?} in:\n{found}");
    }
}

#[test]
fn the_doctor_follows_a_mixed_cluster_from_health_to_the_loss_of_its_quorum() {
    let mut cluster = Cluster::of(&[RETCD, "3.7", RETCD], &[]);
    cluster.ctl(2, "put k precious").unwrap();
    cluster.make_leader(0);
    cluster.assert_equal_hashes(&[0, 1, 2]);
    let healthy =
        ["can take 1 failure", "2 retcd, 1 etcd", "ok hashes: 3 of them", "ok gates", "ok space", "ok lag"];
    assert_finds(&cluster, &healthy);
    let (succeeded, said) = cluster.retcdctl(1, "doctor");
    assert!(succeeded && said.contains("leader") && said.contains("The cluster "), "{said}");
    cluster.ctl(0, "compact 3").unwrap();
    cluster.assert_equal_hashes(&[0, 1, 2]);
    assert_finds(&cluster, &healthy);

    cluster[2].stop();
    assert_finds(&cluster, &["warn quorum: 2 of 3", "does not answer"]);
    corrupt(&mut cluster, 2);
    cluster.start(2, RETCD, &["--feature-gates=LeaseCheckpoint=true", "--quota-backend-bytes=9000"]);
    assert_finds(
        &cluster,
        &["fail hashes: the histories", "fail gates: LeaseCheckpoint is off", "fail space"],
    );
    cluster.ctl(2, "put k v").unwrap_err();
    assert_finds(&cluster, &["fail alarms: NOSPACE"]);

    for n in 1..3 {
        cluster[n].kill();
    }
    assert_finds(&cluster, &["fail quorum"]);
    cluster[0].kill();
    assert!(cluster.retcdctl(0, "doctor --command-timeout=1s").1.contains("no endpoint lists the members"));
}

#[test]
fn the_doctor_reads_old_versions_and_certificates() {
    let cluster = Cluster::of(&["3.4", "3.5", "3.5"], &[]);
    cluster.assert_equal_hashes(&[0, 1, 2]);
    assert_finds(
        &cluster,
        &["0 retcd, 3 etcd", "warn versions: they differ: 3.4 on", "ok hashes", "ok space"],
    );

    for version in [RETCD, "3.7"] {
        let mut member = Member::new();
        let authority = Credential::self_signed(&Spec::authority("ca"));
        let own = authority.equip(&mut member);
        let brief = authority.issue(&Spec { days: -1..10, ..Spec::leaf("brief") });
        let flags = [("cert", &brief.cert_file), ("key", &brief.key_file)]
            .map(|(kind, file)| format!("--peer-{kind}-file={}", file.display()));
        member.start(&server(version), &[&flags[0], &flags[1]]);
        let mut doctor = command(&program("retcdctl"));
        doctor
            .args(["doctor", "--endpoints", &member.client_url()])
            .arg("--cacert")
            .arg(&authority.cert_file);
        let said = retcd_interop::output_of(
            doctor.arg("--cert").arg(&own.cert_file).arg("--key").arg(&own.key_file),
        );
        assert!(said.contains(&format!("{} expires in ", member.peer_url())), "{said}");
        assert!(said.contains("all answer") && said.matches("expires").count() == 1, "{said}");
    }
}

#[test]
fn a_divergence_is_reported_by_default_and_stops_nothing() {
    let mut cluster = Cluster::of(&[RETCD, RETCD, "3.7"], &["--compact-hash-check-time=300ms"]);
    cluster.ctl(2, "put k precious").unwrap();
    cluster.make_leader(0);
    cluster[2].stop();
    corrupt(&mut cluster, 2);
    cluster.start(2, "3.7", &[]);
    cluster.ctl(0, "compact 2").unwrap();
    cluster[0].wait_for_log("found hash mismatch");
    let metrics = || http_get(cluster[0].client_address(), "/metrics").unwrap().1;
    wait_until("the metric is set", || metrics().contains("\nretcd_hash_mismatch_members 1\n").then_some(()));
    assert_eq!(cluster.ctl(0, "alarm list").unwrap(), "");
    cluster.write(0, 1);
}
