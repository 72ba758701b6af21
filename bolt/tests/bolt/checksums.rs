//! With checksums, no damage to a database gives a wrong value, a wrong copy or a fresh checksum.

use std::path::PathBuf;
use std::sync::Arc;

use fastrand::Rng;
use retcd_bolt::{ChecksumFile, ChecksumOrigin, Checksums, Error, File, ReadTx};
use retcd_disk::{NoSync, OsDisk};
use retcd_testkit::for_seeds;
use tempfile::TempDir;

use crate::*;

/// A database with its checksum file, either simulated or real and mapped.
struct CheckedFiles {
    disk: Arc<dyn Disk>,
    dir: PathBuf,
    _real_dir: Option<TempDir>,
}

impl CheckedFiles {
    fn simulated() -> CheckedFiles {
        CheckedFiles { disk: Arc::new(SimDisk::new()), dir: "/".into(), _real_dir: None }
    }

    fn mapped() -> CheckedFiles {
        let dir = tempfile::tempdir().unwrap();
        CheckedFiles { disk: Arc::new(NoSync(OsDisk)), dir: dir.path().to_owned(), _real_dir: Some(dir) }
    }

    fn either(rng: &mut Rng) -> CheckedFiles {
        if rng.bool() { CheckedFiles::simulated() } else { CheckedFiles::mapped() }
    }

    fn open(&self, options: Options) -> Result<Db> {
        let file = ChecksumFile::on(Arc::clone(&self.disk), self.dir.join("checksums"));
        Db::open_on(&*self.disk, &self.dir.join("db"), options.checksums(Checksums::File(file)))
    }

    fn file(&self) -> Box<dyn File> {
        self.disk.open(&self.dir.join("db"), Access::Write).unwrap()
    }

    fn bytes(&self) -> Vec<u8> {
        self.file().read_all(u64::MAX).unwrap()
    }

    fn flip(&self, offset: u64) {
        let byte = self.bytes()[offset as usize];
        self.file().write_all_at(&[!byte], offset).unwrap();
    }

    /// Makes some commits, with overflow pages, and returns the file as it was a few commits before the last.
    fn make_history(&self, db: &Db, rng: &mut Rng) -> Vec<u8> {
        fill(db, 0..60, &[0; 40]).unwrap();
        let mut images = Vec::new();
        for round in 1..4 {
            images.push(self.bytes());
            let start = rng.u32(..55);
            fill(db, start..start + 5, &vec![round; rng.usize(..700)]).unwrap();
        }
        images.swap_remove(rng.usize(..3))
    }

    /// Flips, zeroes, misplaces or leaves stale one byte, sector or page, which may be of a meta.
    fn damage(&self, earlier: &[u8], rng: &mut Rng) {
        let bytes = self.bytes();
        let len = [1, 512, PAGE][rng.usize(..3)];
        let mut place = || {
            let end = if rng.u8(..5) == 0 { 2 * PAGE } else { bytes.len() };
            rng.usize(..end / len) * len
        };
        let at = place();
        let elsewhere = place();
        let patch = match (rng.u8(..4), earlier.get(at..at + len)) {
            (0, _) => bytes[at..at + len].iter().map(|byte| byte ^ 0x10).collect(),
            (1, _) => bytes[elsewhere..elsewhere + len].to_vec(),
            (2, Some(stale)) => stale.to_vec(),
            _ => vec![0; len],
        };
        self.file().write_all_at(&patch, at as u64).unwrap();
    }
}

/// `None` for damage. Any other error is a failure of the test.
fn unless_damaged<T>(result: Result<T>) -> Option<T> {
    match result {
        Ok(value) => Some(value),
        Err(Error::Corrupt { .. }) => None,
        Err(error) => panic!("{error}"),
    }
}

fn get(tx: &ReadTx, number: u32) -> Result<Vec<u8>> {
    Ok(tx.bucket(b"b")?.unwrap().get(&number.to_be_bytes())?.unwrap().to_vec())
}

fn get_immutable(tx: &ReadTx, number: u32) -> Result<Vec<u8>> {
    Ok(tx.bucket(b"b")?.unwrap().get_immutable(&number.to_be_bytes())?.unwrap().to_vec())
}

/// Reads in every way, and requires each to give `expected` or to report damage. Returns whether there is
/// damage.
fn read_or_find_damage(tx: &ReadTx, expected: &[Vec<u8>], rng: &mut Rng) -> bool {
    let mut answers = Vec::new();
    for read in [get, get_immutable] {
        for (number, value) in (0..).zip(expected) {
            answers.push(unless_damaged(read(tx, number)).map(|found| found == *value));
        }
    }
    answers.push(unless_damaged(values(tx)).map(|found| found == expected));
    let compacted = new_db();
    let compaction = unless_damaged(tx.compact_into(&compacted, 0.9));
    answers.push(compaction.map(|()| values(&compacted.read()).unwrap() == expected));
    let copy = unless_damaged(copy_of(tx, rng.usize(100..5000)));
    let is_copied = copy.is_some();
    answers.push(copy.map(|copy| values_in(&copy) == expected));
    assert!(!answers.contains(&Some(false)));

    let has_damage = answers.contains(&None);
    assert_eq!(is_copied, !has_damage);
    assert_eq!(tx.checksums().unwrap().has_damage(), has_damage);
    assert_eq!(tx.check().is_empty(), !has_damage);
    assert!(tx.size().in_use_bytes > 0);
    has_damage
}

#[test]
fn damage_to_a_closed_file_is_refused_or_harmless() {
    let mut refusals = Vec::new();
    for_seeds(120, |rng| {
        let files = CheckedFiles::either(rng);
        let db = files.open(small_pages().store_freelist(rng.bool())).unwrap();
        let earlier = files.make_history(&db, rng);
        let expected = values(&db.read()).unwrap();
        drop(db);
        files.damage(&earlier, rng);

        let reader = files.open(Options::default().read_only(true)).unwrap();
        let has_damage = read_or_find_damage(&reader.read(), &expected, rng);
        drop(reader);
        let db = unless_damaged(files.open(Options::default()));
        assert_eq!(db.is_none(), has_damage);
        if let Some(db) = db {
            assert_eq!(origin(&db), ChecksumOrigin::Loaded);
            assert!(!read_or_find_damage(&db.read(), &expected, rng));
        }
        refusals.push(has_damage);
    });
    assert!(refusals.len() < 50 || (refusals.contains(&true) && refusals.contains(&false)));
}

#[test]
fn damage_to_an_open_file_is_never_read_copied_or_given_a_fresh_checksum() {
    for_seeds(120, |rng| {
        let files = CheckedFiles::either(rng);
        let db = files.open(small_pages().store_freelist(false)).unwrap();
        let earlier = files.make_history(&db, rng);
        let mut expected = values(&db.read()).unwrap();
        files.damage(&earlier, rng);
        let has_damage = read_or_find_damage(&db.read(), &expected, rng);

        // Each of these commits copies one key's neighbours to a new page.
        for _ in 0..5 {
            let number = rng.u32(..60);
            match unless_damaged(fill(&db, number..number + 1, b"later")) {
                Some(()) => expected[number as usize] = b"later".to_vec(),
                None => assert!(has_damage),
            }
        }
        assert_eq!(read_or_find_damage(&db.read(), &expected, rng), has_damage);
        drop(db);
        match unless_damaged(files.open(Options::default())) {
            Some(db) => assert!(!has_damage && values(&db.read()).unwrap() == expected),
            None => assert!(has_damage),
        }
    });
}

#[test]
fn each_damaged_leaf_is_named_with_its_keys_and_stepped_over() {
    let files = CheckedFiles::simulated();
    let db = files.open(small_pages()).unwrap();
    fill(&db, 0..100, &[7; 30]).unwrap();
    let offsets = [35, 99].map(|number| offset_of(&db, number) + 10);
    for offset in offsets {
        files.flip(offset);
    }

    let tx = db.read();
    let problems = tx.check_through(|_| Ok(files.file())).unwrap();
    let pages: Vec<_> = problems.iter().map(|problem| problem.page).collect();
    assert_eq!(pages, offsets.map(|offset| offset / PAGE as u64));
    assert_eq!(tx.checksums().unwrap().known_damage(), problems);
    assert_eq!(tx.check(), problems);
    assert_eq!(tx.page(pages[0]).unwrap().bytes()[offsets[0] as usize % PAGE], !7);

    let bucket = tx.bucket(b"b").unwrap().unwrap();
    let mut salvaged = Vec::new();
    let errors = bucket.salvage(|entry| {
        salvaged.push(entry.key.to_vec());
        Ok::<(), Error>(())
    });
    assert_eq!(errors.unwrap().len(), 2);
    let ranges = bucket.damaged_ranges().unwrap();
    assert!(ranges.iter().map(|range| &range.problem).eq(&problems));
    assert_eq!(ranges[1].before, None);
    for key in (0..100u32).map(|number| number.to_be_bytes().to_vec()) {
        let is_in_a_range = ranges.iter().any(|range| {
            range.from.as_ref().is_none_or(|from| *from <= key)
                && range.before.as_ref().is_none_or(|before| key < *before)
        });
        assert_ne!(is_in_a_range, salvaged.contains(&key));
    }
}

#[test]
fn a_copy_has_zeros_for_a_damaged_free_page_and_outlasts_later_commits() {
    let files = CheckedFiles::simulated();
    let db = files.open(small_pages()).unwrap();
    fill(&db, 0..100, &[1; 30]).unwrap();
    let freed = offset_of(&db, 0);
    fill(&db, 0..100, &[2; 30]).unwrap();
    let used = offset_of(&db, 0);
    let tx = db.read();
    files.flip(freed);
    let copy = copy_of(&tx, 777).unwrap();
    assert!(copy[freed as usize / PAGE * PAGE..][..PAGE] == [0; PAGE]);

    fill(&db, 0..100, &[3; 30]).unwrap();
    fill(&db, 0..100, &[4; 30]).unwrap();
    assert_eq!(values_in(&copy_of(&tx, 3 * PAGE).unwrap()), vec![vec![2; 30]; 100]);
    assert!(!tx.checksums().unwrap().has_damage());

    // This page is free in the newest commit, but not in the one that is copied.
    files.flip(used);
    assert!(matches!(tx.read_copy_at(&mut [0], used + 1), Err(Error::Corrupt { .. })));
}

#[test]
fn get_immutable_passes_a_damaged_branch_but_never_into_a_free_leaf() {
    let files = CheckedFiles::mapped();
    let db = files.open(small_pages()).unwrap();
    fill(&db, 0..100, &[1; 30]).unwrap();
    let freed_leaf = offset_of(&db, 0) / PAGE as u64;
    fill(&db, 0..1, &[2; 30]).unwrap();
    let tx = db.read();
    let header = tx.root().locate(b"b").unwrap().unwrap() as usize + 1;
    let branch = u64::from_ne_bytes(files.bytes()[header..header + 8].try_into().unwrap());
    let first_child_field = branch * PAGE as u64 + 24;
    files.file().write_all_at(&freed_leaf.to_ne_bytes(), first_child_field).unwrap();

    assert_eq!(get_immutable(&tx, 99).unwrap(), [1; 30]);
    assert!(!tx.checksums().unwrap().has_damage());
    assert!(matches!(get_immutable(&tx, 0), Err(Error::Corrupt { .. })));
    assert_eq!(tx.checksums().unwrap().known_damage()[0].page, branch);
}

#[test]
fn a_read_error_under_the_map_is_damage_and_the_next_commit_has_a_new_map() {
    let files = CheckedFiles::mapped();
    let db = files.open(small_pages()).unwrap();
    fill(&db, 0..300, &[7; 1000]).unwrap();
    let leaf = offset_of(&db, 0) / PAGE as u64;
    let bytes = files.bytes();
    let tx = db.read();

    // Linux reports a page past the end of the file as it does one that cannot be read.
    files.file().set_size(0).unwrap();
    assert!(tx.page(leaf).is_err());
    files.file().write_all_at(&bytes, 0).unwrap();
    let error = get(&tx, 0).unwrap_err().to_string();
    assert!(error.contains("the device could not read the page"), "{error}");

    db.write().unwrap().commit().unwrap();
    assert_eq!(get(&db.read(), 0).unwrap(), [7; 1000]);
    files.file().set_size(0).unwrap();
    let error = get(&db.read(), 0).unwrap_err().to_string();
    assert!(error.contains("the device could not read the page"), "{error}");
}
