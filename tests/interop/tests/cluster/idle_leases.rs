//! Leases that nobody renews, under the gate `LeaseCheckpoint`, with which the leader logs how much time they
//! have left. These tests take minutes, because they run on the real clock and the interval has no flag.

use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use prost::Message;
use retcd_formats::etcdserverpb::*;
use retcd_formats::leasepb;
use retcd_formats::schema::EtcdBucket;
use retcd_interop::cluster::{Cluster, PATIENCE, RETCD};
use retcd_testkit::{wait_at_most, wait_until};

use crate::same_log::buckets::rows_of;

const ID: i64 = 7;
const GATE: &str = "--feature-gates=LeaseCheckpoint=true";

fn with_a_lease(version: &str, flags: &[&str], ttl: i64) -> Cluster {
    let cluster = Cluster::of(&[version], flags);
    cluster.wait_for_version(0, "3.7", "3.7");
    let client = cluster.client(0);
    client.answer(client.lease().lease_grant(LeaseGrantRequest { ttl, id: ID }));
    cluster
}

/// The seconds that the lease has left, or -1 once it has expired.
fn secs_left(cluster: &Cluster) -> i64 {
    let client = cluster.client(0);
    let request = LeaseTimeToLiveRequest { id: ID, keys: false };
    wait_until("it answers", || client.attempt(PATIENCE, client.lease().lease_time_to_live(request)).ok()).ttl
}

/// Grants a lease of 20 seconds, and restarts the member every 7. Returns the seconds after which the lease
/// expired, or `None` if it still lives after 49.
fn secs_until_expiry_amid_restarts(version: &str, flags: &[&str]) -> Option<u64> {
    let mut cluster = with_a_lease(version, flags, 20);
    let start = Instant::now();
    for second in 1..50 {
        // This paces the restarts. The passing of time is itself what the test is about.
        sleep(Duration::from_secs(second).saturating_sub(start.elapsed()));
        if second % 7 == 0 {
            cluster.swap(0, version, &[]);
        }
        if secs_left(&cluster) == -1 {
            return Some(start.elapsed().as_secs());
        }
    }
    None
}

#[test]
fn graceful_restarts_do_not_keep_a_lease_alive() {
    let [gated, ungated, etcd] = thread::scope(|scope| {
        [(RETCD, &[GATE][..]), (RETCD, &[]), ("3.7", &[GATE])]
            .map(|(version, flags)| scope.spawn(move || secs_until_expiry_amid_restarts(version, flags)))
            .map(|run| run.join().unwrap())
    });
    assert!(gated.is_some_and(|secs| (19..50).contains(&secs)), "{gated:?}");
    assert_eq!((ungated, etcd), (None, None));
}

/// The seconds that the lease has left according to its checkpoint in the db, if it has one.
fn stored_checkpoint(cluster: &Cluster) -> Option<i64> {
    // A db that is read during a commit can look damaged. The caller asks again.
    let rows = rows_of(&cluster[0].db()).ok()?;
    let row = rows.get(&(EtcdBucket::Lease, ID.to_be_bytes().to_vec()))?;
    let lease = leasepb::Lease::decode(row.as_slice()).ok()?;
    (lease.remaining_ttl > 0).then_some(lease.remaining_ttl)
}

#[test]
fn a_crash_gives_a_long_lease_back_five_minutes_at_most() {
    const TTL: i64 = 3600;
    let mut cluster = with_a_lease(RETCD, &[GATE], TTL);
    let start = Instant::now();
    // A crash gives back the time since the last checkpoint, so the first must come within five minutes.
    let checkpoint =
        wait_at_most(Duration::from_secs(300), "the lease is checkpointed", || stored_checkpoint(&cluster));
    assert!(checkpoint < TTL - 100, "the checkpoint is too early to be told from none: {checkpoint}");

    cluster[0].kill();
    let passed = start.elapsed().as_secs() as i64;
    cluster.start(0, RETCD, &[]);
    let given_back = secs_left(&cluster) - (TTL - passed);
    assert!((-2..=30).contains(&given_back), "{given_back}");
}
