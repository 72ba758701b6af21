//! Begins a new data dir, after checking that its place is empty and has room for the db and the log.

use std::path::Path;

use retcd_disk::{Disk, DiskError, OsDisk};
use retcd_repair::NewDir;

use super::files::{CountingDisk, Ownership, require_room};
use crate::{Exit, Result};

/// The start of the name of a salvage's scratch dir. That may have to be on the same mount as the new dir, so
/// it does not count against a dir being empty.
pub(super) const SCRATCH_PREFIX: &str = ".retcdutl-salvage-";

pub(super) fn begin(
    root: &Path,
    wal_dir: Option<&Path>,
    ownership: Ownership,
    db_bytes: u64,
) -> Result<NewDir> {
    let absolute =
        |path: &Path| std::path::absolute(path).map_err(|cause| DiskError::io("resolve", path, cause));
    let root = absolute(root)?;
    let wal_dir = wal_dir.map(absolute).transpose()?;
    require_empty("data-dir", &root)?;
    if let Some(dir) = &wal_dir {
        require_empty("wal-dir", dir)?;
    }
    let log_bytes = retcd_wal::WalOptions::default().segment_bytes;
    require_room(&root, db_bytes + if wal_dir.is_none() { log_bytes } else { 0 })?;
    if let Some(dir) = &wal_dir {
        require_room(dir, log_bytes)?;
    }
    Ok(NewDir::create(CountingDisk::for_writing(ownership), &root, wal_dir.as_deref())?)
}

fn require_empty(flag: &str, dir: &Path) -> Result {
    let names = if OsDisk.stat(dir)?.is_some() { OsDisk.list(dir)? } else { Vec::new() };
    match names.iter().find(|name| *name != NewDir::LOST_AND_FOUND && !name.starts_with(SCRATCH_PREFIX)) {
        None => Ok(()),
        Some(name) if name == NewDir::UNFINISHED => Err(Exit::Error.because(format_args!(
            "{flag} {dir:?} not empty: {name} is from a run that was interrupted, or still goes on; remove it"
        ))),
        Some(name) => Err(Exit::Error.because(format_args!(
            "{flag} {dir:?} not empty: it holds {name:?}; move that aside, or give a new dir"
        ))),
    }
}
