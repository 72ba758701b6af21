//! Finds out from `/proc` who holds a lock on a file. Nothing here takes a lock, and a process in another
//! container or of another user may not be visible.

use std::fmt;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// The process that holds a lock.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LockHolder {
    pub pid: u32,
    pub program: String,
}

impl LockHolder {
    /// Finds a process that holds a lock on `file`. `/proc/locks` names no process for an OFD lock, so this
    /// looks through each process's open files.
    pub(crate) fn of(file: &fs::File) -> Option<LockHolder> {
        let wanted = file.metadata().ok()?;
        for process in fs::read_dir("/proc").ok()?.flatten() {
            let name = process.file_name();
            let Some(pid) = name.to_str().and_then(|name| name.parse::<u32>().ok()) else { continue };
            if holds_lock(&process.path(), &wanted) == Some(true) {
                let program = fs::read_to_string(process.path().join("comm")).unwrap_or_default();
                return Some(LockHolder { pid, program: program.trim().to_owned() });
            }
        }
        None
    }
}

/// Whether some process holds an exclusive `flock` on the file. This does not try the lock, because holding
/// it even briefly could make a starting member fail.
pub fn is_locked_for_writing(path: &Path) -> bool {
    let Ok(wanted) = fs::metadata(path) else { return false };
    let locks = fs::read_to_string("/proc/locks").unwrap_or_default();
    // On btrfs or an overlay, the device in `/proc/locks` is not the one that `stat` gives. So only the inode
    // is compared here, and the holder's open files decide, if they are visible.
    let inode = format!(":{}", wanted.ino());
    for lock in locks.lines() {
        let fields = Vec::from_iter(lock.split_whitespace());
        if let [_, "FLOCK", _, "WRITE", pid, file, ..] = fields[..]
            && file.ends_with(&inode)
            && holds_lock(&Path::new("/proc").join(pid), &wanted).unwrap_or(true)
        {
            return true;
        }
    }
    false
}

/// Whether a process, given by its `/proc` directory, holds a lock on the file `wanted`. Returns `None` if
/// its open files cannot be seen from here.
fn holds_lock(process: &Path, wanted: &fs::Metadata) -> Option<bool> {
    fs::read_dir(process.join("fd")).ok()?;
    for descriptor in fs::read_dir(process.join("fdinfo")).ok()?.flatten() {
        // The lock line is looked for first, because `stat` on a file of a dead network mount would hang.
        let has_lock = fs::read_to_string(descriptor.path()).is_ok_and(|info| info.contains("\nlock:"));
        if has_lock
            && let Ok(open) = fs::metadata(process.join("fd").join(descriptor.file_name()))
            && open.dev() == wanted.dev()
            && open.ino() == wanted.ino()
        {
            return Some(true);
        }
    }
    Some(false)
}

impl fmt::Display for LockHolder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (pid {})", self.program, self.pid)
    }
}
