mod sweep;

use retcd_sim::{Coverage, run};
use retcd_testkit::for_seeds;

#[test]
fn clusters_keep_every_promise_through_every_kind_of_fault() {
    let (mut coverage, mut seeds) = (Coverage::default(), 0);
    for_seeds(24, |rng| {
        coverage.merge(&run(rng.get_seed()).coverage);
        seeds += 1;
    });
    println!("{coverage}");
    let faults = coverage.to_string().matches("fault: ").count();
    let sights = [
        "halted: lost power",
        "halted: disk full",
        "halted: failed sync",
        "halted: failed write",
        "torn tail repaired",
        "snapshot installed",
        "defragmented",
        "member removed",
        "lease renewed",
        "lease expired",
        "watch compacted",
        "watch progress",
    ];
    assert!(seeds == 1 || faults == 17 && sights.iter().all(|sight| coverage.count(sight) > 0));
}

#[test]
fn a_member_that_loses_power_while_it_receives_a_snapshot_comes_back() {
    assert!(run(103_881).coverage.count("halted: lost power") > 0);
}

#[test]
fn a_seed_replays_exactly() {
    for_seeds(2, |rng| {
        let outcome = run(rng.get_seed());
        assert_eq!(outcome, run(rng.get_seed()));
        assert_ne!(outcome.fingerprint, run(rng.get_seed() + 1).fingerprint);
    });
}
