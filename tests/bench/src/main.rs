//! Measures retcd beside real etcd 3.7. Internal to retcd; `docs/performance.md` has the method.
//!
//! ```sh
//! cargo run --release -p retcd-bench -- --runs 1 put get
//! ```

mod backlogs;
mod ceilings;
mod chart;
mod client;
mod disruptions;
mod healing;
mod keys;
mod large_writes;
mod null;
mod offline;
mod outsiders;
mod process;
mod report;
mod rows;
mod servers;
mod trial;
mod workloads;

use std::io::{self, Error};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::builder::PossibleValuesParser;
use clap::{Parser, value_parser};
use retcd_testkit::{Profile, peer, program_in, project_root};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::report::BenchReport;
use crate::rows::Row;
use crate::servers::Site;
use crate::trial::Trial;

/// This is retcd's allocator, so that the server that does nothing is a fair ceiling.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Runs etcd 3.7 and retcd in turn on one core, under the same load from another, and prints ratios.
#[derive(Parser)]
struct Options {
    /// The rows to measure; if none is named, all but 20-ranges-1m, heal-1g, and those of ten million keys
    /// and of pods
    #[arg(value_parser = row_names())]
    rows: Vec<String>,
    /// Runs of each server for each row; the median is shown
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u64).range(1..100))]
    runs: u64,
    /// The length of a run
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u64).range(1..3600))]
    seconds: u64,
    /// Divides every count of keys and watchers, for a quick check that all rows work
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u64).range(1..=100))]
    shrink: u64,
    /// Where to make the data dirs, and so which disk is measured [default: target]
    #[arg(long)]
    dir: Option<PathBuf>,
    /// Also draw the ratios, as SVG
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
    /// Measure against the retcd and retcdutl in this folder, in place of etcd, to see what a change costs
    #[arg(long, value_name = "DIR")]
    baseline: Option<PathBuf>,
}

/// The programs that ours are measured against.
struct Rival {
    name: &'static str,
    server: PathBuf,
    offline_tool: PathBuf,
}

impl Options {
    fn wants(&self, row: &str) -> bool {
        self.rows.is_empty() || self.names(row)
    }

    fn names(&self, row: &str) -> bool {
        // The open loop takes its rate from the puts.
        self.rows.iter().any(|name| name == row || (name == "open-loop" && row == "put"))
    }

    fn time(&self) -> Duration {
        Duration::from_secs(self.seconds)
    }

    fn rival(&self) -> Rival {
        match &self.baseline {
            Some(dir) => {
                Rival { name: "baseline", server: dir.join("retcd"), offline_tool: dir.join("retcdutl") }
            }
            None => Rival { name: "etcd", server: peer("3.7", "etcd"), offline_tool: peer("3.7", "etcdutl") },
        }
    }
}

fn row_names() -> PossibleValuesParser {
    let others = offline::COMMANDS.map(|(name, _)| name).into_iter().chain(["bolt", "ceilings"]);
    PossibleValuesParser::new(rows::all().into_iter().map(|row| &*row.name.leak()).chain(others))
}

fn main() -> ExitCode {
    let outcome = match std::env::var(null::URL_VARIABLE) {
        Ok(url) => null::serve(&url),
        Err(_) => run(&Options::parse()),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(cause) => {
            eprintln!("Error: {cause}");
            ExitCode::FAILURE
        }
    }
}

fn run(options: &Options) -> io::Result<()> {
    let rival = options.rival();
    let mut report = BenchReport::against(rival.name);
    let outcome = compare(options, &rival, &mut report);
    // The rows that were measured before a failure are printed too.
    print!("{report}");
    outcome?;
    if let Some(file) = &options.chart {
        std::fs::write(file, chart::draw(&report.ratios()))?;
    }
    Ok(())
}

fn compare(options: &Options, rival: &Rival, report: &mut BenchReport) -> io::Result<()> {
    // A shrunk run only shows that the rows work, and so any build will do.
    if cfg!(debug_assertions) && options.shrink == 1 {
        return Err(Error::other("an unoptimised load would measure itself; give cargo --release"));
    }
    // That row runs the library in this process, so it cannot run another build of it.
    if options.baseline.is_some() && options.names("bolt") {
        return Err(Error::other("the row bolt has no baseline; run it with each build's retcd-bench"));
    }
    if options.baseline.is_some() && options.names(healing::ROW) {
        return Err(Error::other(
            "the row heal-1g compares a heal with a join of etcd, and has no baseline; run it without --baseline",
        ));
    }
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
    // The system's temporary folder is avoided, because fsync often costs nothing there.
    let dir = options.dir.clone().unwrap_or_else(|| project_root().join("target"));
    let mut site = Site::new(&dir, options.shrink)?;
    let programs = [(rival.name, rival.server.clone()), ("retcd", program_in(Profile::Release, "retcd"))];

    let mut rows = rows::all();
    rows.retain(|row| if row.is_usual() { options.wants(&row.name) } else { options.names(&row.name) });
    for rows in rows.chunk_by(Row::shares_servers_with) {
        compare_servers(&programs, rows, &mut site, options, report)?;
    }
    if options.wants("ceilings") {
        ceilings::measure(&mut site, options.runs, options.time(), report)?;
    }
    let commands: Vec<_> = offline::COMMANDS.into_iter().filter(|(name, _)| options.wants(name)).collect();
    if !commands.is_empty() {
        offline::compare_tools(&mut site, &rival.offline_tool, &commands, options.runs, report)?;
    }
    if options.wants("bolt") && options.baseline.is_none() {
        offline::compare_bolt(&site, options.runs, report)?;
    }
    Ok(())
}

/// Measures rows that share a setup, one after another on the same servers.
fn compare_servers(
    programs: &[(&str, PathBuf); 2],
    rows: &[Row],
    site: &mut Site,
    options: &Options,
    report: &mut BenchReport,
) -> io::Result<()> {
    let etcd_puts_per_sec = report.rates_of("put").map(|[etcd, _]| etcd);
    let mut runs_by_row = vec![[Vec::new(), Vec::new()]; rows.len()];
    // The servers take turns, so that a change in the machine's speed affects both.
    for _ in 0..options.runs {
        for (side, (name, program)) in programs.iter().enumerate() {
            let servers = site.start(program, rows[0].setup)?;
            let trial = Trial { site, servers: &servers, time: options.time(), etcd_puts_per_sec };
            for (row, runs) in rows.iter().zip(&mut runs_by_row) {
                let samples = (row.measure)(&trial)
                    .map_err(|cause| Error::other(format!("{} on {name}: {cause}", row.name)))?;
                for sample in &samples {
                    eprintln!("{:>16} {name:>8}: {sample}", row.name);
                }
                runs[side].push(samples);
            }
            if *name == "retcd" && rows.iter().any(Row::rewrites_db) {
                servers.hand_over_to(&programs[0].1)?;
            }
        }
    }
    for (row, runs) in rows.iter().zip(&runs_by_row) {
        report.add(&row.name, runs);
    }
    Ok(())
}
