//! The hashes by which two members compare their states.

use std::ops::Bound;

use retcd_formats::hash::RowHasher;
use retcd_formats::{Refusal, Revision};
use retcd_mvcc::KvHash;

use crate::AppliedState;

/// A peer's answer to the question for its hashes at a revision.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PeerDigest {
    /// The peer has applied all that is committed, and still has no such revision.
    NotReached,
    Reached(Digest),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Digest {
    /// The peer's newest revision.
    pub revision: Revision,
    /// The hash of its keys, as the HashKV call gives it.
    pub keys_hash: u32,
    pub compact_revision: Revision,
    /// `None` from etcd, which has no such hashes.
    pub tables: Option<TableHashes>,
}

/// Accounts and leases have no history, so these are hashes of the newest state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TableHashes {
    pub accounts: u32,
    pub leases: u32,
}

impl PeerDigest {
    /// Hashes a member's state for a peer. It reads the whole history, and so may block for long.
    pub fn of(state: &AppliedState, revision: Revision) -> Result<PeerDigest, String> {
        let tables = Some(TableHashes::of(state));
        let hash = match state.view.hash_kv(revision) {
            Ok(hash) => hash,
            Err(retcd_mvcc::Error::Refused(Refusal::FutureRevision)) => return Ok(PeerDigest::NotReached),
            Err(error) => return Err(error.to_string()),
        };
        Ok(PeerDigest::Reached(Digest {
            revision: state.view.revision(),
            keys_hash: hash.hash,
            compact_revision: hash.compact_revision,
            tables,
        }))
    }
}

impl Digest {
    /// The revision to ask a peer for, to compare with `own`. Asked for the revision of a compaction, a peer
    /// gives the hash that it made before that compaction. So in that case it is asked for its newest.
    pub(super) fn revision_to_ask(own: KvHash) -> Revision {
        if own.revision == own.compact_revision { Revision::CURRENT } else { own.revision }
    }

    /// Whether this answer may be the hash that the peer has kept of a compaction at revision 0. A peer gives
    /// that one when it is asked for its newest, and it says nothing of the peer's present state.
    pub(super) fn may_be_of_compaction_at_zero(&self, own: KvHash) -> bool {
        Digest::revision_to_ask(own) == Revision::CURRENT
            && self.compact_revision < Revision::ZERO
            && own.compact_revision >= Revision::ZERO
    }

    /// Whether this answer to [`Digest::revision_to_ask`] covers the same rows as `own`.
    pub(super) fn is_comparable_with(&self, own: KvHash) -> bool {
        let is_of_same_revision =
            Digest::revision_to_ask(own) == own.revision || self.revision == own.revision;
        is_of_same_revision && self.compact_revision == own.compact_revision
    }
}

impl TableHashes {
    pub(super) fn of(state: &AppliedState) -> TableHashes {
        // A lease's TTL is left out, since its minimum follows each member's own election timeout.
        let mut leases = RowHasher::default();
        for id in state.leases.ids_from(Bound::Unbounded, usize::MAX) {
            leases.row(&id.0.to_be_bytes(), &[]);
        }
        TableHashes { accounts: state.auth.hash(), leases: leases.finish() }
    }
}
