//! Detects flags that are given more than once. clap, like etcd's tools, would silently keep the last value.

use std::collections::BTreeSet;
use std::ffi::OsString;

use clap::{Arg, ArgAction, Command};

use crate::failure::warn;
use crate::{Exit, Result};

/// The flags that may be repeated, with only a warning. They change neither what a command acts on nor what
/// it does, and wrappers set them for their callers to override.
const OVERRIDABLE: [&str; 8] = [
    "write-out",
    "hex",
    "debug",
    "timeout",
    "dial-timeout",
    "command-timeout",
    "keepalive-time",
    "keepalive-timeout",
];

/// Refuses a flag that takes one value, and is given different ones. The message shows none of them, as
/// they may be passwords. `root` must have parsed `args` already, with the command's names in front.
pub(super) fn check(mut root: Command, args: &[OsString]) -> Result {
    let Ok(matches) = keeping_every_value(root.clone()).try_get_matches_from(args) else { return Ok(()) };
    // This hands the global flags down to each command.
    root.build();
    let mut command = &root;
    let mut matches = &matches;
    while let Some((name, below)) = matches.subcommand() {
        command = command.find_subcommand(name).expect("clap has matched it");
        matches = below;
    }
    for flag in command.get_arguments().filter(|flag| takes_one_value(flag)) {
        let values = BTreeSet::from_iter(matches.get_raw(flag.get_id().as_str()).into_iter().flatten());
        if values.len() <= 1 {
            continue;
        }
        let name = flag.get_long().unwrap_or_default();
        if !OVERRIDABLE.contains(&name) {
            return Err(Exit::BadArguments.because(format_args!(
                "--{name} is given more than once, with different values; give it once"
            )));
        }
        warn(format_args!("Warning: --{name} is given more than once; the last one counts"));
    }
    Ok(())
}

fn takes_one_value(arg: &Arg) -> bool {
    !arg.is_positional() && matches!(arg.get_action(), ArgAction::Set)
}

fn keeping_every_value(command: Command) -> Command {
    let keep = |arg: Arg| if takes_one_value(&arg) { arg.action(ArgAction::Append) } else { arg };
    command.mut_args(keep).mut_subcommands(keeping_every_value)
}
