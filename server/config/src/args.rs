//! Reads the command line in the syntax of Go's `flag` package. A flag has one dash or two, and its value
//! follows an `=` or is the next argument. A switch takes a value only after an `=`.

use crate::Error;
use crate::names::{self, GivenValue, KnownFlag, ValueSource};
use crate::text::did_you_mean;

/// Returns the flags in order, or `None` if help was asked for.
pub(crate) fn read(args: &[String]) -> Result<Option<Vec<GivenValue>>, Error> {
    let mut entries = Vec::<GivenValue>::new();
    let mut args = args.iter();
    while let Some(arg) = args.next() {
        if arg == "--" {
            if let Some(word) = args.next() {
                return Err(stray(word, None));
            }
            break;
        }
        let flag = arg.strip_prefix("--").or(arg.strip_prefix('-')).filter(|flag| !flag.is_empty());
        let flag = flag.ok_or_else(|| stray(arg, entries.last()))?;
        let (name, attached) = flag.split_once('=').map_or((flag, None), |(name, text)| (name, Some(text)));
        if matches!(name, "h" | "help") {
            return Ok(None);
        }
        let target = KnownFlag::named(name).ok_or_else(|| unknown(name))?;
        let text = match attached {
            Some(text) => text,
            None if target.is_switch() => "true",
            None => {
                args.next().ok_or_else(|| Error::Usage(format!("flag needs an argument: -{name}")))?.as_str()
            }
        };
        entries.push(GivenValue {
            target,
            text: text.into(),
            items: Vec::new(),
            source: ValueSource::Flag,
            place: format!("--{name}"),
        });
    }
    Ok(Some(entries))
}

fn unknown(name: &str) -> Error {
    let hint = did_you_mean(name, names::current().map(|target| format!("--{}", target.name())));
    let hint = if hint.is_empty() { "; --help lists the flags" } else { &hint };
    Error::Usage(format!("flag provided but not defined: -{name}{hint}"))
}

/// The error for an argument that is neither a flag nor the value of one.
fn stray(word: &str, previous: Option<&GivenValue>) -> Error {
    let hint = match previous {
        Some(entry) if entry.target.is_switch() => {
            format!("write {}={word} to give a switch a value", entry.place)
        }
        _ => "--help lists the flags".into(),
    };
    Error::Invalid(format!("{word:?} is not a valid flag; {hint}"))
}
