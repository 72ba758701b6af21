//! Shows that `snapshot status` and `hashkv` agree with etcd, and that `snapshot restore` refuses bad input,
//! leaves nothing behind when it fails, and bumps the revision where that is needed.

use std::fs;
use std::os::unix::fs::{MetadataExt, chown};
use std::path::{Path, PathBuf};

use retcd_bolt::{Db, Options};
use retcd_testkit::{FIXTURES, Fixture, tree_contents};

use crate::{overwrite, parse, utl};

fn beside(fixture: &Fixture, name: &str) -> PathBuf {
    fixture.backup().with_file_name(name)
}

/// A copy of the backup without its hash, with more rows in `key`.
fn with_rows(fixture: &Fixture, rows: &[(&[u8], &[u8])]) -> PathBuf {
    let path = beside(fixture, "edited.db");
    let backup = fs::read(fixture.backup()).unwrap();
    fs::write(&path, &backup[..backup.len() - 32]).unwrap();
    let mut tx = Db::open(&path, Options::default()).unwrap().write().unwrap();
    for (key, value) in rows {
        tx.bucket(b"key").unwrap().unwrap().put(key, value).unwrap();
    }
    tx.commit().unwrap();
    path
}

fn names(dir: &Path) -> Vec<String> {
    fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}

#[test]
fn status_is_what_etcdutl_printed() {
    for name in FIXTURES {
        let fixture = Fixture::unpack(name);
        let status = utl!("snapshot", "status", fixture.backup(), "-wjson").text();
        assert_eq!(status.trim(), fixture.expected("backup-status").trim(), "{name}");
    }
}

#[test]
fn hashkv_of_a_killed_member_is_what_etcd_answered_after_its_restart() {
    for name in FIXTURES {
        let fixture = Fixture::unpack(name);
        let served = &parse(&fixture.expected("hashkv"))[0]["HashKV"];
        let ours = utl!("hashkv", fixture.data_dir(), "-wjson").json();
        assert_eq!(
            [&ours["hash"], &ours["hashRevision"], &ours["compactRevision"]],
            [&served["hash"], &served["header"]["revision"], &served["compact_revision"]],
            "{name}"
        );
    }
}

#[test]
fn each_kind_of_bad_backup_has_its_own_message_and_restores_nothing() {
    let fixture = Fixture::unpack("etcd-3.7");
    let good = fs::read(fixture.backup()).unwrap();
    let bad = beside(&fixture, "bad");
    let new = beside(&fixture, "a");
    let mut altered = good.clone();
    altered[good.len() / 2] ^= 1;
    for (bytes, message) in [
        (&good[..good.len() / 2], "cut short"),
        (&good[..good.len() - 5], "cut short"),
        (&altered, "does not match the SHA-256"),
        (b"PK\x03\x04 and so on", "zip archive"),
        (b"\x1f\x8b and so on", "gzip archive"),
        (b"", "is empty"),
    ] {
        fs::write(&bad, bytes).unwrap();
        assert_eq!(utl!("snapshot", "status", bad).ends(1, message).out, "");
        utl!("snapshot", "restore", bad, "--data-dir", new.join("b")).ends(1, message);
        assert!(!new.exists());
    }
}

#[test]
fn a_missing_or_wrong_hash_can_be_skipped() {
    let fixture = Fixture::unpack("etcd-3.7");
    let bare = with_rows(&fixture, &[]);
    let new = beside(&fixture, "new");
    assert!(utl!("snapshot", "status", bare).ends(0, "Warning: ").out.contains(", 375, 197, "));
    utl!("snapshot", "restore", bare, "--data-dir", new).ends(1, "missing hash");
    utl!("snapshot", "restore", bare, "--data-dir", new, "--skip-hash-check")
        .ends(0, "Restored revision 375");

    overwrite(&fixture.backup(), fixture.backup().metadata().unwrap().len() - 4, b"oops");
    utl!(
        "snapshot",
        "restore",
        fixture.backup(),
        "--data-dir",
        beside(&fixture, "other"),
        "--skip-hash-check"
    )
    .ends(0, "does not match the SHA-256");
}

#[test]
fn a_restore_that_fails_half_way_leaves_what_it_found() {
    let fixture = Fixture::unpack("etcd-3.7");
    let bad = with_rows(&fixture, &[(b"\0\0\0\0\0\0\0\x01_\0\0\0\0\0\0\0\0", b"\xff")]);
    let mount = beside(&fixture, "mount");
    let wal = beside(&fixture, "logs/of/it");
    fs::create_dir_all(mount.join("lost+found")).unwrap();
    utl!("snapshot", "restore", bad, "--skip-hash-check", "--data-dir", mount, "--wal-dir", wal)
        .ends(1, "malformed");
    assert_eq!(names(&mount), ["lost+found"]);
    assert!(!beside(&fixture, "logs").exists());

    utl!("snapshot", "restore", fixture.backup(), "--data-dir", mount, "--wal-dir", wal).ends(0, "--wal-dir");
    assert_eq!((names(&mount.join("member")), names(&wal).len()), (vec!["snap".into()], 1));
    assert_eq!(utl!("hashkv", mount, "--wal-dir", wal).text(), utl!("hashkv", fixture.backup()).text());
    utl!("hashkv", mount).ends(0, "if it is elsewhere");
}

#[test]
fn a_restore_refuses_contradictions_and_dirs_in_use() {
    let fixture = Fixture::unpack("etcd-3.7");
    let backup = fixture.backup();
    let new = beside(&fixture, "new");
    let before = tree_contents(&fixture.snap_dir());
    for (flag, code, message) in [
        ("--bump-revision=5", 128, "--mark-compacted"),
        ("--mark-compacted", 128, "--bump-revision"),
        ("--name=other", 1, "couldn't find local name"),
        ("--initial-cluster=default=http://127.0.0.1:1", 1, "must be the same"),
        ("--initial-cluster=default=http://localhost:2380,b=http://localhost:2380", 1, "duplicate url"),
        ("--initial-cluster=default", 1, "NAME=URL"),
        (&format!("--wal-dir={}", fixture.wal_dir().display()), 1, "not empty"),
    ] {
        utl!("snapshot", "restore", backup, "--data-dir", new, flag).ends(code, message);
    }
    utl!("snapshot", "restore", backup, "--data-dir", fixture.data_dir()).ends(1, "not empty");
    utl!(
        "snapshot",
        "restore",
        backup,
        "--data-dir",
        new,
        "--mark-compacted",
        "--bump-revision",
        u64::MAX.to_string()
    )
    .ends(128, "would take the revision");
    assert!(!new.exists() && tree_contents(&fixture.snap_dir()) == before);
}

#[test]
fn kubernetes_and_patroni_data_are_bumped_unless_the_operator_says_how_far() {
    let plain = Fixture::unpack("etcd-3.7");
    let kubernetes = Fixture::unpack("kubernetes-1.34");
    let patroni =
        with_rows(&plain, &[(b"\0\0\0\0\0\0\x10\0_\0\0\0\0\0\0\0\0", b"\x0a\x10/s/pg/initialize\x2a\x0273")]);
    let restore = |backup: &Path, name, [bump, mark]: [&str; 2]| {
        utl!(
            "snapshot",
            "restore",
            backup,
            "--skip-hash-check",
            "--data-dir",
            beside(&plain, name),
            bump,
            mark
        )
    };
    let as_is = ["--bump-revision=0", "--mark-compacted=false"];
    let bumped = ["--bump-revision=9", "--mark-compacted"];
    restore(&kubernetes.backup(), "a", as_is).ends(0, "Kubernetes's data");
    restore(&patroni, "b", as_is).ends(0, "Patroni's data");
    assert!(!restore(&plain.backup(), "c", as_is).ends(0, "Restored").err.contains("Warning"));
    assert!(!restore(&patroni, "d", bumped).ends(0, "Restored revision 4105").err.contains("Warning"));

    let standing = |name| utl!("check", beside(&plain, name), "-wjson").json()["standing"].clone();
    let revision = |name| standing(name)["revision"].as_i64().unwrap();
    let unasked = ["-wjson", "--mark-compacted=false"];
    restore(&kubernetes.backup(), "e", unasked).ends(0, "was raised by");
    restore(&kubernetes.backup(), "f", unasked).ends(0, "was raised by");
    let of_patroni = crate::parse(&restore(&patroni, "g", unasked).ends(0, "was raised by").out);
    restore(&plain.backup(), "h", unasked).ends(0, "");
    assert!(revision("a") < 1000 && revision("e") > 1_000_000_000_000);
    assert!(
        revision("e") < revision("f")
            && Some(revision("f")) < of_patroni["revision"].as_i64()
            && revision("h") == revision("c")
    );
    assert_eq!(standing("e")["compacted"], revision("e"));
}

#[test]
fn only_members_with_the_same_bump_get_the_same_cluster_id() {
    let fixture = Fixture::unpack("kubernetes-1.34");
    let restore = |name: &str, dir, flags: [&str; 2]| {
        let cluster = "--initial-cluster=a=http://a:1,b=http://b:1";
        let url = format!("http://{name}:1");
        let backup = fixture.backup();
        let dir = beside(&fixture, dir);
        let own = "--initial-advertise-peer-urls";
        utl!(
            "snapshot",
            "restore",
            backup,
            "-wjson",
            cluster,
            "--name",
            name,
            own,
            url,
            "--data-dir",
            dir,
            flags[0],
            flags[1]
        )
    };
    let unasked = ["--mark-compacted=false"; 2];
    let first = restore("a", "first", unasked).ends(0, "restore the other members");
    let count = crate::parse(&first.out)["bump_revision"].to_string();
    assert!(first.err.contains(&format!("--bump-revision {count} --mark-compacted")), "{first:?}");
    let told = restore("b", "told", [&format!("--bump-revision={count}"), "--mark-compacted"]);
    let untold = restore("b", "untold", unasked);
    let [first, told, untold] = [first, told, untold].map(|ran| crate::parse(&ran.out));
    assert_eq!((&first["cluster_id"], &first["revision"]), (&told["cluster_id"], &told["revision"]));
    assert_ne!(first["cluster_id"], untold["cluster_id"]);
}

/// Only root can give a file away. For any other user this shows that the files are that user's, and private.
#[test]
fn restored_files_are_private_and_go_to_the_owner_of_the_backup() {
    let fixture = Fixture::unpack("etcd-3.7");
    _ = chown(fixture.backup(), Some(4321), Some(1234));
    let backup = fixture.backup().metadata().unwrap();
    let new = beside(&fixture, "new");
    utl!("snapshot", "restore", fixture.backup(), "--data-dir", new, "--wal-dir", new.join("member/wal"))
        .ends(0, "");
    let paths: Vec<_> = tree_contents(&new).into_keys().chain([new]).collect();
    assert_eq!(paths.len(), 7, "{paths:?}");
    for made in paths.iter().map(|path| path.metadata().unwrap()) {
        assert_eq!((made.uid(), made.gid(), made.mode() & 0o077), (backup.uid(), backup.gid(), 0));
    }
}
