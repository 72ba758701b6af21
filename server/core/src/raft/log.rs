//! The log as raft-rs sees it. Recent entries and the terms of all entries are in memory, and older entries
//! are read back from the WAL on demand.
//!
//! Indexes are consecutive, the applied index never falls, and an entry stays in memory at least until it has
//! been applied.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use raft::eraftpb::{Entry, Snapshot};
use raft::{GetEntriesContext, RaftState, StorageError};

use retcd_formats::{LogIndex, Term};

use super::convert::IndexAndTerm;

pub(super) struct RaftStorage {
    initial: RaftState,
    /// The first index of each term, as `(index, term)`. The first item is the entry just before the log.
    terms: VecDeque<(LogIndex, Term)>,
    /// The entries in memory. They end at `last`, and include every entry that is not yet applied.
    recent: VecDeque<Entry>,
    last: LogIndex,
    recent_bytes: usize,
    applied: LogIndex,
    unapplied_bytes: usize,
    /// The ranges to read from the WAL, as a map from start to end. The end is `None` once the read is under
    /// way.
    wanted: RefCell<BTreeMap<LogIndex, Option<LogIndex>>>,
    /// The entries that were read from the WAL. They are held only while they are being sent.
    pub fetched: Vec<Entry>,
}

impl RaftStorage {
    /// `terms` has the first index of each term, as `(index, term)`. `unapplied` must begin right after
    /// `applied`.
    pub fn new(
        initial: RaftState,
        terms: Vec<(LogIndex, Term)>,
        applied: LogIndex,
        unapplied: Vec<Entry>,
    ) -> RaftStorage {
        let mut log = RaftStorage {
            initial,
            terms: terms.into(),
            recent: VecDeque::new(),
            last: applied,
            recent_bytes: 0,
            applied,
            unapplied_bytes: 0,
            wanted: RefCell::default(),
            fetched: Vec::new(),
        };
        log.append(&unapplied);
        log
    }

    pub fn applied(&self) -> LogIndex {
        self.applied
    }

    pub fn unapplied_bytes(&self) -> usize {
        self.unapplied_bytes
    }

    /// Appends the entries, in place of any that the log has at or after the first one's index.
    pub fn append(&mut self, entries: &[Entry]) {
        let Some(first) = entries.first() else { return };
        assert!(first.log_index() > self.applied, "an applied entry is never replaced");
        assert!(first.log_index() <= self.last + 1, "an append leaves no gap in the log");
        while let Some(replaced) = self.recent.pop_back_if(|entry| entry.log_index() >= first.log_index()) {
            self.recent_bytes -= size(&replaced);
            self.unapplied_bytes -= size(&replaced);
        }
        let kept_terms = self.terms.partition_point(|&(start, _)| start < first.log_index());
        self.terms.truncate(kept_terms);
        self.last = first.log_index() - 1;
        for entry in entries {
            assert_eq!(entry.log_index(), self.last + 1, "the indexes of the log are consecutive");
            if self.terms.back().is_none_or(|&(_, term)| term != entry.raft_term()) {
                self.terms.push_back((entry.log_index(), entry.raft_term()));
            }
            self.recent_bytes += size(entry);
            self.unapplied_bytes += size(entry);
            self.recent.push_back(entry.clone());
            self.last = entry.log_index();
        }
    }

    pub fn set_applied(&mut self, index: LogIndex) {
        assert!(index >= self.applied, "the applied index never falls");
        assert!(index <= self.last, "only entries in the log are applied");
        let newly_applied_bytes: usize = self.recent_range(self.applied + 1..index + 1).map(size).sum();
        self.unapplied_bytes -= newly_applied_bytes;
        self.applied = index;
        debug_assert_eq!(
            self.applied == self.last,
            self.unapplied_bytes == 0,
            "only unapplied entries count as unapplied bytes"
        );
    }

    /// Drops applied entries from memory: all before `needed`, and then more while the entries in memory
    /// exceed `bytes_max`.
    pub fn evict(&mut self, needed: LogIndex, bytes_max: usize) {
        while let Some(oldest) = self.recent.front() {
            let is_applied = oldest.log_index() <= self.applied;
            let is_worth_keeping = oldest.log_index() >= needed && self.recent_bytes <= bytes_max;
            if !is_applied || is_worth_keeping {
                break;
            }
            self.recent_bytes -= size(oldest);
            self.recent.pop_front();
        }
        assert!(self.first_recent() <= self.applied + 1, "no unapplied entry is evicted");
    }

    /// Forgets the applied entries up to `index`. A follower that needs them gets a snapshot instead.
    pub fn compact(&mut self, index: LogIndex) {
        let index = index.min(self.applied);
        if index > self.terms[0].0 {
            let term_position = self.terms.partition_point(|&(start, _)| start <= index) - 1;
            self.terms.drain(..term_position);
            self.terms[0].0 = index;
            self.evict(index + 1, usize::MAX);
        }
    }

    /// Replaces the whole log by a leader's snapshot that ends at this index and term.
    pub fn restart_at(&mut self, index: LogIndex, term: Term) {
        assert!(index >= self.applied, "a snapshot never lowers the applied index");
        *self = RaftStorage::new(RaftState::default(), vec![(index, term)], index, Vec::new());
    }

    /// Returns the ranges that raft-rs has asked for since the last call, and marks their reads as under way.
    pub fn take_wanted(&mut self) -> Vec<Range<LogIndex>> {
        let mut ranges = Vec::new();
        for (&start, end) in self.wanted.get_mut().iter_mut() {
            if let Some(end) = end.take() {
                ranges.push(start..end);
            }
        }
        ranges
    }

    /// Takes the entries that were read from the WAL. They are dropped if a snapshot has replaced the log
    /// since they were asked for.
    pub fn finish_fetch(&mut self, first: LogIndex, entries: Vec<Entry>) {
        if self.wanted.get_mut().remove(&first).is_some() {
            self.fetched = entries;
        }
    }

    fn first_recent(&self) -> LogIndex {
        self.last + 1 - self.recent.len() as u64
    }

    fn recent_range(&self, range: Range<LogIndex>) -> impl Iterator<Item = &Entry> {
        let first = self.first_recent();
        self.recent.range((range.start - first) as usize..(range.end - first) as usize)
    }
}

impl raft::Storage for RaftStorage {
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
        let low = LogIndex(low);
        let high = LogIndex(high);
        if low <= self.terms[0].0 {
            return Err(StorageError::Compacted.into());
        }
        if low >= self.first_recent() {
            let bytes_max = bytes_max.into().unwrap_or(u64::MAX);
            let mut bytes = 0;
            let mut entries = Vec::new();
            for entry in self.recent_range(low..high) {
                bytes += size(entry) as u64;
                // The first entry is returned even if it alone exceeds the limit.
                if bytes > bytes_max && !entries.is_empty() {
                    break;
                }
                entries.push(entry.clone());
            }
            return Ok(entries);
        }
        if self.fetched.first().is_some_and(|first| first.log_index() == low) {
            return Ok(self.fetched.iter().take_while(|entry| entry.log_index() < high).cloned().collect());
        }
        // Only appends for followers reach back before the applied index, and those can wait.
        self.wanted.borrow_mut().entry(low).or_insert(Some(high.min(self.first_recent())));
        Err(StorageError::LogTemporarilyUnavailable.into())
    }

    fn term(&self, index: u64) -> raft::Result<u64> {
        let index = LogIndex(index);
        match self.terms.partition_point(|&(start, _)| start <= index) {
            0 => Err(StorageError::Compacted.into()),
            _ if index > self.last => Err(StorageError::Unavailable.into()),
            after => {
                let (_, term) = self.terms[after - 1];
                Ok(term.0)
            }
        }
    }

    fn first_index(&self) -> raft::Result<u64> {
        let (before_first, _) = self.terms[0];
        Ok(before_first.next().0)
    }

    fn last_index(&self) -> raft::Result<u64> {
        Ok(self.last.0)
    }

    /// Returns a placeholder without data. The apply stage sends the real snapshot, which may be newer.
    fn snapshot(&self, _: u64, _: u64) -> raft::Result<Snapshot> {
        let mut snapshot = Snapshot::default();
        let metadata = snapshot.mut_metadata();
        metadata.index = self.applied.0;
        metadata.term = self.term(self.applied.0)?;
        Ok(snapshot)
    }
}

/// The memory that an entry takes.
fn size(entry: &Entry) -> usize {
    size_of::<Entry>() + entry.data.len() + entry.context.len()
}
