//! What a start makes of the files in `member/retcd`: the db's checksums, and a fence for divergence.

use retcd_formats::LogIndex;
use retcd_mvcc::{ChecksumOrigin, Committer};
use retcd_snap::Evidence;

use crate::healing::FenceFile;
use crate::{DataDir, FatalError, Fence};

/// Says in the log if the checksums had to be rebuilt, or have made up for a bad meta page.
pub(super) fn log_checksums(committer: &Committer, dir: &DataDir) {
    let Some(checksums) = committer.committed_db().reader.checksums() else { return };
    if let ChecksumOrigin::Rebuilt(cause) = checksums.origin() {
        tracing::info!(path = %dir.checksums_path().display(), %cause, "rebuilt the db's page checksums");
    }
    if let Some(problem) = checksums.restored_meta() {
        tracing::warn!(
            path = %dir.snaps().db_path().display(),
            %problem,
            "a meta page of the db was damaged, and is made again; check the disk"
        );
    }
}

/// The fence that an earlier run has left, unless it `is_void`, in which case it is removed. Rebuilt checksums
/// do not make it so: they also follow a crash in a defragmentation, or a failure to save them.
pub(super) fn standing_fence(dir: &DataDir, is_void: bool) -> Result<Option<Fence>, FatalError> {
    let Some(fence) = FenceFile(dir).read()? else { return Ok(None) };
    if is_void {
        tracing::warn!(cause = %fence, "dropped the fence that an earlier run has left");
        FenceFile(dir).remove()?;
        return Ok(None);
    }
    Ok(Some(fence))
}

/// Keeps the db in place as evidence if it is bad, since a snapshot's db is about to replace it.
pub(super) fn keep_if_bad(
    dir: &DataDir,
    is_damaged: bool,
    snapshot_index: LogIndex,
) -> Result<(), FatalError> {
    if FenceFile(dir).read()?.is_some() && dir.disk().stat(&dir.snaps().db_path())?.is_some() {
        dir.snaps().keep_db(Evidence::Diverged, snapshot_index)?;
    } else if is_damaged && let Err(error) = dir.snaps().keep_db(Evidence::Damaged, snapshot_index) {
        tracing::warn!(%error, "cannot keep the damaged db as evidence");
    }
    Ok(())
}
