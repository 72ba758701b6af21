//! A member defragments by itself once most of a large db has been free for a while.

use std::thread;
use std::time::Duration;

use retcd_interop::cluster::{Cluster, RETCD, put};
use retcd_testkit::wait_until;

/// Starts a lone member, and writes 70 revisions of 1 MiB each to one key.
fn with_a_large_history(flags: &[&str]) -> Cluster {
    let cluster = Cluster::of(&[RETCD], flags);
    let client = cluster.client(0);
    let request = put("k", &"v".repeat(1 << 20));
    for _ in 0..70 {
        client.answer(client.kv().put(request.clone()));
    }
    cluster
}

#[test]
fn a_large_db_that_stays_mostly_free_shrinks_unless_etcds_defaults_are_asked_for() {
    let ours = with_a_large_history(&["--auto-defrag-delay=1s"]);
    let etcds = with_a_large_history(&["--auto-defrag-delay=1s", "--etcd-defaults"]);
    etcds.client(0).compact(71);
    ours.client(0).compact(71);
    wait_until("the db has shrunk", || (ours.status(0).db_size < 8 << 20).then_some(()));
    // The other db must not shrink, so there is no event to wait for. It was compacted first, so it has already
    // had the time that this one needed, and it gets one more delay on top.
    thread::sleep(Duration::from_secs(1));
    assert!(etcds.status(0).db_size > 70 << 20);
}
