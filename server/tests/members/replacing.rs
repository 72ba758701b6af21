//! A member is replaced in one step, by `retcdctl member replace` or by itself under `--rejoin`.

use std::fs;
use std::os::unix::fs::FileExt;
use std::process::Command;

use retcd_formats::etcdserverpb::{self, MemberListRequest};
use retcd_interop::cluster::{Cluster, PASSWORD, PATIENCE, RETCD, server};
use retcd_interop::output_of;
use retcd_testkit::{Member, wait_until};

/// Spares a test the 5 s for which the members must otherwise have been connected.
const LENIENT: &str = "--strict-reconfig-check=false";
const FINISHED: &str = "finished rejoining the cluster";

/// The member that has member 2's peer URL, by a linearizable read.
fn listed_as_third(cluster: &Cluster) -> Option<etcdserverpb::Member> {
    let client = cluster.client(0);
    let listed = wait_until("the members are listed", || {
        client.attempt(PATIENCE, client.cluster().member_list(MemberListRequest { linearizable: true })).ok()
    });
    listed.members.into_iter().find(|member| member.peer_ur_ls == [cluster[2].peer_url()])
}

/// Waits until member 2 votes under another id than `old`, checks its data, and returns the new id.
#[track_caller]
fn wait_for_successor(cluster: &Cluster, old: u64) -> u64 {
    let new = wait_until("the successor votes", || {
        listed_as_third(cluster).filter(|member| member.id != old && !member.is_learner)
    });
    assert_eq!(new.name, "m2");
    cluster.assert_equal_hashes(&[0, 1, 2]);
    new.id
}

/// Starts three members, and kills member 2 and deletes its data dir. Also returns that member's id.
fn with_a_lost_member(flags: &[&str]) -> (Cluster, u64) {
    let mut cluster = Cluster::of(&[RETCD; 3], flags);
    cluster.make_leader(0);
    cluster.write(2, 10);
    let id = cluster.id(2);
    cluster[2].kill();
    fs::remove_dir_all(cluster[2].data_dir()).unwrap();
    (cluster, id)
}

#[test]
fn an_operator_replaces_and_promotes_a_member_by_its_name() {
    let (mut cluster, old) = with_a_lost_member(&[]);
    let (is_ok, output) = cluster.retcdctl(0, "member replace m1");
    assert!(!is_ok && output.contains("no quorum without m1"), "{output}");

    let (is_ok, output) = cluster.retcdctl(1, "member replace m2");
    assert!(is_ok && output.contains("ETCD_NAME=\"m2\""), "{output}");
    let printed = output.lines().find_map(|line| line.strip_prefix("ETCD_INITIAL_CLUSTER=")).unwrap();
    let initial_cluster = format!("--initial-cluster={}", printed.trim_matches('"'));
    cluster[2].spawn(&server(RETCD), &[&initial_cluster, "--initial-cluster-state=existing"]);
    let (is_ok, output) = cluster.retcdctl(1, "member promote --wait m2 --command-timeout=60s");
    assert!(is_ok && output.contains("promoted in cluster"), "{output}");
    wait_for_successor(&cluster, old);
}

#[test]
fn a_member_on_an_empty_dir_rejoins_once_it_has_a_root_login() {
    let (mut cluster, old) = with_a_lost_member(&[]);
    cluster.enable_auth();
    cluster[2].spawn(&server(RETCD), &["--rejoin"]);
    cluster[2].wait_for_log("auth is on, so give --root-login-file");
    cluster[2].stop();
    assert_eq!(listed_as_third(&cluster).unwrap().id, old);

    let login = cluster[2].scratch().join("login");
    fs::write(&login, format!("\u{feff}root:{PASSWORD}\r\n")).unwrap();
    cluster[2].spawn(&server(RETCD), &["--rejoin", &format!("--root-login-file={}", login.display())]);
    wait_for_successor(&cluster, old);
    cluster[2].wait_for_log(FINISHED);
    assert!(!cluster[2].log().contains(PASSWORD));
    assert!(!cluster[2].data_dir().join("rejoin.json").exists());
}

#[test]
fn a_member_with_a_damaged_log_finds_its_cluster_in_its_db_and_keeps_the_old_files() {
    let mut cluster = Cluster::of(&[RETCD; 3], &[LENIENT]);
    cluster.write(2, 50);
    let old = cluster.id(2);
    cluster[2].stop();
    let segment = "wal/0000000000000000-0000000000000000.wal";
    let log =
        fs::File::options().write(true).open(cluster[2].data_dir().join("member").join(segment)).unwrap();
    log.write_all_at(&[0xa5; 64], 1500).unwrap();

    // kubeadm's first node lists only itself.
    let only_itself = format!("--initial-cluster=m2={}", cluster[2].peer_url());
    cluster[2].spawn(&server(RETCD), &["--rejoin", &only_itself]);
    wait_for_successor(&cluster, old);
    let aside = cluster[2].data_dir().join(format!("member.old-{old:x}"));
    assert!(aside.join(segment).is_file() && aside.join("snap/db").is_file());
}

#[test]
fn a_member_on_an_old_copy_of_its_dir_rejoins_when_the_leader_shows_that() {
    let mut cluster = Cluster::of(&[RETCD; 3], &[LENIENT]);
    let old = cluster.id(2);
    let copy = cluster[2].scratch().join("copy");
    cluster[2].stop();
    output_of(Command::new("cp").arg("-a").arg(cluster[2].data_dir()).arg(&copy));
    cluster.start(2, RETCD, &[]);
    cluster.make_leader(0);
    cluster.write(2, 20);
    cluster[2].stop();

    cluster[2].spawn(&server(RETCD), &["--rejoin", &format!("--data-dir={}", copy.display())]);
    cluster[2].wait_for_log("old copy, or has lost writes");
    wait_for_successor(&cluster, old);
}

#[test]
fn a_rejoin_resumes_after_a_kill_and_does_not_undo_an_operators_removal() {
    let (mut cluster, old) = with_a_lost_member(&[LENIENT]);
    // The member takes the limit on learners to be higher than it is, and so is stuck after the removal.
    let (_, other_learner) = cluster.add(true);
    cluster[2].spawn(&server(RETCD), &["--rejoin", "--max-learners=2"]);
    cluster[2].wait_for_log("too many learner members");
    cluster[2].kill();
    assert_eq!(listed_as_third(&cluster), None);

    assert!(cluster.retcdctl(0, &format!("member remove {other_learner:x}")).0);
    cluster[2].spawn(&server(RETCD), &["--rejoin"]);
    cluster[2].wait_for_log("added a learner in this member's place");
    cluster[2].kill();
    let learner = listed_as_third(&cluster).unwrap().id;
    cluster[2].spawn(&server(RETCD), &["--rejoin"]);
    assert_eq!(wait_for_successor(&cluster, old), learner);

    cluster[2].kill();
    assert!(cluster.retcdctl(0, "member remove m2").0);
    fs::remove_dir_all(cluster[2].data_dir().join("member")).unwrap();
    cluster[2].spawn(&server(RETCD), &["--rejoin"]);
    assert_eq!(cluster[2].wait_exit().code(), Some(1));
    assert!(cluster[2].log().contains("it has been removed, or was never added"));
    assert_eq!(listed_as_third(&cluster), None);
}

#[test]
fn nothing_changes_while_the_old_self_runs_or_there_is_no_quorum_or_nobody_answers() {
    let mut cluster = Cluster::of(&[RETCD; 3], &[LENIENT]);
    let old = cluster.id(2);
    let peers = format!("--initial-cluster=m0={},m1={}", cluster[0].peer_url(), cluster[1].peer_url());
    let mut twin = Member::new();
    twin.spawn(&server(RETCD), &["--rejoin", "--name=m2", &peers]);
    twin.wait_for_log("is still running");
    twin.stop();
    assert_eq!(listed_as_third(&cluster).unwrap().id, old);

    cluster[1].kill();
    cluster[2].kill();
    wait_until("the quorum is lost", || (cluster.status(0).leader == 0).then_some(()));
    twin.spawn(&server(RETCD), &["--rejoin", "--name=m2", &peers]);
    twin.wait_for_log("there is no quorum");
    cluster[0].kill();
    twin.wait_for_log("no other member answers");
    twin.stop();

    twin.spawn(&server(RETCD), &["--rejoin"]);
    assert_eq!(twin.wait_exit().code(), Some(1));
    assert!(twin.log().contains("knows of no other member, and never founds a cluster"));
    assert!(!twin.data_dir().exists());
}
