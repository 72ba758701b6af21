//! Runs each fuzz target on seeded mutations of its samples.

use retcd_fuzz::TARGETS;
use retcd_testkit::for_seeds;

#[test]
fn mutated_samples_are_accepted_or_refused() {
    for target in TARGETS {
        println!("{}", target.name);
        let samples = (target.samples)();
        let mut refused = 0;
        assert!(samples.iter().all(|sample| (target.accepts)(sample)));
        for_seeds(1, |rng| {
            for _ in 0..300 {
                let mut bytes = rng.choice(&samples).unwrap().clone();
                for _ in 0..rng.u8(1..4) {
                    let at = rng.usize(..bytes.len());
                    let from = rng.usize(..bytes.len());
                    match rng.u8(..8) {
                        0 => bytes.truncate(at + 1),
                        1 => bytes.insert(at, bytes[from]),
                        2 => bytes[at] = 0xff,
                        _ => bytes[at] ^= 1 << rng.u8(..8),
                    }
                }
                refused += usize::from(!(target.accepts)(&bytes));
            }
        });
        assert!(refused > 0);
    }
}
