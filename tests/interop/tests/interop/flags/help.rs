//! The flags of a command of etcd's programs, read from its help, and random command lines with them.

use std::path::Path;

use fastrand::Rng;
use retcd_testkit::command;

use super::spelling::{self, ValueKind, pick};

#[derive(Clone, Debug)]
pub struct Flag {
    pub name: String,
    pub short: Option<char>,
    pub kind: ValueKind,
    pub default: String,
}

/// `words` are the arguments that print the help.
pub fn flags_in(program: &Path, words: &[&str]) -> Vec<Flag> {
    let output = command(program).args(words).output().unwrap();
    let help = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    help.lines().filter_map(flag_in).filter(|flag| flag.name != "help").collect()
}

/// A line is like `-w, --write-out="simple"` up to etcdctl 3.6, and else like `--rev int ... (default 1)`.
fn flag_in(line: &str) -> Option<Flag> {
    let (start, rest) = line.trim_start().split_once("--")?;
    let short = match Vec::from_iter(start.chars())[..] {
        [] => None,
        ['-', short, ',', ' '] => Some(short),
        _ => return None,
    };
    let (name, rest) = rest.split_at(rest.find([' ', '=', '['])?);
    let (kind, default) = if let Some(rest) = rest.strip_prefix("[=") {
        (ValueKind::Switch, rest.split(']').next()?)
    } else if let Some(rest) = rest.strip_prefix('=') {
        let default = rest.split('\t').next()?;
        (if default.parse::<i64>().is_ok() { ValueKind::Number } else { ValueKind::Text }, default)
    } else {
        let (kind, zero) = match rest.split(' ').nth(1)? {
            "" => (ValueKind::Switch, "false"),
            "duration" => (ValueKind::Time, "0s"),
            word if word.contains("int") => (ValueKind::Number, "0"),
            _ => (ValueKind::Text, ""),
        };
        let stated = rest.rsplit_once("(default ").and_then(|(_, stated)| stated.strip_suffix(')'));
        (kind, stated.filter(|stated| !stated.contains(' ')).unwrap_or(zero))
    };
    Some(Flag { name: name.into(), short, kind, default: default.trim_matches(['"', '[', ']']).into() })
}

/// The words of one flag with its value.
pub fn spell(rng: &mut Rng, flag: &Flag, value: &str) -> Vec<String> {
    let text = spelling::for_go(rng, flag.kind, value);
    let name = match flag.short.filter(|_| rng.bool() && !text.is_empty()) {
        Some(short) if flag.kind != ValueKind::Switch && rng.bool() => {
            return vec![format!("-{short}{text}")];
        }
        Some(short) => format!("-{short}"),
        None => format!("--{}", flag.name),
    };
    match flag.kind {
        ValueKind::Switch if value == "true" && rng.bool() => vec![name],
        ValueKind::Switch => vec![format!("{name}={text}")],
        _ if rng.bool() => vec![format!("{name}={text}")],
        _ => vec![name, text],
    }
}

/// Puts each flag somewhere among the words, whose own order stays.
pub fn mix(rng: &mut Rng, words: &[&str], flags: Vec<Vec<String>>) -> Vec<String> {
    let mut parts = Vec::from_iter(words.iter().map(|word| vec![word.to_string()]));
    for flag in flags {
        parts.insert(rng.usize(..=parts.len()), flag);
    }
    parts.concat()
}

/// A list of one endpoint, as people write it.
pub fn endpoints(rng: &mut Rng, address: impl std::fmt::Display) -> String {
    let forms =
        ["@", "http://@", "http://@/", "HTTP://@/v3", "@,", "http://@,", "\"http://@\"", "@,http://@"];
    pick(rng, &forms).replace('@', &address.to_string())
}
