//! Creating, cutting, locking and purging.

use retcd_disk::{DiskError, Lock, OsDisk};
use retcd_wal::{Error, RecordContent, SegmentReader};

use crate::*;

#[test]
fn a_new_segment_is_named_and_opened_as_etcd_expects() {
    let disk = SimDisk::new();
    append_committed(&mut create(&disk, SMALL).unwrap(), 1..16);
    let paths = segment_paths(&disk);
    let contents = |path| -> Vec<_> {
        SegmentReader::open(&disk, path).unwrap().map(|frame| frame.unwrap().decode().unwrap()).collect()
    };
    let first = contents(&paths[0]);
    let second = contents(&paths[1]);
    assert_eq!(
        first[..3],
        [RecordContent::Crc(0), RecordContent::Metadata(METADATA), RecordContent::Snapshot(snapshot(0, 0))]
    );

    let Some(RecordContent::HardState(state)) = first.last() else { panic!("{first:?}") };
    assert!(paths[1].ends_with(format!("0000000000000001-{:016x}.wal", state.commit() + 1)));
    assert_eq!(second[1..3], [RecordContent::Metadata(METADATA), RecordContent::HardState(*state)]);
    assert_eq!(disk.contents()[&paths[1]].0, SMALL.segment_bytes);
}

#[test]
fn a_sync_is_one_write_and_one_fdatasync() {
    let disk = SimDisk::new();
    let mut wal = create(&disk, WalOptions::default()).unwrap();
    let before = disk.changes();
    wal.append(&entries(1..50, 1), None).unwrap();
    wal.append(&entries(50..99, 1), Some(&hard_state(1, 9))).unwrap();
    assert_eq!((disk.changes(), wal.log().last_index()), (before, LogIndex::ZERO));
    wal.sync().unwrap();
    assert_eq!((disk.changes(), wal.log().last_index()), (before + 2, LogIndex(98)));
}

#[test]
fn only_released_segments_are_purged() {
    let disk = SimDisk::new();
    let mut wal = create(&disk, SMALL).unwrap();
    append_committed(&mut wal, 1..80);
    let paths = segment_paths(&disk);
    assert_eq!(paths.len(), 6);
    assert!(wal.purge(1).unwrap().is_empty());

    let fifth_from = retcd_wal::segments(&disk, DIR.as_ref()).unwrap()[4].index;
    wal.release_before(fifth_from + 1);
    assert!(wal.purge(0).unwrap().is_empty());
    assert_eq!(wal.purge(5).unwrap(), paths[..1]);

    let other_process = writable(&disk, &paths[2]);
    other_process.try_lock(Lock::Record).unwrap();
    assert_eq!(wal.purge(1).unwrap(), paths[1..2]);
    drop(other_process);
    assert_eq!(wal.purge(1).unwrap(), paths[2..4]);
    assert_eq!(all(wal.log()), entries(fifth_from.0..80, 1));
    assert_eq!(wal.log().term(fifth_from - 1), Some(Term(1)));
}

#[test]
fn a_log_is_created_in_a_linked_mount_point_and_locks_others_out() {
    let scratch = tempfile::tempdir().unwrap();
    let dir = scratch.path().join("wal");
    std::fs::create_dir_all(scratch.path().join("mount/lost+found")).unwrap();
    std::os::unix::fs::symlink("mount", &dir).unwrap();
    let create = || Wal::create(Arc::new(OsDisk), &dir, METADATA, &entries(1..3, 1), None, SMALL);

    assert!(!retcd_wal::exists(&OsDisk, &dir).unwrap());
    let wal = create().unwrap();
    assert!(dir.is_symlink());
    assert!(matches!(create(), Err(Error::Exists { .. })));
    assert!(matches!(Scan::read_locked(Arc::new(OsDisk), &dir), Err(Error::Disk(DiskError::Locked { .. }))));

    let unlocked = Scan::read(Arc::new(OsDisk), &dir).unwrap();
    let log = unlocked.log_after(&snapshot(0, 0)).unwrap();
    assert_eq!(all(&log), entries(1..3, 1));
    assert!(matches!(unlocked.resume(log, SMALL), Err(Error::NotLocked { .. })));
    drop(wal);
    Scan::read_locked(Arc::new(OsDisk), &dir).unwrap();
}

#[test]
fn no_segment_follows_the_one_with_the_highest_number() {
    let disk = SimDisk::new();
    drop(create(&disk, SMALL).unwrap());
    let last = Path::new(DIR).join("ffffffffffffffff-0000000000000000.wal");
    disk.rename(&segment_paths(&disk)[0], &last).unwrap();

    let mut wal = reopen(&disk, SMALL).unwrap();
    wal.append(&entries(1..30, 1), Some(&hard_state(1, 29))).unwrap();
    assert!(matches!(wal.sync(), Err(Error::Corrupt { segment, .. }) if segment == last));
    assert_eq!(segment_paths(&disk), [last]);
}
