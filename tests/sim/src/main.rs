//! Runs the simulation for longer than `cargo test` does, or replays one seed.

use std::fmt::Debug;
use std::time::{Duration, Instant};

use clap::Parser;
use retcd_sim::{Coverage, CrashPoints, HealingCrashPoints};

/// Simulates clusters, one for each seed, and prints what happened to them.
#[derive(Parser)]
struct SimOptions {
    /// The first seed
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Go on with further seeds for this long
    #[arg(long, default_value_t = 0)]
    minutes: u64,
    /// Instead, cut the power at each change that a member makes to its disk in a few short lives
    #[arg(long, conflicts_with_all = ["seed", "minutes"])]
    crash_points: bool,
}

fn main() {
    let options = SimOptions::parse();
    if options.crash_points {
        for points in CrashPoints::ALL {
            cut_at_each(points, points.run_uncut().changes, |change| _ = points.cut_at(change));
        }
        for points in HealingCrashPoints::ALL {
            cut_at_each(points, points.run_uncut().changes, |change| points.cut_at(change));
        }
    } else {
        simulate(options.seed, Duration::from_secs(60 * options.minutes));
    }
}

fn cut_at_each(points: impl Debug + Copy + Send + Sync + 'static, changes: u64, cut_at: impl Fn(u64)) {
    for change in 0..changes {
        std::panic::set_hook(Box::new(move |panic| {
            eprintln!("{points:?} fails at change {change}: {panic}")
        }));
        cut_at(change);
    }
    println!("{points:?} recovers from a cut at each of {changes} changes");
}

fn simulate(first: u64, duration: Duration) {
    let start = Instant::now();
    let mut coverage = Coverage::default();
    for seed in first.. {
        // A panic aborts a release build, so nothing afterwards could name the seed.
        std::panic::set_hook(Box::new(move |panic| eprintln!("--seed {seed} fails: {panic}")));
        coverage.merge(&retcd_sim::run(seed).coverage);
        if start.elapsed() >= duration {
            println!("{coverage}\nseeds {first} to {seed} pass");
            break;
        }
    }
}
