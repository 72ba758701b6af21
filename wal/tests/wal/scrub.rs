//! Checking the segments of a log that is in use, and taking damaged ones out of it.

use std::io;

use retcd_disk::{DiskError, Lock};
use retcd_wal::{Error, Frame, SegmentName, SegmentReader, WrittenSegment};

use crate::*;

const LAST: u64 = 36;

/// Three segments, the last of them half full.
fn sample(disk: &SimDisk) -> Wal {
    let mut wal = create(disk, SMALL).unwrap();
    append_committed(&mut wal, 1..LAST + 1);
    assert_eq!(segment_paths(disk).len(), 3);
    wal
}

fn names(disk: &SimDisk) -> Vec<SegmentName> {
    retcd_wal::segments(disk, DIR.as_ref()).unwrap()
}

fn check(disk: &SimDisk, segment: &WrittenSegment) -> Result<()> {
    segment.check(disk.open(segment.path(), Access::Read)?)
}

fn frames(disk: &SimDisk, path: &Path) -> Vec<Frame> {
    SegmentReader::open(disk, path).unwrap().map(Result::unwrap).collect()
}

#[track_caller]
fn assert_damaged(disk: &SimDisk, segment: &WrittenSegment, words: &str) {
    let damage = check(disk, segment).unwrap_err().as_damage().unwrap();
    assert_eq!(Some(damage.segment), SegmentName::of_path(segment.path()));
    assert!(damage.what.contains(words), "{damage:?}");
}

/// Appends an entry, and records a snapshot at it.
fn append_with_snapshot(wal: &mut Wal, index: u64) {
    append_committed(wal, index..index + 1);
    wal.append_snapshot(&snapshot(index, 1)).unwrap();
    wal.sync().unwrap();
}

#[test]
fn appends_cuts_and_restarts_after_the_listing_are_no_damage() {
    let disk = SimDisk::new();
    let mut wal = create(&disk, SMALL).unwrap();
    let mut listed = wal.written_segments();
    for index in 1..50 {
        append_committed(&mut wal, index..index + 1);
        if index == 20 {
            drop(wal);
            wal = reopen(&disk, SMALL).unwrap();
        }
        listed.extend(wal.written_segments());
    }
    // This is how a write looks that has only begun.
    let (path, end) = wal.log().end_position();
    writable(&disk, &path).write_all_at(&[7; 20], end).unwrap();
    for segment in &listed {
        check(&disk, segment).unwrap();
    }
}

#[test]
fn every_flipped_bit_that_changes_a_record_is_found() {
    let disk = SimDisk::new();
    let wal = sample(&disk);
    for segment in &wal.written_segments()[1..] {
        let path = segment.path();
        let sound = frames(&disk, path);
        let (_, bytes) = disk.contents().remove(path).unwrap();
        for (offset, &byte) in bytes.iter().enumerate() {
            // The lowest bit turns a hard state into an entry, which no CRC notices.
            for mask in [1, 2 << (offset % 7)] {
                disk.rot(path, offset as u64, &[byte ^ mask]);
                match check(&disk, segment) {
                    Ok(()) => assert!(frames(&disk, path) == sound, "byte {offset}"),
                    Err(error) => assert!(error.as_damage().is_some(), "{error}"),
                }
            }
            disk.rot(path, offset as u64, &[byte]);
        }
    }
}

#[test]
fn lost_frames_and_files_and_what_follows_a_closed_segment_are_damage() {
    let whole = SimDisk::new();
    let segments = sample(&whole).written_segments();
    for segment in &segments {
        let path = segment.path();
        let last_frame = frames(&whole, path).last().unwrap().offset;
        let disk = whole.fork();
        disk.rot(path, last_frame, &[0; 8]);
        assert_damaged(&disk, segment, "the frames end");
        writable(&disk, path).set_size(last_frame).unwrap();
        assert_damaged(&disk, segment, "the frames end");
        disk.remove_file(path).unwrap();
        assert_damaged(&disk, segment, "cannot open");
    }
    let file = writable(&whole, segments[0].path());
    file.write_all_at(&[1], file.size().unwrap() + 100).unwrap();
    assert_damaged(&whole, &segments[0], "more than zeros");
}

#[test]
fn only_the_devices_own_read_error_is_damage() {
    let path = Path::new(DIR).join(SegmentName::default().to_string());
    let is_damage = |action, code| {
        Error::Disk(DiskError::io(action, &path, io::Error::from_raw_os_error(code))).as_damage().is_some()
    };
    assert!(is_damage("read", libc::EIO));
    assert!(!is_damage("open", libc::EMFILE));
    // An uncached read fails like this where /proc is not mounted.
    assert!(!is_damage("reopen", libc::ENOENT));
}

#[test]
fn the_segment_in_use_is_closed_and_goes_once_a_snapshot_has_reached_the_next_name() {
    let disk = SimDisk::new();
    let mut wal = sample(&disk);
    let paths = segment_paths(&disk);
    let damaged = names(&disk)[2];
    assert_eq!(wal.snapshot_needed(), None);
    assert!(wal.mark_damaged(damaged).unwrap());
    assert!(!wal.mark_damaged(damaged).unwrap());
    assert_eq!(names(&disk)[3..], [SegmentName { sequence: 3, index: LogIndex(LAST + 1) }]);
    assert_eq!(wal.snapshot_needed(), Some(LogIndex(LAST + 1)));
    assert!(wal.remove_damaged(LogIndex(LAST)).unwrap().is_empty());

    append_with_snapshot(&mut wal, LAST + 1);
    assert_eq!(wal.log().first_index_after(damaged), LogIndex(LAST + 1));
    assert_eq!(wal.remove_damaged(LogIndex(LAST + 1)).unwrap(), paths);
    assert_eq!((wal.snapshot_needed(), wal.log().first_index()), (None, LogIndex(LAST + 1)));
    assert!(!wal.mark_damaged(damaged).unwrap());
    drop(wal);

    disk.crash_losing_everything_unsynced();
    let files = [format!("{damaged}.damaged"), names(&disk)[0].to_string()];
    assert_eq!(disk.list(DIR.as_ref()).unwrap(), files);
    assert_eq!(scan(&disk).unwrap().hard_state(), hard_state(1, LAST + 1));
    assert_eq!(reopen(&disk, SMALL).unwrap().log().last_index(), LogIndex(LAST + 1));
}

#[test]
fn a_removal_waits_for_another_process_and_spares_later_segments() {
    let disk = SimDisk::new();
    let mut wal = sample(&disk);
    let paths = segment_paths(&disk);
    append_with_snapshot(&mut wal, LAST + 1);
    wal.release_before(LogIndex(LAST + 1));
    wal.mark_damaged(names(&disk)[0]).unwrap();

    let other_process = writable(&disk, &paths[0]);
    other_process.try_lock(Lock::Record).unwrap();
    assert!(wal.remove_damaged(LogIndex(LAST + 1)).unwrap().is_empty());
    drop(other_process);
    assert_eq!(wal.remove_damaged(LogIndex(LAST + 1)).unwrap(), paths[..1]);
}

#[test]
fn an_earlier_name_that_overwrites_have_left_higher_counts_too() {
    let disk = SimDisk::new();
    let mut wal = create(&disk, SMALL).unwrap();
    wal.append(&entries(1..30, 1), Some(&hard_state(1, 1))).unwrap();
    wal.sync().unwrap();
    wal.append(&entries(2..3, 2), Some(&hard_state(2, 2))).unwrap();
    wal.mark_damaged(names(&disk)[1]).unwrap();
    assert_eq!(Vec::from_iter(names(&disk).iter().map(|name| name.index.0)), [0, 30, 3]);
    assert_eq!(wal.snapshot_needed(), Some(LogIndex(30)));
}

#[test]
fn only_the_newest_damaged_segments_are_kept() {
    let disk = SimDisk::new();
    let mut wal = create(&disk, SMALL).unwrap();
    let mut kept = Vec::new();
    for index in 1..6 {
        let damaged = names(&disk)[0];
        wal.mark_damaged(damaged).unwrap();
        append_with_snapshot(&mut wal, index);
        assert_eq!(wal.remove_damaged(LogIndex(index)).unwrap().len(), 1);
        kept.push(format!("{damaged}.damaged"));
    }
    kept.push(names(&disk)[0].to_string());
    assert_eq!(disk.list(DIR.as_ref()).unwrap(), kept[2..]);
}
