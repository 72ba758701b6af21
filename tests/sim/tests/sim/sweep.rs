//! Power cuts in a member's life, and in the tools that write data dirs.

use std::path::Path;
use std::sync::Arc;

use retcd_core::{DataDir, Plan, Settings, Start};
use retcd_disk::{Disk, Fault, SimDisk};
use retcd_formats::{EtcdVersion, Member};
use retcd_mvcc::{Committed, Edits};
use retcd_repair::{Draft, Evidence, NewDir, Result, Route, Verdict};
use retcd_sim::Sweep;
use retcd_testkit::for_seeds;

#[test]
fn the_life_that_is_swept_has_every_kind_of_write() {
    for sweep in Sweep::ALL {
        let (_, image) = sweep.cluster_entries();
        let names = |dir| image.disk.list(Path::new(dir)).unwrap();
        assert!(
            !names("/data/member/wal")[0].starts_with("0000000000000000"),
            "no segment was cut and purged"
        );
        assert!(names("/data/member/snap").iter().any(|name| name.ends_with(".snap")));
        assert!(
            image.coverage.count("compaction finished") >= sweep.members
                && image.coverage.count("defragmented") == 1
        );
        assert!(sweep.members == 1 || image.coverage.count("snapshot installed") > 0);
    }
}

#[test]
fn a_member_recovers_from_a_cut_anywhere() {
    let changes = Sweep::ALL.map(|sweep| sweep.cluster_entries().0);
    for_seeds(6, |rng| {
        Sweep::ALL.into_iter().zip(changes).for_each(|(sweep, changes)| _ = sweep.cut_at(rng.u64(..changes)))
    });
}

#[test]
fn a_restored_dir_is_whole_or_absent() {
    sweep_tool(|old, new| {
        let (path, identity) = (old.snaps().db_path(), Evidence::gather(old, None)?.identity().unwrap());
        retcd_repair::copy_db(Committed::inspect(&**old.disk(), &path)?.tables.tx(), &path, new)?;
        let founder =
            Member { id: identity.member, peer_urls: vec!["http://member:1".into()], ..Member::default() };
        Ok(retcd_core::bootstrap_on_db(
            new,
            identity,
            &[founder],
            EtcdVersion::NEWEST,
            Edits::default(),
            &Settings::default(),
        )?)
    });
}

#[test]
fn a_rewritten_dir_is_whole_or_absent() {
    sweep_tool(|old, new| {
        let evidence = Evidence::gather(old, None)?;
        Draft::new(&evidence, &Route::exact(&evidence)?.unwrap(), evidence.identity().unwrap(), new, true)?
            .finish()
    });
}

#[test]
fn a_trimmed_copy_is_whole_or_absent() {
    sweep_tool(|old, new| retcd_repair::copy_trimmed(&Evidence::gather(old, None)?, new));
}

fn sweep_tool(fill: impl Fn(&DataDir, &DataDir) -> Result<()>) {
    let (_, image) = Sweep::ALL[0].cluster_entries();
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
    assert!(expected.0 > 10);
    println!("{changes} changes");
    for change in 0..changes {
        let disk = SimDisk::new();
        disk.fail_after(change, Fault::PowerCut);
        assert!(write(&disk).is_err());
        for seed in 0..4 {
            let image = disk.fork();
            image.crash(seed);
            assert!(served(&image).is_none_or(|found| found == expected), "change {change}, seed {seed}");
        }
    }
}

/// The revision and hash that a member starts with, if there is a dir to start on.
fn served(disk: &SimDisk) -> Option<(i64, u32)> {
    disk.stat("/new/member".as_ref()).unwrap()?;
    let (dir, settings) = (DataDir::new(Arc::new(disk.clone()), "/new".as_ref(), None), Settings::default());
    assert!(!Verdict::on(&Evidence::gather(&dir, None).unwrap()).unwrap().is_damaged());
    let member = retcd_core::Inline::new(
        Plan::new(&dir, &settings).unwrap().execute(&settings, &Start::default()).unwrap(),
    );
    let hash = member.shared().state().view.hash_kv(0).unwrap();
    Some((hash.revision, hash.hash))
}
