use std::fmt;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// The process that holds a lock.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Holder {
    pub pid: u32,
    pub program: String,
}

impl Holder {
    /// `/proc/locks` has no process for an OFD lock, so this looks through each process's open files.
    pub(crate) fn of(file: &fs::File) -> Option<Holder> {
        let wanted = file.metadata().ok()?;
        fs::read_dir("/proc").ok()?.flatten().find_map(|process| {
            let pid = process.file_name().to_str()?.parse().ok()?;
            holds_lock(&process.path(), &wanted)?.then(|| {
                let program = fs::read_to_string(process.path().join("comm")).unwrap_or_default();
                Holder { pid, program: program.trim().to_owned() }
            })
        })
    }
}

/// Whether a writer has `flock`ed the file. It takes no lock, which could fail a member that is starting.
pub fn is_locked_for_writing(path: &Path) -> bool {
    let Ok(wanted) = fs::metadata(path) else { return false };
    // The device in that list is not the one that `stat` gives on btrfs or an overlay, so the holder's files decide.
    let (locks, inode) =
        (fs::read_to_string("/proc/locks").unwrap_or_default(), format!(":{}", wanted.ino()));
    locks.lines().any(|lock| match Vec::from_iter(lock.split_whitespace())[..] {
        [_, "FLOCK", _, "WRITE", pid, file, ..] if file.ends_with(&inode) => {
            holds_lock(&Path::new("/proc").join(pid), &wanted).unwrap_or(true)
        }
        _ => false,
    })
}

/// `None` if the process's files cannot be seen from here.
fn holds_lock(process: &Path, wanted: &fs::Metadata) -> Option<bool> {
    fs::read_dir(process.join("fd")).ok()?;
    Some(fs::read_dir(process.join("fdinfo")).ok()?.flatten().any(|descriptor| {
        // The lock line comes first: stat on another process's dead network mount would hang.
        fs::read_to_string(descriptor.path()).is_ok_and(|info| info.contains("\nlock:"))
            && fs::metadata(process.join("fd").join(descriptor.file_name()))
                .is_ok_and(|open| (open.dev(), open.ino()) == (wanted.dev(), wanted.ino()))
    }))
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (pid {})", self.program, self.pid)
    }
}
