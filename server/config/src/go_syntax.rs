//! Makes the command lines that clap reads (the tools and the server's subcommands) accept what etcd's Go
//! programs accept: values for switches, flags before the subcommand, shortened command names and Go's
//! integer literals.

use std::ffi::OsString;

use clap::builder::BoolishValueParser;
use clap::{Arg, ArgAction, ArgMatches, Command, value_parser};

const SURPLUS: &str = "surplus";

/// Changes a command and its subcommands so that a switch may be written `--name=false`, and the value of a
/// flag may begin with a dash.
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

/// A hidden argument that collects surplus operands, for a command that takes none and can safely ignore them
/// as etcd's does. Scripts produce them by quoting an unset variable, or by putting a value after a switch.
pub fn surplus_operands() -> Arg {
    Arg::new(SURPLUS).hide(true).action(ArgAction::Append).value_parser(value_parser!(OsString))
}

/// A warning for each word that [`surplus_operands`] has taken.
pub fn surplus_warnings(matches: &ArgMatches) -> Vec<String> {
    if let Some((_, below)) = matches.subcommand() {
        return surplus_warnings(below);
    }
    let words = matches.try_get_raw(SURPLUS).ok().flatten().into_iter().flatten();
    words.map(|word| format!("Warning: the argument {word:?} is ignored: this command takes none")).collect()
}

/// Moves the words that name the command to the front, where clap needs them. etcd's programs take a
/// command's flags anywhere, as in `etcdutl --data-dir out snapshot restore backup.db`.
///
/// `args` lacks the program's name. Returns the commands from `root` down to the one that is named, and
/// the reordered arguments.
pub fn commands_first<'a>(root: &'a Command, args: &[OsString]) -> (Vec<&'a Command>, Vec<OsString>) {
    let mut path = vec![root];
    let mut names = Vec::new();
    let mut rest = args.to_vec();
    while let Some(position) = first_operand(&path, &rest) {
        let Some(command) = subcommand(path[path.len() - 1], &rest[position].to_string_lossy()) else {
            break;
        };
        path.push(command);
        names.push(rest.remove(position));
    }
    names.append(&mut rest);
    (path, names)
}

/// The position of the first word that is neither a flag nor a flag's value. A flag that the commands
/// so far do not know is taken to have a value, as etcd's programs take it.
fn first_operand(path: &[&Command], args: &[OsString]) -> Option<usize> {
    let mut position = 0;
    loop {
        let word = args.get(position)?.to_string_lossy();
        if word == "--" {
            return None;
        }
        if !word.is_empty() && !word.starts_with('-') {
            return Some(position);
        }
        let is_bare_flag = !word.contains('=') && (word.starts_with("--") || word.len() == 2);
        position += if is_bare_flag && !is_switch(path, &word) { 2 } else { 1 };
    }
}

fn is_switch(path: &[&Command], word: &str) -> bool {
    let is_named = |flag: &Arg| {
        flag.get_long().is_some_and(|long| word == format!("--{long}"))
            || flag.get_short().is_some_and(|short| word == format!("-{short}"))
    };
    let mut flags = path.iter().flat_map(|command| command.get_arguments());
    matches!(word, "-h" | "--help") || flags.any(|flag| flag.is_require_equals_set() && is_named(flag))
}

/// Finds a subcommand by its name, or by any prefix that no other subcommand has.
fn subcommand<'a>(parent: &'a Command, word: &str) -> Option<&'a Command> {
    let candidates = Vec::from_iter(parent.get_subcommands().filter(|it| it.get_name().starts_with(word)));
    match candidates[..] {
        [only] if !word.is_empty() => Some(only),
        _ => parent.find_subcommand(word),
    }
}

/// Reads a whole number as Go's flags do: `0x1f`, `0o17`, `017`, `0b11` and `1_000` are all numbers.
pub fn parse_integer<T: TryFrom<i128>>(text: &str) -> Result<T, String> {
    let digits = text.strip_prefix(['+', '-']).unwrap_or(text).replace('_', "").to_ascii_lowercase();
    let (radix, digits) = match digits.split_at_checked(2) {
        Some(("0x", rest)) => (16, rest),
        Some(("0o", rest)) => (8, rest),
        Some(("0b", rest)) => (2, rest),
        _ if digits.starts_with('0') => (8, digits.as_str()),
        _ => (10, digits.as_str()),
    };
    let magnitude =
        u64::from_str_radix(digits, radix).map_err(|_| "expected a whole number, without a unit")?;
    let number = if text.starts_with('-') { -i128::from(magnitude) } else { i128::from(magnitude) };
    number.try_into().map_err(|_| "the number is out of range".into())
}

/// The items of a list as people write it: with spaces, a trailing comma, or quotes that no shell has
/// removed. etcd's programs read such a list as a line of CSV.
pub fn clean_list(items: &[String]) -> Vec<String> {
    let items = items.iter().map(|item| item.trim().trim_matches('"'));
    items.filter(|item| !item.is_empty()).map(String::from).collect()
}
