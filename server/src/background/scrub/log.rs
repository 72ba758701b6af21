//! The scrub of the log: every segment as far as it is synced, and the `.snap` file that a start would read.
//!
//! Each damaged file is reported to the core, which makes it unneeded. A file that has been purged during its
//! check is not damaged.

use std::path::{Path, PathBuf};

use retcd_disk::{Access, Disk, DiskError, File, OsDisk, Uncached};
use retcd_formats::Refusal;
use retcd_snap::SnapName;
use retcd_telemetry::metrics::events as metrics;
use retcd_wal::WrittenSegment;
use tokio::task::spawn_blocking;
use tokio_util::sync::CancellationToken;

use super::{ScrubOutcome, pause};
use crate::runtime::MemberHandle;

/// The largest `.snap` file that is read, which is protobuf's own limit on a message.
const SNAP_FILE_BYTES_MAX: u64 = i32::MAX as u64;

enum LogFile {
    Segment(WrittenSegment),
    Snap(PathBuf),
}

/// Why a file has not passed its check.
enum CheckFailure {
    Damaged(String),
    /// The file could not be read, for a reason that says nothing of what it holds.
    Unread(String),
}

pub(super) async fn scrub(handle: &MemberHandle, stopping: &CancellationToken) -> ScrubOutcome {
    let Ok(files) = list(handle).await else { return ScrubOutcome::PutOff };
    let mut problems = 0;
    let mut has_read_all = true;
    // The newest come first. A report on one segment removes all before it, which then need no check.
    for file in files.into_iter().rev() {
        let path = file.path().to_owned();
        let stopping = stopping.clone();
        let Ok(checked) = spawn_blocking(move || file.check(stopping)).await else {
            return ScrubOutcome::Failed;
        };
        match checked {
            Ok(()) => {}
            Err(CheckFailure::Unread(error)) => {
                tracing::warn!(path = %path.display(), %error, "cannot scrub a file of the log");
                has_read_all = false;
            }
            Err(CheckFailure::Damaged(problem)) => {
                let Ok(current) = list(handle).await else { return ScrubOutcome::PutOff };
                if current.iter().any(|file| file.path() == path) {
                    report(handle, path, &problem);
                    problems += 1;
                }
            }
        }
    }
    metrics::SCRUB_LOG_PROBLEMS.set(problems as i64);
    if has_read_all { ScrubOutcome::Checked { problems } } else { ScrubOutcome::Failed }
}

/// The files that a start would read now: the segments, oldest first, and then the `.snap` file.
async fn list(handle: &MemberHandle) -> Result<Vec<LogFile>, Refusal> {
    let (segments, snap_file) = handle.log_files().await?;
    Ok(segments.into_iter().map(LogFile::Segment).chain(snap_file.map(LogFile::Snap)).collect())
}

fn report(handle: &MemberHandle, path: PathBuf, problem: &str) {
    metrics::SCRUB_DAMAGED_LOG_FILES.inc();
    tracing::error!(
        path = %path.display(),
        problem,
        "the scrub found damage in the log; the member is making this file unneeded by a snapshot, and must \
         not be restarted until it says that it has. Check the disk"
    );
    handle.report_damaged_log_file(path);
}

impl LogFile {
    fn path(&self) -> &Path {
        match self {
            LogFile::Segment(segment) => segment.path(),
            LogFile::Snap(path) => path,
        }
    }

    fn check(&self, stopping: CancellationToken) -> Result<(), CheckFailure> {
        let cached = OsDisk.open(self.path(), Access::Read)?;
        let file = Uncached::reopen(&*cached, move || pause(&stopping))?;
        match self {
            LogFile::Segment(segment) => Ok(segment.check(Box::new(file))?),
            LogFile::Snap(path) => check_snap_file(path, &file),
        }
    }
}

fn check_snap_file(path: &Path, file: &dyn File) -> Result<(), CheckFailure> {
    let bytes = file.read_all(SNAP_FILE_BYTES_MAX)?;
    let snapshot = retcd_snap::decode_snap(path, bytes.into()).map_err(|error| match error {
        retcd_snap::Error::Corrupt { offset, what, .. } => {
            CheckFailure::Damaged(format!("at byte {offset}, {what}"))
        }
        other => CheckFailure::Unread(other.to_string()),
    })?;
    let found = SnapName::of(&snapshot).to_string();
    if !path.ends_with(&found) {
        return Err(CheckFailure::Damaged(format!("the content is that of {found}")));
    }
    Ok(())
}

impl From<DiskError> for CheckFailure {
    fn from(error: DiskError) -> CheckFailure {
        if retcd_wal::is_lost(&error) {
            CheckFailure::Damaged(error.to_string())
        } else {
            CheckFailure::Unread(error.to_string())
        }
    }
}

impl From<retcd_wal::Error> for CheckFailure {
    fn from(error: retcd_wal::Error) -> CheckFailure {
        match error.as_damage() {
            Some(damage) => CheckFailure::Damaged(damage.what),
            None => CheckFailure::Unread(error.to_string()),
        }
    }
}
