//! What the five stages of a member have in common, and what passes between them.

use std::time::Duration;

use retcd_formats::{MemberId, raftpb};
use retcd_mvcc::{DbReader, FinishedCompaction};

use crate::FatalError;
use crate::inputs::{ApplyInput, BackendInput, RaftInput, RequestsInput, WalWriterInput};

/// A part of a member that owns its state, and sends inputs to the other stages through an [`Outbox`]. The
/// stages also share a [`SharedState`](crate::SharedState), which holds the published state and Raft's
/// status.
///
/// It is given each sender's inputs in the order they were sent. Times are durations since any fixed moment.
pub(crate) trait Stage: Send {
    type Input: Send;

    /// Takes all inputs that have arrived. There are none if the stage is stepped for its deadline.
    fn step(&mut self, inputs: Vec<Self::Input>, now: Duration, out: &mut Outbox) -> Result<(), FatalError>;

    /// When the stage must next be stepped, even if it has no inputs.
    fn deadline(&self) -> Option<Duration>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StageName {
    Requests,
    Raft,
    WalWriter,
    Apply,
    Backend,
}

impl StageName {
    pub const ALL: [StageName; 5] =
        [StageName::Requests, StageName::Raft, StageName::WalWriter, StageName::Apply, StageName::Backend];
}

/// The effects of a step: inputs for other stages, messages for peers and notices for the driver.
#[derive(Default)]
pub(crate) struct Outbox {
    pub requests: Vec<RequestsInput>,
    pub raft: Vec<RaftInput>,
    pub wal_writer: Vec<WalWriterInput>,
    pub apply: Vec<ApplyInput>,
    pub backend: Vec<BackendInput>,
    pub peers: Vec<raftpb::Message>,
    pub notices: Vec<Notice>,
}

/// What a member tells the program around it.
pub enum Notice {
    /// A new state is in [`SharedState`](crate::SharedState).
    Published,
    LeaderChanged(Option<MemberId>),
    /// The member has been fenced, or its fence has been lifted.
    FenceChanged,
    /// A snapshot for a peer. The driver must report the outcome with [`RaftInput::SnapshotSent`].
    SendSnapshot {
        message: Box<raftpb::Message>,
        db: DbReader,
    },
    /// These entries have been applied in this step.
    Applied(Vec<raftpb::Entry>),
    Did(Work),
    Count(Counter),
    /// A clean stop is complete.
    Stopped,
}

/// The slow work that a step did, for a driver that times its steps.
#[derive(Clone, Copy, Debug)]
pub enum Work {
    WalSync {
        bytes: usize,
    },
    /// `count` requests in a row that were of one kind, and all succeeded or all failed.
    Apply {
        operation: &'static str,
        succeeded: bool,
        count: u32,
    },
    DbCommit,
    Compaction(FinishedCompaction),
    Snapshot,
}

/// A metric that is to go up by one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Counter {
    ProposalsFailed,
    ReadIndexesFailed,
    ReadIndexesSlow,
    LeasesExpired,
}
