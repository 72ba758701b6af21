//! Tests of lease expiry, renewal and checkpoints.

use std::time::Duration;

use retcd_formats::{LeaseId, Refusal};
use retcd_mvcc::RenewalOutcome;

use crate::rig::Rig;

const ID: LeaseId = LeaseId(-7);
const fn at(secs: u64) -> Duration {
    Duration::from_secs(secs)
}

#[test]
fn only_a_leader_expires_leases_and_it_starts_them_afresh() {
    let mut rig = Rig::new();
    assert_eq!(rig.store.grant(ID, 1, at(0)), Ok(2));
    assert_eq!(rig.store.grant(ID, 1, at(0)), Err(Refusal::LeaseExists));
    assert_eq!(rig.store.grant(LeaseId(1), 9_000_000_001, at(0)), Err(Refusal::LeaseTtlTooLarge));
    let leases = rig.store.leases().clone();
    assert_eq!((leases.expired(at(99), 9), leases.renew(ID, at(99))), (vec![], RenewalOutcome::NotLeader));

    leases.promote(at(100));
    assert_eq!(leases.renew(ID, at(101)), RenewalOutcome::Renewed { ttl_secs: 2 });
    assert_eq!(leases.expired(at(102), 9), []);
    assert_eq!(leases.renew(ID, at(103)), RenewalOutcome::Expired);
    assert_eq!(leases.expired(at(103), 9), [ID]);
    assert_eq!(leases.expired(at(104), 9), [], "its revocation is still on the way");
    assert_eq!(leases.expired(at(106), 9), [ID], "that revocation was lost");
    rig.store.revoke(ID).unwrap();
    assert_eq!((leases.expired(at(200), 9), leases.renew(ID, at(200))), (vec![], RenewalOutcome::NotFound));
}

#[test]
fn a_checkpoint_survives_a_crash_and_must_be_cleared_before_a_renewal() {
    let mut rig = Rig::new();
    rig.store.grant(ID, 300, at(0)).unwrap();
    rig.store.checkpoint(ID, 20, true);
    rig.settle();
    let mut rig = rig.crash(0);
    let leases = rig.store.leases().clone();
    leases.promote(at(0));
    assert_eq!(leases.status(ID, at(5)).unwrap().remaining_secs, Some(15));
    assert_eq!(leases.renew(ID, at(5)), RenewalOutcome::Checkpointed);
    // The checkpoint is cleared in the db even by a member that no longer stores checkpoints.
    rig.store.checkpoint(ID, 0, false);
    assert_eq!(leases.renew(ID, at(5)), RenewalOutcome::Renewed { ttl_secs: 300 });
    rig.settle();
    let leases = rig.crash(0).store.leases().clone();
    leases.promote(at(0));
    assert_eq!(leases.status(ID, at(5)).unwrap().remaining_secs, Some(295));
}
