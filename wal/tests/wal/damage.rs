//! Damaged logs: a torn tail is dropped, and any other damage is refused with its location.

use retcd_formats::walpb::Record;
use retcd_testkit::for_seeds;
use retcd_wal::{Error, Frame, SegmentReader, encode_frame};

use crate::*;

const LAST: u64 = 36;

/// Three segments, the last of them half full.
fn sample() -> (SimDisk, Vec<PathBuf>) {
    let disk = SimDisk::new();
    append_committed(&mut create(&disk, SMALL).unwrap(), 1..LAST + 1);
    let paths = segment_paths(&disk);
    assert_eq!(paths.len(), 3);
    (disk, paths)
}

fn frames(disk: &SimDisk, path: &Path) -> Vec<Frame> {
    SegmentReader::open(disk, path).unwrap().map(Result::unwrap).collect()
}

/// The error with which recovery refuses, having changed nothing.
fn refusal(disk: &SimDisk) -> Error {
    let changes = disk.changes();
    let error = reopen(disk, SMALL).unwrap_err();
    assert_eq!(disk.changes(), changes);
    error
}

#[track_caller]
fn assert_refused_at(disk: &SimDisk, path: &Path, at: u64, words: &str) {
    let message = refusal(disk).to_string();
    let place = format!("{} is damaged: at byte {at},", path.display());
    assert!(message.starts_with(&place) && message.contains(words), "{message}");
}

/// Adds a record with a correct CRC at the end of the log, and returns its offset.
fn append_record(disk: &SimDisk, r#type: i64, data: Vec<u8>) -> u64 {
    let (path, end) = scan(disk).unwrap().log_after(&snapshot(0, 0)).unwrap().end_position();
    let crc = crc32c::crc32c_append(frames(disk, &path).last().unwrap().record.crc(), &data);
    let mut bytes = Vec::new();
    encode_frame(&Record { r#type: Some(r#type), crc: Some(crc), data: Some(data.into()) }, &mut bytes);
    writable(disk, &path).write_all_at(&bytes, end).unwrap();
    end
}

#[test]
fn a_log_cut_at_any_byte_of_its_last_segment_gives_back_a_prefix() {
    let (whole, paths) = sample();
    let end = scan(&whole).unwrap().log_after(&snapshot(0, 0)).unwrap().end_position().1;
    let mut longest = 0;
    for size in 0..=end {
        let disk = whole.fork();
        writable(&disk, &paths[2]).set_size(size).unwrap();
        let mut wal = reopen(&disk, SMALL).unwrap();
        let last = wal.log().last_index().0;
        assert!(last >= longest);
        longest = last;

        // What is left must carry the log by itself.
        append_committed(&mut wal, last + 1..last + 2);
        assert_eq!(all(wal.log()), entries(1..last + 2, 1));
        for path in &paths[..2] {
            disk.remove_file(path).unwrap();
        }
        assert_eq!(scan(&disk).unwrap().metadata(), METADATA);
    }
    assert_eq!(longest, LAST);
}

#[test]
fn an_only_segment_cut_at_any_byte_gives_back_a_prefix_once_it_names_its_member() {
    let whole = SimDisk::new();
    append_committed(&mut create(&whole, SMALL).unwrap(), 1..4);
    let path = &segment_paths(&whole)[0];
    let named_at = frames(&whole, path)[2].offset;
    for size in 0..500 {
        let disk = whole.fork();
        writable(&disk, path).set_size(size).unwrap();
        if size < named_at {
            assert!(matches!(refusal(&disk), Error::Corrupt { .. }));
        } else {
            assert!(entries(1..4, 1).starts_with(&all(reopen(&disk, SMALL).unwrap().log())));
        }
    }
}

#[test]
fn a_flipped_bit_is_found_at_its_frame() {
    let (whole, paths) = sample();
    for_seeds(400, |rng| {
        let disk = whole.fork();
        let path = &paths[rng.usize(..3)];
        let frame = rng.choice(frames(&disk, path)).unwrap();
        let at = frame.offset + rng.u64(..8 + prost::Message::encoded_len(&frame.record) as u64);
        let file = writable(&disk, path);
        let mut byte = [0];
        file.read_exact_at(&mut byte, at).unwrap();
        file.write_all_at(&[byte[0] ^ 1 << rng.u8(..8)], at).unwrap();

        // No CRC covers a record's type, nor the seed that the first segment starts from.
        let is_covered = at != frame.offset + 9 && (path, frame.offset) != (&paths[0], 0);
        let found = match scan(&disk) {
            Err(Error::Corrupt { segment, offset, .. }) => Some((segment, offset)),
            // A length with a single bit set has become the zero that ends a log.
            other => other.unwrap().torn_tail().map(|torn| (torn.segment.clone(), torn.offset)),
        };
        match found {
            Some(place) => assert!(!is_covered || place == (path.clone(), frame.offset)),
            // Protobuf ignores the bits of a CRC's varint beyond the 32nd.
            None => assert!(!is_covered || frames(&disk, path) == frames(&whole, path)),
        }
    });
}

#[test]
fn an_absurd_length_is_not_taken_for_a_torn_tail() {
    let (whole, paths) = sample();
    let at = frames(&whole, &paths[2])[3].offset;
    for word in [u64::MAX, 1 << 55, 1 << 30, 4096, 512, 8] {
        let disk = whole.fork();
        writable(&disk, &paths[2]).write_all_at(&word.to_le_bytes(), at).unwrap();
        assert_refused_at(&disk, &paths[2], at, "");
    }
}

#[test]
fn a_blank_sector_is_a_tear_in_the_last_segment_and_damage_in_another() {
    let (disk, paths) = sample();
    let before_blank =
        |path| frames(&disk, path).iter().map(|frame| frame.offset).rfind(|&at| at <= 512).unwrap();
    let closed_at = before_blank(&paths[1]);
    let last_at = before_blank(&paths[2]);

    writable(&disk, &paths[2]).write_all_at(&[0; 512], 512).unwrap();
    let torn = scan(&disk).unwrap().torn_tail().cloned().unwrap();
    assert_eq!((&torn.segment, torn.offset, torn.later_commit), (&paths[2], last_at, LogIndex(LAST)));
    writable(&disk, &paths[2]).set_size(1024).unwrap();
    let torn = scan(&disk).unwrap().torn_tail().cloned().unwrap();
    assert_eq!((torn.later_entries, torn.later_commit), (0, LogIndex::ZERO));

    writable(&disk, &paths[1]).write_all_at(&[0; 512], 512).unwrap();
    assert_refused_at(&disk, &paths[1], closed_at, "blank sector");
}

#[test]
fn frames_after_a_zeroed_length_are_noticed() {
    let (disk, paths) = sample();
    let at = frames(&disk, &paths[2])[3].offset;
    writable(&disk, &paths[2]).write_all_at(&[0; 8], at).unwrap();
    let torn = scan(&disk).unwrap().torn_tail().cloned().unwrap();
    assert_eq!(
        (torn.offset, torn.later_commit, torn.later_commit_before_entry),
        (at, LogIndex(LAST), LogIndex(LAST - 1))
    );
}

#[test]
fn a_closed_segment_that_lost_whole_frames_breaks_the_chain() {
    let (disk, paths) = sample();
    writable(&disk, &paths[0]).set_size(frames(&disk, &paths[0])[5].offset).unwrap();
    assert_refused_at(&disk, &paths[1], 0, "continues from CRC");
}

#[test]
fn well_framed_nonsense_is_refused() {
    use prost::Message;
    let (whole, paths) = sample();
    let cases = [
        (6, vec![1], "type 6 is unknown"),
        (2, vec![0xff], "an entry is malformed"),
        (2, entry(LAST + 2, 1, 1).encode_to_vec(), "entry 38 follows entry 36"),
        (2, entry(0, 1, 1).encode_to_vec(), "impossible index"),
        (3, entry(LAST + 1, 1, 1).encode_to_vec(), "a hard state is malformed"),
        (1, Metadata { node_id: Some(8), ..METADATA }.encode_to_vec(), "another member"),
    ];
    for (r#type, data, words) in cases {
        let disk = whole.fork();
        let at = append_record(&disk, r#type, data);
        assert_refused_at(&disk, &paths[2], at, words);
    }
    append_record(&whole, 3, hard_state(1, LAST + 1).encode_to_vec());
    assert!(refusal(&whole).to_string().contains("ends with entry 36, yet says that entry 37 is committed"));
}

#[test]
fn a_missing_segment_is_named_by_its_successor() {
    let (whole, paths) = sample();
    for missing in 0..2 {
        let disk = whole.fork();
        disk.remove_file(&paths[missing]).unwrap();
        assert!(matches!(refusal(&disk), Error::MissingSegment { next } if next == paths[missing + 1]));
    }
    for path in &paths {
        whole.remove_file(path).unwrap();
    }
    assert!(matches!(refusal(&whole), Error::NoLog { .. }));
}

#[test]
fn damage_after_the_scan_is_found_when_entries_are_read_back() {
    let (disk, paths) = sample();
    let log = scan(&disk).unwrap().log_after(&snapshot(0, 0)).unwrap();
    writable(&disk, &paths[0]).write_all_at(b"?", frames(&disk, &paths[0])[3].offset + 50).unwrap();
    assert!(matches!(log.entries(LogIndex(1)..LogIndex(2), usize::MAX), Err(Error::Corrupt { .. })));
}

#[test]
fn a_hard_state_with_an_impossible_term_is_refused() {
    let disk = SimDisk::new();
    let mut wal = create(&disk, SMALL).unwrap();
    let highest = i64::MAX as u64;
    wal.append(&[], Some(&hard_state(highest, 0))).unwrap();
    wal.sync().unwrap();
    assert_eq!(scan(&disk).unwrap().hard_state().raft_term(), Term(highest));

    wal.append(&[], Some(&hard_state(u64::MAX, 0))).unwrap();
    wal.sync().unwrap();
    let error = scan(&disk).unwrap_err().to_string();
    assert!(error.contains("the impossible term 18446744073709551615"), "{error}");
}
