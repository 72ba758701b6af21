//! The snapshot directory: etcd's own files, damaged files, power cuts and purging.

use std::path::PathBuf;
use std::sync::Arc;

use retcd_disk::{Disk, DiskError, DiskFault, OsDisk, SimDisk};
use retcd_formats::raftpb::{Snapshot, SnapshotMetadata};
use retcd_formats::{LogIndex, Term};
use retcd_snap::{Error, Result, SnapDir, SnapName, encode_snap};
use retcd_testkit::{FIXTURES, Fixture, for_seeds};

use crate::put;

pub fn dir_on(disk: &SimDisk) -> SnapDir {
    SnapDir::new(Arc::new(disk.clone()), "/".into())
}

fn snapshot(term: u64, index: u64) -> Snapshot {
    let metadata = SnapshotMetadata { conf_state: None, index: Some(index), term: Some(term) };
    Snapshot { data: Some(vec![b'x'; 1500].into()), metadata: Some(metadata) }
}

fn receive(dir: &SnapDir, index: u64) -> Result<PathBuf> {
    let mut incoming = dir.receive_db(LogIndex(index))?;
    incoming.write(&[b'n'; 1000])?;
    incoming.write(&[b'n'; 1000])?;
    incoming.finish()
}

pub fn names(disk: &SimDisk) -> Vec<String> {
    disk.list("/".as_ref()).unwrap()
}

#[test]
fn real_snap_files_encode_again_to_the_same_bytes() {
    for fixture in FIXTURES.map(Fixture::unpack) {
        let dir = SnapDir::new(Arc::new(OsDisk), fixture.snap_dir());
        let names = dir.list().unwrap();
        assert!(!names.is_empty() && names.is_sorted_by(|newer, older| newer > older));
        for name in names {
            assert!(encode_snap(&dir.load(name).unwrap()) == std::fs::read(dir.snap_path(name)).unwrap());
        }
    }
}

#[test]
fn a_cut_flipped_or_misnamed_snap_file_is_refused() {
    let disk = SimDisk::new();
    let name = SnapName { term: Term(2), index: LogIndex(9) };
    let whole = encode_snap(&snapshot(2, 9));
    let assert_refused = |bytes: &[u8]| {
        put(&disk, &format!("/{name}"), bytes);
        let message = dir_on(&disk).load(name).unwrap_err().to_string();
        assert!(message.starts_with(&format!("/{name} is damaged: at byte ")), "{message}");
    };
    for at in 0..whole.len() {
        assert_refused(&whole[..at]);
        let mut flipped = whole.clone();
        flipped[at] ^= 1 << (at % 4);
        assert_refused(&flipped);
    }
    assert_refused(&vec![0; whole.len()]);
    assert_refused(&encode_snap(&snapshot(2, 10)));
}

#[test]
fn a_power_cut_at_any_change_leaves_each_file_whole_or_absent() {
    let start = SimDisk::new();
    put(&start, "/db", b"old");
    for_seeds(8, |rng| {
        for changes in 0.. {
            let disk = start.fork();
            let dir = dir_on(&disk);
            disk.fail_after(changes, DiskFault::PowerCut);
            let received = receive(&dir, 9).is_ok();
            let saved = dir.save(&snapshot(2, 9)).is_ok();
            let installed = dir.install_db(LogIndex(9)).is_ok();
            disk.crash(rng.u64(..));
            dir.remove_leftovers().unwrap();

            let mut files = disk.contents();
            let db = files.remove(&dir.db_path()).unwrap().1;
            let waiting = dir.received_db(LogIndex(9)).unwrap().map(|path| files.remove(&path).unwrap().1);
            let new = vec![b'n'; 2000];
            match waiting {
                Some(waiting) => assert!(waiting == new && db == b"old" && !installed),
                None => assert!(db == new || (db == b"old" && !received)),
            }
            let snaps: Vec<_> = dir.list().unwrap().into_iter().map(|name| dir.load(name).unwrap()).collect();
            assert!(snaps == [snapshot(2, 9)] || (snaps.is_empty() && !saved));
            assert_eq!(files.len(), snaps.len());
            if installed {
                break;
            }
        }
    });
}

#[test]
fn an_abandoned_transfer_leaves_nothing_and_a_second_one_cannot_join_it() {
    let disk = SimDisk::new();
    let mut first = dir_on(&disk).receive_db(LogIndex(9)).unwrap();
    first.write(b"half").unwrap();
    let before = disk.contents();
    assert!(matches!(dir_on(&disk).receive_db(LogIndex(9)), Err(Error::Disk(DiskError::Locked { .. }))));
    assert_eq!(disk.contents(), before);
    drop(first);
    assert!(names(&disk).is_empty());
}

#[test]
fn purging_removes_only_what_is_old_or_left_over() {
    let disk = SimDisk::new();
    let dir = dir_on(&disk);
    for (term, index) in [(1, 5), (1, 17), (2, 300)] {
        dir.save(&snapshot(term, index)).unwrap();
        receive(&dir, index).unwrap();
    }
    for path in ["/db", "/db.tmp.1", "/tmp123", "/notes.snap"] {
        put(&disk, path, b"x");
    }

    assert!(dir.purge(0, LogIndex(300)).unwrap().is_empty() && dir.purge(1, LogIndex(5)).unwrap().is_empty());
    assert_eq!(dir.purge(2, LogIndex(300)).unwrap().len(), 1);
    assert_eq!(dir.remove_received_before(LogIndex(300)).unwrap().len(), 2);
    dir.remove_leftovers().unwrap();
    let kept = [
        "0000000000000001-0000000000000011.snap",
        "0000000000000002-000000000000012c.snap",
        "000000000000012c.snap.db",
        "db",
        "notes.snap",
    ];
    assert_eq!(names(&disk), kept);
}
