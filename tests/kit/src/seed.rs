//! Runs a random test once for each seed, so that a failure can be replayed.

use fastrand::Rng;

/// Runs `case` once per seed in `0..count`, printing each seed first.
///
/// `RETCD_SEED=n` replays one seed, and `RETCD_SEED_FACTOR=n` runs n times as many, from
/// `RETCD_SEED_FIRST` on.
pub fn for_seeds(count: u64, mut case: impl FnMut(&mut Rng)) {
    let seeds = match number("RETCD_SEED") {
        Some(seed) => seed..seed + 1,
        None => number("RETCD_SEED_FIRST").unwrap_or(0)..count * number("RETCD_SEED_FACTOR").unwrap_or(1),
    };
    assert!(!seeds.is_empty(), "no seed would run: the range is {seeds:?}");
    for seed in seeds {
        println!("RETCD_SEED={seed}");
        case(&mut Rng::with_seed(seed));
    }
}

fn number(variable: &str) -> Option<u64> {
    let text = std::env::var(variable).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{variable}={text} is not a number")))
}
