//! A driver that runs all stages of a member on the caller's thread, in the order the caller picks.

use std::mem::take;
use std::sync::Arc;
use std::time::Duration;

use crate::{FatalError, Outbox, SharedState, Stage, Stages};

pub struct Inline {
    stages: Stages,
    /// Every stage's inputs, and what the member has for the outside. The caller fills and drains it.
    pub queues: Outbox,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StageName {
    Raft,
    WalWriter,
    Apply,
    Backend,
}

impl StageName {
    pub const ALL: [StageName; 4] =
        [StageName::Raft, StageName::WalWriter, StageName::Apply, StageName::Backend];
}

impl Inline {
    pub fn new(stages: Stages) -> Inline {
        Inline { stages, queues: Outbox::default() }
    }

    pub fn shared(&self) -> &Arc<SharedState> {
        &self.stages.shared
    }

    /// Steps one stage if it has inputs or is due, and says whether it did.
    pub fn step(&mut self, stage: StageName, now: Duration) -> Result<bool, FatalError> {
        let Inline { stages, queues } = self;
        match stage {
            StageName::Raft => step_if_needed(&mut stages.raft, take(&mut queues.raft), now, queues),
            StageName::WalWriter => {
                step_if_needed(&mut stages.wal_writer, take(&mut queues.wal_writer), now, queues)
            }
            StageName::Apply => step_if_needed(&mut stages.apply, take(&mut queues.apply), now, queues),
            StageName::Backend => step_if_needed(&mut stages.backend, take(&mut queues.backend), now, queues),
        }
    }

    /// Steps until nothing more can happen without input or time.
    pub fn settle(&mut self, now: Duration) -> Result<(), FatalError> {
        while StageName::ALL
            .into_iter()
            .try_fold(false, |busy, stage| Ok::<_, FatalError>(self.step(stage, now)? || busy))?
        {}
        Ok(())
    }
}

fn step_if_needed<S: Stage>(
    stage: &mut S,
    inputs: Vec<S::Input>,
    now: Duration,
    out: &mut Outbox,
) -> Result<bool, FatalError> {
    let needed = !inputs.is_empty() || stage.deadline().is_some_and(|deadline| deadline <= now);
    if needed {
        stage.step(inputs, now, out)?;
    }
    Ok(needed)
}
