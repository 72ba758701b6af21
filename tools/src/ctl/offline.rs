//! The commands that etcdctl 3.5 ran on files. They are retcdutl's.

use std::ffi::OsString;

use clap::{Args, CommandFactory};

use super::snapshot::Snapshot;
use super::{Cli, Command};
use crate::failure::warn;
use crate::{Result, utl};

#[derive(Args)]
#[command(disable_help_flag = true)]
pub(super) struct Forwarded {
    /// As for retcdutl
    #[arg(allow_hyphen_values = true)]
    args: Vec<OsString>,
}

/// What retcdutl would be given, if the command is one of these.
pub(super) fn utl_args(command: &Command, write_out: &str) -> Option<Vec<OsString>> {
    let (name, rest): (&[&str], _) = match command {
        Command::Snapshot(Snapshot::Status(given)) => {
            (&["snapshot", "status"], without_connection_flags(&given.args))
        }
        Command::Snapshot(Snapshot::Restore(given)) => {
            (&["snapshot", "restore"], without_connection_flags(&given.args))
        }
        Command::Defrag(defrag) => {
            (&["defrag", "--data-dir"], vec![defrag.data_dir.clone().filter(|dir| !dir.is_empty())?])
        }
        _ => return None,
    };
    // The default is left out, or a format among the forwarded arguments would count as a second one.
    let format: &[&str] = if write_out == "simple" { &[] } else { &["--write-out", write_out] };
    let start = ["retcdutl"].iter().chain(format).chain(name).copied();
    Some(start.map(Into::into).chain(rest).collect())
}

pub(super) fn run(args: Vec<OsString>) -> Result {
    warn("Deprecated: this works on files and asks no member. Use retcdutl for it; etcdctl 3.6 dropped it.");
    utl::run(args)
}

/// Scripts give them to every command, out of habit.
fn without_connection_flags(args: &[OsString]) -> Vec<OsString> {
    let (ctl, mut args, mut kept) = (Cli::command(), args.iter(), Vec::new());
    while let Some(arg) = args.next() {
        let text = if arg == "-d" { "--discovery-srv".into() } else { arg.to_string_lossy() };
        let name = text
            .strip_prefix("--")
            .and_then(|flag| flag.split('=').next())
            .filter(|name| *name != "write-out");
        match ctl.get_arguments().find(|flag| name.is_some() && flag.get_long() == name) {
            Some(flag) if flag.get_action().takes_values() && !text.contains('=') => _ = args.next(),
            Some(_) => {}
            None => kept.push(arg.clone()),
        }
    }
    kept
}
