//! Handles Raft messages from peers, and ReadIndex requests.
//!
//! raft-rs panics on some malformed messages, and a leader would replicate a proposal that stops every member
//! that applies it. So each message is validated first, and a bad one is logged and dropped.

use bytes::Bytes;
use raft::StateRole;
use raft::eraftpb::{self, MessageType};
use retcd_formats::{LogIndex, MemberId, Payload, raftpb};

use super::convert::IndexAndTerm;
use super::{RaftNode, UNAPPLIED_BYTES_MAX, convert};
use crate::FatalError;

/// The bound on terms and indexes in a message. It is far beyond any real one, and far from overflowing.
const NUMBER_MAX: u64 = 1 << 62;
/// The length of the tag that a leader puts before the data of each ReadIndex request.
const READ_TAG_BYTES: usize = 8;
/// How many ReadIndex requests a new leader holds until it has committed an entry. Further ones are dropped.
const HELD_READS_MAX: usize = 4096;

impl RaftNode {
    pub(super) fn receive(&mut self, message: raftpb::Message) -> Result<(), FatalError> {
        let from = MemberId(message.from());
        let kind = message.r#type();
        let converted =
            self.validate(&message).and_then(|()| convert::message_in(message).ok_or("no peer may send it"));
        let message = match converted {
            Ok(message) => message,
            Err(reason) => {
                tracing::warn!(%from, kind = kind.as_str_name(), reason, "dropped a malformed Raft message");
                return Ok(());
            }
        };
        let raft = &self.node.raft;
        let is_full = self.node.store().unapplied_bytes() > UNAPPLIED_BYTES_MAX;
        match message.msg_type {
            MessageType::MsgHeartbeat
                if message.term >= raft.term && message.commit > raft.raft_log.last_index() =>
            {
                let member = self.shared.identity.member;
                let last = LogIndex(raft.raft_log.last_index());
                return Err(FatalError::LogWentBack { member, commit: LogIndex(message.commit), last });
            }
            MessageType::MsgPropose if is_full => {}
            // The leader sends a dropped append again, by when apply has made room. If there is nothing to
            // apply, the append is taken, since only an append can commit or replace what fills the log.
            MessageType::MsgAppend
                if is_full && LogIndex(raft.raft_log.committed) > self.node.store().applied() => {}
            // raft-rs would forward the request to the leader, and panic if it has been forwarded before.
            MessageType::MsgTransferLeader if raft.state != StateRole::Leader => {}
            // A sole voter campaigns by itself, once its log is on disk.
            MessageType::MsgTimeoutNow if self.installing.is_some() || self.is_alone_without_leading() => {}
            MessageType::MsgReadIndex => self.step_read(message),
            _ => {
                // An error only means that Raft has dropped the message.
                let _ = self.node.step(message);
            }
        }
        // A snapshot is noted at once, because Raft already has its members, and no older change of members
        // may be applied after them.
        if let Some(snapshot) = self.node.snap() {
            self.installing = Some(snapshot.get_metadata().log_index());
        }
        Ok(())
    }

    /// Checks that Raft can safely be given the message. The error says why not.
    fn validate(&self, message: &raftpb::Message) -> Result<(), &'static str> {
        use raftpb::MessageType::*;
        let raft = &self.node.raft;
        require(message.to() == raft.id && message.from() != 0, "it is not from a member to this one")?;
        let numbers =
            [message.term(), message.log_term(), message.index(), message.commit(), message.reject_hint()];
        require(numbers.iter().all(|&number| number < NUMBER_MAX), "a term or index is absurd")?;
        match message.r#type() {
            MsgProp | MsgReadIndex if message.term() != 0 => Err("a forwarded request has a term"),
            MsgProp => require(
                !message.entries.is_empty() && message.entries.iter().all(is_applicable),
                "no member could apply it",
            ),
            MsgReadIndex => require(message.entries.len() == 1, "it names no read"),
            MsgTransferLeader => Ok(()),
            _ if message.term() == 0 => Err("it has no term"),
            MsgApp => validate_append(message),
            MsgAppResp if message.term() == raft.term && raft.state == StateRole::Leader => require(
                message.index() <= raft.raft_log.last_index(),
                "it answers for entries that were never sent",
            ),
            MsgSnap => validate_snapshot(message),
            _ => Ok(()),
        }
    }

    pub(super) fn read_index(&mut self, id: u64) {
        self.log_if_leaderless("index reading msg");
        let entry = eraftpb::Entry { data: Bytes::copy_from_slice(&id.to_be_bytes()), ..Default::default() };
        self.step_read(eraftpb::Message {
            msg_type: MessageType::MsgReadIndex,
            entries: vec![entry].into(),
            ..Default::default()
        });
    }

    /// Passes a ReadIndex request to Raft, whether it is this member's own or was forwarded by a follower.
    pub(super) fn step_read(&mut self, mut message: eraftpb::Message) {
        if self.node.raft.state == StateRole::Leader {
            // Until the leader has committed an entry of its term, raft-rs would drop the request, and the
            // reader would time out.
            if !self.node.raft.commit_to_current_term() {
                if self.held_reads.len() < HELD_READS_MAX {
                    self.held_reads.push(message);
                }
                return;
            }
            // raft-rs matches heartbeat answers to reads by this data. If it repeated, as it does when
            // etcd 3.5 retries, a late answer would confirm a newer read.
            self.read_tag = self.read_tag.wrapping_add(1);
            message.entries[0].data =
                [&self.read_tag.to_be_bytes()[..], &message.entries[0].data].concat().into();
        }
        let _ = self.node.step(message);
    }
}

/// Removes the tag that [`RaftNode::step_read`] put before the request's data.
pub(super) fn untag_read(response: &mut eraftpb::Message) {
    if let Some(entry) = response.entries.first_mut() {
        entry.data = entry.data.slice(READ_TAG_BYTES.min(entry.data.len())..);
    }
}

fn validate_append(message: &raftpb::Message) -> Result<(), &'static str> {
    const OUT_OF_ORDER: &str = "its entries are out of order";
    let mut previous_index = message.index();
    let mut previous_term = message.log_term();
    // raft-rs takes the term of an entry that it lacks for 0, so only index 0 may have that term.
    require((previous_index == 0) == (previous_term == 0), OUT_OF_ORDER)?;
    for entry in &message.entries {
        let possible_terms = previous_term.max(1)..=message.term();
        require(entry.index() == previous_index + 1 && possible_terms.contains(&entry.term()), OUT_OF_ORDER)?;
        previous_index = entry.index();
        previous_term = entry.term();
    }
    Ok(())
}

fn validate_snapshot(message: &raftpb::Message) -> Result<(), &'static str> {
    let metadata = message.snapshot.as_ref().and_then(|snapshot| snapshot.metadata.as_ref());
    let metadata = metadata.ok_or("it has no snapshot")?;
    let members = metadata.conf_state.as_ref().ok_or("its snapshot has no members")?;
    let mut ids: Vec<_> = members.voters.iter().chain(&members.learners).collect();
    ids.sort_unstable();
    let has_valid_ids = ids.windows(2).all(|pair| pair[0] != pair[1]) && !ids.contains(&&0);
    let has_valid_position =
        (1..NUMBER_MAX).contains(&metadata.index()) && (1..=message.term()).contains(&metadata.term());
    require(!members.voters.is_empty() && has_valid_ids && has_valid_position, "its snapshot is impossible")
}

fn require(condition: bool, reason: &'static str) -> Result<(), &'static str> {
    if condition { Ok(()) } else { Err(reason) }
}

/// Whether a proposed entry decodes to something that the state machine knows.
fn is_applicable(entry: &raftpb::Entry) -> bool {
    let is_known = Payload::visit(entry, |payload| match payload {
        Payload::Request(request) => {
            request.header.is_some() && (request.store_request.is_some() || request.admin_request.is_some())
        }
        Payload::V2(request) => request.to_admin().is_ok(),
        Payload::Empty | Payload::MemberChange { .. } => true,
    });
    is_known.unwrap_or(false)
}
