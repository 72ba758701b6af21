//! A member of another cluster, or one on an old copy of its data dir, is told so and harms no other member,
//! whether that runs retcd or etcd.

use retcd_interop::cluster::{Cluster, RETCD, server};
use retcd_interop::output_of;

#[test]
fn a_member_of_another_cluster_is_told_so() {
    let mut cluster = Cluster::unstarted(3);
    cluster.start_all(&[RETCD, "3.7"]);
    cluster[2].spawn(&server(RETCD), &["--initial-cluster-token=another"]);
    cluster[2].wait_for_log("cluster ID mismatch: it belongs to cluster");
    cluster[0].wait_for_log("request cluster ID mismatch");
    cluster.assert_equal_hashes(&[0, 1]);
}

#[test]
fn a_member_on_an_old_copy_of_its_dir_stops_and_says_how_to_add_it_again() {
    for leader in [RETCD, "3.7"] {
        let mut cluster = Cluster::of(&[leader, leader, RETCD], &[]);
        let id = cluster.id(2);
        let copy = cluster[2].scratch().join("copy");
        cluster[2].stop();
        output_of(std::process::Command::new("cp").arg("-a").arg(cluster[2].data_dir()).arg(&copy));
        cluster.start(2, RETCD, &[]);
        cluster.make_leader(0);
        cluster.write(2, 20);
        cluster[2].stop();

        cluster[2].spawn(&server(RETCD), &[&format!("--data-dir={}", copy.display())]);
        assert_eq!(cluster[2].wait_exit().code(), Some(1));
        assert!(
            cluster[2]
                .log()
                .contains(&format!("old copy, or has lost writes. Run `etcdctl member remove {id:x}`"))
        );
        cluster.assert_equal_hashes(&[0, 1]);
    }
}
