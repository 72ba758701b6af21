//! Keeps three members under traffic like Kubernetes', and fails if their memory, descriptors or files grow.
//!
//! ```sh
//! cargo run -p retcd-interop --example soak -- 30
//! ```

use std::fs;
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use retcd_interop::Controllers;
use retcd_testkit::{Member, Profile, program_in};

const GAUGES: [&str; 4] = ["heap, KiB", "descriptors", "db, KiB", "log files"];
/// How far a gauge's peak in the last third may lie above that in the second. In the first, caches fill.
const GROWTH_PERCENT_MAX: u64 = 15;
/// Growth by this much is always allowed, because 15% of a small count is less than one step.
const SLACK: u64 = 4;

fn main() -> ExitCode {
    let Some(minutes @ 3..) = std::env::args().nth(1).and_then(|text| text.parse::<u64>().ok()) else {
        eprintln!("give the number of minutes, 3 or more");
        return ExitCode::FAILURE;
    };
    let mut members = Member::cluster(3);
    let retcd = program_in(Profile::Release, "retcd");
    for member in &mut members {
        member.spawn(&retcd, &[]);
    }
    for member in &mut members {
        member.wait_ready();
    }
    let urls = Vec::from_iter(members.iter().map(Member::client_url));
    let mut peaks = [[0; GAUGES.len()]; 3];
    let revision = Controllers::run(&urls, &mut fastrand::Rng::with_seed(0), |controllers| {
        for third in &mut peaks {
            for _ in 0..minutes * 4 {
                std::thread::sleep(Duration::from_secs(5));
                controllers.wait_for_writes(1);
                for gauges in members.iter().map(gauges) {
                    for (peak, gauge) in third.iter_mut().zip(gauges) {
                        *peak = gauge.max(*peak);
                    }
                }
            }
        }
    });
    println!("{revision} revisions. The peaks of each third:");
    let mut is_flat = true;
    for (at, name) in GAUGES.iter().enumerate() {
        let [first, second, last] = peaks.map(|third| third[at]);
        println!("{name:>12} {first:>8} {second:>8} {last:>8}");
        is_flat &= last <= second + second * GROWTH_PERCENT_MAX / 100 + SLACK;
    }
    if is_flat { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn gauges(member: &Member) -> [u64; GAUGES.len()] {
    let process = Path::new("/proc").join(member.pid().to_string());
    let status = fs::read_to_string(process.join("status")).unwrap();
    let heap = status
        .lines()
        .find_map(|line| line.strip_prefix("RssAnon:")?.strip_suffix("kB")?.trim().parse().ok());
    let count = |dir: &Path| fs::read_dir(dir).unwrap().count() as u64;
    [
        heap.unwrap(),
        count(&process.join("fd")),
        member.db().metadata().unwrap().len() >> 10,
        count(&member.data_dir().join("member/wal")),
    ]
}
