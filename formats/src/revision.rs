//! The revision of the store, which etcd calls the main revision. It has a type of its own, so that it cannot
//! be passed for a count, a key's version or an id.

use std::fmt;
use std::ops::{Add, Sub};

use serde::{Deserialize, Serialize};

/// The number of a transaction that changed the store, as clients see it. Adding or subtracting a count gives
/// another revision, and subtracting a revision gives a count.
///
/// A client or a damaged file can give any number, and the arithmetic overflows as that of `i64` does.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Revision(pub i64);

impl Revision {
    /// The compacted revision of a store that has never been compacted.
    pub const NOT_COMPACTED: Revision = Revision(-1);
    /// Below every revision that a store can be at.
    pub const ZERO: Revision = Revision(0);
    /// In a request for keys or for a hash, this stands for the store's current revision.
    pub const CURRENT: Revision = Revision(0);
    /// The revision of the empty store.
    pub const FIRST: Revision = Revision(1);
    pub const MAX: Revision = Revision(i64::MAX);

    #[inline]
    pub fn next(self) -> Revision {
        self + 1
    }

    #[inline]
    pub fn previous(self) -> Revision {
        self - 1
    }
}

impl Add<i64> for Revision {
    type Output = Revision;

    #[inline]
    fn add(self, count: i64) -> Revision {
        Revision(self.0 + count)
    }
}

impl Sub<i64> for Revision {
    type Output = Revision;

    #[inline]
    fn sub(self, count: i64) -> Revision {
        Revision(self.0 - count)
    }
}

impl Sub for Revision {
    type Output = i64;

    #[inline]
    fn sub(self, earlier: Revision) -> i64 {
        self.0 - earlier.0
    }
}

impl fmt::Display for Revision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.0, f)
    }
}

impl fmt::Debug for Revision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.0, f)
    }
}
