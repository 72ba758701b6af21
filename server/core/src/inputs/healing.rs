//! The inputs of the apply stage that concern a fence, or the replacement of the db.

use std::sync::Arc;

use futures_channel::oneshot;
use retcd_formats::{LogIndex, raftpb};
use retcd_mvcc::CommittedDb;

use crate::{Fence, ReplacementDb};

/// The error says why the attempt cannot go on.
pub(crate) type HealingReply<T> = oneshot::Sender<Result<T, String>>;

pub enum HealingInput {
    /// From the comparer: stop serving, unless the db of this generation has been replaced meanwhile.
    Fence { fence: Fence, db_generation: u64 },
    /// From the healer: keep what is needed to go on from a peer's db. The reply is the entry that it must have
    /// applied.
    BeginAttempt(HealingReply<LogIndex>),
    /// From the healer: swap this db in. The reply comes once the member serves from it.
    Offer { db: Box<ReplacementDb>, reply: HealingReply<()> },
    /// From the healer: the attempt is over, however it went.
    EndAttempt,

    /// From the backend: this damage keeps it from committing, so it drops all further batches.
    DbUnwritable(String),
    /// From the backend: the offered db is in place, or else why the old one still is.
    Replaced(Result<Arc<CommittedDb>, String>),
    /// From the WAL writer: the next entries that the new db lacks, or none if the log no longer has them.
    Refetched(Vec<raftpb::Entry>),
}
