//! A follower that needs entries which the leader has discarded catches up by a snapshot.

use retcd_formats::etcdserverpb::*;
use retcd_interop::Served;
use retcd_interop::cluster::{Cluster, Links, PASSWORD, RETCD, add_user, get, short_log};
use tonic::Code;

#[test]
fn a_follower_that_was_down_catches_up_by_snapshot_and_keeps_it_through_a_kill() {
    let mut cluster = Cluster::of(&[RETCD; 3], &short_log(RETCD));
    cluster.make_leader(0);
    cluster[2].kill();
    cluster.write(0, 60);

    cluster.start(2, RETCD, &[]);
    cluster[2].wait_for_log("received and saved database snapshot");
    cluster.assert_equal_hashes(&[0, 1, 2]);
    let expected = Served::by(&cluster[0]);
    Served::by(&cluster[2]).assert_same(&expected, "after the snapshot");

    cluster[2].kill();
    cluster.start(2, RETCD, &[]);
    Served::by(&cluster[2]).assert_same(&expected, "after a restart");
}

#[test]
fn a_token_ends_with_a_change_that_comes_by_snapshot() {
    for deletes_user in [true, false] {
        let mut cluster = Cluster::unstarted(3);
        let links = Links::between(&mut cluster);
        for member in cluster.iter_mut() {
            member.add_flags(&short_log(RETCD));
        }
        cluster.start_all(&[RETCD; 3]);
        cluster.make_leader(0);
        cluster.enable_auth();
        let app = cluster.client(2).as_user("app", PASSWORD).unwrap();
        let read = || app.wait(app.kv().range(RangeRequest { serializable: true, ..get("app") }));
        read().unwrap();

        links.cut_off(&[2]);
        let root = cluster.client(0);
        if deletes_user {
            root.answer(root.auth().user_delete(AuthUserDeleteRequest { name: "app".into() }));
            add_user(&root, "app", "other");
        } else {
            let request = AuthUserChangePasswordRequest {
                name: "app".into(),
                password: "other".into(),
                ..Default::default()
            };
            root.answer(root.auth().user_change_password(request));
        }
        cluster.write(0, 60);
        links.cut_off(&[]);
        cluster[2].wait_for_log("received and saved database snapshot");
        cluster.write(2, 1);
        assert_eq!(read().unwrap_err().code(), Code::Unauthenticated);
    }
}
