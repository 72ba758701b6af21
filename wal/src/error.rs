//! The errors of the log. Damage is reported with its segment and offset, and with what to do next.

use std::fmt::Display;
use std::ops::Range;
use std::path::{Path, PathBuf};

use retcd_disk::DiskError;
use retcd_formats::LogIndex;

pub type Result<T, E = Error> = std::result::Result<T, E>;

const RESTORE: &str =
    "run `retcdutl check` on the data dir; then repair it, replace this member or restore it from a backup";

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error(transparent)]
    Disk(#[from] DiskError),
    #[error("{} is damaged: at byte {offset}, {what}; {RESTORE}", segment.display())]
    Corrupt { segment: PathBuf, offset: u64, what: String },
    #[error(
        "the log lacks the segment before {}, at whose byte 0 it must continue; put that file back, or {RESTORE}",
        next.display()
    )]
    MissingSegment { next: PathBuf },
    #[error("{} holds no .wal file; if the log is elsewhere, name its directory with --wal-dir", dir.display())]
    NoLog { dir: PathBuf },
    #[error("{} already holds a log, and a new one would replace it", dir.display())]
    Exists { dir: PathBuf },
    #[error("the log in {} was read without its locks, so it cannot be appended to", dir.display())]
    NotLocked { dir: PathBuf },
    #[error("an earlier write to the log in {} failed; check the disk, then restart", dir.display())]
    Poisoned { dir: PathBuf },
    #[error("entry {index} cannot be appended to a log that can go on only with one of {allowed:?}")]
    OutOfSequence { index: LogIndex, allowed: Range<LogIndex> },
    #[error("entries {wanted:?} were asked of a log that holds {held:?}")]
    Unavailable { wanted: Range<LogIndex>, held: Range<LogIndex> },
}

impl Error {
    pub(crate) fn corrupt(segment: &Path, offset: u64, what: impl Display) -> Error {
        Error::Corrupt { segment: segment.to_owned(), offset, what: what.to_string() }
    }
}
