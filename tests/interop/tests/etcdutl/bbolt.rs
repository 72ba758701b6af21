//! Shows that `retcdutl bolt` prints what `bbolt` prints.

use std::path::Path;

use retcd_bolt::{Db, Options};
use retcd_testkit::{Fixture, peer, program};

use crate::run;

/// `words` is a command, and what follows the file's path. Returns the output that both gave.
#[track_caller]
fn agree(path: &Path, words: &str, code: i32) -> String {
    let (command, rest) = words.split_once(' ').unwrap_or((words, ""));
    let args = [path].into_iter().chain(rest.split_whitespace().map(Path::new)).collect::<Vec<_>>();
    let theirs = run(&peer("3.7", "bbolt"), command, &args);
    let ours = run(&program("retcdutl"), &format!("bolt {command}"), &args);
    assert_eq!((ours.0, theirs.0), (Some(code), Some(code)), "{words}");
    let difference = ours.1.lines().zip(theirs.1.lines()).find(|(ours, theirs)| ours != theirs);
    assert!(code != 0 || ours.1 == theirs.1, "{words}: {difference:?}");
    ours.1
}

fn agree_on_the_whole_file(path: &Path) {
    for words in ["info", "check", "buckets", "inspect", "stats", "stats a", "stats nothing", "dump 0 1 2 3"]
    {
        agree(path, words, 0);
    }
    let table = agree(path, "pages", 0);
    let ids = |keep: fn(&str) -> bool| {
        Vec::from_iter(
            table.lines().skip(2).filter(|row| keep(row)).map(|row| row.split(' ').next().unwrap()),
        )
    };
    let in_use = ids(|row| !row.contains("free ")).join(" ");
    let leaf = ids(|row| row.contains("leaf"))[0];
    let all = run(&program("retcdutl"), "bolt page --all", &[path]).1;
    assert!(agree(path, &format!("page {in_use}"), 0) == all);
    for format in ["ascii-encoded", "hex", "redacted"] {
        agree(path, &format!("page {leaf} --format-value={format}"), 0);
        agree(path, &format!("page-item {leaf} 0 --format={format}"), 0);
    }
    agree(path, &format!("page-item {leaf} 0 --key-only"), 0);
    agree(path, &format!("page-item {leaf} 0 --value-only"), 0);
    for words in [&format!("page-item {leaf} 9999"), "page-item 0 0", "page", "keys nothing", "dump 99999999"]
    {
        agree(path, words, 1);
    }
}

#[test]
fn on_etcds_files() {
    for name in ["etcd-3.4", "kubernetes-1.34"] {
        let fixture = Fixture::unpack(name);
        let path = &fixture.db();
        agree_on_the_whole_file(path);
        let last = agree(path, "keys key", 0).lines().last().unwrap().to_owned();
        agree(path, &format!("get key {last} --parse-format=hex"), 0);
        agree(path, "get cluster clusterVersion --format=bytes", 0);
        agree(path, "get cluster nothing", 1);
    }
}

#[test]
fn on_nested_buckets_with_a_stored_freelist() {
    let dir = tempfile::tempdir().unwrap();
    let path = &dir.path().join("nested");
    let db = Db::open(path, Options::default().create(true).page_size(1024)).unwrap();
    for round in 0..3 {
        let mut tx = db.write().unwrap();
        let mut outer = tx.create_bucket_if_missing(b"a").unwrap();
        outer.next_sequence();
        outer.create_bucket_if_missing("inliné".as_bytes()).unwrap().put(b"\"k\"", b"\x1b").unwrap();
        for n in 0..100 {
            outer.put(format!("{n}").as_bytes(), &[b'v'; 50]).unwrap();
        }
        let mut inner = outer.create_bucket_if_missing(b"long keys").unwrap();
        for n in 0..20 {
            inner.put(&[b'A' + n; 700], &[round]).unwrap();
        }
        tx.commit().unwrap();
    }
    drop(db);
    agree_on_the_whole_file(path);
    agree(path, "keys a inliné -f ascii-encoded", 0);
    assert_eq!(agree(path, "get a inliné \"k\"", 0), "1b\n");
}
