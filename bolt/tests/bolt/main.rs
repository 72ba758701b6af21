//! The library through its public API, as one test program.

mod api;
mod crashes;
mod damage;
mod model;
mod random;
mod space;

use std::ops::Range;
use std::path::Path;

use retcd_bolt::{Db, Options, Result};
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

fn bytes_on(disk: &SimDisk) -> Vec<u8> {
    disk.open(DB.as_ref(), Access::Read).unwrap().read_all(u64::MAX).unwrap()
}

fn disk_holding(bytes: &[u8]) -> SimDisk {
    let disk = SimDisk::new();
    disk.open(DB.as_ref(), Access::Create).unwrap().write_all_at(bytes, 0).unwrap();
    disk
}
