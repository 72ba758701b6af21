//! Linearizable reads, by Raft's ReadIndex protocol.
//!
//! In a round, the leader notes its commit index and has a quorum confirm that it still leads. A read joins only
//! a round that starts after the read has arrived, so that index covers every write that was answered before the
//! read began. The read may go ahead once this member has applied the index. All reads that arrive during one
//! round share the next. No read trusts a clock.

use std::sync::Arc;
use std::time::Duration;

use futures_channel::oneshot;
use retcd_formats::{LogIndex, Refusal};

use crate::inputs::{RaftInput, Responder};
use crate::{Counter, Notice, Outbox, SharedState, StageSettings};

/// How long to wait before repeating a ReadIndex request. Raft drops one silently while there is no leader, and
/// the network can lose it.
const RESEND_INTERVAL: Duration = Duration::from_millis(500);

pub(super) struct Reads {
    shared: Arc<SharedState>,
    timeout: Duration,
    round: Option<ReadRound>,
    /// The reads that arrived after the current round had started.
    next_round: Vec<UnconfirmedRead>,
    /// The reads that have their index, and wait for apply to reach it.
    confirmed: Vec<ConfirmedRead>,
}

struct ReadRound {
    reads: Vec<UnconfirmedRead>,
    started: Duration,
    /// Every id under which the round has been sent. All were sent after its reads arrived, so any will do.
    ids: Vec<u64>,
    /// When to send it again, or `None` if it is to be sent at once.
    resend_at: Option<Duration>,
}

struct UnconfirmedRead {
    reader: Reader,
    deadline: Duration,
}

enum Reader {
    /// A client, which is answered once the index is applied.
    Client(Responder<()>),
    /// A call about a lease, which is given the index and decides for itself how far apply must be.
    LeaseCall(Responder<LogIndex>),
}

struct ConfirmedRead {
    index: LogIndex,
    responder: Responder<()>,
    deadline: Duration,
}

impl Reads {
    pub fn new(shared: Arc<SharedState>, settings: &StageSettings) -> Reads {
        let timeout = settings.request_timeout();
        Reads { shared, timeout, round: None, next_round: Vec::new(), confirmed: Vec::new() }
    }

    pub fn submit(&mut self, known_index: Option<LogIndex>, responder: Responder<()>, now: Duration) {
        self.enqueue(Reader::Client(responder), known_index, now);
    }

    /// Asks for the commit index of a leader whom a quorum confirms after this moment.
    pub fn request_index(&mut self, now: Duration) -> oneshot::Receiver<Result<LogIndex, Refusal>> {
        let (responder, index) = oneshot::channel();
        self.enqueue(Reader::LeaseCall(responder), self.shared.local_read_index(), now);
        index
    }

    pub fn has_unsent(&self) -> bool {
        match &self.round {
            Some(round) => round.resend_at.is_none(),
            None => !self.next_round.is_empty(),
        }
    }

    /// Starts the next round, or repeats the current one if that is due.
    pub fn send(&mut self, now: Duration, out: &mut Outbox) {
        if !self.has_unsent() {
            return;
        }
        let round = self.round.get_or_insert_with(|| {
            let reads = std::mem::take(&mut self.next_round);
            ReadRound { reads, started: now, ids: Vec::new(), resend_at: None }
        });
        let id = self.shared.request_ids.next();
        round.ids.push(id);
        round.resend_at = Some(now + RESEND_INTERVAL);
        out.raft.push(RaftInput::ReadIndex(id));
    }

    /// Takes Raft's answer. One to an earlier round is ignored, since its index may be too old for these reads.
    pub fn confirm(&mut self, id: u64, index: LogIndex, now: Duration) {
        let Some(round) = self.round.take_if(|round| round.ids.contains(&id)) else { return };
        self.shared.timeline.note_read_round(round.started, now);
        let applied = self.shared.state().applied;
        for read in round.reads {
            self.give_index(read.reader, index, applied, now);
        }
    }

    /// Answers the reads whose index has been applied.
    pub fn answer_applied(&mut self) {
        let applied = self.shared.state().applied;
        for read in self.confirmed.extract_if(.., |read| read.index <= applied) {
            _ = read.responder.send(Ok(()));
        }
    }

    /// The old leader has taken the current round with it, so the round is sent again at once.
    pub fn leader_elected(&mut self) {
        if let Some(round) = &mut self.round {
            // The wording is etcd's, which resends at the new leader's first commit.
            tracing::info!("first commit in current term: resending ReadIndex request");
            round.resend_at = None;
        }
    }

    /// Ends the reads that have timed out or whose callers have given up, and notices a round that is overdue.
    pub fn tick(&mut self, now: Duration, out: &mut Outbox) {
        let is_over = |read: &mut ConfirmedRead| read.deadline <= now || read.responder.is_canceled();
        for read in self.confirmed.extract_if(.., is_over) {
            _ = read.responder.send(Err(Refusal::Timeout));
        }

        let mut timed_out = end_overdue(&mut self.next_round, now);
        if let Some(round) = &mut self.round {
            timed_out += end_overdue(&mut round.reads, now);
        }
        if timed_out > 0 {
            out.notices.push(Notice::Count(Counter::ReadIndexesFailed));
            tracing::warn!("timed out waiting for read index response (local node might have slow network)");
        }

        let Some(round) = &mut self.round else { return };
        if round.reads.is_empty() {
            self.round = None;
        } else if round.resend_at.is_some_and(|time| time <= now) {
            round.resend_at = None;
            out.notices.push(Notice::Count(Counter::ReadIndexesSlow));
            tracing::warn!(
                "sent-request-id" = round.ids.last(),
                "retry-timeout" = ?RESEND_INTERVAL,
                "waiting for ReadIndex response took too long, retrying"
            );
        }
    }

    fn enqueue(&mut self, reader: Reader, known_index: Option<LogIndex>, now: Duration) {
        match known_index {
            Some(index) => self.give_index(reader, index, self.shared.state().applied, now),
            None => self.next_round.push(UnconfirmedRead { reader, deadline: now + self.timeout }),
        }
    }

    fn give_index(&mut self, reader: Reader, index: LogIndex, applied: LogIndex, now: Duration) {
        match reader {
            Reader::LeaseCall(responder) => _ = responder.send(Ok(index)),
            Reader::Client(responder) if index <= applied => _ = responder.send(Ok(())),
            Reader::Client(responder) => {
                self.confirmed.push(ConfirmedRead { index, responder, deadline: now + self.timeout })
            }
        }
    }
}

impl Reader {
    fn has_given_up(&self) -> bool {
        match self {
            Reader::Client(responder) => responder.is_canceled(),
            Reader::LeaseCall(responder) => responder.is_canceled(),
        }
    }

    fn time_out(self) {
        match self {
            Reader::Client(responder) => _ = responder.send(Err(Refusal::Timeout)),
            Reader::LeaseCall(responder) => _ = responder.send(Err(Refusal::Timeout)),
        }
    }
}

/// Drops the reads whose callers have given up, times out those past their deadline, and counts the latter.
fn end_overdue(reads: &mut Vec<UnconfirmedRead>, now: Duration) -> usize {
    reads.retain(|read| !read.reader.has_given_up());
    let mut timed_out = 0;
    for read in reads.extract_if(.., |read| read.deadline <= now) {
        read.reader.time_out();
        timed_out += 1;
    }
    timed_out
}
