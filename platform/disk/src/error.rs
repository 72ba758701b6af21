//! The error of every file operation. It names the action and the path, and gives advice where the cause is
//! one that an operator can fix.

use std::io;
use std::path::{Path, PathBuf};

use crate::LockHolder;

pub type Result<T> = std::result::Result<T, DiskError>;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum DiskError {
    #[error("cannot {action} {}: {cause}{}", path.display(), advice(cause))]
    Io { action: &'static str, path: PathBuf, cause: io::Error },
    #[error("{} is locked by {}; stop that process first", path.display(), describe(holder))]
    Locked { path: PathBuf, holder: Option<LockHolder> },
}

impl DiskError {
    pub fn io(action: &'static str, path: &Path, cause: impl Into<io::Error>) -> DiskError {
        DiskError::Io { action, path: path.to_owned(), cause: cause.into() }
    }

    pub fn kind(&self) -> io::ErrorKind {
        match self {
            DiskError::Io { cause, .. } => cause.kind(),
            DiskError::Locked { .. } => io::ErrorKind::WouldBlock,
        }
    }
}

fn advice(cause: &io::Error) -> &'static str {
    match cause.kind() {
        io::ErrorKind::PermissionDenied => "; check its owner and mode, or run as its owner",
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => "; free space on that file system",
        io::ErrorKind::ReadOnlyFilesystem => "; mount that file system for writing",
        _ => "",
    }
}

fn describe(holder: &Option<LockHolder>) -> String {
    match holder {
        Some(holder) => holder.to_string(),
        None => "a process that is not visible from here (another container or user?)".to_owned(),
    }
}
