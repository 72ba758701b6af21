//! Shows that `retcdutl` and `etcdutl` give the same results for the same files and flags, and that real
//! servers start on the dirs that `retcdutl` writes.

use std::fs;
use std::path::{Path, PathBuf};

use retcd_testkit::{FIXTURES, Fixture, Member, peer, program, tree_contents};
use serde_json::Value;

use crate::{run, succeed};

fn tools() -> [PathBuf; 2] {
    [program("retcdutl"), peer("3.7", "etcdutl")]
}

/// Every row of every bucket.
fn rows(path: &Path) -> String {
    succeed(&program("retcdutl"), "dump db", &[path]).split_once('\n').unwrap().1.into()
}

fn etcd_of(fixture: &str) -> PathBuf {
    peer(fixture.strip_prefix("etcd-").unwrap_or("3.6"), "etcd")
}

fn ask(member: &Member, words: &str) -> Value {
    let words = format!("--endpoints={} --user=root:rootpw -wjson {words}", member.client_url());
    serde_json::from_str(&succeed(&peer("3.7", "etcdctl"), &words, &[])).unwrap()
}

fn restore(backup: &Path, member: &Member, flags: &str) {
    let is_shared =
        |flag: &String| ["--name", "--data-dir", "--initial-"].iter().any(|name| flag.starts_with(name));
    let shared = Vec::from_iter(member.flags().into_iter().filter(is_shared)).join(" ");
    succeed(&program("retcdutl"), &format!("snapshot restore {shared} {flags}"), &[backup]);
}

#[test]
fn status_and_hashkv_print_the_same_in_every_format() {
    for name in FIXTURES {
        let fixture = Fixture::unpack(name);
        // etcdutl's hashkv writes to its input.
        let copy = fixture.backup().with_file_name("copy");
        let formats = ["simple", "json", "table", "fields", "protobuf", "yaml"];
        let formats = formats
            .iter()
            .flat_map(|format| ["snapshot status", "hashkv"].map(|c| format!("{c} -w {format}")));
        let revisions =
            [-1, 1, 164, 165, 166, 200, 300, 99_999].map(|revision| format!("hashkv --rev={revision}"));
        let cases = formats.chain(revisions).map(|words| (words, fixture.backup()));
        for (words, file) in
            cases.chain(["snapshot status", "hashkv"].map(|words| (words.into(), fixture.db())))
        {
            fs::copy(&file, &copy).unwrap();
            let [ours, theirs] = tools().map(|tool| run(&tool, &words, &[&copy]));
            assert_eq!(ours, theirs, "{name}: {words} {}", file.display());
        }
    }
}

#[test]
fn versions_and_usage_errors_are_the_same() {
    let [ours, theirs] = tools().map(|tool| succeed(&tool, "version", &[]));
    assert!(ours.starts_with(&theirs), "{ours}");
    for words in
        ["snapshot status", "snapshot restore", "snapshot status /nothing", "hashkv", "defrag", "migrate"]
    {
        let [ours, theirs] = tools().map(|tool| run(&tool, words, &[]).0);
        assert_eq!(ours, theirs, "{words}");
    }
}

#[test]
fn a_restore_writes_the_same_log_snapshot_and_rows() {
    let three = "--name=b --initial-cluster-token=t --initial-advertise-peer-urls=http://127.0.0.1:3,http://127.0.0.1:2 \
        --initial-cluster=a=http://127.0.0.1:1,b=http://127.0.0.1:3,c=https://127.0.0.1:4,b=http://127.0.0.1:2";
    for flags in ["", "--bump-revision=1000 --mark-compacted", three] {
        let fixture = Fixture::unpack("etcd-3.7");
        let [ours, theirs] = tools().map(|tool| {
            let dir = fixture.backup().with_file_name(tool.file_name().unwrap());
            let words = format!("snapshot restore {flags} --data-dir");
            assert_eq!(succeed(&tool, &words, &[&dir, &fixture.backup()]), "");
            let mut files = Vec::new();
            for (path, bytes) in tree_contents(&dir) {
                let content = match path.file_name().unwrap().to_str().unwrap() {
                    "db" => [rows(&path), succeed(&tools()[1], "snapshot status", &[&path])[..8].into()]
                        .concat()
                        .into(),
                    // With several members, etcdutl numbers them in random order.
                    name if name.ends_with(".snap") && flags == three => {
                        succeed(&tools()[0], "dump snap", &[&path]).split_once('\n').unwrap().1.into()
                    }
                    _ => bytes,
                };
                files.push((path.strip_prefix(&dir).unwrap().to_owned(), content));
            }
            files
        });
        assert!(!theirs.is_empty(), "etcdutl wrote no files");
        assert_eq!(ours.len(), theirs.len());
        for (ours, theirs) in ours.iter().zip(&theirs) {
            assert!(ours == theirs, "{} differs with {flags:?}", ours.0.display());
        }
    }
}

#[test]
fn a_restored_dir_starts_under_the_backups_own_etcd_and_under_retcd() {
    for name in FIXTURES {
        let fixture = Fixture::unpack(name);
        let status: Value = serde_json::from_str(&fixture.expected("backup-status")).unwrap();
        let [etcd, retcd] = [etcd_of(name), program("retcd")].map(|server| {
            let mut member = Member::new();
            restore(&fixture.backup(), &member, "--bump-revision=0");
            member.start(&server, &[]);
            let all = ask(&member, "get --prefix /");
            assert_eq!(all["header"]["revision"], status["revision"], "{name}");
            assert_eq!(ask(&member, "member list")["members"].as_array().unwrap().len(), 1);
            ask(&member, "put after restore");
            all["kvs"].as_array().unwrap().clone()
        });
        assert!(etcd == retcd, "{name}");
    }
}

#[test]
fn three_bumped_restores_form_one_mixed_cluster() {
    let fixture = Fixture::unpack("etcd-3.7");
    let mut members = Member::cluster(3);
    for (member, server) in
        members.iter_mut().zip([peer("3.7", "etcd"), program("retcd"), peer("3.7", "etcd")])
    {
        restore(&fixture.backup(), member, "--bump-revision=1000000 --mark-compacted");
        member.spawn(&server, &[]);
    }
    for member in &mut members {
        member.wait_ready();
    }
    assert_eq!(ask(&members[0], "put after restore")["header"]["revision"], 1_000_376);
    for member in &members {
        assert_eq!(ask(member, "get after")["count"], 1);
        let words = format!("--endpoints={} get after --rev=375", member.client_url());
        assert_eq!(run(&peer("3.7", "etcdctl"), &words, &[]).0, Some(1), "revision 375 is compacted");
    }
}

#[test]
fn etcd_serves_a_defragmented_dir_and_keeps_defrag_out_meanwhile() {
    for name in ["etcd-3.4", "etcd-3.7"] {
        let fixture = Fixture::unpack(name);
        assert_eq!(succeed(&program("retcdutl"), "defrag --data-dir", &[&fixture.data_dir()]), "");
        assert_eq!(succeed(&peer("3.7", "bbolt"), "check", &[&fixture.db()]), "OK\n");
        let mut member = Member::on(fixture.data_dir());
        member.start(&etcd_of(name), &[]);
        let expected: Value = serde_json::from_str(&fixture.expected("hashkv")).unwrap();
        assert_eq!(ask(&member, "endpoint hashkv")[0]["HashKV"]["hash"], expected[0]["HashKV"]["hash"]);
        assert_eq!(
            run(&program("retcdutl"), "defrag --timeout=1ms --data-dir", &[&fixture.data_dir()]).0,
            Some(1)
        );
    }
}

#[test]
fn migrations_end_alike() {
    for name in ["etcd-3.4", "etcd-3.5", "etcd-3.7"] {
        let fixtures = [Fixture::unpack(name), Fixture::unpack(name)];
        for target in
            ["3.7", "3.6", "3.5", "3.7", "3.4", "3.6.0", "3.8", "4.0", "3.8 --force", "3.7", "3.5 --force"]
        {
            let [ours, theirs] = [0, 1].map(|side| {
                let words = format!("migrate --target-version={target} --data-dir");
                let fixture = &fixtures[side];
                (run(&tools()[side], &words, &[&fixture.data_dir()]), rows(&fixture.db()))
            });
            assert_eq!(ours.0, theirs.0, "{name} to {target}");
            assert!(ours.1 == theirs.1, "{name} to {target}");
        }
    }
}

#[test]
fn the_summarys_hash_is_that_of_the_hash_call() {
    let fixture = Fixture::unpack("etcd-3.7");
    let mut member = Member::on(fixture.data_dir());
    member.start(&peer("3.7", "etcd"), &[]);
    let hash = member.send("POST /v3/maintenance/hash", &[], "{}").json()["hash"].clone();
    member.stop();
    let summary = succeed(&program("retcdutl"), "dump db --summary", &[&fixture.db()]);
    assert!(summary.ends_with(&format!("\nhash value={hash}\n")), "{hash}: {summary}");
}
