//! Tracks the revocations of leases that a leader has logged, but has not yet applied.
//!
//! A follower may apply a revocation before the leader does, and answer the client. From then on the leader
//! must not renew that lease, so a renewal waits until the leader has applied the revocation too.

use std::collections::VecDeque;

use parking_lot::Mutex;
use retcd_formats::{LeaseId, LogIndex, Payload, raftpb};

#[derive(Default)]
pub(crate) struct Revocations(Mutex<LoggedRevocations>);

#[derive(Default)]
struct LoggedRevocations {
    /// The index of the leader's first entry. Earlier entries have not been examined, so any of them may
    /// revoke a lease.
    since: LogIndex,
    /// The revocations since then that may be unapplied, in log order, each with the index of its entry.
    pending: VecDeque<(LogIndex, LeaseId)>,
}

impl Revocations {
    /// The index that apply must reach before a lease that it still has is known not to be revoked.
    pub fn settled_at(&self, lease: LeaseId) -> LogIndex {
        let known = self.0.lock();
        known.pending.iter().rfind(|(_, id)| *id == lease).map_or(known.since, |(index, _)| *index)
    }

    /// Notes the revocations among the entries that a leader appends, and forgets those that are applied.
    pub(crate) fn note(&self, entries: &[raftpb::Entry], applied: LogIndex) {
        let mut known = self.0.lock();
        let done = known.pending.partition_point(|(index, _)| *index <= applied);
        known.pending.drain(..done);
        for entry in entries {
            // A leader begins its term with an empty entry.
            if entry.data().is_empty() {
                *known = LoggedRevocations { since: entry.log_index(), pending: VecDeque::new() };
            }
            if let Some(lease) = Payload::revoked_lease(entry) {
                known.pending.push_back((entry.log_index(), lease));
            }
        }
    }
}
