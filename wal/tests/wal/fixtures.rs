//! Logs written by real etcd.

use prost::Message;
use retcd_disk::OsDisk;
use retcd_testkit::{FIXTURES, Fixture};
use retcd_wal::{RecordContent, SegmentReader, encode_frame};

use crate::*;

#[test]
fn real_logs_are_read_written_again_to_the_same_bytes_and_continued() {
    for name in FIXTURES {
        let fixture = Fixture::unpack(name);
        let path = fixture.wal_dir().join("0000000000000000-0000000000000000.wal");
        let (frames, real) = read(&path);

        let mut encoded = Vec::new();
        for frame in &frames {
            encode_frame(&frame.record, &mut encoded);
        }
        assert!(encoded == real, "{name}");
        assert!(written_by_us(&frames) == real, "{name}");
        assert_continues(&fixture.wal_dir());
    }
}

/// The frames of a segment, and the bytes that they take.
fn read(path: &Path) -> (Vec<retcd_wal::Frame>, Vec<u8>) {
    let mut reader = SegmentReader::open(&OsDisk, path).unwrap();
    let frames = reader.by_ref().map(Result::unwrap).collect();
    let mut bytes = vec![0; reader.offset() as usize];
    OsDisk.open(path, Access::Read).unwrap().read_exact_at(&mut bytes, 0).unwrap();
    (frames, bytes)
}

/// The same content, decoded and put through our own writer.
fn written_by_us(frames: &[retcd_wal::Frame]) -> Vec<u8> {
    let disk = SimDisk::new();
    let metadata = Metadata::decode(frames[1].record.data()).unwrap();
    let mut wal =
        Wal::create(Arc::new(disk.clone()), DIR.as_ref(), metadata, &[], None, WalOptions::default())
            .unwrap();
    for frame in &frames[3..] {
        match frame.decode().unwrap() {
            RecordContent::Entry(entry) => wal.append(&[entry], None).unwrap(),
            RecordContent::HardState(state) => wal.append(&[], Some(&state)).unwrap(),
            RecordContent::Snapshot(snapshot) => wal.append_snapshot(&snapshot).unwrap(),
            other => panic!("{other:?} in mid-segment"),
        }
    }
    wal.sync().unwrap();
    let (path, end) = wal.log().end_position();
    let mut bytes = vec![0; end as usize];
    writable(&disk, &path).read_exact_at(&mut bytes, 0).unwrap();
    bytes
}

fn assert_continues(dir: &Path) {
    let scan = Scan::read_locked(Arc::new(OsDisk), dir).unwrap();
    assert_eq!(scan.torn_tail(), None);
    assert!(scan.snapshots().len() > 1);
    let log = scan.log_after(scan.snapshots().last().unwrap()).unwrap();
    let next = entry(log.last_index().0 + 1, scan.hard_state().term(), 10);
    let mut wal = scan.resume(log, WalOptions::default()).unwrap();
    wal.append(std::slice::from_ref(&next), None).unwrap();
    wal.sync().unwrap();

    let whole = all(&Scan::read(Arc::new(OsDisk), dir).unwrap().log_after(&snapshot(0, 0)).unwrap());
    assert_eq!((whole.len() as u64, whole.last()), (next.index(), Some(&next)));
}
