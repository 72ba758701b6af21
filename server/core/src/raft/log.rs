//! The log as raft-rs sees it: recent entries in memory, the terms of all, and older entries on demand.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use raft::eraftpb::{Entry, Snapshot};
use raft::{GetEntriesContext, RaftState, StorageError};

pub(super) struct Log {
    initial: RaftState,
    /// The index at which each term begins. The first item is the entry just before the log.
    terms: VecDeque<(u64, u64)>,
    /// Ends at `last`, and holds every entry that is not yet applied.
    recent: VecDeque<Entry>,
    last: u64,
    recent_bytes: usize,
    applied: u64,
    unapplied_bytes: usize,
    /// Ranges to read from the WAL, by their start; `None` once that is under way.
    wanted: RefCell<BTreeMap<u64, Option<u64>>>,
    /// What came back, held only while it is being sent.
    pub fetched: Vec<Entry>,
}

impl Log {
    /// `terms` is as in the field, and `unapplied` follows `applied`.
    pub fn new(initial: RaftState, terms: Vec<(u64, u64)>, applied: u64, unapplied: Vec<Entry>) -> Log {
        let (recent, wanted, fetched) = Default::default();
        let terms = terms.into();
        let mut log = Log {
            initial,
            terms,
            recent,
            last: applied,
            recent_bytes: 0,
            applied,
            unapplied_bytes: 0,
            wanted,
            fetched,
        };
        log.append(&unapplied);
        log
    }

    pub fn applied(&self) -> u64 {
        self.applied
    }

    pub fn unapplied_bytes(&self) -> usize {
        self.unapplied_bytes
    }

    /// Replaces the entries at and after the first of these.
    pub fn append(&mut self, entries: &[Entry]) {
        let Some(first) = entries.first() else { return };
        while let Some(replaced) = self.recent.pop_back_if(|entry| entry.index >= first.index) {
            self.recent_bytes -= size(&replaced);
            self.unapplied_bytes -= size(&replaced);
        }
        self.terms.truncate(self.terms.partition_point(|&(start, _)| start < first.index));
        for entry in entries {
            if self.terms.back().is_none_or(|&(_, term)| term != entry.term) {
                self.terms.push_back((entry.index, entry.term));
            }
            self.recent_bytes += size(entry);
            self.unapplied_bytes += size(entry);
            self.recent.push_back(entry.clone());
            self.last = entry.index;
        }
    }

    pub fn set_applied(&mut self, index: u64) {
        if index > self.applied {
            self.unapplied_bytes -= self.recent_range(self.applied + 1..index + 1).map(size).sum::<usize>();
            self.applied = index;
        }
    }

    /// Drops applied entries from memory: those before `needed`, and others while there are too many.
    pub fn evict(&mut self, needed: u64, bytes_max: usize) {
        while let Some(entry) = self.recent.pop_front_if(|entry| {
            entry.index <= self.applied && (entry.index < needed || self.recent_bytes > bytes_max)
        }) {
            self.recent_bytes -= size(&entry);
        }
    }

    /// Forgets the applied entries up to `index`. Whoever needs them gets a snapshot.
    pub fn compact(&mut self, index: u64) {
        let index = index.min(self.applied);
        if index > self.terms[0].0 {
            self.terms.drain(..self.terms.partition_point(|&(start, _)| start <= index) - 1);
            self.terms[0].0 = index;
            self.evict(index + 1, usize::MAX);
        }
    }

    pub fn restart_at(&mut self, index: u64, term: u64) {
        *self = Log::new(RaftState::default(), vec![(index, term)], index, Vec::new());
    }

    /// The reads that raft-rs has asked for since the last call.
    pub fn take_wanted(&mut self) -> Vec<Range<u64>> {
        self.wanted.get_mut().iter_mut().filter_map(|(&start, end)| Some(start..end.take()?)).collect()
    }

    pub fn finish_fetch(&mut self, first: u64, entries: Vec<Entry>) {
        if self.wanted.get_mut().remove(&first).is_some() {
            self.fetched = entries;
        }
    }

    fn first_recent(&self) -> u64 {
        self.last + 1 - self.recent.len() as u64
    }

    fn recent_range(&self, range: Range<u64>) -> impl Iterator<Item = &Entry> {
        self.recent
            .range((range.start - self.first_recent()) as usize..(range.end - self.first_recent()) as usize)
    }
}

impl raft::Storage for Log {
    fn initial_state(&self) -> raft::Result<RaftState> {
        Ok(self.initial.clone())
    }

    fn entries(
        &self,
        low: u64,
        high: u64,
        bytes_max: impl Into<Option<u64>>,
        _: GetEntriesContext,
    ) -> raft::Result<Vec<Entry>> {
        if low <= self.terms[0].0 {
            return Err(StorageError::Compacted.into());
        }
        if low >= self.first_recent() {
            let (bytes_max, mut bytes) = (bytes_max.into().unwrap_or(u64::MAX), 0);
            let fitting = self.recent_range(low..high).take_while(|entry| {
                bytes += size(entry) as u64;
                entry.index == low || bytes <= bytes_max
            });
            return Ok(fitting.cloned().collect());
        }
        if self.fetched.first().is_some_and(|first| first.index == low) {
            return Ok(self.fetched.iter().take_while(|entry| entry.index < high).cloned().collect());
        }
        // Only appends for followers reach back before the applied index, and those can wait.
        self.wanted.borrow_mut().entry(low).or_insert(Some(high.min(self.first_recent())));
        Err(StorageError::LogTemporarilyUnavailable.into())
    }

    fn term(&self, index: u64) -> raft::Result<u64> {
        match self.terms.partition_point(|&(start, _)| start <= index) {
            0 => Err(StorageError::Compacted.into()),
            _ if index > self.last => Err(StorageError::Unavailable.into()),
            after => Ok(self.terms[after - 1].1),
        }
    }

    fn first_index(&self) -> raft::Result<u64> {
        Ok(self.terms[0].0 + 1)
    }

    fn last_index(&self) -> raft::Result<u64> {
        Ok(self.last)
    }

    /// Only a promise: the apply stage sends the real one, which may be newer.
    fn snapshot(&self, _: u64, _: u64) -> raft::Result<Snapshot> {
        let mut snapshot = Snapshot::default();
        (snapshot.mut_metadata().index, snapshot.mut_metadata().term) =
            (self.applied, self.term(self.applied)?);
        Ok(snapshot)
    }
}

fn size(entry: &Entry) -> usize {
    size_of::<Entry>() + entry.data.len() + entry.context.len()
}
