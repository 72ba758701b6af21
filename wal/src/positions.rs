//! The in-memory index of a log: which entries it holds, their terms, and roughly where each is.
//!
//! Terms are kept as runs, and positions only for some entries, called marks. So the index stays small
//! however many entries there are.

use retcd_formats::{LogIndex, Term};

use crate::segment::LogPosition;

/// How far a read may have to start before the entry that it wants. A full segment takes a
/// thousand marks.
const MARK_SPACING_BYTES: u64 = 1 << 16;

/// The index of a log's entries. It may have holes, as it does after a snapshot from the leader.
#[derive(Clone, Debug, Default)]
pub(crate) struct EntryPositions {
    terms: Vec<TermRun>,
    /// From each mark up to the next, the entries follow each other in one segment with none of them
    /// overwritten, though other records may lie between them.
    marks: Vec<Mark>,
    is_mark_due: bool,
}

/// The entries from `first` to `last`, both included, which all have one term.
#[derive(Clone, Copy, Debug)]
struct TermRun {
    first: LogIndex,
    last: LogIndex,
    term: Term,
}

/// An entry whose exact position is kept, so that reading can start at it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Mark {
    pub index: LogIndex,
    pub position: LogPosition,
}

impl EntryPositions {
    /// Adds an entry, which replaces those at and above its index.
    pub fn push(&mut self, index: LogIndex, term: Term, position: LogPosition) {
        assert!(index > LogIndex::ZERO, "log indexes begin at 1");
        let is_next = self.last_index() == Some(index - 1);
        if !is_next {
            self.truncate(index);
        }
        let is_near = |mark: &Mark| {
            mark.position.segment == position.segment
                && position.offset - mark.position.offset < MARK_SPACING_BYTES
        };
        if self.is_mark_due || !is_next || !self.marks.last().is_some_and(is_near) {
            self.marks.push(Mark { index, position });
            self.is_mark_due = false;
        }
        match self.terms.last_mut() {
            Some(run) if run.term == term && run.last + 1 == index => run.last = index,
            _ => self.terms.push(TermRun { first: index, last: index, term }),
        }
    }

    /// Makes the next entry start a mark.
    pub fn mark_next(&mut self) {
        self.is_mark_due = true;
    }

    /// Forgets the entries at and above `index`.
    pub fn truncate(&mut self, index: LogIndex) {
        self.marks.truncate(self.marks.partition_point(|mark| mark.index < index));
        self.terms.truncate(self.terms.partition_point(|run| run.first < index));
        if let Some(run) = self.terms.last_mut() {
            run.last = run.last.min(index - 1);
        }
    }

    /// Forgets what is needed only for entries below `index`.
    pub fn forget_below(&mut self, index: LogIndex) {
        self.terms.drain(..self.terms.partition_point(|run| run.last < index));
        let needless = match self.terms.first() {
            Some(run) => self.marks.partition_point(|mark| mark.index <= index.max(run.first)) - 1,
            None => self.marks.len(),
        };
        self.marks.drain(..needless);
    }

    pub fn last_index(&self) -> Option<LogIndex> {
        self.terms.last().map(|run| run.last)
    }

    pub fn term(&self, index: LogIndex) -> Option<Term> {
        let run = self.terms.get(self.terms.partition_point(|run| run.last < index))?;
        (run.first <= index).then_some(run.term)
    }

    /// Finds the first hole above `index`. Returns the last index before the hole, and the mark of the entry
    /// after it.
    pub fn hole_after(&self, mut index: LogIndex) -> Option<(LogIndex, Mark)> {
        for run in &self.terms[self.terms.partition_point(|run| run.last <= index)..] {
            if run.first > index + 1 {
                return Some((index, self.marks_from(run.first)[0]));
            }
            index = run.last;
        }
        None
    }

    /// The marks from the one that covers `index`, or all of them if none does.
    pub fn marks_from(&self, index: LogIndex) -> &[Mark] {
        &self.marks[self.marks.partition_point(|mark| mark.index <= index).saturating_sub(1)..]
    }
}
