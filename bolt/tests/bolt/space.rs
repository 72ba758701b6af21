//! How pages are filled, reused and written.

use crate::*;

fn pages(db: &Db) -> u64 {
    db.size().total_bytes / PAGE as u64
}

#[test]
fn rewriting_the_same_keys_stops_growing_the_file() {
    let db = new_db();
    fill(&db, 0..1000, &[0; 50]).unwrap();
    let once = pages(&db);
    for round in 1..20 {
        fill(&db, 0..1000, &[round; 50]).unwrap();
    }
    assert!(pages(&db) <= once * 2 + 4);
}

#[test]
fn a_long_reader_pins_only_the_pages_that_it_can_see() {
    let db = new_db();
    fill(&db, 0..1000, &[0; 50]).unwrap();
    let once = pages(&db);
    let reader = db.read();
    for round in 1..20 {
        fill(&db, 0..1000, &[round; 50]).unwrap();
    }
    assert!(pages(&db) <= once * 3 + 8);
    assert!(reader.bucket(b"b").unwrap().unwrap().iter().all(|entry| entry.unwrap().value == [0; 50]));
}

#[test]
fn deleting_nearly_everything_gives_nearly_everything_back() {
    let db = open_sim(&SimDisk::new(), small_pages().store_freelist(false)).unwrap();
    fill(&db, 0..5000, &[0; 50]).unwrap();
    let mut tx = db.write().unwrap();
    let mut bucket = tx.bucket(b"b").unwrap().unwrap();
    for number in (0..5000u32).filter(|number| number % 2000 != 0) {
        assert!(bucket.delete(&number.to_be_bytes()).unwrap());
    }
    tx.commit().unwrap();
    // The two metas, and the root with the bucket inline.
    assert_eq!(db.size().in_use_bytes, 3 * PAGE as u64);
}

#[test]
fn appended_keys_fill_their_leaves_and_take_few_writes() {
    let disk = SimDisk::new();
    let db = open_sim(&disk, Options::default().create(true).store_freelist(false)).unwrap();
    for batch in 0..3u64 {
        let mut tx = db.write().unwrap();
        let changes = disk.changes();
        let mut bucket = tx.create_bucket_if_missing(b"b").unwrap();
        bucket.set_fill_percent(1.0);
        for key in batch * 5000..batch * 5000 + 5000 {
            bucket.put(&key.to_be_bytes(), &[0; 100]).unwrap();
        }
        tx.commit().unwrap();
        assert!(disk.changes() - changes <= 10);
    }
    let stats = db.read().bucket(b"b").unwrap().unwrap().stats().unwrap();
    assert!(stats.used_bytes * 100 >= stats.allocated_bytes * 95, "{stats:?}");
}

#[test]
fn opening_a_bucket_or_missing_a_delete_rewrites_no_page() {
    let disk = SimDisk::new();
    let db = open_sim(&disk, small_pages().store_freelist(false)).unwrap();
    fill(&db, 0..1000, b"").unwrap();
    let before = bytes_on(&disk);
    let mut tx = db.write().unwrap();
    assert!(!tx.bucket(b"b").unwrap().unwrap().delete(b"missing").unwrap());
    tx.commit().unwrap();
    assert!(bytes_on(&disk)[2 * PAGE..] == before[2 * PAGE..]);
}
