//! Shows what `check` and `report` print for sound and damaged files. The interop suite covers every kind of
//! damage.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::Path;

use retcd_formats::etcdserverpb::PutRequest;
use retcd_formats::logpb::LoggedRequest;
use retcd_formats::logpb::logged_request::StoreRequest;
use retcd_testkit::{FIXTURES, Fixture, command, tree_contents};
use serde_json::Value;

use crate::{append_to_log, overwrite, parse, utl};

pub const SEGMENT: &str = "0000000000000000-0000000000000000.wal";
const NOBODY: u32 = 65534;

pub fn codes(list: &Value) -> Vec<&str> {
    list.as_array().unwrap().iter().map(|item| item["code"].as_str().unwrap()).collect()
}

#[test]
fn a_sound_dir_stands_where_etcd_said() {
    for name in FIXTURES {
        let fixture = Fixture::unpack(name);
        let verdict = utl!("check", fixture.data_dir(), "-wjson").json();
        let hashed = parse(&fixture.expected("hashkv"));
        let standing = &verdict["standing"];
        let hashed = &hashed[0]["HashKV"];
        assert_eq!((&verdict["verdict"], codes(&verdict["findings"])), (&"sound".into(), Vec::new()));
        assert_eq!(
            (&standing["hash"], &standing["revision"]),
            (&hashed["hash"], &hashed["header"]["revision"])
        );
        assert_eq!(standing["member"], format!("{:x}", hashed["header"]["member_id"].as_u64().unwrap()));
        assert_eq!(verdict["compared_since_revision"], 1);
    }
}

#[test]
fn a_finding_says_where_what_and_what_to_run() {
    let fixture = Fixture::unpack("etcd-3.7");
    let dir = fixture.data_dir();
    let segment = fixture.wal_dir().join(SEGMENT);
    overwrite(&segment, 1128, &[0xff; 8]);
    let ran = utl!("check", dir).ends(1, "");
    assert_eq!(
        ran.out.replace(dir.to_str().unwrap(), "DIR"),
        format!(
            "DAMAGE wal-frame: DIR/member/wal/{SEGMENT}, at byte 1128
  What:  after entry 9, 0xffffffffffffffff is no frame length
  Means: etcd will not start, but the frame's CRC tells what it held
  Do:    retcdutl repair DIR --output-dir NEW

cluster=19adf2beb0c79965 member=fa042850f363048f term=2 last_term=2 last_index=420 committed=420 revision=380 \
compacted=165 hash=2006363347
etcd 3.4, 3.5, 3.6 will not start: the cluster's version is 3.7.
etcd 3.7 will not start: the log is damaged.
There are no page checksums for this db, as is normal if etcd ran on it last.
The db was compared with a replay of the log.
Verdict: DAMAGED. Findings: 1. Warnings: 0.
"
        )
    );
}

#[test]
fn single_files_are_checked_in_themselves() {
    let fixture = Fixture::unpack("etcd-3.5");
    let snap = fs::read_dir(fixture.snap_dir()).unwrap().map(|entry| entry.unwrap().path()).min().unwrap();
    let files = [
        (fixture.backup(), "file-corrupt"),
        (fixture.wal_dir().join(SEGMENT), "wal-corrupt"),
        (snap, "snap-corrupt"),
    ];
    for (path, code) in files {
        assert_eq!(utl!("check", path, "-wjson").json()["verdict"], "sound");
        overwrite(&path, 3000, b"damage");
        assert_eq!(codes(&parse(&utl!("check", path, "-wjson").ends(1, "").out)["findings"]), [code]);
    }
    utl!("check", "/no/such/dir").ends(2, "/no/such/dir");
    utl!("check", fixture.backup().parent().unwrap().join("expected")).ends(2, "not a data dir");
}

#[test]
fn a_missing_log_is_first_suspected_of_being_elsewhere() {
    let fixture = Fixture::unpack("etcd-3.6");
    let dir = fixture.data_dir();
    let moved = fixture.backup().with_file_name("log");
    fs::rename(fixture.wal_dir(), &moved).unwrap();
    assert!(utl!("check", dir).ends(1, "").out.contains("name its dir with --wal-dir"));
    utl!("repair", dir, "--output-dir", moved.with_file_name("new")).ends(1, "it may only be elsewhere");
    assert!(utl!("check", dir, "--wal-dir", moved).text().ends_with("Verdict: sound.\n"));
}

/// A restored log begins at entry 1 as well, but its db does not come from it.
#[test]
fn a_restored_dir_is_never_rebuilt_from_its_log_alone() {
    let fixture = Fixture::unpack("etcd-3.7");
    let dir = fixture.backup().with_file_name("restored");
    let new = fixture.backup().with_file_name("new");
    utl!("snapshot", "restore", fixture.backup(), "--data-dir", dir).ends(0, "Restored");
    assert_eq!(codes(&utl!("check", dir, "-wjson").json()["findings"]), [""; 0]);
    fs::remove_file(dir.join("member/snap/db")).unwrap();
    utl!("repair", dir, "--accept-data-loss", "--output-dir", new).ends(1, "give --backup");
}

/// Only root can stage this, and CI runs as root. Any other user is itself one without privileges.
#[test]
fn owners_are_checked_and_kept_and_no_right_to_write_is_needed() {
    let fixture = Fixture::unpack("etcd-3.5");
    let dir = fixture.data_dir();
    let home = fixture.backup().with_file_name("home");
    fs::create_dir(&home).unwrap();
    let is_root = home.metadata().unwrap().uid() == 0;
    let user = if is_root { NOBODY } else { home.metadata().unwrap().uid() };
    let paths = Vec::from_iter(tree_contents(&dir).into_keys().chain([dir.clone(), home.clone()]));
    for path in &paths {
        chown(path, Some(user), None).unwrap();
    }
    let set_mode = |path: &Path, mode| fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
    for above in home.ancestors().take(3) {
        set_mode(above, 0o755);
    }
    let program = home.join("retcdutl");
    assert!(
        command("cp".as_ref()).arg(env!("CARGO_BIN_EXE_retcdutl")).arg(&program).status().unwrap().success()
    );
    let as_user = |line: &str| {
        let (name, flags) = line.split_once(' ').unwrap_or((line, ""));
        let mut run = command(&program);
        run.uid(user).current_dir(&home).arg(name).arg(&dir).args(flags.split_whitespace());
        run.output().unwrap().status.code()
    };

    let inside = || paths.iter().filter(|path| path.starts_with(&dir));
    for path in inside() {
        set_mode(path, if path.is_dir() { 0o550 } else { 0o440 });
    }
    for line in
        ["check", "hashkv", "du", "export", "report --html page", "clone copy", "repair --output-dir new"]
    {
        assert_eq!(as_user(line), Some(0), "{line}");
    }
    utl!("repair", dir, "--output-dir", home.join("kept")).ends(0, "To swap it in");
    let [db, snap] =
        ["member/snap/db", "member/snap"].map(|name| home.join("kept").join(name).metadata().unwrap());
    assert_eq!([db, snap].map(|found| (found.uid(), found.mode() & 0o777)), [(user, 0o640), (user, 0o750)]);

    set_mode(&fixture.db(), 0);
    assert_eq!(as_user("check"), Some(2));
    for path in inside() {
        set_mode(path, 0o700);
    }
    if is_root {
        chown(fixture.db(), Some(0), None).unwrap();
        assert!(utl!("check", dir).text().contains(&format!("chown -R {NOBODY} {}", fixture.db().display())));
    }
}

#[test]
fn a_report_keeps_keys_as_text_and_leaves_values_out() {
    let fixture = Fixture::unpack("etcd-3.7");
    let put = PutRequest {
        key: "/\"><script>alert(1)</script>\x1b/k".into(),
        value: "the secret".repeat(9000).into(),
        ..Default::default()
    };
    for _ in 0..30 {
        append_to_log(
            &fixture.wal_dir(),
            LoggedRequest { store_request: Some(StoreRequest::Put(put.clone())), ..Default::default() },
        );
    }
    overwrite(&fixture.wal_dir().join(SEGMENT), 1128, &[0xff; 8]);
    let path = fixture.backup().with_file_name("page.html");
    utl!("report", fixture.data_dir(), "--html", path).ends(0, "Wrote");
    let page = fs::read_to_string(&path).unwrap();
    for wanted in
        ["wal-frame", "Space by prefix", "&#60;script&#62;alert(1)", "<td>30<td>30", "page 2:", "term 2"]
    {
        assert!(page.contains(wanted), "{wanted}");
    }
    assert!(!["<script", "the secret", "\x1b", "http:", "https:"].iter().any(|text| page.contains(text)));
    utl!("report", fixture.backup(), "--html", path).ends(0, "Wrote");
    utl!("report", fixture.data_dir(), "--html", fixture.db()).ends(128, "is no HTML page");
}
