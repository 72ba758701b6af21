//! Members are added, promoted and removed, and the quorum follows each change.

use retcd_formats::etcdserverpb::{MemberListRequest, MemberPromoteRequest, MemberRemoveRequest};
use retcd_interop::Client;
use retcd_interop::cluster::{Cluster, PATIENCE, RETCD, server};
use retcd_testkit::wait_until;

/// The sorted ids of the voting members, by a linearizable read.
fn voters(client: &Client) -> Vec<u64> {
    let listed = wait_until("the members are listed", || {
        client.attempt(PATIENCE, client.cluster().member_list(MemberListRequest { linearizable: true })).ok()
    });
    let voters = listed.members.iter().filter(|member| !member.is_learner);
    let mut ids: Vec<u64> = voters.map(|member| member.id).collect();
    ids.sort_unstable();
    ids
}

#[test]
fn a_learner_is_promoted_once_it_has_caught_up_and_replaces_the_removed_leader() {
    let mut cluster = Cluster::of(&[RETCD; 3], &[]);
    cluster.make_leader(0);
    cluster.write(0, 10);
    let client = cluster.client(1);

    let (added, added_id) = cluster.add(true);
    let promote =
        || client.attempt(PATIENCE, client.cluster().member_promote(MemberPromoteRequest { id: added_id }));
    assert_eq!(voters(&client).len(), 3);
    wait_until("the promotion of a learner that has not started is refused", || {
        promote().unwrap_err().message().contains("which is in sync with leader").then_some(())
    });

    // A change may be refused at first, or be applied though its call times out. So the list is what counts.
    cluster[added].spawn(&server(RETCD), &[]);
    wait_until("the learner is promoted", || {
        _ = promote();
        voters(&client).contains(&added_id).then_some(())
    });
    cluster[added].wait_ready();

    cluster.make_leader(0);
    let removed_id = cluster.id(0);
    wait_until("the leader is removed", || {
        _ = client.attempt(PATIENCE, client.cluster().member_remove(MemberRemoveRequest { id: removed_id }));
        (!voters(&client).contains(&removed_id)).then_some(())
    });
    assert!(cluster[0].wait_exit().success());
    cluster.assert_equal_hashes(&[1, 2, added]);

    // These two are a quorum only if the added member votes and the removed one no longer counts.
    cluster[1].kill();
    cluster.assert_equal_hashes(&[2, added]);

    cluster.start(1, RETCD, &[]);
    let mut expected = vec![cluster.id(1), cluster.id(2), added_id];
    expected.sort_unstable();
    assert_eq!(voters(&cluster.client(1)), expected);
}
