//! Reads the indexes and terms of the generated Raft messages as [`LogIndex`] and [`Term`]. The generated
//! fields and their getters are bare numbers.

use crate::{LogIndex, Term, raftpb, walpb};

impl raftpb::Entry {
    #[inline]
    pub fn log_index(&self) -> LogIndex {
        LogIndex(self.index())
    }

    #[inline]
    pub fn raft_term(&self) -> Term {
        Term(self.term())
    }
}

impl raftpb::HardState {
    #[inline]
    pub fn commit_index(&self) -> LogIndex {
        LogIndex(self.commit())
    }

    #[inline]
    pub fn raft_term(&self) -> Term {
        Term(self.term())
    }
}

impl raftpb::SnapshotMetadata {
    #[inline]
    pub fn log_index(&self) -> LogIndex {
        LogIndex(self.index())
    }

    #[inline]
    pub fn raft_term(&self) -> Term {
        Term(self.term())
    }
}

impl walpb::Snapshot {
    #[inline]
    pub fn log_index(&self) -> LogIndex {
        LogIndex(self.index())
    }

    #[inline]
    pub fn raft_term(&self) -> Term {
        Term(self.term())
    }
}
