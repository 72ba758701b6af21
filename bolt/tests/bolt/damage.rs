//! Damaged files: each kind of damage is reported with its location, and none makes the library panic, hang
//! or write.

use retcd_bolt::{Bucket, Error, Problem, Source};
use retcd_testkit::{Fixture, for_seeds};

use crate::model::Model;
use crate::*;

/// A file with a stored freelist and a bucket of three levels.
struct Sample {
    bytes: Vec<u8>,
    /// This and the following fields are the byte offsets of pages.
    root: usize,
    branch: usize,
    leaf: usize,
    freelist: usize,
}

impl Sample {
    fn new() -> Sample {
        let disk = SimDisk::new();
        let db = open_sim(&disk, small_pages()).unwrap();
        fill(&db, 0..1000, &[7; 30]).unwrap();
        let bytes = bytes_on(&disk);
        let page_at = |at: usize| u64::from_ne_bytes(bytes[at..at + 8].try_into().unwrap()) as usize * PAGE;
        let root = page_at(db.read().root().locate(b"b").unwrap().unwrap() as usize + 1);
        let branch = page_at(child_field(root, 0));
        Sample { root, branch, leaf: page_at(child_field(branch, 0)), freelist: page_at(48), bytes }
    }

    /// A copy of the file with `patch` written at offset `at`.
    fn with(&self, at: usize, patch: &[u8]) -> Vec<u8> {
        let mut bytes = self.bytes.clone();
        bytes[at..][..patch.len()].copy_from_slice(patch);
        bytes
    }
}

/// The offset of the child's page id in element `index` of the branch at offset `branch`.
fn child_field(branch: usize, index: usize) -> usize {
    branch + 16 + index * 16 + 8
}

/// The stored form of the id of the page at this offset.
fn id(page_offset: usize) -> [u8; 8] {
    ((page_offset / PAGE) as u64).to_ne_bytes()
}

fn read_only(bytes: &[u8]) -> Db {
    open_sim(&disk_holding(bytes), Options::default().read_only(true)).unwrap()
}

/// Why the file cannot be opened for writing. The attempt must leave it as it is.
fn refusal(bytes: &[u8]) -> Problem {
    let disk = disk_holding(bytes);
    let error = open_sim(&disk, Options::default().create(!bytes.is_empty())).unwrap_err();
    assert!(bytes_on(&disk) == bytes);
    assert!(error.to_string().starts_with("/db is damaged: at byte "), "{error}");
    let Error::Corrupt { problem, .. } = error else { unreachable!() };
    problem
}

#[test]
fn each_kind_of_damage_is_named_with_its_place() {
    let sample = Sample::new();
    let Sample { root, branch, leaf, freelist, .. } = sample;
    let first_key = leaf + 16 + usize::from(sample.bytes[leaf + 10]) * 16;
    let cases = [
        (sample.with(leaf, &[0; PAGE]), leaf, "begins with zeros"),
        (sample.with(leaf, &id(root)), leaf, "calls itself"),
        (sample.with(leaf + 8, &[0x10]), leaf, "type is 0x10"),
        (sample.with(leaf + 10, &[0xff; 2]), leaf, "do not fit"),
        (sample.with(leaf + 12, &[0xff; 4]), leaf, "overflow pages run past"),
        (sample.with(leaf + 12, &[1]), leaf + PAGE, "reached twice"),
        (sample.with(leaf + 28, &[0xff; 4]), leaf + 16, "points outside"),
        (sample.with(first_key, &[1]), leaf + 32, "out of order"),
        (sample.with(branch + 10, &[0; 2]), branch, "no children"),
        (sample.with(child_field(branch, 0), &id(root)), root, "reached twice"),
        (sample.with(child_field(branch, 0), &id(leaf + PAGE)), leaf + PAGE + 160 - 16, "outside the range"),
        (sample.with(child_field(branch, 1), &[0xff; 8]), branch + 32, "not among the file's data pages"),
        (sample.with(freelist + 16, &id(leaf)), freelist, "which is in use"),
        (sample.with(freelist + 24, &id(2 * PAGE)), freelist, "listed before"),
        (sample.with(freelist + 10, &[0xfe; 2]), freelist, "has room for"),
        (sample.bytes[..leaf + 100].to_vec(), leaf, "cut short"),
    ];
    for (bytes, offset, words) in cases {
        let problem = refusal(&bytes);
        assert!(problem.what.contains(words), "{problem}");
        assert_eq!((problem.offset, problem.page), (offset as u64, (offset / PAGE) as u64), "{problem}");
        assert_eq!(read_only(&bytes).read().check()[0], problem);
    }
}

#[test]
fn the_check_goes_on_past_damage() {
    let sample = Sample::new();
    let mut bytes = sample.with(sample.leaf, &[0; PAGE]);
    bytes[sample.leaf + 5 * PAGE..][..PAGE].fill(0);
    assert_eq!(read_only(&bytes).read().check().len(), 2);
}

#[test]
fn a_leaked_page_is_reported_but_does_not_stop_a_writer() {
    let sample = Sample::new();
    let db = open_sim(&disk_holding(&sample.with(sample.freelist + 10, &[1])), Options::default()).unwrap();
    fill(&db, 0..10, b"").unwrap();
    assert_eq!(
        db.read().check()[0].to_string(),
        "at byte 3072 (page 3), the page is neither reachable nor free"
    );
}

#[test]
fn a_file_without_a_valid_meta_is_never_taken_for_a_new_one() {
    assert_eq!(refusal(&[]).what, "the file is empty");
    assert!(refusal(&[0; 4 * PAGE]).what.contains("all zeros"));
    assert!(refusal(&[b'x'; 4 * PAGE]).what.contains("magic"));
    assert!(refusal(b"short").what.contains("cut off"));
    assert!(refusal(&Sample::new().bytes[..4 * PAGE]).what.contains("cut short"));
}

#[test]
fn a_bad_meta_gives_way_to_the_other() {
    let sample = Sample::new();
    let buckets = |bytes: Vec<u8>| Model::of_sound(&read_only(&bytes)).items.len();
    assert_eq!(buckets(sample.with(64, &[9])), 0);
    assert_eq!(buckets(sample.with(PAGE + 64, &[9])), 1);
}

#[test]
fn readers_escape_from_cycles_and_from_shared_children() {
    let sample = Sample::new();
    let tx = read_only(&sample.with(child_field(sample.branch, 0), &id(sample.root))).read();
    let bucket = tx.bucket(b"b").unwrap().unwrap();
    assert!(bucket.get(&[0; 4]).unwrap_err().to_string().contains("cycle"));
    assert!(bucket.cursor().first().unwrap_err().to_string().contains("cycle"));

    // Every child of each page is the next page: no cycle, but 20 to the 20th paths to the leaf.
    let mut bytes = sample.bytes.clone();
    let chain: Vec<_> = [sample.root].into_iter().chain((1..20).map(|n| sample.leaf + n * PAGE)).collect();
    for (number, &page) in chain.iter().enumerate() {
        bytes.copy_within(sample.branch + 8..sample.branch + PAGE, page + 8);
        for index in 0..usize::from(bytes[page + 10]) {
            let next = id(*chain.get(number + 1).unwrap_or(&sample.leaf));
            bytes[child_field(page, index)..][..8].copy_from_slice(&next);
        }
    }
    let tx = read_only(&bytes).read();
    let last = tx.bucket(b"b").unwrap().unwrap().iter().last().unwrap();
    assert!(last.unwrap_err().to_string().contains("reach some leaves twice"));
}

#[test]
fn no_mutation_of_a_real_file_panics_hangs_or_is_written_to_unless_sound() {
    let fixture = Fixture::unpack("kubernetes-1.34");
    let real = std::fs::read(fixture.backup()).unwrap();
    let path = fixture.backup();
    for_seeds(300, |rng| {
        let mut bytes = real.clone();
        for _ in 0..rng.usize(1..6) {
            // Mostly in headers and elements, and mostly small numbers, which pass for page ids.
            let within = [16, 64, 600, 4096][rng.usize(..4)];
            let at = rng.usize(..real.len() / 4096) * 4096 + rng.usize(..within);
            bytes[at] = if rng.bool() { rng.u8(..64) } else { rng.u8(..) };
        }
        if rng.u8(..20) == 0 {
            bytes.truncate(rng.usize(..bytes.len()));
        }
        std::fs::write(&path, &bytes).unwrap();
        let source = if rng.bool() { Source::Map } else { Source::Pread };

        let Ok(db) = Db::open(&path, Options::default().read_only(true).source(source)) else { return };
        let is_sound = db.read().check().is_empty();
        let is_readable = read_everything(db.read().root(), 3);
        assert!(is_readable || !is_sound);
        assert!(db.read().compact_into(&new_db(), 0.9).is_ok() || !is_sound);
        drop(db);

        match Db::open(&path, Options::default().source(source)) {
            Ok(db) => {
                assert!(is_sound);
                let mut tx = db.write().unwrap();
                // The mutation may have turned the bucket into a value, so this may be refused.
                _ = tx.delete_bucket(b"key");
                tx.commit().unwrap();
                assert_eq!(db.read().check(), []);
            }
            Err(_) => assert!(!is_sound && std::fs::read(&path).unwrap() == bytes),
        }
    });
}

#[test]
fn a_commit_that_meets_damage_from_after_the_open_fails_before_its_meta() {
    let sample = Sample::new();
    let Sample { root, branch, leaf, .. } = sample;
    let first_key = leaf + 16 + usize::from(sample.bytes[leaf + 10]) * 16;
    // Page 3 was the root of the new file, and is free now.
    let cases = [
        (sample.with(child_field(branch, 1), &id(leaf)), "reached twice"),
        (sample.with(child_field(branch, 0), &id(root)), "reached twice"),
        (sample.with(leaf + 12, &[1]), "reached twice"),
        (sample.with(child_field(branch, 0), &id(3 * PAGE)), "both free and reachable"),
        (sample.with(first_key, &[1]), "out of order"),
    ];
    for (bytes, words) in cases {
        let disk = disk_holding(&sample.bytes);
        let db = open_sim(&disk, Options::default()).unwrap();
        disk.rot(DB.as_ref(), 0, &bytes);
        let error = fill(&db, 3..15, b"new").unwrap_err();
        assert!(matches!(error, Error::Corrupt { .. }) && error.to_string().contains(words), "{error}");
        assert!(bytes_on(&disk)[..2 * PAGE] == sample.bytes[..2 * PAGE]);
    }
}

#[test]
fn no_mutation_after_the_open_makes_a_commit_panic() {
    let sample = Sample::new();
    for_seeds(60, |rng| {
        let disk = disk_holding(&sample.bytes);
        let db = open_sim(&disk, Options::default()).unwrap();
        for _ in 0..3 {
            let page = [sample.root, sample.branch, sample.leaf + rng.usize(..4) * PAGE][rng.usize(..3)];
            disk.rot(DB.as_ref(), (page + 8 + rng.usize(..8) * 4) as u64, &[rng.u8(..8)]);
        }
        for _ in 0..3 {
            let mut tx = db.write().unwrap();
            let Ok(Some(mut bucket)) = tx.bucket(b"b") else { return };
            // Errors are expected here. Only a panic is a failure.
            for number in 0..rng.u32(..60) {
                _ = bucket.delete(&number.to_be_bytes());
            }
            _ = bucket.put(&rng.u32(..400).to_be_bytes(), b"new");
            _ = tx.commit();
        }
    });
}

/// Whether every way of reading worked. Each is tried whatever became of the others.
fn read_everything(bucket: Bucket, levels: u32) -> bool {
    let mut is_readable = bucket.stats().is_ok() & bucket.split_keys(4).is_ok();
    for entry in bucket.iter() {
        let Ok(entry) = entry else { return false };
        is_readable &= bucket.get(entry.key).is_ok() & bucket.locate(entry.key).is_ok();
        if entry.is_bucket && levels > 0 {
            is_readable &=
                matches!(bucket.bucket(entry.key), Ok(Some(nested)) if read_everything(nested, levels - 1));
        }
    }
    let mut cursor = bucket.cursor();
    is_readable & std::iter::from_fn(|| cursor.prev().transpose()).all(|entry| entry.is_ok())
}
