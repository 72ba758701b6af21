use std::time::{Duration, Instant};

use clap::Parser;
use retcd_sim::Tally;

/// Simulates clusters, one for each seed, and prints what happened to them.
#[derive(Parser)]
struct Options {
    /// The first seed
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Go on with further seeds for this long
    #[arg(long, default_value_t = 0)]
    minutes: u64,
}

fn main() {
    let (Options { seed: first, minutes }, start, mut tally) =
        (Options::parse(), Instant::now(), Tally::default());
    for seed in first.. {
        // A panic aborts a release build, so nothing afterwards could name the seed.
        std::panic::set_hook(Box::new(move |panic| eprintln!("--seed {seed} fails: {panic}")));
        tally.merge(&retcd_sim::run(seed).tally);
        if start.elapsed() >= Duration::from_secs(60 * minutes) {
            println!("{tally}\nseeds {first} to {seed} pass");
            break;
        }
    }
}
