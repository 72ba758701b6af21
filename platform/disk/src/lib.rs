//! The one way retcd touches files: a small trait with a real and a simulated disk behind it.
//! Internal to retcd, but for the items that `retcd-bolt` re-exports.
//!
//! Nothing is durable until it is synced: a file's bytes by [`File::sync_data`], its name by
//! [`Disk::sync_dir`]. [`SimDisk`] holds callers to exactly that.
//!
//! ```
//! use retcd_disk::{Access, Disk, SimDisk};
//!
//! let disk = SimDisk::new();
//! let file = disk.open("/log".as_ref(), Access::Create)?;
//! file.write_all_at(b"kept", 0)?;
//! file.sync_data()?;
//! disk.sync_dir("/".as_ref())?;
//! file.write_all_at(b"lost", 0)?;
//! disk.crash_losing_everything_unsynced();
//! assert_eq!(disk.open("/log".as_ref(), Access::Read)?.read_all(100)?, b"kept");
//! # Ok::<(), retcd_disk::DiskError>(())
//! ```

mod error;
mod flusher;
mod holder;
mod no_sync;
mod os;
mod sim;
mod uncached;
mod unlinked;

use std::fmt::Debug;
use std::io;
use std::path::Path;

pub use error::{DiskError, Result};
pub use flusher::Flusher;
pub use holder::{LockHolder, is_locked_for_writing};
pub use no_sync::NoSync;
pub use os::OsDisk;
pub use sim::{DiskFault, SimDisk};
pub use uncached::Uncached;
pub use unlinked::Unlinked;

/// A file system. Symbolic links are followed.
pub trait Disk: Debug + Send + Sync {
    fn open(&self, path: &Path, access: Access) -> Result<Box<dyn File>>;
    /// What is at `path`, or `None` if nothing is. A dangling link is an error, because it usually means an
    /// unmounted disk.
    fn stat(&self, path: &Path) -> Result<Option<Stat>>;
    /// The names in a directory, sorted.
    fn list(&self, dir: &Path) -> Result<Vec<String>>;
    /// Creates one directory, with mode 0700.
    fn create_dir(&self, path: &Path) -> Result<()>;
    /// Atomically replaces `to`, which must be in the same directory as `from`.
    fn rename(&self, from: &Path, to: &Path) -> Result<()>;
    fn remove_file(&self, path: &Path) -> Result<()>;
    /// Removes an empty directory.
    fn remove_dir(&self, path: &Path) -> Result<()>;
    /// Makes earlier creations, renames and removals in `dir` durable.
    fn sync_dir(&self, dir: &Path) -> Result<()>;
    /// Bytes that can still be written on the file system holding `path`.
    fn free_bytes(&self, path: &Path) -> Result<u64>;

    /// Gives the file `from` the second name `to`, which must be new and in the same directory. The name is
    /// durable after [`sync_dir`](Disk::sync_dir). Unless a disk implements this, it fails as unsupported.
    fn link(&self, from: &Path, to: &Path) -> Result<()> {
        let cause = format!("this disk cannot give it the second name {}", to.display());
        Err(DiskError::io("link", from, io::Error::new(io::ErrorKind::Unsupported, cause)))
    }

    /// Creates a directory and its missing parents, durably.
    fn create_dir_all(&self, path: &Path) -> Result<()> {
        if self.stat(path)?.is_none() {
            let parent = parent_dir(path);
            self.create_dir_all(parent)?;
            self.create_dir(path)?;
            self.sync_dir(parent)?;
        }
        Ok(())
    }
}

/// An open file. Dropping it releases its locks.
pub trait File: Debug + Send + Sync {
    /// The path it was opened by, for messages.
    fn path(&self) -> &Path;
    fn size(&self) -> Result<u64>;
    /// Fills `buf`, or as much of it as the file holds, and returns the count.
    fn read_at(&self, buf: &mut [u8], offset: u64) -> Result<usize>;
    fn write_all_at(&self, bytes: &[u8], offset: u64) -> Result<()>;
    /// Cuts the file, or extends it with zeros.
    fn set_size(&self, size: u64) -> Result<()>;
    /// Extends the file with zeros to at least `size`, reserving the space where the file system can.
    fn allocate(&self, size: u64) -> Result<()>;
    /// Makes the contents and the size durable. After a failure nothing is known of either: never retry.
    fn sync_data(&self) -> Result<()>;
    /// Takes the lock, or fails at once with [`DiskError::Locked`].
    fn try_lock(&self, lock: Lock) -> Result<()>;
    /// The operating system's file, for mapping. `None` on a simulated disk.
    fn os_file(&self) -> Option<&std::fs::File>;

    /// A number that tells this file from a copy of it, and from one that has since taken its name. Writes
    /// and renames leave it as it is. `None` if the disk has no such number.
    fn identity(&self) -> Result<Option<u64>> {
        self.os_file().map(|file| os::identity_of(file, self.path())).transpose()
    }

    /// A hint that bytes just written will be synced soon, so the device may as well begin.
    fn start_writeback(&self, offset: u64, len: u64) {
        if let (Some(file), Some(len)) = (self.os_file(), std::num::NonZero::new(len)) {
            // For dirty pages, this advice starts the writeback and drops nothing from the cache.
            _ = rustix::fs::fadvise(file, offset, Some(len), rustix::fs::Advice::DontNeed);
        }
    }

    /// Fills `buf`, and fails if the file ends first.
    fn read_exact_at(&self, buf: &mut [u8], offset: u64) -> Result<()> {
        if self.read_at(buf, offset)? < buf.len() {
            let cause = format!("the file ends before byte {}", offset.saturating_add(buf.len() as u64));
            return Err(DiskError::io(
                "read",
                self.path(),
                io::Error::new(io::ErrorKind::UnexpectedEof, cause),
            ));
        }
        Ok(())
    }

    /// Reads the whole file. Fails if it is larger than `bytes_max`.
    fn read_all(&self, bytes_max: u64) -> Result<Vec<u8>> {
        let size = self.size()?;
        if size > bytes_max {
            let cause = format!("it holds {size} bytes, and at most {bytes_max} are expected");
            return Err(DiskError::io(
                "read",
                self.path(),
                io::Error::new(io::ErrorKind::FileTooLarge, cause),
            ));
        }
        let mut bytes = vec![0; size as usize];
        self.read_exact_at(&mut bytes, 0)?;
        Ok(bytes)
    }
}

/// How a file is opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    /// Read and write a file that exists.
    Write,
    /// Read and write, creating the file with mode 0600 if it is missing. What it holds is kept,
    /// so that it can be locked before it is changed.
    Create,
}

/// An advisory lock. Linux has two families of them, `flock` and record locks, which ignore each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lock {
    /// `flock(LOCK_SH)`.
    Shared,
    /// `flock(LOCK_EX)`.
    Exclusive,
    /// An open file description write lock (`F_OFD_SETLK`) on the whole file.
    Record,
}

/// What a path leads to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stat {
    Dir,
    File { size: u64 },
}

/// The directory that holds `path`: `.` for a bare name.
pub fn parent_dir(path: &Path) -> &Path {
    match path.parent() {
        Some(parent) if parent.as_os_str().is_empty() => Path::new("."),
        Some(parent) => parent,
        None => path,
    }
}
