//! One short life, lived again with a power cut at each write, sync and rename of one member.

use std::time::Duration;

use fastrand::Rng;
use retcd_core::{ApplyInput, Request, Settings};
use retcd_disk::{Fault, SimDisk};
use retcd_formats::EtcdVersion;
use retcd_formats::etcdserverpb::CompactionRequest;
use retcd_formats::logpb::logged_request::Store;
use retcd_formats::mvccpb::KeyValue;

use crate::operator::set_version;
use crate::world::World;
use crate::{Coverage, calls};

const LIFE: Duration = Duration::from_secs(7);
/// The last member is cut off for this time, and so needs a snapshot.
const ABSENCE_MILLIS: [u128; 2] = [3000, 4500];
const COMPACTION_MILLIS: u128 = 5500;
const DEFRAGMENTATION_MILLIS: u128 = 6000;

#[derive(Clone, Copy, Debug)]
pub struct Sweep {
    pub members: u64,
    pub victim: u64,
}

/// What a power cut has left.
pub struct Image {
    /// The data dir is `/data`.
    pub disk: SimDisk,
    /// The last that was committed, with all keys at it.
    pub revision: i64,
    pub keys: Vec<KeyValue>,
    pub version: EtcdVersion,
    pub coverage: Coverage,
}

impl Sweep {
    pub const ALL: [Sweep; 4] = [
        Sweep { members: 1, victim: 1 },
        Sweep { members: 3, victim: 1 },
        Sweep { members: 3, victim: 2 },
        Sweep { members: 3, victim: 3 },
    ];

    /// How many changes the victim makes to its disk, and what the life shows if nothing is cut.
    pub fn cluster_entries(self) -> (u64, Image) {
        let mut world = self.world();
        while world.now < LIFE {
            self.live(&mut world);
        }
        (world.hosts[&self.victim].disk.changes(), self.image(&world))
    }

    /// Cuts the power at this change. The cluster must then recover and keep every promise.
    pub fn cut_at(self, change: u64) -> Image {
        let mut world = self.world();
        world.hosts[&self.victim].disk.fail_after(change, Fault::PowerCut);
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
        let mut world = World::new(self.members, Rng::with_seed(self.members));
        world.setup.0 = Settings {
            wal_segment_bytes: 8 << 10,
            wal_files_max: 2,
            snap_files_max: 1,
            snapshot_entries: 12,
            snapshot_gap: Duration::ZERO,
            catch_up_entries: 2,
            commit_interval: Duration::from_millis(300),
            sweep_rows_max: 20,
            defragment_piece_bytes: 4 << 10,
            ..Settings::default()
        };
        world
    }

    fn live(self, world: &mut World) {
        let (millis, last) = (world.now.as_millis(), self.members);
        if millis == ABSENCE_MILLIS[0] {
            world.network.cuts.extend((1..last).flat_map(|other| [(other, last), (last, other)]));
        } else if millis == ABSENCE_MILLIS[1] {
            world.network.cuts.clear();
        } else if let Some(process) = &mut world.hosts.get_mut(&self.victim).expect("a member").process {
            let queues = &mut process.member.queues;
            if millis == COMPACTION_MILLIS {
                let request =
                    CompactionRequest { revision: world.history.model.revision - 1, physical: false };
                queues.raft.push(process.front.write(Store::Compaction(request), &world.history));
            } else if millis == DEFRAGMENTATION_MILLIS {
                queues.apply.push(ApplyInput::Request(Request::Defragment(world.defragmentations.counter())));
            }
        }
        if millis.is_multiple_of(500) {
            set_version(world, 1);
        }
        if millis.is_multiple_of(25) {
            world.make_a_call();
        }
        world.advance();
    }

    fn image(self, world: &World) -> Image {
        let (model, disk) = (&world.history.model, world.hosts[&self.victim].disk.fork());
        Image {
            disk,
            revision: model.revision,
            keys: model.range(&calls::all_keys(), model.revision),
            version: world.setup.1,
            coverage: world.coverage(),
        }
    }
}
