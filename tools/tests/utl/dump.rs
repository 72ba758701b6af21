//! Shows that `dump` prints and filters all that a db, log or snapshot holds, masks secrets, and reads on
//! past damage.

use std::fs;
use std::io::Read;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use retcd_disk::OsDisk;
use retcd_formats::raftpb::Entry;
use retcd_testkit::{FIXTURES, Fixture, tree_contents};
use retcd_wal::Wal;
use serde_json::Value;

use crate::{overwrite, parse, utl};

fn command(part: &str, path: &Path, flags: &[&str]) -> Command {
    let mut command = retcd_testkit::command(env!("CARGO_BIN_EXE_retcdutl").as_ref());
    command.args(["dump", part]).arg(path).args(flags);
    command
}

/// The exit code, standard output and standard error.
fn run(part: &str, path: &Path, flags: &[&str]) -> (i32, String, String) {
    let output = command(part, path, flags).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
}

#[track_caller]
fn dump(part: &str, path: &Path, flags: &[&str]) -> String {
    let (code, out, err) = run(part, path, flags);
    assert_eq!((code, err.as_str()), (0, ""));
    out
}

fn records(part: &str, path: &Path, kind: &str) -> Vec<Value> {
    let json = dump(part, path, &["-w", "json"]);
    let all = json.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    all.filter(|record| record["kind"] == kind).collect()
}

fn first_segment(fixture: &Fixture) -> std::path::PathBuf {
    fixture.wal_dir().join("0000000000000000-0000000000000000.wal")
}

#[test]
fn each_key_that_etcd_served_is_in_the_db_or_the_log() {
    for name in FIXTURES {
        let fixture = Fixture::unpack(name);
        let rows = records("db", &fixture.data_dir(), "key");
        let entries = records("wal", &fixture.data_dir(), "entry");
        assert!(!entries.is_empty(), "{name}");
        assert!(entries.iter().zip(1..).all(|(entry, index)| entry["index"] == index), "{name}");
        let newest_stored = rows.last().unwrap()["revision"].as_i64();
        let served: Value = serde_json::from_str(&fixture.expected("range")).unwrap();
        let pairs = served["kvs"].as_array().unwrap();
        assert!(!pairs.is_empty(), "{name}");
        for pair in pairs {
            let is_it = |other: &Value| other["key"] == pair["key"] && other["value"] == pair["value"];
            let is_dumped = if pair["mod_revision"].as_i64() <= newest_stored {
                rows.iter().any(|row| row["revision"] == pair["mod_revision"] && is_it(row))
            } else {
                entries.iter().any(|entry| is_it(&entry["put"]))
            };
            assert!(is_dumped, "{name}: {}", pair["key"]);
        }
    }
}

#[test]
fn snapshots_show_their_voters_and_members() {
    let fixture = Fixture::unpack("etcd-3.5");
    let member = &records("wal", &fixture.data_dir(), "metadata")[0]["node_id"];
    assert_eq!(&records("snap", &fixture.data_dir(), "snapshot")[0]["conf_state"]["voters"][0], member);
    let line = format!("v2 path=\"/0/members/{}/raftAttributes\"", member.as_str().unwrap());
    assert!(dump("snap", &fixture.data_dir(), &[]).contains(&line));
}

#[test]
fn secrets_are_masked_and_binary_keys_escaped() {
    // "$2a$" opens a bcrypt hash, which the log holds in base64, and JSON would show bytes so too.
    let secrets = ["rootpw", "apppw", "$2a$", &BASE64_STANDARD.encode("$2a")];
    for name in ["etcd-3.4", "etcd-3.6"] {
        let fixture = Fixture::unpack(name);
        for part in ["db", "wal"] {
            let text = dump(part, &fixture.data_dir(), &[]);
            let json = dump(part, &fixture.data_dir(), &["-wjson"]);
            assert!(
                secrets.iter().all(|secret| !text.contains(secret) && !json.contains(secret)),
                "{name} {part}"
            );
            assert!(text.contains("assword=<masked>") && !text.contains("simple_token=\""));
            assert!(text.contains("\\x00") && !text.contains(|c: char| c.is_control() && c != '\n'));
        }
    }
}

#[test]
fn any_path_into_a_locked_dir_works_and_changes_nothing() {
    let fixture = Fixture::unpack("etcd-3.7");
    let data = fixture.data_dir();
    let before = tree_contents(&fixture.data_dir());
    let holder = fs::File::open(fixture.db()).unwrap();
    holder.lock().unwrap();
    for (part, paths) in [
        ("db", [data.join("member"), fixture.snap_dir(), fixture.db()]),
        ("wal", [data.join("member"), fixture.wal_dir(), first_segment(&fixture)]),
    ] {
        let whole = utl!("dump", part, data).ends(0, "is in use").out;
        assert!(paths.iter().all(|path| utl!("dump", part, path).ends(0, "").out == whole));
    }
    assert!(dump("db", &fixture.backup(), &[]).contains("meta name=\"consistent_index\""));
    assert!(tree_contents(&data) == before);
}

#[test]
fn a_closed_pipe_ends_it_quietly() {
    let fixture = Fixture::unpack("kubernetes-1.34");
    let mut child =
        command("db", &fixture.db(), &[]).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
    let output = child.wait_with_output().unwrap();
    assert_eq!((output.status.code(), output.stderr.len()), (Some(0), 0));
}

#[test]
fn damage_in_a_segment_is_named_and_costs_only_the_records_around_it() {
    let fixture = Fixture::unpack("etcd-3.7");
    let whole = records("wal", &fixture.wal_dir(), "entry");
    let offset = |entry: usize| whole[entry]["offset"].as_u64().unwrap();
    overwrite(&first_segment(&fixture), offset(20) + 28, b"\xff\xff");
    overwrite(&first_segment(&fixture), offset(100), &[0; 8]);
    overwrite(&first_segment(&fixture), offset(200), &[0x7f; 8]);

    let lines = utl!("dump", "wal", fixture.data_dir(), "-wjson").ends(1, "(first of 3)").lines();
    let damage = Vec::from_iter(lines.iter().filter(|line| line["kind"] == "damage"));
    assert_eq!(damage.len(), 3, "{damage:?}");
    for (line, entry) in damage.into_iter().zip([20, 100, 200]) {
        let cause = line["cause"].as_str().unwrap();
        assert!(cause.contains(".wal") && cause.contains(&offset(entry).to_string()), "{cause}");
    }
    let lost = Vec::from_iter((0..whole.len()).filter(|&entry| !lines.contains(&whole[entry])));
    // After a lost length, the next record has nothing to check its CRC against.
    assert!(lost.len() >= 3 && lost.iter().all(|entry| [20, 100, 101, 200, 201].contains(entry)), "{lost:?}");
}

#[test]
fn entries_are_picked_by_index_type_and_key() {
    let fixture = Fixture::unpack("etcd-3.7");
    let all = records("wal", &fixture.data_dir(), "entry");
    let snap = fixture.snap_dir().join("0000000000000002-000000000000012e.snap");
    let key = Value::from(BASE64_STANDARD.encode("/after-backup/4"));
    type Keep<'a> = &'a dyn Fn(&Value) -> bool;
    let cases: [(&str, Keep); 5] = [
        ("--start-index=7 --end-index=9", &|entry| entry["index"] == 7 || entry["index"] == 8),
        (&format!("--start-snap={}", snap.display()), &|entry| entry["index"].as_u64() > Some(0x12e)),
        ("--entry-type=ConfigChange,irrtxn", &|entry| {
            entry["member_change"].is_object() || entry["txn"].is_object()
        }),
        ("--key=/after-backup/4", &|entry| entry["put"]["key"] == key),
        ("--prefix=/ --entry-type=IRRDeleteRange", &|entry| {
            entry["delete_range"]["key"]
                .as_str()
                .is_some_and(|key| BASE64_STANDARD.decode(key).unwrap()[0] == b'/')
        }),
    ];
    for (flags, keep) in cases {
        let json = dump("wal", &fixture.data_dir(), &Vec::from_iter(flags.split(' ').chain(["-wjson"])));
        let expected = Vec::from_iter(all.iter().filter(|entry| keep(entry)).cloned());
        assert!(
            !expected.is_empty() && Vec::from_iter(json.lines().skip(1).map(parse)) == expected,
            "{flags}"
        );
    }
    let raw = dump("wal", &fixture.data_dir(), &["--raw"]);
    assert_eq!(raw.lines().nth(1), Some("frame offset=0 type=4 crc=0 data=\"\""));
    assert_eq!(raw.lines().filter(|line| line.contains(" type=2 crc=")).count(), all.len());
}

#[test]
fn replaced_entries_can_be_hidden() {
    let dir = tempfile::tempdir().unwrap();
    let entry = |(term, index)| Entry { term: Some(term), index: Some(index), ..Default::default() };
    let first = [(1, 1), (1, 2), (1, 3)].map(entry);
    let options = retcd_wal::WalOptions { segment_bytes: 4096 };
    let mut wal =
        Wal::create(Arc::new(OsDisk), dir.path(), Default::default(), &first, None, options).unwrap();
    wal.append(&[entry((2, 2))], None).unwrap();
    wal.sync().unwrap();
    let shown = |flag| {
        let text = dump("wal", dir.path(), &["--start-index=1", flag]);
        Vec::from_iter(text.lines().skip(1).map(|line| line.split_once("term=").unwrap().1.to_owned()))
    };
    assert_eq!(shown("--hide-replaced=false").len(), 4);
    assert_eq!(shown("--hide-replaced"), ["1 index=1", "2 index=2"]);
}

#[test]
fn rows_are_picked_by_bucket_key_and_revision() {
    let fixture = Fixture::unpack("etcd-3.7");
    let db = fixture.db();
    let all = records("db", &fixture.db(), "key");
    let picked = |first, second| utl!("dump", "db", db, first, second, "-wjson").lines().split_off(1);
    let expect = |keep: &dyn Fn(&Value) -> bool| {
        let kept = Vec::from_iter(all.iter().filter(|row| keep(row)).cloned());
        assert!(!kept.is_empty());
        kept
    };
    assert_eq!(
        picked("--start-rev=201", "--end-rev=203"),
        expect(&|row| row["revision"] == 201 || row["revision"] == 202)
    );
    let key = Value::from(BASE64_STANDARD.encode("/app/locks/013"));
    assert_eq!(picked("--key", "/app/locks/013"), expect(&|row| row["key"] == key));
    assert_eq!(picked("--bucket=key", "--limit=3"), all[..3]);
    assert!(
        dump("db", &db, &["--bucket=cluster", "--raw"]).ends_with("key=\"clusterVersion\" value=\"3.7.0\"\n")
    );
    assert!(dump("db", &db, &["--summary"]).contains(&format!("bucket name=\"key\" rows={} ", all.len())));
    utl!("dump", "db", db, "--bucket=nothing").ends(1, "has no bucket");
    utl!("dump", "db", db, "--summary", "--key=k").ends(1, "cannot be used with");
}

#[test]
fn a_bad_leaf_costs_only_its_rows_and_a_scan_finds_those_below_a_bad_branch() {
    let fixture = Fixture::unpack("etcd-3.7");
    let db = fixture.db();
    let all = records("db", &fixture.db(), "key");
    let pages = utl!("bolt", "page", db, "--all", "-wjson").lines();
    let branch = pages.iter().find(|page| page["type"] == "branch").unwrap();
    let leaf = pages.iter().find(|page| page["id"] == branch["items"][1]["page"]).unwrap();
    let wipe = |page: &Value| overwrite(&db, page["id"].as_u64().unwrap() * 4096, &[0; 4096]);
    let rows = |flag, code| {
        let mut lines = utl!("dump", "db", db, flag, "-wjson").ends(code, "").lines();
        for line in &mut lines {
            line.as_object_mut().unwrap().remove("page");
        }
        Vec::from_iter(lines.into_iter().filter(|line| line["kind"] == "key"))
    };

    wipe(leaf);
    let left = rows("--bucket=key", 1);
    assert_eq!(left.len(), all.len() - leaf["items"].as_array().unwrap().len());
    wipe(branch);
    assert!(rows("--bucket=key", 1).is_empty());
    let scanned = rows("--scan", 0);
    assert!(!left.is_empty() && left.iter().all(|row| scanned.contains(row)));
    assert!(
        utl!("bolt", "check", db).ends(1, "1 errors found").out.contains(&format!("(page {})", branch["id"]))
    );
    assert!(utl!("bolt", "pages", db).ends(1, "is damaged").out.contains(" damaged "));
}

#[test]
fn a_wrong_path_or_format_is_explained() {
    let fixture = Fixture::unpack("etcd-3.7");
    for (part, path, flags, expected_code, cause) in [
        ("db", fixture.data_dir().join("nothing"), &[][..], 1, "No such file"),
        ("db", fixture.wal_dir(), &[], 1, "holds no db file"),
        ("db", first_segment(&fixture), &[], 1, ".wal"),
        ("snap", fixture.db(), &[], 1, "snap/db"),
        ("db", fixture.db(), &["-w=table"], 4, "simple or json"),
    ] {
        let (code, _, err) = run(part, &path, flags);
        assert!(code == expected_code && err.starts_with("Error: ") && err.contains(cause), "{code}: {err}");
    }
}

#[test]
fn a_stream_decoder_is_asked_about_each_entry() {
    let fixture = Fixture::unpack("etcd-3.7");
    let dir = fixture.data_dir();
    let decoder = fixture.backup().with_file_name("decoder");
    let script =
        r#"printf '#!/bin/sh\nwhile read -r line; do echo "OK|${#line} digits"; done' >"$0"; chmod +x "$0""#;
    assert!(std::process::Command::new("sh").args(["-c", script]).arg(&decoder).status().unwrap().success());
    let lines = utl!("dump", "wal", dir, "-wjson", "--end-index=3", "--stream-decoder", decoder).lines();
    let decoded = Vec::from_iter(lines.iter().filter_map(|line| line["decoded_data"].as_str()));
    assert!(decoded.len() == 2 && decoded[0] != "0 digits" && decoded[1] == "0 digits", "{decoded:?}");
    utl!("dump", "wal", dir, "--stream-decoder", "cat").ends(1, "STATUS|TEXT");
}
