//! Learning what the peers run, soon enough to follow them on a contested entry.
//!
//! Each peer says so whenever it connects, so a running member always knows. One that has just started
//! knows nothing, and its apply waits at the first contested entry until the peers have had their chance.

use std::time::Duration;

use retcd_formats::{MemberId, Program, Roster};

use crate::PeerPrograms;

pub(crate) struct PeerRoll {
    own: MemberId,
    programs: PeerPrograms,
    /// How long the other peers get once a quorum is there.
    grace: Duration,
    grace_ends: Option<Duration>,
    is_closed: bool,
}

impl PeerRoll {
    pub fn new(own: MemberId, grace: Duration) -> PeerRoll {
        PeerRoll { own, programs: PeerPrograms::default(), grace, grace_ends: None, is_closed: false }
    }

    pub fn note(&mut self, member: MemberId, program: Program) {
        self.programs.insert(member, program);
    }

    pub fn so_far(&self) -> &PeerPrograms {
        &self.programs
    }

    /// `None` while peers that have not been heard from may still connect.
    pub fn settled(&self) -> Option<&PeerPrograms> {
        self.is_closed.then_some(&self.programs)
    }

    /// For apply when it waits. Says whether the wait is over, which it then is for good.
    pub fn try_settle(&mut self, roster: &Roster, has_leader: bool, now: Duration) -> bool {
        let is_known = |id: &&MemberId| **id == self.own || self.programs.get(**id).is_some();
        let all_are_known = roster.members.keys().all(|id| is_known(&id));
        // Without a quorum the cluster serves nobody, so waiting longer costs nothing.
        let has_quorum =
            has_leader || roster.voters.iter().filter(is_known).count() > roster.voters.len() / 2;
        if has_quorum {
            self.grace_ends.get_or_insert(now + self.grace);
        }
        self.is_closed = all_are_known || self.grace_ends.is_some_and(|end| end <= now);
        self.is_closed
    }
}
