//! The inputs of the apply stage.

use std::sync::Arc;

use retcd_formats::{MemberId, Program, Term, raftpb};
use retcd_mvcc::CommittedDb;

use super::{BackendRequest, HealingInput};

pub enum ApplyInput {
    Entries(Vec<raftpb::Entry>),
    /// The term in which this member leads, if it does. This input arrives before that term's entries.
    Leading(Option<Term>),
    /// Replace everything by this snapshot, whose db has arrived.
    Install(raftpb::Snapshot),
    /// Fill this message with a snapshot, and have it sent.
    SendSnapshot(Box<raftpb::Message>),
    /// Pass this on to the backend, behind everything that is applied so far.
    Request(BackendRequest),
    /// A peer has connected, and said what it runs.
    PeerProgram(MemberId, Program),
    /// A stream from a peer has ended. The peer may come back as another program.
    PeerDisconnected(MemberId),
    /// Take a snapshot as soon as one is possible, and an entry has been applied since the last.
    TakeSnapshot,
    Healing(HealingInput),
    /// Take a last snapshot, and then have the backend stop.
    Stop,
    /// From the backend: the db has moved on, and holds `bytes` more of the batches.
    DbCommitted {
        base: Arc<CommittedDb>,
        bytes: usize,
    },
    /// From the backend: the db of the snapshot is in place.
    Installed {
        base: Arc<CommittedDb>,
        snapshot: raftpb::Snapshot,
    },
}
