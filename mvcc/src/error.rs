//! The store's errors. They separate a request that every member refuses alike from a fault of this member's
//! db or disk, because apply goes on after the first and must stop at the second.

use std::path::PathBuf;

use retcd_formats::{FormatError, Refusal, RowRevision};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Every member refuses this request alike. The client is told, and the member goes on.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// This member cannot do what the others can, so it must stop.
    #[error(transparent)]
    Fault(Box<StoreFault>),
}

impl<T: Into<StoreFault>> From<T> for Error {
    fn from(fault: T) -> Error {
        Error::Fault(Box::new(fault.into()))
    }
}

const NEXT_STEP: &str = "restore this member from a backup, or remove it and add it again";

/// A failure of this member's disk, or damage in its db.
#[derive(Debug, thiserror::Error)]
pub enum StoreFault {
    #[error(transparent)]
    Db(#[from] retcd_bolt::Error),
    #[error(transparent)]
    Disk(#[from] retcd_disk::DiskError),
    #[error("{}: at byte {offset}, in bucket {bucket}: {cause}; {NEXT_STEP}", path.display())]
    BadRow { path: PathBuf, offset: u64, bucket: &'static str, cause: FormatError },
    #[error("{}: the row of revision {}.{} has vanished; {NEXT_STEP}", path.display(), revision.main, revision.sub)]
    MissingRow { path: PathBuf, revision: RowRevision },
}
