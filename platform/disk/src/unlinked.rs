//! Frees the space of a removed file gradually.
//!
//! Freeing a large file at once keeps the file system busy for a long time, and the log's syncs wait behind
//! it. So a file that has lost its name is truncated in steps, but only once nobody else can read it.

use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::{fs, io};

use crate::File;

/// Linux's number for this command on every architecture. The `libc` crate lacks it for glibc.
const F_SETSIG: libc::c_int = 10;

/// A writable handle to a file that was removed or replaced, by which its space is given back in steps.
#[derive(Debug)]
pub struct Unlinked(pub Box<dyn File>);

impl Unlinked {
    /// Frees up to `bytes`, and returns whether the caller should call again later. Whatever is left is freed
    /// when the last handle is closed.
    ///
    /// Nothing is freed while any other handle has the file open or mapped, and the result is then true. It
    /// is false for a file that still has a name, or of which the system cannot tell who has it open.
    pub fn shrink(&self, bytes: u64) -> bool {
        match self.try_shrink(bytes) {
            Ok(left) => left > 0,
            Err(error) => error.kind() == io::ErrorKind::WouldBlock,
        }
    }

    /// Returns how many bytes are left for later calls to free.
    fn try_shrink(&self, bytes: u64) -> io::Result<u64> {
        let file = self.0.os_file().ok_or(io::ErrorKind::Unsupported)?;
        if file.metadata()?.nlink() > 0 {
            return Ok(0);
        }
        require_only_handle(file)?;
        let left = file.metadata()?.len().saturating_sub(bytes);
        file.set_len(left)?;
        // Without this sync, the steps would add up in one commit of the file system's journal.
        file.sync_data()?;
        Ok(left)
    }
}

/// Fails with `WouldBlock` if the file is open or mapped through any other handle, in any process.
///
/// Locks cannot tell that, since `cp`, `tar` and `retcdutl` take none. But Linux grants a write lease
/// only to a file's sole handle.
fn require_only_handle(file: &fs::File) -> io::Result<()> {
    // A lease's holder gets a signal if the file is opened meanwhile, which `/proc` still allows. The
    // usual one, SIGIO, would end the process, whereas SIGURG is ignored.
    control(file, F_SETSIG, libc::SIGURG)?;
    control(file, libc::F_SETLEASE, libc::F_WRLCK)?;
    control(file, libc::F_SETLEASE, libc::F_UNLCK)
}

/// Calls `fcntl` directly, because neither `rustix` nor `nix` has the commands for leases.
#[allow(unsafe_code)]
fn control(file: &fs::File, command: libc::c_int, argument: libc::c_int) -> io::Result<()> {
    // SAFETY: the descriptor stays open while `file` is borrowed. Both commands that are passed here
    // take an integer, and touch no memory of this process.
    let result = unsafe { libc::fcntl(file.as_raw_fd(), command, argument) };
    if result == -1 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Access, Disk, OsDisk};

    #[test]
    fn only_a_file_with_no_name_and_no_reader_shrinks() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("db");
        let link = dir.path().join("backup");
        fs::write(&path, [7; 25]).unwrap();
        fs::hard_link(&path, &link).unwrap();
        let reader = fs::File::open(&path).unwrap();
        let unlinked = Unlinked(OsDisk.open(&path, Access::Write).unwrap());
        let step = || (unlinked.shrink(10), unlinked.0.size().unwrap());

        fs::remove_file(&path).unwrap();
        assert_eq!(step(), (false, 25));
        fs::remove_file(&link).unwrap();
        assert_eq!(step(), (true, 25));
        drop(reader);
        assert_eq!([step(), step(), step()], [(true, 15), (true, 5), (false, 0)]);
    }
}
