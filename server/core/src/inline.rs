//! A driver that runs all stages of a member on the caller's thread, in the order the caller picks.

use std::mem::take;
use std::sync::Arc;
use std::time::Duration;

use crate::{Board, Halt, Outbox, Stage, Stages};

pub struct Inline {
    stages: Stages,
    /// Every stage's inputs, and what the member has for the outside. The caller fills and drains it.
    pub queues: Outbox,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StageName {
    Raft,
    Journal,
    Apply,
    Storage,
}

impl StageName {
    pub const ALL: [StageName; 4] =
        [StageName::Raft, StageName::Journal, StageName::Apply, StageName::Storage];
}

impl Inline {
    pub fn new(stages: Stages) -> Inline {
        Inline { stages, queues: Outbox::default() }
    }

    pub fn board(&self) -> &Arc<Board> {
        &self.stages.board
    }

    /// Steps one stage if it has inputs or is due, and says whether it did.
    pub fn step(&mut self, stage: StageName, now: Duration) -> Result<bool, Halt> {
        let Inline { stages, queues } = self;
        match stage {
            StageName::Raft => step_if_needed(&mut stages.raft, take(&mut queues.raft), now, queues),
            StageName::Journal => step_if_needed(&mut stages.journal, take(&mut queues.journal), now, queues),
            StageName::Apply => step_if_needed(&mut stages.apply, take(&mut queues.apply), now, queues),
            StageName::Storage => step_if_needed(&mut stages.storage, take(&mut queues.storage), now, queues),
        }
    }

    /// Steps until nothing more can happen without input or time.
    pub fn settle(&mut self, now: Duration) -> Result<(), Halt> {
        while StageName::ALL
            .into_iter()
            .try_fold(false, |busy, stage| Ok::<_, Halt>(self.step(stage, now)? || busy))?
        {}
        Ok(())
    }
}

fn step_if_needed<S: Stage>(
    stage: &mut S,
    inputs: Vec<S::Input>,
    now: Duration,
    out: &mut Outbox,
) -> Result<bool, Halt> {
    let needed = !inputs.is_empty() || stage.deadline().is_some_and(|deadline| deadline <= now);
    if needed {
        stage.step(inputs, now, out)?;
    }
    Ok(needed)
}
