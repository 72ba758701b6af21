//! What the four stages of a member have in common, and what passes between them.

use std::time::Duration;

use retcd_formats::{MemberId, Refusal, raftpb};
use retcd_mvcc::{Swept, Tables, WriteAnswer};

use crate::{ApplyInput, BackendInput, FatalError, RaftInput, WalWriterInput};

/// A part of a member that owns its state and talks to the others only through its [`Outbox`].
/// The driver gives it inputs in the order they were sent, and times since any fixed moment.
pub trait Stage: Send {
    type Input: Send;

    /// Takes whatever has arrived, which is nothing if it is called for its deadline.
    fn step(&mut self, inputs: Vec<Self::Input>, now: Duration, out: &mut Outbox) -> Result<(), FatalError>;

    /// When it must next be stepped, inputs or not.
    fn deadline(&self) -> Option<Duration>;
}

/// The effects of a step. The driver delivers them in the order of these fields, so that Raft hears of
/// a membership change before the client that asked for it can ask for another.
#[derive(Default)]
pub struct Outbox {
    pub peers: Vec<raftpb::Message>,
    pub wal_writer: Vec<WalWriterInput>,
    pub raft: Vec<RaftInput>,
    pub apply: Vec<ApplyInput>,
    pub backend: Vec<BackendInput>,
    pub notices: Vec<Notice>,
}

/// What a member tells the program around it.
pub enum Notice {
    /// The outcome of a proposal that may be this member's.
    Answer {
        id: u64,
        /// Of its entry, if it got one.
        index: Option<u64>,
        result: Result<WriteAnswer, Refusal>,
    },
    /// A read that began before this id was sent is linearizable once `index` is applied.
    ReadIndex {
        id: u64,
        index: u64,
    },
    /// A new state is in [`SharedState`](crate::SharedState).
    Published,
    LeaderChanged(Option<MemberId>),
    /// A snapshot for a peer. The outcome must be reported with [`RaftInput::SnapshotSent`].
    SendSnapshot {
        message: Box<raftpb::Message>,
        db: Tables,
    },
    Did(Work),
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
    Commit,
    Compaction(Swept),
    Snapshot,
}
