//! Writes a file under a temporary name, and renames it once it is whole and synced. So a crash or an
//! abandoned transfer never leaves part of a file under the final name.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use retcd_disk::{Access, Disk, File, Lock, Stat, parent_dir};

use crate::Result;

/// A growing file is synced at this interval. Otherwise gigabytes could pile up unwritten, and stall the
/// log's syncs later.
const SYNC_INTERVAL_BYTES: u64 = 1 << 25;

/// A database arriving from the leader. Dropping it unfinished removes what has arrived.
#[derive(Debug)]
pub struct IncomingDb(pub(crate) NewFile);

impl IncomingDb {
    /// Appends bytes. After a failure the transfer can only be dropped.
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.0.write(bytes)
    }

    /// The temporary path that the file has until it is finished.
    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// Syncs the file, gives it its `.snap.db` name durably, and returns that path.
    pub fn finish(self) -> Result<PathBuf> {
        self.0.finish()
    }
}

/// A file that gets its name only once it is whole.
#[derive(Debug)]
pub(crate) struct NewFile {
    disk: Arc<dyn Disk>,
    file: Box<dyn File>,
    len: u64,
    destination: PathBuf,
    is_renamed: bool,
}

impl NewFile {
    /// Begins an empty file that is to become `name`. Its temporary name starts with `tmp`, so etcd too
    /// removes it when it starts.
    pub fn create(disk: Arc<dyn Disk>, dir: &Path, name: &str) -> Result<NewFile> {
        let path = dir.join(format!("tmp-{name}.part"));
        let file = loop {
            let file = disk.open(&path, Access::Create)?;
            // Two transfers of one snapshot must not mix their bytes.
            file.try_lock(Lock::Exclusive)?;
            // Another transfer may have finished just before the lock was taken. This handle then leads to
            // the file that it has renamed, which must not be emptied, so the path is opened again.
            if disk.stat(&path)? == Some(Stat::File { size: file.size()? }) {
                break file;
            }
        };
        let new = NewFile { disk, file, len: 0, destination: dir.join(name), is_renamed: false };
        new.file.set_size(0)?;
        Ok(new)
    }

    /// The temporary path that the file has until it is finished.
    pub fn path(&self) -> &Path {
        self.file.path()
    }

    /// The free space on the file's disk.
    pub fn free_bytes(&self) -> Result<u64> {
        Ok(self.disk.free_bytes(parent_dir(&self.destination))?)
    }

    pub fn size_bytes(&self) -> u64 {
        self.len
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        let start = self.len;
        self.file.write_all_at(bytes, start)?;
        self.len += bytes.len() as u64;
        if start / SYNC_INTERVAL_BYTES != self.len / SYNC_INTERVAL_BYTES {
            self.file.sync_data()?;
        }
        Ok(())
    }

    /// Syncs the file and gives it its name durably. The file is then closed, which releases its lock.
    pub fn finish(mut self) -> Result<PathBuf> {
        self.file.sync_data()?;
        self.disk.rename(self.file.path(), &self.destination)?;
        self.is_renamed = true;
        self.disk.sync_dir(parent_dir(&self.destination))?;
        Ok(self.destination.clone())
    }
}

impl Drop for NewFile {
    fn drop(&mut self) {
        if !self.is_renamed {
            // If this fails too, the next start clears the file away.
            _ = self.disk.remove_file(self.file.path());
        }
    }
}
