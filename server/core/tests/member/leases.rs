//! Lease calls that race with apply.

use std::pin::pin;
use std::task::{Context, Poll, Waker};

use retcd_core::{Requester, StageSettings};
use retcd_disk::SimDisk;
use retcd_formats::etcdserverpb::{LeaseGrantRequest, LeaseRevokeRequest};
use retcd_formats::logpb::logged_request::StoreRequest;
use retcd_formats::{EtcdVersion, LeaseId, Refusal};

use crate::rig::{Rig, simulated_dir};

#[test]
fn a_lease_that_is_revoked_before_its_keys_are_read_is_not_found() {
    let settings = StageSettings::default();
    let mut rig = Rig::start(&simulated_dir(&SimDisk::new()), &settings, 0).unwrap();
    rig.propose_version(EtcdVersion::NEWEST);
    rig.propose(StoreRequest::LeaseGrant(LeaseGrantRequest { id: 7, ttl: 60 }));
    rig.member.settle(rig.now).unwrap();

    // The stage answers both calls while the lease is alive. Each reads the keys when it is next polled.
    let requester = Requester::new(&rig.member.scheduler, &settings);
    let mut context = Context::from_waker(Waker::noop());
    let mut early = pin!(requester.time_to_live(LeaseId(7), true));
    let mut late = pin!(requester.time_to_live(LeaseId(7), true));
    assert!(early.as_mut().poll(&mut context).is_pending());
    assert!(late.as_mut().poll(&mut context).is_pending());
    rig.member.settle(rig.now).unwrap();
    assert!(matches!(early.poll(&mut context), Poll::Ready(Ok(answer)) if answer.granted_ttl == 60));

    rig.propose(StoreRequest::LeaseRevoke(LeaseRevokeRequest { id: 7 }));
    rig.member.settle(rig.now).unwrap();
    assert_eq!(late.poll(&mut context), Poll::Ready(Err(Refusal::LeaseNotFound)));
}
