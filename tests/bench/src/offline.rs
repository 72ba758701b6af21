//! `retcdutl` beside `etcdutl`, on the same million keys.

use std::fs;
use std::io::{self, Error};
use std::path::Path;
use std::time::{Duration, Instant};

use retcd_testkit::{Member, Profile, command, peer, program_in};

use crate::load::Load;
use crate::rows::puts;

const KEYS: usize = 1_000_000;

/// Each with its arguments, which a path follows.
pub const COMMANDS: [(&str, &[&str]); 3] =
    [("status", &["snapshot", "status"]), ("hashkv", &["hashkv"]), ("defrag", &["defrag", "--data-dir"])];

/// The lines of a table. Both tools may use every core.
pub fn compare(is_wanted: impl Fn(&str) -> bool, runs: u64, dir: &Path) -> io::Result<Vec<String>> {
    if !COMMANDS.iter().any(|(name, _)| is_wanted(name)) {
        return Ok(Vec::new());
    }
    let (data_dir, backup, db) = (dir.join("data"), dir.join("backup.db"), dir.join("db"));
    let mut member = Member::on(&data_dir);
    member.start(&program_in(Profile::Release, "retcd"), &[]);
    Load::connect(&[member.client_address()], puts(KEYS), 10, 100)?.run_each_once()?;
    time(&peer("3.7", "etcdctl"), &["--endpoints", &member.client_url(), "snapshot", "save"], &backup)?;
    member.stop();
    fs::copy(member.db(), &db)?;

    let tools = [peer("3.7", "etcdutl"), program_in(Profile::Release, "retcdutl")];
    let mut table = vec!["\n| Row | etcdutl, s | retcdutl, s | Ratio |\n|---|---:|---:|---:|".to_owned()];
    for (name, args) in COMMANDS.into_iter().filter(|(name, _)| is_wanted(name)) {
        let (mut times, mut answers) = ([Vec::new(), Vec::new()], Vec::new());
        for _ in 0..runs {
            for (tool, times) in tools.iter().zip(&mut times) {
                // etcdutl's hashkv writes to its input, too.
                fs::copy(&db, member.db()).and_then(|_| fs::File::open(member.db())?.sync_all())?;
                let path = match name {
                    "status" => backup.clone(),
                    "hashkv" => member.db(),
                    _ => data_dir.clone(),
                };
                let (elapsed, answer) = time(tool, args, &path)?;
                times.push(elapsed);
                answers.push(answer);
            }
        }
        if answers.iter().any(|answer| *answer != answers[0]) {
            return Err(Error::other(format!("the tools disagree on {name}: {answers:?}")));
        }
        let [theirs, ours] = times.map(|mut times| {
            times.sort_unstable();
            times[times.len() / 2].as_secs_f64()
        });
        table.push(format!("| {name} | {theirs:.2} | {ours:.2} | {:.1} |", theirs / ours));
    }
    Ok(table)
}

/// Also returns what it printed.
fn time(tool: &Path, args: &[&str], path: &Path) -> io::Result<(Duration, String)> {
    let start = Instant::now();
    let output = command(tool).args(args).arg(path).output()?;
    match output.status.success() {
        true => Ok((start.elapsed(), String::from_utf8_lossy(&output.stdout).into_owned())),
        false => {
            Err(Error::other(format!("{}: {}", tool.display(), String::from_utf8_lossy(&output.stderr))))
        }
    }
}
