//! Contested entries, which are those that etcd's releases do not all apply alike.
//!
//! retcd proposes none, but an etcd member may, and the state may change between a check and its entry.
//! Such an entry is given the outcome that the etcd members of this cluster give it, as far as their exact
//! versions tell. Those versions are not in the log, so the outcome could not be worked out again: the
//! apply stage commits it to the db before anyone sees it, and the member then compares with its peers.

use std::collections::{BTreeMap, BTreeSet};

use retcd_formats::{EtcdVersion, LogIndex, MemberId, Membership, Program, Release};

use super::Cluster;

/// What each peer ran when this member last heard from it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PeerPrograms {
    programs: BTreeMap<MemberId, Program>,
    /// The peers whose connection has ended since.
    disconnected: BTreeSet<MemberId>,
}

/// The contested entries that a member has applied since it started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Contested {
    pub count: u64,
    /// The index of the last one, or 0 if there has been none.
    pub last_index: LogIndex,
    /// Whether one concerned accounts or leases. No hash that a peer gives covers those, so a difference
    /// shows only once it has changed the outcome of a write.
    pub reached_beyond_keys: bool,
}

impl PeerPrograms {
    pub fn get(&self, member: MemberId) -> Option<Program> {
        self.programs.get(&member).copied()
    }

    pub fn insert(&mut self, member: MemberId, program: Program) {
        self.programs.insert(member, program);
        self.disconnected.remove(&member);
    }

    pub(crate) fn note_disconnection(&mut self, member: MemberId) {
        self.disconnected.insert(member);
    }

    /// The members that are known to run etcd.
    pub fn etcd_members<'a>(
        &'a self,
        membership: &'a Membership,
    ) -> impl Iterator<Item = (MemberId, Release)> + 'a {
        membership.members.keys().filter_map(|id| match self.get(*id)? {
            Program::Etcd(release) => Some((*id, release)),
            Program::Retcd => None,
        })
    }

    /// Whether a peer of `own` might run a release of etcd that passes the test. One that has run before,
    /// but has not been heard from, might run the cluster's version at its oldest, or the newest version.
    /// One that is down might be being upgraded, and would apply today's entries as the newest version.
    pub fn might_run(&self, cluster: &Cluster, own: MemberId, test: impl Fn(Release) -> bool) -> bool {
        let newest = own_release(EtcdVersion::NEWEST);
        let extremes = [cluster.effective_version().release(0), newest];
        cluster.membership.members.values().filter(|member| member.id != own).any(|member| {
            match self.get(member.id) {
                Some(_) if self.disconnected.contains(&member.id) && test(newest) => true,
                Some(Program::Retcd) => false,
                Some(Program::Etcd(release)) => test(release),
                None => !member.attributes.name.is_empty() && extremes.into_iter().any(&test),
            }
        })
    }

    /// The answer of most etcd members to a question about an entry, or `None` if there is no etcd member.
    ///
    /// If they differ, the cluster has split whatever this member does. Between equal halves it sides with
    /// the proposer, whose answer the client has, and otherwise says no.
    pub(crate) fn majority<E>(
        &self,
        membership: &Membership,
        is_proposer: impl Fn(MemberId) -> bool,
        question: impl Fn(MemberId, Release) -> Result<bool, E>,
    ) -> Result<Option<bool>, E> {
        let mut yes = 0;
        let mut no = 0;
        let mut proposer_says_yes = false;
        for (member, release) in self.etcd_members(membership) {
            if question(member, release)? {
                yes += 1;
                proposer_says_yes |= is_proposer(member);
            } else {
                no += 1;
            }
        }
        if yes + no == 0 {
            return Ok(None);
        }
        Ok(Some(yes > no || (yes == no && proposer_says_yes)))
    }
}

/// The release whose rules hold where no member runs etcd.
pub(crate) fn own_release(version: EtcdVersion) -> Release {
    *version.tested_releases().end()
}
