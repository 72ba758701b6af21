//! Shows that `check` and `repair` judge misleading dirs correctly: those that look whole but have lost data,
//! and those that look damaged but are not.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use prost::Message;
use retcd_formats::etcdserverpb::alarm_request::AlarmAction;
use retcd_formats::etcdserverpb::{AlarmRequest, AlarmType, PutRequest};
use retcd_formats::logpb::LoggedRequest;
use retcd_formats::logpb::logged_request::StoreRequest;
use retcd_formats::raftpb::{EntryType, HardState};
use retcd_formats::{Dialect, LogIndex};
use retcd_testkit::Fixture;
use serde_json::Value;

use crate::check::{SEGMENT, codes};
use crate::{append_to_log, overwrite, parse, utl};

fn log(dir: &Path, request: StoreRequest) {
    append_to_log(
        &dir.join("member/wal"),
        LoggedRequest { store_request: Some(request), ..Default::default() },
    );
}

fn put(key: &str, value: &str) -> StoreRequest {
    StoreRequest::Put(PutRequest {
        key: key.to_owned().into(),
        value: value.to_owned().into(),
        ..Default::default()
    })
}

/// Makes a dir whose db has applied all of this one's log, and whose own log begins there.
fn applied(dir: &Path) -> PathBuf {
    let new = dir.with_added_extension("applied");
    utl!("clone", dir, new).ends(0, "Cloned");
    new
}

fn dry_run(dir: &Path, flags: &[&str]) -> Value {
    let args =
        ["repair", dir.to_str().unwrap(), "--dry-run", "-wjson"].into_iter().chain(flags.iter().copied());
    parse(&crate::Ran::with(&Vec::from_iter(args.map(std::ffi::OsStr::new))).ends(0, "").out)
}

#[test]
fn puts_that_were_refused_do_not_testify_against_the_db() {
    let fixture = Fixture::unpack("etcd-3.7");
    let write = |dir: &Path, last| {
        for n in 0..9 {
            log(dir, put(&format!("k{n}"), if n == 8 { last } else { "v1" }));
        }
    };
    write(&fixture.data_dir(), "v1");
    let dir = applied(&fixture.data_dir());
    log(
        &dir,
        StoreRequest::Alarm(AlarmRequest {
            action: AlarmAction::Activate.into(),
            member_id: 1,
            alarm: AlarmType::Nospace.into(),
        }),
    );
    write(&dir, "v2");
    fs::copy(applied(&dir).join("member/snap/db"), dir.join("member/snap/db")).unwrap();
    let findings = &parse(&utl!("check", dir, "-wjson").out)["findings"];
    assert!(codes(findings).contains(&"alarm") && !codes(findings).contains(&"db-altered"), "{findings}");
}

#[test]
fn the_backup_that_a_dir_was_restored_from_is_no_base_for_its_log() {
    let fixture = Fixture::unpack("etcd-3.7");
    let [first, second] = ["first", "second"].map(|name| fixture.backup().with_file_name(name));
    utl!("snapshot", "restore", fixture.backup(), "--data-dir", first).ends(0, "Restored");
    for n in 0..5 {
        log(&first, put(&format!("old{n}"), "v"));
    }
    let new = first.with_extension("new");
    utl!("edit", first, "--keep-members=default", "--output-dir", new).ends(0, "Wrote");
    let backup = new.join("member/snap/db");
    utl!("snapshot", "restore", backup, "--skip-hash-check", "--data-dir", second).ends(0, "Restored");
    for n in 0..9 {
        log(&second, put(&format!("new{n}"), "v"));
    }
    fs::remove_file(second.join("member/snap/db")).unwrap();
    utl!("repair", second, "--dry-run", "--backup", backup).ends(1, "from before a restore");
}

#[test]
fn a_cut_log_is_a_loss_when_there_is_no_db_to_say_so() {
    // Without a length, the log is cut inside its last entry.
    for (length, code) in [(Some(30_004), "entries-missing"), (None, "log-end")] {
        let fixture = Fixture::unpack("etcd-3.6");
        let last = utl!("dump", "wal", fixture.data_dir(), "-wjson", "--start-index=420").lines();
        let bytes =
            length.unwrap_or_else(|| last.iter().find_map(|line| line["offset"].as_u64()).unwrap() + 20);
        fs::File::options()
            .write(true)
            .open(fixture.wal_dir().join(SEGMENT))
            .unwrap()
            .set_len(bytes)
            .unwrap();
        fs::write(fixture.db(), [0; 8192]).unwrap();
        assert_eq!(codes(&dry_run(&fixture.data_dir(), &["--trust-db"])["losses"])[0], code);
    }
}

#[test]
fn an_old_backup_is_not_the_db_that_is_trusted() {
    let fixture = Fixture::unpack("etcd-3.7");
    for path in [fixture.wal_dir().join(SEGMENT), fixture.db()] {
        fs::remove_file(path).unwrap();
    }
    let plan = dry_run(&fixture.data_dir(), &["--trust-db", "--backup", fixture.backup().to_str().unwrap()]);
    assert_eq!(codes(&plan["losses"]), ["log-end"]);
}

#[test]
fn votes_after_a_blank_sector_are_not_taken_for_a_torn_write() {
    let fixture = Fixture::unpack("etcd-3.4");
    let scan = retcd_wal::Scan::read_locked(Arc::new(retcd_disk::OsDisk), &fixture.wal_dir()).unwrap();
    let log = scan.log_after(&Default::default()).unwrap();
    let state = scan.hard_state();
    let mut wal = scan.resume(log, Default::default()).unwrap();
    for term in 3..=99 {
        wal.append(&[], Some(&HardState { term: Some(term), ..state })).unwrap();
    }
    wal.sync().unwrap();
    let (segment, end) = wal.log().end_position();
    drop(wal);
    overwrite(&segment, (end / 512 - 2) * 512, &[0; 512]);
    let verdict = parse(&utl!("check", fixture.data_dir(), "-wjson").ends(1, "").out);
    assert_eq!(
        (codes(&verdict["findings"]), &verdict["standing"]["term"]),
        (vec!["wal-corrupt"], &99.into())
    );
}

#[test]
fn check_and_a_start_agree_on_a_blank_sector() {
    for (name, is_committed) in [("etcd-3.5", true), ("etcd-3.7", true), ("etcd-3.7", false)] {
        let fixture = Fixture::unpack(name);
        let disk = Arc::new(retcd_disk::OsDisk);
        let scan = retcd_wal::Scan::read_locked(disk.clone(), &fixture.wal_dir()).unwrap();
        let log = scan.log_after(&Default::default()).unwrap();
        let state = scan.hard_state();
        let (segment, offset) = log.end_position();
        let last = log.last_index();
        let mut wal = scan.resume(log, Default::default()).unwrap();
        for index in LogIndex::each_in(last + 1..last + 150) {
            let request = LoggedRequest { store_request: Some(put("key", "value")), ..Default::default() };
            let entry = Dialect::Gogo.entry(
                EntryType::EntryNormal,
                state.raft_term(),
                index,
                request.encode_to_vec().into(),
            );
            let commit = if is_committed { index - 1 } else { last };
            wal.append(&[entry], Some(&HardState { commit: Some(commit.0), ..state })).unwrap();
        }
        wal.sync().unwrap();
        drop(wal);
        overwrite(&segment, offset.next_multiple_of(512), &[0; 512]);

        let dir = retcd_core::DataDir::new(disk, &fixture.data_dir(), None);
        let starts = retcd_core::StartFindings::inspect(&dir, &Default::default()).is_ok();
        let check = utl!("check", fixture.data_dir(), "-wjson");
        let verdict = parse(&check.out);
        let plan = dry_run(&fixture.data_dir(), &[]);
        // Whether a member starts, the exit code of `check`, its findings, and whether a repair loses
        // nothing.
        let found = (starts, check.code, codes(&verdict["findings"]), codes(&plan["losses"]).is_empty());
        let expected = if is_committed {
            (false, Some(1), vec!["wal-corrupt"], false)
        } else {
            (true, Some(0), vec!["wal-torn"], true)
        };
        assert_eq!(found, expected, "{name}");
        assert!(!check.out.contains("never acknowledged"));
    }
}

#[test]
fn an_altered_password_is_found_and_an_empty_db_is_only_missing() {
    let fixture = Fixture::unpack("etcd-3.6");
    let bytes = fs::read(fixture.db()).unwrap();
    let hashes = bytes.windows(4).enumerate().filter(|(_, bytes)| bytes == b"$2a$");
    for (at, _) in hashes {
        overwrite(&fixture.db(), at as u64 + 20, b"!!!!");
    }
    assert_eq!(
        codes(&parse(&utl!("check", fixture.data_dir(), "-wjson").ends(1, "").out)["findings"]),
        ["db-differs"]
    );
    fs::write(fixture.db(), "").unwrap();
    assert_eq!(codes(&parse(&utl!("check", fixture.data_dir(), "-wjson").out)["findings"]), ["db-missing"]);
}

#[test]
fn an_altered_index_in_the_older_commit_does_not_make_the_log_look_cut() {
    const NAME: &[u8] = b"consistent_index";
    let fixture = Fixture::unpack("etcd-3.6");
    let mut db = fs::read(fixture.db()).unwrap();
    let places =
        Vec::from_iter((0..db.len()).filter(|at| db[*at..].starts_with(NAME)).map(|at| at + NAME.len()));
    let newest = places.iter().map(|&at| db[at..at + 8].to_vec()).max().unwrap();
    let older = Vec::from_iter(places.into_iter().filter(|&at| db[at..at + 8] != newest));
    assert!(!older.is_empty(), "the fixture has no older commit");
    for at in older {
        db[at + 5] = 1;
    }
    fs::write(fixture.db(), &db).unwrap();
    // `check` looks at the older commit only if the tree is damaged.
    let has = |page: &[u8], text: &[u8]| page.windows(text.len()).any(|part| part == text);
    let leaves = db.chunks(4096).enumerate().filter(|(_, page)| has(page, b"/app/") && !has(page, NAME));
    for (id, _) in leaves {
        overwrite(&fixture.db(), id as u64 * 4096, &[0; 4096]);
    }
    let findings = &parse(&utl!("check", fixture.data_dir(), "-wjson").out)["findings"];
    assert!(codes(findings).contains(&"db-page") && !codes(findings).contains(&"wal-short"), "{findings}");
}
