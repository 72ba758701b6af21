//! The inputs of the requests stage: the calls of clients, and the outcomes that answer them.

use std::time::Duration;

use futures_channel::oneshot;
use retcd_formats::{LeaseId, LogIndex, Refusal, Term};
use retcd_mvcc::{LeaseStatus, WriteAnswer};

use crate::Proposal;

/// Where the answer to a call goes. A caller that has given up has dropped the other end.
pub(crate) type Responder<T> = oneshot::Sender<Result<T, Refusal>>;

pub(crate) enum RequestsInput {
    /// A write for the log. With `leading_term`, only the leader of that term may log it.
    Write { proposal: Proposal, leading_term: Option<Term>, responder: oneshot::Sender<WriteOutcome> },
    /// A linearizable read. A sole voter knows its read index without a ReadIndex round.
    Read { known_index: Option<LogIndex>, responder: Responder<()> },
    /// A question that only the leader can answer, because it alone keeps the deadlines of leases.
    Lease(LeaseId, LeaseQuestion),
    /// A request to log what is left of each lease that has not been renewed for `idle`.
    Checkpoint { idle: Duration, responder: oneshot::Sender<()> },
    /// The member is about to stop, and expires no more leases.
    StopExpiring,
    /// A write that would exceed the quota, and waits for the defragmentation that will make room.
    AwaitRoom { needed_bytes: u64, responder: oneshot::Sender<bool> },

    /// From Raft or apply: the outcome of a proposal that may be this member's.
    Outcome { id: u64, outcome: WriteOutcome },
    /// From Raft: a read that began before `id` was sent is linearizable once `index` is applied.
    ReadIndex { id: u64, index: LogIndex },
    /// From Raft: this member has learned of a new leader.
    LeaderElected,
    /// From apply: a new state has been published.
    Published,
}

/// What came of a proposal.
pub struct WriteOutcome {
    /// The index of its entry. It is `None` if the write was refused before the log, or has timed out.
    pub index: Option<LogIndex>,
    pub result: Result<WriteAnswer, Refusal>,
}

impl WriteOutcome {
    pub(crate) fn unlogged(refusal: Refusal) -> WriteOutcome {
        WriteOutcome { index: None, result: Err(refusal) }
    }
}

pub(crate) enum LeaseQuestion {
    /// The answer is the lease's TTL in seconds.
    Renew(Responder<i64>),
    TimeToLive(Responder<LeaseStatus>),
}

impl LeaseQuestion {
    pub(crate) fn is_given_up(&self) -> bool {
        match self {
            LeaseQuestion::Renew(responder) => responder.is_canceled(),
            LeaseQuestion::TimeToLive(responder) => responder.is_canceled(),
        }
    }

    pub(crate) fn refuse(self, refusal: Refusal) {
        match self {
            LeaseQuestion::Renew(responder) => _ = responder.send(Err(refusal)),
            LeaseQuestion::TimeToLive(responder) => _ = responder.send(Err(refusal)),
        }
    }
}
