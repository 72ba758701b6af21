//! The Raft stage: raft-rs, adapted to etcd's log and to etcd's peers. It does no I/O and never touches the
//! db, so nothing slow can hold up a heartbeat.
//!
//! Each step gives raft-rs its inputs: messages from peers (`inbound`), this member's `proposals`, ticks
//! (`elections`), and the progress of apply and of snapshots (`log_upkeep`). Then `ready` turns what raft-rs
//! has decided into writes, messages and entries to apply, and `status` tells the rest of the member.

mod convert;
mod elections;
mod inbound;
mod log;
mod log_lines;
mod log_upkeep;
mod logger;
mod proposals;
mod ready;
mod stall;
mod status;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use raft::{RawNode, StateRole, eraftpb};
use retcd_formats::{LogIndex, MemberId, Term, raftpb};

use self::log::RaftStorage;
use self::log_lines::StepCause;
use self::ready::UnsyncedWrite;
use self::status::Leadership;
use crate::inputs::{ApplyInput, MESSAGE_BYTES_MAX, RaftInput, WalWriterInput};
use crate::{FatalError, Outbox, SharedState, Stage, StageSettings};

const INFLIGHT_MESSAGES_MAX: usize = 512;
/// New entries are refused while the unapplied ones take more than this. That also bounds the queues of the
/// WAL writer and of apply.
const UNAPPLIED_BYTES_MAX: usize = 256 << 20;
const APPLY_BATCH_BYTES_MAX: u64 = 4 << 20;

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
    /// The current election timeout, which is drawn at random.
    election_ticks: usize,
    /// The writes that the WAL writer has not yet reported as durable, oldest first.
    unsynced: VecDeque<UnsyncedWrite>,
    /// The number of ticks for which the WAL writer has had work and finished none.
    stalled_ticks: usize,
    /// The number of ticks before a leader that is unfit may try again to hand over.
    hand_over_pause_ticks: usize,
    /// The last hard state given to the WAL writer.
    written: raftpb::HardState,
    /// The last index that has gone to apply as an entry, or that a snapshot from the leader covers.
    handed_to_apply: LogIndex,
    /// What the other stages were last told about the leader.
    announced: Leadership,
    /// The ReadIndex requests that wait until this new leader has committed an entry of its term.
    held_reads: Vec<eraftpb::Message>,
    /// The last tag with which a ReadIndex request was made unique.
    read_tag: u64,
    /// The index of a snapshot that apply has yet to install.
    installing: Option<LogIndex>,
    phase: Phase,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Running,
    /// The member takes no new work, and waits for the writes that are on their way to disk.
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
            self.step_and_log(StepCause::Tick, RaftNode::tick);
            self.step_and_log(StepCause::Own, RaftNode::hand_over_if_stalled);
            self.step_and_log(StepCause::Own, RaftNode::hand_over_if_unfit);
            self.set_follower_lags();
        }
        self.campaign_if_alone();
        if self.node.raft.state != StateRole::Leader || self.node.raft.commit_to_current_term() {
            for read in std::mem::take(&mut self.held_reads) {
                self.step_read(read);
            }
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
        let config = raft_config(shared.identity.member, restart.applied, settings);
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
            hand_over_pause_ticks: 0,
            written: stored,
            handed_to_apply: restart.applied,
            announced: Leadership::default(),
            held_reads: Vec::new(),
            read_tag: rng.u64(..),
            installing: None,
            phase: Phase::Running,
            rng,
        };
        raft_node.set_shared_status();
        raft_node.log_start();
        Ok(raft_node)
    }

    fn handle(&mut self, input: RaftInput, out: &mut Outbox) -> Result<(), FatalError> {
        let running = self.phase == Phase::Running;
        match input {
            RaftInput::Propose(proposals) => self.propose(proposals, UNAPPLIED_BYTES_MAX, out),
            RaftInput::ProposeAsLeader { term, proposal } => self.propose_as_leader(term, proposal, out),
            RaftInput::ReadIndex(id) if running => self.read_index(id),
            RaftInput::Messages(messages) if running => {
                for message in messages {
                    self.step_and_log(StepCause::of(&message), |raft| raft.receive(message))?;
                }
            }
            RaftInput::TransferLeadership(to) if running => {
                self.step_and_log(StepCause::Own, |raft| raft.node.transfer_leader(to.0))
            }
            RaftInput::Stop if running => self.phase = Phase::Draining,
            RaftInput::ReadIndex(_)
            | RaftInput::Messages(_)
            | RaftInput::TransferLeadership(_)
            | RaftInput::Stop => {}
            RaftInput::Unreachable(member) => self.node.report_unreachable(member.0),
            RaftInput::SnapshotSent { to, arrived } => {
                let status =
                    if arrived { raft::SnapshotStatus::Finish } else { raft::SnapshotStatus::Failure };
                self.node.report_snapshot(to.0, status);
            }
            RaftInput::Progress(reply) => reply(self.matched_indexes()),
            RaftInput::Persisted(number) => self.persisted(number, out),
            RaftInput::Fetched { first, entries } => self.send_fetched(first, entries),
            RaftInput::Purged { first } => self.node.mut_store().compact(first - 1),
            RaftInput::Applied { index, changes } => self.applied(index, &changes)?,
            RaftInput::SnapshotSaved(metadata) => self.record_snapshot(metadata, out),
            RaftInput::BackendStopped => {
                out.wal_writer.push(WalWriterInput::Close(self.durable_hard_state()))
            }
        }
        Ok(())
    }

    fn term(&self) -> Term {
        Term(self.node.raft.term)
    }
}

fn raft_config(member: MemberId, applied: LogIndex, settings: &StageSettings) -> raft::Config {
    raft::Config {
        id: member.0,
        election_tick: settings.election_ticks,
        heartbeat_tick: 1,
        applied: applied.0,
        max_size_per_msg: MESSAGE_BYTES_MAX as u64,
        max_inflight_msgs: INFLIGHT_MESSAGES_MAX,
        max_committed_size_per_ready: APPLY_BATCH_BYTES_MAX,
        check_quorum: true,
        pre_vote: settings.pre_vote,
        ..raft::Config::default()
    }
}
