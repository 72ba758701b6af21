//! The segment files of a log: their names, their locks and their creation.
//!
//! A new segment is written under a temporary name and then renamed, so it appears whole or not at all.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use retcd_disk::{Access, Disk, File, Lock};
use retcd_formats::LogIndex;

use crate::digest::SegmentDigest;
use crate::frame::WORD_BYTES;
use crate::{Error, Result};

/// The name under which a segment is prepared. etcd uses it for the same purpose, and so tolerates such a
/// file.
const TEMPORARY_NAME: &str = "0.tmp";
/// What is added to the name of a damaged segment when it leaves the log. No start reads such a file or
/// concludes anything from it, as one would from a `.broken` file.
const DAMAGED_ENDING: &str = ".damaged";
/// How many damaged segments are kept, so that a disk that goes on failing is not filled with them.
const DAMAGED_KEPT_MAX: usize = 3;

/// Whether `dir` holds a `*.wal` file, which is what makes a data dir initialised.
pub fn exists(disk: &dyn Disk, dir: &Path) -> Result<bool> {
    Ok(disk.stat(dir)?.is_some() && disk.list(dir)?.iter().any(|name| name.ends_with(".wal")))
}

/// The segments in `dir`, oldest first. Other files are ignored.
pub fn segments(disk: &dyn Disk, dir: &Path) -> Result<Vec<SegmentName>> {
    Ok(disk.list(dir)?.iter().filter_map(|name| SegmentName::parse(name)).collect())
}

/// The two numbers that name a segment. It displays as the file name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct SegmentName {
    /// The segment's number, which counts up from 0 without gaps.
    pub sequence: u64,
    /// One above the last index that was in the log when the segment was begun; 0 for the first.
    pub index: LogIndex,
}

impl SegmentName {
    /// Accepts only the exact form that is written, so that a parsed name leads back to its file.
    pub fn parse(file_name: &str) -> Option<SegmentName> {
        let (sequence, index) = file_name.strip_suffix(".wal")?.split_once('-')?;
        let hex = |digits| u64::from_str_radix(digits, 16).ok();
        let name = SegmentName { sequence: hex(sequence)?, index: LogIndex(hex(index)?) };
        (name.to_string() == file_name).then_some(name)
    }

    /// The name of the segment at `path`, or `None` if that is another kind of file.
    pub fn of_path(path: &Path) -> Option<SegmentName> {
        SegmentName::parse(path.file_name()?.to_str()?)
    }
}

impl fmt::Display for SegmentName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}-{:016x}.wal", self.sequence, self.index.0)
    }
}

/// A position in the log. Later positions compare greater.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct LogPosition {
    pub segment: SegmentName,
    pub offset: u64,
    /// The running CRC of everything before this position. Reading can start here only with it.
    pub crc: u32,
}

/// The log's directory.
#[derive(Clone, Debug)]
pub(crate) struct LogDir {
    pub disk: Arc<dyn Disk>,
    pub path: PathBuf,
}

/// A segment that may be locked against other processes, and against purging.
#[derive(Debug)]
pub(crate) struct Segment {
    pub name: SegmentName,
    pub lock: Option<Box<dyn File>>,
    /// What has been read from the segment by the scan, or written to it since.
    pub digest: SegmentDigest,
    pub is_damaged: bool,
}

impl Segment {
    pub fn new(name: SegmentName, lock: Option<Box<dyn File>>) -> Segment {
        Segment { name, lock, digest: SegmentDigest::default(), is_damaged: false }
    }
}

impl LogDir {
    pub fn path_of(&self, segment: SegmentName) -> PathBuf {
        self.path.join(segment.to_string())
    }

    pub fn open(&self, segment: SegmentName, access: Access) -> Result<Box<dyn File>> {
        Ok(self.disk.open(&self.path_of(segment), access)?)
    }

    pub fn lock(&self, name: SegmentName) -> Result<Segment> {
        let file = self.open(name, Access::Write)?;
        file.try_lock(Lock::Record)?;
        Ok(Segment::new(name, Some(file)))
    }

    /// Adds a locked segment of `size` bytes that begins with `head`, whole or not at all.
    pub fn add(&self, name: SegmentName, head: &[u8], size: u64) -> Result<Segment> {
        assert!(head.len().is_multiple_of(WORD_BYTES), "a new segment begins with whole, aligned frames");
        let temporary = self.path.join(TEMPORARY_NAME);
        let file = self.disk.open(&temporary, Access::Create)?;
        file.try_lock(Lock::Record)?;
        // This is checked under the lock, so that of two processes creating a log only one succeeds.
        if name.sequence == 0 && exists(&*self.disk, &self.path)? {
            return Err(Error::Exists { dir: self.path.clone() });
        }
        file.set_size(0)?;
        file.allocate(size)?;
        file.write_all_at(head, 0)?;
        file.sync_data()?;
        self.disk.rename(&temporary, &self.path_of(name))?;
        self.sync()?;
        Ok(Segment::new(name, Some(file)))
    }

    /// Takes a damaged segment out of the log, and keeps it as evidence in place of the oldest that is kept
    /// already. The caller syncs the directory.
    pub fn set_aside(&self, name: SegmentName) -> Result<()> {
        self.disk.rename(&self.path_of(name), &self.path.join(format!("{name}{DAMAGED_ENDING}")))?;
        let mut kept = self.disk.list(&self.path)?;
        kept.retain(|file| file.strip_suffix(DAMAGED_ENDING).and_then(SegmentName::parse).is_some());
        for file in kept.iter().rev().skip(DAMAGED_KEPT_MAX) {
            self.disk.remove_file(&self.path.join(file))?;
        }
        Ok(())
    }

    pub fn sync(&self) -> Result<()> {
        Ok(self.disk.sync_dir(&self.path)?)
    }

    pub fn corrupt(&self, at: LogPosition, what: impl fmt::Display) -> Error {
        Error::corrupt(&self.path_of(at.segment), at.offset, what)
    }
}
