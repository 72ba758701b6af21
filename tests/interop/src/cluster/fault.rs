//! The ways in which a test takes one member out of its cluster, and brings it back.

use super::{Cluster, Links};

#[derive(Clone, Copy, Debug)]
pub enum MemberFault {
    Kill,
    Pause,
    Partition,
}

impl MemberFault {
    pub const ALL: [MemberFault; 3] = [MemberFault::Kill, MemberFault::Pause, MemberFault::Partition];

    /// Takes member `n` out of the cluster.
    pub fn inject(self, cluster: &mut Cluster, links: &Links, n: usize) {
        match self {
            MemberFault::Kill => {
                cluster[n].kill();
            }
            MemberFault::Pause => cluster[n].pause(),
            MemberFault::Partition => links.cut_off(&[n]),
        }
    }

    /// Brings member `n` back. If it was killed, it restarts as `version`.
    pub fn heal(self, cluster: &mut Cluster, links: &Links, n: usize, version: &str) {
        match self {
            MemberFault::Kill => cluster.start(n, version, &[]),
            MemberFault::Pause => cluster[n].resume(),
            MemberFault::Partition => links.cut_off(&[]),
        }
    }
}
