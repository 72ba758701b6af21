//! The errors of this crate. Damage is always reported with the page and byte offset where it was found.

use std::fmt;
use std::path::PathBuf;

use retcd_disk::DiskError;

use crate::{KEY_BYTES_MAX, VALUE_BYTES_MAX};

/// The result of every fallible call in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. `Disk`, `Corrupt` and `Poisoned` report a fault of the file or its disk. The other
/// variants mean that the call was refused, and has changed nothing.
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
    /// An earlier commit failed at a point where it may or may not have reached the disk. Reading still
    /// works.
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
    /// The id of the damaged page.
    pub page: u64,
    /// Where the damage is, in bytes from the start of the file.
    pub offset: u64,
    /// A description for people to read. Its wording may change between releases.
    pub what: String,
}

/// A damaged page of a bucket, with the keys that its parent says it may hold.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DamagedRange {
    /// What is wrong with the page.
    pub problem: Problem,
    /// The lowest key of the range. `None` if the page is the bucket's root, which has no parent.
    pub from: Option<Vec<u8>>,
    /// The first key after the range. `None` if the range goes on to the end of the bucket.
    pub before: Option<Vec<u8>>,
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "at byte {} (page {}), {}", self.offset, self.page, self.what)
    }
}
