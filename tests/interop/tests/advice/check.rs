//! Shows that each remedy of `retcdutl check` and `retcdutl report` works. A scenario damages a member,
//! follows the advice that is printed, and then expects a sound member.

use std::fs;
use std::os::unix::fs::chown;

use base64::prelude::{BASE64_STANDARD, Engine};
use retcd_repair::Remedy;
use retcd_testkit::{Member, peer, tree_contents};
use serde_json::Value;

use crate::first_starts::cut_log;
use crate::operator::*;
use retcd_interop::cluster::{Cluster, RETCD, server};

scenarios! {
    Remedy;
    what_a_crash_leaves: StartAgain, Nothing, RemoveLeftover;
    a_damaged_sole_member: CheckWholeDir, Repair, RepairWithLoss, FindLog;
    a_restored_member: RepairFromBackup, DeleteOrphans, UseOtherEtcd;
    a_member_of_a_cluster: Heal, Replace, AddAgain;
    alarms: MakeRoom, Reclaim, AskDoctor;
    a_stale_member_row: RepairBeforeUpgrade;
    a_wrong_owner: Chown;
}

fn findings(member: &Member, path: &str) -> Vec<Value> {
    shell(member, &format!("retcdutl check {path} -w json")).json()["findings"].as_array().unwrap().clone()
}

fn dir_of(member: &Member) -> &str {
    member.data_dir().to_str().unwrap()
}

#[track_caller]
pub fn advice_on(member: &Member, code: &str, remedy: Remedy) -> Printed {
    advice_on_path(member, dir_of(member), code, remedy)
}

/// The remedy that `check` gives for the finding `code`. The report must give the same, and not in green.
#[track_caller]
fn advice_on_path(member: &Member, path: &str, code: &str, remedy: Remedy) -> Printed {
    let found = findings(member, path);
    let finding = found.iter().find(|finding| finding["code"] == code);
    let finding = finding.unwrap_or_else(|| panic!("no {code} in {found:#?}"));
    assert!(finding["remedy_codes"].as_array().unwrap().contains(&remedy.code().into()), "{finding:#}");
    let text = finding["remedy"].as_str().unwrap();

    shell(member, &format!("retcdutl report {path} --html page.html")).exits(0);
    let page = fs::read_to_string(member.scratch().join("page.html")).unwrap().replace("&#39;", "'");
    assert!(page.contains(&format!("<dt>Do<dd>{text}</dl>")) && !page.contains("verdict sound"), "{page}");
    Printed(text.to_owned())
}

/// The running member must serve `value` and take a write. Once it is stopped, `check` must find nothing.
#[track_caller]
fn is_cured(member: &mut Member, remedy: Remedy, value: &str) {
    shell(member, "retcdctl get k --print-value-only && retcdctl put other v").exits(0).says(value);
    member.stop();
    assert_eq!(findings(member, dir_of(member)), Vec::<Value>::new());
    CURED.with_borrow_mut(|cured| cured.push(format!("{remedy:?}")));
}

#[track_caller]
fn starts_cured(cluster: &mut Cluster, remedy: Remedy, value: &str) {
    cluster.start(0, RETCD, &[]);
    is_cured(&mut cluster[0], remedy, value);
}

/// A stopped member in which `k` is `precious`.
fn stopped_member(version: &str) -> Cluster {
    let mut cluster = Cluster::of(&[version], &[]);
    cluster.ctl(0, "put k precious").unwrap();
    cluster[0].stop();
    cluster
}

/// Changes a letter of `precious` in the db of a stopped member.
fn alter_value(member: &Member) {
    let places = places_of(&member.db(), "precious");
    assert!(!places.is_empty(), "the db does not hold the value");
    for at in places {
        overwrite(&member.db(), at, b"P");
    }
}

fn what_a_crash_leaves() {
    let mut cluster = Cluster::of(&[RETCD], &[]);
    cluster[0].kill();
    fs::remove_file(cluster[0].db()).unwrap();
    drop(retcd_mvcc::Committer::create(std::sync::Arc::new(retcd_disk::OsDisk), &cluster[0].db()).unwrap());
    cut_log(&cluster[0], 3);
    advice_on(&cluster[0], "first-start", Remedy::StartAgain);
    cluster.start(0, RETCD, &[]);
    cluster.ctl(0, "put k precious").unwrap();
    is_cured(&mut cluster[0], Remedy::StartAgain, "precious");

    let db = fs::read(cluster[0].db()).unwrap();
    let transaction = |page: &usize| u64::from_le_bytes(db[page * 4096 + 64..][..8].try_into().unwrap());
    let older_meta = (0..2).min_by_key(transaction).unwrap();
    overwrite(&cluster[0].db(), older_meta as u64 * 4096, &[0; 4096]);
    advice_on(&cluster[0], "db-meta", Remedy::Nothing);
    starts_cured(&mut cluster, Remedy::Nothing, "precious");

    fs::write(first_segment(&cluster[0]).with_extension("wal.broken"), "an earlier tear").unwrap();
    let printed = advice_on(&cluster[0], "leftover", Remedy::RemoveLeftover);
    cluster.start(0, RETCD, &[]);
    printed.run(&cluster[0], "rm ");
    is_cured(&mut cluster[0], Remedy::RemoveLeftover, "precious");
}

fn a_damaged_sole_member() {
    let mut cluster = stopped_member(RETCD);
    let member = &cluster[0];
    let segment = first_segment(member);
    overwrite(&segment, places_of(&segment, "precious")[0], b"q");
    let on_file = advice_on_path(member, segment.to_str().unwrap(), "wal-frame", Remedy::CheckWholeDir);
    shell(member, &on_file.command("retcdutl check", &[("DATA-DIR", dir_of(member))]))
        .exits(1)
        .says("wal-frame");
    advice_on(member, "wal-frame", Remedy::Repair).rewrite(member, "retcdutl repair");
    starts_cured(&mut cluster, Remedy::Repair, "precious");

    cluster.start(0, RETCD, &[]);
    let member = &cluster[0];
    shell(member, "retcdctl snapshot save backup.db").exits(0);
    let backup = member.scratch().join("backup.db");
    overwrite(&backup, places_of(&backup, "precious")[0], b"q");
    advice_on_path(member, "backup.db", "file-corrupt", Remedy::CheckWholeDir)
        .run(member, "retcdctl snapshot save");
    assert_eq!(findings(member, "backup.db"), Vec::<Value>::new());
    is_cured(&mut cluster[0], Remedy::CheckWholeDir, "precious");

    let log = cluster[0].data_dir().join("member/wal");
    let elsewhere = cluster[0].scratch().join("elsewhere");
    fs::rename(&log, &elsewhere).unwrap();
    let printed = advice_on(&cluster[0], "wal-missing", Remedy::FindLog);
    assert_eq!(findings(&cluster[0], "data --wal-dir elsewhere"), Vec::<Value>::new());
    printed.rewrite(&cluster[0], "retcdutl repair");
    starts_cured(&mut cluster, Remedy::FindLog, "precious");

    // The db is from before two puts, and the log has lost the first of them.
    let mut cluster = stopped_member(RETCD);
    let old_db = fs::read(cluster[0].db()).unwrap();
    cluster.start(0, RETCD, &[]);
    shell(&cluster[0], "retcdctl put lost irreplaceable && retcdctl put later v && retcdctl put last v")
        .exits(0);
    cluster[0].kill();
    let member = &cluster[0];
    fs::write(member.db(), old_db).unwrap();
    overwrite(&first_segment(member), places_of(&first_segment(member), "irreplaceable")[0], b"many bits");
    let printed = advice_on(member, "wal-corrupt", Remedy::RepairWithLoss);
    printed.run(member, &format!("retcdutl repair {} --dry-run", dir_of(member))).says("Lost:");
    printed.rewrite(member, &format!("retcdutl repair {} --accept", dir_of(member)));
    starts_cured(&mut cluster, Remedy::RepairWithLoss, "precious");
}

/// A restored member's db does not come from its log, so its rows can be edited without contradicting the
/// log.
fn a_restored_member() {
    let mut cluster = Cluster::of(&["3.4"], &[]);
    let lease = cluster.ctl(0, "lease grant 600").unwrap().split(' ').nth(1).unwrap().to_owned();
    let writes = format!("retcdctl put k precious && retcdctl put orphan v --lease {lease}");
    shell(&cluster[0], &format!("{writes} && retcdctl snapshot save backup.db")).exits(0);
    cluster[0].kill();
    move_aside(&cluster[0]);
    fs::remove_dir(cluster[0].data_dir()).unwrap();
    restore(&cluster[0], "retcdutl");

    // This stands in for the files of an etcd that is newer than retcd, of which there is none yet.
    edit_db(&cluster[0].db(), "cluster", b"clusterVersion", Some(b"2.3.0"));
    advice_on(&cluster[0], "unknown-content", Remedy::UseOtherEtcd);
    preflight(&cluster[0], &[]).exits(1);
    retcd_interop::start(&mut cluster[0], &peer("3.4", "etcd"), "3.4", &[]);
    is_cured(&mut cluster[0], Remedy::UseOtherEtcd, "precious");

    edit_db(&cluster[0].db(), "lease", &i64::from_str_radix(&lease, 16).unwrap().to_be_bytes(), None);
    let printed = advice_on(&cluster[0], "lease-missing", Remedy::DeleteOrphans);
    let exported = printed.run(&cluster[0], "retcdutl export").out;
    let orphans = Vec::from_iter(
        exported.lines().filter(|line| line.contains("\"lease\"") && !line.contains("lease_ttl")),
    );
    assert_eq!(orphans.len(), 1, "{exported}");
    let key = serde_json::from_str::<Value>(orphans[0]).unwrap()["key"].as_str().unwrap().to_owned();
    let key = String::from_utf8(BASE64_STANDARD.decode(key).unwrap()).unwrap();
    cluster.start(0, RETCD, &[]);
    shell(&cluster[0], &printed.command("retcdctl del", &[("KEY", &key)])).exits(0);
    shell(&cluster[0], "retcdctl snapshot save backup.db").exits(0);
    is_cured(&mut cluster[0], Remedy::DeleteOrphans, "precious");

    fs::remove_file(cluster[0].db()).unwrap();
    advice_on(&cluster[0], "db-missing", Remedy::RepairFromBackup).rewrite(&cluster[0], "retcdutl repair");
    starts_cured(&mut cluster, Remedy::RepairFromBackup, "precious");
}

fn a_member_of_a_cluster() {
    let mut cluster = Cluster::of(&[RETCD; 3], &[]);
    cluster.make_leader(0);
    cluster.ctl(2, "put k precious").unwrap();
    cluster[2].stop();
    alter_value(&cluster[2]);
    advice_on(&cluster[2], "db-checksum", Remedy::Heal);
    shell(&cluster[2], "retcdutl check data")
        .exits(1)
        .says(r#"from the log: "k""#)
        .says("retcd will start, fenced");
    cluster.start(2, RETCD, &[]);
    is_cured(&mut cluster[2], Remedy::Heal, "precious");
    shell(&cluster[2], "retcdutl check data").exits(0).says("member/snap/db.damaged-");

    // Without checksums, as after a run of etcd, only the log shows the damage, and a start does not heal it.
    fs::remove_dir_all(cluster[2].data_dir().join("member/retcd")).unwrap();
    alter_value(&cluster[2]);
    let printed = advice_on(&cluster[2], "db-altered", Remedy::Replace);
    assert!(printed.0.starts_with("if other members have a quorum"), "{}", printed.0);
    change_members(&cluster[0], &printed.command("retcdctl member remove", &[]));
    printed.add_afresh(&mut cluster, 2);
    is_cured(&mut cluster[2], Remedy::Replace, "precious");

    // A member may hear of its removal before it has logged it, but the leader cannot.
    cluster.start(2, RETCD, &[]);
    let removal = format!("retcdctl member remove {:x}", cluster.id(2));
    cluster.make_leader(2);
    change_members(&cluster[0], &removal);
    cluster[2].wait_exit();
    let printed = advice_on(&cluster[2], "member-removed", Remedy::AddAgain);
    printed.run(&cluster[2], "retcdutl clone");
    shell(&cluster[2], "retcdutl get new k").says("precious");
    printed.add_afresh(&mut cluster, 2);
    is_cured(&mut cluster[2], Remedy::AddAgain, "precious");
}

fn alarms() {
    let mut cluster = with_small_quota(RETCD);
    cluster.ctl(0, "put k precious").unwrap();
    fill_with_live_data(&cluster[0], 8_000, "live/");
    cluster[0].stop();
    shell(&cluster[0], "retcdutl check data").exits(0).says("but an alarm stops all writes");
    let printed = advice_on(&cluster[0], "alarm", Remedy::MakeRoom);
    start_despite_alarms(&mut cluster[0], RETCD, &[HIGHER_QUOTA_FLAG]);
    printed.run(&cluster[0], "retcdctl alarm disarm");
    is_cured(&mut cluster[0], Remedy::MakeRoom, "precious");

    cluster.start(0, RETCD, &[]);
    fill_with_live_data(&cluster[0], 8_000, "more/");
    cluster[0].stop();
    let printed = advice_on(&cluster[0], "alarm", Remedy::MakeRoom);
    printed.run(&cluster[0], "retcdutl du").says("live/");
    start_despite_alarms(&mut cluster[0], RETCD, &[]);
    cluster.ctl(0, "del --prefix live/").unwrap();
    printed.run(&cluster[0], "retcdctl space reclaim");
    is_cured(&mut cluster[0], Remedy::MakeRoom, "precious");

    cluster.start(0, RETCD, &[]);
    fill(&cluster[0], 30_000, |_| "rewritten".into());
    cluster[0].stop();
    let printed = advice_on(&cluster[0], "alarm", Remedy::Reclaim);
    start_despite_alarms(&mut cluster[0], RETCD, &[]);
    printed.run(&cluster[0], "retcdctl space reclaim");
    is_cured(&mut cluster[0], Remedy::Reclaim, "precious");

    cluster.start(0, RETCD, &[]);
    raise_corrupt_alarm(&cluster, 0);
    cluster[0].stop();
    let printed = advice_on(&cluster[0], "alarm", Remedy::AskDoctor);
    start_despite_alarms(&mut cluster[0], RETCD, &[]);
    let doctor = shell(&cluster[0], &printed.command("retcdctl doctor", &[])).exits(1);
    Printed(doctor.out).run(&cluster[0], "retcdctl alarm disarm");
    is_cured(&mut cluster[0], Remedy::AskDoctor, "precious");
}

fn a_stale_member_row() {
    let mut cluster = Cluster::of(&["3.5"], &[]);
    cluster.wait_for_version(0, "3.5", "3.5");
    cluster.ctl(0, "put k precious").unwrap();
    let id = cluster.id(0);
    cluster[0].stop();
    // etcd 3.5 leaves this row of a member that was promoted.
    let row =
        format!(r#"{{"id":{id},"peerURLs":["{}"],"isLearner":true,"name":"m0"}}"#, cluster[0].peer_url());
    for by_repair in [true, false] {
        edit_db(&cluster[0].db(), "members", format!("{id:x}").as_bytes(), Some(row.as_bytes()));
        let printed = advice_on(&cluster[0], "members-stale", Remedy::RepairBeforeUpgrade);
        if by_repair {
            printed.rewrite(&cluster[0], "retcdutl repair");
        }
        cluster[0].start(&server(if by_repair { "3.5" } else { RETCD }), &[]);
        is_cured(&mut cluster[0], Remedy::RepairBeforeUpgrade, "precious");
    }
}

/// This scenario must run as root, because it changes the owner of files.
fn a_wrong_owner() {
    const NOBODY: u32 = 65534;
    let cluster = stopped_member(RETCD);
    let member = &cluster[0];
    let paths = tree_contents(member.data_dir()).into_keys().chain([member.data_dir().to_owned()]);
    for path in paths.filter(|path| *path != member.db()) {
        chown(path, Some(NOBODY), None).expect("this test runs as root");
    }
    advice_on(member, "owner", Remedy::Chown).run(member, "chown");
    assert_eq!(findings(member, dir_of(member)), Vec::<Value>::new());
    CURED.with_borrow_mut(|cured| cured.push(format!("{:?}", Remedy::Chown)));
}
