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
            holds_lock(&process.path(), &wanted).then(|| {
                let program = fs::read_to_string(process.path().join("comm")).unwrap_or_default();
                Holder { pid, program: program.trim().to_owned() }
            })
        })
    }
}

fn holds_lock(process: &Path, wanted: &fs::Metadata) -> bool {
    let Ok(descriptors) = fs::read_dir(process.join("fdinfo")) else { return false };
    descriptors.flatten().any(|descriptor| {
        // The lock line comes first: stat on another process's dead network mount would hang.
        fs::read_to_string(descriptor.path()).is_ok_and(|info| info.contains("\nlock:"))
            && fs::metadata(process.join("fd").join(descriptor.file_name()))
                .is_ok_and(|open| (open.dev(), open.ino()) == (wanted.dev(), wanted.ino()))
    })
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (pid {})", self.program, self.pid)
    }
}
