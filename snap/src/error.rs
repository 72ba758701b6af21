//! The errors of snapshot files and backups. Each message names the file and says what to do next.

use std::path::PathBuf;

use retcd_disk::DiskError;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error(transparent)]
    Disk(#[from] DiskError),
    #[error(transparent)]
    Db(#[from] retcd_bolt::Error),
    /// One CRC covers a whole `.snap`, so `offset` is where the part that failed begins.
    #[error(
        "{} is damaged: at byte {offset}, {what}; run `retcdutl check` on the data dir; then repair it, replace this \
         member or restore it from a backup",
        path.display()
    )]
    Corrupt { path: PathBuf, offset: u64, what: String },
    #[error(
        "{} is cut short: it ends at byte {size} of {expected}; copy it again, or take a new backup",
        path.display()
    )]
    Cut { path: PathBuf, size: u64, expected: u64 },
    #[error(
        "{} is damaged: it does not match the SHA-256 at its byte {offset}; copy it again, or use \
         another backup",
        path.display()
    )]
    WrongHash { path: PathBuf, offset: u64 },
    #[error(
        "{} is not a database followed by its SHA-256: it ends at byte {size}; fetch it again",
        path.display()
    )]
    MissingHash { path: PathBuf, size: u64 },
    #[error("{} would leave less than {reserve_bytes} bytes free; make room on its disk", path.display())]
    NoRoom { path: PathBuf, reserve_bytes: u64 },
    #[error("{} is a {format} archive, not a backup; unpack it first", path.display())]
    Archive { path: PathBuf, format: &'static str },
}
