//! The real disk, as retcdutl uses it. It counts the bytes that are read and written, for the progress bar,
//! and gives each file and dir that it creates the right owner and mode.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use retcd_disk::{Access, Disk, DiskError, File, Lock, OsDisk, Result, Stat};

use crate::Exit;
use crate::layout::human_bytes;

const PRIVATE_FILE: u32 = 0o600;
const PRIVATE_DIR: u32 = 0o700;

static BYTES_MOVED: AtomicU64 = AtomicU64::new(0);

/// A [`Disk`] that counts bytes, and applies the [`Ownership`], if there is one, to what it creates.
#[derive(Debug)]
pub(super) struct CountingDisk(Option<Ownership>);

/// The owner and the modes for new files. Without this, a tool that runs as root would leave files that the
/// server's user cannot open.
#[derive(Clone, Copy, Debug)]
pub(super) struct Ownership {
    user: u32,
    group: u32,
    file_mode: u32,
    dir_mode: u32,
    /// Set if the new files replace old ones. Then failing to keep the user is an error.
    needs_user: bool,
}

/// A file that adds its reads and writes to `BYTES_MOVED`.
#[derive(Debug)]
struct CountingFile(Box<dyn File>);

impl CountingDisk {
    pub fn for_reading() -> Arc<dyn Disk> {
        Arc::new(CountingDisk(None))
    }

    pub fn for_writing(ownership: Ownership) -> Arc<dyn Disk> {
        Arc::new(CountingDisk(Some(ownership)))
    }

    /// The bytes that this process has read and written so far.
    pub fn bytes_moved() -> u64 {
        BYTES_MOVED.load(Ordering::Relaxed)
    }
}

impl Ownership {
    /// The owner and mode of a file that is to be replaced.
    pub fn of_original(path: &Path) -> Result<Ownership> {
        let found = examine(path)?;
        let user = found.uid();
        let group = found.gid();
        let file_mode = found.mode() & 0o777;
        Ok(Ownership { user, group, file_mode, dir_mode: PRIVATE_DIR, needs_user: true })
    }

    /// The owner of `dir`, which is applied only if this process may change owners, and the modes of `file`
    /// and `dir`. The owner always gets read and write access, since a server must be able to write.
    pub fn suggested_by(dir: &Path, file: &Path) -> Result<Ownership> {
        let found = examine(dir)?;
        let file_mode = PRIVATE_FILE | fs::metadata(file).map_or(0, |file| file.mode() & 0o666);
        let dir_mode = PRIVATE_DIR | if found.is_dir() { found.mode() & 0o755 } else { 0 };
        Ok(Ownership { user: found.uid(), group: found.gid(), file_mode, dir_mode, needs_user: false })
    }

    /// Applies the owner and the mode to a new file or dir.
    fn give(self, file: &fs::File, path: &Path) -> Result<()> {
        let attempt = || {
            let given = fchown(file, Some(self.user), Some(self.group));
            let found = file.metadata()?;
            if self.needs_user && found.uid() != self.user {
                return given;
            }
            let mode = if found.is_file() { self.file_mode } else { self.dir_mode };
            // The old group's rights must not pass to another group.
            file.set_permissions(Permissions::from_mode(if given.is_ok() { mode } else { mode & !0o070 }))
        };
        attempt().map_err(|cause| DiskError::io("keep the owner and mode of", path, cause))
    }
}

fn examine(path: &Path) -> Result<fs::Metadata> {
    fs::metadata(path).map_err(|cause| DiskError::io("examine", path, cause))
}

/// The path itself, or the nearest of its ancestors that exists.
pub(super) fn nearest_existing(path: &Path) -> &Path {
    path.ancestors().find(|ancestor| ancestor.exists()).unwrap_or(Path::new("."))
}

/// Fails unless `bytes` are free on the file system that holds `path`, or that will hold it once it is
/// created.
pub(super) fn require_room(path: &Path, bytes: u64) -> crate::Result {
    let existing = nearest_existing(path);
    let free = OsDisk.free_bytes(existing)?;
    if free < bytes {
        return Err(Exit::Error.because(format_args!(
            "this needs {}, and the file system of {} has {} free; make room there first",
            human_bytes(bytes),
            existing.display(),
            human_bytes(free)
        )));
    }
    Ok(())
}

impl Disk for CountingDisk {
    fn open(&self, path: &Path, access: Access) -> Result<Box<dyn File>> {
        let file = OsDisk.open(path, access)?;
        if let (Access::Create, Some(ownership), Some(os_file)) = (access, self.0, file.os_file()) {
            ownership.give(os_file, path)?;
        }
        Ok(Box::new(CountingFile(file)))
    }

    fn create_dir(&self, path: &Path) -> Result<()> {
        OsDisk.create_dir(path)?;
        let dir = fs::File::open(path).map_err(|cause| DiskError::io("open", path, cause))?;
        if let Some(ownership) = self.0 {
            ownership.give(&dir, path)?;
        }
        Ok(())
    }

    fn stat(&self, path: &Path) -> Result<Option<Stat>> {
        OsDisk.stat(path)
    }

    fn list(&self, dir: &Path) -> Result<Vec<String>> {
        OsDisk.list(dir)
    }

    fn rename(&self, from: &Path, to: &Path) -> Result<()> {
        OsDisk.rename(from, to)
    }

    fn link(&self, from: &Path, to: &Path) -> Result<()> {
        OsDisk.link(from, to)
    }

    fn remove_file(&self, path: &Path) -> Result<()> {
        OsDisk.remove_file(path)
    }

    fn remove_dir(&self, path: &Path) -> Result<()> {
        OsDisk.remove_dir(path)
    }

    fn sync_dir(&self, dir: &Path) -> Result<()> {
        OsDisk.sync_dir(dir)
    }

    fn free_bytes(&self, path: &Path) -> Result<u64> {
        OsDisk.free_bytes(path)
    }
}

impl File for CountingFile {
    fn read_at(&self, buf: &mut [u8], offset: u64) -> Result<usize> {
        BYTES_MOVED.fetch_add(buf.len() as u64, Ordering::Relaxed);
        self.0.read_at(buf, offset)
    }

    fn write_all_at(&self, bytes: &[u8], offset: u64) -> Result<()> {
        BYTES_MOVED.fetch_add(bytes.len() as u64, Ordering::Relaxed);
        self.0.write_all_at(bytes, offset)
    }

    fn path(&self) -> &Path {
        self.0.path()
    }

    fn size(&self) -> Result<u64> {
        self.0.size()
    }

    fn set_size(&self, size: u64) -> Result<()> {
        self.0.set_size(size)
    }

    fn allocate(&self, size: u64) -> Result<()> {
        self.0.allocate(size)
    }

    fn sync_data(&self) -> Result<()> {
        self.0.sync_data()
    }

    fn try_lock(&self, lock: Lock) -> Result<()> {
        self.0.try_lock(lock)
    }

    fn identity(&self) -> Result<Option<u64>> {
        self.0.identity()
    }

    fn os_file(&self) -> Option<&fs::File> {
        self.0.os_file()
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn room_is_measured_where_the_path_will_be() {
        let path = std::env::temp_dir().join("not/made/yet");
        assert!(super::require_room(&path, 1).is_ok());
        assert!(super::require_room(&path, u64::MAX).unwrap_err().message.contains("needs 18 EB"));
    }
}
