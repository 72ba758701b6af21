use std::fmt;
use std::path::PathBuf;

use retcd_disk::DiskError;

use crate::{KEY_BYTES_MAX, VALUE_BYTES_MAX};

/// What every fallible call gives.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Only `Disk`, `Corrupt` and `Poisoned` are about the file; the rest refuse a call and change nothing.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant's message explains it")]
pub enum Error {
    #[error(transparent)]
    Disk(#[from] DiskError),
    #[error("{} is damaged: {problem}; keep a copy of it and restore from a backup", path.display())]
    Corrupt { path: PathBuf, problem: Problem },
    #[error("{} was opened read-only", path.display())]
    ReadOnly { path: PathBuf },
    /// A commit failed at a point where its fate is unknown. Reading still works.
    #[error("an earlier commit to {} failed; check the disk, then open the file again", path.display())]
    Poisoned { path: PathBuf },
    #[error("a page size of {0} is not a power of two from 1 KiB to 16 MiB")]
    PageSize(u32),
    #[error("a key or bucket name takes 1 to {KEY_BYTES_MAX} bytes, not {0}")]
    KeySize(usize),
    #[error("a value takes at most {VALUE_BYTES_MAX} bytes, not {0}")]
    ValueSize(usize),
    #[error("neighbouring values take {0} bytes, and the leaf that must hold them is limited to 4 GiB")]
    LeafSize(usize),
    #[error("the bucket exists already")]
    BucketExists,
    #[error("the key names a bucket, not a value")]
    IsBucket,
    #[error("the key names a value, not a bucket")]
    NotBucket,
}

/// One piece of damage in a file.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Problem {
    /// The id of the page that it is in.
    pub page: u64,
    /// From the start of the file.
    pub offset: u64,
    /// For people; the wording may change.
    pub what: String,
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "at byte {} (page {}), {}", self.offset, self.page, self.what)
    }
}
