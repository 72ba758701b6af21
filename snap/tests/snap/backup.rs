//! Making backups, and verifying whole, cut and damaged ones.

use retcd_bolt::{Db, Options};
use retcd_disk::{OsDisk, SimDisk};
use retcd_snap::{Backup, Error, Result, Trailer, verify_backup};
use retcd_testkit::{FIXTURES, Fixture, for_seeds};

use crate::put;

fn verify(bytes: &[u8]) -> Result<Trailer> {
    let disk = SimDisk::new();
    put(&disk, "/backup", bytes);
    verify_backup(&disk, "/backup".as_ref())
}

fn write(db: &Db, value: u8) {
    let mut tx = db.write().unwrap();
    tx.create_bucket_if_missing(b"b").unwrap().put(b"k", &[value; 5000]).unwrap();
    tx.commit().unwrap();
}

fn sample_db() -> Db {
    let db = Db::open_on(&SimDisk::new(), "/db".as_ref(), Options::default().create(true)).unwrap();
    write(&db, 1);
    db
}

pub fn sample() -> Vec<u8> {
    let mut backup = Backup::new(sample_db().read());
    std::iter::from_fn(|| backup.next_chunk(usize::MAX).unwrap()).collect::<Vec<_>>().concat()
}

#[test]
fn real_backups_verify_and_are_reproduced_exactly() {
    for name in FIXTURES {
        let fixture = Fixture::unpack(name);
        assert_eq!(verify_backup(&OsDisk, &fixture.backup()).unwrap(), Trailer::Verified);
        assert_eq!(verify_backup(&OsDisk, &fixture.db()).unwrap(), Trailer::Absent);

        let db = Db::open(fixture.backup(), Options::default().read_only(true)).unwrap();
        let mut backup = Backup::new(db.read());
        let chunks: Vec<_> = std::iter::from_fn(|| backup.next_chunk(3000).unwrap()).collect();
        let real = std::fs::read(fixture.backup()).unwrap();
        assert!(chunks.concat() == real, "{name}");
        assert_eq!((chunks.last().unwrap().len(), backup.total_bytes()), (32, real.len() as u64 - 32));
    }
}

#[test]
fn a_backup_holds_its_own_commit_whatever_is_written_meanwhile() {
    let db = sample_db();
    let mut backup = Backup::new(db.read());
    let mut bytes = Vec::new();
    while let Some(chunk) = backup.next_chunk(1000).unwrap() {
        bytes.extend(chunk);
        write(&db, 2);
    }
    assert_eq!(verify(&bytes).unwrap(), Trailer::Verified);

    let disk = SimDisk::new();
    put(&disk, "/backup", &bytes);
    let tx = Db::open_on(&disk, "/backup".as_ref(), Options::default()).unwrap().read();
    assert_eq!(tx.bucket(b"b").unwrap().unwrap().get(b"k").unwrap(), Some(&[1; 5000][..]));
}

#[test]
fn a_cut_backup_is_called_cut() {
    let whole = sample();
    let db_len = whole.len() - 32;
    for len in [100, 4096, 8192 + 32, db_len - 512 + 32, db_len - 1, db_len + 1, db_len + 31] {
        let found = verify(&whole[..len]);
        assert!(matches!(found, Err(Error::Cut { size, .. }) if size == len as u64), "{len}: {found:?}");
    }
    assert_eq!(verify(&whole[..db_len]).unwrap(), Trailer::Absent);
    assert!(matches!(verify(&[]), Err(Error::Db(_))));
    assert!(matches!(verify(&[&whole[..], b"\n"].concat()), Err(Error::Corrupt { .. })));
}

#[test]
fn any_flipped_bit_is_a_wrong_hash() {
    let whole = sample();
    for_seeds(60, |rng| {
        let mut bytes = whole.clone();
        let end = if rng.bool() { 80 } else { bytes.len() };
        bytes[rng.usize(..end)] ^= 1 << rng.u8(..8);
        assert!(matches!(verify(&bytes), Err(Error::WrongHash { .. })));
    });
}

#[test]
fn archives_are_named() {
    for (start, format) in [(&b"PK\x03\x04\x14\0"[..], "zip"), (b"\x1f\x8b\x08\0", "gzip")] {
        let message = verify(start).unwrap_err().to_string();
        assert_eq!(message, format!("/backup is a {format} archive, not a backup; unpack it first"));
    }
}
