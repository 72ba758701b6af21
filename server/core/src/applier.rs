//! The apply stage: committed entries in; a new state, watch events and answers out.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use retcd_formats::{raftpb, v2store};
use retcd_mvcc::Committed;

use crate::machine::{Audience, Machine, Outcome};
use crate::{Board, Cluster, Halt, Notice, Outbox, RaftInput, Request, Settings, Stage, StorageInput};

/// Apply pauses while the committer has this much to write.
const OVERLAY_BYTES_MAX: usize = 64 << 20;
/// How often a compaction that waits for readers looks again.
const TIDY_RETRY: Duration = Duration::from_millis(50);

pub enum ApplyInput {
    Entries(Vec<raftpb::Entry>),
    /// The term in which this member leads, if it does. It precedes that term's entries.
    Leading(Option<u64>),
    /// Replace everything by this snapshot, whose db has arrived.
    Install(raftpb::Snapshot),
    /// Fill this message with a snapshot, and have it sent.
    SendSnapshot(Box<raftpb::Message>),
    /// Passed on to storage behind everything that is applied so far.
    Request(Request),
    Stop,
    /// From storage: the db has moved on, and holds `bytes` more of the batches.
    Committed {
        base: Arc<Committed>,
        bytes: usize,
    },
    /// From storage: the db of the snapshot is in place.
    Installed {
        base: Arc<Committed>,
        snapshot: raftpb::Snapshot,
    },
}

pub struct Applier {
    machine: Machine,
    board: Arc<Board>,
    settings: Settings,
    seeds: fastrand::Rng,
    /// What cannot be done yet, because the overlay is full or a snapshot is being installed.
    backlog: VecDeque<ApplyInput>,
    overlay_bytes: usize,
    installing: bool,
    leading_term: Option<u64>,
    last_snapshot: (u64, Option<Duration>),
    next_tidy: Option<Duration>,
}

impl Stage for Applier {
    type Input = ApplyInput;

    fn step(&mut self, inputs: Vec<ApplyInput>, now: Duration, out: &mut Outbox) -> Result<(), Halt> {
        let mut rebased = false;
        for input in inputs {
            match input {
                ApplyInput::Committed { base, bytes } => {
                    self.machine.store.rebase(base);
                    self.overlay_bytes -= bytes;
                    rebased = true;
                }
                ApplyInput::Installed { base, snapshot } => self.finish_install(base, &snapshot, now, out)?,
                input => self.backlog.push_back(input),
            }
        }
        while self.overlay_bytes < OVERLAY_BYTES_MAX && !self.installing {
            let Some(input) = self.backlog.pop_front() else { break };
            self.handle(input, now, out)?;
        }
        let tidied = !self.installing && self.machine.store.tidy(now, self.machine.cluster.rules());
        if tidied {
            self.stage_batch(out);
        }
        if tidied || rebased {
            self.publish(out)?;
        }
        let pause = if tidied { Duration::ZERO } else { TIDY_RETRY };
        self.next_tidy = self.machine.store.is_untidy().then_some(now + pause);
        Ok(())
    }

    fn deadline(&self) -> Option<Duration> {
        self.next_tidy
    }
}

impl Applier {
    pub(crate) fn new(
        machine: Machine,
        board: Arc<Board>,
        settings: &Settings,
        snapshot_index: u64,
        seed: u64,
    ) -> Applier {
        Applier {
            machine,
            board,
            settings: settings.clone(),
            seeds: fastrand::Rng::with_seed(seed),
            backlog: VecDeque::new(),
            overlay_bytes: 0,
            installing: false,
            leading_term: None,
            last_snapshot: (snapshot_index, None),
            next_tidy: Some(Duration::ZERO),
        }
    }

    fn handle(&mut self, input: ApplyInput, now: Duration, out: &mut Outbox) -> Result<(), Halt> {
        match input {
            ApplyInput::Entries(entries) => self.apply(&entries, now, out)?,
            ApplyInput::Leading(term) => {
                self.leading_term = term;
                self.machine.store.leases().follow();
            }
            ApplyInput::Install(snapshot) => {
                self.installing = true;
                out.storage.push(StorageInput::Install(snapshot));
            }
            ApplyInput::SendSnapshot(mut message) => {
                message.snapshot = Some(self.machine.snapshot());
                out.storage.push(StorageInput::SendSnapshot(message));
            }
            ApplyInput::Request(request) => out.storage.push(StorageInput::Request(request)),
            ApplyInput::Stop => {
                // With nothing after the last snapshot, any etcd that could open the dir before still can.
                self.snapshot(now, out);
                out.storage.push(StorageInput::Stop);
            }
            ApplyInput::Committed { .. } | ApplyInput::Installed { .. } => unreachable!("these never wait"),
        }
        Ok(())
    }

    fn apply(&mut self, entries: &[raftpb::Entry], now: Duration, out: &mut Outbox) -> Result<(), Halt> {
        let (audience, version_before) = (Audience(Some(self.board.stamp())), self.machine.cluster.version());
        let mut changes = Vec::new();
        for entry in entries {
            let (id, result) = match self.machine.apply(entry, audience, now)? {
                Outcome::Answer { id, result } => (id, result),
                Outcome::Changed { id, answer, change } => {
                    changes.push(change);
                    (id, Ok(answer))
                }
                Outcome::Empty => {
                    // By a new leader's first entry every earlier grant is applied.
                    if self.leading_term.take_if(|term| *term == entry.term()).is_some() {
                        self.machine.store.leases().lead(now + self.settings.election_timeout());
                    }
                    continue;
                }
            };
            if audience.stamp_for(id).is_some() {
                out.notices.push(Notice::Answer { id, index: entry.index, result });
            }
        }
        self.stage_batch(out);
        self.publish(out)?;
        out.raft.push(RaftInput::Applied { index: self.machine.index, changes });

        let (last_index, last_time) = self.last_snapshot;
        let is_due = self.machine.index - last_index > self.settings.snapshot_entries
            && last_time.is_none_or(|time| now >= time + self.settings.snapshot_gap);
        // The older etcd must find none of the newer one's entries after the last snapshot.
        if is_due || self.machine.cluster.version() < version_before {
            self.snapshot(now, out);
        }
        Ok(())
    }

    fn stage_batch(&mut self, out: &mut Outbox) {
        let batch = self.machine.seal();
        self.overlay_bytes += batch.size_bytes();
        out.storage.push(StorageInput::Batch(batch));
    }

    fn publish(&self, out: &mut Outbox) -> Result<(), Halt> {
        let state = self.machine.state();
        self.board.watches.advance(Arc::clone(&state.view), || self.board.publish(state))?;
        out.notices.push(Notice::Published);
        Ok(())
    }

    fn snapshot(&mut self, now: Duration, out: &mut Outbox) {
        // A joiner that has not yet reached a voter in the log has nothing that Raft could restart from.
        if self.machine.index > self.last_snapshot.0 && !self.machine.cluster.roster.members.is_empty() {
            self.last_snapshot = (self.machine.index, Some(now));
            out.storage.push(StorageInput::SaveSnapshot(self.machine.snapshot()));
        }
    }

    fn finish_install(
        &mut self,
        base: Arc<Committed>,
        snapshot: &raftpb::Snapshot,
        now: Duration,
        out: &mut Outbox,
    ) -> Result<(), Halt> {
        let metadata = snapshot.metadata.clone().unwrap_or_default();
        let index = metadata.index();
        let v2 = v2store::parse(snapshot.data()).map_err(|cause| Halt::BadSnapshot { index, cause })?;
        let stored = Cluster::load(&base.tables, self.machine.cluster.assumed)?;
        let cluster = stored.corrected_by(Some(v2), metadata.conf_state.as_ref())?;
        let tally = self.machine.store.tally;
        self.machine.store.pins().retire(self.machine.store.view());
        self.machine = Machine::load(
            base,
            cluster,
            metadata.term(),
            self.board.tokens.clone(),
            &self.settings,
            self.seeds.u64(..),
        )?;
        self.machine.store.tally = tally;
        (self.installing, self.overlay_bytes, self.last_snapshot) = (false, 0, (index, Some(now)));

        self.stage_batch(out);
        let state = self.machine.state();
        self.board.watches.jump(Arc::clone(&state.view), || self.board.publish(state));
        out.notices.push(Notice::Published);
        out.raft.push(RaftInput::Applied { index: self.machine.index, changes: Vec::new() });
        Ok(())
    }
}
