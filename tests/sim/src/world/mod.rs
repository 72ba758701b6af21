//! Time, and the order in which everything happens.
//!
//! Time advances a millisecond at a time. In each, the packets that are due arrive, each member runs a few of its
//! threads, and its tasks and its clients' run. One generator makes every choice, so a seed replays exactly.

mod clients;
mod defragmentations;
mod harm;
mod healing;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use fastrand::Rng;
use retcd_core::{FatalError, RaftInput};
use retcd_formats::MemberId;

use self::defragmentations::Defragmentations;
pub use self::harm::passes_scrub;
use crate::coverage::Coverage;
use crate::history::SimHistory;
use crate::host::{self, ClusterSetup, SimHost};
use crate::network::{Network, SimPacket};
use crate::watchers::SimWatcher;

const INSTANT: Duration = Duration::from_millis(1);
const THREADS_RUN_PER_INSTANT: usize = 3;
const WATCHERS: usize = 4;

/// Parts of the texts of the errors that the simulated disk gives.
const LOST_POWER: &str = "lost power";
const NO_SPACE: &str = "no storage space";
const OTHER_ERROR: &str = "other error";

pub(crate) struct World {
    pub rng: Rng,
    pub now: Duration,
    pub setup: ClusterSetup,
    pub hosts: BTreeMap<u64, SimHost>,
    pub network: Network,
    pub history: SimHistory,
    pub defragmentations: Defragmentations,
    /// The chance that a thread is preempted after each of its actions.
    preemptions_percent: u8,
    pub watchers: Vec<SimWatcher>,
    /// The removed members whose machines are gone.
    removed: BTreeSet<u64>,
}

impl World {
    pub fn new(size: u64, setup: ClusterSetup, mut rng: Rng) -> World {
        let founders: Vec<_> = (1..=size).map(host::member).collect();
        World {
            now: Duration::ZERO,
            hosts: (1..=size).map(|id| (id, SimHost::new(id, founders.clone()))).collect(),
            network: Network::default(),
            history: SimHistory::new(setup.version, setup.settings.quota.bytes),
            defragmentations: Defragmentations::default(),
            preemptions_percent: [0, 10, 40][rng.usize(..3)],
            watchers: (0..WATCHERS).map(|_| SimWatcher::new(&mut rng)).collect(),
            removed: BTreeSet::new(),
            setup,
            rng,
        }
    }

    pub fn coverage(&self) -> Coverage {
        let mut coverage = self.history.coverage.clone();
        coverage.add("defragmented", self.defragmentations.count());
        coverage
    }

    pub fn ids(&self) -> Vec<u64> {
        self.hosts.keys().copied().collect()
    }

    pub fn some_id(&mut self) -> u64 {
        *self.rng.choice(self.hosts.keys()).expect("a member")
    }

    pub fn host(&mut self, id: u64) -> &mut SimHost {
        self.hosts.get_mut(&id).expect("a member")
    }

    /// The member that thinks it leads, in the highest term if several do.
    pub fn leader(&self) -> Option<u64> {
        let leaders = self.hosts.values().filter_map(SimHost::shared).filter(|shared| shared.is_leader());
        Some(leaders.max_by_key(|shared| shared.term())?.identity.member.0)
    }

    /// A random duration. It is mostly short, and sometimes longer than an election.
    pub fn a_while(&mut self) -> Duration {
        let millis_max = [50, 1000, 5000][self.rng.usize(..3)];
        Duration::from_millis(self.rng.u64(1..millis_max))
    }

    pub fn end_process(&mut self, id: u64) {
        let down_until = self.now + self.a_while();
        let host = self.host(id);
        host.process = None;
        host.down_until = down_until;
    }

    pub fn cut_power(&mut self, id: u64) {
        if self.hosts[&id].is_healing() {
            self.history.coverage.note("lost power while healing");
        }
        self.end_process(id);
        self.hosts[&id].disk.crash(self.rng.u64(..));
    }

    pub fn advance(&mut self) {
        self.now += INSTANT;
        self.history.fastest_clock += INSTANT;
        while let Some((packet, gets_through)) =
            self.network.take(self.now, &mut self.rng, &mut self.history.coverage)
        {
            self.deliver(packet, gets_through);
        }
        for id in self.ids() {
            let outcome = self.run_host(id).and_then(|()| self.hosts[&id].check_power());
            self.survive(id, outcome);
        }
        if self.now.subsec_millis().is_multiple_of(100) {
            self.follow_membership();
            self.connect_peers();
            self.check_heals();
            self.follow_harm();
        }
    }

    fn run_host(&mut self, id: u64) -> Result<(), FatalError> {
        let World { hosts, rng, now, history, network, setup, preemptions_percent, .. } = self;
        let host = hosts.get_mut(&id).expect("a member");
        let Some(process) = &mut host.process else {
            return if *now < host.down_until { Ok(()) } else { host.start(setup, *now, rng, history) };
        };
        for _ in 0..THREADS_RUN_PER_INSTANT {
            for packet in process.run_a_thread(*now, *preemptions_percent, rng, history)? {
                network.send(packet, *now, rng, &mut history.coverage);
            }
        }
        if process.has_stopped {
            self.end_process(id);
            return Ok(());
        }
        self.run_healing_tasks(id);
        self.serve_clients(id)
    }

    fn deliver(&mut self, packet: SimPacket, gets_through: bool) {
        let from = packet.message.from();
        let to = packet.message.to();
        let is_snapshot = packet.db.is_some();
        let arrived = gets_through && self.hand_to_receiver(packet);
        let Some(sender) = self.hosts.get(&from) else { return };
        if is_snapshot {
            sender.tell(RaftInput::SnapshotSent { to: MemberId(to), arrived });
        } else if !arrived && self.rng.bool() {
            sender.tell(RaftInput::Unreachable(MemberId(to)));
        }
    }

    /// Says whether the receiver has taken the packet. It takes none from a member that it knows to be removed.
    fn hand_to_receiver(&mut self, packet: SimPacket) -> bool {
        let to = packet.message.to();
        let Some(receiver) = self.hosts.get(&to).and_then(SimHost::shared) else { return false };
        if receiver.state().cluster.membership.removed.contains(&MemberId(packet.message.from())) {
            return false;
        }
        let Err(fatal) = self.host(to).receive(packet) else { return true };
        // A snapshot that cannot be stored is only refused, but no process outlives a power cut.
        let has_lost_power = fatal.to_string().contains(LOST_POWER);
        if has_lost_power {
            self.history.coverage.note("lost power while receiving a snapshot");
        }
        if has_lost_power || !was_planned(&fatal) {
            self.survive(to, Err(fatal));
        }
        false
    }

    /// A member may halt only for what was done to its disk.
    fn survive(&mut self, id: u64, outcome: Result<(), FatalError>) {
        let Err(fatal) = outcome else { return };
        if self.hosts[&id].process.as_ref().is_some_and(|process| process.checks.excuses_halt(&fatal)) {
            self.history.coverage.note("halted: rot in a db that had just arrived");
            return self.end_process(id);
        }
        assert!(was_planned(&fatal), "member {id} halts at {:?}: {fatal}", self.now);
        let text = fatal.to_string();
        self.history.coverage.note(match text {
            _ if text.contains(LOST_POWER) => "halted: lost power",
            _ if text.contains(NO_SPACE) => "halted: disk full",
            _ if text.contains("cannot sync") => "halted: failed sync",
            _ => "halted: failed write",
        });
        // After a failed sync the kernel still shows what the device never got.
        if text.contains(LOST_POWER) || self.rng.u8(..4) == 0 {
            self.cut_power(id)
        } else {
            self.end_process(id)
        }
    }

    /// Each running member dials the members that it knows, even if Raft has nothing to send them. Apply relies on
    /// that when it waits for the peers' versions, since Raft does not campaign before a change of members is applied.
    fn connect_peers(&mut self) {
        for from in self.ids() {
            let Some(state) = self.hosts[&from].shared().map(|shared| shared.state()) else { continue };
            let mut connected = BTreeSet::new();
            for &MemberId(to) in state.cluster.membership.members.keys() {
                let is_running = self.hosts.get(&to).is_some_and(|host| host.process.is_some());
                if to != from && is_running && self.network.is_linked(from, to) {
                    self.host(from).meet_peer(to);
                    connected.insert(to);
                }
            }
            self.host(from).process.as_ref().expect("a running member").healing.set_connected(connected);
        }
    }

    /// Gives each added member a machine. A removed one runs on for a while, as a real one does until it hears of it.
    fn follow_membership(&mut self) {
        let states: Vec<_> =
            self.hosts.values().filter_map(SimHost::shared).map(|shared| shared.state()).collect();
        for membership in states.iter().map(|state| &state.cluster.membership) {
            for &MemberId(id) in membership.members.keys() {
                if !self.hosts.contains_key(&id) && !self.removed.contains(&id) {
                    self.hosts.insert(id, SimHost::new(id, Vec::new()));
                    self.history.coverage.note("member added");
                }
            }
            for &MemberId(id) in &membership.removed {
                let is_running = self.hosts.get(&id).is_some_and(|host| host.process.is_some());
                if !self.removed.contains(&id) && (!is_running || self.rng.u8(..50) == 0) {
                    self.removed.insert(id);
                    self.hosts.remove(&id);
                    self.history.coverage.note("member removed");
                }
            }
        }
    }
}

/// Whether the nemesis has caused this error.
fn was_planned(fatal: &FatalError) -> bool {
    let text = fatal.to_string();
    [LOST_POWER, NO_SPACE, OTHER_ERROR].iter().any(|cause| text.contains(cause))
}
