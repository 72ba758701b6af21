//! A driver that runs a member's workers on the caller's thread, one whole step at a time, in the order that the
//! caller picks. Tests use it to put a member into an exact state.

use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use retcd_formats::raftpb;

use crate::{Action, FatalError, Notice, Scheduler, SharedState, StageName, Stages, Worker};

pub struct Inline {
    pub scheduler: Arc<Scheduler>,
    /// In the order of [`StageName::ALL`].
    workers: [Worker; 5],
    /// What the member has sent to its peers. The caller drains it.
    pub messages: Vec<raftpb::Message>,
    /// What the member has told the program around it. The caller drains it.
    pub notices: Vec<Notice>,
}

impl Inline {
    pub fn new(stages: Stages) -> Inline {
        let scheduler = Scheduler::new(stages);
        let workers = StageName::ALL.map(|home| Worker::new(&scheduler, home));
        Inline { scheduler, workers, messages: Vec::new(), notices: Vec::new() }
    }

    pub fn shared(&self) -> &Arc<SharedState> {
        self.scheduler.shared()
    }

    /// Steps one stage if it has inputs or is due, and says whether it did.
    pub fn step(&mut self, stage: StageName, now: Duration) -> Result<bool, FatalError> {
        let worker = &mut self.workers[stage as usize];
        loop {
            match worker.advance(&|| now, Waker::noop())? {
                Action::Stepped(report) => {
                    self.messages.extend(report.messages);
                    self.notices.extend(report.notices);
                }
                Action::Continued => {}
                Action::EndedRound { .. } => return Ok(true),
                Action::Slept { .. } | Action::Closed => return Ok(false),
            }
            worker.shorten_round();
        }
    }

    /// Steps the stages until nothing more can happen without an input or more time.
    pub fn settle(&mut self, now: Duration) -> Result<(), FatalError> {
        let mut has_stepped = true;
        while has_stepped {
            has_stepped = false;
            for stage in StageName::ALL {
                has_stepped |= self.step(stage, now)?;
            }
        }
        Ok(())
    }
}
