//! Shows that retcd exports each metric of a real etcd member with the same type, unless
//! `docs/compatibility.md` lists it as missing.

use std::collections::BTreeSet;
use std::path::Path;

use retcd_interop::Client;
use retcd_testkit::{Member, http_get, peer, program, project_root, wait_until};

fn scrape(server: &Path) -> String {
    let mut members = Member::cluster(3);
    for member in &mut members {
        member.spawn(server, &["--metrics=extensive"]);
    }
    for member in &mut members {
        member.wait_ready();
    }
    retcd_interop::write_randomly(&Client::of(&members[0]), &mut fastrand::Rng::with_seed(1), 50);
    members[2].kill();
    let get = |path| http_get(members[0].client_address(), path).unwrap_or_default().1;
    get("/readyz");
    wait_until("a peer has been probed", || {
        Some(get("/metrics")).filter(|text| text.contains("round_trip_time_seconds_count"))
    })
}

/// The name and the type of each metric.
fn families(text: &str) -> BTreeSet<(&str, &str)> {
    text.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split_once(' ')).collect()
}

#[test]
fn what_etcd_exports_we_export_or_list_as_missing() {
    let [theirs, ours] = [peer("3.7", "etcd"), program("retcd")].map(|server| scrape(&server));
    let page = std::fs::read_to_string(project_root().join("docs/compatibility.md")).unwrap();
    let is_listed = |name: &str| {
        page.split('`').any(|listed| {
            listed == name
                || listed
                    .strip_suffix('*')
                    .is_some_and(|start| !matches!(start, "" | "etcd_") && name.starts_with(start))
        })
    };
    let theirs = families(&theirs);
    let ours_by_name = families(&ours);
    // Whether a send has failed yet depends on who leads.
    let wanted = theirs.iter().filter(|(name, _)| !name.ends_with("sent_failures_total"));
    let unexplained: Vec<_> =
        wanted.filter(|family| !ours_by_name.contains(family) && !is_listed(family.0)).collect();
    assert!(theirs.len() > 100 && unexplained.is_empty(), "{unexplained:#?}");

    // What etcd's alerts and dashboard select, beyond plain names.
    for series in [
        "grpc_server_handled_total{grpc_code=\"OK\",grpc_method=\"Put\",grpc_service=\"etcdserverpb.KV\",grpc_type=\"unary\"}",
        "grpc_server_handled_total{grpc_code=\"Unavailable\",grpc_method=\"Txn\",grpc_service=\"etcdserverpb.KV\",grpc_type=\"unary\"} 0",
        "grpc_server_started_total{grpc_method=\"Watch\",grpc_service=\"etcdserverpb.Watch\",grpc_type=\"bidi_stream\"} 0",
        "grpc_server_handling_seconds_bucket{grpc_method=\"Put\"",
        "etcd_network_peer_round_trip_time_seconds_bucket{To=\"",
        "etcd_disk_wal_fsync_duration_seconds_bucket{le=\"8.192\"}",
        "etcd_server_proposals_failed_total ",
        "process_resident_memory_bytes ",
        "retcd_build_info{version=",
    ] {
        assert!(ours.lines().any(|line| line.starts_with(series)), "{series}");
    }
}
