//! What a start makes of the files in `member/retcd`: the db's checksums, and a fence for divergence.

use retcd_formats::LogIndex;
use retcd_mvcc::{ChecksumOrigin, Committer, RebuildCause};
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

/// The fence that an earlier run has left on the db in place. It is removed if it no longer holds: another
/// program has written the db since, or the operator `overrides` it.
pub(super) fn standing_fence(
    committer: &Committer,
    dir: &DataDir,
    overrides: bool,
) -> Result<Option<Fence>, FatalError> {
    let Some(fence) = FenceFile(dir).read()? else { return Ok(None) };
    let origin = committer.committed_db().reader.checksums().map(|checksums| checksums.origin());
    if overrides || origin == Some(ChecksumOrigin::Rebuilt(RebuildCause::OtherWriter)) {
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
    } else if is_damaged {
        dir.snaps().keep_db(Evidence::Damaged, snapshot_index)?;
    }
    Ok(())
}
