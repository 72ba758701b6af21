//! The apply stage, which turns committed entries into a new state, watch events and answers.
//!
//! The `machine` module applies each entry. This module decides when its results are exposed, and `snapshots`
//! takes and installs snapshots. `fencing` deals with a db that cannot be applied to, and `swap` replaces it.
//!
//! Most entries are exposed as soon as they are applied, since a replay would apply them alike. The outcome
//! of a contested entry depends on what the peers run, so its batch is held back until the db has it.

mod fencing;
mod peer_programs;
mod snapshots;
mod swap;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use retcd_formats::{LogIndex, MemberChange, MemberId, Term, raftpb};
use retcd_mvcc::StoreFault;

use self::peer_programs::PeerProgramTracker;
use self::snapshots::LastSnapshot;
use self::swap::{CatchUp, HealingAttempt, PendingSwap};
use crate::inputs::{ApplyInput, BackendInput, RaftInput, RequestsInput, WriteOutcome};
use crate::machine::{ApplyContext, ApplyOutcome, StateMachine};
use crate::{FatalError, Fence, FenceCause, Notice, Outbox, SharedState, Stage, StageSettings, Work};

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
    /// Whether this member led when Raft handed over the last entries.
    leads: bool,
    last_snapshot: LastSnapshot,
    next_compaction_step: Option<Duration>,
    /// Whether the store is given up, so that only the entries which concern the cluster are applied.
    only_follows: bool,
    attempt: Option<HealingAttempt>,
    catch_up: Option<CatchUp>,
}

/// Why no further entry is applied for now.
enum Wait {
    /// The backend is putting the db of a snapshot in place.
    Install,
    /// The next entry is contested, and peers may still say what they run.
    Peers { next_check: Duration },
    /// The backend is committing a batch with a contested entry.
    DbCommit(AppliedBatch),
    /// The backend is putting a peer's db in place.
    Replace(Box<PendingSwap>),
    /// The WAL writer is reading back the entries that such a db lacks.
    Log,
}

/// Why the state machine has stopped before the end of a batch.
enum Interruption {
    AwaitsPeers,
    Damage(StoreFault),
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
                ApplyInput::PeerDisconnected(member) => {
                    self.peers.note_disconnection(member);
                    self.shared.set_peer_programs(self.peers.so_far().clone());
                }
                ApplyInput::Healing(input) => {
                    if let Some(request) = self.handle_healing_answer(input, out)? {
                        self.backlog.push_back(ApplyInput::Healing(request));
                    }
                }
                input => self.backlog.push_back(input),
            }
        }
        self.refuse_expired_offer(now);
        while let Some(input) = self.next_input(now, out) {
            self.handle(input, now, out)?;
        }
        self.compact_and_publish(rebased, now, out);
        Ok(())
    }

    fn deadline(&self) -> Option<Duration> {
        let peers_check = match self.wait {
            Some(Wait::Peers { next_check }) => Some(next_check),
            _ => None,
        };
        let offer_expiry = self.attempt.as_ref().and_then(HealingAttempt::deadline);
        [self.next_compaction_step, peers_check, offer_expiry].into_iter().flatten().min()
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
            leads: false,
            last_snapshot: LastSnapshot { index: snapshot_index, time: None, is_next_wanted: false },
            next_compaction_step: Some(Duration::ZERO),
            only_follows: false,
            attempt: None,
            catch_up: None,
        }
    }

    /// The oldest input of the backlog, unless apply has to wait.
    fn next_input(&mut self, now: Duration, out: &mut Outbox) -> Option<ApplyInput> {
        self.end_wait_if_over(now, out);
        self.fence_if_stalled(now, out);
        let is_overlay_full = self.overlay_bytes >= OVERLAY_BYTES_MAX && !self.only_follows;
        if is_overlay_full || self.wait.is_some() {
            return None;
        }
        self.advance_swap(now, out);
        if self.wait.is_some() {
            return None;
        }
        self.backlog.pop_front()
    }

    /// Whether the machine's store is the one that clients are served from.
    fn is_serving(&self) -> bool {
        !self.only_follows && self.catch_up.is_none()
    }

    fn handle(&mut self, input: ApplyInput, now: Duration, out: &mut Outbox) -> Result<(), FatalError> {
        match input {
            ApplyInput::Entries(_) if self.catch_up.as_ref().is_some_and(CatchUp::is_given_up) => {}
            ApplyInput::Entries(entries) => self.apply(entries, now, out)?,
            ApplyInput::Leading(term) => {
                self.leads = term.is_some();
                self.leading_term = term;
                self.machine.store.leases().demote();
            }
            ApplyInput::Install(snapshot) => self.begin_install(snapshot, out),
            ApplyInput::SendSnapshot(message) if !self.is_serving() => {
                out.raft.push(RaftInput::SnapshotSent { to: MemberId(message.to()), arrived: false })
            }
            ApplyInput::SendSnapshot(mut message) => {
                message.snapshot = Some(self.machine.snapshot());
                out.backend.push(BackendInput::SendSnapshot(message));
            }
            ApplyInput::Request(request) if !self.is_serving() => {
                request.refuse("this member's db is about to be replaced; ask another member".to_owned())
            }
            ApplyInput::Request(request) => out.backend.push(BackendInput::Request(request)),
            ApplyInput::TakeSnapshot => {
                self.last_snapshot.is_next_wanted = true;
                self.snapshot_if_due(now, out);
            }
            ApplyInput::Healing(request) => self.handle_healing_request(request, now, out),
            ApplyInput::Stop => {
                self.end_attempt();
                // With nothing after the last snapshot, any etcd that could open the dir before still can.
                self.snapshot(now, out);
                out.backend.push(BackendInput::Stop);
            }
            ApplyInput::DbCommitted { .. }
            | ApplyInput::Installed { .. }
            | ApplyInput::PeerProgram(..)
            | ApplyInput::PeerDisconnected(_) => {
                unreachable!("these never wait")
            }
        }
        Ok(())
    }

    /// Takes a step of a pending compaction, and publishes the state if that step or a newer commit of the db
    /// (`rebased`) has changed it.
    fn compact_and_publish(&mut self, rebased: bool, now: Duration, out: &mut Outbox) {
        if !self.is_serving() || matches!(self.wait, Some(Wait::DbCommit(_))) {
            // The state is given up, is behind, or includes a batch that is held back. Nothing may publish it.
            self.next_compaction_step = None;
            return;
        }
        let is_being_replaced = matches!(self.wait, Some(Wait::Install | Wait::Replace(_)));
        let has_compacted = if is_being_replaced {
            false
        } else {
            self.machine.store.advance_compaction(now, self.machine.cluster.effective_version())
        };
        if has_compacted {
            self.stage_batch(out);
        }
        if has_compacted || rebased {
            self.publish(out);
        }
        let pause = if has_compacted { Duration::ZERO } else { COMPACTION_RETRY };
        self.next_compaction_step = self.machine.store.has_compaction_work().then_some(now + pause);
    }

    fn end_wait_if_over(&mut self, now: Duration, out: &mut Outbox) {
        let is_committed = || self.machine.store.view().committed_db().applied.index >= self.machine.index;
        let is_stopping = || self.backlog.iter().any(|input| matches!(input, ApplyInput::Stop));
        match self.wait.take() {
            Some(Wait::DbCommit(batch)) if is_committed() => self.expose(batch, now, out),
            Some(Wait::Peers { .. }) if is_stopping() => {
                // The waiting entries are dropped. They are in the log, so the next start applies them.
                self.backlog.retain(|input| !matches!(input, ApplyInput::Entries(_)));
                self.give_up_catch_up();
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
    }

    /// Applies entries as one batch, and exposes it unless it must be committed first. Entries that have to
    /// wait for the peers, or that meet damage, go back to the front of the backlog.
    fn apply(
        &mut self,
        mut entries: Vec<raftpb::Entry>,
        now: Duration,
        out: &mut Outbox,
    ) -> Result<(), FatalError> {
        let version_before = self.machine.cluster.version();
        let contested_before = self.machine.contested;
        let mut batch = AppliedBatch { answers: Vec::new(), changes: Vec::new(), lowered_version: false };
        let index_before = self.machine.index;
        let interruption = self.run_machine(&entries, &mut batch, now, out)?;
        batch.lowered_version = self.machine.cluster.version() < version_before;
        let unapplied = entries.split_off((self.machine.index - index_before) as usize);
        out.notices.push(Notice::Applied(entries));
        if !unapplied.is_empty() {
            self.backlog.push_front(ApplyInput::Entries(unapplied));
        }
        match interruption {
            None => {}
            Some(Interruption::AwaitsPeers) => self.wait = Some(Wait::Peers { next_check: now }),
            Some(Interruption::Damage(fault)) => {
                self.fence(Fence { cause: FenceCause::Damage, detail: fault.to_string() }, now, out)
            }
        }

        if !self.only_follows {
            self.stage_batch(out);
            if self.machine.contested != contested_before {
                // Apply waits for peers only before its first contested entry, so never together with a commit.
                assert!(
                    self.wait.is_none(),
                    "no entry awaits the peers once a contested one has been applied"
                );
                out.backend.push(BackendInput::CommitDb);
                self.wait = Some(Wait::DbCommit(batch));
                return Ok(());
            }
        }
        self.expose(batch, now, out);
        Ok(())
    }

    /// Applies entries until one cannot be, and collects their results in `batch`.
    fn run_machine(
        &mut self,
        entries: &[raftpb::Entry],
        batch: &mut AppliedBatch,
        now: Duration,
        out: &mut Outbox,
    ) -> Result<Option<Interruption>, FatalError> {
        let context = ApplyContext {
            header_fields: self.is_serving().then(|| self.shared.header_fields()),
            peers: self.peers.settled(),
            now,
            only_follows: self.only_follows,
        };
        for entry in entries {
            let outcome = match self.machine.apply(entry, context) {
                Err(FatalError::Store(fault)) if fault.is_damage() => {
                    return Ok(Some(Interruption::Damage(fault)));
                }
                outcome => outcome?,
            };
            if let Some(attempt) = &mut self.attempt {
                attempt.note(&self.machine);
            }
            let (id, result) = match outcome {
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
                    if self.leading_term == Some(entry.raft_term()) && !self.only_follows {
                        self.leading_term = None;
                        self.machine.store.leases().promote(now + self.settings.election_timeout());
                    }
                    continue;
                }
                ApplyOutcome::Skipped => continue,
                ApplyOutcome::AwaitsPeers => return Ok(Some(Interruption::AwaitsPeers)),
            };
            if context.header_fields_for(id).is_some() {
                batch.answers.push(RequestsInput::Outcome {
                    id,
                    outcome: WriteOutcome { index: Some(entry.log_index()), result },
                });
            }
        }
        Ok(None)
    }

    /// Lets clients, watchers and Raft learn of an applied batch, as far as they may.
    fn expose(&mut self, mut batch: AppliedBatch, now: Duration, out: &mut Outbox) {
        // After a downgrade, the older etcd must find none of the newer one's entries after the last
        // snapshot.
        self.last_snapshot.is_next_wanted |= batch.lowered_version;
        if self.catch_up.is_some() {
            // Raft has been told of these entries before.
            return;
        }
        if self.only_follows {
            self.publish_cluster(out);
        } else {
            self.publish(out);
            out.requests.append(&mut batch.answers);
        }
        out.raft.push(RaftInput::Applied { index: self.machine.index, changes: batch.changes });
        self.snapshot_if_due(now, out);
    }

    /// Gives the backend all changes since the last batch.
    fn stage_batch(&mut self, out: &mut Outbox) {
        let batch = self.machine.seal();
        self.overlay_bytes += batch.size_bytes();
        out.backend.push(BackendInput::Batch(batch));
    }

    /// Makes the current state readable, and sends watchers the events that lead up to it.
    fn publish(&self, out: &mut Outbox) {
        let state = self.machine.state();
        self.shared.watches.advance(Arc::clone(&state.view), || self.shared.publish(state));
        announce_state(out);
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
