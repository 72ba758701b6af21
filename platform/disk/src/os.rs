//! The real disk: [`Disk`] and [`File`] on Linux's system calls, with the same kinds of lock as etcd takes.

use std::fs;
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::UNIX_EPOCH;

use rustix::io::Errno;

use crate::{Access, Disk, DiskError, File, Lock, LockHolder, Result, Stat};

/// The operating system's file system.
#[derive(Clone, Copy, Debug, Default)]
pub struct OsDisk;

impl Disk for OsDisk {
    fn open(&self, path: &Path, access: Access) -> Result<Box<dyn File>> {
        let file = fs::OpenOptions::new()
            .read(true)
            .write(access != Access::Read)
            .create(access == Access::Create)
            .mode(0o600)
            // Opening a named pipe would otherwise wait for its other end. Regular files ignore it.
            .custom_flags(libc::O_NONBLOCK)
            .open(path)
            .map_err(failed("open", path))?;
        Ok(Box::new(OsFile { file, path: path.to_owned(), is_locked: false.into() }))
    }

    fn stat(&self, path: &Path) -> Result<Option<Stat>> {
        match fs::metadata(path) {
            Ok(found) if found.is_dir() => Ok(Some(Stat::Dir)),
            Ok(found) => Ok(Some(Stat::File { size: found.len() })),
            Err(error) if error.kind() == io::ErrorKind::NotFound => match fs::read_link(path) {
                Ok(target) => {
                    let cause =
                        format!("it links to {}, which is missing; is its disk mounted?", target.display());
                    Err(DiskError::io("use", path, io::Error::other(cause)))
                }
                Err(_) => Ok(None),
            },
            Err(error) => Err(DiskError::io("look at", path, error)),
        }
    }

    fn list(&self, dir: &Path) -> Result<Vec<String>> {
        let mut names = Vec::new();
        for entry in fs::read_dir(dir).map_err(failed("list", dir))? {
            let entry = entry.map_err(failed("list", dir))?;
            names.push(entry.file_name().to_string_lossy().into_owned());
        }
        names.sort();
        Ok(names)
    }

    fn create_dir(&self, path: &Path) -> Result<()> {
        fs::DirBuilder::new().mode(0o700).create(path).map_err(failed("create", path))
    }

    fn rename(&self, from: &Path, to: &Path) -> Result<()> {
        fs::rename(from, to).map_err(failed("rename", from))
    }

    fn link(&self, from: &Path, to: &Path) -> Result<()> {
        fs::hard_link(from, to).map_err(failed("create the link", to))
    }

    fn remove_file(&self, path: &Path) -> Result<()> {
        fs::remove_file(path).map_err(failed("remove", path))
    }

    fn remove_dir(&self, path: &Path) -> Result<()> {
        fs::remove_dir(path).map_err(failed("remove", path))
    }

    fn sync_dir(&self, dir: &Path) -> Result<()> {
        fs::File::open(dir).and_then(|dir| dir.sync_all()).map_err(failed("sync", dir))
    }

    fn free_bytes(&self, path: &Path) -> Result<u64> {
        fs2::available_space(path).map_err(failed("measure free space at", path))
    }
}

#[derive(Debug)]
struct OsFile {
    file: fs::File,
    path: PathBuf,
    is_locked: AtomicBool,
}

/// Unlocks the file explicitly. Closing it is not enough, because a child process that another thread is just
/// starting shares the open file, and so its locks, for a moment.
impl Drop for OsFile {
    fn drop(&mut self) {
        if *self.is_locked.get_mut() {
            _ = fs2::FileExt::unlock(&self.file);
            _ = set_record_lock(&self.file, libc::F_UNLCK);
        }
    }
}

impl File for OsFile {
    fn path(&self) -> &Path {
        &self.path
    }

    fn size(&self) -> Result<u64> {
        Ok(self.file.metadata().map_err(failed("look at", &self.path))?.len())
    }

    fn read_at(&self, buf: &mut [u8], offset: u64) -> Result<usize> {
        let mut filled = 0;
        while filled < buf.len() {
            match self.file.read_at(&mut buf[filled..], offset + filled as u64) {
                Ok(0) => break,
                Ok(count) => filled += count,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(DiskError::io("read", &self.path, error)),
            }
        }
        Ok(filled)
    }

    fn write_all_at(&self, bytes: &[u8], offset: u64) -> Result<()> {
        self.file.write_all_at(bytes, offset).map_err(failed("write", &self.path))
    }

    fn set_size(&self, size: u64) -> Result<()> {
        self.file.set_len(size).map_err(failed("resize", &self.path))
    }

    fn allocate(&self, size: u64) -> Result<()> {
        if self.size()? >= size {
            return Ok(());
        }
        let reserve = || rustix::fs::fallocate(&self.file, rustix::fs::FallocateFlags::empty(), 0, size);
        match rustix::io::retry_on_intr(reserve) {
            Err(Errno::OPNOTSUPP | Errno::NOSYS) => self.set_size(size),
            result => result.map_err(failed("reserve space for", &self.path)),
        }
    }

    fn sync_data(&self) -> Result<()> {
        self.file.sync_data().map_err(failed("sync", &self.path))
    }

    fn try_lock(&self, lock: Lock) -> Result<()> {
        let attempt = match lock {
            Lock::Shared => fs2::FileExt::try_lock_shared(&self.file),
            Lock::Exclusive => fs2::FileExt::try_lock_exclusive(&self.file),
            Lock::Record => lock_record(&self.file),
        };
        if attempt.is_ok() {
            self.is_locked.store(true, Ordering::Relaxed);
        }
        attempt.map_err(|error| match error.kind() {
            io::ErrorKind::WouldBlock => {
                DiskError::Locked { path: self.path.clone(), holder: LockHolder::of(&self.file) }
            }
            _ => DiskError::io("lock", &self.path, error),
        })
    }

    fn os_file(&self) -> Option<&fs::File> {
        Some(&self.file)
    }
}

/// The inode number, mixed with the time of birth where the file system records it, because the number of a
/// removed file is soon used again. The device is left out, since its number can change with a restart.
pub(crate) fn identity_of(file: &fs::File, path: &Path) -> Result<u64> {
    let metadata = file.metadata().map_err(failed("look at", path))?;
    let birth = metadata.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    let birth_nanos = birth.unwrap_or_default().as_nanos() as u64;
    Ok(metadata.ino().rotate_left(32) ^ birth_nanos)
}

fn set_record_lock(file: &fs::File, kind: libc::c_int) -> nix::Result<libc::c_int> {
    let whole_file =
        libc::flock { l_type: kind as _, l_whence: libc::SEEK_SET as _, l_start: 0, l_len: 0, l_pid: 0 };
    nix::fcntl::fcntl(file, nix::fcntl::FcntlArg::F_OFD_SETLK(&whole_file))
}

/// Takes the lock that etcd takes on a WAL segment. Fails with `WouldBlock` if it is held.
fn lock_record(file: &fs::File) -> io::Result<()> {
    match set_record_lock(file, libc::F_WRLCK) {
        Ok(_) => Ok(()),
        Err(nix::errno::Errno::EACCES) => Err(io::ErrorKind::WouldBlock.into()),
        // Without OFD locks etcd falls back to flock, so that is the lock it would meet.
        Err(nix::errno::Errno::EINVAL) => fs2::FileExt::try_lock_exclusive(file),
        Err(errno) => Err(errno.into()),
    }
}

/// For `map_err`: adds the action and the path to an error.
fn failed<E: Into<io::Error>>(action: &'static str, path: &Path) -> impl FnOnce(E) -> DiskError {
    move |cause| DiskError::io(action, path, cause)
}
