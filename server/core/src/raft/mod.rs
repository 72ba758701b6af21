//! The Raft stage: raft-rs, adapted to etcd's log and to etcd's peers. It does no I/O and never
//! touches the db, so nothing slow can hold up a heartbeat.

mod convert;
mod inbound;
mod log;
mod log_lines;
mod logger;
mod ready;
mod stall;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use raft::{RawNode, StateRole, eraftpb};
use retcd_formats::{Dialect, LogIndex, MemberChange, MemberId, Refusal, Term, raftpb};

use self::log::RaftStorage;
use self::log_lines::StepCause;
use self::ready::Unsynced;
use crate::requests::RequestsInput;
use crate::{
    ApplyInput, FatalError, Outbox, Proposal, SharedState, Stage, StageSettings, WalWriterInput, WriteOutcome,
};

pub(crate) const MESSAGE_BYTES_MAX: usize = 1 << 20;
const INFLIGHT_MESSAGES_MAX: usize = 512;
/// Past this, new entries are turned away. It bounds the queues of the WAL writer and of apply too.
const UNAPPLIED_BYTES_MAX: usize = 256 << 20;
/// Entries that a follower lacks stay in memory up to this, and are then read back from the WAL.
const RECENT_BYTES_MAX: usize = 32 << 20;
const APPLY_BATCH_BYTES_MAX: u64 = 4 << 20;

pub enum RaftInput {
    Propose(Vec<Proposal>),
    /// A decision that only the leader of `term` may take. It is never forwarded to a later one.
    ProposeAsLeader {
        term: Term,
        proposal: Proposal,
    },
    /// Starts a round for reads. The id must never have been used.
    ReadIndex(u64),
    Messages(Vec<raftpb::Message>),
    Unreachable(MemberId),
    SnapshotSent {
        to: MemberId,
        arrived: bool,
    },
    TransferLeadership(MemberId),
    /// Gives `None` unless this member leads.
    Progress(Box<dyn FnOnce(Option<MatchedIndexes>) + Send>),
    /// Begins a clean stop, which ends in [`Notice::Stopped`](crate::Notice::Stopped).
    Stop,

    Persisted(u64),
    Fetched {
        first: LogIndex,
        entries: Vec<raftpb::Entry>,
    },
    Purged {
        first: LogIndex,
    },
    Applied {
        index: LogIndex,
        changes: Vec<MemberChange>,
    },
    SnapshotSaved(raftpb::SnapshotMetadata),
    BackendStopped,
}

/// The last entry that each member is known to have.
pub type MatchedIndexes = BTreeMap<MemberId, LogIndex>;

/// The log and the votes that a member restarts with.
pub(crate) struct Restart {
    pub hard_state: raftpb::HardState,
    pub conf_state: raftpb::ConfState,
    /// The index at which each term begins, starting with the last snapshot.
    pub terms: Vec<(LogIndex, Term)>,
    pub applied: LogIndex,
    pub unapplied: Vec<raftpb::Entry>,
}

pub(crate) struct RaftNode {
    node: RawNode<RaftStorage>,
    shared: Arc<SharedState>,
    settings: StageSettings,
    rng: fastrand::Rng,
    next_tick: Duration,
    election_ticks: usize,
    unsynced: VecDeque<Unsynced>,
    /// Ticks for which the WAL writer has had work and finished none.
    stalled_ticks: usize,
    /// The last hard state given to the WAL writer.
    written: raftpb::HardState,
    /// The leader, and the term if that is this member.
    announced: (u64, Option<Term>),
    held_reads: Vec<eraftpb::Message>,
    read_tag: u64,
    /// The index of a snapshot that apply has yet to install.
    installing: Option<LogIndex>,
    phase: Phase,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Running,
    /// Taking nothing new, and finishing what is on its way to disk.
    Draining,
    Stopped,
}

impl Stage for RaftNode {
    type Input = RaftInput;

    fn step(&mut self, inputs: Vec<RaftInput>, now: Duration, out: &mut Outbox) -> Result<(), FatalError> {
        for input in inputs {
            self.handle(input, out)?;
        }
        if self.deadline().is_some_and(|deadline| deadline <= now) {
            self.next_tick = now + self.settings.tick;
            self.logging(StepCause::Tick, RaftNode::tick);
            self.logging(StepCause::Own, RaftNode::hand_over_if_stalled);
            self.post_follower_lags();
        }
        self.campaign_if_alone();
        if self.node.raft.state != StateRole::Leader || self.node.raft.commit_to_current_term() {
            std::mem::take(&mut self.held_reads).into_iter().for_each(|read| self.step_read(read));
        }
        self.flush(out);
        self.mark_timeline(now);
        if self.phase == Phase::Draining && self.unsynced.is_empty() {
            self.phase = Phase::Stopped;
            out.apply.push(ApplyInput::Stop);
        }
        Ok(())
    }

    fn deadline(&self) -> Option<Duration> {
        (self.phase == Phase::Running).then_some(self.next_tick)
    }
}

impl RaftNode {
    pub(crate) fn new(
        restart: Restart,
        shared: Arc<SharedState>,
        settings: &StageSettings,
        seed: u64,
    ) -> Result<RaftNode, FatalError> {
        let config = raft::Config {
            id: shared.identity.member.0,
            election_tick: settings.election_ticks,
            heartbeat_tick: 1,
            applied: restart.applied.0,
            max_size_per_msg: MESSAGE_BYTES_MAX as u64,
            max_inflight_msgs: INFLIGHT_MESSAGES_MAX,
            max_committed_size_per_ready: APPLY_BATCH_BYTES_MAX,
            check_quorum: true,
            pre_vote: settings.pre_vote,
            ..raft::Config::default()
        };
        let stored = restart.hard_state;
        // The commit index is not synced by itself, so the db may know a later one.
        let commit = stored.commit_index().max(restart.applied);
        let hard_state = eraftpb::HardState {
            term: stored.term(),
            vote: stored.vote(),
            commit: commit.0,
            ..Default::default()
        };
        let initial = raft::RaftState::new(hard_state, convert::conf_state_in(restart.conf_state));
        let mut log = RaftStorage::new(
            initial,
            restart.terms,
            restart.applied,
            restart.unapplied.into_iter().map(convert::entry_in).collect(),
        );
        // A new member gets a snapshot, never the log from its start. That may hold entries which releases of
        // etcd apply differently, and the release that applied them may be long gone.
        log.compact(restart.applied.min(LogIndex::FIRST));
        let mut node = RawNode::new(&config, log, &logger::logger())?;
        let mut rng = fastrand::Rng::with_seed(seed);
        if settings.hurries_first_election {
            node.raft.election_elapsed = settings.election_ticks.saturating_sub(2);
        }
        let raft_node = RaftNode {
            node,
            shared,
            settings: settings.clone(),
            next_tick: Duration::ZERO,
            election_ticks: rng.usize(settings.election_ticks..2 * settings.election_ticks),
            unsynced: VecDeque::new(),
            stalled_ticks: 0,
            written: stored,
            announced: (0, None),
            held_reads: Vec::new(),
            read_tag: rng.u64(..),
            installing: None,
            phase: Phase::Running,
            rng,
        };
        raft_node.post_status();
        raft_node.log_start();
        Ok(raft_node)
    }

    fn handle(&mut self, input: RaftInput, out: &mut Outbox) -> Result<(), FatalError> {
        let running = self.phase == Phase::Running;
        match input {
            RaftInput::Propose(proposals) => self.propose(proposals, UNAPPLIED_BYTES_MAX, out),
            RaftInput::ProposeAsLeader { term, proposal } => {
                if self.node.raft.state == StateRole::Leader && self.term() == term {
                    // These have no bound, since they are small and expiring leases may be what relieves the load.
                    self.propose(vec![proposal], usize::MAX, out);
                } else {
                    refuse(proposal.id, Refusal::NotLeader, out);
                }
            }
            RaftInput::ReadIndex(id) if running => self.read_index(id),
            RaftInput::Messages(messages) if running => {
                for message in messages {
                    self.logging(StepCause::of(&message), |raft| raft.receive(message))?;
                }
            }
            RaftInput::TransferLeadership(to) if running => {
                self.logging(StepCause::Own, |raft| raft.node.transfer_leader(to.0))
            }
            RaftInput::Stop if running => self.phase = Phase::Draining,
            RaftInput::ReadIndex(_)
            | RaftInput::Messages(_)
            | RaftInput::TransferLeadership(_)
            | RaftInput::Stop => {}
            RaftInput::Unreachable(member) => self.node.report_unreachable(member.0),
            RaftInput::SnapshotSent { to, arrived: true } => {
                self.node.report_snapshot(to.0, raft::SnapshotStatus::Finish)
            }
            RaftInput::SnapshotSent { to, arrived: false } => {
                self.node.report_snapshot(to.0, raft::SnapshotStatus::Failure)
            }
            RaftInput::Progress(reply) => {
                let matched = self
                    .node
                    .raft
                    .prs()
                    .iter()
                    .map(|(&id, progress)| (MemberId(id), LogIndex(progress.matched)));
                reply((self.node.raft.state == StateRole::Leader).then(|| matched.collect()));
            }
            RaftInput::Persisted(number) => self.persisted(number, out),
            RaftInput::Fetched { first, entries } => self.send_fetched(first, entries),
            RaftInput::Purged { first } => self.node.mut_store().compact(first - 1),
            RaftInput::Applied { index, changes } => self.applied(index, &changes)?,
            // etcd 3.7 restarts from the last record, which must not be older than the leader's snapshot.
            RaftInput::SnapshotSaved(_) if self.installing.is_some() => {}
            RaftInput::SnapshotSaved(metadata) => {
                let last_contested = self.shared.state().contested.last_index.min(metadata.log_index());
                let kept_from = metadata
                    .log_index()
                    .saturating_sub(self.settings.catch_up_entries)
                    .max(last_contested)
                    .min(self.slowest_live_follower());
                self.node.mut_store().compact(kept_from);
                out.wal_writer.push(WalWriterInput::Snapshot {
                    record: self.snapshot_record(metadata),
                    hard_state: self.durable_hard_state(),
                });
            }
            RaftInput::BackendStopped => {
                out.wal_writer.push(WalWriterInput::Close(self.durable_hard_state()))
            }
        }
        Ok(())
    }

    /// The last hard state written, with the commit index raised to what apply has had. That is
    /// on disk already, whereas the current commit index may name entries that are not yet handed over.
    fn durable_hard_state(&mut self) -> raftpb::HardState {
        self.written.commit = self.written.commit.max(Some(self.node.store().applied().0));
        self.written
    }

    fn propose(&mut self, proposals: Vec<Proposal>, unapplied_bytes_max: usize, out: &mut Outbox) {
        let mut proposals = proposals.into_iter().peekable();
        while proposals.peek().is_some() {
            let (mut ids, mut entries, mut bytes) = (Vec::new(), Vec::new(), 0);
            while let Some(Proposal { id, kind, data }) = proposals.next_if(|_| bytes < MESSAGE_BYTES_MAX) {
                bytes += data.len();
                ids.push(id);
                entries.push(convert::entry_in(Dialect::Google.entry(
                    kind,
                    Term::ZERO,
                    LogIndex::ZERO,
                    data,
                )));
            }
            let (msg_type, from) = (eraftpb::MessageType::MsgPropose, self.node.raft.id);
            let refusal = if self.phase != Phase::Running {
                Refusal::Stopped
            } else if self.node.store().unapplied_bytes() > unapplied_bytes_max {
                Refusal::TooManyRequests
            } else if self
                .node
                .step(eraftpb::Message { msg_type, from, entries: entries.into(), ..Default::default() })
                .is_err()
            {
                self.log_if_leaderless("proposal");
                Refusal::NoLeader
            } else {
                continue;
            };
            for id in ids {
                refuse(id, refusal, out);
            }
        }
    }

    fn term(&self) -> Term {
        Term(self.node.raft.term)
    }

    fn tick(&mut self) {
        // A campaign would look for membership changes in entries that the snapshot has replaced.
        if self.installing.is_some() && self.node.raft.state != StateRole::Leader {
            return;
        }
        // raft-rs draws its own timeout from the system at each reset. Ours comes from the seed.
        if self.node.raft.election_elapsed == 0 {
            self.election_ticks =
                self.rng.usize(self.settings.election_ticks..2 * self.settings.election_ticks);
        }
        self.node.raft.set_randomized_election_timeout(self.election_ticks);
        if !self.is_alone_without_leading() {
            self.node.tick();
        }
    }

    fn campaign_if_alone(&mut self) {
        // It wins at once, and raft-rs insists that a new leader's log is all on disk.
        let log = &self.node.raft.raft_log;
        if self.phase == Phase::Running
            && self.is_alone_without_leading()
            && self.installing.is_none()
            && log.persisted == log.last_index()
        {
            let _ = self.logging(StepCause::Own, |raft| raft.node.campaign());
        }
    }

    fn is_alone_without_leading(&self) -> bool {
        let raft = &self.node.raft;
        raft.state != StateRole::Leader && raft.promotable() && raft.prs().is_singleton()
    }

    fn applied(&mut self, index: LogIndex, changes: &[MemberChange]) -> Result<(), FatalError> {
        // Anything older than a snapshot is already part of its configuration.
        if self.installing.is_some_and(|snapshot| index < snapshot) {
            return Ok(());
        }
        self.installing = None;
        for change in changes {
            if *change == MemberChange::Remove(self.shared.identity.member) {
                // raft-rs would go on leading, and panic at the next commit. The server stops soon after.
                let term = self.node.raft.term;
                self.logging(StepCause::Own, |raft| raft.node.raft.become_follower(term, raft::INVALID_ID));
                self.phase = Phase::Draining;
                break;
            }
            if let Some(change) = convert::conf_change(change) {
                self.node.apply_conf_change(&change)?;
                self.log_configuration();
            }
        }
        self.node.advance_apply_to(index.0);
        let needed = self.slowest_live_follower().saturating_add(1);
        self.node.mut_store().set_applied(index);
        self.node.mut_store().evict(needed, RECENT_BYTES_MAX);
        Ok(())
    }

    /// The last entry that every follower which is answering has, or will have from a snapshot on its way.
    fn slowest_live_follower(&self) -> LogIndex {
        let raft = &self.node.raft;
        let live = raft
            .prs()
            .iter()
            .filter(|(id, progress)| **id != raft.id && progress.state != raft::ProgressState::Probe);
        let slowest = live.map(|(_, progress)| progress.matched.max(progress.pending_snapshot)).min();
        slowest.filter(|_| raft.state == StateRole::Leader).map_or(LogIndex::MAX, LogIndex)
    }

    fn send_fetched(&mut self, first: LogIndex, entries: Vec<raftpb::Entry>) {
        let raft = &mut self.node.raft;
        let found = !entries.is_empty();
        raft.mut_store().finish_fetch(first, entries.into_iter().map(convert::entry_in).collect());
        if found && raft.state == StateRole::Leader {
            let mut waiting: Vec<_> = raft
                .prs()
                .iter()
                .filter(|(_, progress)| progress.next_idx == first.0)
                .map(|(&id, _)| id)
                .collect();
            waiting.sort_unstable();
            waiting.into_iter().for_each(|follower| raft.send_append(follower));
        }
        raft.mut_store().fetched = Vec::new();
    }
}

/// Tells the requests stage that a proposal is in no log.
fn refuse(id: u64, refusal: Refusal, out: &mut Outbox) {
    out.requests.push(RequestsInput::Outcome { id, outcome: WriteOutcome::unlogged(refusal) });
}
