//! Picks at random among the ways to write one value in a flag, a variable or a YAML file.

use fastrand::Rng;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ValueKind {
    Switch,
    Number,
    Time,
    /// Items with commas between them, also in a file.
    Commas,
    /// The same, but a sequence in a file.
    Sequence,
    Text,
}

pub fn pick<T: Clone>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())].clone()
}

/// After a flag, or in a variable.
pub fn for_go(rng: &mut Rng, kind: ValueKind, value: &str) -> String {
    match (kind, value) {
        (ValueKind::Switch, "true") => pick(rng, &["true", "true", "1", "t", "T", "True", "TRUE"]).into(),
        (ValueKind::Switch, "false") => {
            pick(rng, &["false", "false", "0", "f", "F", "False", "FALSE"]).into()
        }
        (ValueKind::Number, _) => number(rng, value),
        _ => value.into(),
    }
}

/// All that follows the colon of a key, whose own line is indented by `indent`.
pub fn for_yaml(rng: &mut Rng, kind: ValueKind, value: &str, indent: &str) -> String {
    let text = match (kind, value) {
        (ValueKind::Switch, "true") => pick(rng, &["true", "true", "yes", "on", "True", "Y"]).into(),
        (ValueKind::Switch, "false") => pick(rng, &["false", "false", "no", "off", "FALSE", "n"]).into(),
        (ValueKind::Sequence, "") => pick(rng, &["", "[]", "null"]).into(),
        (ValueKind::Commas | ValueKind::Text, "") => pick(rng, &["", "''", "\"\"", "~"]).into(),
        (ValueKind::Number, _) if rng.u8(..8) == 0 => format!("{value}.0"),
        (ValueKind::Number, _) => number(rng, value),
        (ValueKind::Time, _) => nanos(value),
        (ValueKind::Sequence, _) if rng.bool() => format!("[{}]", value.replace(',', ", ")),
        (ValueKind::Sequence, _) => {
            return String::from_iter(value.split(',').map(|item| format!("\n{indent}- {item}")));
        }
        _ if value.starts_with(char::is_alphabetic) && !matches!(value, "on" | "off") && rng.bool() => {
            value.into()
        }
        _ if rng.u8(..6) == 0 => return format!(" >-\n{indent}  {value}"),
        _ if rng.bool() => format!("'{value}'"),
        _ => format!("{value:?}"),
    };
    let gap = pick(rng, &[" ", " ", " ", "\t", " \t", "   "]);
    let end = pick(rng, &["", "", "", " ", "\t", " # why not", "\t# é"]);
    format!("{gap}{text}{end}")
}

/// A file's text as editors save it.
pub fn saved(rng: &mut Rng, text: &str) -> Vec<u8> {
    let start = pick(rng, &["", "", "---\n", "# etcd\n\n", "%YAML 1.1\n---\n"]);
    let end = pick(rng, &["\n", "\n", "", "\n\n", "\n...\n", "\n---\nname: second\n"]);
    let text = format!("{start}{}{end}", text.trim_end_matches('\n'));
    let text = text.replace('\n', pick(rng, &["\n", "\n", "\r\n"]));
    match rng.u8(..8) {
        0 => format!("\u{feff}{text}").into_bytes(),
        1 => format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
        _ => text.into_bytes(),
    }
}

/// The variable for a flag, such as `ETCD_DATA_DIR`.
pub fn variable(prefix: &str, flag: &str) -> String {
    format!("{prefix}_{}", flag.replace('-', "_").to_uppercase())
}

fn number(rng: &mut Rng, value: &str) -> String {
    let Ok(number) = value.parse::<u64>() else { return value.into() };
    match rng.u8(..12) {
        0 => format!("{number:#x}"),
        1 => format!("0{number:o}"),
        2 if value.len() > 3 => format!("{}_{:03}", number / 1000, number % 1000),
        _ => value.into(),
    }
}

fn nanos(time: &str) -> String {
    let sign = if time.starts_with('-') { "-" } else { "" };
    format!("{sign}{}", retcd_config::parse_duration(time.trim_start_matches('-')).unwrap().as_nanos())
}
