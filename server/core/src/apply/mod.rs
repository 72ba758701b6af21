//! The apply stage: committed entries in; a new state, watch events and answers out.
//!
//! Most entries are exposed as soon as they are applied, since a replay would apply them alike. The outcome
//! of a contested entry depends on what the peers run, so its batch is held back until the db has it.

pub(crate) mod machine;
mod peer_programs;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use retcd_formats::{LogIndex, MemberChange, MemberId, Program, Term, raftpb, v2store};
use retcd_mvcc::Committed;

use self::machine::{ApplyContext, ApplyOutcome, StateMachine};
use self::peer_programs::PeerProgramTracker;
use crate::requests::RequestsInput;
use crate::{
    BackendInput, BackendRequest, Cluster, FatalError, Notice, Outbox, RaftInput, SharedState, Stage,
    StageSettings, Work, WriteOutcome,
};

/// Apply pauses while the committer has this much to write.
const OVERLAY_BYTES_MAX: usize = 64 << 20;
/// How often a compaction that waits for readers looks again.
const COMPACTION_RETRY: Duration = Duration::from_millis(50);
/// How often apply looks whether it still has to wait for peers.
const PEERS_RETRY: Duration = Duration::from_millis(50);

pub enum ApplyInput {
    Entries(Vec<raftpb::Entry>),
    /// The term in which this member leads, if it does. It precedes that term's entries.
    Leading(Option<Term>),
    /// Replace everything by this snapshot, whose db has arrived.
    Install(raftpb::Snapshot),
    /// Fill this message with a snapshot, and have it sent.
    SendSnapshot(Box<raftpb::Message>),
    /// Passed on to the backend behind everything that is applied so far.
    Request(BackendRequest),
    /// A peer has connected, and said what it runs.
    PeerProgram(MemberId, Program),
    Stop,
    /// From the backend: the db has moved on, and holds `bytes` more of the batches.
    Committed {
        base: Arc<Committed>,
        bytes: usize,
    },
    /// From the backend: the db of the snapshot is in place.
    Installed {
        base: Arc<Committed>,
        snapshot: raftpb::Snapshot,
    },
}

pub(crate) struct Applier {
    machine: StateMachine,
    shared: Arc<SharedState>,
    settings: StageSettings,
    seeds: fastrand::Rng,
    peers: PeerProgramTracker,
    /// What cannot be done yet, because the overlay is full or apply waits.
    backlog: VecDeque<ApplyInput>,
    overlay_bytes: usize,
    wait: Option<Wait>,
    leading_term: Option<Term>,
    last_snapshot: (LogIndex, Option<Duration>),
    next_compaction_step: Option<Duration>,
}

/// Why no further entry is applied for now.
enum Wait {
    /// The backend is putting the db of a snapshot in place.
    Install,
    /// The next entry is contested, and peers may still say what they run.
    Peers { next_look: Duration },
    /// The backend is committing a batch with a contested entry.
    Commit(AppliedBatch),
}

/// What the others learn of a batch, besides the new state.
struct AppliedBatch {
    answers: Vec<RequestsInput>,
    changes: Vec<MemberChange>,
    lowered_version: bool,
}

impl Stage for Applier {
    type Input = ApplyInput;

    fn step(&mut self, inputs: Vec<ApplyInput>, now: Duration, out: &mut Outbox) -> Result<(), FatalError> {
        let mut rebased = false;
        for input in inputs {
            match input {
                ApplyInput::Committed { base, bytes } => {
                    self.machine.store.rebase(base);
                    self.overlay_bytes -= bytes;
                    rebased = true;
                }
                ApplyInput::Installed { base, snapshot } => self.finish_install(base, &snapshot, now, out)?,
                ApplyInput::PeerProgram(member, program) => {
                    self.peers.note(member, program);
                    self.shared.post_peer_programs(self.peers.so_far().clone());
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
        if matches!(self.wait, Some(Wait::Commit(_))) {
            // Both would publish the state.
            self.next_compaction_step = None;
            return Ok(());
        }
        let is_installing = matches!(self.wait, Some(Wait::Install));
        let has_compacted = !is_installing
            && self.machine.store.advance_compaction(now, self.machine.cluster.effective_version());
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

    fn deadline(&self) -> Option<Duration> {
        match self.wait {
            Some(Wait::Peers { next_look }) => Some(
                self.next_compaction_step
                    .map_or(next_look, |advance_compaction| advance_compaction.min(next_look)),
            ),
            _ => self.next_compaction_step,
        }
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
            last_snapshot: (snapshot_index, None),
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
            ApplyInput::Install(snapshot) => {
                let incoming = snapshot.metadata.clone().unwrap_or_default();
                tracing::info!(
                    "current-snapshot-index" = self.last_snapshot.0.0,
                    "current-applied-index" = self.machine.index.0,
                    "incoming-leader-snapshot-index" = incoming.index(),
                    "incoming-leader-snapshot-term" = incoming.term(),
                    "applying snapshot"
                );
                self.wait = Some(Wait::Install);
                self.shared.post_installing(true);
                out.backend.push(BackendInput::Install(snapshot));
            }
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
            ApplyInput::Committed { .. } | ApplyInput::Installed { .. } | ApplyInput::PeerProgram(..) => {
                unreachable!("these never wait")
            }
        }
        Ok(())
    }

    fn end_wait_if_over(&mut self, now: Duration, out: &mut Outbox) -> Result<(), FatalError> {
        let is_committed = || self.machine.store.view().committed().applied.index >= self.machine.index;
        match self.wait.take() {
            Some(Wait::Commit(batch)) if is_committed() => self.expose(batch, now, out)?,
            Some(Wait::Peers { .. })
                if self.backlog.iter().any(|input| matches!(input, ApplyInput::Stop)) =>
            {
                // The entries are in the log, and the next start will come to them again.
                self.backlog.retain(|input| !matches!(input, ApplyInput::Entries(_)));
            }
            Some(Wait::Peers { .. }) => {
                let has_leader = self.shared.leader().is_some();
                if !self.peers.try_settle(&self.machine.cluster.membership, has_leader, now) {
                    self.wait = Some(Wait::Peers { next_look: now + PEERS_RETRY });
                }
            }
            wait => self.wait = wait,
        }
        Ok(())
    }

    fn apply(
        &mut self,
        mut entries: Vec<raftpb::Entry>,
        now: Duration,
        out: &mut Outbox,
    ) -> Result<(), FatalError> {
        let context = ApplyContext {
            header_fields: Some(self.shared.header_fields()),
            peers: self.peers.settled(),
            now,
        };
        let version_before = self.machine.cluster.version();
        let contested_before = self.machine.contested;
        let mut batch = AppliedBatch { answers: Vec::new(), changes: Vec::new(), lowered_version: false };
        let mut first_unapplied = None;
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
                    // By a new leader's first entry every earlier grant is applied.
                    if self.leading_term.take_if(|term| *term == entry.raft_term()).is_some() {
                        self.machine.store.leases().promote(now + self.settings.election_timeout());
                    }
                    continue;
                }
                ApplyOutcome::AwaitsPeers => {
                    first_unapplied = Some(position);
                    break;
                }
            };
            if context.header_fields_for(id).is_some() {
                batch.answers.push(RequestsInput::Outcome {
                    id,
                    outcome: WriteOutcome { index: Some(entry.log_index()), result },
                });
            }
        }
        batch.lowered_version = self.machine.cluster.version() < version_before;
        self.stage_batch(out);
        let unapplied = entries.split_off(first_unapplied.unwrap_or(entries.len()));
        out.notices.push(Notice::Applied(entries));

        if self.machine.contested != contested_before {
            // Apply waits for peers only before its first contested entry, so never together with a commit.
            assert!(unapplied.is_empty(), "no entry awaits the peers once a contested one has been applied");
            out.backend.push(BackendInput::Commit);
            self.wait = Some(Wait::Commit(batch));
            return Ok(());
        }
        if !unapplied.is_empty() {
            self.backlog.push_front(ApplyInput::Entries(unapplied));
            self.wait = Some(Wait::Peers { next_look: now });
        }
        self.expose(batch, now, out)
    }

    fn expose(&mut self, mut batch: AppliedBatch, now: Duration, out: &mut Outbox) -> Result<(), FatalError> {
        out.requests.append(&mut batch.answers);
        self.publish(out)?;
        out.raft.push(RaftInput::Applied { index: self.machine.index, changes: batch.changes });

        let (last_index, last_time) = self.last_snapshot;
        // A member that is sent a contested entry much later could decide it otherwise, so a snapshot
        // takes its place in the log.
        let follows_contested = self.machine.contested.last_index > last_index;
        let is_due = (follows_contested || self.machine.index - last_index > self.settings.snapshot_entries)
            && last_time.is_none_or(|time| now >= time + self.settings.snapshot_gap);
        // The older etcd must find none of the newer one's entries after the last snapshot.
        if is_due || batch.lowered_version {
            self.snapshot(now, out);
        }
        Ok(())
    }

    fn stage_batch(&mut self, out: &mut Outbox) {
        let batch = self.machine.seal();
        self.overlay_bytes += batch.size_bytes();
        out.backend.push(BackendInput::Batch(batch));
    }

    fn publish(&self, out: &mut Outbox) -> Result<(), FatalError> {
        let state = self.machine.state();
        self.shared.watches.advance(Arc::clone(&state.view), || self.shared.publish(state))?;
        announce_state(out);
        Ok(())
    }

    fn snapshot(&mut self, now: Duration, out: &mut Outbox) {
        // A joiner that has not yet reached a voter in the log has nothing that Raft could restart from.
        if self.machine.index > self.last_snapshot.0 && !self.machine.cluster.membership.members.is_empty() {
            tracing::info!(
                "local-member-id" = %self.shared.identity.member,
                "local-member-applied-index" = self.machine.index.0,
                "local-member-snapshot-index" = self.last_snapshot.0.0,
                "local-member-snapshot-count" = self.settings.snapshot_entries,
                "triggering snapshot"
            );
            self.last_snapshot = (self.machine.index, Some(now));
            out.backend.push(BackendInput::SaveSnapshot(self.machine.snapshot()));
        }
    }

    fn finish_install(
        &mut self,
        base: Arc<Committed>,
        snapshot: &raftpb::Snapshot,
        now: Duration,
        out: &mut Outbox,
    ) -> Result<(), FatalError> {
        let metadata = snapshot.metadata.clone().unwrap_or_default();
        let index = metadata.log_index();
        let v2 = v2store::parse(snapshot.data()).map_err(|cause| FatalError::BadSnapshot { index, cause })?;
        let stored = Cluster::load(&base.reader, self.machine.cluster.assumed)?;
        let cluster = stored.corrected_by(Some(v2), metadata.conf_state.as_ref())?;
        let counters = self.machine.store.counters;
        self.machine.store.pins().retire(self.machine.store.view());
        let contested = self.machine.contested;
        let alarms = Arc::clone(&self.machine.alarms);
        let auth_revision = self.machine.auth.revision();
        self.machine = StateMachine::load(
            base,
            cluster,
            metadata.raft_term(),
            self.shared.tokens.clone(),
            &self.settings,
            self.seeds.u64(..),
        )?;
        self.machine.store.counters = counters;
        self.machine.contested = contested;
        if self.machine.alarms.list(0) == alarms.list(0) {
            self.machine.alarms = alarms;
        }
        self.wait = None;
        self.shared.post_installing(false);
        self.overlay_bytes = 0;
        self.last_snapshot = (index, Some(now));
        // Any of the entries that the snapshot replaces may have revoked a token: a user may even have been
        // deleted and added again. Each such entry raises the auth revision. Clients just log in again.
        if self.machine.auth.revision() != auth_revision {
            self.shared.tokens.revoke(|_| true);
        }

        self.stage_batch(out);
        let state = self.machine.state();
        self.shared.watches.jump(Arc::clone(&state.view), || self.shared.publish(state));
        announce_state(out);
        out.raft.push(RaftInput::Applied { index: self.machine.index, changes: Vec::new() });
        tracing::info!(
            "current-applied-index" = self.machine.index.0,
            "incoming-leader-snapshot-index" = index.0,
            "incoming-leader-snapshot-term" = metadata.term(),
            "applied snapshot"
        );
        Ok(())
    }
}

fn announce_state(out: &mut Outbox) {
    out.requests.push(RequestsInput::Published);
    out.notices.push(Notice::Published);
}

fn count_applied(operation: &'static str, succeeded: bool, out: &mut Outbox) {
    if let Some(Notice::Did(Work::Apply { operation: last, succeeded: last_succeeded, count })) =
        out.notices.last_mut()
        && (*last, *last_succeeded) == (operation, succeeded)
    {
        *count += 1;
    } else {
        out.notices.push(Notice::Did(Work::Apply { operation, succeeded, count: 1 }));
    }
}
