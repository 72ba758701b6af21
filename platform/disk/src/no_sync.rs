//! A disk whose syncs do nothing, for `--unsafe-no-fsync`.

use std::path::Path;

use crate::{Access, Disk, File, Lock, Result, Stat};

/// Wraps a disk or file, and forwards every call except the syncs. What is written survives the end of the
/// process, but may not survive a crash of the machine.
#[derive(Debug)]
pub struct NoSync<T>(pub T);

impl<D: Disk> Disk for NoSync<D> {
    fn sync_dir(&self, _dir: &Path) -> Result<()> {
        Ok(())
    }

    fn open(&self, path: &Path, access: Access) -> Result<Box<dyn File>> {
        Ok(Box::new(NoSync(self.0.open(path, access)?)))
    }

    fn stat(&self, path: &Path) -> Result<Option<Stat>> {
        self.0.stat(path)
    }

    fn list(&self, dir: &Path) -> Result<Vec<String>> {
        self.0.list(dir)
    }

    fn create_dir(&self, path: &Path) -> Result<()> {
        self.0.create_dir(path)
    }

    fn rename(&self, from: &Path, to: &Path) -> Result<()> {
        self.0.rename(from, to)
    }

    fn link(&self, from: &Path, to: &Path) -> Result<()> {
        self.0.link(from, to)
    }

    fn remove_file(&self, path: &Path) -> Result<()> {
        self.0.remove_file(path)
    }

    fn remove_dir(&self, path: &Path) -> Result<()> {
        self.0.remove_dir(path)
    }

    fn free_bytes(&self, path: &Path) -> Result<u64> {
        self.0.free_bytes(path)
    }
}

impl File for NoSync<Box<dyn File>> {
    fn sync_data(&self) -> Result<()> {
        Ok(())
    }

    fn start_writeback(&self, _offset: u64, _len: u64) {}

    fn path(&self) -> &Path {
        self.0.path()
    }

    fn size(&self) -> Result<u64> {
        self.0.size()
    }

    fn read_at(&self, buf: &mut [u8], offset: u64) -> Result<usize> {
        self.0.read_at(buf, offset)
    }

    fn write_all_at(&self, bytes: &[u8], offset: u64) -> Result<()> {
        self.0.write_all_at(bytes, offset)
    }

    fn set_size(&self, size: u64) -> Result<()> {
        self.0.set_size(size)
    }

    fn allocate(&self, size: u64) -> Result<()> {
        self.0.allocate(size)
    }

    fn try_lock(&self, lock: Lock) -> Result<()> {
        self.0.try_lock(lock)
    }

    fn identity(&self) -> Result<Option<u64>> {
        self.0.identity()
    }

    fn os_file(&self) -> Option<&std::fs::File> {
        self.0.os_file()
    }
}
