//! The names of `.snap` and `.snap.db` files, which hold their numbers as 16 hexadecimal digits.

use std::fmt;

use retcd_formats::raftpb;

/// The term and index of a snapshot. It displays as the name of the `.snap` file, and newer ones compare
/// greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SnapName {
    pub term: u64,
    pub index: u64,
}

impl SnapName {
    pub fn of(snapshot: &raftpb::Snapshot) -> SnapName {
        match &snapshot.metadata {
            Some(metadata) => SnapName { term: metadata.term(), index: metadata.index() },
            None => SnapName { term: 0, index: 0 },
        }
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

/// Accepts only the exact form that is written, so that a parsed name leads back to its file.
fn parse_number(digits: &str) -> Option<u64> {
    u64::from_str_radix(digits, 16).ok().filter(|number| format!("{number:016x}") == digits)
}
