//! The kinds of value that a setting can have. Each kind has a parser and a placeholder for `--help`, and
//! each row of the table names one.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use retcd_formats::EtcdVersion;

use crate::text::{go_bool, items};
use crate::{ClusterState, Gates, Url, parse_duration, parse_integer};

/// Which spellings of a value are accepted. Flags and variables follow Go exactly, so that etcd accepts
/// whatever retcd accepted. A file may also use any spelling that has only one meaning.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Syntax {
    Go,
    Yaml,
}

pub(crate) struct ValueKind<T> {
    /// Stands for the value in `--help`. Empty for a switch, which needs no value.
    pub placeholder: &'static str,
    pub parse: fn(&str, Syntax) -> Result<T, String>,
    pub if_empty: IfEmpty,
}

/// What zero, or the empty text, does to a setting.
#[derive(Clone, Copy)]
pub(crate) enum IfEmpty {
    IsValue,
    RestoresDefault,
    ChangesNothing,
}

impl<T> ValueKind<T> {
    const fn new(placeholder: &'static str, parse: fn(&str, Syntax) -> Result<T, String>) -> Self {
        ValueKind { placeholder, parse, if_empty: IfEmpty::IsValue }
    }

    /// Zero, or the empty text, asks for the default.
    pub const fn or_default(self) -> Self {
        ValueKind { if_empty: IfEmpty::RestoresDefault, ..self }
    }
}

pub(crate) const SWITCH: ValueKind<bool> = ValueKind::new("", boolean);
pub(crate) const TEXT: ValueKind<String> = ValueKind::new("TEXT", |text, _| Ok(text.into()));
pub(crate) const LIST: ValueKind<Vec<String>> = ValueKind::new("LIST", |text, _| Ok(unique_items(text)));
pub(crate) const DIR: ValueKind<PathBuf> = ValueKind::new("PATH", |text, _| Ok(text.into()));
pub(crate) const PATH: ValueKind<Option<PathBuf>> =
    ValueKind::new("PATH", |text, _| Ok((!text.is_empty()).then(|| text.into())));
pub(crate) const COUNT: ValueKind<u64> = ValueKind::new("N", count);
/// A count for which etcd also accepts a negative number, although that has no use. It is read as zero.
pub(crate) const SIGNED_COUNT: ValueKind<u64> =
    ValueKind::new("N", |text, syntax| Ok(signed(text, syntax)?.max(0) as u64));
/// A negative number lifts the limit.
pub(crate) const QUOTA: ValueKind<u64> =
    ValueKind::new("N", |text, syntax| Ok(signed(text, syntax)?.try_into().unwrap_or(u64::MAX)));
pub(crate) const TIME: ValueKind<Duration> =
    ValueKind::new("TIME", |text, syntax| match signed(text, syntax) {
        Ok(nanos) if syntax == Syntax::Yaml => Ok(Duration::from_nanos(nanos.max(0) as u64)),
        _ => parse_duration(text),
    });
pub(crate) const MILLIS: ValueKind<Duration> =
    ValueKind::new("MS", |text, syntax| counted_time(text, syntax, 1));
pub(crate) const SECONDS: ValueKind<Duration> =
    ValueKind::new("SECONDS", |text, syntax| counted_time(text, syntax, 1000));
pub(crate) const URLS: ValueKind<Vec<Url>> =
    ValueKind { if_empty: IfEmpty::ChangesNothing, ..ValueKind::new("URLS", |text, _| urls(items(text))) };
pub(crate) const MEMBERS: ValueKind<Vec<(String, Vec<Url>)>> =
    ValueKind::new("NAME=URL,...", |text, _| parse_members(text));
pub(crate) const GATES: ValueKind<Gates> = ValueKind::new("GATE=BOOL,...", |text, _| text.parse());
pub(crate) const STATE: ValueKind<ClusterState> = ValueKind::new("STATE", |text, _| match text {
    "new" => Ok(ClusterState::New),
    "existing" => Ok(ClusterState::Existing),
    _ => Err("expected new or existing".into()),
});
pub(crate) const VERSION: ValueKind<Option<EtcdVersion>> = ValueKind::new("X.Y", |text, _| {
    match text.trim_start_matches('v').parse().ok().and_then(EtcdVersion::of) {
        None if !text.is_empty() => {
            Err(format!("expected a version from {} to {}", EtcdVersion::OLDEST, EtcdVersion::NEWEST))
        }
        version => Ok(version),
    }
});

pub(crate) fn boolean(text: &str, syntax: Syntax) -> Result<bool, String> {
    match (syntax, text.to_ascii_lowercase().as_str()) {
        (Syntax::Yaml, "y" | "yes" | "on") => Ok(true),
        (Syntax::Yaml, "n" | "no" | "off") => Ok(false),
        _ => go_bool(text),
    }
}

fn count(text: &str, syntax: Syntax) -> Result<u64, String> {
    let number = whole_number(text, syntax).and_then(|number| number.try_into().ok());
    number.ok_or_else(|| "expected a whole number, 0 or more, without a unit".into())
}

fn signed(text: &str, syntax: Syntax) -> Result<i64, String> {
    let number = whole_number(text, syntax).and_then(|number| number.try_into().ok());
    number.ok_or_else(|| "expected a whole number, without a unit".into())
}

fn whole_number(text: &str, syntax: Syntax) -> Option<i128> {
    if let Ok(number) = parse_integer::<i128>(text) {
        return Some(number);
    }
    if syntax != Syntax::Yaml {
        return None;
    }
    // Templating tools print large numbers as 8.589934592e+09.
    let number: f64 = text.parse().ok()?;
    let is_exact = number.fract() == 0.0 && number.abs() < 9e15;
    is_exact.then_some(number as i128)
}

/// Parses a time that is given as a number of units. In a file it may also have a unit of its own, as in `5s`.
fn counted_time(text: &str, syntax: Syntax, unit_millis: u64) -> Result<Duration, String> {
    match count(text, syntax) {
        // The bound is Go's, and keeps any sum of a clock and this time from overflowing.
        Ok(units) => {
            Ok(Duration::from_millis(units.saturating_mul(unit_millis).min(i64::MAX as u64 / 1_000_000)))
        }
        Err(cause) if syntax == Syntax::Yaml => parse_duration(text).or(Err(cause)),
        Err(cause) => Err(cause),
    }
}

fn unique_items(text: &str) -> Vec<String> {
    let mut seen = std::collections::BTreeSet::new();
    let mut unique = Vec::new();
    for item in items(text) {
        if seen.insert(item) {
            unique.push(item.to_owned());
        }
    }
    unique
}

fn urls<'a>(texts: impl IntoIterator<Item = &'a str>) -> Result<Vec<Url>, String> {
    let mut urls = texts.into_iter().map(str::parse).collect::<Result<Vec<Url>, _>>()?;
    urls.sort();
    urls.dedup();
    Ok(urls)
}

/// The value of `--initial-cluster`: each name with its URLs, both sorted.
pub fn parse_members(text: &str) -> Result<Vec<(String, Vec<Url>)>, String> {
    let mut by_name = BTreeMap::<_, Vec<_>>::new();
    for item in items(text) {
        let (name, url) = item.split_once('=').ok_or_else(|| format!("{item:?} is not NAME=URL"))?;
        by_name.entry(name.trim()).or_default().push(url);
    }
    by_name.into_iter().map(|(name, texts)| Ok((name.into(), urls(texts)?))).collect()
}
