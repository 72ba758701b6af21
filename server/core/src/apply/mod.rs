//! The apply stage, which turns committed entries into a new state, watch events and answers.
//!
//! The `machine` module applies each entry. This module decides when its results are exposed, and `snapshots`
//! takes and installs snapshots.
//!
//! Most entries are exposed as soon as they are applied, since a replay would apply them alike. The outcome
//! of a contested entry depends on what the peers run, so its batch is held back until the db has it.

mod peer_programs;
mod snapshots;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use retcd_formats::{LogIndex, MemberChange, Term, raftpb};

use self::peer_programs::PeerProgramTracker;
use self::snapshots::LastSnapshot;
use crate::inputs::{ApplyInput, BackendInput, RaftInput, RequestsInput, WriteOutcome};
use crate::machine::{ApplyContext, ApplyOutcome, StateMachine};
use crate::{FatalError, Notice, Outbox, SharedState, Stage, StageSettings, Work};

/// Apply pauses while the backend has this many bytes of batches still to commit.
const OVERLAY_BYTES_MAX: usize = 64 << 20;
/// How often a compaction that waits for readers checks whether it can go on.
const COMPACTION_RETRY: Duration = Duration::from_millis(50);
/// How often apply checks whether it still has to wait for peers.
const PEERS_RETRY: Duration = Duration::from_millis(50);

pub(crate) struct Applier {
    machine: StateMachine,
    shared: Arc<SharedState>,
    settings: StageSettings,
    seeds: fastrand::Rng,
    peers: PeerProgramTracker,
    /// The inputs that cannot be handled yet, because the overlay is full or apply waits. They keep their
    /// order.
    backlog: VecDeque<ApplyInput>,
    /// The size of the batches that have gone to the backend, and are not yet committed.
    overlay_bytes: usize,
    wait: Option<Wait>,
    /// The term in which this member leads, until its first entry is applied and the lessor is promoted.
    leading_term: Option<Term>,
    last_snapshot: LastSnapshot,
    next_compaction_step: Option<Duration>,
}

/// Why no further entry is applied for now.
enum Wait {
    /// The backend is putting the db of a snapshot in place.
    Install,
    /// The next entry is contested, and peers may still say what they run.
    Peers { next_check: Duration },
    /// The backend is committing a batch with a contested entry.
    DbCommit(AppliedBatch),
}

/// What the other stages are told of a batch of entries, besides the new state.
struct AppliedBatch {
    answers: Vec<RequestsInput>,
    changes: Vec<MemberChange>,
    /// Whether the batch has downgraded the cluster's version.
    lowered_version: bool,
}

impl Stage for Applier {
    type Input = ApplyInput;

    fn step(&mut self, inputs: Vec<ApplyInput>, now: Duration, out: &mut Outbox) -> Result<(), FatalError> {
        let mut rebased = false;
        for input in inputs {
            match input {
                ApplyInput::DbCommitted { base, bytes } => {
                    self.machine.store.rebase(base);
                    self.overlay_bytes -= bytes;
                    rebased = true;
                }
                ApplyInput::Installed { base, snapshot } => self.finish_install(base, &snapshot, now, out)?,
                ApplyInput::PeerProgram(member, program) => {
                    self.peers.note(member, program);
                    self.shared.set_peer_programs(self.peers.so_far().clone());
                }
                input => self.backlog.push_back(input),
            }
        }
        self.end_wait_if_over(now, out)?;
        while self.overlay_bytes < OVERLAY_BYTES_MAX && self.wait.is_none() {
            let Some(input) = self.backlog.pop_front() else { break };
            self.handle(input, now, out)?;
            self.end_wait_if_over(now, out)?;
        }
        self.compact_and_publish(rebased, now, out)
    }

    fn deadline(&self) -> Option<Duration> {
        let Some(Wait::Peers { next_check }) = self.wait else { return self.next_compaction_step };
        Some(self.next_compaction_step.map_or(next_check, |next_step| next_step.min(next_check)))
    }
}

impl Applier {
    pub(crate) fn new(
        machine: StateMachine,
        shared: Arc<SharedState>,
        settings: &StageSettings,
        snapshot_index: LogIndex,
        seed: u64,
    ) -> Applier {
        Applier {
            machine,
            peers: PeerProgramTracker::new(shared.identity.member, 2 * settings.election_timeout()),
            shared,
            settings: settings.clone(),
            seeds: fastrand::Rng::with_seed(seed),
            backlog: VecDeque::new(),
            overlay_bytes: 0,
            wait: None,
            leading_term: None,
            last_snapshot: LastSnapshot { index: snapshot_index, time: None },
            next_compaction_step: Some(Duration::ZERO),
        }
    }

    fn handle(&mut self, input: ApplyInput, now: Duration, out: &mut Outbox) -> Result<(), FatalError> {
        match input {
            ApplyInput::Entries(entries) => self.apply(entries, now, out)?,
            ApplyInput::Leading(term) => {
                self.leading_term = term;
                self.machine.store.leases().demote();
            }
            ApplyInput::Install(snapshot) => self.begin_install(snapshot, out),
            ApplyInput::SendSnapshot(mut message) => {
                message.snapshot = Some(self.machine.snapshot());
                out.backend.push(BackendInput::SendSnapshot(message));
            }
            ApplyInput::Request(request) => out.backend.push(BackendInput::Request(request)),
            ApplyInput::Stop => {
                // With nothing after the last snapshot, any etcd that could open the dir before still can.
                self.snapshot(now, out);
                out.backend.push(BackendInput::Stop);
            }
            ApplyInput::DbCommitted { .. } | ApplyInput::Installed { .. } | ApplyInput::PeerProgram(..) => {
                unreachable!("these never wait")
            }
        }
        Ok(())
    }

    /// Takes a step of a pending compaction, and publishes the state if that step or a newer commit of the db
    /// (`rebased`) has changed it.
    fn compact_and_publish(
        &mut self,
        rebased: bool,
        now: Duration,
        out: &mut Outbox,
    ) -> Result<(), FatalError> {
        if matches!(self.wait, Some(Wait::DbCommit(_))) {
            // The state includes a batch that is held back, so nothing may publish it.
            self.next_compaction_step = None;
            return Ok(());
        }
        let is_installing = matches!(self.wait, Some(Wait::Install));
        let has_compacted = if is_installing {
            false
        } else {
            self.machine.store.advance_compaction(now, self.machine.cluster.effective_version())
        };
        if has_compacted {
            self.stage_batch(out);
        }
        if has_compacted || rebased {
            self.publish(out)?;
        }
        let pause = if has_compacted { Duration::ZERO } else { COMPACTION_RETRY };
        self.next_compaction_step = self.machine.store.has_compaction_work().then_some(now + pause);
        Ok(())
    }

    fn end_wait_if_over(&mut self, now: Duration, out: &mut Outbox) -> Result<(), FatalError> {
        let is_committed = || self.machine.store.view().committed_db().applied.index >= self.machine.index;
        let is_stopping = || self.backlog.iter().any(|input| matches!(input, ApplyInput::Stop));
        match self.wait.take() {
            Some(Wait::DbCommit(batch)) if is_committed() => self.expose(batch, now, out)?,
            Some(Wait::Peers { .. }) if is_stopping() => {
                // The waiting entries are dropped. They are in the log, so the next start applies them.
                self.backlog.retain(|input| !matches!(input, ApplyInput::Entries(_)));
            }
            Some(Wait::Peers { .. }) => {
                let has_leader = self.shared.leader().is_some();
                let is_settled = self.peers.try_settle(&self.machine.cluster.membership, has_leader, now);
                if !is_settled {
                    self.wait = Some(Wait::Peers { next_check: now + PEERS_RETRY });
                }
            }
            wait => self.wait = wait,
        }
        Ok(())
    }

    /// Applies entries as one batch, and exposes it unless it must be committed first. Entries that have to
    /// wait for the peers go back to the front of the backlog.
    fn apply(
        &mut self,
        mut entries: Vec<raftpb::Entry>,
        now: Duration,
        out: &mut Outbox,
    ) -> Result<(), FatalError> {
        let version_before = self.machine.cluster.version();
        let contested_before = self.machine.contested;
        let mut batch = AppliedBatch { answers: Vec::new(), changes: Vec::new(), lowered_version: false };
        let applied_count = self.run_machine(&entries, &mut batch, now, out)?;
        batch.lowered_version = self.machine.cluster.version() < version_before;
        self.stage_batch(out);
        let unapplied = entries.split_off(applied_count);
        out.notices.push(Notice::Applied(entries));

        if self.machine.contested != contested_before {
            // Apply waits for peers only before its first contested entry, so never together with a commit.
            assert!(unapplied.is_empty(), "no entry awaits the peers once a contested one has been applied");
            out.backend.push(BackendInput::CommitDb);
            self.wait = Some(Wait::DbCommit(batch));
            return Ok(());
        }
        if !unapplied.is_empty() {
            self.backlog.push_front(ApplyInput::Entries(unapplied));
            self.wait = Some(Wait::Peers { next_check: now });
        }
        self.expose(batch, now, out)
    }

    /// Applies entries until one has to wait for the peers, and collects their results in `batch`. Returns
    /// how many were applied.
    fn run_machine(
        &mut self,
        entries: &[raftpb::Entry],
        batch: &mut AppliedBatch,
        now: Duration,
        out: &mut Outbox,
    ) -> Result<usize, FatalError> {
        let context = ApplyContext {
            header_fields: Some(self.shared.header_fields()),
            peers: self.peers.settled(),
            now,
        };
        for (position, entry) in entries.iter().enumerate() {
            let (id, result) = match self.machine.apply(entry, context)? {
                ApplyOutcome::Answer { id, operation, result } => {
                    if let Some(operation) = operation {
                        count_applied(operation, result.is_ok(), out);
                    }
                    (id, result)
                }
                ApplyOutcome::Changed { id, answer, change } => {
                    batch.changes.push(change);
                    (id, Ok(answer.into()))
                }
                ApplyOutcome::Empty => {
                    // A new leader takes over the leases at its first entry, when every earlier grant is
                    // applied.
                    if self.leading_term == Some(entry.raft_term()) {
                        self.leading_term = None;
                        self.machine.store.leases().promote(now + self.settings.election_timeout());
                    }
                    continue;
                }
                ApplyOutcome::AwaitsPeers => return Ok(position),
            };
            if context.header_fields_for(id).is_some() {
                batch.answers.push(RequestsInput::Outcome {
                    id,
                    outcome: WriteOutcome { index: Some(entry.log_index()), result },
                });
            }
        }
        Ok(entries.len())
    }

    /// Lets clients, watchers and Raft learn of an applied batch.
    fn expose(&mut self, mut batch: AppliedBatch, now: Duration, out: &mut Outbox) -> Result<(), FatalError> {
        self.publish(out)?;
        out.requests.append(&mut batch.answers);
        out.raft.push(RaftInput::Applied { index: self.machine.index, changes: batch.changes });

        // After a downgrade, the older etcd must find none of the newer one's entries after the last
        // snapshot.
        if self.is_snapshot_due(now) || batch.lowered_version {
            self.snapshot(now, out);
        }
        Ok(())
    }

    /// Gives the backend all changes since the last batch.
    fn stage_batch(&mut self, out: &mut Outbox) {
        let batch = self.machine.seal();
        self.overlay_bytes += batch.size_bytes();
        out.backend.push(BackendInput::Batch(batch));
    }

    /// Makes the current state readable, and sends watchers the events that lead up to it.
    fn publish(&self, out: &mut Outbox) -> Result<(), FatalError> {
        let state = self.machine.state();
        self.shared.watches.advance(Arc::clone(&state.view), || self.shared.publish(state))?;
        announce_state(out);
        Ok(())
    }
}

fn announce_state(out: &mut Outbox) {
    out.requests.push(RequestsInput::Published);
    out.notices.push(Notice::Published);
}

/// Counts an applied request for the metrics. Requests in a row that are alike share one notice.
fn count_applied(operation: &'static str, succeeded: bool, out: &mut Outbox) {
    if let Some(Notice::Did(Work::Apply { operation: last, succeeded: last_succeeded, count })) =
        out.notices.last_mut()
        && *last == operation
        && *last_succeeded == succeeded
    {
        *count += 1;
    } else {
        out.notices.push(Notice::Did(Work::Apply { operation, succeeded, count: 1 }));
    }
}
