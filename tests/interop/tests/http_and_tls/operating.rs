//! Shows that `retcd --preflight` works next to a running etcd, and that `go tool pprof` reads retcd's CPU
//! profile.

use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};

use retcd_interop::output_of;
use retcd_testkit::tls::{Credential, Spec};
use retcd_testkit::{Member, command, http, peer, program};
use serde_json::json;

use crate::like_etcd::{answer, call};

fn preflight(member: &Member) -> (Option<i32>, String) {
    let output = command(&program("retcd")).args(member.flags()).arg("--preflight").output().unwrap();
    (output.status.code(), String::from_utf8(output.stdout).unwrap())
}

fn under_writes<T: Send>(member: &Member, work: impl FnOnce() -> T + Send) -> T {
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                call(member, "", "kv/put", json!({"key": "YQ==", "value": "AAAA".repeat(1000)}));
            }
        });
        let outcome = scope.spawn(work).join();
        is_done.store(true, Ordering::Relaxed);
        outcome.unwrap()
    })
}

#[test]
fn preflight_passes_beside_a_busy_cluster_and_fails_once_a_peer_is_down() {
    let ca = Credential::self_signed(&Spec::authority("ca"));
    let mut members = Member::cluster(3);
    for member in &mut members {
        ca.equip(member);
        member.spawn(&peer("3.5", "etcd"), &["--snapshot-count=100"]);
    }
    for member in &mut members {
        member.wait_ready();
    }
    for (code, report) in under_writes(&members[1], || Vec::from_iter((0..5).map(|_| preflight(&members[0]))))
    {
        assert_eq!((code, report.matches("answers as etcd 3.5.").count()), (Some(0), 2), "{report}");
        assert!(report.contains("would act as etcd 3.5"), "{report}");
    }
    members[2].kill();
    let (code, report) = preflight(&members[0]);
    assert!(code == Some(1) && report.contains("FAIL  peers        \"m2\""), "{report}");
    members[0].kill();
    assert_eq!(preflight(&members[0]).0, Some(0), "a stopped member has no quorum to lose");
}

#[test]
fn preflight_finds_what_was_written_through_the_v2_api() {
    let mut member = Member::new();
    retcd_interop::start(&mut member, &peer("3.5", "etcd"), "3.5", &["--enable-v2", "--snapshot-count=20"]);
    let form = ["Content-Type: application/x-www-form-urlencoded"];
    assert_eq!(http::send(member.connect(), "PUT /v2/keys/old", &form, "value=1").unwrap().status, 201);
    let (code, report) = preflight(&member);
    assert!(code == Some(0) && report.contains("keeps but does not serve"), "{report}");
    for _ in 0..30 {
        answer(&member, "", "kv/put", json!({"key": "YQ=="}));
    }
    member.wait_for_log("saved snapshot");
    let (code, report) = preflight(&member);
    assert!(code == Some(0) && report.contains("keeps but does not serve"), "{report}");
}

#[test]
fn go_tool_pprof_reads_the_cpu_profile() {
    let mut member = Member::new();
    member.start(&program("retcd"), &["--enable-pprof"]);
    let file = member.scratch().join("profile");
    let profile =
        under_writes(&member, || member.send("GET /debug/pprof/profile?seconds=2", &[], "").bytes());
    std::fs::write(&file, profile).unwrap();
    let top = output_of(Command::new("go").args(["tool", "pprof", "-top", "-cum"]).arg(file));
    assert!(top.contains("Type: cpu") && top.contains("retcd_gateway::"), "{top}");
}
