//! Works out the Raft state from the frames of a damaged log, in the order in which they were written.
//!
//! Where frames are lost, it notes what they may have held, and drops the uncommitted entries that they may
//! have overwritten.

use std::ops::Range;
use std::path::Path;

use retcd_formats::{LogIndex, Term, raftpb, walpb};

use super::items::SegmentItem;
use super::runs::{EntryPlace, EntryRuns};
use super::{Damage, DamageKind};
use crate::scan::{INDEX_MAX, TERM_MAX, was_abandoned};
use crate::{RecordContent, Result};

/// What the readable frames of a log say, and what may have been lost between them.
#[derive(Clone, Debug, Default)]
pub struct RecoveredState {
    pub metadata: Option<walpb::Metadata>,
    /// The last hard state that could be read.
    pub hard_state: raftpb::HardState,
    /// The snapshot records in log order, committed or not. Those that the log abandoned are left out.
    pub snapshots: Vec<walpb::Snapshot>,
    /// Whether a restore began this log, or damage hides how it began. A restore writes a log from index 1
    /// that does not lead to its db.
    pub began_as_restore: bool,
    /// The entries that have not been overwritten.
    pub(super) runs: EntryRuns,
    /// Whether frames were lost since the last hard state.
    may_lack_hard_state: bool,
    /// If frames were lost since the last entry, the commit index at the time of that loss.
    commit_at_loss: Option<LogIndex>,
    has_hard_state: bool,
}

impl RecoveredState {
    /// The index of the last entry or committed snapshot, or 0 for an empty log.
    pub fn last_index(&self) -> LogIndex {
        self.runs.last_index().max(self.newest_snapshot().map_or(LogIndex::ZERO, walpb::Snapshot::log_index))
    }

    pub fn term(&self, index: LogIndex) -> Option<Term> {
        let of_snapshot = || self.committed_snapshots().find(|snapshot| snapshot.log_index() == index);
        self.runs.term(index).or_else(|| of_snapshot().map(walpb::Snapshot::raft_term))
    }

    /// The highest index that can be reached from `applied` without a gap in the entries.
    pub fn reach_from(&self, applied: LogIndex) -> LogIndex {
        self.runs.spans().find(|span| span.contains(&(applied + 1))).map_or(applied, |span| span.end - 1)
    }

    /// The unbroken stretches of entries, ascending.
    pub fn spans(&self) -> impl Iterator<Item = Range<LogIndex>> {
        self.runs.spans()
    }

    /// Each term with its entries, ascending.
    pub fn terms(&self) -> Vec<(Term, Range<LogIndex>)> {
        self.runs.terms()
    }

    /// The snapshot records at or below the commit index. A higher one is from an installation that a crash
    /// cut short.
    pub fn committed_snapshots(&self) -> impl DoubleEndedIterator<Item = &walpb::Snapshot> {
        self.snapshots.iter().filter(|snapshot| snapshot.log_index() <= self.hard_state.commit_index())
    }

    pub fn newest_snapshot(&self) -> Option<&walpb::Snapshot> {
        self.committed_snapshots().max_by_key(|snapshot| snapshot.log_index())
    }

    /// Whether a later entry may have been lost.
    pub fn may_lack_last_entry(&self) -> bool {
        self.commit_at_loss.is_some()
    }

    /// Whether a later term or vote may have been lost.
    pub fn may_lack_hard_state(&self) -> bool {
        self.may_lack_hard_state
    }

    /// Drops the entries that follow a snapshot which was recorded but never committed. They shared a write
    /// with the hard state that would have committed it, so none of them was acknowledged.
    pub(super) fn drop_unfinished_snapshot(&mut self) {
        if self.may_lack_hard_state {
            return;
        }
        let Some(last) = self.spans().last() else { return };
        let is_before_it = |snapshot: &walpb::Snapshot| snapshot.log_index() + 1 == last.start;
        if last.start > self.hard_state.commit_index() + 1 && self.snapshots.iter().any(is_before_it) {
            self.runs.truncate(last.start);
        }
    }

    /// Takes account of the next frame or piece of damage. Returns the damage to report, if there is any.
    pub(super) fn apply(&mut self, item: SegmentItem, place: EntryPlace, path: &Path) -> Option<Damage> {
        let after_index = self.runs.last_index();
        match item {
            SegmentItem::Damage { offset, what, is_torn } => {
                let kind = if is_torn { DamageKind::Torn } else { DamageKind::Lost };
                Some(self.note_loss(path, offset, what, kind))
            }
            SegmentItem::Frame { offset, content, repaired } => match self.apply_record(content, place) {
                Err(what) => Some(self.note_loss(path, offset, what, DamageKind::Lost)),
                Ok(()) => repaired.map(|what| Damage {
                    segment: path.to_owned(),
                    offset,
                    what,
                    kind: DamageKind::Repaired,
                    after_index,
                }),
            },
        }
    }

    /// Takes account of one record. The error says why the record is invalid.
    fn apply_record(&mut self, content: RecordContent, place: EntryPlace) -> Result<(), String> {
        let commit = self.hard_state.commit_index();
        match content {
            RecordContent::Entry(entry) if (LogIndex::FIRST..=INDEX_MAX).contains(&entry.log_index()) => {
                // What was lost may have replaced uncommitted entries, unless one leader wrote both sides.
                let has_new_leader = self.runs.term(self.runs.last_index()) != Some(entry.raft_term());
                let commit_at_loss = self.commit_at_loss.take();
                if has_new_leader && let Some(commit) = commit_at_loss {
                    self.runs.truncate(commit + 1);
                }
                self.snapshots.pop_if(|record| was_abandoned(record, commit, entry.log_index()));
                self.runs.push(entry.log_index(), entry.raft_term(), place);
            }
            RecordContent::HardState(state)
                if state.commit_index() <= INDEX_MAX && state.raft_term() <= TERM_MAX =>
            {
                // A restore's first hard state has both a vote and a commit in term 1. Founders have voted
                // for nobody yet, and a later member's first state commits nothing.
                if !self.has_hard_state
                    && state.raft_term() == Term::FIRST
                    && state.vote() != 0
                    && state.commit_index() > LogIndex::ZERO
                {
                    self.began_as_restore = true;
                }
                self.has_hard_state = true;
                self.hard_state = state;
                self.may_lack_hard_state = false;
            }
            RecordContent::Snapshot(snapshot) if snapshot.log_index() <= INDEX_MAX => {
                // A leader's snapshot voids the uncommitted entries that it does not confirm.
                if snapshot.log_index() > commit
                    && self.runs.term(snapshot.log_index()) != Some(snapshot.raft_term())
                {
                    self.runs.truncate(commit + 1);
                }
                self.snapshots.pop_if(|record| was_abandoned(record, commit, snapshot.log_index()));
                self.snapshots.push(snapshot);
            }
            RecordContent::Metadata(metadata) => {
                let first = *self.metadata.get_or_insert(metadata);
                if first != metadata {
                    return Err("the segment names another member or cluster than the first".to_owned());
                }
            }
            RecordContent::Crc(_) => {}
            _ => return Err("a record has an impossible index".to_owned()),
        }
        Ok(())
    }

    /// Notes that frames were lost at this point of the log, and returns the damage to report.
    pub(super) fn note_loss(
        &mut self,
        segment: &Path,
        offset: u64,
        what: String,
        kind: DamageKind,
    ) -> Damage {
        self.may_lack_hard_state = true;
        if !self.has_hard_state && self.runs.last_index() > LogIndex::ZERO {
            // The first hard state, which shows how the log began, may be among the lost frames.
            self.began_as_restore = true;
        }
        self.commit_at_loss.get_or_insert(self.hard_state.commit_index());
        Damage { segment: segment.to_owned(), offset, what, kind, after_index: self.runs.last_index() }
    }
}
