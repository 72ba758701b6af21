//! A few seeds of the simulation. `retcd-sim --minutes` runs more.

mod crash_points;

use retcd_sim::{Coverage, run};
use retcd_testkit::for_seeds;

const KINDS_OF_FAULT: usize = 24;

/// The seeds must bring each of these about, or their passing would say little.
const EVENTS: &[&str] = &[
    "halted: lost power",
    "halted: disk full",
    "halted: failed sync",
    "halted: failed write",
    "torn tail repaired",
    "snapshot installed",
    "defragmented",
    "member removed",
    "stage stepped away from home",
    "call given up",
    "write timed out",
    "read timed out",
    "lease renewed",
    "lease expired",
    "lease checkpointed",
    "watch compacted",
    "watch progress",
    "acting as 3.4",
    "refused before the log: auth",
    "refused before the log: alarm",
    "refused before the log: quota",
    "refused in apply: auth",
    "refused in apply: alarm",
    "meta rotted",
    "read refused for damage",
    "fenced for damage",
    "fenced for divergence",
    "started without a db",
    "healed",
    "caught up from the WAL",
    "diverged db kept",
    "lost power while healing",
];

#[test]
fn clusters_keep_every_promise_through_every_kind_of_fault() {
    let mut coverage = Coverage::default();
    for_seeds(24, |rng| coverage.merge(&run(rng.get_seed()).coverage));
    println!("{coverage}");
    assert!(coverage.count("write answered") > 0);
    // One replayed seed cannot cover everything.
    if std::env::var_os("RETCD_SEED").is_none() {
        assert_eq!(coverage.to_string().matches("fault: ").count(), KINDS_OF_FAULT);
        for event in EVENTS {
            assert!(coverage.count(event) > 0, "no seed has had this: {event}");
        }
    }
}

#[test]
fn a_seed_replays_exactly() {
    for_seeds(2, |rng| {
        let summary = run(rng.get_seed());
        assert_eq!(summary, run(rng.get_seed()));
        assert_ne!(summary.fingerprint, run(rng.get_seed() + 1).fingerprint);
    });
}
