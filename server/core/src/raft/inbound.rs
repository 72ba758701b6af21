//! Messages from peers. raft-rs panics on some that are malformed, and a leader would replicate a
//! proposal that stops every member, so each is screened first.

use bytes::Bytes;
use raft::StateRole;
use raft::eraftpb::{self, MessageType};
use retcd_formats::{MemberId, Payload, raftpb};

use super::{RaftNode, UNAPPLIED_BYTES_MAX, convert};
use crate::FatalError;

/// Far beyond any real term or index, and far from overflowing.
const NUMBER_MAX: u64 = 1 << 62;
const READ_TAG_BYTES: usize = 8;
const HELD_READS_MAX: usize = 4096;

impl RaftNode {
    pub(super) fn receive(&mut self, message: raftpb::Message) -> Result<(), FatalError> {
        let (from, kind) = (MemberId(message.from()), message.r#type());
        let converted =
            self.screen(&message).and_then(|()| convert::message_in(message).ok_or("no peer may send it"));
        let message = match converted {
            Ok(message) => message,
            Err(reason) => {
                tracing::warn!(%from, kind = kind.as_str_name(), reason, "dropped a malformed Raft message");
                return Ok(());
            }
        };
        let (raft, is_full) = (&self.node.raft, self.node.store().unapplied_bytes() > UNAPPLIED_BYTES_MAX);
        match message.msg_type {
            MessageType::MsgHeartbeat
                if message.term >= raft.term && message.commit > raft.raft_log.last_index() =>
            {
                let (member, last) = (self.shared.identity.member, raft.raft_log.last_index());
                return Err(FatalError::LogWentBack { member, commit: message.commit, last });
            }
            MessageType::MsgPropose if is_full => {}
            // The leader tries again, by when apply has made room. With nothing to apply, only an
            // append can commit or replace what fills the log.
            MessageType::MsgAppend if is_full && raft.raft_log.committed > self.node.store().applied() => {}
            // raft-rs would pass it on, and panic if it has been passed on before.
            MessageType::MsgTransferLeader if raft.state != StateRole::Leader => {}
            // A sole voter campaigns by itself, once its log is on disk.
            MessageType::MsgTimeoutNow if self.installing.is_some() || self.is_alone_without_leading() => {}
            MessageType::MsgReadIndex => self.step_read(message),
            _ => drop(self.node.step(message)),
        }
        // At once: Raft already has the snapshot's members, and no older change may follow them.
        self.installing = self.node.snap().map(|snapshot| snapshot.get_metadata().index).or(self.installing);
        Ok(())
    }

    fn screen(&self, message: &raftpb::Message) -> Result<(), &'static str> {
        use raftpb::MessageType::*;
        let require = |condition, reason| if condition { Ok(()) } else { Err(reason) };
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
            MsgApp => {
                let mut before = (message.index(), message.log_term());
                let in_order = message.entries.iter().all(|entry| {
                    let (index, term) = std::mem::replace(&mut before, (entry.index(), entry.term()));
                    entry.index() == index + 1 && (term.max(1)..=message.term()).contains(&entry.term())
                });
                // raft-rs takes the term of an entry that it lacks for 0.
                require(
                    in_order && (message.index() == 0) == (message.log_term() == 0),
                    "its entries are out of order",
                )
            }
            MsgAppResp if message.term() == raft.term && raft.state == StateRole::Leader => require(
                message.index() <= raft.raft_log.last_index(),
                "it answers for entries that were never sent",
            ),
            MsgSnap => {
                let metadata = message
                    .snapshot
                    .as_ref()
                    .and_then(|snapshot| snapshot.metadata.as_ref())
                    .ok_or("it has no snapshot")?;
                let members = metadata.conf_state.as_ref().ok_or("its snapshot has no members")?;
                let mut ids: Vec<_> = members.voters.iter().chain(&members.learners).collect();
                ids.sort_unstable();
                let distinct = ids.windows(2).all(|pair| pair[0] != pair[1]) && !ids.contains(&&0);
                let placed = (1..NUMBER_MAX).contains(&metadata.index())
                    && (1..=message.term()).contains(&metadata.term());
                require(!members.voters.is_empty() && distinct && placed, "its snapshot is impossible")
            }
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

    pub(super) fn step_read(&mut self, mut message: eraftpb::Message) {
        if self.node.raft.state == StateRole::Leader {
            // raft-rs would drop it, and the reader would wait out its timeout.
            if !self.node.raft.commit_to_current_term() {
                self.held_reads.extend((self.held_reads.len() < HELD_READS_MAX).then_some(message));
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

/// Takes off what [`RaftNode::step_read`] put on.
pub(super) fn untag_read(response: &mut eraftpb::Message) {
    if let Some(entry) = response.entries.first_mut() {
        entry.data = entry.data.slice(READ_TAG_BYTES.min(entry.data.len())..);
    }
}

fn is_applicable(entry: &raftpb::Entry) -> bool {
    let is_known = Payload::visit(entry, |payload| match payload {
        Payload::Request(request) => {
            request.header.is_some() && (request.store.is_some() || request.admin.is_some())
        }
        Payload::V2(request) => request.to_admin().is_ok(),
        Payload::Empty | Payload::MemberChange { .. } => true,
    });
    is_known.unwrap_or(false)
}
