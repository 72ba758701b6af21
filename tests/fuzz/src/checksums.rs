//! A target for the file that holds a db's page checksums.

use std::sync::{Arc, LazyLock};

use retcd_bolt::{ChecksumFile, ChecksumOrigin, Checksums, Db, Error, Options};
use retcd_disk::{Access, Disk, SimDisk};

use crate::FuzzTarget;

const DB: &str = "/db";
const CHECKSUMS: &str = "/checksums";
const HEADER_BYTES: usize = 12;

pub const PAGE_CHECKSUMS: FuzzTarget =
    FuzzTarget { name: "page-checksums", samples: || vec![sample_file()], accepts: use_file };

/// A closed db with its checksum file.
static SAMPLE: LazyLock<SimDisk> = LazyLock::new(|| sample_disk().expect("a sound disk"));

fn open(disk: &SimDisk) -> retcd_bolt::Result<Db> {
    let checksums = Checksums::File(ChecksumFile::on(Arc::new(disk.clone()), CHECKSUMS));
    Db::open_on(disk, DB.as_ref(), Options::default().create(true).page_size(1024).checksums(checksums))
}

fn commit(db: &Db, number: u8) -> retcd_bolt::Result<()> {
    let mut tx = db.write()?;
    tx.create_bucket_if_missing(b"key")?.put(&[number], &[number; 600])?;
    tx.commit()
}

fn sample_disk() -> retcd_bolt::Result<SimDisk> {
    let disk = SimDisk::new();
    let db = open(&disk)?;
    for number in 0..3 {
        commit(&db, number)?;
    }
    Ok(disk)
}

fn sample_file() -> Vec<u8> {
    let file = SAMPLE.open(CHECKSUMS.as_ref(), Access::Read);
    file.and_then(|file| file.read_all(u64::MAX)).expect("a sound disk")
}

/// Tries the bytes as they are, and with right CRCs. Then they may well make the db look damaged, but a db
/// that opens must be usable.
fn use_file(bytes: &[u8]) -> bool {
    let repaired = with_right_crcs(bytes);
    let [origin, _] = [bytes, repaired.as_slice()].map(|bytes| {
        let disk = SAMPLE.fork();
        let file = disk.open(CHECKSUMS.as_ref(), Access::Write).expect("a sound disk");
        file.set_size(0).and_then(|()| file.write_all_at(bytes, 0)).expect("a sound disk");
        let db = match open(&disk) {
            Err(Error::Corrupt { .. }) => return None,
            opened => opened.expect("only damage stops an open"),
        };
        let origin = db.read().checksums().expect("the db is writable").origin();
        commit(&db, 9).expect("what has opened takes a commit");
        drop(db);
        let reopened = open(&disk).expect("what was committed opens again");
        assert_eq!(reopened.read().checksums().expect("the db is writable").origin(), ChecksumOrigin::Loaded);
        Some(origin)
    });
    origin == Some(ChecksumOrigin::Loaded)
}

/// Gives each record the CRC that it should have. Random mutations would never produce those.
fn with_right_crcs(bytes: &[u8]) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    let mut rest = bytes.get_mut(HEADER_BYTES..).unwrap_or_default();
    let mut crc = 0;
    while let Some(&len) = rest.first_chunk::<8>() {
        let covered_bytes = (u64::from_ne_bytes(len) as usize).saturating_add(8);
        if covered_bytes.saturating_add(4) > rest.len() {
            break;
        }
        let (record, after) = rest.split_at_mut(covered_bytes + 4);
        crc ^= crc32c::crc32c(&record[..covered_bytes]);
        record[covered_bytes..].copy_from_slice(&u32::to_ne_bytes(crc));
        rest = after;
    }
    bytes
}
