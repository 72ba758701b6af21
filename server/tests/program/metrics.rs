//! The metrics that tell of alarms, certificates, followers, connections and snapshots.

use std::fs;
use std::time::SystemTime;

use retcd_testkit::tls::{Credential, Spec};
use retcd_testkit::{Member, http, wait_until};
use serde_json::json;

use crate::like_etcd::{answer, call, flag, start, started};
use crate::server;

/// The value of the series whose name and labels hold all the parts.
fn value(member: &Member, parts: &[&str]) -> Option<f64> {
    let text = member.send("GET /metrics", &[], "").text();
    let line = text
        .lines()
        .find(|line| line.starts_with(parts[0]) && parts.iter().all(|part| line.contains(part)))?;
    line.rsplit(' ').next()?.parse().ok()
}

#[track_caller]
fn wait_for(member: &Member, parts: &[&str], is_right: impl Fn(f64) -> bool) {
    wait_until(&format!("{parts:?} is right"), || value(member, parts).filter(|value| is_right(*value)));
}

#[test]
fn an_alarm_shows_until_it_is_disarmed_also_after_a_restart() {
    let mut member = started(&[]);
    let alarms = |member: &Member| {
        let by_member = value(member, &["etcd_debugging_server_alarms", "NOSPACE", "server_id=\"1f\""]);
        (value(member, &["retcd_alarm_raised", "NOSPACE"]), by_member)
    };
    assert_eq!(alarms(&member), (Some(0.0), None));
    answer(
        &member,
        "",
        "maintenance/alarm",
        json!({"action": "ACTIVATE", "memberID": 31, "alarm": "NOSPACE"}),
    );
    member.stop();
    member.spawn(&server(), &[]);
    member.wait_for_log("ready to serve");
    assert_eq!(alarms(&member), (Some(1.0), Some(1.0)));
    answer(
        &member,
        "",
        "maintenance/alarm",
        json!({"action": "DEACTIVATE", "memberID": 31, "alarm": "NOSPACE"}),
    );
    assert_eq!(alarms(&member), (Some(0.0), None));
}

#[test]
fn requests_are_timed_by_kind_and_outcome() {
    let member = started(&[]);
    for lease in [0, 0, 7] {
        call(&member, "", "kv/put", json!({"key": "YQ==", "lease": lease}));
    }
    answer(&member, "", "lease/grant", json!({"TTL": 60}));
    call(&member, "", "kv/compaction", json!({"revision": 99}));
    call(&member, "", "kv/range", json!({"key": "YQ==", "revision": 99}));
    let applied = |op, success| value(&member, &["etcd_server_apply_duration_seconds_count", op, success]);
    assert_eq!((applied("\"Put\"", "true"), applied("Compaction", "false")), (Some(2.0), Some(1.0)));
    assert_eq!(value(&member, &["etcd_server_range_duration_seconds_count", "false"]), Some(1.0));
    assert_eq!(value(&member, &["etcd_debugging_lease_ttl_total_sum"]), Some(60.0));
}

#[test]
fn tls_files_show_what_is_in_force_from_them() {
    let ca = Credential::self_signed(&Spec::authority("ca"));
    let mut member = Member::new();
    ca.equip(&mut member);
    let crl_file = member.scratch().join("crl");
    fs::write(&crl_file, ca.revocation_list(&[&ca.issue(&Spec::leaf("lost"))], false)).unwrap();
    start(&mut member, &[&flag("client-crl-file", &crl_file)]);
    let crl = || {
        ["retcd_tls_revoked_certificates", "retcd_tls_expiry_timestamp_seconds", "retcd_tls_file_stale"]
            .map(|name| value(&member, &[name, "/crl"]).unwrap())
    };
    assert_eq!(crl(), [1.0, 1_893_456_000.0, 0.0]);
    fs::write(&crl_file, "half").unwrap();
    assert_eq!(crl(), [1.0, 1_893_456_000.0, 1.0]);

    // Nobody connects to the peer port, and yet the renewal shows.
    let renewed = ca.issue(&Spec { days: -1..500, ..Spec::leaf("a") });
    fs::copy(&renewed.cert_file, member.scratch().join("peer-cert.pem")).unwrap();
    fs::copy(&renewed.key_file, member.scratch().join("peer-key.pem")).unwrap();
    let expiry = value(&member, &["retcd_tls_expiry_timestamp_seconds", "peer-cert.pem"]).unwrap();
    let days_left = (expiry - SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64()) / 86_400.0;
    assert!((499.0..501.0).contains(&days_left), "{days_left}");
}

#[test]
fn connections_are_counted_against_their_limit() {
    let member = started(&["--max-connections=4"]);
    assert_eq!(value(&member, &["retcd_connections_limit", "client"]), Some(4.0));
    let mut idle = Vec::from_iter((0..2).map(|_| http::connect(member.client_address()).unwrap()));
    // The scrape's own connection is the third.
    wait_for(&member, &["retcd_connections{", "client"], |count| count == 3.0);
    idle.extend((0..4).map(|_| http::connect(member.client_address()).unwrap()));
    wait_for(&member, &["retcd_connections_refused_total", "client"], |count| count >= 2.0);
}

#[test]
fn the_leader_shows_a_followers_lag_and_the_snapshot_that_ends_it() {
    let flags = ["--snapshot-count=10", "--snapshot-catchup-entries=5"];
    let mut members = Member::cluster(3);
    for member in members[..2].iter_mut() {
        member.spawn(&server(), &flags);
    }
    for member in members[..2].iter_mut() {
        member.wait_ready();
    }
    let leader = members[..2]
        .iter()
        .position(|member| value(member, &["etcd_server_is_leader"]) == Some(1.0))
        .unwrap();
    for _ in 0..40 {
        answer(&members[leader], "", "kv/put", json!({"key": "YQ=="}));
    }
    let lag = ["retcd_follower_lag_entries", "name=\"m2\""];
    wait_for(&members[leader], &lag, |entries| entries >= 40.0);
    wait_for(&members[leader], &["etcd_snap_fsync_duration_seconds_count"], |count| count >= 1.0);
    assert_eq!(value(&members[1 - leader], &lag), None);

    members[2].start(&server(), &flags);
    wait_for(&members[leader], &lag, |entries| entries == 0.0);
    wait_for(&members[leader], &["etcd_network_snapshot_send_inflights_total"], |count| count == 0.0);
    wait_for(&members[2], &["etcd_network_snapshot_receive_inflights_total"], |count| count == 0.0);
    wait_for(&members[2], &["etcd_server_snapshot_apply_in_progress_total"], |count| count == 0.0);
    for timed in
        ["etcd_snap_db_save_total_duration_seconds_count", "etcd_snap_db_fsync_duration_seconds_count"]
    {
        assert!(value(&members[2], &[timed]) >= Some(1.0), "{timed}");
    }
}
