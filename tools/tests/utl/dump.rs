use std::fs;
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::{Command, Stdio};

use base64::prelude::{BASE64_STANDARD, Engine};
use retcd_testkit::{FIXTURES, Fixture, for_seeds, tree_contents};
use serde_json::Value;

use crate::utl;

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
        let (rows, entries) =
            (records("db", &fixture.data_dir(), "key"), records("wal", &fixture.data_dir(), "entry"));
        assert!(entries.iter().zip(1..).all(|(entry, index)| entry["index"] == index), "{name}");
        let newest_stored = rows.last().unwrap()["revision"].as_i64();
        let served: Value = serde_json::from_str(&fixture.expected("range")).unwrap();
        for pair in served["kvs"].as_array().unwrap() {
            let is_it = |other: &Value| other["key"] == pair["key"] && other["value"] == pair["value"];
            let is_dumped = match pair["mod_revision"].as_i64() <= newest_stored {
                true => rows.iter().any(|row| row["revision"] == pair["mod_revision"] && is_it(row)),
                false => entries.iter().any(|entry| is_it(&entry["put"])),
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
            let (text, json) =
                (dump(part, &fixture.data_dir(), &[]), dump(part, &fixture.data_dir(), &["-wjson"]));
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
    let (data, before) = (fixture.data_dir(), tree_contents(&fixture.data_dir()));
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
fn damage_is_named_after_all_that_precedes_it() {
    let fixture = Fixture::unpack("etcd-3.7");
    let offset = records("wal", &fixture.wal_dir(), "entry")[20]["offset"].as_u64().unwrap();
    let segment = fs::File::options().write(true).open(first_segment(&fixture)).unwrap();
    segment.write_all_at(b"\xff\xff", offset + 28).unwrap();
    let (code, out, err) = run("wal", &fixture.data_dir(), &[]);
    assert!(code == 1 && err.contains(".wal") && err.contains(&offset.to_string()), "{err}");
    assert_eq!(out.lines().filter(|line| line.starts_with("entry ")).count(), 20);
}

#[test]
fn a_damaged_db_never_crashes_it() {
    let fixture = Fixture::unpack("etcd-3.7");
    let original = fs::read(fixture.db()).unwrap();
    for_seeds(20, |rng| {
        let mut bytes = original.clone();
        for _ in 0..30 {
            bytes[rng.usize(2..original.len() / 4096) * 4096 + rng.usize(..96)] = rng.u8(..);
        }
        fs::write(fixture.db(), bytes).unwrap();
        let (code, _, err) = run("db", &fixture.db(), &[]);
        assert!(code == 0 || (code == 1 && err.contains("snap/db")), "{code}: {err}");
    });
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
