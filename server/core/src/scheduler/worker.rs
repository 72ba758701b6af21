//! What one thread of a member does, as a series of small actions.
//!
//! A round begins with a step of the worker's home stage. It goes on with the stages that the scheduler names
//! next, and ends by waking the workers of all stages that still have work. Each action touches one stage or one
//! mailbox, so a driver that interleaves the actions of several workers can produce every order that threads can.

use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;
use std::vec::Drain;

use retcd_formats::raftpb;

use super::Scheduler;
use super::slot::{Attempt, Clock};
use crate::{FatalError, Notice, Outbox, StageName};

/// Dropping a worker ends its home stage.
pub struct Worker {
    scheduler: Arc<Scheduler>,
    home: StageName,
    /// The deadline that the home stage gave after this worker's last step of it.
    home_deadline: Option<Duration>,
    /// The stage that has been stepped, and whose effects are not all delivered yet.
    claim: Option<Claim>,
    effects: Outbox,
    /// The stages that are left in this round, or `None` between rounds.
    rest_of_round: Option<&'static [StageName]>,
}

struct Claim {
    stage: StageName,
    next_deadline: Option<Duration>,
}

/// What a worker has just done.
pub enum Action<'a> {
    /// It has stepped a stage. The driver carries out the report before it advances the worker again.
    Stepped(StepReport<'a>),
    /// It has done something that does not concern the driver.
    Continued,
    /// It has ended a round, so this is the moment to let other tasks run.
    EndedRound { home_deadline: Option<Duration> },
    /// It has nothing to do until its waker is woken, or until the given time.
    Slept { until: Option<Duration> },
    /// The scheduler is closed, and the worker can be dropped.
    Closed,
}

/// The effects of a step that leave the core.
pub struct StepReport<'a> {
    pub stage: StageName,
    pub started: Duration,
    /// How long the stage's deadline had passed when it was stepped.
    pub overdue: Duration,
    pub messages: Drain<'a, raftpb::Message>,
    pub notices: Drain<'a, Notice>,
}

impl Worker {
    pub fn new(scheduler: &Arc<Scheduler>, home: StageName) -> Worker {
        Worker {
            scheduler: Arc::clone(scheduler),
            home,
            home_deadline: None,
            claim: None,
            effects: Outbox::default(),
            rest_of_round: None,
        }
    }

    /// Does the next action. After an error the member cannot go on, and the driver closes the scheduler. None of
    /// the failed step's effects is delivered, and its stage stays claimed, so it is never stepped again.
    pub fn advance(&mut self, clock: &dyn Fn() -> Duration, waker: &Waker) -> Result<Action<'_>, FatalError> {
        if let Some(claim) = &self.claim {
            let has_delivered = self.scheduler.deliver_next(&mut self.effects);
            if !has_delivered {
                self.scheduler.slot(claim.stage).release(claim.next_deadline);
                self.claim = None;
            }
            return Ok(Action::Continued);
        }
        match self.rest_of_round {
            None => self.try_step(self.home, clock, Some(waker)),
            Some([stage, rest @ ..]) => {
                self.rest_of_round = Some(rest);
                self.try_step(*stage, clock, None)
            }
            Some([]) => {
                self.rest_of_round = None;
                self.scheduler.wake_workers();
                Ok(Action::EndedRound { home_deadline: self.home_deadline })
            }
        }
    }

    /// Leaves the other stages of this round to their own workers.
    pub(crate) fn shorten_round(&mut self) {
        if self.rest_of_round.is_some() {
            self.rest_of_round = Some(&[]);
        }
    }

    /// `waker` is given for the home stage, whose step begins a round.
    fn try_step(
        &mut self,
        stage: StageName,
        clock: Clock<'_>,
        waker: Option<&Waker>,
    ) -> Result<Action<'_>, FatalError> {
        let is_home = stage == self.home;
        match self.scheduler.slot(stage).try_step(clock, waker, &mut self.effects)? {
            Attempt::Closed => Ok(Action::Closed),
            Attempt::Idle { until } if is_home => Ok(Action::Slept { until }),
            Attempt::Idle { .. } => Ok(Action::Continued),
            Attempt::Stepped { started, overdue, next_deadline } => {
                self.claim = Some(Claim { stage, next_deadline });
                if is_home {
                    self.home_deadline = next_deadline;
                    self.rest_of_round = Some(self.scheduler.stages_after(stage));
                }
                let messages = self.effects.peers.drain(..);
                let notices = self.effects.notices.drain(..);
                Ok(Action::Stepped(StepReport { stage, started, overdue, messages, notices }))
            }
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let slot = self.scheduler.slot(self.home);
        slot.close();
        slot.drop_stage();
    }
}
