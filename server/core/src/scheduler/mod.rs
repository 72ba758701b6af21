//! The one scheduler: it decides which thread steps which stage, and carries each step's effects to the others.
//!
//! Each stage has a mailbox, and one [`Worker`] whose home it is. A worker claims a stage, steps it with all that
//! has queued up, delivers the effects, and only then releases it. So a stage is never stepped by two workers at
//! once, and its effects arrive in the order of its steps.
//!
//! The scheduler starts no thread and has no clock of its own. The server runs each worker on a thread or a task. The
//! simulation runs the same workers in a seeded order, and can stop one between any two of its actions.

mod slot;
mod worker;

use std::path::PathBuf;
use std::sync::Arc;

use retcd_wal::WrittenSegment;

use self::slot::{AnySlot, Slot};
pub use self::worker::{Action, StepReport, Worker};
use crate::inputs::{ApplyInput, RaftInput, RequestsInput, WalWriterInput};
use crate::{Applier, Backend, Outbox, RaftNode, RequestsStage, SharedState, StageName, Stages, WalWriter};

/// With more proposals than this under way, the stages are better off working side by side.
const LIGHT_LOAD_PROPOSALS_MAX: usize = 4;

pub struct Scheduler {
    shared: Arc<SharedState>,
    requests: Slot<RequestsStage>,
    raft: Slot<RaftNode>,
    wal_writer: Slot<WalWriter>,
    apply: Slot<Applier>,
    backend: Slot<Backend>,
}

impl Scheduler {
    /// Nothing runs until a [`Worker`] has been made for each stage.
    pub fn new(stages: Stages) -> Arc<Scheduler> {
        Arc::new(Scheduler {
            shared: stages.shared,
            requests: Slot::new(stages.requests),
            raft: Slot::new(stages.raft),
            wal_writer: Slot::new(stages.wal_writer),
            apply: Slot::new(stages.apply),
            backend: Slot::new(stages.backend),
        })
    }

    pub fn shared(&self) -> &Arc<SharedState> {
        &self.shared
    }

    pub fn post_to_raft(&self, input: RaftInput) {
        self.raft.post(input);
    }

    pub fn post_to_apply(&self, input: ApplyInput) {
        self.apply.post(input);
    }

    pub(crate) fn post_to_requests(&self, input: RequestsInput) {
        self.requests.post(input);
    }

    /// Asks for the files of the log that a start would read: the segments, as far as they are synced, and
    /// the `.snap` file of the last snapshot if there has been one. `reply` is dropped if the member has
    /// stopped.
    pub fn list_log_files(&self, reply: impl FnOnce(Vec<WrittenSegment>, Option<PathBuf>) + Send + 'static) {
        self.wal_writer.post(WalWriterInput::ListFiles(Box::new(reply)));
    }

    /// Reports that one of those files is damaged. The member makes it unneeded by a snapshot, and proposes
    /// the entry that this may take by itself. A file that no start would read any longer is ignored.
    pub fn report_damaged_log_file(&self, path: PathBuf) {
        self.wal_writer.post(WalWriterInput::Damaged(path));
    }

    /// How many inputs wait in a stage's mailbox.
    pub fn queued_inputs(&self, stage: StageName) -> usize {
        self.slot(stage).queued_inputs()
    }

    /// Ends every stage after its current step, as a crash would. Inputs are dropped from now on, which tells
    /// whoever waits for an answer that the member has stopped.
    pub fn close(&self) {
        for stage in StageName::ALL {
            self.slot(stage).close();
        }
    }

    /// The stages that a worker goes on to step itself, if they have inputs, after it has stepped its home stage.
    ///
    /// Waking a thread costs more than a small step does. So in a lightly loaded sole voter, a write is carried
    /// to the WAL writer by one worker, and from there to its answer by another. Such a member has no heartbeat to
    /// send, and nobody waits for its WAL writer who does not also wait for its apply. No worker ever steps a stage
    /// that may block for longer than its own.
    fn stages_after(&self, home: StageName) -> &'static [StageName] {
        if !self.shared.is_sole_leader() || self.shared.pending_proposals() > LIGHT_LOAD_PROPOSALS_MAX {
            return &[];
        }
        match home {
            StageName::Requests => &[StageName::Raft],
            StageName::WalWriter => {
                &[StageName::Raft, StageName::Apply, StageName::Requests, StageName::Raft]
            }
            StageName::Raft | StageName::Apply | StageName::Backend => &[],
        }
    }

    /// Moves the inputs for one stage from `effects` to its mailbox, and says whether any were left to move. The
    /// requests stage comes last, so that Raft hears of a change of members before the client that asked for it can
    /// ask for another.
    fn deliver_next(&self, effects: &mut Outbox) -> bool {
        if !effects.wal_writer.is_empty() {
            self.wal_writer.append(&mut effects.wal_writer);
        } else if !effects.raft.is_empty() {
            self.raft.append(&mut effects.raft);
        } else if !effects.apply.is_empty() {
            self.apply.append(&mut effects.apply);
        } else if !effects.backend.is_empty() {
            self.backend.append(&mut effects.backend);
        } else if !effects.requests.is_empty() {
            self.requests.append(&mut effects.requests);
        } else {
            return false;
        }
        true
    }

    /// Wakes the home worker of each stage that has work. The stages that a client waits for come first.
    fn wake_workers(&self) {
        self.wal_writer.wake_if_needed();
        self.raft.wake_if_needed();
        self.apply.wake_if_needed();
        self.requests.wake_if_needed();
        self.backend.wake_if_needed();
    }

    fn slot(&self, stage: StageName) -> &dyn AnySlot {
        match stage {
            StageName::Requests => &self.requests,
            StageName::Raft => &self.raft,
            StageName::WalWriter => &self.wal_writer,
            StageName::Apply => &self.apply,
            StageName::Backend => &self.backend,
        }
    }
}
