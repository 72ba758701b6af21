//! Checks the test kit itself: a cluster of real etcd that it starts reacts as expected to kills and pauses.

use retcd_testkit::{Member, peer, wait_until};

#[test]
fn a_cluster_is_healthy_only_while_most_members_run() {
    let mut members = Member::cluster(3);
    for member in &mut members {
        member.spawn(&peer("3.7", "etcd"), &[]);
    }
    for member in &mut members {
        member.wait_ready();
    }

    members[0].kill();
    members[1].pause();
    wait_until("the last member misses its quorum", || (!members[2].is_healthy()).then_some(()));
    members[1].resume();
    members[2].wait_ready();
}
