//! The buckets of etcd's db, their fixed keys, and the values that are not protobuf.

use serde::{Deserialize, Serialize};

use crate::{FormatError, LogIndex, Term, go_json, raftpb};

/// etcd's buckets, in the order of their names, which is the order in which they are stored and hashed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum EtcdBucket {
    Alarm,
    Auth,
    AuthRoles,
    AuthUsers,
    Cluster,
    Key,
    Lease,
    Members,
    MembersRemoved,
    Meta,
}

impl EtcdBucket {
    pub const ALL: [EtcdBucket; 10] = {
        use EtcdBucket::*;
        [Alarm, Auth, AuthRoles, AuthUsers, Cluster, Key, Lease, Members, MembersRemoved, Meta]
    };

    pub const fn name(self) -> &'static str {
        match self {
            EtcdBucket::Alarm => "alarm",
            EtcdBucket::Auth => "auth",
            EtcdBucket::AuthRoles => "authRoles",
            EtcdBucket::AuthUsers => "authUsers",
            EtcdBucket::Cluster => "cluster",
            EtcdBucket::Key => "key",
            EtcdBucket::Lease => "lease",
            EtcdBucket::Members => "members",
            EtcdBucket::MembersRemoved => "members_removed",
            EtcdBucket::Meta => "meta",
        }
    }

    pub fn named(name: &[u8]) -> Option<EtcdBucket> {
        EtcdBucket::ALL.into_iter().find(|bucket| bucket.name().as_bytes() == name)
    }
}

/// A row with a fixed key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FixedKey {
    pub bucket: EtcdBucket,
    pub key: &'static [u8],
}

pub const CONSISTENT_INDEX: FixedKey = FixedKey { bucket: EtcdBucket::Meta, key: b"consistent_index" };
pub const TERM: FixedKey = FixedKey { bucket: EtcdBucket::Meta, key: b"term" };
pub const CONF_STATE: FixedKey = FixedKey { bucket: EtcdBucket::Meta, key: b"confState" };
pub const SCHEDULED_COMPACTION: FixedKey = FixedKey { bucket: EtcdBucket::Meta, key: b"scheduledCompactRev" };
pub const FINISHED_COMPACTION: FixedKey = FixedKey { bucket: EtcdBucket::Meta, key: b"finishedCompactRev" };
pub const STORAGE_VERSION: FixedKey = FixedKey { bucket: EtcdBucket::Meta, key: b"storageVersion" };
pub const AUTH_ENABLED: FixedKey = FixedKey { bucket: EtcdBucket::Auth, key: b"authEnabled" };
pub const AUTH_REVISION: FixedKey = FixedKey { bucket: EtcdBucket::Auth, key: b"authRevision" };
pub const CLUSTER_VERSION: FixedKey = FixedKey { bucket: EtcdBucket::Cluster, key: b"clusterVersion" };
pub const DOWNGRADE: FixedKey = FixedKey { bucket: EtcdBucket::Cluster, key: b"downgrade" };

/// The value of every row in `members_removed`.
pub const REMOVED: &[u8] = b"removed";

pub fn parse_u64(value: &[u8]) -> Result<u64, FormatError> {
    let bytes = value
        .try_into()
        .map_err(|_| FormatError::new("a counter", format_args!("it has {} bytes, not 8", value.len())))?;
    Ok(u64::from_be_bytes(bytes))
}

pub fn parse_index(value: &[u8]) -> Result<LogIndex, FormatError> {
    parse_index_or_term(value).map(LogIndex)
}

pub fn parse_term(value: &[u8]) -> Result<Term, FormatError> {
    parse_index_or_term(value).map(Term)
}

/// Refuses huge numbers. No real index or term gets near the limit, and below the limit sums cannot overflow.
fn parse_index_or_term(value: &[u8]) -> Result<u64, FormatError> {
    let number = parse_u64(value)?;
    if number >= 1 << 62 {
        return Err(FormatError::new("an index or term", format_args!("{number} is too large")));
    }
    Ok(number)
}

/// Parses a key or a value that is text, such as a version or a member id.
pub fn parse_text<T: std::str::FromStr<Err = FormatError>>(bytes: &[u8]) -> Result<T, FormatError> {
    String::from_utf8_lossy(bytes).parse()
}

/// The value of [`CONF_STATE`]. It has no outgoing voters, because etcd never enters a joint configuration.
pub fn conf_state_json(state: &raftpb::ConfState) -> String {
    #[derive(Serialize)]
    struct WrittenConfState<'a> {
        #[serde(skip_serializing_if = "<[_]>::is_empty")]
        voters: &'a [u64],
        #[serde(skip_serializing_if = "<[_]>::is_empty")]
        learners: &'a [u64],
        auto_leave: bool,
    }
    go_json::to_string(&WrittenConfState {
        voters: &state.voters,
        learners: &state.learners,
        auto_leave: state.auto_leave(),
    })
}

/// The inverse of [`conf_state_json`].
pub fn parse_conf_state(json: &[u8]) -> Result<raftpb::ConfState, FormatError> {
    #[derive(Default, Deserialize)]
    #[serde(default, expecting = "struct Json")]
    struct ParsedConfState {
        voters: Vec<u64>,
        learners: Vec<u64>,
    }
    let ParsedConfState { voters, learners } = go_json::parse("the conf state", json)?;
    Ok(raftpb::ConfState { voters, learners, ..Default::default() })
}
