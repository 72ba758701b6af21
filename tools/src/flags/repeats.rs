//! Flags that are given more than once. clap, like etcd's tools, would keep the last value without a word.

use std::collections::BTreeMap;
use std::ffi::OsString;

use clap::parser::ValueSource;
use clap::{Arg, ArgAction, Command, Parser};

use crate::failure::warn;
use crate::{Exit, Result};

/// These change neither what a command acts on nor what it does, and wrappers set them for their callers
/// to override.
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

/// All that the command line says of one flag.
#[derive(Default)]
struct Given {
    takes_list: bool,
    values: Vec<OsString>,
}

/// Refuses a flag that takes one value, and is given different ones. The message shows none of them, as
/// they may be passwords.
pub(super) fn check<T: Parser>(args: &[OsString]) -> Result {
    for (name, given) in given_flags::<T>(args) {
        let is_ambiguous = !given.takes_list && given.values.iter().any(|value| *value != given.values[0]);
        if !is_ambiguous {
            continue;
        }
        if !OVERRIDABLE.contains(&name.as_str()) {
            return Err(Exit::BadArguments.because(format_args!(
                "--{name} is given more than once, with different values; give it once"
            )));
        }
        warn(format_args!("Warning: --{name} is given more than once; the last one counts"));
    }
    Ok(())
}

/// The values of a global list, from before and after the command's name. clap keeps only the later ones.
pub(crate) fn all_values<T: Parser>(args: &[OsString], name: &str) -> Vec<String> {
    let given = given_flags::<T>(args).remove(name).unwrap_or_default();
    given.values.iter().map(|value| value.to_string_lossy().into_owned()).collect()
}

/// `args` must have been parsed as `T` already, and so parse here too.
fn given_flags<T: Parser>(args: &[OsString]) -> BTreeMap<String, Given> {
    let original = with_own_globals(super::command::<T>(), &[]);
    let matches = keeping_every_value(original.clone()).try_get_matches_from(args);
    let mut flags = BTreeMap::<_, Given>::new();
    let mut level = matches.as_ref().ok().map(|matches| (&original, matches));
    while let Some((command, matches)) = level {
        for flag in command.get_arguments().filter(|flag| takes_value(flag)) {
            let id = flag.get_id().as_str();
            if matches.value_source(id) == Some(ValueSource::CommandLine) {
                let given = flags.entry(flag.get_long().unwrap_or(id).to_owned()).or_default();
                given.takes_list = matches!(flag.get_action(), ArgAction::Append);
                given.values.extend(matches.get_raw(id).into_iter().flatten().map(OsString::from));
            }
        }
        level =
            matches.subcommand().and_then(|(name, matches)| Some((command.find_subcommand(name)?, matches)));
    }
    flags
}

fn takes_value(arg: &Arg) -> bool {
    !arg.is_positional() && matches!(arg.get_action(), ArgAction::Set | ArgAction::Append)
}

/// Gives each command its own copy of the global flags, so that no level's values replace another's.
fn with_own_globals(mut command: Command, inherited: &[Arg]) -> Command {
    for global in inherited {
        if command.get_arguments().all(|own| own.get_id() != global.get_id()) {
            command = command.arg(global.clone());
        }
    }
    let globals = Vec::from_iter(command.get_arguments().filter(|arg| arg.is_global_set()).cloned());
    command.mut_args(|arg| arg.global(false)).mut_subcommands(|below| with_own_globals(below, &globals))
}

fn keeping_every_value(command: Command) -> Command {
    let keep = |arg: Arg| if takes_value(&arg) { arg.action(ArgAction::Append) } else { arg };
    command.mut_args(keep).mut_subcommands(keeping_every_value)
}
