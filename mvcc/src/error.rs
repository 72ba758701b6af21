use std::path::PathBuf;

use retcd_formats::{FormatError, Refusal, Revision};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Every member refuses this request alike: tell the client and go on.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// This member cannot do what the others can: it must stop.
    #[error(transparent)]
    Fault(Box<Fault>),
}

impl<T: Into<Fault>> From<T> for Error {
    fn from(fault: T) -> Error {
        Error::Fault(Box::new(fault.into()))
    }
}

const NEXT_STEP: &str = "restore this member from a backup, or remove it and add it again";

#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error(transparent)]
    Db(#[from] retcd_bolt::Error),
    #[error(transparent)]
    Disk(#[from] retcd_disk::DiskError),
    #[error("{}: at byte {offset}, in bucket {bucket}: {cause}; {NEXT_STEP}", path.display())]
    BadRow { path: PathBuf, offset: u64, bucket: &'static str, cause: FormatError },
    #[error("{}: the row of revision {}.{} has vanished; {NEXT_STEP}", path.display(), revision.main, revision.sub)]
    MissingRow { path: PathBuf, revision: Revision },
}
