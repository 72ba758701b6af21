//! Ways in which disks and people damage a data dir.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use retcd_bolt::{DamagedDb, Db, Options, PageContent, ReadTx};
use retcd_disk::OsDisk;
use retcd_wal::{RecordContent, SegmentReader};

const PAGE_BYTES: u64 = 4096;

/// The files of one stopped member.
pub struct Files(PathBuf);

impl Files {
    pub fn of(member: &retcd_testkit::Member) -> Files {
        Files(member.data_dir().join("member"))
    }

    pub fn db(&self) -> PathBuf {
        self.0.join("snap/db")
    }

    pub fn segments(&self) -> Vec<PathBuf> {
        segments(&self.0.join("wal"))
    }

    pub fn snaps(&self) -> Vec<PathBuf> {
        files_ending(&self.0.join("snap"), "snap")
    }

    /// The segment and the offset of the entry that is `from_end` entries before the last.
    pub fn entry(&self, from_end: usize) -> (PathBuf, u64) {
        let of_segment = |path: PathBuf| {
            let frames = SegmentReader::open(&OsDisk, &path).unwrap().map(Result::unwrap);
            let entries = frames.filter(|frame| matches!(frame.decode(), Ok(RecordContent::Entry(_))));
            Vec::from_iter(entries.map(|frame| (path.clone(), frame.offset)))
        };
        self.segments().into_iter().flat_map(of_segment).nth_back(from_end).unwrap()
    }

    /// The offset at which the last segment's frames end.
    pub fn end_of_log(&self) -> u64 {
        let mut frames = SegmentReader::open(&OsDisk, self.segments().last().unwrap()).unwrap();
        for _frame in frames.by_ref() {}
        frames.offset()
    }

    pub fn cut_log(&self, from_end: usize) {
        let (path, offset) = self.entry(from_end);
        truncate(&path, offset + 24);
        for later in self.segments().iter().filter(|later| **later > path) {
            fs::remove_file(later).unwrap();
        }
    }

    pub fn flip_log_bit(&self, from_end: usize) {
        let (path, offset) = self.entry(from_end);
        overwrite(&path, offset + 40, &[read(&path, offset + 40) ^ 0x10]);
    }

    pub fn spoil_length(&self, from_end: usize) {
        let (path, offset) = self.entry(from_end);
        overwrite(&path, offset, &0x00ff_ffff_ffff_0000_u64.to_le_bytes());
    }

    pub fn zero_sector(&self, from_end: usize) {
        let (path, offset) = self.entry(from_end);
        let start = (offset + 100) / 512 * 512;
        overwrite(&path, start, &vec![0; 512.min(path.metadata().unwrap().len() - start) as usize]);
    }

    pub fn zero_page(&self, page: u64) {
        overwrite(&self.db(), page * PAGE_BYTES, &[0; PAGE_BYTES as usize]);
    }

    pub fn root_page(&self) -> u64 {
        self.last_commit().1
    }

    /// The branch page of the `key` bucket, and its leaves.
    pub fn key_pages(&self) -> (u64, Vec<u64>) {
        let (tx, mut page) = self.last_commit();
        loop {
            page = match tx.page(page).unwrap().content().unwrap() {
                PageContent::Branch(children) if children[0].0 == b"alarm" => {
                    children.iter().rfind(|(first, _)| *first <= &b"key"[..]).unwrap().1
                }
                PageContent::Branch(children) => {
                    return (page, children.iter().map(|(_, child)| *child).collect());
                }
                PageContent::Leaf(rows) => {
                    rows.iter().find(|(row, _)| row.key == b"key").unwrap().1.unwrap().0
                }
                other => panic!("{other:?}"),
            };
        }
    }

    /// A leaf from after the last compaction, which the last commits have not touched.
    pub fn late_leaf(&self) -> u64 {
        self.key_pages().1.into_iter().nth_back(3).unwrap()
    }

    /// Makes the branch its own first child.
    pub fn make_cycle(&self) {
        let branch = self.key_pages().0;
        overwrite(&self.db(), branch * PAGE_BYTES + 24, &branch.to_le_bytes());
    }

    /// Changes one letter of a late value.
    pub fn alter_value(&self) {
        let start = self.late_leaf() * PAGE_BYTES;
        let page = &fs::read(self.db()).unwrap()[start as usize..][..PAGE_BYTES as usize];
        let at = page.windows(6).position(|bytes| bytes == b"value ").unwrap();
        overwrite(&self.db(), start + at as u64, b"V");
    }

    /// Marks the first member as a learner in the db, as etcd 3.5 leaves the row of a promoted member.
    pub fn mark_as_learner(&self) {
        let db = Db::open(self.db(), Options::default().store_freelist(false)).unwrap();
        let mut tx = db.write().unwrap();
        let mut members = tx.bucket(b"members").unwrap().unwrap();
        let row = members.iter().next().unwrap().unwrap();
        let id = row.key.to_vec();
        let json = String::from_utf8(row.value.to_vec()).unwrap();
        members.put(&id, json.replacen(']', "],\"isLearner\":true", 1).as_bytes()).unwrap();
        tx.commit().unwrap();
    }

    fn last_commit(&self) -> (ReadTx, u64) {
        let commits = DamagedDb::open(&OsDisk, &self.db()).unwrap().commits();
        commits.into_iter().flatten().max_by_key(|(tx, _)| tx.id()).unwrap()
    }
}

pub fn segments(dir: &Path) -> Vec<PathBuf> {
    files_ending(dir, "wal")
}

pub fn overwrite(path: &Path, offset: u64, bytes: &[u8]) {
    File::options().write(true).open(path).unwrap().write_all_at(bytes, offset).unwrap();
}

pub fn truncate(path: &Path, bytes: u64) {
    File::options().write(true).open(path).unwrap().set_len(bytes).unwrap();
}

fn read(path: &Path, offset: u64) -> u8 {
    let mut byte = [0];
    File::open(path).unwrap().read_exact_at(&mut byte, offset).unwrap();
    byte[0]
}

fn files_ending(dir: &Path, extension: &str) -> Vec<PathBuf> {
    let paths = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    let mut paths = Vec::from_iter(paths.filter(|path| path.extension().is_some_and(|end| end == extension)));
    paths.sort();
    paths
}
