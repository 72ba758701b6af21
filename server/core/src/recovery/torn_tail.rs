//! Tells a write that a power cut interrupted from a hole in what had been synced.
//!
//! Both leave a blank sector, perhaps with whole frames after it. The first may be dropped, and must be,
//! or a power cut would keep the member from starting. The second holds acknowledged writes. Only
//! something that was written after a sync had covered the blank sector tells them apart:
//!
//! - a db or a snapshot that has applied an entry beyond the tear, which the callers look for;
//! - a later segment, which the log's reader looks for;
//! - a sole voter's later commit index or terms, which are checked here. Any other member learns both
//!   from its peers, however far its own disk lags.

use retcd_formats::{LogIndex, MemberId, Term};
use retcd_wal::TornTail;

use crate::{Cluster, ProofOfSync};

/// What is known of a member whose log has a torn tail.
pub struct BeforeTornTail<'a> {
    pub member: MemberId,
    /// The last entry before the tear.
    pub last_index: LogIndex,
    /// The term in the last hard state before the tear.
    pub term: Term,
    /// The cluster as of the db's last entry.
    pub applied_cluster: &'a Cluster,
    /// The cluster as of `last_index`.
    pub final_cluster: &'a Cluster,
}

impl BeforeTornTail<'_> {
    /// Returns the proof that the torn part had been synced, or `None` if a power cut may explain it.
    pub fn proof_of_sync(&self, tail: &TornTail) -> Option<ProofOfSync> {
        if !self.is_sole_voter() {
            return None;
        }
        let commit = if self.final_cluster.effective_version().commits_only_after_sync() {
            tail.later_commit
        } else {
            // The last hard state may share its write with the entries that it commits. But such an etcd
            // ends each write with the hard state, and syncs it before it writes another entry.
            tail.later_commit_before_entry
        };
        if commit > self.last_index {
            return Some(ProofOfSync::Commit(commit));
        }
        // The next term may share the torn write. The one after it belongs to a later start.
        if tail.later_term > self.term.next() {
            return Some(ProofOfSync::Term(tail.later_term));
        }
        None
    }

    fn is_sole_voter(&self) -> bool {
        let voters = |cluster: &Cluster| cluster.membership.conf_state().voters;
        let had_no_other_voter = voters(self.applied_cluster).iter().all(|voter| *voter == self.member.0);
        had_no_other_voter && voters(self.final_cluster) == [self.member.0]
    }
}
