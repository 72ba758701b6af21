//! A running member makes a damaged segment or `.snap` file unneeded, so that it can start again.

use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::Duration;

use retcd_core::{FatalError, Notice, RaftInput, StageSettings};
use retcd_disk::{DiskFault, SimDisk};
use retcd_formats::{EtcdVersion, LogIndex};
use retcd_wal::{Scan, SegmentName};

use crate::rig::{Rig, put, simulated_dir};

const KEYS: i64 = 30;

/// Settings under which nothing is purged, and no snapshot is taken unasked.
fn settings() -> StageSettings {
    StageSettings { wal_segment_bytes: 8 << 10, wal_files_max: 0, ..StageSettings::default() }
}

fn start(disk: &SimDisk) -> Result<Rig, FatalError> {
    Rig::start(&simulated_dir(disk), &settings(), 0)
}

/// A sole voter whose keys fill several segments.
fn filled(disk: &SimDisk, version: EtcdVersion) -> Rig {
    let mut rig = start(disk).unwrap();
    rig.propose_version(version);
    for n in 0..KEYS {
        rig.propose(put(&format!("key{n}"), &"v".repeat(600)));
        rig.member.settle(rig.now).unwrap();
    }
    rig
}

/// The segments and the `.snap` file that a scrub would read.
fn log_files(rig: &mut Rig) -> (Vec<PathBuf>, Option<PathBuf>) {
    let (reply, answer) = mpsc::channel();
    rig.member.scheduler.list_log_files(move |segments, snap_file| {
        let paths = Vec::from_iter(segments.iter().map(|segment| segment.path().to_owned()));
        reply.send((paths, snap_file)).unwrap();
    });
    rig.member.settle(rig.now).unwrap();
    answer.try_recv().unwrap()
}

fn report(rig: &mut Rig, path: &Path) -> Result<(), FatalError> {
    rig.member.scheduler.report_damaged_log_file(path.to_owned());
    rig.member.settle(rig.now)
}

fn scan(disk: &SimDisk) -> Scan {
    let dir = simulated_dir(disk);
    Scan::read(dir.disk().clone(), dir.wal()).unwrap()
}

/// Checks that etcd would find a segment to begin with, which it does by the indexes in the names.
#[track_caller]
fn assert_etcd_finds_its_segment(disk: &SimDisk) {
    let newest = scan(disk).snapshots().iter().map(|record| record.log_index()).max().unwrap();
    let oldest = retcd_wal::segments(disk, simulated_dir(disk).wal()).unwrap()[0];
    assert!(oldest.index <= newest, "{oldest} begins after the snapshot at {newest}");
}

#[test]
fn an_idle_member_gets_rid_of_any_damaged_segment() {
    for (number, version) in [(0, EtcdVersion::V3_4), (1, EtcdVersion::V3_5), (2, EtcdVersion::NEWEST)] {
        let disk = SimDisk::new();
        let mut rig = filled(&disk, version);
        let (before, _) = log_files(&mut rig);
        assert_eq!(before.len(), 3);
        let term = rig.member.shared().term();
        let revision = rig.member.shared().state().view.revision();
        let damaged = &before[number];
        disk.rot(damaged, 200, b"not what was here");
        assert!(start(&disk.fork()).is_err());

        report(&mut rig, damaged).unwrap();
        let (after, _) = log_files(&mut rig);
        assert_eq!(SegmentName::of_path(&after[0]).unwrap().sequence, number as u64 + 1);
        drop(rig);
        disk.crash_losing_everything_unsynced();
        assert!(disk.contents().contains_key(&damaged.with_extension("wal.damaged")));
        assert_eq!((scan(&disk).hard_state().raft_term(), scan(&disk).hard_state().vote()), (term, 1));
        assert_etcd_finds_its_segment(&disk);
        let rig = start(&disk).unwrap();
        assert_eq!((rig.everything().count, rig.member.shared().state().view.revision()), (KEYS, revision));
    }
}

/// The segment is only said to be damaged, so that every start has to succeed.
#[test]
fn a_power_cut_at_any_step_loses_no_write_and_no_vote() {
    for changes in 0.. {
        let disk = SimDisk::new();
        let mut rig = filled(&disk, EtcdVersion::V3_5);
        let term = rig.member.shared().term();
        let in_use = log_files(&mut rig).0.pop().unwrap();
        disk.fail_after(changes, DiskFault::PowerCut);
        let is_done = report(&mut rig, &in_use).is_ok();
        drop(rig);

        for seed in 0..3 {
            let disk = disk.fork();
            disk.crash(3 * changes + seed);
            assert_eq!((scan(&disk).hard_state().raft_term(), scan(&disk).hard_state().vote()), (term, 1));
            assert_etcd_finds_its_segment(&disk);
            assert_eq!(start(&disk).unwrap().everything().count, KEYS, "after {changes} changes");
        }
        if is_done {
            assert!(!disk.contents().contains_key(&in_use));
            return;
        }
    }
}

#[test]
fn a_damaged_snap_file_gets_a_successor_and_then_no_longer_matters() {
    let disk = SimDisk::new();
    let mut rig = filled(&disk, EtcdVersion::V3_5);
    assert_eq!(log_files(&mut rig).1, None);
    rig.stop();
    let mut rig = start(&disk).unwrap();
    let at_start = log_files(&mut rig).1.unwrap();
    report(&mut rig, &at_start).unwrap();

    // No entry follows this snapshot, so the member has to propose one.
    let damaged = log_files(&mut rig).1.unwrap();
    assert_ne!(damaged, at_start);
    disk.rot(&damaged, 100, b"garbage");
    assert!(start(&disk.fork()).is_err());
    report(&mut rig, &damaged).unwrap();
    let files = log_files(&mut rig);
    report(&mut rig, &damaged).unwrap();
    assert_eq!(log_files(&mut rig), files);

    drop(rig);
    disk.crash_losing_everything_unsynced();
    assert_eq!(start(&disk).unwrap().everything().count, KEYS);
}

/// Passes messages between two members for some ticks of the first, and drops those for the third.
fn exchange(leader: &mut Rig, follower: &mut Rig, ticks: usize) {
    fn deliver(from: &mut Rig, to: &mut Rig) -> bool {
        from.member.settle(from.now).unwrap();
        let mut messages = std::mem::take(&mut from.member.messages);
        messages.retain(|message| message.to() == to.member.shared().identity.member.0);
        let has_messages = !messages.is_empty();
        to.member.scheduler.post_to_raft(RaftInput::Messages(messages));
        has_messages
    }
    for _ in 0..ticks {
        leader.now += Duration::from_millis(100);
        while deliver(leader, follower) {
            deliver(follower, leader);
        }
    }
}

#[test]
fn a_follower_whose_entries_are_damaged_is_sent_a_snapshot() {
    for is_damaged in [false, true] {
        let disks = [SimDisk::new(), SimDisk::new(), SimDisk::new()];
        let [mut leader, mut quick, mut slow] = [1, 2, 3]
            .map(|id| Rig::start_as(id, 3, &simulated_dir(&disks[id as usize - 1]), &settings(), 0).unwrap());
        exchange(&mut leader, &mut quick, 25);
        assert!(leader.member.shared().is_leader());
        leader.propose(put("key", "a value to damage"));
        exchange(&mut leader, &mut quick, 2);
        let segment = log_files(&mut leader).0.pop().unwrap();
        if is_damaged {
            let (_, bytes) = disks[0].contents().remove(&segment).unwrap();
            let offset = bytes.windows(6).position(|bytes| bytes == b"damage").unwrap();
            disks[0].rot(&segment, offset as u64, b"D");
        }

        // The leader can commit nothing without the quick follower, so it cannot have purged the segment yet.
        exchange(&mut leader, &mut slow, 4);
        let is_snapshot =
            |notice: &Notice| matches!(notice, Notice::SendSnapshot { message, .. } if message.to() == 3);
        assert_eq!(leader.member.notices.iter().any(is_snapshot), is_damaged);
        assert_eq!(slow.member.shared().state().applied == LogIndex(3), is_damaged);
        assert!(disks[0].contents().contains_key(&segment));

        exchange(&mut leader, &mut quick, 4);
        assert_eq!(disks[0].contents().contains_key(&segment), !is_damaged);
    }
}
