//! The inputs of the Raft stage.

use std::collections::BTreeMap;

use retcd_formats::{LogIndex, MemberChange, MemberId, Term, raftpb};

use crate::Proposal;

/// About how many bytes of entries go into one message to a peer, and so into one [`RaftInput::Fetched`].
pub(crate) const MESSAGE_BYTES_MAX: usize = 1 << 20;

pub enum RaftInput {
    Propose(Vec<Proposal>),
    /// A decision that only the leader of `term` may take. It is never forwarded to a later one.
    ProposeAsLeader {
        term: Term,
        proposal: Proposal,
    },
    /// Starts a ReadIndex round. The id must never have been used before.
    ReadIndex(u64),
    Messages(Vec<raftpb::Message>),
    /// A message to this member could not be sent.
    Unreachable(MemberId),
    SnapshotSent {
        to: MemberId,
        arrived: bool,
    },
    TransferLeadership(MemberId),
    /// Asks how far each member's log has got. The answer is `None` unless this member leads.
    Progress(Box<dyn FnOnce(Option<MatchedIndexes>) + Send>),
    /// Begins a clean stop, which ends in [`Notice::Stopped`](crate::Notice::Stopped).
    Stop,

    /// From the WAL writer: every write up to the one with this number is durable.
    Persisted(u64),
    /// From the WAL writer: the entries that were asked for from `first` on, or none if they are gone.
    Fetched {
        first: LogIndex,
        entries: Vec<raftpb::Entry>,
    },
    /// From the WAL writer: the WAL no longer has the entries before `first`.
    Purged {
        first: LogIndex,
    },
    /// From apply: the entries up to `index` are applied, and have made these changes of members.
    Applied {
        index: LogIndex,
        changes: Vec<MemberChange>,
    },
    /// From the backend: the db and the `.snap` file of this member's own snapshot are durable.
    SnapshotSaved(raftpb::SnapshotMetadata),
    /// From the backend: it has made its last commit, so the WAL can be closed.
    BackendStopped,
}

/// The last entry that each member is known to have.
pub type MatchedIndexes = BTreeMap<MemberId, LogIndex>;
