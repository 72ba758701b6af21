//! The files of a member that heals: the backup that it receives, and the db that it keeps as evidence.

use std::path::PathBuf;
use std::sync::atomic::Ordering;

use retcd_bolt::{Checksums, Db, Options};
use retcd_disk::{Access, Disk, DiskError, DiskFault, SimDisk};
use retcd_formats::LogIndex;
use retcd_snap::{Backup, Error, Evidence, Result};
use retcd_testkit::for_seeds;

use crate::backup::sample;
use crate::dir::{dir_on, names};
use crate::put;

const TRAILER_BYTES: usize = 32;

fn receive(disk: &SimDisk, backup: &[u8]) -> Result<PathBuf> {
    let mut incoming = dir_on(disk).receive_backup()?;
    for chunk in backup.chunks(5000) {
        incoming.write(chunk)?;
    }
    incoming.finish()
}

fn read(disk: &SimDisk, path: &str) -> Vec<u8> {
    disk.open(path.as_ref(), Access::Read).unwrap().read_all(1 << 20).unwrap()
}

#[test]
fn a_backup_that_is_cut_into_any_pieces_arrives_as_an_unlocked_db() {
    let backup = sample();
    for_seeds(20, |rng| {
        let disk = SimDisk::new();
        let mut incoming = dir_on(&disk).receive_backup().unwrap();
        let mut rest = &backup[..];
        while !rest.is_empty() {
            let len = if rest.len() < 4000 || rng.bool() { rng.usize(..40) } else { rng.usize(..4000) };
            let (piece, later) = rest.split_at(len.min(rest.len()));
            incoming.write(piece).unwrap();
            rest = later;
        }
        let path = incoming.finish().unwrap();
        Db::open_on(&disk, &path, Options::default()).unwrap();

        disk.crash_losing_everything_unsynced();
        assert_eq!(names(&disk), ["db.tmp.healing"]);
        assert!(read(&disk, "/db.tmp.healing") == backup[..backup.len() - TRAILER_BYTES]);
    });
}

#[test]
fn a_backup_with_a_missing_or_wrong_hash_is_refused_and_leaves_nothing() {
    let backup = sample();
    let db_len = backup.len() - TRAILER_BYTES;
    let disk = SimDisk::new();
    for len in [0, 1, TRAILER_BYTES, db_len, db_len + 1, backup.len() - 1] {
        let found = receive(&disk, &backup[..len]);
        assert!(
            matches!(found, Err(Error::MissingHash { size, .. }) if size == len as u64),
            "{len}: {found:?}"
        );
    }
    assert!(matches!(receive(&disk, &backup[..4096 + TRAILER_BYTES]), Err(Error::WrongHash { .. })));
    for at in [0, 9000, db_len - 1, db_len, backup.len() - 1] {
        let mut flipped = backup.clone();
        flipped[at] ^= 1;
        assert!(matches!(receive(&disk, &flipped), Err(Error::WrongHash { .. })), "{at}");
    }
    assert!(names(&disk).is_empty());
}

#[test]
fn a_backup_leaves_the_reserve_free_and_counts_what_has_arrived() {
    let disk = SimDisk::new();
    let mut incoming = dir_on(&disk).receive_backup().unwrap();
    let arrived_bytes = incoming.arrived_bytes();
    incoming.keep_free(4096);
    incoming.write(&[0; 100]).unwrap();
    disk.fill();
    assert!(matches!(incoming.write(&[0; 50]), Err(Error::NoRoom { .. })));
    drop(incoming);
    assert_eq!(arrived_bytes.load(Ordering::Relaxed), 150);
    assert!(names(&disk).is_empty());
}

#[test]
fn one_backup_arrives_at_a_time_and_one_that_is_not_used_goes_away() {
    let disk = SimDisk::new();
    let dir = dir_on(&disk);
    let first = dir.receive_backup().unwrap();
    assert!(matches!(dir.receive_backup(), Err(Error::Disk(DiskError::Locked { .. }))));
    drop(first);
    assert!(names(&disk).is_empty());

    for _ in 0..2 {
        receive(&disk, &sample()).unwrap();
    }
    dir.discard_received_backup();
    assert!(names(&disk).is_empty());

    receive(&disk, &sample()).unwrap();
    dir.remove_leftovers().unwrap();
    assert!(names(&disk).is_empty());
}

#[test]
fn a_backup_of_a_rotten_page_fails_before_its_hash() {
    let disk = SimDisk::new();
    let options = Options::default().create(true).checksums(Checksums::InMemory);
    let db = Db::open_on(&disk, "/db".as_ref(), options).unwrap();
    let mut tx = db.write().unwrap();
    tx.create_bucket(b"b").unwrap().put(b"k", &[1; 5000]).unwrap();
    tx.commit().unwrap();
    let offset = db.read().bucket(b"b").unwrap().unwrap().locate(b"k").unwrap().unwrap();
    disk.rot("/db".as_ref(), offset + 100, &[2]);

    let mut backup = Backup::new(db.read());
    let error = std::iter::from_fn(|| backup.next_chunk(3000).transpose()).find_map(Result::err);
    assert!(matches!(error, Some(Error::Db(retcd_bolt::Error::Corrupt { .. }))), "{error:?}");
}

#[test]
fn every_diverged_db_and_the_newest_damaged_one_outlast_all_cleaning() {
    let disk = SimDisk::new();
    let dir = dir_on(&disk);
    let replaced = [
        (Evidence::Damaged, 40_u8),
        (Evidence::Diverged, 17),
        (Evidence::Damaged, 33),
        (Evidence::Diverged, 50),
    ];
    for (evidence, index) in replaced {
        put(&disk, "/db", &[index]);
        let path = dir.keep_db(evidence, LogIndex(index.into())).unwrap();
        assert_eq!(dir.keep_db(evidence, LogIndex(index.into())).unwrap(), path);
        disk.remove_file(&dir.db_path()).unwrap();
    }
    put(&disk, "/db.damaged-by-hand", b"x");
    dir.remove_leftovers().unwrap();
    dir.remove_after(LogIndex::ZERO).unwrap();
    dir.remove_received_before(LogIndex::MAX).unwrap();
    dir.purge(1, LogIndex::MAX).unwrap();

    let kept =
        ["/db.damaged-0000000000000021", "/db.diverged-0000000000000011", "/db.diverged-0000000000000032"];
    assert_eq!(dir.kept_dbs().unwrap(), kept.map(PathBuf::from));
    assert_eq!(kept.map(|path| read(&disk, path)), [vec![33], vec![17], vec![50]]);
}

#[test]
fn a_power_cut_never_loses_the_old_evidence_before_the_new_is_durable() {
    let start = SimDisk::new();
    put(&start, "/db.damaged-0000000000000001", b"older");
    put(&start, "/db", b"newer");
    for_seeds(8, |rng| {
        for changes in 0.. {
            let disk = start.fork();
            disk.fail_after(changes, DiskFault::PowerCut);
            let is_kept = dir_on(&disk).keep_db(Evidence::Damaged, LogIndex(2)).is_ok();
            disk.crash(rng.u64(..));
            assert!(!dir_on(&disk).kept_dbs().unwrap().is_empty());
            if is_kept {
                assert_eq!(read(&disk, "/db.damaged-0000000000000002"), b"newer");
                break;
            }
        }
    });
}
