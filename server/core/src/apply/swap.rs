//! Swaps in the db that the healer offers, and applies to it the entries that it lacks.
//!
//! A peer's db is behind by the time it has arrived and been checked. So from the beginning of an attempt no
//! snapshot is taken, which keeps the newer entries in the WAL, and a db is taken only if its last entry lies
//! between that beginning and the last entry that apply has had. A crash at any moment then leaves a dir that
//! any start can recover. Until the new db has caught up, nothing of it is exposed, and Raft is told nothing.

use std::sync::Arc;
use std::time::Duration;

use retcd_formats::{LogIndex, Term, raftpb};
use retcd_mvcc::{CommittedDb, Store};

use super::{Applier, Wait};
use crate::inputs::{ApplyInput, BackendInput, HealingInput, HealingReply, WalWriterInput};
use crate::machine::StateMachine;
use crate::{Cluster, FatalError, Outbox, ReplacementDb};

/// How long an offered db waits for this member to get its last entry, and to be a follower.
const OFFER_PATIENCE: Duration = Duration::from_secs(30);
const OVERTAKEN: &str = "a snapshot from the leader has overtaken it";

pub(super) struct HealingAttempt {
    /// The cluster and the term at the beginning, and after each entry that has changed either. A db cannot
    /// say what they were at its last entry, since etcd up to 3.5 does not keep those rows up to date.
    marks: Vec<ClusterMark>,
    offer: Option<OfferedDb>,
}

#[derive(Clone)]
struct ClusterMark {
    index: LogIndex,
    term: Term,
    cluster: Arc<Cluster>,
}

struct OfferedDb {
    db: Box<ReplacementDb>,
    reply: HealingReply<()>,
    expires: Duration,
}

/// What apply keeps while the backend puts the offered db in place.
pub(super) struct PendingSwap {
    store: Store,
    mark: ClusterMark,
    reply: HealingReply<()>,
}

/// The new db is in place, and lacks the entries up to `until`.
pub(super) struct CatchUp {
    until: LogIndex,
    /// `None` once the catch-up has been given up. Entries are then dropped, since what comes next is a
    /// snapshot from the leader or the end.
    reply: Option<HealingReply<()>>,
}

impl HealingAttempt {
    /// Takes note of the entry that `machine` has just applied.
    pub fn note(&mut self, machine: &StateMachine) {
        let is_as_before =
            |mark: &ClusterMark| mark.term == machine.term && Arc::ptr_eq(&mark.cluster, &machine.cluster);
        if !self.marks.last().is_some_and(is_as_before) {
            let cluster = Arc::clone(&machine.cluster);
            self.marks.push(ClusterMark { index: machine.index, term: machine.term, cluster });
        }
    }

    pub fn deadline(&self) -> Option<Duration> {
        self.offer.as_ref().map(|offer| offer.expires)
    }

    fn mark_at(&self, index: LogIndex) -> Option<ClusterMark> {
        self.marks.iter().rfind(|mark| mark.index <= index).cloned()
    }
}

impl CatchUp {
    pub fn is_given_up(&self) -> bool {
        self.reply.is_none()
    }
}

impl Applier {
    /// Handles an answer of the backend or the WAL writer at once, and gives any other input back.
    pub(super) fn handle_healing_answer(
        &mut self,
        input: HealingInput,
        out: &mut Outbox,
    ) -> Result<Option<HealingInput>, FatalError> {
        match input {
            HealingInput::DbUnwritable(damage) => {
                self.shared.condition.update(|status| status.unwritable = Some(damage))
            }
            HealingInput::Replaced(outcome) => self.finish_swap(outcome, out)?,
            HealingInput::Refetched(entries) => self.take_refetched(entries),
            request => return Ok(Some(request)),
        }
        Ok(None)
    }

    /// Handles a request of the healer or the comparer, in its turn among the entries.
    pub(super) fn handle_healing_request(&mut self, input: HealingInput, now: Duration, out: &mut Outbox) {
        match input {
            HealingInput::Fence { fence, db_generation } => {
                if db_generation == self.shared.condition.status().db_generation {
                    self.fence(fence, now, out);
                }
            }
            HealingInput::BeginAttempt(reply) => _ = reply.send(self.begin_attempt()),
            HealingInput::Offer { db, reply } => match &mut self.attempt {
                Some(attempt) => attempt.offer = Some(OfferedDb { db, reply, expires: now + OFFER_PATIENCE }),
                None => _ = reply.send(Err(OVERTAKEN.to_owned())),
            },
            HealingInput::EndAttempt => {
                self.end_attempt();
                self.snapshot_if_due(now, out);
            }
            HealingInput::DbUnwritable(_) | HealingInput::Replaced(_) | HealingInput::Refetched(_) => {
                unreachable!("these never wait")
            }
        }
    }

    fn begin_attempt(&mut self) -> Result<LogIndex, String> {
        if self.catch_up.is_some() {
            return Err(OVERTAKEN.to_owned());
        }
        let mut attempt = HealingAttempt { marks: Vec::new(), offer: None };
        attempt.note(&self.machine);
        self.attempt = Some(attempt);
        Ok(self.machine.index)
    }

    pub(super) fn end_attempt(&mut self) {
        self.shared.condition.set_must_follow(false);
        if let Some(HealingAttempt { offer: Some(offer), .. }) = self.attempt.take() {
            _ = offer.reply.send(Err(OVERTAKEN.to_owned()));
        }
    }

    pub(super) fn refuse_expired_offer(&mut self, now: Duration) {
        let Some(attempt) = &mut self.attempt else { return };
        let Some(offer) = attempt.offer.take_if(|offer| offer.expires <= now) else { return };
        let obstacle = if self.leads {
            "no other member has taken the lead from this one".to_owned()
        } else {
            format!("this member's log has not reached entry {}, which its db has applied", offer.db.index())
        };
        _ = offer.reply.send(Err(obstacle));
    }

    /// Takes the next step of a swap, if one is possible. Apply must not be waiting for anything.
    pub(super) fn advance_swap(&mut self, now: Duration, out: &mut Outbox) {
        match &self.catch_up {
            None => self.begin_swap_if_ready(out),
            Some(catch_up) if catch_up.is_given_up() => {}
            Some(catch_up) if self.machine.index < catch_up.until => {
                let next = self.machine.index.next();
                let has_next = matches!(
                    self.backlog.front(),
                    Some(ApplyInput::Entries(entries)) if entries[0].log_index() == next
                );
                if !has_next {
                    out.wal_writer.push(WalWriterInput::Refetch(next..catch_up.until.next()));
                    self.wait = Some(Wait::Log);
                }
            }
            Some(_) => self.finish_catch_up(now, out),
        }
    }

    fn begin_swap_if_ready(&mut self, out: &mut Outbox) {
        let Some(attempt) = &mut self.attempt else { return };
        let Some(index) = attempt.offer.as_ref().map(|offer| offer.db.index()) else { return };
        // A contested entry must never be decided anew, so the db must have it already.
        let mark = attempt.mark_at(index).filter(|_| index >= self.machine.contested.last_index);
        // A leader has deadlines of leases that would be lost with its store.
        if mark.is_some() && (self.leads || self.machine.index < index) {
            self.shared.condition.set_must_follow(true);
            return;
        }
        let OfferedDb { db, reply, .. } = attempt.offer.take().expect("it was just looked at");
        let Some(mark) = mark else {
            _ = reply.send(Err(format!("its db ends at entry {index}, which is too far back")));
            return;
        };
        self.shared.condition.update(|status| status.db_generation += 1);
        let ReplacementDb { committer, store } = *db;
        out.backend.push(BackendInput::Replace(Box::new(committer)));
        self.wait = Some(Wait::Replace(Box::new(PendingSwap { store, mark, reply })));
    }

    fn finish_swap(
        &mut self,
        outcome: Result<Arc<CommittedDb>, String>,
        out: &mut Outbox,
    ) -> Result<(), FatalError> {
        let Some(Wait::Replace(swap)) = self.wait.take() else {
            unreachable!("the backend replaces the db only while apply waits for that")
        };
        let PendingSwap { mut store, mark, reply } = *swap;
        let base = match outcome {
            Ok(base) => base,
            Err(obstacle) => {
                _ = reply.send(Err(obstacle));
                return Ok(());
            }
        };
        store.rebase(Arc::clone(&base));
        // Only the db records a downgrade, so a member that has started without one does not know of it.
        let downgrade = Cluster::load(&base.reader, mark.cluster.assumed)?.downgrade;
        let cluster = Cluster { downgrade, ..Cluster::clone(&mark.cluster) };
        self.catch_up = Some(CatchUp { until: self.machine.index, reply: Some(reply) });
        self.attempt = None;
        self.replace_machine(store, cluster, mark.term)?;
        self.stage_batch(out);
        Ok(())
    }

    fn take_refetched(&mut self, entries: Vec<raftpb::Entry>) {
        assert!(
            matches!(self.wait, Some(Wait::Log)),
            "entries are read back only while apply waits for them"
        );
        self.wait = None;
        if entries.is_empty() {
            self.give_up_catch_up();
        } else {
            self.backlog.push_front(ApplyInput::Entries(entries));
        }
    }

    pub(super) fn give_up_catch_up(&mut self) {
        if let Some(catch_up) = &mut self.catch_up
            && let Some(reply) = catch_up.reply.take()
        {
            _ = reply.send(Err(OVERTAKEN.to_owned()));
        }
    }

    fn finish_catch_up(&mut self, now: Duration, out: &mut Outbox) {
        let reply =
            self.catch_up.take().and_then(|catch_up| catch_up.reply).expect("a catch-up is under way");
        self.shared.condition.set_must_follow(false);
        if self.only_follows {
            _ = reply.send(Err("its db has become damaged on this member's disk".to_owned()));
            return;
        }
        self.serve_from_new_db(out);
        self.snapshot_if_due(now, out);
        _ = reply.send(Ok(()));
    }
}
