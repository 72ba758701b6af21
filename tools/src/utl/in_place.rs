//! Opens a db for a command that changes it in place. It takes both of etcd's locks, on the db and on the
//! log's segments, so that no member can be running on these files or start on them.
//!
//! If the dir has page checksums, the db is verified against them first, and each change is saved in them. A
//! dir that has none is given none.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use retcd_disk::{Access, Disk, DiskError, File, Lock, OsDisk};
use retcd_mvcc::{Committer, DbReader, StoreFault};
use retcd_snap::Trailer;

use super::Globals;
use super::files::{CountingDisk, Ownership};
use super::input::{InputPath, no_log, require_etcd_db};
use super::output::warning;
use crate::{Exit, Result};

const RETRY_PAUSE: Duration = Duration::from_millis(50);

pub(super) struct InPlace {
    pub path: PathBuf,
    pub db: Committer,
    pub log: LockedLog,
}

/// The locks on the log's segments. etcd releases the db's lock while it defragments, so only these show that
/// it is not running.
pub(super) struct LockedLog {
    /// `None` if there is no log.
    pub dir: Option<PathBuf>,
    _segments: Vec<Box<dyn File>>,
}

impl InPlace {
    /// Takes the locks, and checks the whole db. A backup is refused, since a change would void its hash.
    pub fn lock(path: &Path, globals: &Globals) -> Result<InPlace> {
        let input = InputPath::recognise(path, globals.wal_dir.as_deref())?;
        // If the db is a link, its replacement belongs where the link points.
        let in_dir = input.db()?;
        let path = in_dir.canonicalize().map_err(|cause| DiskError::io("resolve", &in_dir, cause))?;
        if !input.is_member() && retcd_snap::verify_backup(&OsDisk, &path)? == Trailer::Verified {
            return Err(Exit::Error.because(format_args!(
                "{} is a backup, and a change would void its hash; restore it, and work on the new data dir",
                path.display()
            )));
        }

        let disk = CountingDisk::for_writing(Ownership::of_original(&path)?);
        let checksums = retcd_repair::checksums_path_of(&disk, &in_dir).filter(|file| file.is_file());
        let db = wait_for_lock(globals.timeout, || match &checksums {
            Some(checksums) => Committer::open_with_checksums(disk.clone(), &path, checksums),
            None => Committer::open(disk.clone(), &path),
        })?;
        require_etcd_db(db.committed_db())?;
        let mut dir = input.wal_dir();
        if let Some(empty) = dir.take_if(|dir| !retcd_wal::exists(&OsDisk, dir).unwrap_or(true)) {
            match globals.wal_dir {
                Some(_) => return Err(no_log(&empty)),
                None => warning(no_log(&empty).message),
            }
        }
        let mut segments = Vec::new();
        if let Some(dir) = &dir {
            for name in retcd_wal::segments(&OsDisk, dir)? {
                let segment = OsDisk.open(&dir.join(name.to_string()), Access::Write)?;
                wait_for_lock(globals.timeout, || Ok(segment.try_lock(Lock::Record)?))?;
                segments.push(segment);
            }
        }
        Ok(InPlace { path, db, log: LockedLog { dir, _segments: segments } })
    }
}

/// Warns if the checksums of a change could not be saved. The change itself has been made all the same.
pub(super) fn warn_of_unsaved_checksums(reader: &DbReader) {
    if let Some(cause) = reader.checksums().and_then(|checksums| checksums.save_error()) {
        warning(format_args!(
            "the page checksums were not saved, so retcd makes them again as it starts: {cause}"
        ));
    }
}

/// Repeats `attempt` while another process holds the lock. A timeout of zero waits forever.
fn wait_for_lock<T>(timeout: Duration, attempt: impl Fn() -> Result<T, StoreFault>) -> Result<T, StoreFault> {
    let start = Instant::now();
    let mut has_warned = false;
    loop {
        match attempt() {
            Err(
                StoreFault::Disk(locked @ DiskError::Locked { .. })
                | StoreFault::Db(retcd_bolt::Error::Disk(locked @ DiskError::Locked { .. })),
            ) if timeout.is_zero() || start.elapsed() < timeout => {
                if !has_warned {
                    warning(format_args!("waiting: {locked}"));
                    has_warned = true;
                }
                std::thread::sleep(RETRY_PAUSE);
            }
            outcome => return outcome,
        }
    }
}
