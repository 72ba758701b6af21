//! etcd's patch releases, and where they apply the same log entry differently.
//!
//! The log holds only the cluster's minor version. These differences therefore cannot be read from it:
//! a member has to know what its peers run.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use crate::{EtcdVersion, FormatError, Version};

/// An exact version, such as 3.6.5.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Release {
    pub version: Version,
    pub patch: u32,
}

/// What a member runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Program {
    Retcd,
    Etcd(Release),
}

/// What a release checks when it applies an entry. Older releases of etcd lack each of these rules.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ApplyRules {
    /// Operations in a nested transaction need permission.
    pub checks_nested_permissions: bool,
    /// A put in a transaction needs permission for its `prev_kv`, and for the keys of its lease.
    pub checks_txn_put_permissions: bool,
    /// A forbidden or compacted top-level range fails a transaction on every member. Without this, only
    /// the member that proposed it looks at those ranges, and the others apply its writes.
    pub checks_txn_ranges_everywhere: bool,
    /// NOSPACE also stops a transaction whose puts are all in nested ones.
    pub counts_nested_puts: bool,
    /// A permission with an empty key, or an end that is not after its key, is refused.
    pub refuses_empty_grants: bool,
    /// Permissions are still checked after an alarm has been raised.
    pub keeps_auth_under_alarm: bool,
    /// Each raised alarm holds. Without this, a new kind of alarm replaces the other, and clearing one
    /// kind lifts both, until the member restarts.
    pub combines_alarms: bool,
    /// A learner is still recorded as one after its peer URLs have changed.
    pub keeps_learner_flag: bool,
    /// `--max-learners` exists. Without it the limit is one.
    pub has_learner_limit_setting: bool,
}

impl Release {
    pub fn apply_rules(self) -> ApplyRules {
        // The first patch release with each fix, for 3.5, 3.6 and 3.7.
        ApplyRules {
            checks_nested_permissions: self.has_fix([Some(28), Some(9), Some(0)]),
            checks_txn_put_permissions: self.has_fix([Some(30), Some(11), Some(0)]),
            checks_txn_ranges_everywhere: self.has_fix([None, None, Some(0)]),
            counts_nested_puts: self.has_fix([Some(33), Some(14), Some(1)]),
            refuses_empty_grants: self.has_fix([Some(8), Some(0), Some(0)]),
            keeps_auth_under_alarm: self.has_fix([Some(36), Some(0), Some(0)]),
            combines_alarms: self.has_fix([None, Some(0), Some(0)]),
            keeps_learner_flag: self.has_fix([Some(31), Some(12), Some(0)]),
            has_learner_limit_setting: self.has_fix([None, Some(0), Some(0)]),
        }
    }

    /// Whether its protobuf library stops the member at a logged string that is not UTF-8.
    pub fn needs_utf8(self) -> bool {
        self.version >= EtcdVersion::V3_7.version()
    }

    /// Whether its official build has a Go before 1.24, whose sort orders many equal keys in another way.
    pub fn has_old_go_sort(self) -> bool {
        !self.has_fix([Some(23), Some(5), Some(0)])
    }

    /// The oldest tested release of its minor version, if this one is older still.
    pub fn oldest_tested_if_older(self) -> Option<Release> {
        let oldest = *EtcdVersion::of(self.version)?.tested_releases().start();
        (self < oldest).then_some(oldest)
    }

    pub fn is_tested(self) -> bool {
        EtcdVersion::of(self.version).is_some_and(|version| version.tested_releases().contains(&self))
    }

    /// Whether this release has a fix, given the first patch release of each minor version that has it. 3.4
    /// and older versions have none of the fixes, and versions newer than retcd knows have all.
    fn has_fix(self, [in_3_5, in_3_6, in_3_7]: [Option<u32>; 3]) -> bool {
        let first_patch = match EtcdVersion::of(self.version) {
            Some(EtcdVersion::V3_4) => None,
            Some(EtcdVersion::V3_5) => in_3_5,
            Some(EtcdVersion::V3_6) => in_3_6,
            Some(EtcdVersion::V3_7) => in_3_7,
            None => return self.version > EtcdVersion::NEWEST.version(),
        };
        first_patch.is_some_and(|first| self.patch >= first)
    }
}

impl EtcdVersion {
    /// The oldest and the newest patch release that the tests run beside retcd.
    pub fn tested_releases(self) -> RangeInclusive<Release> {
        let (oldest, newest) = match self {
            Self::V3_4 => (23, 23),
            Self::V3_5 => (21, 37),
            Self::V3_6 => (5, 18),
            Self::V3_7 => (0, 5),
        };
        self.release(oldest)..=self.release(newest)
    }

    pub fn release(self, patch: u32) -> Release {
        Release { version: self.version(), patch }
    }
}

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.version.major, self.version.minor, self.patch)
    }
}

impl FromStr for Release {
    type Err = FormatError;

    /// Takes `3.6.5`, also with a suffix as in `3.6.5-rc.1` or `3.6.5+vendor`.
    fn from_str(text: &str) -> Result<Release, FormatError> {
        let numbers = text.split(['-', '+']).next().unwrap_or_default();
        let mut parts = numbers.split('.').map(str::parse);
        match [(); 4].map(|()| parts.next()) {
            [Some(Ok(major)), Some(Ok(minor)), Some(Ok(patch)), None] => {
                Ok(Release { version: Version { major, minor }, patch })
            }
            _ => Err(FormatError::new("a version", format_args!("{text:?} is not like 3.6.5"))),
        }
    }
}
