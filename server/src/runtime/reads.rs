//! ReadIndex rounds. A read joins only a round that starts after it has arrived, and all the reads
//! that arrive during one round share the next.

use std::time::{Duration, Instant};

use futures_channel::oneshot;
use retcd_core::RaftInput;
use retcd_formats::{Refusal, RequestIds};
use retcd_telemetry::metrics::events as metrics;

/// Raft drops a request without a word, and so may the network.
const RESEND_INTERVAL: Duration = Duration::from_millis(500);

pub type ReadReply = oneshot::Sender<Result<u64, Refusal>>;

#[derive(Default)]
pub(super) struct Reads {
    next: Vec<(ReadReply, Instant)>,
    current: Vec<(ReadReply, Instant)>,
    /// Every id under which the current round has been sent. An answer to any of them will do.
    ids: Vec<u64>,
    /// `None` if the round is to be sent at once.
    resend_at: Option<Instant>,
}

impl Reads {
    pub fn submit(&mut self, reply: ReadReply, deadline: Instant) {
        self.next.push((reply, deadline));
    }

    pub fn is_idle(&self) -> bool {
        self.current.is_empty() && self.next.is_empty()
    }

    pub fn has_unsent(&self) -> bool {
        if self.current.is_empty() { !self.next.is_empty() } else { self.resend_at.is_none() }
    }

    pub fn send(&mut self, ids: &RequestIds, now: Instant, out: &mut Vec<RaftInput>) {
        if !self.has_unsent() {
            return;
        }
        if self.current.is_empty() {
            std::mem::swap(&mut self.current, &mut self.next);
            self.ids.clear();
        }
        let id = ids.next();
        self.ids.push(id);
        self.resend_at = Some(now + RESEND_INTERVAL);
        out.push(RaftInput::ReadIndex(id));
    }

    pub fn confirm(&mut self, id: u64, index: u64) {
        if self.ids.contains(&id) {
            self.ids.clear();
            self.current.drain(..).for_each(|(reply, _)| _ = reply.send(Ok(index)));
        }
    }

    pub fn leader_changed(&mut self) {
        if !self.current.is_empty() {
            tracing::info!("first commit in current term: resending ReadIndex request");
        }
        self.resend_at = None;
    }

    pub fn tick(&mut self, now: Instant) {
        let is_over = |(reply, deadline): &mut (ReadReply, Instant)| *deadline <= now || reply.is_canceled();
        let over = self.current.extract_if(.., is_over).chain(self.next.extract_if(.., is_over));
        if over.filter_map(|(reply, _)| reply.send(Err(Refusal::Timeout)).ok()).count() > 0 {
            metrics::READ_INDEXES_FAILED.inc();
            tracing::warn!("timed out waiting for read index response (local node might have slow network)");
        }
        if !self.current.is_empty() && self.resend_at.take_if(|time| *time <= now).is_some() {
            metrics::READ_INDEXES_SLOW.inc();
            tracing::warn!("sent-request-id" = self.ids.last(), "retry-timeout" = ?RESEND_INTERVAL, "waiting for ReadIndex response took too long, retrying");
        }
    }
}

#[cfg(test)]
mod tests {
    use retcd_formats::MemberId;

    use super::*;

    #[test]
    fn a_read_never_takes_the_answer_to_a_round_that_began_before_it() {
        let (mut reads, ids, now) = (Reads::default(), RequestIds::new(MemberId(1), 0), Instant::now());
        let send = |reads: &mut Reads| {
            let mut out = Vec::new();
            reads.send(&ids, now, &mut out);
            out.pop().map(|input| if let RaftInput::ReadIndex(id) = input { id } else { unreachable!() })
        };
        let submit = |reads: &mut Reads| {
            let (reply, answer) = oneshot::channel();
            reads.submit(reply, now + Duration::from_secs(7));
            answer
        };
        let mut early = submit(&mut reads);
        let first = send(&mut reads).unwrap();
        let mut late = submit(&mut reads);
        assert_eq!(send(&mut reads), None);

        reads.tick(now + RESEND_INTERVAL);
        let retry = send(&mut reads).unwrap();
        assert_ne!(retry, first);
        reads.confirm(first, 5);
        let second = send(&mut reads).unwrap();
        reads.confirm(retry, 6);
        assert_eq!((early.try_recv(), late.try_recv()), (Ok(Some(Ok(5))), Ok(None)));
        reads.confirm(second, 7);
        assert_eq!(late.try_recv(), Ok(Some(Ok(7))));
    }
}
