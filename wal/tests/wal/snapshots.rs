//! How snapshot records and entries bear on each other.

use retcd_wal::Error;

use crate::*;

/// A follower whose entries 6 to 20 were never committed.
fn follower(disk: &SimDisk) -> Wal {
    let mut wal = create(disk, SMALL).unwrap();
    wal.append(&entries(1..21, 1), Some(&hard_state(1, 5))).unwrap();
    wal.sync().unwrap();
    wal
}

/// Both the live log and a recovered one must hold exactly `expected`.
#[track_caller]
fn assert_holds(mut wal: Wal, disk: &SimDisk, expected: &[Entry]) {
    wal.sync().unwrap();
    assert_eq!(all(wal.log()), expected);
    drop(wal);
    assert_eq!(all(reopen(disk, SMALL).unwrap().log()), expected);
}

#[test]
fn the_log_goes_on_after_a_leaders_snapshot() {
    for index in [10, 20, 50] {
        for more in [0, 3] {
            let disk = SimDisk::new();
            let mut wal = follower(&disk);
            let after = entries(index + 1..index + 1 + more, 2);
            wal.append_snapshot(&snapshot(index, 2)).unwrap();
            wal.append(&after, Some(&hard_state(2, index))).unwrap();
            // As at a clean stop with nothing new applied.
            wal.append_snapshot(&snapshot(index, 2)).unwrap();
            assert_holds(wal, &disk, &after);
        }
    }
}

#[test]
fn an_overwrite_below_the_snapshot_still_drops_the_entries_above_it() {
    let disk = SimDisk::new();
    let mut wal = follower(&disk);
    wal.append(&entries(8..11, 2), Some(&hard_state(2, 10))).unwrap();
    wal.append_snapshot(&snapshot(10, 2)).unwrap();
    wal.sync().unwrap();
    assert_eq!(scan(&disk).unwrap().log_after(&snapshot(10, 2)).unwrap().last_index(), LogIndex(10));
}

#[test]
fn a_snapshot_that_no_hard_state_commits_is_ignored_with_its_entries() {
    let disk = SimDisk::new();
    let mut wal = follower(&disk);
    wal.append_snapshot(&snapshot(50, 2)).unwrap();
    wal.append(&entries(51..53, 2), None).unwrap();
    wal.sync().unwrap();
    drop(wal);
    assert_eq!(scan(&disk).unwrap().snapshots(), [snapshot(0, 0)]);

    let mut wal = reopen(&disk, SMALL).unwrap();
    wal.append(&entries(21..23, 1), None).unwrap();
    assert_holds(wal, &disk, &entries(1..23, 1));
}

#[test]
fn a_snapshot_that_the_log_went_on_without_never_counts() {
    let disk = SimDisk::new();
    let mut wal = follower(&disk);
    wal.append_snapshot(&snapshot(21, 1)).unwrap();
    wal.sync().unwrap();
    drop(wal);

    let mut wal = reopen(&disk, SMALL).unwrap();
    wal.append(&entries(21..30, 1), Some(&hard_state(1, 29))).unwrap();
    assert_holds(wal, &disk, &entries(1..30, 1));
    assert_eq!(scan(&disk).unwrap().snapshots(), [snapshot(0, 0)]);
}

#[test]
fn an_append_that_would_leave_a_gap_adds_nothing() {
    let disk = SimDisk::new();
    let mut wal = follower(&disk);
    let refused = wal.append(&[entry(21, 1, 1), entry(23, 1, 1)], Some(&hard_state(1, 23)));
    assert!(matches!(refused, Err(Error::OutOfSequence { index: LogIndex(23), .. })));
    assert!(matches!(wal.log().entries(LogIndex(20)..LogIndex(22), 1), Err(Error::Unavailable { .. })));
    assert_holds(wal, &disk, &entries(1..21, 1));
}
