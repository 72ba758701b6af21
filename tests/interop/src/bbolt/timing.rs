//! Times both libraries on the same work, with syncs on.
//!
//! Keys take 17 bytes, like etcd's, and values 256. A commit holds 10,000 keys.

use std::path::Path;
use std::time::Instant;

use retcd_bolt::{Bucket, BucketMut, Db, Options, Result};

use super::{Library, go_driver, output_lines};

pub const WORKLOADS: [&str; 5] =
    ["ascending insert", "random insert", "random get", "scan", "delete 9 in 10"];
/// Random inserts are slow, so there are this many times fewer.
const RANDOM_DIVISOR: u64 = 5;
const BATCH_KEYS: u64 = 10_000;
const VALUE: [u8; 256] = [0; 256];
const SCANS: u64 = 10;

impl Library {
    /// The nanoseconds for one key in each of the [`WORKLOADS`].
    pub fn time(self, empty_dir: &Path, keys: u64) -> Vec<f64> {
        match self {
            Library::Rust => round(empty_dir, keys).unwrap(),
            Library::Go => {
                let lines = output_lines(go_driver().arg("bench").arg(empty_dir).arg(keys.to_string()));
                lines.iter().map(|line| line.parse().unwrap()).collect()
            }
        }
    }
}

fn round(dir: &Path, keys: u64) -> Result<Vec<f64>> {
    let open = |file| Db::open(dir.join(file), Options::default().create(true).store_freelist(false));
    let ordered = open("ordered")?;
    let random = open("random")?;
    let delete_most = |bucket: &mut BucketMut, n| match n % 10 {
        0 => Ok(()),
        _ => bucket.delete(&key(n)).map(drop),
    };
    Ok(vec![
        write(&ordered, keys, 0.9, |bucket, n| bucket.put(&key(n), &VALUE))?,
        write(&random, keys / RANDOM_DIVISOR, 0.5, |bucket, n| bucket.put(&key(scatter(n)), &VALUE))?,
        read(&ordered, keys, |bucket| {
            (0..keys).map(|n| Ok(bucket.get(&key(scatter(n) % keys))?.map_or(0, <[u8]>::len))).sum()
        })?,
        read(&ordered, keys * SCANS, |bucket| {
            (0..SCANS).map(|_| bucket.iter().map(|entry| Ok(entry?.value.len())).sum::<Result<usize>>()).sum()
        })?,
        write(&ordered, keys, 0.9, delete_most)?,
    ])
}

fn write(
    db: &Db,
    count: u64,
    fill_percent: f64,
    change: impl Fn(&mut BucketMut, u64) -> Result<()>,
) -> Result<f64> {
    let start = Instant::now();
    for first in (0..count).step_by(BATCH_KEYS as usize) {
        let mut tx = db.write()?;
        let mut bucket = tx.create_bucket_if_missing(b"key")?;
        bucket.set_fill_percent(fill_percent);
        for n in first..count.min(first + BATCH_KEYS) {
            change(&mut bucket, n)?;
        }
        tx.commit()?;
    }
    Ok(start.elapsed().as_nanos() as f64 / count as f64)
}

/// `value_bytes` adds up the lengths of the `count` values that it reads.
fn read(db: &Db, count: u64, value_bytes: impl Fn(Bucket) -> Result<usize>) -> Result<f64> {
    let tx = db.read();
    let start = Instant::now();
    assert_eq!(value_bytes(tx.bucket(b"key")?.expect("it was written"))?, count as usize * VALUE.len());
    Ok(start.elapsed().as_nanos() as f64 / count as f64)
}

fn key(n: u64) -> [u8; 17] {
    let mut key = [0; 17];
    key[..8].copy_from_slice(&n.to_be_bytes());
    key
}

fn scatter(n: u64) -> u64 {
    n.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 8
}
