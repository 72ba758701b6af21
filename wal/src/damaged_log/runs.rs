//! Which entries of a log stand, and where each was written.

use std::ops::Range;

/// A segment's number among those read, and how many entries it holds up to this one.
pub(super) type Ordinal = (usize, u64);

/// Ascending by index and by place, perhaps with gaps.
#[derive(Clone, Debug, Default)]
pub(super) struct Runs(Vec<Run>);

/// Entries of one term that follow each other in one segment.
#[derive(Clone, Debug)]
struct Run {
    indexes: Range<u64>,
    term: u64,
    first: Ordinal,
}

impl Runs {
    /// It replaces those at and above its index.
    pub fn push(&mut self, index: u64, term: u64, place: Ordinal) {
        self.truncate(index);
        match self.0.last_mut() {
            Some(run) if (run.indexes.end, run.term, run.place_of(index)) == (index, term, place) => {
                run.indexes.end += 1;
            }
            _ => self.0.push(Run { indexes: index..index + 1, term, first: place }),
        }
    }

    /// Drops the entries from `index` on.
    pub fn truncate(&mut self, index: u64) {
        while self.0.pop_if(|run| run.indexes.start >= index).is_some() {}
        if let Some(run) = self.0.last_mut() {
            run.indexes.end = run.indexes.end.min(index);
        }
    }

    pub fn last_index(&self) -> u64 {
        self.0.last().map_or(0, |run| run.indexes.end - 1)
    }

    pub fn term(&self, index: u64) -> Option<u64> {
        let run = self.0.get(self.0.partition_point(|run| run.indexes.end <= index))?;
        run.indexes.contains(&index).then_some(run.term)
    }

    pub fn spans(&self) -> impl Iterator<Item = Range<u64>> {
        self.0.chunk_by(|a, b| a.indexes.end == b.indexes.start).map(span)
    }

    pub fn terms(&self) -> Vec<(u64, Range<u64>)> {
        let groups = self.0.chunk_by(|a, b| a.indexes.end == b.indexes.start && a.term == b.term);
        groups.map(|runs| (runs[0].term, span(runs))).collect()
    }

    pub fn locate(&self, range: Range<u64>) -> impl Iterator<Item = (u64, Ordinal)> {
        self.0.iter().flat_map(move |run| {
            let wanted = run.indexes.start.max(range.start)..run.indexes.end.min(range.end);
            wanted.map(|index| (index, run.place_of(index)))
        })
    }
}

impl Run {
    fn place_of(&self, index: u64) -> Ordinal {
        (self.first.0, self.first.1 + (index - self.indexes.start))
    }
}

fn span(runs: &[Run]) -> Range<u64> {
    runs[0].indexes.start..runs[runs.len() - 1].indexes.end
}
