use std::time::{Duration, Instant};

use clap::Parser;
use retcd_sim::{Coverage, Sweep};

/// Simulates clusters, one for each seed, and prints what happened to them.
#[derive(Parser)]
struct Options {
    /// The first seed
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Go on with further seeds for this long
    #[arg(long, default_value_t = 0)]
    minutes: u64,
    /// Instead, cut the power at each change that a member makes to its disk in one short life
    #[arg(long, conflicts_with_all = ["seed", "minutes"])]
    sweep: bool,
}

fn main() {
    match Options::parse() {
        Options { sweep: true, .. } => Sweep::ALL.into_iter().for_each(cut_everywhere),
        Options { seed, minutes, .. } => simulate(seed, minutes),
    }
}

fn cut_everywhere(sweep: Sweep) {
    let (changes, _) = sweep.cluster_entries();
    for change in 0..changes {
        std::panic::set_hook(Box::new(move |panic| eprintln!("{sweep:?} fails at change {change}: {panic}")));
        sweep.cut_at(change);
    }
    println!("{sweep:?} recovers from a cut at each of {changes} changes");
}

fn simulate(first: u64, minutes: u64) {
    let (start, mut coverage) = (Instant::now(), Coverage::default());
    for seed in first.. {
        // A panic aborts a release build, so nothing afterwards could name the seed.
        std::panic::set_hook(Box::new(move |panic| eprintln!("--seed {seed} fails: {panic}")));
        coverage.merge(&retcd_sim::run(seed).coverage);
        if start.elapsed() >= Duration::from_secs(60 * minutes) {
            println!("{coverage}\nseeds {first} to {seed} pass");
            break;
        }
    }
}
