//! The faults of a run, and when they strike.

use std::io::ErrorKind;
use std::ops::Range;

use fastrand::Rng;
use retcd_core::RaftInput;
use retcd_disk::DiskFault;

use crate::process::THREADS;
use crate::world::World;

type Strike = fn(&mut World, u64);

/// Each kind of fault, with its name in the coverage. It is given the id of a victim.
const STRIKES: [(&str, Strike); 14] = [
    ("fault: power cut", |world, id| world.cut_power(id)),
    ("fault: power cut everywhere", cut_power_everywhere),
    ("fault: power cut at a write", |world, id| fail_soon(world, id, DiskFault::PowerCut)),
    ("fault: power cut amid a long append", cut_power_amid_long_append),
    ("fault: write or sync fails", |world, id| fail_soon(world, id, DiskFault::Error(ErrorKind::Other))),
    ("fault: disk full", |world, id| world.host(id).fill_disk()),
    ("fault: kill", |world, id| world.end_process(id)),
    ("fault: clean stop", |world, id| world.host(id).tell(RaftInput::Stop)),
    ("fault: partition", |world, id| partition(world, id, Direction::Both)),
    ("fault: one-way partition", |world, id| {
        let direction = if world.rng.bool() { Direction::Outward } else { Direction::Inward };
        partition(world, id, direction);
    }),
    ("fault: bad links", |world, _| world.network.mishaps_per_mille = world.rng.u16(1..150)),
    ("fault: pause", |world, id| stall(world, id, 0..THREADS)),
    ("fault: one slow thread", |world, id| {
        let thread = world.rng.usize(..THREADS);
        stall(world, id, thread..thread + 1);
    }),
    ("fault: clock jump", |world, id| {
        let jump = world.a_while();
        world.history.fastest_clock += jump;
        if let Some(process) = &mut world.host(id).process {
            process.clock_lead += jump;
        }
    }),
];

/// Which of the victim's links a partition cuts.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Direction {
    Outward,
    Inward,
    Both,
}

/// Each seed has its own few kinds of fault, since some would hide others.
pub struct Nemesis {
    strikes: Vec<(&'static str, Strike)>,
    /// The mean time between two faults.
    pause_millis: u32,
}

impl Nemesis {
    pub fn new(rng: &mut Rng) -> Nemesis {
        let mut strikes = STRIKES.to_vec();
        rng.shuffle(&mut strikes);
        strikes.truncate(rng.usize(2..=STRIKES.len()));
        Nemesis { strikes, pause_millis: rng.u32(300..2500) }
    }

    /// It is called once a millisecond, and seldom does anything.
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
    for host in world.hosts.values() {
        host.disk.heal();
    }
}

fn cut_power_everywhere(world: &mut World, _: u64) {
    for id in world.ids() {
        world.cut_power(id);
    }
}

/// Most appends fit one sector, so a cut at a random moment seldom tears one.
fn cut_power_amid_long_append(world: &mut World, id: u64) {
    let host = &world.hosts[&id];
    host.disk.cut_power_after_write(host.dir().wal(), 1500);
}

/// Makes one of the victim's next writes or syncs fail. If the victim is down, that hits its recovery.
fn fail_soon(world: &mut World, id: u64, fault: DiskFault) {
    let changes = world.rng.u64(..60);
    world.host(id).fail_after(changes, fault);
}

/// Cuts the victim off. It may have one other member for company, and may keep some of its links.
fn partition(world: &mut World, id: u64, direction: Direction) {
    let company = if world.rng.bool() { world.some_id() } else { id };
    let cut_off = [id, company];
    let is_complete = world.rng.bool();
    for outside in world.ids().into_iter().filter(|other| !cut_off.contains(other)) {
        for inside in cut_off {
            if !is_complete && world.rng.bool() {
                continue;
            }
            if direction != Direction::Inward {
                world.network.cuts.insert((inside, outside));
            }
            if direction != Direction::Outward {
                world.network.cuts.insert((outside, inside));
            }
        }
    }
}

fn stall(world: &mut World, id: u64, threads: Range<usize>) {
    let until = world.now + world.a_while();
    if let Some(process) = &mut world.host(id).process {
        process.stall(threads, until);
    }
}
