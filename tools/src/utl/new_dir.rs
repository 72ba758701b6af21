//! A data dir that appears whole or not at all.

use std::fs;
use std::path::{Path, PathBuf};

use retcd_core::DataDir;
use retcd_disk::{Disk, DiskError, OsDisk, parent_dir};

use super::files::{Files, Ownership, require_room};
use crate::{Exit, Result};

/// What `member` is called until it is whole. No server looks there.
const UNFINISHED: &str = "member.unfinished";
/// The one thing in a fresh mount point.
const LOST_AND_FOUND: &str = "lost+found";

/// Of the dir that a salvage works in, which may have to be on the same mount.
pub(super) const SCRATCH_PREFIX: &str = ".retcdutl-salvage-";

/// Dropping it unfinished removes all that it made.
pub(super) struct NewDir {
    root: PathBuf,
    dir: DataDir,
    /// Outermost first.
    made_dirs: Vec<PathBuf>,
    /// Those that were empty, so that all in them is ours.
    filled_dirs: Vec<PathBuf>,
}

impl NewDir {
    /// `root` and `wal_dir` must be missing or empty.
    pub fn create(
        root: &Path,
        wal_dir: Option<&Path>,
        ownership: Ownership,
        db_bytes: u64,
    ) -> Result<NewDir> {
        let absolute =
            |path: &Path| std::path::absolute(path).map_err(|cause| DiskError::io("resolve", path, cause));
        let (root, wal_dir) = (absolute(root)?, wal_dir.map(absolute).transpose()?);
        require_empty("data-dir", &root)?;
        wal_dir.iter().try_for_each(|dir| require_empty("wal-dir", dir))?;
        let log_bytes = retcd_wal::Options::default().segment_bytes;
        require_room(&root, db_bytes + if wal_dir.is_none() { log_bytes } else { 0 })?;
        wal_dir.iter().try_for_each(|dir| require_room(dir, log_bytes))?;

        let unfinished = root.join(UNFINISHED);
        let wal_dir = wal_dir.map(|dir| {
            dir.strip_prefix(root.join("member")).map_or(dir.clone(), |rest| unfinished.join(rest))
        });
        let dir = DataDir::of_member(Files::for_writing(ownership), &unfinished, wal_dir.as_deref());
        let mut new = NewDir { root, dir, made_dirs: Vec::new(), filled_dirs: Vec::new() };
        new.make_dirs(&new.root.clone())?;
        // This fails for the second of two that race, before it could remove the work of the first.
        new.dir.disk().create_dir(&unfinished)?;
        new.made_dirs.push(unfinished.clone());
        new.filled_dirs.push(unfinished);
        for dir in [new.dir.snaps().path().to_owned(), new.dir.wal().to_owned()] {
            new.make_dirs(&dir)?;
            new.filled_dirs.push(dir);
        }
        Ok(new)
    }

    pub fn dir(&self) -> &DataDir {
        &self.dir
    }

    /// The files must be synced already.
    pub fn finish(mut self) -> Result {
        OsDisk.rename(&self.root.join(UNFINISHED), &self.root.join("member"))?;
        self.filled_dirs.push(self.root.join("member"));
        self.made_dirs.push(self.root.join("member"));
        OsDisk.sync_dir(&self.root)?;
        self.made_dirs.clear();
        self.filled_dirs.clear();
        Ok(())
    }

    fn make_dirs(&mut self, path: &Path) -> Result {
        if OsDisk.stat(path)?.is_none() {
            self.make_dirs(parent_dir(path))?;
            self.dir.disk().create_dir(path)?;
            self.made_dirs.push(path.to_owned());
            OsDisk.sync_dir(parent_dir(path))?;
        }
        Ok(())
    }
}

impl Drop for NewDir {
    fn drop(&mut self) {
        // An error is on its way to the user already, and says more than another would.
        let entries = self.filled_dirs.iter().flat_map(fs::read_dir).flatten().flatten();
        for entry in entries.filter(|entry| entry.file_name() != LOST_AND_FOUND) {
            _ = fs::remove_file(entry.path()).or_else(|_| fs::remove_dir_all(entry.path()));
        }
        self.made_dirs.iter().rev().for_each(|dir| _ = fs::remove_dir(dir));
    }
}

fn require_empty(flag: &str, dir: &Path) -> Result {
    let names = if OsDisk.stat(dir)?.is_some() { OsDisk.list(dir)? } else { Vec::new() };
    match names.iter().find(|name| *name != LOST_AND_FOUND && !name.starts_with(SCRATCH_PREFIX)) {
        None => Ok(()),
        Some(name) if name == UNFINISHED => Err(Exit::Error.because(format_args!(
            "{flag} {dir:?} not empty: {name} is from a run that was interrupted, or still goes on; remove it"
        ))),
        Some(name) => Err(Exit::Error.because(format_args!(
            "{flag} {dir:?} not empty: it holds {name:?}; move that aside, or give a new dir"
        ))),
    }
}
