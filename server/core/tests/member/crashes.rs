//! A whole member on the simulated disk, with its stages stepped in a seeded order. No answered write may be
//! lost, wherever the power is cut or the disk fills up.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use fastrand::Rng;
use retcd_core::{ApplyInput, BackendRequest, FatalError, StageName, StageSettings};
use retcd_disk::{DiskFault, SimDisk};
use retcd_formats::EtcdVersion;
use retcd_formats::etcdserverpb::{CompactionRequest, LeaseGrantRequest};
use retcd_formats::logpb::logged_request::StoreRequest;
use retcd_testkit::for_seeds;

use crate::rig::{Rig, put, simulated_dir};

/// Settings with limits so small that a short run cuts segments, takes snapshots and purges.
pub fn settings() -> StageSettings {
    StageSettings {
        wal_segment_bytes: 16 << 10,
        wal_files_max: 2,
        snap_files_max: 2,
        snapshot_entries: 25,
        snapshot_gap: Duration::ZERO,
        catch_up_entries: 5,
        compaction_rows_max: 10,
        defragment_piece_bytes: 4 << 10,
        ..StageSettings::default()
    }
}

/// Runs until the steps are done or the disk fails, noting each key whose write was answered.
fn run(
    disk: &SimDisk,
    rng: &mut Rng,
    version: EtcdVersion,
    answered: &mut BTreeSet<String>,
) -> Result<(), FatalError> {
    let mut rig = Rig::start(&simulated_dir(disk), &settings(), rng.u64(..))?;
    let present: BTreeSet<_> =
        rig.everything().kvs.iter().map(|kv| String::from_utf8_lossy(&kv.key).into_owned()).collect();
    assert_eq!(answered.difference(&present).next(), None, "an answered write is lost");
    rig.propose_version(version);
    let mut waiting = BTreeMap::new();
    for _ in 0..600 {
        match rng.u8(..40) {
            0..8 => {
                let key = format!("key-{}", rng.u32(..));
                let id = rig.propose(put(&key, &"v".repeat(rng.usize(..600))));
                waiting.insert(id, key);
            }
            8..11 => {
                rig.propose(put("rewritten", "again"));
            }
            11 => {
                rig.propose(StoreRequest::LeaseGrant(LeaseGrantRequest { id: rng.i64(1..9), ttl: 60 }));
            }
            12 => {
                let revision = rig.member.shared().state().view.revision();
                rig.propose(StoreRequest::Compaction(CompactionRequest {
                    revision: revision.0,
                    physical: false,
                }));
            }
            13 if rng.u8(..4) == 0 => rig
                .member
                .scheduler
                .post_to_apply(ApplyInput::Request(BackendRequest::Defragment(Box::new(drop)))),
            13..16 => rig.now += Duration::from_millis(rng.u64(..80)),
            _ => {
                rig.member.step(StageName::ALL[rng.usize(..StageName::ALL.len())], rig.now)?;
            }
        }
        for (id, result) in rig.take_answers() {
            if result.is_ok()
                && let Some(key) = waiting.remove(&id)
            {
                answered.insert(key);
            }
        }
    }
    Ok(())
}

/// Runs a member four times, most of them until a power cut at some write or sync, and then once more without
/// a fault. Returns its disk.
fn live_through_crashes(mut rng: Rng) -> SimDisk {
    let disk = SimDisk::new();
    let mut answered = BTreeSet::new();
    let version = EtcdVersion::ALL[rng.usize(..4)];
    for _ in 0..4 {
        disk.fail_after(rng.u64(..250), DiskFault::PowerCut);
        let ended = run(&disk, &mut rng, version, &mut answered);
        assert!(ended.as_ref().err().is_none_or(|fatal| fatal.to_string().contains("power")), "{ended:?}");
        disk.crash(rng.u64(..));
    }
    run(&disk, &mut rng, version, &mut answered).unwrap();
    assert!(answered.len() > 50);
    disk
}

#[test]
fn no_answered_write_is_lost_in_a_power_cut() {
    for_seeds(60, |rng| drop(live_through_crashes(rng.fork())));
}

#[test]
fn one_seed_gives_the_same_bytes_through_crashes() {
    for_seeds(5, |rng| {
        let seed = rng.fork();
        let other = rng.fork();
        let files = live_through_crashes(seed.clone()).contents();
        assert!(files == live_through_crashes(seed).contents());
        assert!(files != live_through_crashes(other).contents());
    });
}

#[test]
fn old_segments_and_snap_files_are_purged() {
    let disk = SimDisk::new();
    let mut rig = Rig::start(&simulated_dir(&disk), &settings(), 0).unwrap();
    for _ in 0..500 {
        rig.propose(put("key", &"v".repeat(500)));
        rig.member.settle(rig.now).unwrap();
    }
    rig.stop();
    let count = |extension| {
        disk.contents().keys().filter(|path| path.extension().is_some_and(|e| e == extension)).count()
    };
    assert_eq!((count("wal"), count("snap")), (2, 2));
    let rig = Rig::start(&simulated_dir(&disk), &settings(), 1).unwrap();
    assert_eq!(rig.everything().kvs[0].version, 500);
}

#[test]
fn a_defragmentation_that_fills_the_disk_leaves_the_old_db_serving() {
    let disk = SimDisk::new();
    let mut rig = Rig::start(&simulated_dir(&disk), &StageSettings::default(), 0).unwrap();
    rig.propose(put("before", "v"));
    rig.member.settle(rig.now).unwrap();
    rig.now += Duration::from_secs(1);
    rig.member.settle(rig.now).unwrap();
    let files: Vec<_> = disk.contents().into_keys().collect();

    let (reply, outcome) = std::sync::mpsc::channel();
    let request = BackendRequest::Defragment(Box::new(move |result| reply.send(result).unwrap()));
    rig.member.scheduler.post_to_apply(ApplyInput::Request(request));
    disk.fail_after(2, DiskFault::Error(std::io::ErrorKind::StorageFull));
    rig.member.settle(rig.now).unwrap();
    assert!(outcome.try_recv().unwrap().is_err());
    assert!(disk.contents().into_keys().eq(files));

    rig.propose(put("after", "v"));
    rig.member.settle(rig.now).unwrap();
    rig.stop();
    assert_eq!(
        Rig::start(&simulated_dir(&disk), &StageSettings::default(), 1).unwrap().everything().count,
        2
    );
}
