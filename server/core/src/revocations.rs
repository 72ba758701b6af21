//! The leases that a leader's log revokes, ahead of its apply. Followers may apply a revocation first, and
//! answer it; the leader must not then renew that lease.

use std::collections::VecDeque;

use parking_lot::Mutex;
use retcd_formats::{LeaseId, LogIndex, Payload, raftpb};

#[derive(Default)]
pub(crate) struct Revocations(Mutex<Known>);

#[derive(Default)]
struct Known {
    /// The leader's first entry. What lies before it has not been looked at.
    since: LogIndex,
    pending: VecDeque<(LogIndex, LeaseId)>,
}

impl Revocations {
    /// How far apply must be before it can say that the lease lives.
    pub fn settled_at(&self, lease: LeaseId) -> LogIndex {
        let known = self.0.lock();
        known.pending.iter().rfind(|(_, id)| *id == lease).map_or(known.since, |(index, _)| *index)
    }

    /// For the entries that a leader appends.
    pub(crate) fn note(&self, entries: &[raftpb::Entry], applied: LogIndex) {
        let mut known = self.0.lock();
        let done = known.pending.partition_point(|(index, _)| *index <= applied);
        known.pending.drain(..done);
        for entry in entries {
            if entry.data().is_empty() {
                *known = Known { since: entry.log_index(), pending: VecDeque::new() };
            }
            known.pending.extend(Payload::revoked_lease(entry).map(|lease| (entry.log_index(), lease)));
        }
    }
}
