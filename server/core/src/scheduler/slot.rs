//! One stage with its mailbox, its claim and its sleeping worker.
//!
//! No wake-up is lost: inputs that arrive while the stage is claimed wake nobody, and whoever holds the claim calls
//! [`AnySlot::wake_if_needed`] after releasing it. A mailbox has no bound of its own, because Raft bounds the bytes
//! of all entries between proposal and apply.

use std::task::Waker;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};

use crate::{FatalError, Outbox, Stage};

/// Gives the time since any fixed moment.
pub(super) type Clock<'a> = &'a dyn Fn() -> Duration;

pub(super) struct Slot<S: Stage> {
    /// Only the worker that holds the claim locks this. It is `None` once the home worker has ended.
    stage: Mutex<Option<S>>,
    mailbox: Mutex<Mailbox<S::Input>>,
}

struct Mailbox<Input> {
    inputs: Vec<Input>,
    /// When the stage must be stepped even without inputs, as it said after its last step.
    deadline: Option<Duration>,
    is_claimed: bool,
    sleeper: Option<Sleeper>,
    is_closed: bool,
}

/// The home worker, while it has nothing to do.
struct Sleeper {
    waker: Waker,
    /// When it will wake by itself.
    until: Option<Duration>,
}

/// What came of a worker's attempt to claim and step a stage.
pub(super) enum Attempt {
    /// The worker now holds the claim. `overdue` is how long the stage's deadline had passed at `started`.
    Stepped {
        started: Duration,
        overdue: Duration,
        next_deadline: Option<Duration>,
    },
    /// The stage has no work before `until`, or another worker holds it.
    Idle {
        until: Option<Duration>,
    },
    Closed,
}

/// What a worker does with a slot, whichever stage is in it.
pub(super) trait AnySlot {
    /// Claims the stage and steps it, if it has inputs or is due. The home worker gives its `waker`, and is woken
    /// once there is work if there is none now.
    fn try_step(
        &self,
        clock: Clock<'_>,
        waker: Option<&Waker>,
        effects: &mut Outbox,
    ) -> Result<Attempt, FatalError>;

    fn release(&self, next_deadline: Option<Duration>);

    /// Wakes the home worker if the stage has inputs, or a deadline that the worker would sleep through.
    fn wake_if_needed(&self);

    fn queued_inputs(&self) -> usize;

    fn close(&self);

    /// Drops the stage, and with it its files.
    fn drop_stage(&self);
}

impl<S: Stage> Slot<S> {
    pub fn new(stage: S) -> Slot<S> {
        let deadline = stage.deadline();
        let mailbox =
            Mailbox { inputs: Vec::new(), deadline, is_claimed: false, sleeper: None, is_closed: false };
        Slot { stage: Mutex::new(Some(stage)), mailbox: Mutex::new(mailbox) }
    }

    /// Adds an input from outside the stages, and wakes the home worker.
    pub fn post(&self, input: S::Input) {
        let mut mailbox = self.mailbox.lock();
        if !mailbox.is_closed {
            mailbox.inputs.push(input);
            wake_if_needed(mailbox);
        }
    }

    /// Adds the effects of a step without waking anyone, since the worker may step this stage itself.
    pub fn append(&self, inputs: &mut Vec<S::Input>) {
        let mut mailbox = self.mailbox.lock();
        if !mailbox.is_closed {
            mailbox.inputs.append(inputs);
        }
        drop(mailbox);
        inputs.clear();
    }
}

impl<S: Stage> AnySlot for Slot<S> {
    fn try_step(
        &self,
        clock: Clock<'_>,
        waker: Option<&Waker>,
        effects: &mut Outbox,
    ) -> Result<Attempt, FatalError> {
        let mut mailbox = self.mailbox.lock();
        if mailbox.is_closed {
            return Ok(Attempt::Closed);
        }
        // The clock is read under the lock, so that no input is newer than the time of its step.
        let now = clock();
        let overdue = mailbox.deadline.and_then(|deadline| now.checked_sub(deadline));
        let has_work = !mailbox.inputs.is_empty() || overdue.is_some();
        if mailbox.is_claimed || !has_work {
            // The deadline of a claimed stage is about to change, and its claimant will then wake the sleeper.
            let until = if mailbox.is_claimed { None } else { mailbox.deadline };
            if let Some(waker) = waker {
                mailbox.sleeper = Some(Sleeper { waker: waker.clone(), until });
            }
            return Ok(Attempt::Idle { until });
        }
        if waker.is_some() {
            mailbox.sleeper = None;
        }
        mailbox.is_claimed = true;
        let inputs = std::mem::take(&mut mailbox.inputs);
        drop(mailbox);

        let mut stage = self.stage.lock();
        let Some(stage) = stage.as_mut() else { return Ok(Attempt::Closed) };
        stage.step(inputs, now, effects)?;
        Ok(Attempt::Stepped {
            started: now,
            overdue: overdue.unwrap_or_default(),
            next_deadline: stage.deadline(),
        })
    }

    fn release(&self, next_deadline: Option<Duration>) {
        let mut mailbox = self.mailbox.lock();
        mailbox.is_claimed = false;
        mailbox.deadline = next_deadline;
    }

    fn wake_if_needed(&self) {
        wake_if_needed(self.mailbox.lock());
    }

    fn queued_inputs(&self) -> usize {
        self.mailbox.lock().inputs.len()
    }

    fn close(&self) {
        let mut mailbox = self.mailbox.lock();
        mailbox.is_closed = true;
        let inputs = std::mem::take(&mut mailbox.inputs);
        let sleeper = mailbox.sleeper.take();
        // Dropping an input wakes whoever waits for its answer, which must not happen under the lock.
        drop(mailbox);
        drop(inputs);
        if let Some(sleeper) = sleeper {
            sleeper.waker.wake();
        }
    }

    fn drop_stage(&self) {
        let stage = self.stage.lock().take();
        drop(stage);
    }
}

fn wake_if_needed<Input>(mut mailbox: MutexGuard<'_, Mailbox<Input>>) {
    let Some(sleeper) = &mailbox.sleeper else { return };
    let would_oversleep =
        mailbox.deadline.is_some_and(|deadline| sleeper.until.is_none_or(|until| deadline < until));
    let has_work = !mailbox.inputs.is_empty() || would_oversleep;
    if mailbox.is_claimed || !has_work {
        return;
    }
    let sleeper = mailbox.sleeper.take().expect("it was just looked at");
    drop(mailbox);
    sleeper.waker.wake();
}
