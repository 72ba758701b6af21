//! Time, and the order in which everything happens.

mod clients;
mod ending;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use fastrand::Rng;
use retcd_core::{FatalError, RaftInput, Settings};
use retcd_formats::{EtcdVersion, MemberId};

use crate::coverage::Coverage;
use crate::history::History;
use crate::host::{self, Host};
use crate::nemesis::{self, Nemesis};
use crate::network::{Network, Packet};
use crate::operator::{Defragmentations, Operator};
use crate::watchers::Watcher;

const INSTANT: Duration = Duration::from_millis(1);
const STORM: Duration = Duration::from_secs(30);
const WATCHERS: usize = 4;

#[derive(Debug, PartialEq, Eq)]
pub struct Outcome {
    pub coverage: Coverage,
    /// Of every byte on every disk.
    pub fingerprint: u64,
}

pub(crate) struct World {
    pub rng: Rng,
    pub now: Duration,
    pub setup: (Settings, EtcdVersion),
    pub hosts: BTreeMap<u64, Host>,
    pub network: Network,
    pub history: History,
    pub defragmentations: Defragmentations,
    watchers: Vec<Watcher>,
    removed: BTreeSet<u64>,
}

/// # Panics
///
/// If a promise is broken.
pub fn run(seed: u64) -> Outcome {
    let mut rng = Rng::with_seed(seed);
    let (size, nemesis) = ([1, 3, 3, 5][rng.usize(..4)], Nemesis::new(&mut rng));
    let (mut operator, calls_per_mille) = (Operator::new(size), rng.u16(30..300));
    let mut world = World::new(size, rng);
    while world.now < STORM {
        nemesis.act(&mut world);
        operator.act(&mut world);
        if world.rng.u16(..1000) < calls_per_mille {
            world.make_a_call();
        }
        world.advance();
    }
    nemesis::heal(&mut world);
    world.settle();
    Outcome { fingerprint: world.fingerprint(), coverage: world.coverage() }
}

/// Small enough that a short life cuts segments, takes snapshots and purges.
fn settings(rng: &mut Rng) -> Settings {
    Settings {
        wal_segment_bytes: rng.u64(16..200) << 10,
        wal_files_max: rng.usize(1..4),
        snap_files_max: rng.usize(1..4),
        snapshot_entries: rng.u64(10..300),
        snapshot_gap: Duration::ZERO,
        catch_up_entries: rng.u64(1..100),
        commit_interval: Duration::from_millis(rng.u64(10..400)),
        sweep_rows_max: rng.usize(5..200),
        defragment_piece_bytes: rng.usize(1..40) << 10,
        pre_vote: rng.u8(..4) > 0,
        ..Settings::default()
    }
}

impl World {
    pub fn new(size: u64, mut rng: Rng) -> World {
        let founders = Vec::from_iter((1..=size).map(host::member));
        World {
            // 3.4's compaction loses the events of deletions at its revision, and so does ours as 3.4.
            setup: (settings(&mut rng), EtcdVersion::ALL[rng.usize(1..4)]),
            hosts: (1..=size).map(|id| (id, Host::new(id, founders.clone()))).collect(),
            watchers: (0..WATCHERS).map(|_| Watcher::new(&mut rng)).collect(),
            now: Duration::ZERO,
            network: Network::default(),
            history: History::new(),
            defragmentations: Defragmentations::default(),
            removed: BTreeSet::new(),
            rng,
        }
    }

    pub fn coverage(&self) -> Coverage {
        let mut coverage = self.history.coverage.clone();
        (0..self.defragmentations.count()).for_each(|_| coverage.note("defragmented"));
        coverage
    }

    pub fn ids(&self) -> Vec<u64> {
        self.hosts.keys().copied().collect()
    }

    pub fn some_id(&mut self) -> u64 {
        *self.rng.choice(self.hosts.keys()).expect("a member")
    }

    pub fn host(&mut self, id: u64) -> &mut Host {
        self.hosts.get_mut(&id).expect("a member")
    }

    /// One that thinks it leads.
    pub fn leader(&self) -> Option<u64> {
        let leaders = self.hosts.values().filter_map(Host::shared).filter(|shared| shared.is_leader());
        Some(leaders.max_by_key(|shared| shared.term())?.identity.member.0)
    }

    /// Mostly short, and sometimes longer than an election.
    pub fn a_while(&mut self) -> Duration {
        let millis_max = [50, 1000, 5000][self.rng.usize(..3)];
        Duration::from_millis(self.rng.u64(1..millis_max))
    }

    pub fn end_process(&mut self, id: u64) {
        let down_until = self.now + self.a_while();
        let host = self.host(id);
        (host.process, host.down_until) = (None, down_until);
    }

    pub fn cut_power(&mut self, id: u64) {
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
            let outcome = self.run_host(id);
            self.survive(id, outcome);
        }
        if self.now.subsec_millis().is_multiple_of(100) {
            self.follow_membership();
        }
    }

    fn run_host(&mut self, id: u64) -> Result<(), FatalError> {
        let World { hosts, rng, now, history, network, setup, .. } = self;
        let host = hosts.get_mut(&id).expect("a member");
        let Some(process) = &mut host.process else {
            return if *now < host.down_until { Ok(()) } else { host.start(setup, *now, rng, history) };
        };
        for _ in 0..2 {
            for packet in process.step(rng.usize(..4), *now, history)? {
                network.send(packet, *now, rng, &mut history.coverage);
            }
        }
        if process.has_stopped {
            self.end_process(id);
            return Ok(());
        }
        self.serve_clients(id)
    }

    fn deliver(&mut self, packet: Packet, gets_through: bool) {
        let (from, to, is_snapshot) = (packet.message.from(), packet.message.to(), packet.db.is_some());
        let receiver = self.hosts.get(&to).and_then(Host::shared).filter(|_| gets_through);
        let mut arrived =
            receiver.is_some_and(|shared| !shared.state().cluster.roster.removed.contains(&MemberId(from)));
        if arrived {
            let outcome = self.host(to).receive(packet);
            arrived = outcome.is_ok();
            // A snapshot that cannot be stored is only refused, but no process outlives its power.
            if outcome
                .as_ref()
                .is_err_and(|fatal| !was_planned(fatal) || fatal.to_string().contains(LOST_POWER))
            {
                self.survive(to, outcome);
            }
        }
        if let Some(sender) = self.hosts.get_mut(&from) {
            match MemberId(to) {
                to if is_snapshot => sender.tell(RaftInput::SnapshotSent { to, arrived }),
                to if !arrived && self.rng.bool() => sender.tell(RaftInput::Unreachable(to)),
                _ => {}
            }
        }
    }

    /// A member may halt only for what was done to its disk.
    fn survive(&mut self, id: u64, outcome: Result<(), FatalError>) {
        let Err(fatal) = outcome else { return };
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

    /// Starts whoever has been added. Those removed run on for a while, as real ones do until they hear of it.
    fn follow_membership(&mut self) {
        let states =
            Vec::from_iter(self.hosts.values().filter_map(Host::shared).map(|shared| shared.state()));
        for roster in states.iter().map(|state| &state.cluster.roster) {
            for id in roster.members.keys().map(|id| id.0).filter(|id| !self.removed.contains(id)) {
                self.hosts.entry(id).or_insert_with(|| {
                    self.history.coverage.note("member added");
                    Host::new(id, Vec::new())
                });
            }
            for id in roster.removed.iter().map(|id| id.0) {
                let is_running = self.hosts.get(&id).is_some_and(|host| host.process.is_some());
                if (!is_running || self.rng.u8(..50) == 0) && self.removed.insert(id) {
                    self.hosts.remove(&id);
                    self.history.coverage.note("member removed");
                }
            }
        }
    }
}

const LOST_POWER: &str = "lost power";
const NO_SPACE: &str = "no storage space";

fn was_planned(fatal: &FatalError) -> bool {
    let text = fatal.to_string();
    [LOST_POWER, NO_SPACE, "other error"].iter().any(|cause| text.contains(cause))
}
