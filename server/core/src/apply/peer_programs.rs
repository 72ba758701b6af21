//! Learns which program each peer runs, soon enough to follow the peers on a contested entry.
//!
//! Each peer names its program whenever it connects, so a running member always knows. A member that has just
//! started knows nothing, and its apply stage waits at the first contested entry until the peers have had
//! time to connect.

use std::time::Duration;

use retcd_formats::{MemberId, Membership, Program};

use crate::PeerPrograms;

pub(crate) struct PeerProgramTracker {
    own: MemberId,
    programs: PeerPrograms,
    /// How long the remaining peers have to connect once a quorum has.
    grace: Duration,
    grace_ends: Option<Duration>,
    /// Whether the wait for peers is over.
    is_closed: bool,
}

impl PeerProgramTracker {
    pub fn new(own: MemberId, grace: Duration) -> PeerProgramTracker {
        PeerProgramTracker {
            own,
            programs: PeerPrograms::default(),
            grace,
            grace_ends: None,
            is_closed: false,
        }
    }

    pub fn note(&mut self, member: MemberId, program: Program) {
        self.programs.insert(member, program);
    }

    pub fn note_disconnection(&mut self, member: MemberId) {
        self.programs.note_disconnection(member);
    }

    pub fn so_far(&self) -> &PeerPrograms {
        &self.programs
    }

    /// The programs to decide by, or `None` while peers that have not been heard from may still connect.
    pub fn settled(&self) -> Option<&PeerPrograms> {
        self.is_closed.then_some(&self.programs)
    }

    /// Returns whether the wait for peers is over. Apply calls this while it waits, and never waits again
    /// once it is over.
    pub fn try_settle(&mut self, membership: &Membership, has_leader: bool, now: Duration) -> bool {
        let is_known = |id: &&MemberId| **id == self.own || self.programs.get(**id).is_some();
        let all_are_known = membership.members.keys().all(|id| is_known(&id));
        // Without a quorum the cluster serves nobody, so waiting longer costs nothing.
        let has_quorum =
            has_leader || membership.voters.iter().filter(is_known).count() > membership.voters.len() / 2;
        if has_quorum {
            self.grace_ends.get_or_insert(now + self.grace);
        }
        self.is_closed = all_are_known || self.grace_ends.is_some_and(|end| end <= now);
        self.is_closed
    }
}
