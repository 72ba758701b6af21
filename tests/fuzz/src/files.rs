//! Targets for what is read from a disk: the db's pages, the WAL's frames, `.snap` files and the v2 store.

use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use prost::Message;
use retcd_bolt::{Bucket, DamagedDb, Db, Options};
use retcd_disk::{Access, Disk, SimDisk};
use retcd_formats::{LogIndex, Member, MemberId, Membership, raftpb, v2store, walpb};
use retcd_snap::{decode_snap, encode_snap};
use retcd_wal::{DamagedLog, Scan, SegmentReader, Wal};

use crate::FuzzTarget;

const DB: &str = "/db";
const SEGMENT: &str = "/0000000000000000-0000000000000000.wal";
const CRC_RECORD: u8 = 4;
const PAGE_BYTES: usize = 1024;
const FREELIST_PAGE: [u8; 2] = 0x10u16.to_ne_bytes();

pub const PAGES: FuzzTarget = FuzzTarget {
    name: "pages",
    samples: || sample_db().map(|db| vec![with_leaks(db.clone()), db]).expect("a sound disk"),
    accepts: |bytes| use_db(bytes).is_ok(),
};
pub const FRAMES: FuzzTarget = FuzzTarget {
    name: "frames",
    samples: sample_logs,
    accepts: |bytes| use_log(bytes) | use_log(&chained(bytes)),
};
pub const SNAP: FuzzTarget = FuzzTarget {
    name: "snap",
    samples: || vec![encode_snap(&sample_snapshot()), sample_snapshot().encode_to_vec()],
    accepts: use_snap,
};
pub const V2_STORE: FuzzTarget =
    FuzzTarget { name: "v2-store", samples: || vec![sample_store().into()], accepts: use_store };

fn disk_with(path: &str, bytes: &[u8]) -> SimDisk {
    let disk = SimDisk::new();
    disk.open(path.as_ref(), Access::Create)
        .and_then(|file| file.write_all_at(bytes, 0))
        .expect("a sound disk");
    disk
}

fn sample_db() -> retcd_bolt::Result<Vec<u8>> {
    let disk = SimDisk::new();
    let db = Db::open_on(&disk, DB.as_ref(), Options::default().create(true).page_size(PAGE_BYTES as u32))?;
    let mut tx = db.write()?;
    let mut keys = tx.create_bucket(b"key")?;
    for n in 0..40u8 {
        let value_bytes = if n == 7 { 1500 } else { 40 };
        keys.put(&[n; 8], &vec![n; value_bytes])?;
    }
    keys.create_bucket(b"inline")?.put(b"k", b"v")?;
    tx.commit()?;
    Ok(disk.open(DB.as_ref(), Access::Read)?.read_all(u64::MAX)?)
}

/// Empties the freelist, whose pages then belong to nobody.
fn with_leaks(mut db: Vec<u8>) -> Vec<u8> {
    let freelists = db.chunks_exact_mut(PAGE_BYTES).filter(|page| page[8..10] == FREELIST_PAGE);
    for page in freelists {
        page[10..12].fill(0);
    }
    db
}

fn use_db(bytes: &[u8]) -> retcd_bolt::Result<()> {
    let disk = disk_with(DB, bytes);
    for (tx, _) in DamagedDb::open(&disk, DB.as_ref())?.commits().into_iter().flatten() {
        // Errors are expected here. Only a panic is a failure.
        _ = tx.check();
        _ = tx.free_pages();
        _ = tx.root().stats();
        _ = read(&tx.root(), 0);
        for id in 0..tx.pages_present() {
            if let Ok(page) = tx.page(id) {
                _ = page.content();
            }
        }
    }
    // What opens for writing is sound but for leaked pages, and a commit must add nothing to those.
    let db = Db::open_on(&disk, DB.as_ref(), Options::default())?;
    let mut leaks = db.read().check();
    leaks.retain(|problem| problem.what.contains("neither reachable nor free"));
    let mut tx = db.write()?;
    let mut keys = tx.create_bucket_if_missing(b"key")?;
    for n in 0..30 {
        _ = keys.delete(&[n; 8]);
    }
    keys.put(b"new", &[0; 2000])?;
    tx.commit()?;
    assert_eq!(db.read().check(), leaks);
    Ok(())
}

/// Reads a bucket in several ways, and does the same for the buckets in it.
fn read(bucket: &Bucket, depth: usize) -> retcd_bolt::Result<()> {
    _ = bucket.salvage(|_| Ok::<_, retcd_bolt::Error>(()));
    _ = bucket.cursor().last();
    _ = bucket.split_keys(3);
    for entry in bucket.iter() {
        let entry = entry?;
        if !entry.is_bucket {
            bucket.get(entry.key)?;
        } else if let Some(nested) = bucket.bucket(entry.key)?.filter(|_| depth < 2) {
            read(&nested, depth + 1)?;
        }
    }
    Ok(())
}

/// A segment, and the same in the form that [`chained`] takes.
fn sample_logs() -> Vec<Vec<u8>> {
    let disk = SimDisk::new();
    let options = retcd_wal::WalOptions { segment_bytes: 1024 };
    let entry =
        |index| raftpb::Entry { index: Some(index), term: Some(2), data: Some("data".into()), r#type: None };
    let state = raftpb::HardState { term: Some(2), vote: Some(1), commit: Some(2) };
    Wal::create(
        Arc::new(disk.clone()),
        "/".as_ref(),
        Default::default(),
        &[1, 2, 3].map(entry),
        Some(&state),
        options,
    )
    .expect("a sound disk");
    let records =
        SegmentReader::open(&disk, SEGMENT.as_ref()).expect("a segment").flatten().flat_map(|frame| {
            let data = frame.record.data();
            [&[frame.record.r#type() as u8, data.len() as u8], data].concat()
        });
    let segment = disk.open(SEGMENT.as_ref(), Access::Read).and_then(|file| file.read_all(u64::MAX));
    vec![segment.expect("a segment"), records.collect()]
}

/// Turns records, each a type, a length and data, into frames with correct CRCs. Random mutations would never
/// produce those.
fn chained(mut bytes: &[u8]) -> Vec<u8> {
    let mut frames = Vec::new();
    let mut crc = 0;
    while let [kind, len, rest @ ..] = bytes {
        let data;
        (data, bytes) = rest.split_at(rest.len().min((*len).into()));
        let data = (*kind != CRC_RECORD).then(|| Bytes::copy_from_slice(data));
        crc = crc32c::crc32c_append(crc, data.as_deref().unwrap_or_default());
        retcd_wal::encode_frame(
            &walpb::Record { r#type: Some((*kind).into()), crc: Some(crc), data },
            &mut frames,
        );
    }
    frames
}

fn use_log(bytes: &[u8]) -> bool {
    let disk = Arc::new(disk_with(SEGMENT, bytes));
    let dir = Path::new("/");
    if let Ok(damaged_log) = DamagedLog::read(disk.clone(), dir) {
        _ = damaged_log.for_each_entry(LogIndex::ZERO..LogIndex::MAX, |_| Ok::<_, retcd_wal::Error>(()));
    }
    let resume = || {
        let scan = Scan::read_locked(disk.clone(), dir)?;
        let log = scan.log_after(&scan.snapshots().last().cloned().unwrap_or_default())?;
        let entries = log.entries(log.first_index()..log.last_index() + 1, usize::MAX)?;
        scan.resume(log, retcd_wal::WalOptions { segment_bytes: 1 << 20 })?.sync().map(|()| entries)
    };
    let Ok(entries) = resume() else { return false };
    assert_eq!(resume().expect("what was resumed opens again"), entries);
    true
}

fn sample_store() -> String {
    let member = Member {
        id: MemberId(1),
        peer_urls: vec!["http://a:1".into()],
        is_learner: true,
        ..Member::default()
    };
    v2store::encode(
        &Membership { removed: [MemberId(2)].into(), ..Membership::of([member]) },
        &Default::default(),
    )
}

fn use_store(bytes: &[u8]) -> bool {
    let Ok((membership, user_data)) = v2store::parse(bytes) else { return false };
    let (again, _) =
        v2store::parse(v2store::encode(&membership, &user_data).as_bytes()).expect("our own store");
    assert_eq!(again, membership);
    true
}

fn sample_snapshot() -> raftpb::Snapshot {
    let conf_state = Some(raftpb::ConfState { voters: vec![1], ..Default::default() });
    raftpb::Snapshot {
        data: Some("{}".into()),
        metadata: Some(raftpb::SnapshotMetadata { conf_state, index: Some(9), term: Some(2) }),
    }
}

/// The bytes are tried as a file, and as what a file holds under a right CRC.
fn use_snap(bytes: &[u8]) -> bool {
    let read = |file: &[u8]| decode_snap("a.snap".as_ref(), Bytes::copy_from_slice(file)).ok();
    let Some(snapshot) = read(bytes).or_else(|| read(&encode_snap(&raftpb::Snapshot::decode(bytes).ok()?)))
    else {
        return false;
    };
    assert_eq!(read(&encode_snap(&snapshot)), Some(snapshot));
    true
}
