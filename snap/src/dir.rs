//! The `member/snap` directory: saving, listing, installing and removing the files in it.
//!
//! Saving, installing and keeping are durable when they return. Removals are not synced.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use retcd_disk::{Disk, Stat};
use retcd_formats::{LogIndex, raftpb};

use crate::incoming::NewFile;
use crate::name::{kept_db_name, parse_kept_db_name, parse_received_db_name, received_db_name};
use crate::{Error, Evidence, IncomingBackup, IncomingDb, Result, SnapName, encode_snap, read_snap_file};

/// The db out of a peer's backup, until it replaces `db`. etcd and retcd both remove this file at start.
const RECEIVED_BACKUP: &str = "db.tmp.healing";

/// A data dir's `member/snap`. A missing directory reads as an empty one.
#[derive(Clone, Debug)]
pub struct SnapDir {
    disk: Arc<dyn Disk>,
    dir: PathBuf,
}

impl SnapDir {
    pub fn new(disk: Arc<dyn Disk>, dir: PathBuf) -> SnapDir {
        SnapDir { disk, dir }
    }

    pub fn path(&self) -> &Path {
        &self.dir
    }

    pub fn db_path(&self) -> PathBuf {
        self.dir.join("db")
    }

    pub fn snap_path(&self, name: SnapName) -> PathBuf {
        self.dir.join(name.to_string())
    }

    /// The `.snap` files, newest first.
    pub fn list(&self) -> Result<Vec<SnapName>> {
        self.newest_first(SnapName::parse)
    }

    /// Reads a `.snap` file, and checks that its term and index are those in its name.
    pub fn load(&self, name: SnapName) -> Result<raftpb::Snapshot> {
        let path = self.snap_path(name);
        let snapshot = read_snap_file(&*self.disk, &path)?;
        let found = SnapName::of(&snapshot);
        if found != name {
            return Err(Error::Corrupt { path, offset: 0, what: format!("the content is that of {found}") });
        }
        Ok(snapshot)
    }

    pub fn save(&self, snapshot: &raftpb::Snapshot) -> Result<()> {
        let mut file = NewFile::create(self.disk.clone(), &self.dir, &SnapName::of(snapshot).to_string())?;
        file.write(&encode_snap(snapshot))?;
        file.finish()?;
        Ok(())
    }

    /// Begins the `.snap.db` for the snapshot at `index`. Fails while another is arriving for it.
    pub fn receive_db(&self, index: LogIndex) -> Result<IncomingDb> {
        NewFile::create(self.disk.clone(), &self.dir, &received_db_name(index)).map(IncomingDb)
    }

    /// The `.snap.db` for the snapshot at `index`, if it has arrived and is not yet installed.
    pub fn received_db(&self, index: LogIndex) -> Result<Option<PathBuf>> {
        let path = self.received_db_path(index);
        Ok(self.disk.stat(&path)?.map(|_| path))
    }

    /// Renames the `.snap.db` for `index` over the `db`. Whoever has the old `db` open keeps that file, and
    /// its lock with it.
    pub fn install_db(&self, index: LogIndex) -> Result<()> {
        self.disk.rename(&self.received_db_path(index), &self.db_path())?;
        Ok(self.disk.sync_dir(&self.dir)?)
    }

    /// Begins to receive a peer's backup. Fails while another is arriving.
    pub fn receive_backup(&self) -> Result<IncomingBackup> {
        NewFile::create(self.disk.clone(), &self.dir, RECEIVED_BACKUP).map(IncomingBackup::new)
    }

    /// Removes the db of a received backup, if there is one that has not replaced `db`.
    pub fn discard_received_backup(&self) {
        // If the file cannot be removed now, the next backup replaces it or the next start removes it.
        _ = self.disk.remove_file(&self.dir.join(RECEIVED_BACKUP));
    }

    /// Gives `db` a second name, under which it outlasts being replaced by a db at `index`, and returns that
    /// path. If the name exists, as it does when a crash has cut the replacement short, that file is kept.
    ///
    /// A damaged db displaces any that was kept before, so that a failing disk does not fill up with them.
    pub fn keep_db(&self, evidence: Evidence, index: LogIndex) -> Result<PathBuf> {
        let name = kept_db_name(evidence, index);
        let path = self.dir.join(&name);
        if self.disk.stat(&path)?.is_none() {
            self.disk.link(&self.db_path(), &path)?;
        }
        self.disk.sync_dir(&self.dir)?;
        if evidence == Evidence::Damaged {
            let mut displaced = self.names()?;
            displaced.retain(|other| *other != name && parse_kept_db_name(other) == Some(Evidence::Damaged));
            self.remove(displaced.into_iter().map(|other| self.dir.join(other)))?;
        }
        Ok(path)
    }

    /// The dbs that have been kept as evidence, sorted by name.
    pub fn kept_dbs(&self) -> Result<Vec<PathBuf>> {
        let kept = self.names()?.into_iter().filter(|name| parse_kept_db_name(name).is_some());
        Ok(kept.map(|name| self.dir.join(name)).collect())
    }

    /// Removes all but the newest `keep` `.snap` files; 0 keeps all. The one at `recorded_index`, from
    /// which a start would begin, stays even if newer ones are waiting for their record in the log.
    pub fn purge(&self, keep: usize, recorded_index: LogIndex) -> Result<Vec<PathBuf>> {
        if keep == 0 {
            return Ok(Vec::new());
        }
        let old = self.list()?.into_iter().skip(keep).filter(|name| name.index < recorded_index);
        self.remove(old.map(|name| self.snap_path(name)))
    }

    /// Removes the `.snap.db` files that a db at `index` has overtaken. Any other may be about to be
    /// installed.
    pub fn remove_received_before(&self, index: LogIndex) -> Result<Vec<PathBuf>> {
        let overtaken = self.newest_first(parse_received_db_name)?.into_iter().filter(|&older| older < index);
        self.remove(overtaken.map(|index| self.received_db_path(index)))
    }

    /// Removes the files of snapshots beyond the log's last entry, whose installation a crash has cut short.
    pub fn remove_after(&self, last_index: LogIndex) -> Result<()> {
        let snaps = self.list()?.into_iter().filter(|name| name.index > last_index);
        self.remove(snaps.map(|name| self.snap_path(name)))?;
        let dbs = self.newest_first(parse_received_db_name)?.into_iter().filter(|&index| index > last_index);
        self.remove(dbs.map(|index| self.received_db_path(index)))?;
        Ok(())
    }

    /// Removes what interrupted transfers and defragmentations left. None may be running.
    pub fn remove_leftovers(&self) -> Result<()> {
        let mut leftovers = Vec::new();
        for name in self.names()? {
            let is_temporary = name.starts_with("tmp") || name.starts_with("db.tmp");
            if !is_temporary {
                continue;
            }
            let path = self.dir.join(name);
            if let Some(Stat::File { .. }) = self.disk.stat(&path)? {
                leftovers.push(path);
            }
        }
        self.remove(leftovers.into_iter())?;
        Ok(())
    }

    fn received_db_path(&self, index: LogIndex) -> PathBuf {
        self.dir.join(received_db_name(index))
    }

    /// The names that `parse` accepts, newest first. Their numbers have a fixed width, so sorting by name
    /// sorts by age.
    fn newest_first<T>(&self, parse: fn(&str) -> Option<T>) -> Result<Vec<T>> {
        Ok(self.names()?.iter().rev().filter_map(|name| parse(name)).collect())
    }

    fn names(&self) -> Result<Vec<String>> {
        match self.disk.stat(&self.dir)? {
            Some(_) => Ok(self.disk.list(&self.dir)?),
            None => Ok(Vec::new()),
        }
    }

    /// Removes files and returns their paths. The directory is not synced, because a file that a crash brings
    /// back is simply removed again.
    fn remove(&self, paths: impl Iterator<Item = PathBuf>) -> Result<Vec<PathBuf>> {
        let mut removed = Vec::new();
        for path in paths {
            self.disk.remove_file(&path)?;
            removed.push(path);
        }
        Ok(removed)
    }
}
