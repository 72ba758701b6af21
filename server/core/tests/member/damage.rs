//! A dir that cannot be used as it is gets an error that says where, and stays as it was.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use prost::Message;
use retcd_core::{Proposal, RaftInput, StageName, StageSettings};
use retcd_disk::SimDisk;
use retcd_formats::LogIndex;
use retcd_formats::logpb::V2Request;
use retcd_formats::raftpb::EntryType;
use retcd_testkit::{Fixture, tree_contents};

use crate::rig::{Rig, real_dir, simulated_dir};

/// Damages a fixture with `harm`, and checks that a start is refused with `phrase` and changes no file.
/// `harm` returns the file that the error must name.
#[track_caller]
fn assert_refused(name: &str, phrase: &str, harm: impl FnOnce(&Fixture) -> PathBuf) {
    let fixture = Fixture::unpack(name);
    let culprit = harm(&fixture);
    let before = tree_contents(&fixture.data_dir());
    let error = Rig::start(&real_dir(&fixture.data_dir()), &StageSettings::default(), 0)
        .err()
        .expect("a refusal")
        .to_string();
    assert!(error.contains(culprit.to_str().unwrap()) && error.contains(phrase), "{error}");
    assert!(tree_contents(&fixture.data_dir()) == before, "the dir was changed");
}

fn overwrite(path: PathBuf, offset: u64, bytes: &[u8]) -> PathBuf {
    fs::File::options().write(true).open(&path).unwrap().write_all_at(bytes, offset).unwrap();
    path
}

fn newest(dir: &Path, extension: &str) -> PathBuf {
    let files = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    files.filter(|path| path.extension().is_some_and(|found| found == extension)).max().unwrap()
}

fn removed(path: PathBuf) -> PathBuf {
    fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path)).unwrap();
    path
}

#[test]
fn a_damaged_log() {
    assert_refused("etcd-3.7", "byte", |fixture| {
        overwrite(newest(&fixture.wal_dir(), "wal"), 50_000, b"not what was here")
    });
    assert_refused("etcd-3.5", "byte", |fixture| {
        overwrite(newest(&fixture.wal_dir(), "wal"), 40_960, &[0; 4096])
    });
}

#[test]
fn a_log_that_has_lost_what_the_db_applied() {
    assert_refused("etcd-3.7", "byte", |fixture| {
        let segment = newest(&fixture.wal_dir(), "wal");
        fs::File::options().write(true).open(&segment).unwrap().set_len(100_000).unwrap();
        segment
    });
}

#[test]
fn a_damaged_db() {
    assert_refused("etcd-3.7", "byte", |fixture| overwrite(fixture.db(), 8192, &[0xff; 400_000]));
    assert_refused("etcd-3.6", "byte", |fixture| overwrite(fixture.db(), 0, &[0; 8192]));
    assert_refused("etcd-3.4", "byte", |fixture| {
        fs::File::options().write(true).open(fixture.db()).unwrap().set_len(65_536).unwrap();
        fixture.db()
    });
}

#[test]
fn a_damaged_snap_file() {
    for name in ["etcd-3.5", "etcd-3.7"] {
        assert_refused(name, "byte", |fixture| {
            overwrite(newest(&fixture.snap_dir(), "snap"), 200, b"garbage")
        });
    }
}

#[test]
fn a_part_of_a_dir_never_starts_as_an_empty_store() {
    assert_refused("etcd-3.7", "--wal-dir", |fixture| removed(fixture.wal_dir()));
    assert_refused("etcd-3.7", "is missing", |fixture| removed(fixture.db()));
    assert_refused("etcd-3.7", "db", |fixture| {
        fs::write(fixture.db(), b"").unwrap();
        fixture.db()
    });
    let fixture = Fixture::unpack("etcd-3.5");
    let error = Rig::start(&real_dir(&fixture.data_dir().join("member")), &StageSettings::default(), 0)
        .err()
        .unwrap();
    assert!(error.to_string().contains("give --data-dir the folder that holds `member`"), "{error}");
}

#[test]
fn a_dangling_link_to_the_log_is_not_taken_for_no_log() {
    let fixture = Fixture::unpack("etcd-3.7");
    std::os::unix::fs::symlink("/unmounted/wal", removed(fixture.wal_dir())).unwrap();
    let error = Rig::start(&real_dir(&fixture.data_dir()), &StageSettings::default(), 0).err().unwrap();
    assert!(error.to_string().contains("member/wal"), "{error}");
}

#[test]
fn a_write_of_the_v2_api_after_the_last_snapshot_is_no_damage() {
    let disk = SimDisk::new();
    let mut rig = Rig::start(&simulated_dir(&disk), &StageSettings::default(), 0).unwrap();
    let write = V2Request {
        method: Some("PUT".into()),
        path: Some("/1/k".into()),
        dir: Some(false),
        ..Default::default()
    };
    let proposal = Proposal { id: 1, kind: EntryType::EntryNormal, data: write.encode_to_vec().into() };
    rig.member.scheduler.post_to_raft(RaftInput::Propose(vec![proposal]));
    for stage in [StageName::Raft, StageName::WalWriter] {
        assert!(rig.member.step(stage, rig.now).unwrap());
    }
    drop(rig);

    let rig = Rig::start(&simulated_dir(&disk), &StageSettings::default(), 1).unwrap();
    assert!(!rig.member.shared().state().cluster.v2_data.is_empty());
}

#[test]
fn a_received_db_must_be_exactly_at_its_snapshot() {
    let fixture = Fixture::unpack("etcd-3.7");
    let applied = retcd_mvcc::CommittedDb::inspect(&retcd_disk::OsDisk, &fixture.db()).unwrap().applied.index;
    let snaps = real_dir(&fixture.data_dir()).snaps();
    let check = |index: LogIndex| {
        let mut snapshot = snaps.load(snaps.list().unwrap()[0]).unwrap();
        snapshot.metadata.as_mut().unwrap().index = Some(index.0);
        let checked = retcd_core::check_received(&retcd_disk::OsDisk, &snapshot, &fixture.db());
        checked.map_err(|fatal| fatal.to_string())
    };
    assert_eq!(check(applied), Ok(()));
    assert!(check(applied + 1).unwrap_err().contains("before the snapshot"));
    assert!(check(applied - 1).unwrap_err().contains("beyond the snapshot"));
}
