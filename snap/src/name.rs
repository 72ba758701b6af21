//! The names of `.snap` and `.snap.db` files, and of dbs that are kept as evidence. They hold their numbers
//! as 16 hexadecimal digits.

use std::fmt;

use retcd_formats::{LogIndex, Term, raftpb};

/// The term and index of a snapshot. It displays as the name of the `.snap` file, and newer ones compare
/// greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SnapName {
    pub term: Term,
    pub index: LogIndex,
}

/// Why a db that is being replaced is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Evidence {
    Damaged,
    /// Its content differed from the other members', so it may hold acknowledged writes that they lack.
    Diverged,
}

impl SnapName {
    pub fn of(snapshot: &raftpb::Snapshot) -> SnapName {
        match &snapshot.metadata {
            Some(metadata) => SnapName { term: metadata.raft_term(), index: metadata.log_index() },
            None => SnapName { term: Term::ZERO, index: LogIndex::ZERO },
        }
    }

    pub fn parse(file_name: &str) -> Option<SnapName> {
        let (term, index) = file_name.strip_suffix(".snap")?.split_once('-')?;
        Some(SnapName { term: Term(parse_number(term)?), index: LogIndex(parse_number(index)?) })
    }
}

impl fmt::Display for SnapName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}-{:016x}.snap", self.term.0, self.index.0)
    }
}

pub(crate) fn received_db_name(index: LogIndex) -> String {
    format!("{:016x}.snap.db", index.0)
}

pub(crate) fn parse_received_db_name(file_name: &str) -> Option<LogIndex> {
    parse_number(file_name.strip_suffix(".snap.db")?).map(LogIndex)
}

/// etcd and retcd remove at start the files whose names begin with `tmp` or `db.tmp`, and purge those that
/// end in `snap` or `snap.db`. This name does neither.
pub(crate) fn kept_db_name(evidence: Evidence, index: LogIndex) -> String {
    format!("{}{:016x}", kept_db_prefix(evidence), index.0)
}

pub(crate) fn parse_kept_db_name(file_name: &str) -> Option<Evidence> {
    [Evidence::Damaged, Evidence::Diverged]
        .into_iter()
        .find(|&evidence| file_name.strip_prefix(kept_db_prefix(evidence)).and_then(parse_number).is_some())
}

fn kept_db_prefix(evidence: Evidence) -> &'static str {
    match evidence {
        Evidence::Damaged => "db.damaged-",
        Evidence::Diverged => "db.diverged-",
    }
}

/// Accepts only the exact form that is written, so that a parsed name leads back to its file.
fn parse_number(digits: &str) -> Option<u64> {
    u64::from_str_radix(digits, 16).ok().filter(|number| format!("{number:016x}") == digits)
}
