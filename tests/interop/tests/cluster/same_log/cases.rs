//! Single log entries that etcd and retcd once applied differently. Each must have the outcome that etcd
//! gives it.

use prost::Message;
use retcd_formats::etcdserverpb::alarm_request::AlarmAction::{Activate, Deactivate};
use retcd_formats::etcdserverpb::request_op::Request;
use retcd_formats::etcdserverpb::*;
use retcd_formats::prefix_end;
use retcd_fuzz::requests::{PASSWORD, strings};
use retcd_interop::Client;
use retcd_interop::cluster::{Cluster, PATIENCE, RETCD, get, put};
use retcd_testkit::{Member, command, for_seeds, http_get, peer, program, wait_until};
use tonic::Code;

use super::mixed::{Mixed, NOBODY, ROOT, grant};

const ETCD: usize = 0;
const OURS: usize = 2;

fn txn(request: Request) -> TxnRequest {
    TxnRequest { success: vec![RequestOp { request: Some(request) }], ..Default::default() }
}

fn nested_put(key: &str) -> Vec<u8> {
    txn(Request::RequestTxn(txn(Request::RequestPut(put(key, "nested"))))).encode_to_vec()
}

fn delete(key: &str) -> Vec<u8> {
    strings(&[(1, key.as_bytes())])
}

fn has_key(mixed: &mut Mixed, n: usize, key: &str) -> bool {
    RangeResponse::decode(&*mixed.must(n, ROOT, "KV/Range", get(key).encode_to_vec())).unwrap().count == 1
}

fn metric(member: &Member, name: &str) -> f64 {
    let (_, text) = http_get(member.client_address(), "/metrics").unwrap();
    text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok()).unwrap()
}

#[test]
fn an_account_whose_name_is_not_utf8_works_until_the_cluster_is_at_3_7() {
    let user = &b"m\xfcller"[..];
    let role = &b"r\xf4le"[..];
    let mut mixed = Mixed::start("3.6.5", &["3.6.5", RETCD, RETCD]);
    assert!(mixed.call(ETCD, NOBODY, "Auth/UserGet", strings(&[(1, user)])).is_err());
    mixed.must(ETCD, ROOT, "Auth/UserAdd", strings(&[(1, user), (2, PASSWORD.as_bytes())]));
    mixed.must(ETCD, ROOT, "Auth/RoleAdd", strings(&[(1, role)]));
    mixed.must(OURS, ROOT, "Auth/RoleGrantPermission", grant(role, 2, b"own", b""));
    mixed.must(OURS, ROOT, "Auth/UserGrantRole", strings(&[(1, user), (2, role)]));
    mixed.cluster[OURS].kill();
    mixed.start_member(OURS, RETCD);

    mixed.must(OURS, user, "KV/Put", put("own", "1").encode_to_vec());
    let denied = mixed.call(OURS, user, "KV/Put", put("other", "1").encode_to_vec());
    assert_eq!(denied.unwrap_err().code(), Code::PermissionDenied);
    assert!(mixed.must(OURS, user, "Auth/UserGet", strings(&[(1, user)])).ends_with(&strings(&[(2, role)])));
    mixed.assert_same_buckets();

    // etcd 3.7 would crash on the name, also while the cluster's version is still 3.6.
    mixed.must(OURS, ROOT, "Auth/RoleDelete", strings(&[(1, role)]));
    let assert_refused = |mixed: &mut Mixed| {
        let refused = mixed.call(OURS, ROOT, "Auth/UserGrantRole", strings(&[(1, b"nobody"), (2, b"x\xff")]));
        let refused = refused.unwrap_err();
        assert!(refused.message().contains("not UTF-8"), "{refused}");
    };
    // A member that is down may come back as etcd 3.7, and would then apply what it has missed.
    mixed.cluster[1].stop();
    mixed.cluster[OURS].wait_for_log("lost TCP streaming connection");
    mixed.must(OURS, ROOT, "KV/Put", put("own", "2").encode_to_vec());
    assert_refused(&mut mixed);

    let mut newer = Member::new();
    retcd_interop::start(&mut newer, &program("retcd"), "3.7", &[]);
    let refused =
        Client::of(&newer).call_encoded("Auth/RoleAdd", strings(&[(1, role)]), PATIENCE).unwrap_err();
    assert!(refused.message().contains("not UTF-8"), "{refused}");
    mixed.start_member(1, "3.7");
    assert_refused(&mut mixed);
    mixed.must(1, ROOT, "KV/Put", put("own", "3").encode_to_vec());
    assert_refused(&mut mixed);
}

#[test]
fn permissions_with_equal_keys_are_ordered_as_in_etcd() {
    let mut cluster = Cluster::of(&["3.7", RETCD], &[]);
    cluster.make_leader(ETCD);
    let client = cluster.client(ETCD);
    let mut roles = 0;
    for_seeds(12, |rng| {
        roles += 1;
        let role = format!("role-{roles}");
        client.call_encoded("Auth/RoleAdd", strings(&[(1, role.as_bytes())]), PATIENCE).unwrap();
        let keys = rng.u8(1..16);
        for _ in 0..55 {
            let request = grant(role.as_bytes(), rng.u8(..3), &[b'a' + rng.u8(..keys)], &[b'z', rng.u8(..8)]);
            client.call_encoded("Auth/RoleGrantPermission", request, PATIENCE).unwrap();
        }
    });
    super::buckets::assert_same_buckets(&[cluster[0].db(), cluster[1].db()]);
    cluster[1].stop();
}

#[test]
fn a_forbidden_delete_under_an_alarm_of_3_5_is_never_proposed_and_always_followed() {
    let mut mixed = Mixed::start("3.5.21", &["3.5.21", RETCD, RETCD]);
    for key in ["a", "b", "c", "d"] {
        mixed.must(OURS, ROOT, "KV/Put", put(key, "v").encode_to_vec());
    }
    mixed.set_alarm(AlarmType::Nospace, Activate);
    assert_eq!(
        mixed.call(OURS, b"app", "KV/DeleteRange", delete("a")).unwrap_err().code(),
        Code::PermissionDenied
    );
    mixed.must(ETCD, b"app", "KV/DeleteRange", delete("b"));
    assert_eq!(
        [ETCD, OURS].map(|n| [has_key(&mut mixed, n, "a"), has_key(&mut mixed, n, "b")]),
        [[true, false]; 2]
    );

    // retcd finds in its log what etcd remembers.
    mixed.cluster[OURS].stop();
    mixed.start_member(OURS, RETCD);
    mixed.must(ETCD, b"app", "KV/DeleteRange", delete("c"));
    assert!(!has_key(&mut mixed, OURS, "c"));

    // And it sees in the log that etcd has restarted, and checks permissions again.
    mixed.cluster[ETCD].stop();
    mixed.start_member(ETCD, "3.5.21");
    assert_eq!(
        mixed.call(ETCD, b"app", "KV/DeleteRange", delete("d")).unwrap_err().code(),
        Code::PermissionDenied
    );
    assert!(has_key(&mut mixed, OURS, "d"));
    mixed.assert_same_buckets();
}

#[test]
fn in_3_5_the_later_alarm_replaces_the_earlier_and_clearing_one_lifts_both() {
    let mut mixed = Mixed::start("3.5", &["3.5", RETCD, RETCD]);
    mixed.must(OURS, ROOT, "KV/Put", put("a", "v").encode_to_vec());
    mixed.set_alarm(AlarmType::Corrupt, Activate);
    mixed.set_alarm(AlarmType::Nospace, Activate);
    assert_eq!(mixed.call(OURS, ROOT, "KV/DeleteRange", delete("a")).unwrap_err().code(), Code::DataLoss);
    mixed.must(ETCD, ROOT, "KV/DeleteRange", delete("a"));
    mixed.set_alarm(AlarmType::Corrupt, Deactivate);
    assert_eq!(
        mixed.call(OURS, ROOT, "KV/Put", put("b", "v").encode_to_vec()).unwrap_err().code(),
        Code::ResourceExhausted
    );
    mixed.must(ETCD, ROOT, "KV/Put", put("c", "v").encode_to_vec());
    assert_eq!(["a", "b", "c"].map(|key| has_key(&mut mixed, OURS, key)), [false, false, true]);
    mixed.assert_same_buckets();
}

#[test]
fn what_3_6_5_lets_through_is_followed_kept_and_compared() {
    let mut mixed = Mixed::start("3.6.5", &["3.6.5", RETCD, RETCD]);
    mixed.insist::<LeaseGrantResponse>("Lease/LeaseGrant", LeaseGrantRequest { id: 7, ttl: 3600 });
    mixed.insist::<PutResponse>("KV/Put", PutRequest { lease: 7, ..put("roots", "v") });
    let on_lease = |key| txn(Request::RequestPut(PutRequest { lease: 7, ..put(key, "v") })).encode_to_vec();
    for (refused, followed) in
        [(on_lease("p0/refused"), on_lease("p0/leased")), (nested_put("refused"), nested_put("forbidden"))]
    {
        assert_eq!(mixed.call(OURS, b"app", "KV/Txn", refused).unwrap_err().code(), Code::PermissionDenied);
        mixed.must(ETCD, b"app", "KV/Txn", followed);
    }
    mixed.set_alarm(AlarmType::Nospace, Activate);
    assert_eq!(
        mixed.call(OURS, ROOT, "KV/Txn", nested_put("refused")).unwrap_err().code(),
        Code::ResourceExhausted
    );
    mixed.must(ETCD, ROOT, "KV/Txn", nested_put("beyond-quota"));
    let keys = ["p0/refused", "refused", "p0/leased", "forbidden", "beyond-quota"];
    assert_eq!(keys.map(|key| has_key(&mut mixed, OURS, key)), [false, false, true, true, true]);
    mixed.cluster[1].wait_for_log("this member agrees with a peer");
    wait_until("all three are counted", || {
        (metric(&mixed.cluster[1], "retcd_contested_entries_total") == 3.0).then_some(())
    });

    // What it has shown stays so once the reason for it has gone.
    mixed.cluster[OURS].kill();
    mixed.cluster[ETCD].stop();
    mixed.start_member(ETCD, "3.6");
    mixed.start_member(OURS, RETCD);
    assert_eq!(keys.map(|key| has_key(&mut mixed, OURS, key)), [false, false, true, true, true]);
    mixed.assert_same_buckets();
    mixed.cluster[OURS].stop();
    let check = retcd_testkit::command(&program("retcdutl"))
        .arg("check")
        .arg(mixed.cluster[OURS].data_dir())
        .output()
        .unwrap();
    assert!(check.status.success(), "{}", String::from_utf8_lossy(&check.stdout));
}

#[test]
fn etcd_members_that_split_are_reported() {
    let mut mixed = Mixed::start("3.6.5", &["3.6.5", "3.6", RETCD]);
    mixed.must(ETCD, b"app", "KV/Txn", nested_put("forbidden"));
    assert_eq!([0, 1, 2].map(|n| has_key(&mut mixed, n, "forbidden")), [true, false, true]);
    mixed.cluster[OURS].wait_for_log("this member has diverged from a peer");
    wait_until("the metric shows it", || {
        (metric(&mixed.cluster[OURS], "retcd_diverged_peers") == 1.0).then_some(())
    });
}

#[test]
fn doctor_finds_members_that_differ_only_in_their_accounts() {
    let mut mixed = Mixed::start("3.5.21", &["3.5.21", "3.5", RETCD]);
    let doctor = |mixed: &Mixed| mixed.cluster.retcdctl(OURS, "--user=root:secret doctor").1;
    let report = doctor(&mixed);
    assert!(
        report.contains("3.5.21 on m0; 3.5.37 on m1, m2") && report.contains("3 of them agree, at auth"),
        "{report}"
    );
    mixed.set_alarm(AlarmType::Nospace, Activate);
    mixed.must(ETCD, b"guest", "Auth/RoleAdd", strings(&[(1, b"mine")]));
    let report = doctor(&mixed);
    assert!(report.contains("FAIL  accounts"), "{report}");
}

#[test]
fn the_preflight_and_doctor_name_a_release_that_is_older_than_the_tested_ones() {
    let cluster = Cluster::of(&["3.5.16", "3.5.21", "3.5"], &[]);
    let warning = "3.5.16, which is older than 3.5.21";
    let report = cluster.retcdctl(0, "doctor").1;
    assert!(report.contains(&format!("m0 runs etcd {warning}")), "{report}");
    assert_eq!(report.matches("older than").count(), 1, "{report}");

    let preflight = command(&program("retcd")).args(cluster[2].flags()).arg("--preflight").output().unwrap();
    let report = String::from_utf8(preflight.stdout).unwrap();
    assert!(preflight.status.success() && report.contains(warning), "{report}");
    assert!(report.contains("answers as etcd 3.5.21\n"), "{report}");
}

#[test]
fn a_promotion_that_etcd_passes_on_to_retcd_is_answered() {
    let mut mixed = Mixed::start("3.6", &["3.6", "3.6", RETCD]);
    let (n, id) = mixed.add_learner();
    mixed.start_member(n, RETCD);
    mixed.cluster.make_leader_among(OURS, &[0, 1, 2]);
    let promoted = wait_until("the learner has caught up", || {
        let outcome =
            mixed.call(ETCD, ROOT, "Cluster/MemberPromote", MemberPromoteRequest { id }.encode_to_vec());
        let is_behind =
            outcome.as_ref().is_err_and(|status| status.message().contains("in sync with leader"));
        (!is_behind).then_some(outcome)
    });
    let members = MemberPromoteResponse::decode(&*promoted.unwrap()).unwrap().members;
    assert!(members.len() == 4 && members.iter().all(|member| !member.is_learner), "{members:?}");
}

/// A learner that etcd has updated stays a learner in Raft, though its record says otherwise.
fn an_updated_learner_stays_a_learner(release: &'static str) {
    for is_killed in [false, true] {
        let mut cluster = Cluster::of(&[release], &[]);
        cluster.wait_for_version(0, &release[..3], &release[..3]);
        let (n, id) = cluster.add(true);
        let client = cluster.client(0);
        let update = MemberUpdateRequest { id, peer_ur_ls: vec![cluster[n].client_url()] };
        let members = client.answer(client.cluster().member_update(update)).members;
        assert!(members.iter().all(|member| !member.is_learner), "this release no longer clears the flag");
        client.answer(client.maintenance().defragment(DefragmentRequest {}));
        if is_killed {
            cluster[0].kill();
        } else {
            cluster[0].stop();
        }
        // Alone, each can lead only if it counts a single voter.
        for version in [RETCD, RETCD, release, RETCD] {
            cluster.start(0, version, &[]);
            cluster.write(0, 1);
            let client = cluster.client(0);
            let listed = client.answer(client.cluster().member_list(MemberListRequest::default())).members;
            assert_eq!(listed, members, "under {version}");
            cluster[0].stop();
        }
    }
}

#[test]
fn an_updated_learner_of_3_6_5_stays_a_learner() {
    an_updated_learner_stays_a_learner("3.6.5");
}

#[test]
fn an_updated_learner_of_3_5_21_stays_a_learner() {
    an_updated_learner_stays_a_learner("3.5.21");
}

/// A start as 3.5 takes the members from the log, where the refused entry still is.
#[test]
fn a_second_learner_that_etcd_3_5_has_refused_stays_out() {
    let mut cluster = Cluster::of(&["3.5"], &[]);
    cluster.wait_for_version(0, "3.5", "3.5");
    let (n, id) = cluster.add(true);
    let client = cluster.client(0);
    let update = MemberUpdateRequest { id, peer_ur_ls: vec![cluster[n].client_url()] };
    let members = client.answer(client.cluster().member_update(update)).members;
    let second = MemberAddRequest { peer_ur_ls: vec![cluster[0].client_url()], is_learner: true };
    let refusal = client.wait(client.cluster().member_add(second)).unwrap_err();
    assert!(refusal.message().contains("too many learner"), "{refusal}");
    cluster.write(0, 1);

    cluster.swap(0, RETCD, &["--max-learners=2"]);
    let client = cluster.client(0);
    assert_eq!(client.answer(client.cluster().member_list(MemberListRequest::default())).members, members);
}

#[test]
fn a_learner_is_not_updated_beside_an_etcd_that_would_clear_its_flag() {
    for (release, is_refused) in [("3.6.5", true), ("3.6", false)] {
        let mut mixed = Mixed::start(release, &[release, RETCD, RETCD]);
        let (n, id) = mixed.add_learner();
        let update = MemberUpdateRequest { id, peer_ur_ls: vec![mixed.cluster[n].client_url()] };
        let outcome = mixed.call(OURS, ROOT, "Cluster/MemberUpdate", update.encode_to_vec());
        assert_eq!(outcome.err().map(|status| status.code()), is_refused.then_some(Code::FailedPrecondition));
        mixed.assert_same_buckets();
    }
}

#[test]
fn a_grant_from_the_empty_key_that_3_4_has_stored_gives_nothing() {
    for is_killed in [false, true] {
        let mut cluster = Cluster::of(&["3.4"], &[]);
        cluster.enable_auth();
        let root = cluster.client(0);
        root.call_encoded("Auth/RoleGrantPermission", grant(b"app", 2, b"", b"\0"), PATIENCE).unwrap();
        let look = |cluster: &Cluster| {
            let app = cluster.client(0).as_user("app", PASSWORD).unwrap();
            let may_put = |key| app.attempt(PATIENCE, app.kv().put(put(key, "v"))).is_ok();
            let role = app.answer(app.auth().role_get(AuthRoleGetRequest { role: "app".into() }));
            (may_put("app/a"), may_put("other"), role.perm.len())
        };
        assert_eq!(look(&cluster), (true, false, 2));
        if is_killed {
            cluster[0].kill();
            // All of it is then applied from the log.
            std::fs::remove_file(cluster[0].db()).unwrap();
        } else {
            cluster[0].stop();
        }
        cluster.start(0, RETCD, &[]);
        assert_eq!(look(&cluster), (true, false, 2));
    }
}

#[test]
fn a_backwards_range_gets_the_verdict_of_each_versions_interval_tree() {
    for release in ["3.6", "3.7"] {
        let mut mixed = Mixed::start(release, &[release, RETCD, RETCD]);
        let mut verdicts = [0, 0];
        for_seeds(10, |rng| {
            _ = mixed.call(ETCD, ROOT, "Auth/RoleDelete", strings(&[(1, b"wide")]));
            mixed.must(ETCD, ROOT, "Auth/RoleAdd", strings(&[(1, b"wide")]));
            mixed.must(ETCD, ROOT, "Auth/UserGrantRole", strings(&[(1, b"guest"), (2, b"wide")]));
            let mut letter = |from: u8| vec![rng.u8(from..b'h')];
            for _ in 0..10 {
                let key = letter(b'a');
                let end = prefix_end(&letter(key[0]));
                mixed.must(ETCD, ROOT, "Auth/RoleGrantPermission", grant(b"wide", 2, &key, &end));
            }
            for _ in 0..20 {
                let end = letter(b'a');
                let request = strings(&[(1, &letter(end[0])), (2, &end)]);
                let [theirs, ours] =
                    [ETCD, OURS].map(|n| mixed.call(n, b"guest", "KV/DeleteRange", request.clone()).is_ok());
                assert_eq!(ours, theirs, "{}", request.escape_ascii());
                verdicts[usize::from(theirs)] += 1;
            }
        });
        assert!(verdicts.iter().all(|count| *count > 0), "{verdicts:?}");
    }
}

#[test]
fn a_member_name_that_is_not_utf8_is_listed_as_etcd_stores_it() {
    use std::os::unix::ffi::OsStrExt;

    let mut cluster = Cluster::of(&["3.6", RETCD, RETCD], &[]);
    cluster.wait_for_version(0, "3.6", "3.6");
    cluster[ETCD].stop();
    let mut etcd = retcd_testkit::command(&peer("3.6", "etcd"));
    etcd.args(cluster[ETCD].flags()).arg(std::ffi::OsStr::from_bytes(b"--name=m\xe2\x82"));
    let _running = retcd_interop::Process::spawn(&mut etcd, &cluster[ETCD].scratch().join("renamed.log"));
    let client = cluster.client(OURS);
    wait_until("the name is listed", || {
        let listed =
            client.attempt(PATIENCE, client.cluster().member_list(MemberListRequest::default())).ok()?;
        listed.members.iter().any(|member| member.name == "m\u{fffd}\u{fffd}").then_some(())
    });
}
