//! Measures what needs no server: `retcdutl` against `etcdutl` on the same million keys, and `bolt` against
//! Go's bbolt.

use std::io::{self, Error};
use std::path::Path;
use std::time::{Duration, Instant};

use retcd_interop::bbolt::{Library, WORKLOADS};
use retcd_testkit::{Profile, command, peer, program_in};

use crate::process;
use crate::report::{BenchReport, Sample};
use crate::rows::{EMPTY, MILLION};
use crate::servers::{Setup, Site, copy_durably};

/// The name of each row, and the tool's arguments. A path is added after them.
pub const COMMANDS: [(&str, &[&str]); 3] =
    [("status", &["snapshot", "status"]), ("hashkv", &["hashkv"]), ("defrag", &["defrag", "--data-dir"])];

/// Both tools may use both cores.
pub fn compare_tools(
    site: &mut Site,
    rival_tool: &Path,
    commands: &[(&str, &[&str])],
    runs: u64,
    report: &mut BenchReport,
) -> io::Result<()> {
    let mut servers =
        site.start(&program_in(Profile::Release, "retcd"), Setup { stock: Some(MILLION), ..EMPTY })?;
    let member = &mut servers.members[0];
    let dir = site.scratch()?;
    let backup = dir.path().join("backup.db");
    let db = dir.path().join("db");
    process::pin(&site.cores.both())?;
    time(&peer("3.7", "etcdctl"), &["--endpoints", &member.client_url(), "snapshot", "save"], &backup)?;
    member.stop();
    copy_durably(&member.db(), &db)?;

    let tools = [rival_tool.to_owned(), program_in(Profile::Release, "retcdutl")];
    for &(name, args) in commands {
        let mut samples = [Vec::new(), Vec::new()];
        let mut answers = Vec::new();
        for _ in 0..runs {
            for (tool, samples) in tools.iter().zip(&mut samples) {
                // etcdutl's hashkv writes to its input, too.
                copy_durably(&db, &member.db())?;
                let path = match name {
                    "status" => backup.clone(),
                    "hashkv" => member.db(),
                    _ => member.data_dir().to_owned(),
                };
                let (elapsed, answer) = time(tool, args, &path)?;
                samples.push(vec![Sample::Cost("offline, s".into(), elapsed.as_secs_f64())]);
                answers.push(answer);
            }
        }
        if answers.iter().any(|answer| *answer != answers[0]) {
            return Err(Error::other(format!("the tools disagree on {name}: {answers:?}")));
        }
        report.add(name, &samples);
    }
    Ok(())
}

pub fn compare_bolt(site: &Site, runs: u64, report: &mut BenchReport) -> io::Result<()> {
    process::pin(&site.cores.both())?;
    let mut samples = [Vec::new(), Vec::new()];
    for _ in 0..runs {
        for (library, samples) in [Library::Go, Library::Rust].into_iter().zip(&mut samples) {
            let nanos = library.time(site.scratch()?.path(), site.scaled(MILLION.keys));
            let sample = |(workload, nanos)| Sample::Cost(format!("{workload}, ns a key"), nanos);
            samples.push(WORKLOADS.into_iter().zip(nanos).map(sample).collect());
        }
    }
    report.add("bolt", &samples);
    Ok(())
}

/// Runs a tool, and returns how long it took and what it printed.
fn time(tool: &Path, args: &[&str], path: &Path) -> io::Result<(Duration, String)> {
    let start = Instant::now();
    let output = command(tool).args(args).arg(path).output()?;
    if !output.status.success() {
        return Err(Error::other(format!("{}: {}", tool.display(), String::from_utf8_lossy(&output.stderr))));
    }
    Ok((start.elapsed(), String::from_utf8_lossy(&output.stdout).into_owned()))
}
