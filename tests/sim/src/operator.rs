//! What an administrator does meanwhile: changes of members and of the leader, and defragmentations.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use retcd_core::{ApplyInput, RaftInput, Request};
use retcd_formats::logpb::logged_request::Admin;
use retcd_formats::logpb::{LoggedRequest, SetVersion};
use retcd_formats::{Member, MemberChange, MemberId};

use crate::host::{self, Host};
use crate::world::World;

/// Raft can strand the last of two voters, so none is removed from fewer than this.
const VOTERS_MIN: usize = 3;
const MEMBERS_MAX: usize = 6;

pub struct Operator {
    next_id: u64,
    /// Any of them may yet be applied.
    removals_asked: usize,
}

/// How many have succeeded.
#[derive(Default)]
pub struct Defragmentations(Arc<AtomicU64>);

impl Defragmentations {
    pub fn counter(&self) -> Box<dyn FnOnce(Result<(), String>) + Send> {
        let done = Arc::clone(&self.0);
        Box::new(move |outcome| _ = done.fetch_add(outcome.is_ok().into(), Ordering::Relaxed))
    }

    pub fn count(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

impl Operator {
    pub fn new(founders: u64) -> Operator {
        Operator { next_id: founders + 1, removals_asked: 0 }
    }

    /// Once a millisecond.
    pub fn act(&mut self, world: &mut World) {
        let (id, other) = (world.some_id(), world.some_id());
        match world.rng.u16(..4000) {
            0 | 1 => defragment(world, id),
            2 => world.host(id).tell(RaftInput::TransferLeadership(MemberId(other))),
            3 | 4 => self.change_members(world, id, other),
            5..15 => set_version(world, id),
            _ => {}
        }
    }

    fn change_members(&mut self, world: &mut World, through: u64, other: u64) {
        let Some(shared) = world.hosts[&through].shared().cloned() else { return };
        let roster = &shared.state().cluster.roster;
        let is_up_to_date = |id: MemberId| {
            let applied = world.hosts.get(&id.0).and_then(Host::shared).map(|shared| shared.state().applied);
            applied.is_some_and(|applied| applied + 20 > shared.commit())
        };
        let voters_ever =
            roster.members.values().filter(|member| !member.is_learner).count() + roster.removed.len();
        let is_voter = roster.members.get(&MemberId(other)).is_some_and(|member| !member.is_learner);
        let change = match roster.members.values().find(|member| member.is_learner) {
            Some(learner) if is_up_to_date(learner.id) => MemberChange::Promote(learner.id),
            _ if is_voter && voters_ever > self.removals_asked + VOTERS_MIN => {
                self.removals_asked += 1;
                MemberChange::Remove(MemberId(other))
            }
            None if roster.members.len() < MEMBERS_MAX => {
                self.next_id += 1;
                MemberChange::Add(Member { is_learner: true, ..host::member(self.next_id - 1) })
            }
            _ => return,
        };
        let input =
            world.hosts[&through].process.as_ref().map(|process| process.front.change_members(&change));
        input.into_iter().for_each(|input| world.host(through).tell(input));
    }
}

fn defragment(world: &mut World, id: u64) {
    let request = Request::Defragment(world.defragmentations.counter());
    if let Some(process) = &mut world.host(id).process {
        process.member.queues.apply.push(ApplyInput::Request(request));
    }
}

pub fn set_version(world: &mut World, id: u64) {
    let version = world.setup.1.version().to_string();
    if let Some(process) = &mut world.host(id).process
        && process.member.shared().state().cluster.version().is_none()
    {
        let admin = Some(Admin::ClusterVersionSet(SetVersion { version }));
        let proposal = process.front.proposal(LoggedRequest { admin, ..Default::default() });
        process.member.queues.raft.push(RaftInput::Propose(vec![proposal]));
    }
}
