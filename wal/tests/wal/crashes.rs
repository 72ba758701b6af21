//! Power cuts and failed writes at every step.

use std::io::ErrorKind;

use retcd_disk::DiskFault;
use retcd_testkit::for_seeds;
use retcd_wal::Error;

use crate::*;

const FIRST: Range<u64> = 1..3;

/// Creates a log and takes it through cuts, a snapshot and a purge, noting the last synced index.
fn work(disk: &SimDisk, synced: &mut u64) -> Result<()> {
    let state = hard_state(1, FIRST.end - 1);
    let mut wal =
        Wal::create(Arc::new(disk.clone()), DIR.as_ref(), METADATA, &entries(FIRST, 1), Some(&state), SMALL)?;
    *synced = FIRST.end - 1;
    for round in 0..5 {
        wal.append(&entries(*synced + 1..*synced + 7, 1), None)?;
        wal.flush()?;
        wal.append(&entries(*synced + 7..*synced + 13, 1), Some(&hard_state(1, *synced)))?;
        if round == 4 {
            wal.append_snapshot(&snapshot(*synced, 1))?;
        }
        wal.sync()?;
        *synced += 12;
    }
    wal.release_before(LogIndex(*synced - 12));
    assert!(!wal.purge(1)?.is_empty());
    Ok(())
}

/// Runs `step` on a fork of `disk` with the power cut at each of its changes in turn.
fn at_every_change(disk: &SimDisk, mut step: impl FnMut(&SimDisk) -> bool) {
    for changes in 0.. {
        let fork = disk.fork();
        fork.fail_after(changes, DiskFault::PowerCut);
        if step(&fork) {
            assert!(changes > 3);
            return;
        }
    }
}

fn assert_recovers(disk: &SimDisk, synced: u64) {
    let mut wal = reopen(disk, SMALL).unwrap();
    let first = wal.log().first_index().0;
    let last = wal.log().last_index().0;
    assert!(last >= synced.max(FIRST.end - 1), "entry {synced} was synced, and the log ends at {last}");
    append_committed(&mut wal, last + 1..last + 2);
    drop(wal);
    disk.crash_losing_everything_unsynced();
    assert_eq!(scan(disk).unwrap().torn_tail(), None);
    let log = reopen(disk, SMALL).unwrap().log().clone();
    assert_eq!(all(&log), entries(log.first_index().0.max(first)..last + 2, 1));
}

#[test]
fn a_power_cut_at_any_change_loses_nothing_synced() {
    for_seeds(8, |rng| {
        at_every_change(&SimDisk::new(), |disk| {
            let mut synced = 0;
            let is_done = work(disk, &mut synced).is_ok();
            disk.crash(rng.u64(..));
            if retcd_wal::exists(disk, DIR.as_ref()).unwrap() {
                assert_recovers(disk, synced);
            } else {
                assert_eq!(synced, 0);
                work(disk, &mut synced).unwrap();
            }
            is_done
        });
    });
}

#[test]
fn a_power_cut_at_any_change_of_a_repair_is_repaired_again() {
    let torn = SimDisk::new();
    let mut wal = create(&torn, WalOptions { segment_bytes: 8192 }).unwrap();
    append_committed(&mut wal, 1..4);
    wal.append(&entries(4..30, 1), None).unwrap();
    wal.sync().unwrap();
    drop(wal);
    writable(&torn, &segment_paths(&torn)[0]).write_all_at(&[0; 512], 1024).unwrap();
    writable(&torn, &segment_paths(&torn)[0]).sync_data().unwrap();
    let broken = segment_paths(&torn)[0].with_extension("wal.broken");
    let original = torn.contents().remove(&segment_paths(&torn)[0]);

    for_seeds(8, |rng| {
        at_every_change(&torn, |disk| {
            let is_done = reopen(disk, SMALL).is_ok();
            disk.crash(rng.u64(..));
            assert_recovers(disk, 3);
            assert!(disk.contents().remove(&broken) == original);
            is_done
        });
    });
}

#[test]
fn what_a_killed_writer_flushed_is_durable_once_resumed() {
    let disk = SimDisk::new();
    let mut wal = create(&disk, SMALL).unwrap();
    wal.append(&entries(1..4, 1), None).unwrap();
    wal.flush().unwrap();
    drop(wal);
    drop(reopen(&disk, SMALL).unwrap());
    disk.crash_losing_everything_unsynced();
    assert_recovers(&disk, 3);
}

#[test]
fn a_failed_sync_poisons_the_log_and_a_restart_writes_its_frames_again() {
    let disk = SimDisk::new();
    let mut wal = create(&disk, SMALL).unwrap();
    wal.append(&entries(1..4, 1), None).unwrap();
    wal.flush().unwrap();
    disk.fail_after(0, DiskFault::Error(ErrorKind::Other));
    assert!(matches!(wal.sync(), Err(Error::Disk(_))));
    assert!(matches!(wal.sync(), Err(Error::Poisoned { .. })));
    assert!(matches!(wal.append(&entries(4..5, 1), None), Err(Error::Poisoned { .. })));
    drop(wal);

    assert_eq!(reopen(&disk, SMALL).unwrap().log().last_index(), LogIndex(3));
    disk.crash_losing_everything_unsynced();
    assert_recovers(&disk, 3);
}

#[test]
fn a_restart_after_a_failed_sync_writes_even_a_very_large_batch_again() {
    let disk = SimDisk::new();
    let options = WalOptions { segment_bytes: 24 << 20 };
    let batch = Vec::from_iter((1..=20).map(|index| entry(index, 1, 1 << 20)));
    let mut wal = create(&disk, options).unwrap();
    wal.append(&batch, None).unwrap();
    wal.flush().unwrap();
    disk.fail_after(0, DiskFault::Error(ErrorKind::Other));
    wal.sync().unwrap_err();
    drop(wal);

    assert_eq!(reopen(&disk, options).unwrap().log().last_index(), LogIndex(20));
    disk.crash_losing_everything_unsynced();
    assert!(all(reopen(&disk, options).unwrap().log()) == batch);
}
