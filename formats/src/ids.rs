//! The ids of members, clusters, leases and proposals, and the indexes and terms of the log. Each has a type
//! of its own, so that one cannot be passed for another.
//!
//! Member and cluster ids are derived as etcd derives them, so retcd and etcd members that bootstrap together
//! agree on them.

use std::fmt;
use std::ops::{Add, AddAssign, Range, Sub};
use std::str::FromStr;
use std::sync::atomic::{AtomicU64, Ordering};

use serde::{Deserialize, Serialize};
use sha1::{Digest, Sha1};

use crate::FormatError;

/// A member's id. Paths, headers and bucket keys have it in hex without padding, and JSON has it as a number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct MemberId(pub u64);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ClusterId(pub u64);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LeaseId(pub i64);

/// The position of an entry in the Raft log. Adding or subtracting a count of entries gives another index,
/// and subtracting an earlier index gives a count.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LogIndex(pub u64);

/// A Raft term, which has at most one leader.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Term(pub u64);

impl MemberId {
    /// `salt` is the cluster token for a founding member, and the Unix time for one added later.
    pub fn derive(peer_urls: &[String], salt: &str) -> MemberId {
        let mut urls = peer_urls.to_vec();
        urls.sort();
        MemberId(short_sha1((urls.concat() + salt).as_bytes()))
    }
}

impl ClusterId {
    pub fn derive(founders: impl IntoIterator<Item = MemberId>) -> ClusterId {
        let mut ids: Vec<_> = founders.into_iter().map(|id| id.0.to_be_bytes()).collect();
        ids.sort();
        ClusterId(short_sha1(ids.as_flattened()))
    }
}

impl LeaseId {
    pub const NONE: LeaseId = LeaseId(0);
}

impl LogIndex {
    /// The index before the first entry. It is the last index of an empty log.
    pub const ZERO: LogIndex = LogIndex(0);
    pub const FIRST: LogIndex = LogIndex(1);
    pub const MAX: LogIndex = LogIndex(u64::MAX);

    /// The indexes in a range, ascending. Stable Rust cannot iterate over a range of our own type.
    pub fn each_in(range: Range<LogIndex>) -> impl Iterator<Item = LogIndex> {
        (range.start.0..range.end.0).map(LogIndex)
    }

    #[inline]
    pub fn next(self) -> LogIndex {
        self + 1
    }

    #[inline]
    pub fn saturating_add(self, count: u64) -> LogIndex {
        LogIndex(self.0.saturating_add(count))
    }

    #[inline]
    pub fn saturating_sub(self, count: u64) -> LogIndex {
        LogIndex(self.0.saturating_sub(count))
    }

    /// How many entries this index is ahead of `other`, or 0 if it is not ahead.
    #[inline]
    pub fn entries_ahead_of(self, other: LogIndex) -> u64 {
        self.0.saturating_sub(other.0)
    }

    /// The form in which the db stores an index.
    pub fn to_be_bytes(self) -> [u8; 8] {
        self.0.to_be_bytes()
    }
}

impl Add<u64> for LogIndex {
    type Output = LogIndex;

    #[inline]
    fn add(self, count: u64) -> LogIndex {
        LogIndex(self.0 + count)
    }
}

impl AddAssign<u64> for LogIndex {
    #[inline]
    fn add_assign(&mut self, count: u64) {
        self.0 += count;
    }
}

impl Sub<u64> for LogIndex {
    type Output = LogIndex;

    #[inline]
    fn sub(self, count: u64) -> LogIndex {
        LogIndex(self.0 - count)
    }
}

impl Sub for LogIndex {
    type Output = u64;

    #[inline]
    fn sub(self, earlier: LogIndex) -> u64 {
        self.0 - earlier.0
    }
}

impl Term {
    /// The term of a member that has stored no hard state, and of the index before the first entry.
    pub const ZERO: Term = Term(0);
    pub const FIRST: Term = Term(1);

    #[inline]
    pub fn next(self) -> Term {
        self.later_by(1)
    }

    /// The term `count` elections later. It saturates, because a damaged file can hold any term.
    #[inline]
    pub fn later_by(self, count: u64) -> Term {
        Term(self.0.saturating_add(count))
    }

    /// The form in which the db stores a term.
    pub fn to_be_bytes(self) -> [u8; 8] {
        self.0.to_be_bytes()
    }
}

/// The first 8 bytes of the SHA-1 digest, as a big-endian number.
fn short_sha1(bytes: &[u8]) -> u64 {
    Sha1::digest(bytes)[..8].iter().fold(0, |id, &byte| id << 8 | u64::from(byte))
}

impl fmt::Display for MemberId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:x}", self.0)
    }
}

impl fmt::Display for ClusterId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:x}", self.0)
    }
}

impl fmt::Display for LogIndex {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.0, f)
    }
}

/// Prints only the number, because error messages show ranges of indexes through `Debug`.
impl fmt::Debug for LogIndex {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.0, f)
    }
}

impl fmt::Display for Term {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.0, f)
    }
}

impl fmt::Debug for Term {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.0, f)
    }
}

impl FromStr for MemberId {
    type Err = FormatError;

    fn from_str(hex: &str) -> Result<MemberId, FormatError> {
        u64::from_str_radix(hex, 16).map(MemberId).map_err(|cause| FormatError::new("a member id", cause))
    }
}

/// Generates ids for proposals. Every member matches every applied id against its own waiting clients, so ids
/// must be unique. The member id keeps those of different members apart, and the start time those of
/// different runs.
#[derive(Debug)]
pub struct RequestIds {
    prefix: u64,
    counter: AtomicU64,
}

impl RequestIds {
    const COUNTER_BITS: u32 = 48;

    pub fn new(member: MemberId, unix_millis: u64) -> RequestIds {
        RequestIds { prefix: member.0 << Self::COUNTER_BITS, counter: AtomicU64::new(unix_millis << 8) }
    }

    pub fn next(&self) -> u64 {
        let count = self.counter.fetch_add(1, Ordering::Relaxed).wrapping_add(1);
        self.prefix | (count & ((1 << Self::COUNTER_BITS) - 1))
    }
}
