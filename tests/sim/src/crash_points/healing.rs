//! A short life in which one member's db is harmed and healed, lived again with a power cut at each change
//! that this member makes to its disk in between.

use std::time::Duration;

use fastrand::Rng;
use retcd_core::StageSettings;
use retcd_disk::DiskFault;
use retcd_formats::{EtcdVersion, schema};

use crate::harm::{FilePage, PAGE_BYTES};
use crate::host::ClusterSetup;
use crate::world::World;
use crate::{Coverage, operator};

const MEMBERS: u64 = 3;
const VICTIM: u64 = 3;
/// By this time the cluster has a leader and some keys.
const HARM_TIME: Duration = Duration::from_secs(4);
/// The life goes on for this long after the heal, which covers the first commit to the new db.
const AFTERMATH: Duration = Duration::from_millis(400);
const LIFE_MAX: Duration = Duration::from_secs(60);
/// How many times faster the victim's pauses pass, which keeps the life short.
const VICTIM_PACE: u32 = 50;

/// The crash points of a heal, by what has made it necessary.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HealingCrashPoints {
    /// The member can commit nothing more, and serves from memory while it heals.
    RotWhileRunning,
    /// The member starts without its db.
    RotWhileStopped,
    /// The member compares itself with its peers, and is fenced.
    Divergence,
}

/// What happens in the life if the power is not cut.
pub struct UncutHealing {
    /// How many changes the victim makes to its disk after the harm.
    pub changes: u64,
    pub coverage: Coverage,
}

impl HealingCrashPoints {
    pub const ALL: [HealingCrashPoints; 3] = [
        HealingCrashPoints::RotWhileRunning,
        HealingCrashPoints::RotWhileStopped,
        HealingCrashPoints::Divergence,
    ];

    pub fn run_uncut(self) -> UncutHealing {
        let mut world = self.harmed_world();
        let changes_before = world.hosts[&VICTIM].disk.changes();
        while !world.is_unharmed() {
            self.live(&mut world);
        }
        let end = world.now + AFTERMATH;
        while world.now < end {
            self.live(&mut world);
        }
        let changes = world.hosts[&VICTIM].disk.changes() - changes_before;
        UncutHealing { changes, coverage: world.coverage() }
    }

    /// Cuts the power at this change after the harm. The cluster must then recover and keep every promise.
    pub fn cut_at(self, change: u64) {
        let mut world = self.harmed_world();
        world.host(VICTIM).fail_after(change, DiskFault::PowerCut);
        while world.history.coverage.count("halted: lost power") == 0 {
            self.live(&mut world);
        }
        world.settle();
    }

    fn harmed_world(self) -> World {
        // The leader keeps its whole log, since a snapshot from it would heal the victim too.
        let settings = StageSettings { catch_up_entries: 10_000, ..super::settings() };
        let setup = ClusterSetup { settings, version: EtcdVersion::NEWEST };
        let mut world = World::new(MEMBERS, setup, Rng::with_seed(MEMBERS));
        while world.now < HARM_TIME {
            self.live(&mut world);
        }
        let db = world.db_to_harm(VICTIM).expect("the victim has keys by now");
        if self == HealingCrashPoints::Divergence {
            assert!(world.diverge(VICTIM));
        } else {
            // Every commit needs the page of this row, so the rot cannot end up in a free page.
            let row = schema::CONSISTENT_INDEX;
            let offset = db.reader.locate(row.bucket, row.key).expect("a consistent index");
            let disk = &world.hosts[&VICTIM].disk;
            let page = FilePage::read(disk, db.reader.path(), offset / PAGE_BYTES).expect("a page");
            let mut bytes = page.bytes.clone();
            bytes[(offset % PAGE_BYTES) as usize] ^= 1;
            assert!(world.rot_db(VICTIM, page, bytes));
        }
        if self != HealingCrashPoints::RotWhileRunning {
            world.end_process(VICTIM);
            world.host(VICTIM).down_until = Duration::ZERO;
        }
        world
    }

    fn live(self, world: &mut World) {
        assert!(world.now < LIFE_MAX, "{self:?} never gets to its end");
        if let Some(process) = &world.hosts[&VICTIM].process {
            process.healing.set_pace(VICTIM_PACE);
        }
        let millis = world.now.as_millis();
        if millis.is_multiple_of(500) {
            operator::set_version(world, 1);
        }
        if millis.is_multiple_of(25) {
            world.make_a_call();
        }
        world.advance();
    }
}
