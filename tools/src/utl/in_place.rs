//! A db that is about to be changed where it is, under both of etcd's locks.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use retcd_disk::{Access, Disk, DiskError, File, Lock, OsDisk};
use retcd_mvcc::{Committer, Fault};
use retcd_snap::Trailer;

use super::Globals;
use super::files::{Files, Ownership};
use super::input::{Input, no_log, require_etcd_db};
use super::output::warning;
use crate::{Exit, Result};

const RETRY_PAUSE: Duration = Duration::from_millis(50);

pub(super) struct InPlace {
    pub path: PathBuf,
    pub db: Committer,
    pub log: LockedLog,
}

/// etcd lets go of the db's lock while it defragments, so only these locks show that it is not running.
pub(super) struct LockedLog {
    /// `None` if there is no log.
    pub dir: Option<PathBuf>,
    _segments: Vec<Box<dyn File>>,
}

impl InPlace {
    /// Checks the whole db, too.
    pub fn lock(path: &Path, globals: &Globals) -> Result<InPlace> {
        let input = Input::recognise(path, globals.wal_dir.as_deref())?;
        // If the db is a link, its replacement belongs where the link points.
        let path = input.db()?;
        let path = path.canonicalize().map_err(|cause| DiskError::io("resolve", &path, cause))?;
        if !input.is_member() && retcd_snap::verify_backup(&OsDisk, &path)? == Trailer::Verified {
            return Err(Exit::Error.because(format_args!(
                "{} is a backup, and a change would void its hash; restore it, and work on the new data dir",
                path.display()
            )));
        }

        let disk = Files::for_writing(Ownership::of_original(&path)?);
        let db = patiently(globals.timeout, || Committer::open(disk.clone(), &path))?;
        require_etcd_db(db.committed())?;
        let (mut dir, mut segments) = (input.wal_dir(), Vec::new());
        if let Some(empty) = dir.take_if(|dir| !retcd_wal::exists(&OsDisk, dir).unwrap_or(true)) {
            match globals.wal_dir {
                Some(_) => return Err(no_log(&empty)),
                None => warning(no_log(&empty).message),
            }
        }
        if let Some(dir) = &dir {
            for name in retcd_wal::segments(&OsDisk, dir)? {
                let segment = OsDisk.open(&dir.join(name.to_string()), Access::Write)?;
                patiently(globals.timeout, || Ok(segment.try_lock(Lock::Record)?))?;
                segments.push(segment);
            }
        }
        Ok(InPlace { path, db, log: LockedLog { dir, _segments: segments } })
    }
}

/// Tries again while someone holds the lock. A timeout of zero is none.
fn patiently<T>(timeout: Duration, attempt: impl Fn() -> Result<T, Fault>) -> Result<T, Fault> {
    let (start, mut has_warned) = (Instant::now(), false);
    loop {
        match attempt() {
            Err(
                Fault::Disk(locked @ DiskError::Locked { .. })
                | Fault::Db(retcd_bolt::Error::Disk(locked @ DiskError::Locked { .. })),
            ) if timeout.is_zero() || start.elapsed() < timeout => {
                if !std::mem::replace(&mut has_warned, true) {
                    warning(format_args!("waiting: {locked}"));
                }
                std::thread::sleep(RETRY_PAUSE);
            }
            outcome => return outcome,
        }
    }
}
