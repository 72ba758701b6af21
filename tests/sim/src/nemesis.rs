//! What goes wrong, and when.

use std::io::ErrorKind;
use std::time::Duration;

use fastrand::Rng;
use retcd_core::RaftInput;
use retcd_disk::Fault;

use crate::world::World;

type Strike = fn(&mut World, u64);

/// Each is given a victim.
const STRIKES: [(&str, Strike); 14] = [
    ("fault: power cut", |world, id| world.cut_power(id)),
    ("fault: power cut everywhere", |world, _| world.ids().into_iter().for_each(|id| world.cut_power(id))),
    ("fault: power cut at a write", |world, id| fail_soon(world, id, Fault::PowerCut)),
    ("fault: power cut amid a long append", cut_power_amid_long_append),
    ("fault: write or sync fails", |world, id| fail_soon(world, id, Fault::Error(ErrorKind::Other))),
    ("fault: disk full", |world, id| world.hosts[&id].disk.fill()),
    ("fault: kill", |world, id| world.end_process(id)),
    ("fault: clean stop", |world, id| world.host(id).tell(RaftInput::Stop)),
    ("fault: partition", |world, id| partition(world, id, [true, true])),
    ("fault: one-way partition", |world, id| {
        let is_outward = world.rng.bool();
        partition(world, id, [is_outward, !is_outward]);
    }),
    ("fault: bad links", |world, _| world.network.mishaps_per_mille = world.rng.u16(1..150)),
    ("fault: pause", |world, id| stall(world, id, 0..4)),
    ("fault: slow disk or apply", |world, id| {
        let stage = world.rng.usize(1..4);
        stall(world, id, stage..stage + 1);
    }),
    ("fault: clock jump", |world, id| {
        let jump = world.a_while();
        world.history.fastest_clock += jump;
        world.host(id).process.iter_mut().for_each(|process| process.clock_lead += jump);
    }),
];

/// Each seed has its own few kinds of fault, since some would hide others.
pub struct Nemesis {
    strikes: Vec<(&'static str, Strike)>,
    /// The mean time between two.
    pause_millis: u32,
}

impl Nemesis {
    pub fn new(rng: &mut Rng) -> Nemesis {
        let mut strikes = STRIKES.to_vec();
        rng.shuffle(&mut strikes);
        strikes.truncate(rng.usize(2..=STRIKES.len()));
        Nemesis { strikes, pause_millis: rng.u32(300..2500) }
    }

    /// Once a millisecond.
    pub fn act(&self, world: &mut World) {
        if world.rng.u32(..2000) == 0 {
            heal(world);
        }
        if world.rng.u32(..self.pause_millis) == 0 {
            let (name, strike) = self.strikes[world.rng.usize(..self.strikes.len())];
            let any = world.some_id();
            let victim = world.leader().filter(|_| world.rng.bool()).unwrap_or(any);
            world.history.coverage.note(name);
            strike(world, victim);
        }
    }
}

pub fn heal(world: &mut World) {
    world.network.cuts.clear();
    world.network.mishaps_per_mille = 0;
    world.hosts.values().for_each(|host| host.disk.heal());
}

/// Most appends fit one sector, so a cut at a random moment seldom tears one.
fn cut_power_amid_long_append(world: &mut World, id: u64) {
    let host = &world.hosts[&id];
    host.disk.cut_power_after_write(host.dir().wal(), 1500);
}

/// Also while it is down, so that its recovery is hit.
fn fail_soon(world: &mut World, id: u64, fault: Fault) {
    let changes = world.rng.u64(..60);
    world.hosts[&id].disk.fail_after(changes, fault);
}

/// The victim may have company, and may keep some of its links.
fn partition(world: &mut World, id: u64, [outward, inward]: [bool; 2]) {
    let (few, is_complete) = ([id, if world.rng.bool() { world.some_id() } else { id }], world.rng.bool());
    for other in world.ids().into_iter().filter(|other| !few.contains(other)) {
        for one in few.into_iter().filter(|_| is_complete || world.rng.bool()) {
            world
                .network
                .cuts
                .extend(outward.then_some((one, other)).into_iter().chain(inward.then_some((other, one))));
        }
    }
}

fn stall(world: &mut World, id: u64, stages: std::ops::Range<usize>) {
    let until: Duration = world.now + world.a_while();
    if let Some(process) = &mut world.host(id).process {
        process.stalled_until[stages].fill(until);
    }
}
