//! One short life, lived again with a power cut at each write, sync and rename of one member.

mod healing;

use std::time::Duration;

use fastrand::Rng;
use retcd_core::{LoggedChange, StageSettings};
use retcd_disk::{DiskFault, SimDisk};
use retcd_formats::etcdserverpb::CompactionRequest;
use retcd_formats::logpb::logged_request::StoreRequest;
use retcd_formats::mvccpb::KeyValue;
use retcd_formats::{EtcdVersion, Revision};

pub use self::healing::{HealingCrashPoints, UncutHealing};
use crate::host::ClusterSetup;
use crate::world::World;
use crate::{Coverage, operator, workload};

const LIFE: Duration = Duration::from_secs(7);
/// The last member is cut off for this time, and so needs a snapshot.
const ABSENCE_MILLIS: [u128; 2] = [3000, 4500];
const COMPACTION_MILLIS: u128 = 5500;
const DEFRAGMENTATION_MILLIS: u128 = 6000;

/// The crash points of one member, the victim, in a cluster of the given size.
#[derive(Clone, Copy, Debug)]
pub struct CrashPoints {
    pub members: u64,
    pub victim: u64,
}

/// What a power cut has left.
pub struct CrashImage {
    /// The data dir is `/data`.
    pub disk: SimDisk,
    /// How many changes the victim has made to its disk.
    pub changes: u64,
    /// The number of the change with which it began to store the first snapshot that it was sent.
    pub first_snapshot_change: Option<u64>,
    /// The last revision that was committed, and all keys at it.
    pub revision: Revision,
    pub keys: Vec<KeyValue>,
    pub version: EtcdVersion,
    pub coverage: Coverage,
}

impl CrashPoints {
    pub const ALL: [CrashPoints; 4] = [
        CrashPoints { members: 1, victim: 1 },
        CrashPoints { members: 3, victim: 1 },
        CrashPoints { members: 3, victim: 2 },
        CrashPoints { members: 3, victim: 3 },
    ];

    /// Lives the whole life without a cut.
    pub fn run_uncut(self) -> CrashImage {
        let mut world = self.world();
        while world.now < LIFE {
            self.live(&mut world);
        }
        self.image(&world)
    }

    /// Cuts the power at this change. The cluster must then recover and keep every promise.
    pub fn cut_at(self, change: u64) -> CrashImage {
        let mut world = self.world();
        world.hosts[&self.victim].disk.fail_after(change, DiskFault::PowerCut);
        while world.history.coverage.count("halted: lost power") == 0 {
            assert!(world.now < 2 * LIFE, "{self:?} never gets to change {change}");
            self.live(&mut world);
        }
        let image = self.image(&world);
        world.network.cuts.clear();
        world.settle();
        image
    }

    fn world(self) -> World {
        let version = if self.members == 1 { EtcdVersion::NEWEST } else { EtcdVersion::V3_5 };
        World::new(self.members, ClusterSetup { settings: settings(), version }, Rng::with_seed(self.members))
    }

    fn live(self, world: &mut World) {
        let millis = world.now.as_millis();
        let last = self.members;
        if millis == ABSENCE_MILLIS[0] {
            world.network.cuts.extend((1..last).flat_map(|other| [(other, last), (last, other)]));
        } else if millis == ABSENCE_MILLIS[1] {
            world.network.cuts.clear();
        } else if millis == COMPACTION_MILLIS {
            let request =
                CompactionRequest { revision: world.history.model.revision.previous().0, physical: false };
            world.write_as_root(self.victim, LoggedChange::Store(StoreRequest::Compaction(request)));
        } else if millis == DEFRAGMENTATION_MILLIS {
            operator::defragment(world, self.victim);
        }
        if millis.is_multiple_of(500) {
            operator::set_version(world, 1);
        }
        if millis.is_multiple_of(25) {
            world.make_a_call();
        }
        world.advance();
    }

    fn image(self, world: &World) -> CrashImage {
        let model = &world.history.model;
        let disk = &world.hosts[&self.victim].disk;
        CrashImage {
            disk: disk.fork(),
            changes: disk.changes(),
            first_snapshot_change: world.hosts[&self.victim].first_snapshot_change,
            revision: model.revision,
            keys: model.range(&workload::all_keys(), model.revision),
            version: world.setup.version,
            coverage: world.coverage(),
        }
    }
}

fn settings() -> StageSettings {
    StageSettings {
        wal_segment_bytes: 8 << 10,
        wal_files_max: 2,
        snap_files_max: 1,
        snapshot_entries: 12,
        snapshot_gap: Duration::ZERO,
        catch_up_entries: 2,
        commit_interval: Duration::from_millis(300),
        compaction_rows_max: 20,
        defragment_piece_bytes: 4 << 10,
        ..StageSettings::default()
    }
}
