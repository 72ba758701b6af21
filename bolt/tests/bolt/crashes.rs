//! Power cuts and failed writes at every step.

use std::io::ErrorKind;

use retcd_bolt::Error;
use retcd_disk::DiskFault;
use retcd_testkit::for_seeds;

use crate::model::Model;
use crate::*;

#[test]
fn a_power_cut_at_any_change_of_a_commit_leaves_the_old_state_or_the_new() {
    for_seeds(6, |rng| {
        let start = SimDisk::new();
        let options = small_pages().store_freelist(rng.bool());
        let db = open_sim(&start, options.clone()).unwrap();
        let mut old = Model::default();
        for _ in 0..6 {
            let mut tx = db.write().unwrap();
            old.edit(&mut tx, rng);
            tx.commit().unwrap();
        }
        let edits = rng.fork();
        for changes in 0.. {
            let disk = start.fork();
            let mut new = old.clone();
            let mut tx = open_sim(&disk, options.clone()).unwrap().write().unwrap();
            new.edit(&mut tx, &mut edits.clone());
            disk.fail_after(changes, DiskFault::PowerCut);
            let is_committed = tx.commit().is_ok();
            disk.crash(rng.u64(..));
            let found = Model::of_sound(&open_sim(&disk, Options::default()).unwrap());
            assert!(found == new || (found == old && !is_committed));
            if is_committed {
                break;
            }
        }
    });
}

#[test]
fn a_power_cut_at_any_change_of_creation_is_made_good_by_creating_again() {
    for_seeds(30, |rng| {
        for changes in 0.. {
            let disk = SimDisk::new();
            disk.fail_after(changes, DiskFault::PowerCut);
            let is_created = open_sim(&disk, small_pages()).is_ok();
            disk.crash(rng.u64(..));
            let db = open_sim(&disk, small_pages().create(!is_created)).unwrap();
            assert_eq!(Model::of_sound(&db), Model::default());
            if is_created {
                break;
            }
        }
    });
}

#[test]
fn a_failed_page_write_can_be_retried_and_a_later_failure_poisons() {
    let start = SimDisk::new();
    let db = open_sim(&start, small_pages()).unwrap();
    for round in 0..3 {
        fill(&db, 0..100 + round * 50, b"old").unwrap();
    }
    let old = Model::of_sound(&db);

    let mut poisoned = Vec::new();
    for changes in 0.. {
        let disk = start.fork();
        let db = open_sim(&disk, small_pages()).unwrap();
        disk.fail_after(changes, DiskFault::Error(ErrorKind::StorageFull));
        if fill(&db, 50..900, b"new").is_ok() {
            break;
        }
        assert!(Model::of_sound(&db) == old);
        let retry = fill(&db, 50..900, b"new");
        poisoned.push(matches!(retry, Err(Error::Poisoned { .. })));
        assert_eq!(Model::of_sound(&db) == old, retry.is_err());
    }
    // Page writes, then the sync, the meta and its sync.
    assert!(poisoned.ends_with(&[false, true, true, true]) && poisoned.is_sorted(), "{poisoned:?}");
}

#[test]
fn a_killed_writers_unsynced_commit_is_made_durable_before_it_is_built_on() {
    let disk = SimDisk::new();
    let db = open_sim(&disk, small_pages()).unwrap();
    fill(&db, 0..100, b"old").unwrap();
    let killed = disk.fork();
    fill(&db, 0..100, b"new").unwrap();
    killed.open(DB.as_ref(), Access::Write).unwrap().write_all_at(&bytes_on(&disk), 0).unwrap();

    drop(open_sim(&killed, Options::default()).unwrap());
    killed.crash_losing_everything_unsynced();
    assert!(Model::of_sound(&open_sim(&killed, Options::default()).unwrap()) == Model::of_sound(&db));
}

#[test]
fn a_meta_whose_sync_has_failed_is_written_again_before_it_is_built_on() {
    let start = SimDisk::new();
    fill(&open_sim(&start, small_pages()).unwrap(), 0..100, b"old").unwrap();
    let trial = start.fork();
    let db = open_sim(&trial, small_pages()).unwrap();
    let before = trial.changes();
    fill(&db, 0..100, b"new").unwrap();
    let last_sync = trial.changes() - before - 1;

    for changes in 0.. {
        let disk = start.fork();
        let db = open_sim(&disk, small_pages()).unwrap();
        disk.fail_after(last_sync, DiskFault::Error(ErrorKind::Other));
        fill(&db, 0..100, b"new").unwrap_err();
        drop(db);
        let db = open_sim(&disk, small_pages()).unwrap();
        let shown = Model::of_sound(&db);
        disk.fail_after(changes, DiskFault::PowerCut);
        if fill(&db, 0..100, b"end").is_ok() {
            break;
        }
        disk.crash_losing_everything_unsynced();
        let found = Model::of_sound(&open_sim(&disk, Options::default()).unwrap());
        assert!(found == shown || found == Model::of_sound(&open_sim(&start.fork(), small_pages()).unwrap()));
    }
}
