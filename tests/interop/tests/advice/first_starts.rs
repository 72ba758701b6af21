//! What a failed or killed first start of etcd leaves, and the files of etcd 3.3. `check` and the preflight
//! must say what a start then does.

use std::fs;
use std::sync::Arc;

use retcd_disk::OsDisk;
use retcd_formats::walpb::Metadata;
use retcd_testkit::{Member, Port, peer, wait_until};
use retcd_wal::{SegmentReader, Wal};

use crate::cluster::{Cluster, RETCD, server};
use crate::operator::*;

/// A log begins with a CRC, the ids and an empty snapshot.
const HEAD_FRAMES: usize = 3;

/// Blanks the log after so many frames, as if the rest had never been written.
pub fn cut_log(member: &Member, frames: usize) {
    let segment = first_segment(member);
    let offset = SegmentReader::open(&OsDisk, &segment).unwrap().nth(frames).unwrap().unwrap().offset;
    overwrite(&segment, offset, &[0; 1 << 16]);
}

/// Leaves the db of a join that found no cluster.
fn fail_to_join(member: &mut Member, version: &str) {
    let nobody = Port::reserve();
    let all = format!("--initial-cluster={}={},other={}", member.name(), member.peer_url(), nobody.url());
    member.spawn(&server(version), &[&all, "--initial-cluster-state=existing"]);
    assert!(!member.wait_exit().success() && member.db().exists());
}

#[track_caller]
fn is_said_to_start(member: &Member, preflight_says: &str) {
    shell(member, "retcdutl check data").exits(0);
    preflight(member, &[]).exits(0).says(preflight_says);
}

#[track_caller]
fn starts_as_said(cluster: &mut Cluster, preflight_says: &str) {
    is_said_to_start(&cluster[0], preflight_says);
    cluster.start(0, RETCD, &[]);
    cluster.write(0, 1);
    cluster[0].kill();
    fs::remove_dir_all(cluster[0].data_dir()).unwrap();
}

fn a_sole_founder_begins_again(version: &'static str) {
    let mut cluster = Cluster::unstarted(1);
    fail_to_join(&mut cluster[0], version);
    shell(&cluster[0], "cp -a --sparse=always data failed").exits(0);
    starts_as_said(&mut cluster, "would be a first start");

    cluster.start(0, version, &[]);
    cluster[0].stop();
    shell(&cluster[0], "retcdutl check data").exits(0).says("Verdict: sound.\n");
    shell(&cluster[0], "mv data/member/wal log && rm -r data").exits(0);
    let stage = |cluster: &Cluster, line: &str| {
        shell(&cluster[0], &format!("cp -a --sparse=always failed data && cd data/member && {line}"))
            .exits(0);
    };
    let copy_log = "cp -a --sparse=always ../../log wal";
    for line in [": > snap/db", "rm snap/db", "cp -a --sparse=always ../../log wal.tmp"] {
        stage(&cluster, line);
        starts_as_said(&mut cluster, "would be a first start");
    }
    // Its entry comes next, and then the hard state that commits it.
    for (frames, said) in [(0, "would be a first start"), (1, "would be a first start"), (2, "agree")] {
        stage(&cluster, copy_log);
        cut_log(&cluster[0], HEAD_FRAMES + frames);
        starts_as_said(&mut cluster, said);
    }
    stage(&cluster, &format!("{copy_log} && : > snap/db"));
    starts_as_said(&mut cluster, "agree");

    for flag in ["--initial-cluster-state=existing", "--initial-cluster-token=other", "--force-new-cluster"] {
        stage(&cluster, copy_log);
        cut_log(&cluster[0], HEAD_FRAMES);
        preflight(&cluster[0], &[flag]).exits(0);
        cluster.start(0, RETCD, &[flag]);
        cluster[0].kill();
        fs::remove_dir_all(cluster[0].data_dir()).unwrap();
    }
}

retcd_testkit::for_each_version!(a_sole_founder_begins_again);

#[test]
fn founders_that_were_all_killed_form_their_cluster() {
    let mut cluster = Cluster::unstarted(3);
    for (n, version) in ["3.5", "3.6", "3.7"].into_iter().enumerate() {
        cluster[n].spawn(&server(version), &[]);
        cluster[n].wait_for_log("added member");
        cluster[n].kill();
        fs::remove_file(cluster[n].db()).unwrap();
        cut_log(&cluster[n], HEAD_FRAMES + n);
        is_said_to_start(&cluster[n], "would be a first start");
    }
    cluster.start_all(&[RETCD; 3]);
    cluster.assert_equal_hashes(&[0, 1, 2]);
}

#[test]
fn a_member_that_was_joining_joins_and_founds_nothing() {
    for leader in [RETCD, "3.7"] {
        let mut cluster = Cluster::of(&[leader], &[]);
        cluster.ctl(0, "put k precious").unwrap();
        let cluster_id = cluster.status(0).header.unwrap().cluster_id;
        let (n, _) = cluster.add(false);
        fail_to_join(&mut cluster[n], "3.6");
        is_said_to_start(&cluster[n], "would be a first start");
        cluster.start(n, RETCD, &[]);

        let (n, id) = cluster.add(true);
        fail_to_join(&mut cluster[n], "3.6");
        let (log, ids) = (
            cluster[n].data_dir().join("member/wal"),
            Metadata { node_id: Some(id), cluster_id: Some(cluster_id) },
        );
        drop(Wal::create(Arc::new(OsDisk), &log, ids, &[], None, Default::default()).unwrap());
        // With a log, etcd pays no heed to these, so they may have been left at anything.
        let alone = format!("--initial-cluster={}={}", cluster[n].name(), cluster[n].peer_url());
        cluster[n].add_flags(&["--name=default", &alone, "--initial-cluster-state=new"]);
        is_said_to_start(&cluster[n], "once the leader of its cluster has called it");
        start_despite_alarms(&mut cluster[n], RETCD, &[]);
        shell(&cluster[n], "retcdctl get k --consistency s").says("precious");
    }
}

#[test]
fn a_db_with_data_and_no_log_is_still_refused() {
    let mut cluster = Cluster::of(&["3.4"], &[]);
    cluster.ctl(0, "user add app:secret").unwrap();
    cluster[0].stop();
    fs::remove_dir_all(cluster[0].data_dir().join("member/wal")).unwrap();
    shell(&cluster[0], "retcdutl check data").exits(1);
    preflight(&cluster[0], &[]).exits(1).says("holds no log");
    cluster[0].spawn(&server(RETCD), &[]);
    assert!(!cluster[0].wait_exit().success());
}

/// A db of etcd 3.3 has the buckets and the rows of 3.4, but for its version.
#[test]
fn a_restored_backup_of_etcd_3_3_starts() {
    let mut cluster = Cluster::of(&["3.4"], &[]);
    cluster.wait_for_version(0, "3.4", "3.4");
    cluster.ctl(0, "put k precious").unwrap();
    cluster[0].stop();
    let backup = cluster[0].scratch().join("backup.db");
    fs::copy(cluster[0].db(), &backup).unwrap();
    edit_db(&backup, "cluster", b"clusterVersion", Some(b"3.3.0"));
    let restorers =
        [peer("3.4", "etcdctl"), peer("3.5", "etcdctl"), peer("3.7", "etcdutl"), "retcdutl".into()];
    for restorer in restorers {
        fs::remove_dir_all(cluster[0].data_dir()).unwrap();
        restore(&cluster[0], restorer.to_str().unwrap());
        is_said_to_start(&cluster[0], "raises the cluster's version from 3.3.0");
        cluster.start(0, RETCD, &[]);
        shell(&cluster[0], "retcdctl get k").says("precious");
        wait_until("the version is raised", || {
            let version = cluster[0].send("GET /version", &[], "").json()["etcdcluster"].clone();
            (version.as_str().unwrap() >= "3.4.0" && version != "not_decided").then_some(())
        });
        cluster[0].stop();
    }
    cluster.start(0, "3.4", &[]);
    shell(&cluster[0], "retcdctl get k").says("precious");
    cluster[0].kill();

    edit_db(&backup, "cluster", b"clusterVersion", Some(b"3.8.0"));
    fs::remove_dir_all(cluster[0].data_dir()).unwrap();
    restore(&cluster[0], "retcdutl").says("start an etcd that knows version 3.8.0, which retcd does not");
    shell(&cluster[0], "retcdutl check data").exits(1).says("unknown-content");
    preflight(&cluster[0], &[]).exits(1);
}
