//! Shows that `retcdutl check` and `retcd --preflight` predict what a start does on the files that a failed
//! or killed first start of etcd leaves, and on the files of etcd 3.3.

use std::fs;
use std::sync::Arc;

use retcd_disk::OsDisk;
use retcd_formats::walpb::Metadata;
use retcd_testkit::{Member, Port, peer, wait_until};
use retcd_wal::{SegmentReader, Wal};

use crate::operator::*;
use retcd_interop::cluster::{Cluster, RETCD, put, server};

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

#[track_caller]
fn is_refused(member: &mut Member, flags: &[&str], cause: &str) {
    preflight(member, flags).exits(1).says(cause);
    member.spawn(&server(RETCD), flags);
    assert!(!member.wait_exit().success());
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
    // After the head of the log come the founder's entry, and then the hard state that commits it.
    for (frames, said) in [(0, "would be a first start"), (1, "would be a first start"), (2, "agree")] {
        stage(&cluster, copy_log);
        cut_log(&cluster[0], HEAD_FRAMES + frames);
        starts_as_said(&mut cluster, said);
    }

    stage(&cluster, copy_log);
    cut_log(&cluster[0], HEAD_FRAMES);
    is_refused(&mut cluster[0], &["--initial-cluster-state=existing"], "founds no cluster");
    fs::remove_dir_all(cluster[0].data_dir()).unwrap();

    // Each of these files shows that the member got further than a first start.
    for sign in ["snap/0000000000000009.snap.db", "snap/a.snap.broken", "wal/a.wal.broken", "snap/db"] {
        stage(&cluster, &format!("{copy_log} && : > {sign}"));
        cut_log(&cluster[0], HEAD_FRAMES);
        shell(&cluster[0], "retcdutl check data").exits(1);
        is_refused(&mut cluster[0], &[], "No first start leaves that");
        fs::remove_dir_all(cluster[0].data_dir()).unwrap();
    }

    for flag in ["--initial-cluster-token=other", "--force-new-cluster"] {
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
        let log = cluster[n].data_dir().join("member/wal");
        let ids = Metadata { node_id: Some(id), cluster_id: Some(cluster_id) };
        drop(Wal::create(Arc::new(OsDisk), &log, ids, &[], None, Default::default()).unwrap());
        // etcd ignores these flags once it has a log, so they may have any value.
        let alone = format!("--initial-cluster={}={}", cluster[n].name(), cluster[n].peer_url());
        cluster[n].add_flags(&["--name=default", &alone, "--initial-cluster-state=new"]);
        is_said_to_start(&cluster[n], "once the leader of its cluster has called it");
        start_despite_alarms(&mut cluster[n], RETCD, &[]);
        shell(&cluster[n], "retcdctl get k --consistency s").says("precious");
    }
}

/// Whatever starts here has all its keys, and whatever is refused is left as it was.
fn a_member_that_had_data_never_serves_without_it(version: &'static str) {
    const LISTING: &str = "find data -type f -printf '%p %s %T@\\n' | sort";
    let mut cluster = Cluster::of(&[version], &[]);
    let client = cluster.client(0);
    for number in 0..40 {
        client.answer(client.kv().put(put(&format!("key{number}"), &"v".repeat(200))));
    }
    cluster[0].stop();
    let segment = first_segment(&cluster[0]);
    let frames = SegmentReader::open(&OsDisk, &segment).unwrap();
    let offsets = Vec::from_iter(frames.map(|frame| frame.unwrap().offset));
    let head = offsets[HEAD_FRAMES];
    let middle = offsets[offsets.len() / 2];
    shell(&cluster[0], "mv data whole").exits(0);

    let log = segment.display();
    let blank = |from: u64, bytes: u64| {
        format!("dd if=/dev/zero of={log} bs={bytes} count=1 seek={from} oflag=seek_bytes conv=notrunc")
    };
    let log_harms = [
        "true".to_owned(),
        format!("truncate -s {head} {log}"),
        format!("truncate -s {middle} {log}"),
        format!("truncate -s 4096 {log}"),
        blank(head, 512 - head),
        blank(head, 1 << 16),
        blank(middle, 1 << 16),
        blank(4096, 512),
    ];
    for db_harm in ["true", ": > data/member/snap/db", "rm data/member/snap/db"] {
        for log_harm in &log_harms {
            let harm = format!("{db_harm} && {log_harm}");
            println!("{harm}");
            shell(&cluster[0], &format!("rm -rf data && cp -a --sparse=always whole data && {harm}"))
                .exits(0);
            // etcd has saved no snapshot yet, so its db can be made again from the log alone.
            let is_rebuilt = db_harm != "true" && version != RETCD;
            if is_rebuilt && *log_harm == blank(middle, 1 << 16) {
                // This log cannot be distinguished from one that ended there.
                continue;
            }
            if log_harm == "true" && (db_harm == "true" || is_rebuilt) {
                is_said_to_start(&cluster[0], if is_rebuilt { "log" } else { "agree" });
                cluster.start(0, RETCD, &[]);
                shell(&cluster[0], "retcdctl get --prefix key --count-only -w fields").says(": 40");
                cluster[0].kill();
                continue;
            }
            let before = shell(&cluster[0], LISTING).out;
            shell(&cluster[0], "retcdutl check data").exits(1);
            is_refused(&mut cluster[0], &[], "data/member/");
            assert_eq!(shell(&cluster[0], LISTING).out, before);
        }
    }
}

#[test]
fn a_damaged_member_of_etcd_never_serves_without_its_data() {
    a_member_that_had_data_never_serves_without_it("3.5");
}

/// Unlike etcd, retcd leaves a `.snap` file when it stops.
#[test]
fn a_damaged_member_of_retcd_never_serves_without_its_data() {
    a_member_that_had_data_never_serves_without_it(RETCD);
}

#[test]
fn an_empty_db_with_no_log_is_refused_beside_any_trace_of_a_member() {
    let mut cluster = Cluster::unstarted(1);
    for trace in ["snap/0000000000000002-0000000000000009.snap", "snap/a.broken", "wal/a.broken", "wal/0.tmp"]
    {
        let stage =
            format!("mkdir -p data/member/snap data/member/wal && cd data/member && touch snap/db {trace}");
        shell(&cluster[0], &format!("rm -rf data && {stage}")).exits(0);
        shell(&cluster[0], "retcdutl check data").exits(1);
        is_refused(&mut cluster[0], &[], "holds no log");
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
