//! Measures retcd beside real etcd 3.7. Internal to retcd; `docs/performance.md` has the method.
//!
//! ```sh
//! cargo run --release -p retcd-bench -- --runs 1 put get
//! ```

mod cpu;
mod h2;
mod hpack;
mod load;
mod offline;
mod report;
mod rows;

use std::io::{self, Error};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;
use clap::builder::PossibleValuesParser;
use retcd_testkit::{Member, Profile, peer, program_in, project_root};

use crate::cpu::Cores;
use crate::load::Load;
use crate::report::Sample;
use crate::rows::{ROWS, Row};

const WARM_UP: Duration = Duration::from_secs(1);

/// Runs etcd 3.7 and retcd in turn on one core, under the same load from another, and prints ratios.
#[derive(Parser)]
struct Options {
    /// The rows to measure; all, if none is named
    #[arg(value_parser = PossibleValuesParser::new(ROWS.iter().map(|row| row.name).chain(offline::COMMANDS.map(|(name, _)| name))))]
    rows: Vec<String>,
    /// Runs of each server for each row; the median is shown
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u64).range(1..100))]
    runs: u64,
    /// The length of a run
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u64).range(1..3600))]
    seconds: u64,
    /// Where to make the data dirs, and so which disk is measured [default: target]
    #[arg(long)]
    dir: Option<PathBuf>,
}

impl Options {
    /// Not in the system's temporary folder, where fsync is often free.
    fn scratch(&self) -> io::Result<tempfile::TempDir> {
        tempfile::tempdir_in(self.dir.clone().unwrap_or_else(|| project_root().join("target")))
    }
}

fn main() -> ExitCode {
    let Err(cause) = compare(&Options::parse()) else { return ExitCode::SUCCESS };
    eprintln!("Error: {cause}");
    ExitCode::FAILURE
}

fn compare(options: &Options) -> io::Result<()> {
    if cfg!(debug_assertions) {
        return Err(Error::other("an unoptimised load would measure itself; give cargo --release"));
    }
    let cores = Cores::choose()?;
    let servers = [("etcd", peer("3.7", "etcd")), ("retcd", program_in(Profile::Release, "retcd"))];
    let mut table = vec![report::HEADING.to_owned()];
    let is_wanted = |row: &str| options.rows.is_empty() || options.rows.iter().any(|name| name == row);
    // First, while this thread may still use every core.
    let offline = offline::compare(is_wanted, options.runs, options.scratch()?.path())?;
    for row in ROWS.iter().filter(|row| is_wanted(row.name)) {
        let mut samples = [Vec::new(), Vec::new()];
        // In turn, so that a change in the machine's mood meets both.
        for _ in 0..options.runs {
            for ((name, program), samples) in servers.iter().zip(&mut samples) {
                let sample = measure(row, program, cores, options)
                    .map_err(|cause| Error::other(format!("{} on {name}: {cause}", row.name)))?;
                eprintln!("{:>16} {name:>5}: {sample}", row.name);
                samples.push(sample);
            }
        }
        let [etcd, retcd] = samples.map(Sample::median);
        table.push(report::line(row, &etcd, &retcd));
    }
    table.extend(offline);
    println!("{}", table.join("\n"));
    Ok(())
}

fn measure(row: &Row, program: &Path, cores: Cores, options: &Options) -> io::Result<Sample> {
    let dir = options.scratch()?;
    let mut members = Member::cluster(row.members);
    // A child inherits the core of the thread that starts it.
    cpu::pin(cores.server)?;
    for member in &mut members {
        member.spawn(program, &[&format!("--data-dir={}", dir.path().join(member.name()).display())]);
    }
    cpu::pin(cores.load)?;
    members.iter_mut().for_each(Member::wait_ready);
    let addresses: Vec<_> = members.iter().map(Member::client_address).collect();
    let used_by_servers =
        || members.iter().map(|member| cpu::used_by(member.pid())).sum::<io::Result<Duration>>();

    if let Some(prepare) = row.prepare {
        Load::connect(&addresses, prepare(), 10, 100)?.run_each_once()?;
    }
    let mut load = Load::connect(&addresses, (row.calls)(), row.connections, row.in_flight)?;
    load.run_for(WARM_UP)?;
    let (server_before, load_before) = (used_by_servers()?, cpu::used_by(std::process::id())?);
    let (elapsed, latencies) = load.run_for(Duration::from_secs(options.seconds))?;
    let (server_cpu, load_cpu) = (used_by_servers()?, cpu::used_by(std::process::id())?);
    Sample::new(elapsed, latencies, server_cpu - server_before, load_cpu - load_before)
}
