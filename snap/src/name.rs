use std::fmt;

use retcd_formats::raftpb;

/// Displays as the name of a `.snap` file. Newer ones compare greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SnapName {
    pub term: u64,
    pub index: u64,
}

impl SnapName {
    pub fn of(snapshot: &raftpb::Snapshot) -> SnapName {
        let (term, index) = snapshot.metadata.as_ref().map_or((0, 0), |at| (at.term(), at.index()));
        SnapName { term, index }
    }

    pub fn parse(file_name: &str) -> Option<SnapName> {
        let (term, index) = file_name.strip_suffix(".snap")?.split_once('-')?;
        Some(SnapName { term: parse_number(term)?, index: parse_number(index)? })
    }
}

impl fmt::Display for SnapName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}-{:016x}.snap", self.term, self.index)
    }
}

pub(crate) fn received_db_name(index: u64) -> String {
    format!("{index:016x}.snap.db")
}

pub(crate) fn parse_received_db_name(file_name: &str) -> Option<u64> {
    parse_number(file_name.strip_suffix(".snap.db")?)
}

/// Only in the form that is written, so that a parsed name leads back to its file.
fn parse_number(digits: &str) -> Option<u64> {
    u64::from_str_radix(digits, 16).ok().filter(|number| format!("{number:016x}") == digits)
}
