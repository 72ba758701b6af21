//! Arguments that several commands take, and the parsers for ids and for flags with a fixed set of values.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use bytes::Bytes;
use clap::Args;
use retcd_client as client;

use crate::{Exit, Result};

#[derive(Args)]
pub(super) struct KeyArgs {
    /// A key, or the start and the (excluded) end of a range
    #[arg(value_name = "KEY")]
    bounds: Vec<OsString>,
    /// Every key that begins with KEY
    #[arg(long)]
    prefix: bool,
    /// Every key from KEY on
    #[arg(long)]
    from_key: bool,
}

impl KeyArgs {
    pub fn select(&self) -> Result<client::Keys> {
        select(&self.bounds, self.prefix, self.from_key)
    }

    /// Whether both a start and an end were given.
    pub fn is_between(&self) -> bool {
        self.bounds.len() == 2
    }

    /// The first key, as it was typed.
    pub fn start(&self) -> &OsStr {
        self.bounds.first().map_or(OsStr::new(""), OsString::as_os_str)
    }
}

/// The keys that the positional arguments select, together with `--prefix` or `--from-key`.
pub(super) fn select(bounds: &[OsString], prefix: bool, from_key: bool) -> Result<client::Keys> {
    let misuse = match (bounds, prefix, from_key) {
        (_, true, true) => "--prefix and --from-key exclude each other",
        ([key], false, false) => return Ok(key.as_bytes().into()),
        ([key], true, _) => return Ok(client::Keys::prefix(key.as_bytes())),
        ([key], ..) => return Ok(client::Keys::starting_at(key.as_bytes())),
        ([start, end], false, false) => return Ok(client::Keys::between(start.as_bytes(), end.as_bytes())),
        ([_, _], ..) => "--prefix and --from-key take one key, not a range",
        _ => "expected a key, or the start and the end of a range",
    };
    Err(Exit::BadArguments.because(misuse))
}

pub(super) fn bytes(arg: &OsStr) -> Bytes {
    Bytes::copy_from_slice(arg.as_bytes())
}

pub(super) fn lease_id(text: &str) -> Result<i64, String> {
    i64::from_str_radix(text, 16).map_err(|_| format!("bad lease ID {text:?}: expected hex"))
}

pub(super) fn is_serializable(consistency: &str) -> Result<bool> {
    choose("consistency", Some(consistency), &[("l", false), ("s", true)])
}

/// Looks a flag's value up in `choices`, ignoring case. A missing or empty value gives the default.
pub(super) fn choose<T: Copy + Default>(flag: &str, given: Option<&str>, choices: &[(&str, T)]) -> Result<T> {
    let Some(given) = given.filter(|given| !given.is_empty()) else { return Ok(T::default()) };
    let chosen = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(given));
    chosen.map(|(_, value)| *value).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
        Exit::Unsupported.because(format_args!("unknown --{flag} {given:?}; use one of {}", names.join(", ")))
    })
}
