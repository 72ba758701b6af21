//! What an administrator does meanwhile: changes of members, of the leader, of accounts and of alarms, and
//! defragmentations.

use std::sync::Arc;

use fastrand::Rng;
use prost::Message;
use retcd_core::{ApplyInput, LoggedChange, Proposal, ROOT, RaftInput, SharedState};
use retcd_formats::authpb::permission::Type as PermissionType;
use retcd_formats::authpb::{Permission, UserAddOptions};
use retcd_formats::etcdserverpb::alarm_request::AlarmAction;
use retcd_formats::etcdserverpb::{AlarmRequest, AlarmType};
use retcd_formats::logpb::logged_request::{AdminRequest, StoreRequest};
use retcd_formats::logpb::{Named, PermissionGrant, PermissionRevocation, RoleGrant, SetVersion, UserAdd};
use retcd_formats::{Member, MemberChange, MemberId};

use crate::host::{self, SimHost};
use crate::model::{Guards, QUARTER_KEYS, ROLE, USER, key};
use crate::world::World;

/// Raft can strand the last of two voters, so none is removed from fewer than this.
const VOTERS_MIN: usize = 3;
const MEMBERS_MAX: usize = 6;

pub struct Operator {
    next_id: u64,
    /// How many removals have been proposed. Any of them may yet be applied.
    removals_asked: usize,
    uses_auth: bool,
    raises_alarms: bool,
}

impl Operator {
    pub fn new(founders: u64, rng: &mut Rng) -> Operator {
        Operator {
            next_id: founders + 1,
            removals_asked: 0,
            uses_auth: rng.bool(),
            raises_alarms: rng.bool(),
        }
    }

    /// It is called once a millisecond, and seldom does anything.
    pub fn act(&mut self, world: &mut World) {
        let through = world.some_id();
        let other = world.some_id();
        match world.rng.u16(..4000) {
            0 | 1 => defragment(world, through),
            2 => move_leader(world, through, other),
            3 | 4 => self.change_members(world, through, other),
            5..15 => set_version(world, through),
            15..35 if self.uses_auth => {
                let request = account_change(&world.history.model.guards, &mut world.rng);
                world.write_as_root(through, LoggedChange::Admin(request));
            }
            35 if self.raises_alarms => {
                let kind = if world.rng.bool() { AlarmType::Nospace } else { AlarmType::Corrupt };
                world.write_as_root(through, alarm_change(AlarmAction::Activate, kind, other));
            }
            36..52 => disarm_an_alarm(world, through),
            _ => {}
        }
    }

    fn change_members(&mut self, world: &mut World, through: u64, other: u64) {
        let Some(shared) = world.hosts[&through].shared().cloned() else { return };
        let Some(change) = self.member_change(world, &shared, MemberId(other)) else { return };
        propose(world, through, Proposal::of_member_change(&shared, &change));
    }

    fn member_change(
        &mut self,
        world: &World,
        shared: &SharedState,
        other: MemberId,
    ) -> Option<MemberChange> {
        let membership = &shared.state().cluster.membership;
        let is_up_to_date = |id: MemberId| {
            let applied =
                world.hosts.get(&id.0).and_then(SimHost::shared).map(|shared| shared.state().applied);
            applied.is_some_and(|applied| applied + 20 > shared.commit())
        };
        let voters_ever = membership.members.values().filter(|member| !member.is_learner).count()
            + membership.removed.len();
        let is_voter = membership.members.get(&other).is_some_and(|member| !member.is_learner);
        match membership.members.values().find(|member| member.is_learner) {
            Some(learner) if is_up_to_date(learner.id) => Some(MemberChange::Promote(learner.id)),
            _ if is_voter && voters_ever > self.removals_asked + VOTERS_MIN => {
                self.removals_asked += 1;
                Some(MemberChange::Remove(other))
            }
            None if membership.members.len() < MEMBERS_MAX => {
                let learner = Member { is_learner: true, ..host::member(self.next_id) };
                self.next_id += 1;
                Some(MemberChange::Add(learner))
            }
            _ => None,
        }
    }
}

pub fn defragment(world: &mut World, id: u64) {
    if let Some(process) = world.hosts.get_mut(&id).and_then(SimHost::serving_process) {
        process.scheduler.post_to_apply(ApplyInput::Request(world.defragmentations.request()));
    }
}

/// Proposes the cluster's version, if this member knows of none.
pub fn set_version(world: &mut World, through: u64) {
    let Some(shared) = world.hosts[&through].shared() else { return };
    if shared.state().cluster.version().is_none() {
        let request = AdminRequest::ClusterVersionSet(SetVersion {
            version: world.setup.version.version().to_string(),
        });
        let proposal = Proposal::of_root(shared, LoggedChange::Admin(request));
        propose(world, through, proposal);
    }
}

pub fn disarm_an_alarm(world: &mut World, through: u64) {
    if let Some(&(kind, member)) = world.rng.choice(&world.history.model.guards.alarms) {
        world.write_as_root(through, alarm_change(AlarmAction::Deactivate, kind, member));
    }
}

fn propose(world: &mut World, through: u64, proposal: Proposal) {
    if let Some(process) = world.hosts.get_mut(&through).and_then(SimHost::serving_process) {
        process.run_unchecked(process.requester.propose(proposal), &world.history);
    }
}

fn move_leader(world: &mut World, through: u64, to: u64) {
    let Some(process) = world.hosts.get_mut(&through).and_then(SimHost::serving_process) else { return };
    let requester = process.requester.clone();
    let scheduler = Arc::clone(&process.scheduler);
    let hand_over = async move {
        requester.checkpoint_before_handing_over().await;
        scheduler.post_to_raft(RaftInput::TransferLeadership(MemberId(to)));
    };
    process.run_unchecked(hand_over, &world.history);
}

fn alarm_change(action: AlarmAction, kind: AlarmType, member_id: u64) -> LoggedChange {
    LoggedChange::Store(StoreRequest::Alarm(AlarmRequest {
        action: action.into(),
        member_id,
        alarm: kind.into(),
    }))
}

/// Adds whichever account is missing. With all in place, it changes a permission or switches auth.
fn account_change(guards: &Guards, rng: &mut Rng) -> AdminRequest {
    if guards.permissions.is_none() {
        return AdminRequest::RoleAdd(Named { name: ROLE.into() });
    }
    for (user, role) in [(ROOT, ROOT), (USER, ROLE)] {
        let Some(roles) = guards.users.get(user.as_bytes()) else {
            let options = UserAddOptions { no_password: true }.encode_to_vec().into();
            return AdminRequest::UserAdd(UserAdd {
                name: user.into(),
                options: Some(options),
                ..Default::default()
            });
        };
        if roles.is_empty() {
            return AdminRequest::UserGrantRole(RoleGrant { user: user.into(), role: role.into() });
        }
    }
    let first = rng.u8(..4) * QUARTER_KEYS;
    let range_end = key(first + QUARTER_KEYS);
    let perm_type = match rng.u8(..30) {
        0 => return AdminRequest::AuthDisable(Default::default()),
        1..6 => return AdminRequest::AuthEnable(Default::default()),
        6 => return AdminRequest::UserDelete(Named { name: USER.into() }),
        7 => {
            return AdminRequest::RoleRevokePermission(PermissionRevocation {
                role: ROLE.into(),
                key: key(first),
                range_end,
            });
        }
        8 | 9 => PermissionType::Read,
        10 | 11 => PermissionType::Write,
        _ => PermissionType::Readwrite,
    };
    let permission = Permission { perm_type: perm_type.into(), key: key(first), range_end };
    AdminRequest::RoleGrantPermission(PermissionGrant { name: ROLE.into(), perm: Some(permission) })
}
