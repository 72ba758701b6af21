//! A client's call that a process keeps until it ends, and the ways in which it can end.

use std::pin::Pin;
use std::sync::Arc;

use retcd_core::{AppliedState, LoggedChange, WriteOutcome};
use retcd_formats::Refusal;

use crate::history::CallStart;
use crate::model::{KeySpan, SimCaller};
use crate::wake_flag::WakeFlag;

pub struct PendingCall {
    pub start: CallStart,
    pub future: Pin<Box<dyn Future<Output = CallEnd>>>,
    pub wake_flag: WakeFlag,
}

pub enum CallEnd {
    /// The member has refused a write because its own db is full.
    OverQuota {
        db_bytes: u64,
    },
    /// The member has refused a write without proposing it, or has failed to find out whether it should.
    NotAdmitted {
        change: LoggedChange,
        caller: SimCaller,
        error: retcd_mvcc::Error,
    },
    Proposed {
        id: u64,
        change: LoggedChange,
        outcome: WriteOutcome,
    },
    Read {
        keys: KeySpan,
        state: Result<Arc<AppliedState>, Refusal>,
    },
    Renewal {
        lease: i64,
        ttl_secs: Result<i64, Refusal>,
    },
    TimeToLive {
        lease: i64,
        granted_secs: Result<i64, Refusal>,
    },
    /// The history has nothing to check of it.
    Unchecked,
}
