//! Tells the rest of the server what the stages have published: the transport learns of members, the log of
//! changes to members, versions and alarms, the client ports of a fence, and waiting tasks of a new state,
//! leader or fence.

use std::sync::Arc;

use parking_lot::Mutex;
use retcd_core::{Alarms, Cluster, Contested, SharedState};
use retcd_formats::{Member, MemberId};
use retcd_peer::PeerTransport;
use tokio::sync::watch;

use super::gate_control::GateControl;
use super::log_lines;

pub(super) struct Announcer {
    shared: Arc<SharedState>,
    transport: Arc<PeerTransport>,
    gate_control: Arc<GateControl>,
    pub published: watch::Sender<()>,
    /// A task always waits for this. It has its own channel so that not every write wakes that task.
    pub contested: watch::Sender<Contested>,
    pub leader: watch::Sender<Option<MemberId>>,
    pub fence_changed: watch::Sender<()>,
    announced: Mutex<Announced>,
}

struct Announced {
    cluster: Option<Arc<Cluster>>,
    alarms: Option<Arc<Alarms>>,
    /// The members that a joiner must answer before its log has introduced them.
    expected_members: Vec<Member>,
}

impl Announcer {
    pub fn new(
        shared: &Arc<SharedState>,
        transport: &Arc<PeerTransport>,
        gate_control: &Arc<GateControl>,
        expected_members: Vec<Member>,
    ) -> Announcer {
        Announcer {
            shared: Arc::clone(shared),
            transport: Arc::clone(transport),
            gate_control: Arc::clone(gate_control),
            published: watch::Sender::new(()),
            contested: watch::Sender::new(shared.state().contested),
            leader: watch::Sender::new(None),
            fence_changed: watch::Sender::new(()),
            announced: Mutex::new(Announced { cluster: None, alarms: None, expected_members }),
        }
    }

    pub fn announce_state(&self) {
        let state = self.shared.state();
        let mut announced = self.announced.lock();
        if !announced.cluster.as_ref().is_some_and(|known| Arc::ptr_eq(known, &state.cluster)) {
            self.announce_cluster(&state.cluster, &mut announced);
        }
        if !announced.alarms.as_ref().is_some_and(|known| Arc::ptr_eq(known, &state.alarms)) {
            let before = announced.alarms.replace(Arc::clone(&state.alarms));
            log_lines::log_alarm_changes(before.as_deref(), &state.alarms);
        }
        if *self.contested.borrow() != state.contested {
            self.contested.send_replace(state.contested);
        }
        self.published.send_replace(());
    }

    pub fn announce_leader(&self, leader: Option<MemberId>) {
        self.leader.send_replace(leader);
    }

    pub fn announce_fence(&self) {
        self.gate_control.follow_fence();
        self.fence_changed.send_replace(());
    }

    fn announce_cluster(&self, cluster: &Arc<Cluster>, announced: &mut Announced) {
        let membership = &cluster.membership;
        let is_unknown = |member: &Member| {
            !membership.members.contains_key(&member.id) && !membership.removed.contains(&member.id)
        };
        announced.expected_members.retain(is_unknown);
        for member in membership.members.values() {
            retcd_telemetry::logs::name_member(member.id, &member.attributes.name);
        }
        self.transport.set_members(membership.members.values().chain(&announced.expected_members));
        if let Some(before) = announced.cluster.replace(Arc::clone(cluster)) {
            log_lines::log_member_changes(self.shared.identity, &before, cluster);
            log_lines::log_version_change(self.shared.identity, &before, cluster);
        }
    }
}
