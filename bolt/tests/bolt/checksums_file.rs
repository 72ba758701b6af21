//! The checksum file: no power cut, failed write, lost file or other writer makes a sound database look
//! damaged.

use std::io::ErrorKind;
use std::sync::Arc;

use retcd_bolt::{ChecksumFile, ChecksumOrigin, Checksums, Error, RebuildCause};
use retcd_disk::DiskFault;
use retcd_testkit::for_seeds;

use crate::*;

const DIR: &str = "/own";
const CHECKSUMS: &str = "/own/checksums";

fn checksum_file(disk: &SimDisk) -> ChecksumFile {
    ChecksumFile::on(Arc::new(disk.clone()), CHECKSUMS)
}

fn checked(disk: &SimDisk) -> Options {
    small_pages().checksums(Checksums::File(checksum_file(disk)))
}

fn open_checked(disk: &SimDisk) -> Db {
    open_sim(disk, checked(disk)).unwrap()
}

/// Sets every value to bytes of `round`. Their length varies, so that the tree changes shape.
fn commit_round(db: &Db, round: u8) -> Result<()> {
    fill(db, 0..30, &vec![round; [20, 90, 400][usize::from(round) % 3]])
}

/// The round that the database holds, once it has passed the check.
fn round_of(db: &Db) -> u8 {
    let tx = db.read();
    assert_eq!(tx.check(), []);
    let values = values(&tx).unwrap();
    let round = values[0][0];
    assert!(values.len() == 30 && values.iter().flatten().all(|&byte| byte == round));
    round
}

/// A disk with a closed database that holds this round.
fn disk_after(rounds: u8) -> SimDisk {
    let disk = SimDisk::new();
    let db = open_checked(&disk);
    assert_eq!(origin(&db), ChecksumOrigin::Created);
    for round in 1..=rounds {
        commit_round(&db, round).unwrap();
    }
    disk
}

fn saved_bytes(disk: &SimDisk) -> Vec<u8> {
    disk.open(CHECKSUMS.as_ref(), Access::Read).unwrap().read_all(u64::MAX).unwrap()
}

fn restored_page(db: &Db) -> Option<u64> {
    db.read().checksums().unwrap().restored_meta().map(|problem| problem.page)
}

fn is_confirmed(db: &Db) -> bool {
    db.read().checksums().unwrap().is_confirmed()
}

#[test]
fn a_power_cut_at_any_change_gives_neither_damage_nor_a_rebuild() {
    let start = disk_after(3);
    for_seeds(3, |rng| {
        for changes in 0.. {
            let disk = start.fork();
            let mut committed = 3;
            // The second cut may strike while the first is being made good.
            for (changes, last_round) in [(changes, 5), (rng.u64(..20), 7)] {
                let db = open_checked(&disk);
                disk.fail_after(changes, DiskFault::PowerCut);
                // The first commit writes a new file, and the second appends to it.
                for round in last_round - 1..=last_round {
                    if commit_round(&db, round).is_ok() {
                        committed = round;
                    }
                }
                drop(db);
                disk.crash(rng.u64(..));
                let db = open_checked(&disk);
                assert_eq!((origin(&db), restored_page(&db)), (ChecksumOrigin::Loaded, None));
                assert!(round_of(&db) >= committed && is_confirmed(&db));
                if committed == 5 {
                    return;
                }
            }
        }
    });
}

#[test]
fn no_run_of_failed_writes_restarts_and_power_cuts_gives_damage() {
    for_seeds(8, |rng| {
        let disk = disk_after(1);
        let mut committed = 1;
        for first_round in (2..80u8).step_by(3) {
            let db = open_checked(&disk);
            assert!(round_of(&db) >= committed);
            let is_power_cut = rng.u8(..4) == 0;
            let fault = if is_power_cut { DiskFault::PowerCut } else { DiskFault::Error(ErrorKind::Other) };
            disk.fail_after(rng.u64(..30), fault);
            for round in first_round..first_round + rng.u8(..=3) {
                if commit_round(&db, round).is_ok() {
                    committed = round;
                }
            }
            drop(db);
            disk.heal();
            if is_power_cut || rng.bool() {
                disk.crash(rng.u64(..));
            }
        }
    });
}

#[test]
fn a_synced_commit_makes_the_records_of_unsynced_ones_durable() {
    let disk = disk_after(1);
    let db = open_checked(&disk);
    for number in 0..3u8 {
        let mut tx = db.write().unwrap();
        tx.create_bucket(&[number]).unwrap().put(b"key", &[number; 900]).unwrap();
        tx.commit_unsynced().unwrap();
    }
    commit_round(&db, 2).unwrap();
    disk.crash_losing_everything_unsynced();
    let db = open_checked(&disk);
    assert_eq!((origin(&db), round_of(&db)), (ChecksumOrigin::Loaded, 2));
}

#[test]
fn a_bad_meta_is_reported_and_loses_no_commit() {
    let start = disk_after(2);
    let stale = bytes_on(&start);
    let db = open_checked(&start);
    for round in 3..=6 {
        commit_round(&db, round).unwrap();
    }
    let current = bytes_on(&start);
    for page in 0..2 {
        let zeros = vec![0; PAGE];
        for patch in [&zeros[..], &current[(1 - page) * PAGE..][..PAGE], &stale[page * PAGE..][..PAGE]] {
            let disk = start.fork();
            disk.rot(DB.as_ref(), (page * PAGE) as u64, patch);
            let damaged = disk.contents();
            for read_only in [true, false] {
                let db = open_sim(&disk, checked(&disk).read_only(read_only)).unwrap();
                assert_eq!((round_of(&db), restored_page(&db)), (6, Some(page as u64)));
            }
            assert!(disk.contents() == damaged);

            commit_round(&open_checked(&disk), 7).unwrap();
            let db = open_checked(&disk);
            assert_eq!((origin(&db), round_of(&db), restored_page(&db)), (ChecksumOrigin::Loaded, 7, None));
        }
    }
}

#[test]
fn a_commit_without_its_meta_is_taken_only_while_its_pages_are_intact() {
    let disk = disk_after(2);
    let before = bytes_on(&disk);
    let db = open_checked(&disk);
    commit_round(&db, 3).unwrap();
    let written = offset_of(&db, 0);
    drop(db);

    disk.rot(DB.as_ref(), 0, &before[..2 * PAGE]);
    assert_eq!(round_of(&open_checked(&disk)), 3);
    disk.rot(DB.as_ref(), written, b"another writer");
    let db = open_checked(&disk);
    assert_eq!((origin(&db), round_of(&db)), (ChecksumOrigin::Loaded, 2));
}

/// Commits round 4, cuts the power after this many changes of round 5, and then zeroes the meta of round 4.
/// Returns the disk, the page of that meta, and whether round 5 was committed.
fn disk_with_a_bad_meta_after_a_cut(changes: u64) -> (SimDisk, u64, bool) {
    let disk = disk_after(2);
    let db = open_checked(&disk);
    for round in 3..=4 {
        commit_round(&db, round).unwrap();
    }
    let bad_page = db.read().id() % 2;
    disk.fail_after(changes, DiskFault::PowerCut);
    let is_committed = commit_round(&db, 5).is_ok();
    drop(db);
    disk.crash_losing_everything_unsynced();
    disk.rot(DB.as_ref(), bad_page * PAGE as u64, &[0; PAGE]);
    (disk, bad_page, is_committed)
}

#[test]
fn a_bad_meta_and_a_power_cut_before_the_next_meta_lose_neither_commit() {
    let mut rounds = Vec::new();
    for changes in 0.. {
        let (disk, bad_page, is_committed) = disk_with_a_bad_meta_after_a_cut(changes);
        let db = open_checked(&disk);
        assert_eq!((origin(&db), restored_page(&db)), (ChecksumOrigin::Loaded, Some(bad_page)));
        rounds.push(round_of(&db));

        commit_round(&db, 6).unwrap();
        drop(db);
        disk.crash_losing_everything_unsynced();
        let db = open_checked(&disk);
        assert_eq!((origin(&db), round_of(&db), restored_page(&db)), (ChecksumOrigin::Loaded, 6, None));
        if is_committed {
            break;
        }
    }
    // The last two changes write and sync the meta. A cut at either leaves only the meta of round 3.
    let (before_record, after_record) = rounds.split_at(rounds.len() - 3);
    assert!(before_record.iter().all(|&round| round == 4), "{rounds:?}");
    assert_eq!(after_record, [5, 5, 5]);
}

#[test]
fn a_bad_page_in_one_of_two_commits_without_metas_causes_no_rebuild() {
    let is_committed = |changes: &u64| disk_with_a_bad_meta_after_a_cut(*changes).2;
    let all_changes = (0..100).find(is_committed).unwrap();
    let (disk, ..) = disk_with_a_bad_meta_after_a_cut(all_changes - 2);
    for round in [5, 4] {
        let db = open_checked(&disk);
        assert_eq!((origin(&db), round_of(&db)), (ChecksumOrigin::Loaded, round));
        disk.rot(DB.as_ref(), offset_of(&db, 0), b"rot");
    }
    // Round 5 has reused pages of round 3, and only the checksums of round 3 are sure to show that.
    let error = open_sim(&disk, checked(&disk)).unwrap_err().to_string();
    assert!(error.contains("does not match its checksum"), "{error}");
}

#[test]
fn a_damaged_or_missing_checksum_file_is_rebuilt() {
    let start = disk_after(3);
    let saved = saved_bytes(&start);
    for (offset, byte) in saved.iter().enumerate().step_by(5) {
        let disk = start.fork();
        disk.rot(CHECKSUMS.as_ref(), offset as u64, &[byte ^ 0x80]);
        let cause =
            if (8..12).contains(&offset) { RebuildCause::UnknownVersion } else { RebuildCause::Damaged };
        let db = open_checked(&disk);
        assert_eq!((origin(&db), round_of(&db)), (ChecksumOrigin::Rebuilt(cause), 3));
    }

    let disk = start;
    disk.remove_file(CHECKSUMS.as_ref()).unwrap();
    disk.remove_dir(DIR.as_ref()).unwrap();
    assert!(open_sim(&disk, checked(&disk).read_only(true)).unwrap().read().checksums().is_none());
    let db = open_checked(&disk);
    assert_eq!((origin(&db), round_of(&db)), (ChecksumOrigin::Rebuilt(RebuildCause::Missing), 3));
    commit_round(&db, 4).unwrap();
    drop(db);

    let db = open_checked(&disk);
    assert_eq!((origin(&db), is_confirmed(&db)), (ChecksumOrigin::Loaded, false));
    db.read().checksums().unwrap().confirm();
    commit_round(&db, 5).unwrap();
    drop(db);
    assert!(is_confirmed(&open_checked(&disk)));
}

#[test]
fn a_writer_without_checksums_causes_a_rebuild() {
    let disk = disk_after(2);
    commit_round(&open_sim(&disk, Options::default()).unwrap(), 3).unwrap();
    let db = open_checked(&disk);
    assert_eq!((origin(&db), round_of(&db)), (ChecksumOrigin::Rebuilt(RebuildCause::OtherWriter), 3));
    assert!(!is_confirmed(&db));
}

#[test]
fn a_copy_is_told_from_another_database_with_the_same_metas() {
    let [ours, theirs] = [b"ours", b"else"].map(|value| {
        let disk = SimDisk::new();
        fill(&open_checked(&disk), 0..1, value).unwrap();
        disk
    });
    assert!(bytes_on(&ours)[..2 * PAGE] == bytes_on(&theirs)[..2 * PAGE]);
    let origin_after_replacing = |bytes: &[u8]| {
        let disk = ours.fork();
        disk.remove_file(DB.as_ref()).unwrap();
        disk.open(DB.as_ref(), Access::Create).unwrap().write_all_at(bytes, 0).unwrap();
        origin(&open_checked(&disk))
    };
    assert_eq!(origin_after_replacing(&bytes_on(&ours)), ChecksumOrigin::Loaded);
    assert_eq!(
        origin_after_replacing(&bytes_on(&theirs)),
        ChecksumOrigin::Rebuilt(RebuildCause::OtherWriter)
    );

    ours.rot(DB.as_ref(), 0, &bytes_on(&theirs));
    assert!(matches!(open_sim(&ours, checked(&ours)), Err(Error::Corrupt { .. })));
}

#[test]
fn checksums_in_memory_can_be_given_a_file_later() {
    let disk = SimDisk::new();
    commit_round(&open_sim(&disk, small_pages()).unwrap(), 1).unwrap();
    let db = open_sim(&disk, Options::default().checksums(Checksums::InMemory)).unwrap();
    assert_eq!(origin(&db), ChecksumOrigin::Rebuilt(RebuildCause::NotKept));
    commit_round(&db, 2).unwrap();
    db.keep_checksums_in(checksum_file(&disk));

    // The file has only its base so far, and that is enough to restore the newest meta.
    let newest_page = db.read().id() % 2;
    let damaged = disk.fork();
    damaged.crash_losing_everything_unsynced();
    damaged.rot(DB.as_ref(), newest_page * PAGE as u64, &[0; PAGE]);
    let restored = open_checked(&damaged);
    assert_eq!((round_of(&restored), restored_page(&restored)), (2, Some(newest_page)));

    commit_round(&db, 3).unwrap();
    drop(db);
    let db = open_checked(&disk);
    assert_eq!((origin(&db), round_of(&db)), (ChecksumOrigin::Loaded, 3));
}

#[test]
fn a_long_log_is_replaced_by_a_short_one() {
    let disk = disk_after(1);
    let db = open_checked(&disk);
    let log_bytes = || disk.open(CHECKSUMS.as_ref(), Access::Read).unwrap().size().unwrap();
    // The first commit replaces the file in any case.
    db.write().unwrap().commit().unwrap();
    let mut longest = 0;
    while log_bytes() >= longest {
        longest = log_bytes();
        assert!(longest < 2 << 20);
        db.write().unwrap().commit().unwrap();
    }
    assert!(longest > 1 << 20 && log_bytes() < 2000);
    commit_round(&db, 2).unwrap();
    disk.crash_losing_everything_unsynced();
    let db = open_checked(&disk);
    assert_eq!((origin(&db), round_of(&db)), (ChecksumOrigin::Loaded, 2));
}

#[test]
fn a_failed_save_fails_no_commit_and_the_next_tries_again() {
    let start = disk_after(1);
    let mut failed_saves = 0;
    for changes in 0..40 {
        let disk = start.fork();
        let db = open_checked(&disk);
        let save_error = || db.read().checksums().unwrap().save_error();
        disk.fail_after(changes, DiskFault::Error(ErrorKind::StorageFull));
        for round in 2..=3 {
            let is_committed = commit_round(&db, round).is_ok();
            let Some(error) = save_error() else { continue };
            assert!(is_committed && error.contains(DIR), "{error}");
            failed_saves += 1;
            assert_eq!(round_of(&open_checked(&disk.fork())), round);

            commit_round(&db, 9).unwrap();
            assert_eq!(save_error(), None);
            let reopened = open_checked(&disk.fork());
            assert_eq!((origin(&reopened), round_of(&reopened)), (ChecksumOrigin::Loaded, 9));
        }
    }
    // A new file takes six changes, and an appended record two.
    assert_eq!(failed_saves, 8);
}

#[test]
fn a_failed_save_fails_a_commit_to_a_damaged_database_and_keeps_the_damage_known() {
    let start = SimDisk::new();
    fill(&open_checked(&start), 0..100, &[1; 30]).unwrap();
    let mut failed_saves = 0;
    for changes in 0..40 {
        let disk = start.fork();
        let db = open_checked(&disk);
        let damaged = offset_of(&db, 0);
        disk.rot(DB.as_ref(), damaged, b"rot");
        assert!(values(&db.read()).is_err());

        disk.fail_after(changes, DiskFault::Error(ErrorKind::StorageFull));
        for byte in [2, 3] {
            let id_before = db.read().id();
            // The last key is far from the damage, so this commit does not meet it.
            let committed = fill(&db, 99..100, &[byte; 30]);
            let Some(save_error) = db.read().checksums().unwrap().save_error() else { continue };
            failed_saves += 1;
            let Err(Error::Corrupt { problem, .. }) = committed else { panic!("{committed:?}") };
            assert_eq!(problem.page, damaged / PAGE as u64);
            assert!(problem.what.contains(&save_error), "{problem}");
            assert_eq!(db.read().id(), id_before);
            assert!(matches!(db.write(), Err(Error::Poisoned { .. })));
            break;
        }
        drop(db);
        disk.heal();

        assert!(matches!(open_sim(&disk, checked(&disk)), Err(Error::Corrupt { .. })));
        disk.crash(changes);
        assert!(matches!(open_sim(&disk, checked(&disk)), Err(Error::Corrupt { .. })));
    }
    // A new file takes six changes, and an appended record two.
    assert_eq!(failed_saves, 8);
}
