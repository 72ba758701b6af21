//! Shows that `retcdctl space reclaim` predicts the size of the db, and drops history only if that is needed
//! and frees enough space.

use retcd_formats::etcdserverpb::{AuthRoleAddRequest, LeaseGrantRequest};
use retcd_testkit::wait_until;

use crate::operator::*;
use retcd_interop::cluster::{Cluster, RETCD, put};

#[track_caller]
fn assert_has_all_history(cluster: &Cluster) {
    cluster.client(0).everything(2).unwrap();
}

/// The size that follows these words, such as `2.9 MB`.
fn bytes_after(said: &str, words: &str) -> f64 {
    let mut parts = said.split_once(words).unwrap_or_else(|| panic!("{said}")).1.split_whitespace();
    let number: f64 = parts.next().unwrap().parse().unwrap();
    number * if parts.next() == Some("MB") { 1e6 } else { 1e3 }
}

#[test]
fn a_db_full_of_live_data_is_left_alone() {
    // Two values of 2,100 bytes take two whole pages, so these keys need twice their own size.
    for (version, value_bytes) in [(RETCD, 2100), ("3.4", 8_000), ("3.7", 8_000)] {
        let mut cluster = with_small_quota(version);
        fill_with_live_data(&cluster[0], value_bytes, "live/");
        for line in ["retcdctl space reclaim --dry-run", "retcdctl space reclaim"] {
            shell(&cluster[0], line).exits(1).says("nothing was changed, and the NOSPACE alarm stays");
        }
        assert_has_all_history(&cluster);

        cluster[0].stop();
        start_despite_alarms(&mut cluster[0], version, &[HIGHER_QUOTA_FLAG]);
        shell(&cluster[0], "retcdctl space reclaim --keep all && retcdctl put k v").exits(0).says("Lifted");
        shell(&cluster[0], "retcdctl space reclaim").exits(0).says("the history is kept");
        assert_has_all_history(&cluster);
    }
}

#[test]
fn a_dry_run_foretells_the_size_and_changes_nothing() {
    for (version, value_bytes) in [(RETCD, 300), (RETCD, 2100), ("3.7", 2100), ("3.5", 9000)] {
        let cluster = Cluster::of(&[version], &[]);
        let client = cluster.client(0);
        for number in 0..400 {
            client.answer(client.kv().put(put(&format!("key{}", number % 100), &"v".repeat(value_bytes))));
        }
        wait_until("the db has the writes", || {
            (cluster.status(0).db_size_in_use as usize > 400 * value_bytes).then_some(())
        });
        for keep in ["--keep 150", ""] {
            let before = client.everything(client.revision() - 150).unwrap().kvs;
            let foretold = shell(&cluster[0], &format!("retcdctl space reclaim {keep} --dry-run")).exits(0);
            assert_eq!(client.everything(client.revision() - 150).unwrap().kvs, before);
            shell(&cluster[0], &format!("retcdctl space reclaim {keep}")).exits(0).says("Defragmented");
            let foretold = bytes_after(&foretold.out, "about ");
            let size = cluster.status(0).db_size as f64;
            assert!(
                (foretold - size).abs() < 0.05 * size + 20e3,
                "{version}, {value_bytes}: {foretold} for {size}"
            );
        }
    }
}

#[test]
fn leases_and_accounts_are_no_history() {
    let mut cluster = Cluster::of(&[RETCD], &[]);
    let client = cluster.client(0);
    for number in 0..3000 {
        client.answer(client.lease().lease_grant(LeaseGrantRequest { ttl: 86_400, id: 0 }));
        if number % 15 == 0 {
            let name = format!("{number}{}", "r".repeat(200));
            client.answer(client.auth().role_add(AuthRoleAddRequest { name }));
        }
    }
    for _ in 0..20 {
        client.answer(client.kv().put(put("k", &"v".repeat(8000))));
    }
    shell(&cluster[0], "retcdctl defrag").exits(0);
    let ran = shell(&cluster[0], "retcdctl space reclaim").exits(0).says("Compacted");
    let foretold = bytes_after(&ran.out, "about ");
    let size = cluster.status(0).db_size as f64;
    assert!((foretold - size).abs() < 0.1 * size, "{foretold} for {size}");

    cluster[0].stop();
    start_despite_alarms(&mut cluster[0], RETCD, &[&format!("--quota-backend-bytes={size}")]);
    shell(&cluster[0], "retcdctl put k v").exits(1);
    shell(&cluster[0], "retcdctl doctor").exits(1).says("full of live data");
    shell(&cluster[0], "retcdctl space reclaim").exits(1).says("nothing was changed");
    cluster[0].stop();
    shell(&cluster[0], "retcdutl check data").says("--quota-backend-bytes");
}

#[test]
fn history_that_is_to_be_kept_counts() {
    let cluster = with_small_quota(RETCD);
    fill_with_live_data(&cluster[0], 8_000, "live/");
    cluster.ctl(0, "del --prefix live/").unwrap();
    shell(&cluster[0], "retcdctl space reclaim --keep 1").exits(1).says("keep less history");
    shell(&cluster[0], "retcdctl space reclaim --dry-run").exits(0).says("alarm would be lifted");
    assert_has_all_history(&cluster);
    shell(&cluster[0], "retcdctl put k v").exits(1);
    shell(&cluster[0], "retcdctl space reclaim && retcdctl put k v").exits(0);
}

#[test]
fn history_is_not_dropped_for_what_free_pages_give() {
    let cluster = with_small_quota(RETCD);
    let client = cluster.client(0);
    shell(&cluster[0], "retcdctl put k old").exits(0);
    fill(&cluster[0], 30_000, |_| "rewritten".into());
    client.compact(client.revision());
    shell(&cluster[0], "retcdctl del k && retcdctl del rewritten").exits(0);
    let before = client.revision() - 2;
    wait_until("the pages are free", || (cluster.status(0).db_size_in_use < 100_000).then_some(()));
    shell(&cluster[0], "retcdctl space reclaim").exits(0).says("the history is kept").says("Lifted");
    shell(&cluster[0], &format!("retcdctl get k --rev {before}")).exits(0).says("old");
}
