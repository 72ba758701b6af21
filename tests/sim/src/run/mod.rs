//! One run of the simulation: a seed chooses the cluster, and the nemesis, the operator and the clients
//! act on it. With an odd seed, the members' files decay too.

mod ending;

use std::time::Duration;

use fastrand::Rng;
use retcd_core::{Quota, StageSettings};
use retcd_formats::EtcdVersion;

use crate::coverage::Coverage;
use crate::decay::Decay;
use crate::host::ClusterSetup;
use crate::nemesis::{self, Nemesis};
use crate::operator::Operator;
use crate::world::World;

const FAULTS_END: Duration = Duration::from_secs(30);

#[derive(Debug, PartialEq, Eq)]
pub struct RunSummary {
    pub coverage: Coverage,
    /// A hash of every byte on every disk.
    pub fingerprint: u64,
}

/// Simulates one cluster from its founding, through 30 s of faults, until all its members agree.
///
/// # Panics
///
/// If a promise is broken.
pub fn run(seed: u64) -> RunSummary {
    let mut rng = Rng::with_seed(seed);
    let size = [1, 3, 3, 5][rng.usize(..4)];
    let nemesis = Nemesis::new(&mut rng);
    let mut operator = Operator::new(size, &mut rng);
    let calls_per_mille = rng.u16(30..300);
    let version = EtcdVersion::ALL[rng.usize(..EtcdVersion::ALL.len())];
    let setup = ClusterSetup { settings: settings(&mut rng), version };
    let mut world = World::new(size, setup, rng);
    if version == EtcdVersion::V3_4 {
        world.history.coverage.note("acting as 3.4");
    }
    // Harm takes a member out of service for seconds, so half of the seeds are left to the other faults.
    let mut decay = (seed % 2 == 1).then(Decay::default);
    while world.now < FAULTS_END {
        nemesis.act(&mut world);
        if let Some(decay) = &mut decay {
            decay.act(&mut world);
        }
        operator.act(&mut world);
        if world.rng.u16(..1000) < calls_per_mille {
            world.make_a_call();
        }
        world.advance();
    }
    nemesis::heal(&mut world);
    world.settle();
    RunSummary { fingerprint: world.fingerprint(), coverage: world.coverage() }
}

/// The limits are small enough that a short life cuts segments, takes snapshots, purges, and may fill its
/// quota.
fn settings(rng: &mut Rng) -> StageSettings {
    let quota_bytes = if rng.u8(..4) == 0 { rng.u64(100..1000) << 10 } else { 2 << 30 };
    let logs_checkpoints = rng.bool();
    StageSettings {
        wal_segment_bytes: rng.u64(16..200) << 10,
        wal_files_max: rng.usize(1..4),
        snap_files_max: rng.usize(1..4),
        snapshot_entries: rng.u64(10..300),
        snapshot_gap: Duration::ZERO,
        catch_up_entries: rng.u64(1..100),
        commit_interval: Duration::from_millis(rng.u64(10..400)),
        compaction_rows_max: rng.usize(5..200),
        defragment_piece_bytes: rng.usize(1..40) << 10,
        pre_vote: rng.u8(..4) > 0,
        quota: Quota { bytes: quota_bytes, defragments_itself: false },
        renews_ahead_of_apply: rng.u8(..4) > 0,
        lease_checkpoint_interval: logs_checkpoints.then_some(Duration::from_secs(1)),
        stores_lease_checkpoints: rng.bool(),
        ..StageSettings::default()
    }
}
