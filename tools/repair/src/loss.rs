//! Describes what a repair cannot keep. The losses are shown to the operator, and decide between routes.

use std::fmt::Display;
use std::ops::Range;

use retcd_formats::LogIndex;

use crate::entries::describe;
use crate::{DirContents, Result};

#[derive(Clone, Debug)]
pub struct Loss {
    /// A name that stays the same across releases, for scripts.
    pub code: &'static str,
    pub what: String,
    /// About how many writes it stands for.
    pub(crate) writes: u64,
}

impl Loss {
    pub(crate) fn new(code: &'static str, writes: u64, what: impl Display) -> Loss {
        Loss { code, what: what.to_string(), writes }
    }

    /// The losses from dropping the entries after `reach`. Those that can be read are left out too, since
    /// what a transaction does depends on all that came before it.
    pub(crate) fn of_entries_after(dir_contents: &DirContents, reach: LogIndex) -> Result<Vec<Loss>> {
        let mut losses = Vec::new();
        let mut next = reach + 1;
        let end = dir_contents.highest_known_index() + 1;
        dir_contents.log.for_each_entry(next..end, |entry| {
            losses.extend(Loss::of_gap(next..entry.log_index()));
            next = entry.log_index() + 1;
            if let Some(what) = describe(&entry) {
                losses.push(Loss::new(
                    "entry-left-out",
                    1,
                    format_args!("entry {}: {what}", entry.log_index()),
                ));
            }
            Ok::<(), crate::Error>(())
        })?;
        losses.extend(Loss::of_gap(next..end));
        Ok(losses)
    }

    fn of_gap(Range { start, end }: Range<LogIndex>) -> Option<Loss> {
        let what = match end.entries_ahead_of(start) {
            0 => return None,
            1 => format!("entry {start} is in no file"),
            _ => format!("entries {start} to {} are in no file", end - 1),
        };
        Some(Loss::new("entries-missing", end - start, what))
    }
}
