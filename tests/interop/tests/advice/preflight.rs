//! Shows that `retcd --preflight` is right about the links between members, and about the calls that etcd
//! permits and retcd will refuse.

use std::collections::BTreeSet;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use retcd_testkit::{Member, Port};
use serde_json::{Value, json};

use crate::operator::{preflight, shell};
use retcd_interop::cluster::{Cluster, PASSWORD, RETCD};

#[test]
fn a_member_must_listen_where_the_cluster_has_it() {
    let mut cluster = Cluster::of(&["3.6"; 3], &[]);
    let elsewhere = Port::reserve();
    let moved = format!("--listen-peer-urls={}", elsewhere.url());
    let everywhere = format!("--listen-peer-urls=http://0.0.0.0:{}", cluster[2].peer_address().port());
    cluster.make_leader(0);
    preflight(&cluster[2], &[]).exits(0).says("ok    links");
    preflight(&cluster[2], &[&everywhere]).exits(0).says("ok    links");
    preflight(&cluster[2], &[&moved]).exits(1).says("the running member answers there");
    cluster[2].stop();
    preflight(&cluster[2], &[]).exits(0).says("ok    links");
    preflight(&cluster[2], &[&moved]).exits(1).says("FAIL  links");

    cluster.start(2, "3.6", &[&moved]);
    preflight(&cluster[0], &[]).exits(1).says("FAIL  peers");
    let failed = preflight(&cluster[2], &[&moved]).exits(1).says("it does not answer there");
    let update = failed.out.split('`').find(|part| part.starts_with("retcdctl member update")).unwrap();
    shell(&cluster[0], &update.replace("URL", &elsewhere.url())).exits(0);
    cluster.assert_equal_hashes(&[0, 1, 2]);
    preflight(&cluster[2], &[&moved]).exits(0).says("ok    links");

    cluster[2].stop();
    let mut stranger = Member::new();
    stranger.start(&retcd_interop::cluster::server(RETCD), &[&moved]);
    preflight(&cluster[1], &[]).exits(1).says("is answered by a member of cluster");
}

const NOBODY: &str = "without a login";
const NOT_ROOT: &str = "without the role root";
const NOT_PERMITTED: &str = "without permission for the keys";
const INVALID: &str = "these, and";

/// Calls that change nothing of note: the line of the report that they belong on, their name there, their
/// path and their body. The lease 7 has the key `secret`, and the lease 8 does not exist.
fn probes() -> Vec<(&'static str, &'static str, &'static str, Value)> {
    let text = |text: &str| BASE64_STANDARD.encode(text);
    let nested = json!({"request_txn": {"success": [{"request_range": {"key": text("secret")}}]}});
    let put_on_lease = json!({"request_put": {"key": text("app"), "lease": 7}});
    let empty_range = json!({"name": "app", "perm": {"key": text("z"), "range_end": text("a")}});
    vec![
        (NOBODY, "MemberList", "cluster/member/list", json!({})),
        (NOBODY, "LeaseGrant", "lease/grant", json!({"TTL": 600})),
        (NOBODY, "LeaseRevoke", "lease/revoke", json!({"ID": 8})),
        (NOBODY, "LeaseKeepAlive", "lease/keepalive", json!({"ID": 8})),
        (NOBODY, "LeaseTimeToLive", "lease/timetolive", json!({"ID": 8})),
        (NOBODY, "LeaseLeases", "lease/leases", json!({})),
        (NOBODY, "Alarm", "maintenance/alarm", json!({})),
        (NOBODY, "Status", "maintenance/status", json!({})),
        (NOBODY, "Range", "kv/range", json!({"key": text("app")})),
        (NOBODY, "AuthStatus", "auth/status", json!({})),
        (NOBODY, "UserList", "auth/user/list", json!({})),
        (NOT_ROOT, "Compact", "kv/compaction", json!({"revision": 1000})),
        (NOT_ROOT, "Alarm", "maintenance/alarm", json!({"action": "DEACTIVATE", "alarm": "NOSPACE"})),
        (NOT_ROOT, "MoveLeader", "maintenance/transfer-leadership", json!({"targetID": 1})),
        (NOT_ROOT, "Downgrade", "maintenance/downgrade", json!({"version": "3.0.0"})),
        (NOT_ROOT, "Defragment", "maintenance/defragment", json!({})),
        (NOT_ROOT, "Hash", "maintenance/hash", json!({})),
        (NOT_ROOT, "Snapshot", "maintenance/snapshot", json!({})),
        (NOT_ROOT, "MemberRemove", "cluster/member/remove", json!({"ID": 1})),
        (NOT_ROOT, "MemberPromote", "cluster/member/promote", json!({"ID": 1})),
        (NOT_ROOT, "RoleList", "auth/role/list", json!({})),
        (NOT_PERMITTED, "LeaseTimeToLive", "lease/timetolive", json!({"ID": 7, "keys": true})),
        (NOT_PERMITTED, "LeaseKeepAlive", "lease/keepalive", json!({"ID": 7})),
        (NOT_PERMITTED, "LeaseLeases", "lease/leases", json!({})),
        (NOT_PERMITTED, "LeaseRevoke", "lease/revoke", json!({"ID": 7})),
        (NOT_PERMITTED, "Txn (in a nested", "kv/txn", json!({"success": [nested]})),
        (NOT_PERMITTED, "Txn (a put's", "kv/txn", json!({"success": [put_on_lease]})),
        (
            NOT_PERMITTED,
            "Watch",
            "watch",
            json!({"create_request": {"key": text("app"), "range_end": text("\0")}}),
        ),
        (INVALID, "Watch", "watch", json!({"create_request": {"key": text("app"), "start_revision": -1}})),
        (INVALID, "RoleGrantPermission", "auth/role/grant", empty_range),
    ]
}

/// The line and the name of each probe that the running member lets through.
fn permitted_calls(member: &Member) -> BTreeSet<(&'static str, &'static str)> {
    let log_in = |name| {
        let login = json!({"name": name, "password": PASSWORD}).to_string();
        let answer = member.send("POST /v3/auth/authenticate", &[], &login).json();
        format!("Authorization: {}", answer["token"].as_str().unwrap())
    };
    let app = log_in("app");
    let root = log_in("root");
    let mut permitted = BTreeSet::new();
    for (line, name, path, body) in probes() {
        let headers: &[&str] = match line {
            NOBODY => &[],
            INVALID => &[&root],
            _ => &[&app],
        };
        let mut response = member.send(&format!("POST /v3/{path}"), headers, &body.to_string());
        let answer = match path {
            "watch" => response.json_line().unwrap().to_string(),
            _ => response.text(),
        };
        let refusals =
            ["user name is empty", "permission denied", "invalid auth", "has been compacted", "Not Found"];
        if !refusals.iter().any(|refusal| answer.contains(refusal)) {
            permitted.insert((line, name));
        }
    }
    permitted
}

fn names_exactly_the_calls_that_are_lost(version: &str) {
    let mut cluster = Cluster::of(&[version], &[]);
    cluster[0].send("POST /v3/lease/grant", &[], r#"{"ID": 7, "TTL": 600}"#).json();
    cluster.ctl(0, "put secret v --lease 7").unwrap();
    assert!(!preflight(&cluster[0], &[]).exits(0).out.contains(NOBODY));
    cluster.enable_auth();
    let before = permitted_calls(&cluster[0]);
    let report = preflight(&cluster[0], &[]).exits(0).out;
    cluster[0].stop();
    let while_stopped = preflight(&cluster[0], &[]).exits(0).out;
    cluster.start(0, RETCD, &[]);
    let lost = &before - &permitted_calls(&cluster[0]);

    let named_in = |report: &str| {
        let is_named = |line, name| report.lines().any(|said| said.contains(line) && said.contains(name));
        BTreeSet::from_iter(
            probes()
                .into_iter()
                .map(|(line, name, ..)| (line, name))
                .filter(|(line, name)| is_named(*line, *name)),
        )
    };
    assert_eq!(named_in(&report), lost, "{version}: {report}");
    assert!(named_in(&while_stopped).is_superset(&lost), "{version}: {while_stopped}");
    assert!(named_in(&preflight(&cluster[0], &[]).exits(0).out).is_empty());
}

#[test]
fn it_names_exactly_the_calls_that_are_lost() {
    for version in ["3.4", "3.5.21", "3.5", "3.6.5", "3.6", "3.7.0", "3.7"] {
        names_exactly_the_calls_that_are_lost(version);
    }
}
