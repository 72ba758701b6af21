//! Makes clap read a command line as etcd's tools do: with Go's flag syntax, with flags before or after the
//! command's names, with environment variables, and with etcdctl's exit codes.

mod repeats;

use std::ffi::OsString;

use clap::error::{ContextKind, ErrorKind};
use clap::parser::ValueSource;
use clap::{ArgMatches, Command, Parser};
use retcd_config::{commands_first, in_go_syntax, surplus_warnings};

use crate::failure::warn;
use crate::{Exit, Result};

/// Parses a command line. `args` begins with the program's name.
pub(crate) fn parse<T: Parser>(args: &[OsString]) -> Result<T> {
    let args = CommandLine::new(&command::<T>(), args).args;
    let matches = matches::<T>(&args, |_| Exit::Error)?;
    repeats::check(command::<T>(), &args)?;
    for warning in surplus_warnings(&matches) {
        warn(warning);
    }
    T::from_arg_matches(&matches).map_err(|cause| Exit::Error.because(cause))
}

/// Like [`parse`], but if `reads_variables` holds for the command, each global flag can also come from a
/// variable whose name begins with `prefix`. Giving both is an error. The variables in `others` are read
/// elsewhere, so they cause no warning here.
pub(crate) fn parse_with_variables<T: Parser>(
    args: &[OsString],
    prefix: &str,
    others: &[&str],
    reads_variables: fn(&T) -> bool,
) -> Result<T> {
    let root = command::<T>();
    let CommandLine { path, mut args } = CommandLine::new(&root, args);
    let given = matches::<T>(&args, etcdctl_exit)?;
    if T::from_arg_matches(&given).is_ok_and(|parsed| !reads_variables(&parsed)) {
        return parse(&args);
    }
    let given = innermost(&given);
    let flags = path.iter().flat_map(|command| command.get_arguments());
    let inherited = Vec::from_iter(flags.filter(|flag| flag.is_global_set()));
    for (variable, value) in std::env::vars_os().filter(|(_, value)| !value.is_empty()) {
        let variable = variable.to_string_lossy();
        let Some(name) = variable.strip_prefix(prefix).filter(|_| !others.contains(&&*variable)) else {
            continue;
        };
        let is_upper_case = !name.contains(char::is_lowercase);
        let name = name.to_ascii_lowercase().replace('_', "-");
        match inherited.iter().find(|flag| is_upper_case && flag.get_long() == Some(&name)) {
            None => warn(format_args!("Warning: unrecognized environment variable {variable}")),
            Some(flag) if given.value_source(flag.get_id().as_str()) == Some(ValueSource::CommandLine) => {
                return Err(Exit::Error.because(format_args!(
                    "conflicting environment variable {variable} is shadowed by the flag --{name}; remove one of them"
                )));
            }
            Some(_) => args.insert(1, [format!("--{name}=").into(), value].into_iter().collect()),
        }
    }
    parse(&args)
}

/// A command line with the command's names in front, so that all its flags belong to the innermost one.
struct CommandLine<'a> {
    path: Vec<&'a Command>,
    args: Vec<OsString>,
}

impl<'a> CommandLine<'a> {
    fn new(root: &'a Command, args: &[OsString]) -> CommandLine<'a> {
        let (program, rest) = args.split_at(args.len().min(1));
        let (path, rest) = commands_first(root, rest);
        CommandLine { path, args: [program, &rest].concat() }
    }
}

fn innermost(matches: &ArgMatches) -> &ArgMatches {
    matches.subcommand().map_or(matches, |(_, below)| innermost(below))
}

pub(crate) fn command<T: Parser>() -> Command {
    in_go_syntax(T::command()).infer_subcommands(true).args_override_self(true)
}

/// The exit code for a parse error. etcdctl has one for wrong arguments, and another for a wrong flag or
/// command.
fn etcdctl_exit(cause: &clap::Error) -> Exit {
    let is_about_an_argument =
        cause.get(ContextKind::InvalidArg).is_some_and(|arg| !arg.to_string().starts_with('-'));
    if is_about_an_argument || cause.kind() == ErrorKind::MissingRequiredArgument {
        Exit::BadArguments
    } else {
        Exit::Error
    }
}

/// Runs clap. If that asks for help or the version, this prints it and returns [`Exit::Early`].
fn matches<T: Parser>(args: &[OsString], exit_for: fn(&clap::Error) -> Exit) -> Result<ArgMatches> {
    command::<T>().try_get_matches_from(args).map_err(|cause| match cause.kind() {
        ErrorKind::DisplayHelp
        | ErrorKind::DisplayVersion
        | ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand => {
            let _ = cause.print();
            Exit::Early.because("help was shown")
        }
        _ => exit_for(&cause).because(cause.to_string().trim_start_matches("error: ").trim_end()),
    })
}
