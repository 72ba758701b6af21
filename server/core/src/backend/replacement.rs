//! Puts another db in the place of this member's: one that came with a snapshot from the leader, or one that
//! heals it. A db that was damaged or had diverged is kept as evidence.
//!
//! The db is renamed before its checksums are saved. A crash between the two leaves checksums that do not know
//! the db, and are rebuilt. In the other order, it could leave a damaged db with none.

use std::sync::Arc;

use retcd_formats::{LogIndex, raftpb};
use retcd_mvcc::Committer;
use retcd_snap::{Evidence, SnapName};

use super::{Backend, StagedBatches};
use crate::healing::FenceFile;
use crate::inputs::{ApplyInput, HealingInput};
use crate::{FatalError, FenceCause, Outbox};

impl Backend {
    pub(super) fn install(&mut self, snapshot: raftpb::Snapshot, out: &mut Outbox) -> Result<(), FatalError> {
        let snaps = self.dir.snaps();
        let index = SnapName::of(&snapshot).index;
        // A defragmentation that is under way begins again on the new db.
        self.defragmenter.drop_copy(&mut self.committer);
        // Raft has taken the snapshot, so the member either installs it or stops.
        self.keep_evidence(index)?;
        snaps.install_db(index)?;
        snaps.remove_received_before(index)?;
        self.go_on_with(Committer::open(self.dir.disk().clone(), &snaps.db_path())?)?;
        out.apply.push(ApplyInput::Installed { base: self.committer.committed_db().clone(), snapshot });
        Ok(())
    }

    pub(super) fn replace(&mut self, mut committer: Committer, out: &mut Outbox) -> Result<(), FatalError> {
        if let Err(error) = self.keep_evidence(committer.committed_db().applied.index) {
            let obstacle = format!("the old db cannot be kept: {error}");
            out.apply.push(ApplyInput::Healing(HealingInput::Replaced(Err(obstacle))));
            return Ok(());
        }
        self.defragmenter.drop_copy(&mut self.committer);
        committer.take_place_of(&self.dir.snaps().db_path())?;
        self.go_on_with(committer)?;
        let base = Arc::clone(self.committer.committed_db());
        out.apply.push(ApplyInput::Healing(HealingInput::Replaced(Ok(base))));
        Ok(())
    }

    /// What the db in place is evidence of. A diverged one may hold acknowledged writes that no other member has.
    fn evidence(&self) -> Option<Evidence> {
        match self.shared.condition.status().fence.map(|fence| fence.cause) {
            Some(FenceCause::Divergence) => Some(Evidence::Diverged),
            Some(FenceCause::Damage) => Some(Evidence::Damaged),
            None => self.shared.damage().map(|_| Evidence::Damaged),
        }
    }

    /// Fails only for a diverged db. One that is merely damaged holds nothing that the peers lack.
    fn keep_evidence(&self, index: LogIndex) -> Result<(), retcd_snap::Error> {
        let Some(evidence) = self.evidence() else { return Ok(()) };
        match self.dir.snaps().keep_db(evidence, index) {
            Ok(path) => {
                tracing::warn!(path = %path.display(), "kept the old db as evidence; delete it once it is not needed");
            }
            Err(error) if evidence == Evidence::Diverged => return Err(error),
            Err(error) => tracing::warn!(%error, "cannot keep the damaged db as evidence"),
        }
        Ok(())
    }

    /// `committer` must have the db's name by now.
    fn go_on_with(&mut self, mut committer: Committer) -> Result<(), FatalError> {
        FenceFile(&self.dir).remove()?;
        committer.keep_checksums_in(&self.dir.checksums_path());
        self.committer = committer;
        self.staged = StagedBatches::default();
        self.unwritable = None;
        self.damaged_db_lock = None;
        Ok(())
    }
}
