//! etcd's minor versions, and what retcd does differently for each. What differs between the patch
//! releases of one version is in [`crate::ApplyRules`].

use std::fmt;
use std::str::FromStr;

use crate::{Dialect, FormatError, LogIndex};

/// A major and minor version as stored and logged, where the patch level is always 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version {
    pub major: u32,
    pub minor: u32,
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.0", self.major, self.minor)
    }
}

impl FromStr for Version {
    type Err = FormatError;

    /// Takes `3.6`, `3.6.0` or `3.6.14-rc.1`.
    fn from_str(text: &str) -> Result<Version, FormatError> {
        let mut parts = text.splitn(3, '.').map(str::parse);
        match (parts.next(), parts.next()) {
            (Some(Ok(major)), Some(Ok(minor))) => Ok(Version { major, minor }),
            _ => Err(FormatError::new("a version", format_args!("{text:?} is not like 3.6.0"))),
        }
    }
}

/// A version that retcd can act as.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum EtcdVersion {
    V3_4 = 4,
    V3_5,
    V3_6,
    V3_7,
}

impl EtcdVersion {
    pub const ALL: [EtcdVersion; 4] = [Self::V3_4, Self::V3_5, Self::V3_6, Self::V3_7];
    pub const OLDEST: EtcdVersion = Self::V3_4;
    pub const NEWEST: EtcdVersion = Self::V3_7;

    pub fn of(version: Version) -> Option<EtcdVersion> {
        Self::ALL.into_iter().find(|known| known.version() == version)
    }

    /// The version that a cluster at this one can be downgraded to. It is never 3.4, because both 3.4 and 3.5
    /// crash on the entries that such a downgrade logs.
    pub fn downgrade_target(self) -> Option<EtcdVersion> {
        Self::ALL.into_iter().rfind(|older| (Self::V3_5..self).contains(older))
    }

    pub fn version(self) -> Version {
        Version { major: 3, minor: self as u32 }
    }

    /// The version that peers and clients are told. Its patch level matters, because Kubernetes turns
    /// features off below certain ones.
    pub fn announced(self) -> &'static str {
        match self {
            Self::V3_4 => "3.4.37",
            Self::V3_5 => "3.5.37",
            Self::V3_6 => "3.6.18",
            Self::V3_7 => "3.7.5",
        }
    }

    pub fn dialect(self) -> Dialect {
        if self >= Self::V3_7 { Dialect::Google } else { Dialect::Gogo }
    }

    /// Whether member attributes and the cluster version are logged as v3 requests, not v2 ones.
    pub fn logs_cluster_requests(self) -> bool {
        self >= Self::V3_5
    }

    /// Whether a password is hashed before it is logged. 3.4 would read a hashed password as the empty one.
    pub fn logs_hashed_passwords(self) -> bool {
        self >= Self::V3_5
    }

    /// The number that ends the simple token which the entry at `index` creates.
    pub fn token_index(self, index: LogIndex) -> LogIndex {
        if self >= Self::V3_5 { index - 1 } else { index }
    }

    /// Whether `meta` has `term` and `confState`, and WAL snapshot records a conf state.
    pub fn stores_raft_state(self) -> bool {
        self >= Self::V3_5
    }

    /// Whether an entry is committed only after it has been synced. Before 3.6 a sole voter logs its entries
    /// and the hard state that commits them in one write.
    pub fn commits_only_after_sync(self) -> bool {
        self >= Self::V3_6
    }

    /// The value of `storageVersion` in the `meta` bucket, which exists from 3.6 on.
    pub fn storage_version(self) -> Option<Version> {
        (self >= Self::V3_6).then(|| self.version())
    }

    /// Whether the `members` bucket is authoritative. Before 3.6 the v2 store is, and the bucket may be
    /// stale.
    pub fn trusts_members_bucket(self) -> bool {
        self >= Self::V3_6
    }

    pub fn stores_lease_checkpoints(self) -> bool {
        self >= Self::V3_6
    }

    /// Whether compaction keeps a tombstone at exactly its revision, for watches that start there.
    pub fn keeps_tombstone_at_compaction(self) -> bool {
        self >= Self::V3_5
    }

    /// Whether grants that start at the same key are ordered by their ends in a user's interval tree.
    pub fn orders_grants_by_end(self) -> bool {
        self >= Self::V3_7
    }
}

impl fmt::Display for EtcdVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "3.{}", *self as u32)
    }
}
