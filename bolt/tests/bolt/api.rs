//! What the documentation promises, case by case.

use std::io::ErrorKind;
use std::sync::atomic::{AtomicBool, Ordering};

use retcd_bolt::{DiskError, Error, KEY_BYTES_MAX, ReadTx, WriteTx};
use retcd_disk::DiskFault;
use retcd_testkit::for_seeds;

use crate::model::Model;
use crate::*;

#[test]
fn handles_and_transactions_cross_threads() {
    fn is_shareable<T: Send + Sync + 'static>() {}
    is_shareable::<(Db, ReadTx, WriteTx)>();

    let dir = tempfile::tempdir().unwrap();
    let db = Db::open(dir.path().join("db"), small_pages()).unwrap();
    fill(&db, 0..200, &[0; 40]).unwrap();
    // Each commit adds one to every value, so a reader must find them all alike.
    let add_one = || {
        let mut tx = db.write().unwrap();
        let mut bucket = tx.bucket(b"b").unwrap().unwrap();
        let next = bucket.get(&[0; 4]).unwrap().unwrap()[0] + 1;
        for number in 0..200u32 {
            bucket.put(&number.to_be_bytes(), &[next; 40]).unwrap();
        }
        tx.commit().unwrap();
    };
    let only_value = || {
        let tx = db.read();
        let values: Vec<_> =
            tx.bucket(b"b").unwrap().unwrap().iter().map(|entry| entry.unwrap().value).collect();
        assert_eq!(values, [values[0]; 200]);
        values[0][0]
    };
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) && only_value() < 100 {
                std::thread::yield_now()
            }
        });
        let add_fifty = || {
            for _ in 0..50 {
                add_one();
            }
        };
        let writers = [scope.spawn(add_fifty), scope.spawn(add_fifty)];
        let results = writers.map(|writer| writer.join());
        is_done.store(true, Ordering::Relaxed);
        assert!(results.iter().all(|result| result.is_ok()));
    });
    assert_eq!(only_value(), 100);
}

#[test]
fn a_reader_keeps_its_map_while_the_file_outgrows_it() {
    let dir = tempfile::tempdir().unwrap();
    let db = Db::open(dir.path().join("db"), Options::default().create(true)).unwrap();
    fill(&db, 0..1, &[1; 5000]).unwrap();
    let early = db.read();
    let borrowed = early.bucket(b"b").unwrap().unwrap().get(&[0; 4]).unwrap().unwrap();

    let large = vec![2; 1 << 20];
    fill(&db, 0..70, &large).unwrap();
    assert!(db.read().bucket(b"b").unwrap().unwrap().get(&69u32.to_be_bytes()).unwrap().unwrap() == large);
    drop(db);
    assert_eq!(borrowed, [1; 5000]);
}

#[test]
fn a_writer_excludes_all_and_readers_share() {
    let disk = SimDisk::new();
    let is_locked = |options| matches!(open_sim(&disk, options), Err(Error::Disk(DiskError::Locked { .. })));
    let read_only = || Options::default().read_only(true);

    let last_transaction = open_sim(&disk, small_pages()).unwrap().read();
    assert!(is_locked(small_pages()) && is_locked(read_only()) && !is_locked(read_only().lock(false)));
    drop(last_transaction);
    let reader = open_sim(&disk, read_only()).unwrap();
    assert!(is_locked(small_pages()) && !is_locked(read_only()));
    assert!(matches!(reader.write(), Err(Error::ReadOnly { .. })));
}

#[test]
fn bad_arguments_are_refused_and_leave_the_transaction_usable() {
    assert!(matches!(open_sim(&SimDisk::new(), small_pages().page_size(1000)), Err(Error::PageSize(1000))));
    assert!(matches!(open_sim(&SimDisk::new(), Options::default()), Err(Error::Disk(_))));
    let db = new_db();
    let mut tx = db.write().unwrap();
    assert!(matches!(tx.create_bucket(b""), Err(Error::KeySize(0))));
    let mut bucket = tx.create_bucket(b"b").unwrap();
    assert!(matches!(bucket.put(b"", b"v"), Err(Error::KeySize(0))));
    assert!(matches!(bucket.put(&[1; KEY_BYTES_MAX + 1], b"v"), Err(Error::KeySize(_))));
    for byte in 0..20 {
        bucket.put(&[byte; KEY_BYTES_MAX], b"").unwrap();
    }
    assert!(matches!(tx.create_bucket(b"b"), Err(Error::BucketExists)));
    tx.commit().unwrap();
    assert_eq!(Model::of_sound(&db).items.len(), 1);
}

#[test]
fn a_huge_page_holds_no_more_elements_than_its_count_can_say() {
    let db = open_sim(&SimDisk::new(), small_pages().page_size(1 << 21)).unwrap();
    fill(&db, 0..70_000, b"").unwrap();
    let stats = db.read().bucket(b"b").unwrap().unwrap().stats().unwrap();
    assert_eq!((stats.keys, stats.leaf_pages), (70_000, 2));
}

#[test]
fn a_token_enters_an_inline_or_paged_bucket_again() {
    for count in [1, 500] {
        let db = new_db();
        fill(&db, 0..count, b"value").unwrap();
        let tx = db.read();
        let token = tx.bucket(b"b").unwrap().unwrap().root_token();
        assert_eq!(tx.bucket_at(token).stats().unwrap().inline_buckets, u64::from(count == 1));
        assert_eq!(tx.bucket_at(token).get(&[0; 4]).unwrap(), Some(&b"value"[..]));
    }
}

#[test]
#[should_panic(expected = "another transaction")]
fn a_token_does_not_outlive_its_commit() {
    let db = new_db();
    let token = db.read().root().root_token();
    fill(&db, 0..1, b"").unwrap();
    db.read().bucket_at(token);
}

#[test]
fn locate_gives_the_offset_of_the_key_in_the_file() {
    for count in [3, 500] {
        let disk = SimDisk::new();
        let db = open_sim(&disk, small_pages()).unwrap();
        fill(&db, 0..count, b"value").unwrap();
        let tx = db.read();
        let bucket = tx.bucket(b"b").unwrap().unwrap();
        let offset = bucket.locate(&[0, 0, 0, 2]).unwrap().unwrap();
        assert!(bytes_on(&disk)[offset as usize..].starts_with(b"\0\0\0\x02value"));
        assert_eq!(bucket.locate(b"missing").unwrap(), None);
    }
}

#[test]
fn split_keys_cut_a_bucket_evenly() {
    for count in [0, 3, 100, 20_000] {
        let db = new_db();
        fill(&db, 0..count, b"value").unwrap();
        let tx = db.read();
        for parts in [0, 1, 2, 7] {
            let cuts = tx.bucket(b"b").unwrap().unwrap().split_keys(parts as usize).unwrap();
            assert_eq!(cuts.len() as u32, count.min(parts).saturating_sub(1));
            for (cut, number) in cuts.iter().zip(1..) {
                let ideal = count * number / count.min(parts);
                assert!(
                    u32::from_be_bytes(cut[..].try_into().unwrap()).abs_diff(ideal) <= count / parts / 10 + 1
                );
            }
        }
    }
}

#[test]
fn iterators_and_for_each_agree() {
    let db = new_db();
    fill(&db, 0..1000, b"value").unwrap();
    let tx = db.read();
    let bucket = tx.bucket(b"b").unwrap().unwrap();
    for from in [0, 1, 499, 999, 1000u32] {
        assert_eq!(bucket.iter_from(&from.to_be_bytes()).count() as u32, 1000 - from);
    }
    let mut iter = bucket.iter();
    let compare = |entry: retcd_bolt::Entry| iter.next().unwrap().map(|expected| assert_eq!(entry, expected));
    bucket.for_each(compare).unwrap();
    assert!(iter.next().is_none());
}

#[test]
fn copies_and_compactions_hold_the_same_data() {
    for_seeds(4, |rng| {
        let db = new_db();
        let mut model = Model::default();
        for _ in 0..20 {
            let mut tx = db.write().unwrap();
            model.edit(&mut tx, rng);
            tx.commit().unwrap();
        }
        let tx = db.read();
        fill(&db, 1..300, b"later").unwrap();

        let mut copy = vec![0; tx.size_bytes() as usize];
        let piece_bytes = rng.usize(1..3000);
        for (number, piece) in copy.chunks_mut(piece_bytes).enumerate() {
            assert_eq!(tx.read_copy_at(piece, (number * piece_bytes) as u64).unwrap(), piece.len());
        }
        assert_eq!(tx.read_copy_at(&mut [0], u64::MAX).unwrap(), 0);
        assert!(Model::of_sound(&open_sim(&disk_holding(&copy), Options::default()).unwrap()) == model);

        let compacted = open_sim(&SimDisk::new(), small_pages().page_size(4096)).unwrap();
        tx.compact_into(&compacted, 0.9).unwrap();
        assert!(Model::of_sound(&compacted) == model);
    });
}

#[test]
fn a_large_compaction_is_committed_in_parts() {
    let db = new_db();
    let compacted = new_db();
    fill(&db, 0..400, &[7; 50_000]).unwrap();
    db.read().compact_into(&compacted, 1.0).unwrap();
    assert_eq!(compacted.read().id(), 3);
    assert!(Model::of_sound(&compacted) == Model::of_sound(&db));
}

#[test]
fn a_reader_without_a_lock_outlasts_a_writer_that_appends() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("db");
    let value = [7; 1000];
    let db = Db::open(&path, Options::default().create(true)).unwrap();
    let append = |keys: std::ops::Range<u32>| {
        let mut tx = db.write().unwrap();
        tx.create_bucket_if_missing(b"meta").unwrap().put(b"end", &keys.end.to_be_bytes()).unwrap();
        let mut log = tx.create_bucket_if_missing(b"log").unwrap();
        for key in keys {
            log.put(&key.to_be_bytes(), &value).unwrap();
        }
        tx.commit().unwrap();
    };
    append(0..5000);
    let reader = Db::open(&path, Options::default().read_only(true).lock(false)).unwrap().read();
    for key in 5000..5010 {
        append(key..key + 1);
    }

    let end = reader.bucket(b"meta").unwrap().unwrap().get(b"end").unwrap();
    assert_eq!(end, Some(&5000u32.to_be_bytes()[..]));
    assert_eq!(reader.bucket(b"log").unwrap().unwrap().stats().unwrap().keys, 5000);
}

#[test]
fn every_error_names_the_path_that_was_last_set() {
    let disk = SimDisk::new();
    let db = open_sim(&disk, small_pages()).unwrap();
    fill(&db, 0..100, &[1; 30]).unwrap();
    let leaf = offset_of(&db, 0) / PAGE as u64;
    disk.rot(DB.as_ref(), leaf * PAGE as u64, &[0; PAGE]);
    let earlier_tx = db.read();
    for path in ["/between", "/last"] {
        disk.rename(db.path(), path.as_ref()).unwrap();
        db.set_path(path);
    }
    assert_eq!(db.path(), Path::new("/last"));

    let damage = values(&earlier_tx).unwrap_err();
    assert!(matches!(damage, Error::Corrupt { .. }));
    // Each attempt gets one change further. Once a sync has failed, the rest are refused.
    let mut errors = vec![damage];
    for changes in 0..20 {
        disk.fail_after(changes, DiskFault::Error(ErrorKind::Other));
        errors.push(fill(&db, 99..100, &[2; 30]).unwrap_err());
    }
    assert!(matches!(errors[1], Error::Disk(_)));
    assert!(matches!(errors[20], Error::Poisoned { .. }));
    for error in errors {
        assert!(error.to_string().contains("/last"), "{error}");
    }
}
