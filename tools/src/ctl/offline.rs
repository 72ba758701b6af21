//! The commands that etcdctl 3.5 ran on files: `snapshot status`, `snapshot restore` and `defrag --data-dir`.
//! They are forwarded to retcdutl, with a warning that they are deprecated.

use std::ffi::OsString;

use clap::CommandFactory;

use super::snapshot::Snapshot;
use super::{CtlCli, CtlCommand};
use crate::failure::warn;
use crate::{Result, utl};

/// The command line for retcdutl, or `None` if the command is not one that is forwarded.
pub(super) fn utl_args(command: &CtlCommand, write_out: &str) -> Option<Vec<OsString>> {
    let (name, rest): (&[&str], _) = match command {
        CtlCommand::Snapshot(Snapshot::Status(given)) => {
            (&["snapshot", "status"], without_connection_flags(&given.args))
        }
        CtlCommand::Snapshot(Snapshot::Restore(given)) => {
            (&["snapshot", "restore"], without_connection_flags(&given.args))
        }
        CtlCommand::Defrag(defrag) => {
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

/// Removes retcdctl's global flags, except `--write-out`. Scripts pass them to every command, and retcdutl
/// does not know them.
fn without_connection_flags(args: &[OsString]) -> Vec<OsString> {
    let ctl = CtlCli::command();
    let mut args = args.iter();
    let mut kept = Vec::new();
    while let Some(arg) = args.next() {
        let text = if arg == "-d" { "--discovery-srv".into() } else { arg.to_string_lossy() };
        let name = text
            .strip_prefix("--")
            .and_then(|flag| flag.split('=').next())
            .filter(|name| *name != "write-out");
        match ctl.get_arguments().find(|flag| name.is_some() && flag.get_long() == name) {
            Some(flag) => {
                let value_follows = flag.get_action().takes_values() && !text.contains('=');
                if value_follows {
                    args.next();
                }
            }
            None => kept.push(arg.clone()),
        }
    }
    kept
}
