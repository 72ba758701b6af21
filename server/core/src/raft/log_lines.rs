//! Logs elections and changes of configuration in the words of etcd's Raft.
//!
//! raft-rs words them differently, and gives ids in decimal. So each step is observed from outside, by what
//! it has changed and what it has sent. A step that changes no role and concerns no vote costs a few
//! comparisons.

use raft::StateRole;
use raft::eraftpb::{Message, MessageType};
use retcd_formats::{LogIndex, MemberId, Term, raftpb};
use tracing::{info, warn};

use super::RaftNode;
use super::convert::IndexAndTerm;

/// Why Raft is stepped.
#[derive(Clone, Copy)]
pub(super) enum StepCause {
    Tick,
    Received(MessageHead),
    /// This member has decided to campaign, to hand over or to leave.
    Own,
}

/// The fields of a peer's message that the log lines need.
#[derive(Clone, Copy)]
pub(super) struct MessageHead {
    kind: raftpb::MessageType,
    from: MemberId,
    term: Term,
    log_term: Term,
    index: LogIndex,
    is_rejection: bool,
}

/// The state of Raft before a step.
struct BeforeStep {
    role: StateRole,
    term: Term,
    leader: u64,
    vote: u64,
    transferee: Option<u64>,
    /// How many outgoing messages were queued.
    messages: usize,
    /// The votes received so far. They are zero unless this member campaigns.
    votes: VoteCount,
    snapshot_index: Option<LogIndex>,
}

#[derive(Clone, Copy, Default)]
struct VoteCount {
    granted: usize,
    rejected: usize,
}

impl StepCause {
    pub fn of(message: &raftpb::Message) -> StepCause {
        StepCause::Received(MessageHead {
            kind: message.r#type(),
            from: MemberId(message.from()),
            term: Term(message.term()),
            log_term: Term(message.log_term()),
            index: LogIndex(message.index()),
            is_rejection: message.reject(),
        })
    }
}

impl RaftNode {
    /// Runs a step that may change a role, a vote or the leader, and logs what it did.
    pub(super) fn step_and_log<T>(&mut self, cause: StepCause, step: impl FnOnce(&mut RaftNode) -> T) -> T {
        let raft = &self.node.raft;
        let is_campaigning = matches!(raft.state, StateRole::PreCandidate | StateRole::Candidate);
        let votes = if is_campaigning {
            let (granted, rejected, _) = raft.prs().tally_votes();
            VoteCount { granted, rejected }
        } else {
            VoteCount::default()
        };
        let before = BeforeStep {
            role: raft.state,
            term: self.term(),
            leader: raft.leader_id,
            vote: raft.vote,
            transferee: raft.lead_transferee,
            messages: raft.msgs.len(),
            votes,
            snapshot_index: self.node.snap().map(|snapshot| snapshot.get_metadata().log_index()),
        };
        let result = step(self);
        if let StepCause::Received(received) = cause {
            self.log_received(received, &before);
        }
        self.log_role(cause, &before);
        self.log_sent(cause, &before);
        self.log_leader(cause, &before);
        result
    }

    pub(super) fn log_start(&self) {
        let raft = &self.node.raft;
        let own = self.shared.identity.member;
        let log = &raft.raft_log;
        let mut voters = raft.prs().conf().to_conf_state().voters;
        voters.sort_unstable();
        let peers = Vec::from_iter(voters.into_iter().map(|id| MemberId(id).to_string())).join(",");
        self.log_configuration();
        info!("{own} became follower at term {}", raft.term);
        info!(
            "newRaft {own} [peers: [{peers}], term: {}, commit: {}, applied: {}, lastindex: {}, lastterm: {}]",
            raft.term,
            log.committed,
            log.applied,
            log.last_index(),
            log.last_term()
        );
    }

    /// Logs the voters and learners. In this line etcd shows their ids in decimal.
    pub(super) fn log_configuration(&self) {
        let list = |mut ids: Vec<u64>| {
            ids.sort_unstable();
            Vec::from_iter(ids.iter().map(u64::to_string)).join(" ")
        };
        let own = self.shared.identity.member;
        let state = self.node.raft.prs().conf().to_conf_state();
        let learners = if state.learners.is_empty() {
            String::new()
        } else {
            format!(" learners=({})", list(state.learners))
        };
        info!("{own} switched to configuration voters=({}){learners}", list(state.voters));
    }

    /// If there is no leader, logs that Raft drops a `request` for that reason.
    pub(super) fn log_if_leaderless(&self, request: &str) {
        let raft = &self.node.raft;
        let own = self.shared.identity.member;
        if raft.leader_id == raft::INVALID_ID {
            info!("{own} no leader at term {}; dropping {request}", raft.term);
        }
    }

    fn log_received(&self, received: MessageHead, before: &BeforeStep) {
        use raftpb::MessageType::*;
        let raft = &self.node.raft;
        let own = self.shared.identity.member;
        let MessageHead { kind, from, term, .. } = received;
        let name = kind.as_str_name();
        let is_granted_pre_vote = kind == MsgPreVoteResp && !received.is_rejection;
        if term > before.term && self.term() >= term && !is_granted_pre_vote {
            info!("remote-peer-id" = %from, "{own} [term: {}] received a {name} message with higher term from {from} [term: {term}]", before.term);
        }
        match (kind, before.role) {
            (MsgVote | MsgPreVote, _) => self.log_vote(received, before),
            (MsgVoteResp, StateRole::Candidate) if term == before.term => {
                self.log_vote_response(received, before)
            }
            (MsgPreVoteResp, StateRole::PreCandidate)
                if term == before.term.later_by(u64::from(is_granted_pre_vote)) =>
            {
                self.log_vote_response(received, before)
            }
            (MsgTimeoutNow, StateRole::Follower) if raft.state != StateRole::Follower => {
                info!("remote-peer-id" = %from, "{own} [term {}] received MsgTimeoutNow from {from} and starts an election to get leadership.", before.term)
            }
            (MsgSnap, _) => self.log_restore(before),
            _ => {}
        }
    }

    fn log_vote(&self, request: MessageHead, before: &BeforeStep) {
        let raft = &self.node.raft;
        let own = self.shared.identity.member;
        let MessageHead { kind, from, log_term, index, .. } = request;
        let name = kind.as_str_name();
        let term = self.term();
        let vote = MemberId(if term == before.term { before.vote } else { 0 });
        let voter = format!(
            "{own} [logterm: {}, index: {}, vote: {vote}]",
            raft.raft_log.last_term(),
            raft.raft_log.last_index()
        );
        let candidate = format!("{from} [logterm: {log_term}, index: {index}] at term {term}");
        match self.sent_since(before).iter().find(|answer| answer.to == from.0) {
            Some(answer) if answer.reject => {
                info!("remote-peer-id" = %from, "{voter} rejected {name} from {candidate}")
            }
            Some(_) => info!("remote-peer-id" = %from, "{voter} cast {name} for {candidate}"),
            None if request.term > term => {
                let ticks = self.settings.election_ticks.saturating_sub(raft.election_elapsed);
                info!("remote-peer-id" = %from, "{voter} ignored {name} from {candidate}: lease is not expired (remaining ticks: {ticks})");
            }
            None => {
                info!("remote-peer-id" = %from, "{own} [term: {term}] ignored a {name} message with lower term from {from} [term: {}]", request.term)
            }
        }
    }

    fn log_vote_response(&self, answer: MessageHead, before: &BeforeStep) {
        let own = self.shared.identity.member;
        let from = answer.from;
        let name = answer.kind.as_str_name();
        let VoteCount { mut granted, mut rejected } = before.votes;
        if answer.is_rejection {
            rejected += 1;
            info!("remote-peer-id" = %from, "{own} received {name} rejection from {from} at term {}", before.term);
        } else {
            granted += 1;
            info!("remote-peer-id" = %from, "{own} received {name} from {from} at term {}", before.term);
        }
        info!("{own} has received {granted} {name} votes and {rejected} vote rejections");
    }

    fn log_restore(&self, before: &BeforeStep) {
        let Some(snapshot) = self.node.snap().map(|snapshot| snapshot.get_metadata()) else { return };
        if Some(snapshot.log_index()) != before.snapshot_index {
            let own = self.shared.identity.member;
            let commit = self.node.raft.raft_log.committed;
            self.log_configuration();
            info!(
                "{own} [commit: {commit}] restored snapshot [index: {}, term: {}]",
                snapshot.index, snapshot.term
            );
        }
    }

    fn log_role(&self, cause: StepCause, before: &BeforeStep) {
        let raft = &self.node.raft;
        let own = self.shared.identity.member;
        if raft.lead_transferee != before.transferee
            && let Some(transferee) = raft.lead_transferee.map(MemberId)
        {
            info!("transferee-member-id" = %transferee, "{own} [term {}] starts to transfer leadership to {transferee}", raft.term);
        }
        if matches!(cause, StepCause::Tick) {
            if self.sent_since(before).iter().any(is_vote_request) {
                info!("{own} is starting a new election at term {}", before.term);
            } else if before.role == StateRole::Leader && raft.state != StateRole::Leader {
                warn!("{own} stepped down to follower since quorum is not active");
            }
        }
        if (raft.state, self.term()) != (before.role, before.term) {
            let role = match raft.state {
                StateRole::Follower => "follower",
                StateRole::PreCandidate => "pre-candidate",
                StateRole::Candidate => "candidate",
                StateRole::Leader => "leader",
            };
            info!("{own} became {role} at term {}", raft.term);
        }
    }

    fn log_sent(&self, cause: StepCause, before: &BeforeStep) {
        let term = self.node.raft.term;
        let own = self.shared.identity.member;
        for message in self.sent_since(before) {
            let to = MemberId(message.to);
            if is_vote_request(message) {
                let name =
                    if message.msg_type == MessageType::MsgRequestVote { "MsgVote" } else { "MsgPreVote" };
                info!("remote-peer-id" = %to, "{own} [logterm: {}, index: {}] sent {name} request to {to} at term {term}", message.log_term, message.index);
            } else if message.msg_type == MessageType::MsgTimeoutNow {
                match cause {
                    StepCause::Received(MessageHead { kind: raftpb::MessageType::MsgAppResp, .. }) => {
                        info!("remote-peer-id" = %to, "{own} sent MsgTimeoutNow to {to} after received MsgAppResp")
                    }
                    _ => {
                        info!("remote-peer-id" = %to, "{own} sends MsgTimeoutNow to {to} immediately as {to} already has up-to-date log")
                    }
                }
            }
        }
    }

    fn log_leader(&self, cause: StepCause, before: &BeforeStep) {
        let raft = &self.node.raft;
        let own = self.shared.identity.member;
        let old = MemberId(before.leader);
        let new = MemberId(raft.leader_id);
        let term = raft.term;
        if old == new {
            return;
        }
        if old.0 == raft::INVALID_ID {
            info!("leader-id" = %new, term, "raft.node: {own} elected leader {new} at term {term}");
            return;
        }
        let reason = match cause {
            StepCause::Tick if old == own => "a majority has not answered for an election timeout",
            StepCause::Tick => "the leader has sent nothing for an election timeout",
            StepCause::Own => "this member has been removed, or is the only voter left",
            StepCause::Received(_) if before.transferee.is_some() => "this member has handed over the lead",
            StepCause::Received(MessageHead { kind: raftpb::MessageType::MsgTimeoutNow, .. }) => {
                "the leader is handing over to this member"
            }
            StepCause::Received(MessageHead { kind: raftpb::MessageType::MsgVote, .. }) => {
                "a peer has begun an election"
            }
            StepCause::Received(_) => "a peer is at a later term",
        };
        let peer = match cause {
            StepCause::Received(received) => Some(tracing::field::display(received.from)),
            StepCause::Tick | StepCause::Own => None,
        };
        if new.0 == raft::INVALID_ID {
            warn!("old-leader-id" = %old, term, reason, "remote-peer-id" = peer, "raft.node: {own} lost leader {old} at term {term}");
        } else {
            info!("old-leader-id" = %old, "leader-id" = %new, term, reason, "raft.node: {own} changed leader from {old} to {new} at term {term}");
        }
    }

    /// The messages that the step has queued.
    fn sent_since(&self, before: &BeforeStep) -> &[Message] {
        self.node.raft.msgs.get(before.messages..).unwrap_or_default()
    }
}

fn is_vote_request(message: &Message) -> bool {
    matches!(message.msg_type, MessageType::MsgRequestVote | MessageType::MsgRequestPreVote)
}
