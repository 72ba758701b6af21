//! A blank sector in the log's last segment counts as damage if something proves that it had been synced.
//! Otherwise it counts as a torn write, and the member starts.

use std::path::PathBuf;

use retcd_core::{FatalError, StageName, StageSettings, Unusable};
use retcd_disk::{Access, Disk, SimDisk};
use retcd_formats::raftpb::{EntryType, HardState};
use retcd_formats::{Dialect, EtcdVersion, LogIndex};
use retcd_wal::Scan;

use crate::rig::{Rig, put, simulated_dir};

fn settings() -> StageSettings {
    StageSettings { wal_segment_bytes: 1 << 20, ..StageSettings::default() }
}

fn start(disk: &SimDisk, size: u64) -> Result<Rig, FatalError> {
    Rig::start_as(1, size, &simulated_dir(disk), &settings(), 0)
}

fn end_of_log(disk: &SimDisk) -> (PathBuf, u64) {
    let dir = simulated_dir(disk);
    let scan = Scan::read(dir.disk().clone(), dir.wal()).unwrap();
    scan.log_after(&Default::default()).unwrap().end_position()
}

/// Blanks the first whole sector after `offset`.
fn blank_sector(disk: &SimDisk, (segment, offset): &(PathBuf, u64)) {
    let file = disk.open(segment, Access::Write).unwrap();
    file.write_all_at(&[0; 512], offset.next_multiple_of(512)).unwrap();
}

fn sole_voter(disk: &SimDisk, version: EtcdVersion) -> Rig {
    let mut rig = start(disk, 1).unwrap();
    rig.propose_version(version);
    rig.member.settle(rig.now).unwrap();
    rig
}

/// Appends a hundred entries in one sync, with a hard state that commits them after every `stride` of them.
/// Returns where they begin.
fn append_committing(disk: &SimDisk, stride: usize) -> (PathBuf, u64) {
    let dir = simulated_dir(disk);
    let scan = Scan::read_locked(dir.disk().clone(), dir.wal()).unwrap();
    let log = scan.log_after(&Default::default()).unwrap();
    let state = scan.hard_state();
    let start = log.end_position();
    let first = log.last_index() + 1;
    let mut wal = scan.resume(log, retcd_wal::WalOptions { segment_bytes: 1 << 20 }).unwrap();
    let indexes = Vec::from_iter(LogIndex::each_in(first..first + 100));
    for indexes in indexes.chunks(stride) {
        let entry = |&index| {
            Dialect::Gogo.entry(EntryType::EntryNormal, state.raft_term(), index, Default::default())
        };
        let state = HardState { commit: indexes.last().map(|last| last.0), ..state };
        wal.append(&Vec::from_iter(indexes.iter().map(entry)), Some(&state)).unwrap();
    }
    wal.sync().unwrap();
    start
}

#[test]
fn a_hole_amid_a_sole_voters_acknowledged_writes_is_damage() {
    for version in EtcdVersion::ALL {
        let disk = SimDisk::new();
        let mut rig = sole_voter(&disk, version);
        let place = end_of_log(&disk);
        // The clock stands still, so the db gets none of these.
        for n in 0..150 {
            rig.propose(put(&format!("key{n}"), "value"));
            rig.member.settle(rig.now).unwrap();
        }
        drop(rig);
        blank_sector(&disk, &place);

        let before = disk.contents();
        let fatal = start(&disk, 1).err().expect("a refusal");
        assert!(matches!(fatal, FatalError::Unusable(Unusable::HoleInLog { .. })), "{fatal}");
        assert!(fatal.to_string().contains("is committed") && disk.contents() == before, "{fatal}");
    }
}

#[test]
fn a_hole_amid_writes_that_share_one_sync_is_a_tear() {
    let disk = SimDisk::new();
    let mut rig = sole_voter(&disk, EtcdVersion::NEWEST);
    rig.propose(put("answered", "value"));
    rig.member.settle(rig.now).unwrap();
    let place = end_of_log(&disk);
    for n in 0..150 {
        rig.propose(put(&format!("key{n}"), "value"));
        rig.member.step(StageName::Raft, rig.now).unwrap();
    }
    rig.member.step(StageName::WalWriter, rig.now).unwrap();
    drop(rig);
    blank_sector(&disk, &place);
    assert_eq!(start(&disk, 1).unwrap().everything().kvs[0].key, "answered");
}

#[test]
fn a_commit_index_that_may_rest_on_other_disks_proves_nothing() {
    let disk = SimDisk::new();
    drop(start(&disk, 3).unwrap());
    let place = append_committing(&disk, 5);
    blank_sector(&disk, &place);
    start(&disk, 3).unwrap();
}

#[test]
fn etcd_3_5_commits_entries_in_the_write_that_logs_them() {
    for (version, stride, starts) in
        [(EtcdVersion::V3_5, 100, true), (EtcdVersion::V3_5, 50, false), (EtcdVersion::V3_6, 100, false)]
    {
        let disk = SimDisk::new();
        drop(sole_voter(&disk, version));
        let place = append_committing(&disk, stride);
        blank_sector(&disk, &place);
        assert_eq!(start(&disk, 1).is_ok(), starts, "{version}, in writes of {stride}");
    }
}
