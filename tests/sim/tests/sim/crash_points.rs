//! Power cuts in a member's life, and in the tools that write data dirs.

use std::path::Path;
use std::sync::Arc;

use retcd_core::{DataDir, RecoveryPlan, StageSettings, StartOptions};
use retcd_disk::{Disk, DiskFault, SimDisk};
use retcd_formats::{EtcdVersion, Member, Revision};
use retcd_mvcc::{CommittedDb, Edits};
use retcd_repair::{DirContents, DirDraft, NewDir, RepairRoute, Result, Verdict};
use retcd_sim::{CrashPoints, HealingCrashPoints};
use retcd_testkit::for_seeds;

#[test]
fn the_life_that_is_cut_has_every_kind_of_write() {
    for points in CrashPoints::ALL {
        let image = points.run_uncut();
        let names = |dir| image.disk.list(Path::new(dir)).unwrap();
        assert!(
            !names("/data/member/wal")[0].starts_with("0000000000000000"),
            "no segment was cut and purged"
        );
        assert!(names("/data/member/snap").iter().any(|name| name.ends_with(".snap")));
        assert!(
            image.coverage.count("compaction finished") >= points.members
                && image.coverage.count("defragmented") == 1
        );
        assert!(points.members == 1 || image.coverage.count("snapshot installed") > 0);
    }
}

#[test]
fn a_member_recovers_from_a_cut_anywhere() {
    let changes = CrashPoints::ALL.map(|points| points.run_uncut().changes);
    for_seeds(6, |rng| {
        for (points, changes) in CrashPoints::ALL.into_iter().zip(changes) {
            points.cut_at(rng.u64(..changes));
        }
    });
}

/// The transport only refuses a snapshot that it cannot store, but a power cut there must still end the member.
#[test]
fn a_member_that_loses_power_while_it_receives_a_snapshot_comes_back() {
    let points = CrashPoints { members: 3, victim: 3 };
    let change = points.run_uncut().first_snapshot_change.expect("the victim is sent a snapshot");
    assert_eq!(points.cut_at(change).coverage.count("lost power while receiving a snapshot"), 1);
}

#[test]
fn a_member_recovers_from_a_cut_anywhere_in_a_heal() {
    for points in HealingCrashPoints::ALL {
        let uncut = points.run_uncut();
        let counts =
            ["healed", "started without a db", "diverged db kept"].map(|what| uncut.coverage.count(what));
        let expected = match points {
            HealingCrashPoints::RotWhileRunning => [1, 0, 0],
            HealingCrashPoints::RotWhileStopped => [1, 1, 0],
            HealingCrashPoints::Divergence => [1, 0, 1],
        };
        assert_eq!(counts, expected, "{points:?}");
        for_seeds(2, |rng| points.cut_at(rng.u64(..uncut.changes)));
    }
}

#[test]
fn a_restored_dir_is_whole_or_absent() {
    cut_tool_everywhere(|old, new| {
        let path = old.snaps().db_path();
        let identity = DirContents::gather(old, None)?.identity().unwrap();
        retcd_repair::copy_db(CommittedDb::inspect(&**old.disk(), &path)?.reader.tx(), &path, new)?;
        let founder =
            Member { id: identity.member, peer_urls: vec!["http://member:1".into()], ..Member::default() };
        Ok(retcd_core::bootstrap_on_db(
            new,
            identity,
            &[founder],
            EtcdVersion::NEWEST,
            Edits::default(),
            &StageSettings::default(),
        )?)
    });
}

#[test]
fn a_rewritten_dir_is_whole_or_absent() {
    cut_tool_everywhere(|old, new| {
        let dir_contents = DirContents::gather(old, None)?;
        DirDraft::new(
            &dir_contents,
            &RepairRoute::exact(&dir_contents)?.unwrap(),
            dir_contents.identity().unwrap(),
            new,
            true,
        )?
        .finish()
    });
}

#[test]
fn a_trimmed_copy_is_whole_or_absent() {
    cut_tool_everywhere(|old, new| retcd_repair::copy_trimmed(&DirContents::gather(old, None)?, new));
}

fn cut_tool_everywhere(fill: impl Fn(&DataDir, &DataDir) -> Result<()>) {
    let image = CrashPoints::ALL[0].run_uncut();
    let old = DataDir::new(Arc::new(image.disk), "/data".as_ref(), None);
    let write = |disk: &SimDisk| {
        let new = NewDir::create(Arc::new(disk.clone()), "/new".as_ref(), None)?;
        fill(&old, new.dir()).and_then(|()| new.finish())
    };
    let whole = SimDisk::new();
    write(&whole).unwrap();
    let changes = whole.changes();
    whole.crash_losing_everything_unsynced();
    let expected = served(&whole).expect("what has succeeded is durable");
    assert!(expected.0 > Revision(10));
    println!("{changes} changes");
    for change in 0..changes {
        let disk = SimDisk::new();
        disk.fail_after(change, DiskFault::PowerCut);
        assert!(write(&disk).is_err());
        for seed in 0..4 {
            let image = disk.fork();
            image.crash(seed);
            assert!(served(&image).is_none_or(|found| found == expected), "change {change}, seed {seed}");
        }
    }
}

/// The revision and hash that a member starts with, if there is a dir to start on.
fn served(disk: &SimDisk) -> Option<(Revision, u32)> {
    disk.stat("/new/member".as_ref()).unwrap()?;
    let dir = DataDir::new(Arc::new(disk.clone()), "/new".as_ref(), None);
    let settings = StageSettings::default();
    assert!(!Verdict::on(&DirContents::gather(&dir, None).unwrap()).unwrap().is_damaged());
    let member = retcd_core::Inline::new(
        RecoveryPlan::new(&dir, &settings).unwrap().execute(&settings, &StartOptions::default()).unwrap(),
    );
    let hash = member.shared().state().view.hash_kv(Revision::CURRENT).unwrap();
    Some((hash.revision, hash.hash))
}
