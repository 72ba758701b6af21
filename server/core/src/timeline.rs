//! When recent entries passed each step of the log, so that a slow request can be explained afterwards.

use retcd_formats::LogIndex;

use std::collections::VecDeque;
use std::time::Duration;

use parking_lot::Mutex;

/// Entries that pass within this time share a mark, so the marks reach back at least 8 s.
const GRAIN: Duration = Duration::from_millis(2);
const MARKS_MAX: usize = 4096;

#[derive(Default)]
pub struct EntryTimeline {
    pub(crate) appended: Marks<LogIndex>,
    pub(crate) synced: Marks<LogIndex>,
    pub(crate) committed: Marks<LogIndex>,
    /// When each ReadIndex round was confirmed. Its start, in microseconds, takes the place of an index.
    read_rounds: Marks<u64>,
}

/// The times of one entry, as far as it has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct EntryTimes {
    pub appended: Option<Duration>,
    pub synced: Option<Duration>,
    /// By a quorum and by this member, so that it went to apply.
    pub committed: Option<Duration>,
}

/// The last index that had passed by each time. Both ascend.
#[derive(Default)]
pub(crate) struct Marks<K>(Mutex<VecDeque<(K, Duration)>>);

impl EntryTimeline {
    pub fn of_entry(&self, index: LogIndex) -> EntryTimes {
        let [appended, synced, committed] =
            [&self.appended, &self.synced, &self.committed].map(|marks| marks.time_of(index));
        EntryTimes { appended, synced, committed }
    }

    /// When the first ReadIndex round that started after `asked` was confirmed, if one has been.
    pub fn confirmation_of_read(&self, asked: Duration) -> Option<Duration> {
        self.read_rounds.time_of(asked.as_micros() as u64)
    }

    pub(crate) fn note_read_round(&self, started: Duration, confirmed: Duration) {
        self.read_rounds.pass(started.as_micros() as u64, confirmed);
    }

    /// For a proposal that was never answered, the first entry appended since stands in.
    pub fn of_first_entry_since(&self, time: Duration) -> EntryTimes {
        let marks = self.appended.0.lock();
        let first = marks.get(marks.partition_point(|mark| mark.1 + GRAIN < time)).map(|mark| mark.0);
        drop(marks);
        first.map_or_else(EntryTimes::default, |index| self.of_entry(index))
    }
}

impl<K: Copy + Ord> Marks<K> {
    pub fn pass(&self, index: K, now: Duration) {
        let mut marks = self.0.lock();
        // A new leader may have cut the log back.
        while marks.pop_back_if(|mark| mark.0 > index).is_some() {}
        match marks.back_mut() {
            Some(last) if last.0 == index || now < last.1 + GRAIN => last.0 = index,
            _ => marks.push_back((index, now)),
        }
        if marks.len() == MARKS_MAX {
            marks.pop_front();
        }
    }

    fn time_of(&self, index: K) -> Option<Duration> {
        let marks = self.0.lock();
        marks.get(marks.partition_point(|mark| mark.0 < index)).map(|mark| mark.1)
    }
}
