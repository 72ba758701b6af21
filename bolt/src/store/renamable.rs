//! A file that can be told its new path. A plain one goes on naming, in its errors, the path that it was
//! opened by.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use retcd_disk::{DiskError, File, Lock, Result};

#[derive(Debug)]
pub(crate) struct RenamableFile {
    file: Box<dyn File>,
    first_path: PathLink,
}

/// One of the paths that a file has had. Earlier ones are kept, because they may still be borrowed.
#[derive(Debug)]
struct PathLink {
    path: PathBuf,
    next: OnceLock<Box<PathLink>>,
}

impl RenamableFile {
    pub fn new(file: Box<dyn File>) -> RenamableFile {
        let first_path = PathLink::new(file.path());
        RenamableFile { file, first_path }
    }

    pub fn set_path(&self, path: &Path) {
        let mut link = Box::new(PathLink::new(path));
        // This is repeated only if another thread has just added a link.
        while let Err(refused) = self.last_path().next.set(link) {
            link = refused;
        }
    }

    fn last_path(&self) -> &PathLink {
        let mut link = &self.first_path;
        while let Some(next) = link.next.get() {
            link = next;
        }
        link
    }

    fn with_current_path(&self, mut error: DiskError) -> DiskError {
        if let DiskError::Io { path, .. } | DiskError::Locked { path, .. } = &mut error {
            *path = self.path().to_owned();
        }
        error
    }
}

impl PathLink {
    fn new(path: &Path) -> PathLink {
        PathLink { path: path.to_owned(), next: OnceLock::new() }
    }
}

impl File for RenamableFile {
    fn path(&self) -> &Path {
        &self.last_path().path
    }

    fn size(&self) -> Result<u64> {
        self.file.size().map_err(|error| self.with_current_path(error))
    }

    fn read_at(&self, buf: &mut [u8], offset: u64) -> Result<usize> {
        self.file.read_at(buf, offset).map_err(|error| self.with_current_path(error))
    }

    fn write_all_at(&self, bytes: &[u8], offset: u64) -> Result<()> {
        self.file.write_all_at(bytes, offset).map_err(|error| self.with_current_path(error))
    }

    fn set_size(&self, size: u64) -> Result<()> {
        self.file.set_size(size).map_err(|error| self.with_current_path(error))
    }

    fn allocate(&self, size: u64) -> Result<()> {
        self.file.allocate(size).map_err(|error| self.with_current_path(error))
    }

    fn sync_data(&self) -> Result<()> {
        self.file.sync_data().map_err(|error| self.with_current_path(error))
    }

    fn try_lock(&self, lock: Lock) -> Result<()> {
        self.file.try_lock(lock).map_err(|error| self.with_current_path(error))
    }

    fn os_file(&self) -> Option<&std::fs::File> {
        self.file.os_file()
    }

    fn identity(&self) -> Result<Option<u64>> {
        self.file.identity().map_err(|error| self.with_current_path(error))
    }

    fn start_writeback(&self, offset: u64, len: u64) {
        self.file.start_writeback(offset, len);
    }
}
