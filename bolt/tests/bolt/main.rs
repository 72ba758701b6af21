//! The library through its public API, as one test program.

mod api;
mod checksums;
mod checksums_file;
mod checksums_unreadable;
mod crashes;
mod damage;
mod model;
mod random;
mod space;

use std::ops::Range;
use std::path::Path;

use retcd_bolt::{ChecksumOrigin, Db, Options, ReadTx, Result};
use retcd_disk::{Access, Disk, SimDisk};

const DB: &str = "/db";
const PAGE: usize = 1024;

fn open_sim(disk: &SimDisk, options: Options) -> Result<Db> {
    Db::open_on(disk, Path::new(DB), options)
}

fn small_pages() -> Options {
    Options::default().create(true).page_size(PAGE as u32)
}

fn new_db() -> Db {
    open_sim(&SimDisk::new(), small_pages()).unwrap()
}

/// Commits a value under each number in the bucket `b`.
fn fill(db: &Db, numbers: Range<u32>, value: &[u8]) -> Result<()> {
    let mut tx = db.write()?;
    let mut bucket = tx.create_bucket_if_missing(b"b")?;
    for number in numbers {
        bucket.put(&number.to_be_bytes(), value)?;
    }
    tx.commit()
}

/// The values in the bucket `b`.
fn values(tx: &ReadTx) -> Result<Vec<Vec<u8>>> {
    let mut values = Vec::new();
    for entry in tx.bucket(b"b")?.unwrap().iter() {
        values.push(entry?.value.to_vec());
    }
    Ok(values)
}

/// The values in the bucket `b` of a file that must be sound.
fn values_in(bytes: &[u8]) -> Vec<Vec<u8>> {
    values(&open_sim(&disk_holding(bytes), Options::default()).unwrap().read()).unwrap()
}

/// Where in the file the bucket `b` has the key for `number`.
fn offset_of(db: &Db, number: u32) -> u64 {
    db.read().bucket(b"b").unwrap().unwrap().locate(&number.to_be_bytes()).unwrap().unwrap()
}

fn origin(db: &Db) -> ChecksumOrigin {
    db.read().checksums().unwrap().origin()
}

/// A hot copy, read in pieces of this size.
fn copy_of(tx: &ReadTx, piece_bytes: usize) -> Result<Vec<u8>> {
    let mut copy = vec![0xff; tx.size_bytes() as usize];
    for (number, piece) in copy.chunks_mut(piece_bytes).enumerate() {
        assert_eq!(tx.read_copy_at(piece, (number * piece_bytes) as u64)?, piece.len());
    }
    Ok(copy)
}

fn bytes_on(disk: &SimDisk) -> Vec<u8> {
    disk.open(DB.as_ref(), Access::Read).unwrap().read_all(u64::MAX).unwrap()
}

fn disk_holding(bytes: &[u8]) -> SimDisk {
    let disk = SimDisk::new();
    disk.open(DB.as_ref(), Access::Create).unwrap().write_all_at(bytes, 0).unwrap();
    disk
}
