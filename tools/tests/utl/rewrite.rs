//! Shows what `repair`, `edit` and `clone` write, and when they refuse. The interop suite starts real etcd on
//! their output.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use retcd_testkit::{Fixture, tree_contents};

use crate::check::{SEGMENT, codes};
use crate::{overwrite, parse, utl};

#[test]
fn a_dry_run_prints_the_route_and_writes_nothing() {
    let fixture = Fixture::unpack("etcd-3.7");
    let dir = fixture.data_dir();
    let root = fixture.backup().parent().unwrap().to_owned();
    overwrite(&fixture.wal_dir().join(SEGMENT), 3000, b"damage");
    overwrite(&fixture.db(), 30 * 4096, b"damage");
    let before = tree_contents(&root);
    assert_eq!(
        utl!("repair", dir, "--dry-run", "--output-dir", root.join("new")).text(),
        r#"Route:
  1. salvage the readable leaves of the db, which has applied entry 417
  2. recover the row of "/app/locks/033" at revision 268, from the log
  3. roll it forward with entries 418 to 420
  4. write a fresh log and .snap around it, with the members "default" (fa042850f363048f)
Nothing is lost.
"#
    );
    assert!(tree_contents(&root) == before);
}

#[test]
fn the_printed_commands_also_swap_a_log_that_lies_elsewhere() {
    let fixture = Fixture::unpack("etcd-3.5");
    let dir = fixture.data_dir();
    let hash = utl!("hashkv", fixture.data_dir()).text();
    let log = dir.with_file_name("the log's disk");
    let new = dir.with_file_name("new");
    fs::rename(fixture.wal_dir(), &log).unwrap();
    fs::remove_file(fixture.db()).unwrap();
    let repair =
        parse(&utl!("repair", dir, "--wal-dir", log, "--output-dir", new, "-wjson").ends(0, "swap").out);
    for line in repair["commands"].as_array().unwrap() {
        assert!(Command::new("sh").args(["-c", line.as_str().unwrap()]).status().unwrap().success());
    }
    assert_eq!(utl!("hashkv", dir, "--wal-dir", log).text(), hash);
    assert!(log.join("old").join(SEGMENT).is_file() && dir.join("member.old/snap").is_dir());
}

#[test]
fn a_backup_of_another_cluster_is_refused() {
    let fixture = Fixture::unpack("etcd-3.6");
    let other = Fixture::unpack("kubernetes-1.34");
    fs::remove_file(fixture.db()).unwrap();
    utl!("repair", fixture.data_dir(), "--dry-run", "--backup", other.backup()).ends(1, "of another cluster");
}

#[test]
fn a_backup_fills_a_hole_that_the_log_cannot() {
    let fixture = Fixture::unpack("etcd-3.7");
    let dir = fixture.data_dir();
    let new = fixture.backup().with_file_name("new");
    let hash = utl!("hashkv", dir).text();
    // Entry 416 is the first after the backup.
    let records = utl!("dump", "wal", dir, "-wjson", "--start-index=9", "--end-index=417").lines();
    for record in records.iter().filter(|record| record["index"] == 9 || record["index"] == 416) {
        overwrite(&fixture.wal_dir().join(SEGMENT), record["offset"].as_u64().unwrap() + 30, b"damage");
    }
    let oldest = utl!("dump", "db", dir, "--scan", "--end-rev=100", "-wjson").lines();
    for page in oldest.iter().filter_map(|row| row["page"].as_u64()) {
        overwrite(&fixture.db(), page * 4096, &[0; 16]);
    }

    let without =
        parse(&utl!("repair", dir, "--output-dir", new, "-wjson").ends(1, "--accept-data-loss").out);
    assert_eq!(codes(&without["losses"])[0], "rows-missing");
    let with = utl!("repair", dir, "--output-dir", new, "--backup", fixture.backup()).ends(0, "swap");
    assert!(with.out.contains("from the backup") && with.out.contains("Nothing is lost"), "{with:?}");
    assert_eq!(utl!("hashkv", new).text(), hash);
}

#[test]
fn a_clone_follows_links_and_shares_nothing() {
    let fixture = Fixture::unpack("kubernetes-1.34");
    let dir = fixture.data_dir();
    let log = fixture.backup().with_file_name("log");
    fs::rename(fixture.wal_dir(), &log).unwrap();
    symlink(&log, fixture.wal_dir()).unwrap();
    let original = utl!("check", dir, "-wjson").json()["standing"].clone();
    for (source, name) in [(dir.clone(), "of-dir"), (fixture.backup(), "of-backup")] {
        let new = log.with_file_name(name);
        utl!("clone", source, new).ends(0, "--listen-peer-urls http://127.0.0.1:32380");
        assert!(tree_contents(&new).keys().all(|path| !path.is_symlink()));
        let cloned = utl!("check", new, "-wjson").json()["standing"].clone();
        assert!(cloned["cluster"] != original["cluster"] && cloned["member"] != original["member"]);
        assert_eq!(utl!("export", new).text(), utl!("export", source).text());
    }
    utl!("clone", dir, dir.join("member/snap/copy")).ends(128, "must lie outside");
}

#[test]
fn an_edit_bumps_the_revision_if_the_removed_members_may_have_had_later_writes() {
    let fixture = Fixture::unpack("etcd-3.7");
    let beside = |name: &str| fixture.backup().with_file_name(name);
    let cluster =
        Vec::from_iter(["a", "b", "c", "d", "e"].map(|name| format!("{name}=http://{name}:1"))).join(",");
    for name in ["a", "b"] {
        let own = format!("--initial-advertise-peer-urls=http://{name}:1");
        let backup = fixture.backup();
        let dir = beside(name);
        utl!(
            "snapshot",
            "restore",
            backup,
            "--initial-cluster",
            cluster,
            "--name",
            name,
            own,
            "--data-dir",
            dir
        )
        .ends(0, "Restored");
    }
    let edit = |name: &str, kept: &str, flag: &str| {
        let new = tempfile::tempdir().unwrap();
        let edited =
            utl!("edit", beside(name), "--keep-members", kept, "--output-dir", new.path(), "-wjson", flag);
        let standing = utl!("check", new.path(), "-wjson").json()["standing"].clone();
        (standing, parse(&edited.ends(0, "").out)["bump_revision"].as_u64().unwrap())
    };
    let before = utl!("check", beside("a"), "-wjson").json()["standing"].clone();
    for (kept, flag) in [("a,b,c,d", "-wjson"), ("a", "--bump-revision=0")] {
        let (after, count) = edit("a", kept, flag);
        assert_eq!(
            (&after["revision"], &after["cluster"], count),
            (&before["revision"], &before["cluster"], 0)
        );
    }
    let (alone, count) = edit("a", "a", "-wjson");
    assert!(count > 1_000_000_000_000 && alone["compacted"] == alone["revision"], "{alone}");

    // b and c could elect a leader that lacks what a, d and e have acknowledged.
    assert_ne!(edit("a", "a,b,c", "-wjson").1, 0);

    let (first, count) = edit("a", "a,b", "-wjson");
    let told = format!("--bump-revision={count}");
    assert_eq!(edit("b", "a,b", &told).0["cluster"], first["cluster"]);
    assert_ne!(edit("b", "a,b", "-wjson").0["cluster"], first["cluster"]);
    crate::append_to_log(&beside("b").join("member/wal"), Default::default());
    assert_ne!(edit("b", "a,b", &told).0["cluster"], first["cluster"]);
}

#[test]
fn an_edit_that_cannot_work_leaves_nothing() {
    let fixture = Fixture::unpack("kubernetes-1.34");
    let dir = fixture.data_dir();
    let new = fixture.backup().with_file_name("new");
    utl!("edit", dir, "--output-dir", new).ends(1, "--keep-members");
    utl!("edit", dir, "--output-dir", new, "--keep-members=nobody").ends(1, "the members are");
    utl!("edit", dir, "--output-dir", new, "--peer-urls=default=nonsense").ends(128, "--peer-urls");
    let id = utl!("check", dir, "-wjson").json()["standing"]["member"].as_str().unwrap().to_owned();
    let twice = format!("--peer-urls=default=http://a:1,{id}=http://b:1");
    utl!("edit", dir, "--output-dir", new, twice).ends(128, "both its name and its id");
    utl!("edit", dir, "--output-dir", new, "--reset-root-password").ends(3, "1 to 72 bytes");
    fs::remove_file(fixture.wal_dir().join(SEGMENT)).unwrap();
    utl!("edit", dir, "--output-dir", new, "--clear-alarms").ends(1, "retcdutl check");
    assert!(!new.exists());
}
