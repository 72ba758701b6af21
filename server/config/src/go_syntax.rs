//! Go's syntax for the command lines that clap reads.

use clap::builder::BoolishValueParser;
use clap::{Arg, ArgAction, Command};

/// A switch may be written `--name=false`, and a flag's value may begin with a dash.
pub fn in_go_syntax(command: Command) -> Command {
    command.mut_subcommands(in_go_syntax).mut_args(|arg| match arg.get_action() {
        ArgAction::SetTrue if arg.get_default_values().is_empty() => {
            switch(arg.default_value("false").hide_default_value(true))
        }
        ArgAction::SetTrue => switch(arg),
        _ if arg.is_positional() => arg,
        _ => arg.allow_hyphen_values(true),
    })
}

fn switch(arg: Arg) -> Arg {
    arg.action(ArgAction::Set)
        .value_parser(BoolishValueParser::new())
        .value_name("BOOL")
        .num_args(0..=1)
        .require_equals(true)
        .default_missing_value("true")
        .hide_possible_values(true)
}
