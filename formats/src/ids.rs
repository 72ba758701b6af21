//! The ids of members, clusters, leases and proposals. Member and cluster ids are derived as etcd derives
//! them, so retcd and etcd members that bootstrap together agree on them.

use std::fmt;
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
