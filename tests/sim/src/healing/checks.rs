//! Judges what one process does about damage. Each fault, fence and heal needs a cause, and no db that the
//! process sends may hold a wrong byte. A check that fails is a panic.

use retcd_core::{FatalError, FenceCause, SharedState};
use retcd_formats::LogIndex;
use retcd_formats::raftpb::Entry;

use super::host::SentDb;
use crate::harm::DbCopy;
use crate::history::SimHistory;

#[derive(Default)]
pub struct HealingChecks {
    /// Whether the db has had rot in the life of this process. That stays so after a heal, because slow
    /// readers may still hold the old db.
    pub may_meet_damage: bool,
    /// Whether the rot came while a snapshot was being installed, and so may have hit a db that was not
    /// loaded yet.
    pub may_halt_for_damage: bool,
    pub may_have_diverged: bool,
    /// The entry that the member had applied when it began its last attempt to heal.
    pub attempt_index: LogIndex,
    last_applied: LogIndex,
    last_published: LogIndex,
    counted_heals: u64,
}

impl HealingChecks {
    /// A read that meets rot fails, and the member goes on. Any other error is passed on.
    pub fn excuse(&self, fatal: FatalError, history: &mut SimHistory) -> Result<(), FatalError> {
        if !self.may_meet_damage || !is_damage(&fatal) {
            return Err(fatal);
        }
        history.coverage.note("read refused for damage");
        Ok(())
    }

    pub fn excuses_halt(&self, fatal: &FatalError) -> bool {
        self.may_halt_for_damage && is_damage(fatal)
    }

    /// Checks the cause of the member's fence, and returns it if there is a fence.
    pub fn check_fence(&self, shared: &SharedState) -> Option<FenceCause> {
        let fence = shared.condition.status().fence?;
        let has_cause = match fence.cause {
            FenceCause::Damage => self.may_meet_damage,
            FenceCause::Divergence => self.may_have_diverged,
        };
        assert!(has_cause, "member {} is fenced without cause: {fence}", shared.identity.member);
        Some(fence.cause)
    }

    /// Checks that a sound member has not tried to heal, and counts the heals since the last call.
    pub fn check_heals(&mut self, shared: &SharedState, history: &mut SimHistory) {
        let id = shared.identity.member;
        let status = shared.condition.status();
        if !self.may_meet_damage {
            assert_eq!(shared.damage(), None, "member {id} finds damage in a sound db");
        }
        if !self.has_been_harmed() {
            let has_tried = status.is_healing || status.heals + status.failed_attempts > 0;
            assert!(!has_tried, "member {id} heals without cause: {status:?}");
        }
        if status.heals > self.counted_heals {
            history.coverage.add("healed", status.heals - self.counted_heals);
            self.counted_heals = status.heals;
        }
    }

    /// Entries that the process has had before are being applied to a peer's db.
    pub fn check_applied(&mut self, entries: &[Entry], history: &mut SimHistory) {
        let (Some(first), Some(last)) = (entries.first(), entries.last()) else { return };
        if first.log_index() <= self.last_applied {
            assert!(first.log_index() > self.attempt_index, "a db from before the attempt to heal was taken");
            history.coverage.note("caught up from the WAL");
        }
        self.last_applied = self.last_applied.max(last.log_index());
    }

    /// A db that is still catching up must not be shown to anyone.
    pub fn check_published(&mut self, shared: &SharedState) {
        let applied = shared.state().applied;
        assert!(
            applied >= self.last_published,
            "the state goes back from {} to {applied}",
            self.last_published
        );
        self.last_published = applied;
    }

    pub fn check_backup(&self, sent: &SentDb, history: &mut SimHistory) {
        let stray_row = DbCopy::new(&sent.backup).check(history);
        if stray_row.is_some() {
            assert!(self.may_have_diverged, "a divergence has spread");
            assert!(!sent.is_vouched_for, "a diverged db is vouched for");
        }
        history.coverage.note("db sent to a healer");
    }

    /// Checks the db of a snapshot, and returns the one to deliver.
    ///
    /// A leader that has diverged and does not know it yet passes the difference on with each snapshot, until
    /// it may be the majority's. Nothing could recover from that, so the difference is taken out on the way.
    pub fn check_snapshot(&self, db: Vec<u8>, history: &SimHistory) -> Vec<u8> {
        // The reads of its receiver are check enough of a sound member's db.
        if !self.has_been_harmed() {
            return db;
        }
        let copy = DbCopy::new(&db);
        match copy.check(history) {
            Some(stray_row) => copy.without(stray_row),
            None => db,
        }
    }

    fn has_been_harmed(&self) -> bool {
        self.may_meet_damage || self.may_have_diverged
    }
}

fn is_damage(fatal: &FatalError) -> bool {
    matches!(fatal, FatalError::Store(fault) if fault.is_damage())
}
