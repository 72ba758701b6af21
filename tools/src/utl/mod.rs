//! `retcdutl`, whose commands work on a member's files or on a backup, and need no running cluster. It has
//! etcdutl's commands, and adds others that inspect, check and repair. This module parses the command line
//! and runs the command.

// What the commands share.
mod files;
mod in_place;
mod input;
mod kubernetes;
mod new_dir;
mod output;
mod progress;

mod advice;
mod bolt;
mod check;
mod defrag;
mod diff;
mod du;
mod dump;
mod hashkv;
mod keys;
mod migrate;
mod report;
mod rewrite;
mod snapshot;

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand};
use retcd_config::parse_duration;
use retcd_formats::EtcdVersion;

use self::output::{Output, ReportFormat};
use crate::value::Record;
use crate::{Result, flags};

/// Works on the files of an etcd or retcd member.
#[derive(Parser)]
#[command(name = "retcdutl", version)]
struct UtlCli {
    #[command(subcommand)]
    command: UtlCommand,
    #[command(flatten)]
    globals: Globals,
}

#[derive(Args)]
struct Globals {
    /// simple or json; for `snapshot status` and `hashkv`, also table or fields
    #[arg(short, long, global = true, default_value = "simple", value_name = "FORMAT")]
    write_out: String,
    /// Where the write-ahead log is, if not in the data dir
    #[arg(long, global = true, value_name = "DIR", value_parser = any_path)]
    wal_dir: Option<PathBuf>,
    /// How long `defrag` and `migrate` wait for a member's locks; 0 is forever. No other command takes one
    #[arg(long, global = true, default_value = "10s", value_parser = parse_duration, value_name = "TIME")]
    timeout: Duration,
}

#[derive(Subcommand)]
enum UtlCommand {
    #[command(subcommand)]
    Snapshot(snapshot::Snapshot),
    Defrag(defrag::Defrag),
    Hashkv(hashkv::HashKv),
    Migrate(migrate::Migrate),
    /// Prints this program's version, and that of the etcdutl it stands in for
    #[command(arg = retcd_config::surplus_operands())]
    Version,
    Check(check::FileCheck),
    Repair(rewrite::Repair),
    Edit(rewrite::Edit),
    Clone(rewrite::CloneCommand),
    Report(report::HtmlReport),
    Get(keys::Get),
    History(keys::History),
    Export(keys::Export),
    Diff(diff::Diff),
    Du(du::Du),
    #[command(subcommand)]
    Dump(dump::Dump),
    #[command(subcommand)]
    Bolt(bolt::Bolt),
    Completion(crate::completion::Completion),
}

/// Runs `retcdutl`. `args` begins with the program's name.
pub fn run(args: Vec<OsString>) -> Result {
    crate::signals::ignore_harmless()?;
    let UtlCli { command, mut globals } = flags::parse(&args)?;
    globals.wal_dir.take_if(|dir| dir.as_os_str().is_empty());
    let mut output = Output::new(ReportFormat::parse(&globals.write_out)?);
    let globals = &globals;
    let out = &mut output;
    let outcome = match command {
        UtlCommand::Snapshot(command) => command.run(globals, out),
        UtlCommand::Defrag(command) => command.run(globals, out),
        UtlCommand::Hashkv(command) => command.run(globals, out),
        UtlCommand::Migrate(command) => command.run(globals, out),
        UtlCommand::Version => version(out),
        UtlCommand::Check(command) => command.run(globals, out),
        UtlCommand::Repair(command) => command.run(globals, out),
        UtlCommand::Edit(command) => command.run(globals, out),
        UtlCommand::Clone(command) => command.run(globals, out),
        UtlCommand::Report(command) => command.run(globals, out),
        UtlCommand::Get(command) => command.run(globals, out),
        UtlCommand::History(command) => command.run(globals, out),
        UtlCommand::Export(command) => command.run(globals, out),
        UtlCommand::Diff(command) => command.run(globals, out),
        UtlCommand::Du(command) => command.run(globals, out),
        UtlCommand::Bolt(command) => command.run(globals, out),
        UtlCommand::Dump(command) => command.run(globals, out),
        UtlCommand::Completion(command) => {
            out.line(String::from_utf8_lossy(&command.script::<UtlCli>(args[0].as_ref())?))
        }
    };
    let flushed = output.flush();
    outcome.and(flushed)
}

/// Accepts an empty path too. Scripts pass an unset variable as an empty flag, which etcdutl treats as not
/// given.
fn any_path(text: &str) -> Result<PathBuf, std::convert::Infallible> {
    Ok(text.into())
}

fn version(out: &mut Output) -> Result {
    let api = EtcdVersion::NEWEST;
    let own = env!("CARGO_PKG_VERSION");
    if out.is_json() {
        let versions = Record::default().with("etcdutl", api.announced()).with("api", api.to_string());
        return out.record(versions.with("retcdutl", own));
    }
    out.line(format_args!(
        "etcdutl version: {}\nAPI version: {api}\nretcdutl version: {own}",
        api.announced()
    ))
}
