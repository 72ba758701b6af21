//! Records when recent entries were appended, synced and committed, and when ReadIndex rounds were confirmed.
//!
//! The server looks these times up after a request has turned out slow, to say where its time went. They are
//! approximate, take a bounded amount of memory, and decide nothing.

use retcd_formats::LogIndex;

use std::collections::VecDeque;
use std::time::Duration;

use parking_lot::Mutex;

/// Entries that pass a step within this time share one mark, so that the marks reach back at least 8 s.
const GRAIN: Duration = Duration::from_millis(2);
const MARKS_MAX: usize = 4096;

/// When recent entries passed each step on their way to apply.
#[derive(Default)]
pub struct EntryTimeline {
    pub(crate) appended: Marks<LogIndex>,
    pub(crate) synced: Marks<LogIndex>,
    pub(crate) committed: Marks<LogIndex>,
    /// When each ReadIndex round was confirmed. A round is known by its start, in microseconds.
    read_rounds: Marks<u64>,
}

/// When one entry passed each step. A step that it has not passed is `None`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct EntryTimes {
    pub appended: Option<Duration>,
    pub synced: Option<Duration>,
    /// When the entry was both committed and on this member's disk, so that it went to apply.
    pub committed: Option<Duration>,
}

/// How far one step had got at each time. Both the positions and the times ascend.
#[derive(Default)]
pub(crate) struct Marks<P>(Mutex<VecDeque<ProgressMark<P>>>);

struct ProgressMark<P> {
    /// The last position, such as a log index, that had passed the step.
    reached: P,
    time: Duration,
}

impl EntryTimeline {
    pub fn of_entry(&self, index: LogIndex) -> EntryTimes {
        EntryTimes {
            appended: self.appended.time_of(index),
            synced: self.synced.time_of(index),
            committed: self.committed.time_of(index),
        }
    }

    /// When the first ReadIndex round that started after `asked` was confirmed, if one has been.
    pub fn confirmation_of_read(&self, asked: Duration) -> Option<Duration> {
        self.read_rounds.time_of(asked.as_micros() as u64)
    }

    pub(crate) fn note_read_round(&self, started: Duration, confirmed: Duration) {
        self.read_rounds.pass(started.as_micros() as u64, confirmed);
    }

    /// The times of the first entry that was appended since `time`. They stand in for those of a proposal
    /// that was never answered, whose index is unknown.
    pub fn of_first_entry_since(&self, time: Duration) -> EntryTimes {
        let marks = self.appended.0.lock();
        let position = marks.partition_point(|mark| mark.time + GRAIN < time);
        let first = marks.get(position).map(|mark| mark.reached);
        drop(marks);
        first.map_or_else(EntryTimes::default, |index| self.of_entry(index))
    }
}

impl<P: Copy + Ord> Marks<P> {
    /// Notes that everything up to `reached` has passed the step by `now`.
    pub fn pass(&self, reached: P, now: Duration) {
        let mut marks = self.0.lock();
        // A new leader may have cut the log back, which voids the marks beyond its end.
        while marks.back().is_some_and(|mark| mark.reached > reached) {
            marks.pop_back();
        }
        match marks.back_mut() {
            Some(last) if last.reached == reached || now < last.time + GRAIN => last.reached = reached,
            _ => marks.push_back(ProgressMark { reached, time: now }),
        }
        if marks.len() == MARKS_MAX {
            marks.pop_front();
        }
    }

    fn time_of(&self, position: P) -> Option<Duration> {
        let marks = self.0.lock();
        let first_to_cover = marks.partition_point(|mark| mark.reached < position);
        marks.get(first_to_cover).map(|mark| mark.time)
    }
}
