//! `--force-new-cluster` loses nothing of a sole voter. For any other member it removes the other voters and
//! raises the revision, and a power cut leaves both changes or neither.

use std::time::{Duration, SystemTime};

use retcd_core::{FatalError, ForceAlone, Inline, RecoveryPlan, StartOptions};
use retcd_disk::{DiskFault, SimDisk};
use retcd_formats::Revision;
use retcd_testkit::for_seeds;

use crate::crashes::settings;
use crate::rig::{Rig, put, simulated_dir};

/// Starts the member, and returns its revision and how many members it knows.
fn start(disk: &SimDisk, is_forced: bool) -> Result<(Revision, usize), FatalError> {
    let now = SystemTime::UNIX_EPOCH + Duration::from_secs(1_800_000_000);
    let force_alone = is_forced.then(|| ForceAlone { peer_urls: Vec::new(), now });
    let plan = RecoveryPlan::new(&simulated_dir(disk), &settings())?;
    let mut member =
        Inline::new(plan.execute(&settings(), &StartOptions { force_alone, ..StartOptions::default() })?);
    member.settle(Duration::ZERO)?;
    let state = member.shared().state();
    Ok((state.view.revision(), state.cluster.membership.members.len()))
}

#[test]
fn a_sole_voter_that_has_the_flag_left_set_loses_nothing_and_keeps_its_revision() {
    let disk = SimDisk::new();
    let mut rig = Rig::start(&simulated_dir(&disk), &settings(), 0).unwrap();
    rig.propose(put("answered", "but not yet known to be committed"));
    rig.member.settle(rig.now).unwrap();
    assert!(rig.take_answers()[0].1.is_ok());
    drop(rig);
    disk.crash(0);
    assert_eq!(start(&disk, true).unwrap(), (Revision(2), 1));
}

#[test]
fn a_power_cut_never_leaves_the_voters_removed_and_the_revision_as_it_was() {
    const UNTOUCHED: (Revision, usize) = (Revision::FIRST, 3);
    const FORCED: (Revision, usize) = (Revision(6_431_040_000_000), 1);
    let founded = SimDisk::new();
    drop(Rig::start_as(1, 3, &simulated_dir(&founded), &settings(), 0).unwrap());
    for_seeds(3, |rng| {
        for changes in 0.. {
            let disk = founded.fork();
            disk.fail_after(changes, DiskFault::PowerCut);
            let is_done = start(&disk, true).is_ok();
            disk.crash(rng.u64(..));
            let unforced_disk = disk.fork();
            let unforced = start(&unforced_disk, false).unwrap();
            let snap_files = simulated_dir(&unforced_disk).snaps().list().unwrap();
            assert_eq!(snap_files.is_empty(), unforced == UNTOUCHED, "at {changes}");
            assert!(unforced == FORCED || (unforced == UNTOUCHED && !is_done), "{unforced:?} at {changes}");
            assert_eq!(start(&disk, true).unwrap(), FORCED);
            if is_done {
                assert!(changes > 10);
                return;
            }
        }
    });
}
