//! Which entries of a damaged log have not been overwritten, and where each was written. Consecutive entries
//! are kept as one run, so the memory taken does not grow with each entry.

use retcd_formats::{LogIndex, Term};

use std::ops::Range;

/// Where an entry was written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct EntryPlace {
    /// The segment's position among those that were read.
    pub segment: usize,
    /// The entry's position among the entries of that segment, counting from 1.
    pub ordinal: u64,
}

/// Runs of entries, ascending both by index and by place. There may be gaps between them.
#[derive(Clone, Debug, Default)]
pub(super) struct EntryRuns(Vec<EntryRun>);

/// Entries of one term that follow each other in one segment.
#[derive(Clone, Debug)]
struct EntryRun {
    indexes: Range<LogIndex>,
    term: Term,
    first: EntryPlace,
}

impl EntryRuns {
    /// Adds an entry, which replaces those at and above its index.
    pub fn push(&mut self, index: LogIndex, term: Term, place: EntryPlace) {
        self.truncate(index);
        match self.0.last_mut() {
            Some(run) if run.indexes.end == index && run.term == term && run.place_of(index) == place => {
                run.indexes.end += 1;
            }
            _ => self.0.push(EntryRun { indexes: index..index + 1, term, first: place }),
        }
    }

    /// Drops the entries from `index` on.
    pub fn truncate(&mut self, index: LogIndex) {
        while self.0.last().is_some_and(|run| run.indexes.start >= index) {
            self.0.pop();
        }
        if let Some(run) = self.0.last_mut() {
            run.indexes.end = run.indexes.end.min(index);
        }
    }

    pub fn last_index(&self) -> LogIndex {
        self.0.last().map_or(LogIndex::ZERO, |run| run.indexes.end - 1)
    }

    pub fn term(&self, index: LogIndex) -> Option<Term> {
        let run = self.0.get(self.0.partition_point(|run| run.indexes.end <= index))?;
        run.indexes.contains(&index).then_some(run.term)
    }

    /// The unbroken stretches of entries, ascending.
    pub fn spans(&self) -> impl Iterator<Item = Range<LogIndex>> {
        self.0.chunk_by(|a, b| a.indexes.end == b.indexes.start).map(span)
    }

    /// Each term with its entries, ascending. A term appears more than once if its entries have a gap.
    pub fn terms(&self) -> Vec<(Term, Range<LogIndex>)> {
        let groups = self.0.chunk_by(|a, b| a.indexes.end == b.indexes.start && a.term == b.term);
        groups.map(|runs| (runs[0].term, span(runs))).collect()
    }

    /// The index and place of each entry in `range` that is held.
    pub fn locate(&self, range: Range<LogIndex>) -> impl Iterator<Item = (LogIndex, EntryPlace)> {
        self.0.iter().flat_map(move |run| {
            let wanted = run.indexes.start.max(range.start)..run.indexes.end.min(range.end);
            LogIndex::each_in(wanted).map(|index| (index, run.place_of(index)))
        })
    }
}

impl EntryRun {
    fn place_of(&self, index: LogIndex) -> EntryPlace {
        EntryPlace { ordinal: self.first.ordinal + (index - self.indexes.start), ..self.first }
    }
}

fn span(runs: &[EntryRun]) -> Range<LogIndex> {
    runs[0].indexes.start..runs[runs.len() - 1].indexes.end
}
