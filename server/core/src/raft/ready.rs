//! Turning what raft-rs has ready into effects, without ever waiting for the disk.

use std::collections::BTreeMap;

use raft::StateRole;
use raft::eraftpb::{self, MessageType};
use retcd_formats::{LogIndex, MemberId, raftpb, walpb};

use super::convert::IndexAndTerm;
use super::{RaftNode, convert, inbound};
use crate::requests::RequestsInput;
use crate::wal_writer::WalWrite;
use crate::{ApplyInput, Notice, Outbox, WalWriterInput};

/// What must wait until a write is durable.
pub(super) struct Unsynced {
    number: u64,
    /// Whether it holds a new term or vote.
    has_promise: bool,
    messages: Vec<eraftpb::Message>,
    snapshot: Option<raftpb::Snapshot>,
}

impl RaftNode {
    pub(super) fn flush(&mut self, out: &mut Outbox) {
        self.announce_role(out);
        while self.node.has_ready() {
            let mut ready = self.node.ready();
            self.post_status();
            let rules = self.shared.state().cluster.effective_version();
            for read in ready.take_read_states() {
                if let Some(id) = read.request_ctx.last_chunk() {
                    out.requests.push(RequestsInput::ReadIndex {
                        id: u64::from_be_bytes(*id),
                        index: LogIndex(read.index),
                    });
                }
            }
            let committed: Vec<_> = ready
                .take_committed_entries()
                .into_iter()
                .map(|entry| convert::entry_out(entry, rules.dialect()))
                .collect();
            out.apply.extend((!committed.is_empty()).then_some(ApplyInput::Entries(committed)));

            let snapshot = (!ready.snapshot().is_empty()).then(|| convert::snapshot_out(ready.snapshot()));
            if snapshot.is_some() {
                let metadata = ready.snapshot().get_metadata();
                self.node.mut_store().restart_at(metadata.log_index(), metadata.raft_term());
            }
            self.node.mut_store().append(ready.entries());
            if ready.must_sync() {
                // A commit index that moved alone is not worth a write. It goes with the next one.
                let current = convert::hard_state_out(&self.node.raft.hard_state());
                let written = std::mem::replace(&mut self.written, current);
                let with_record = |snapshot: raftpb::Snapshot| {
                    let record = self.snapshot_record(snapshot.metadata.clone().unwrap_or_default());
                    Box::new((snapshot, record))
                };
                let entries = ready.take_entries().into_iter();
                let entries = Vec::from_iter(entries.map(|entry| convert::entry_out(entry, rules.dialect())));
                if self.node.raft.state == StateRole::Leader {
                    self.shared.revocations.note(&entries, self.shared.state().applied);
                }
                out.wal_writer.push(WalWriterInput::Write(WalWrite {
                    number: ready.number(),
                    snapshot: snapshot.clone().map(with_record),
                    entries,
                    hard_state: (current != written).then_some(current),
                }));
                let has_promise = (current.term, current.vote) != (written.term, written.vote);
                self.unsynced.push_back(Unsynced {
                    number: ready.number(),
                    has_promise,
                    messages: Vec::new(),
                    snapshot,
                });
            }
            self.dispatch(ready.take_messages(), ready.take_persisted_messages(), out);
            let number = ready.number();
            self.node.advance_append_async(ready);
            if self.unsynced.is_empty() {
                self.node.on_persist_ready(number);
            }
        }
        out.wal_writer.extend(self.node.mut_store().take_wanted().into_iter().map(WalWriterInput::Fetch));
    }

    pub(super) fn persisted(&mut self, number: u64, out: &mut Outbox) {
        self.node.on_persist_ready(number);
        self.stalled_ticks = 0;
        while let Some(synced) = self.unsynced.pop_front_if(|write| write.number <= number) {
            if let Some(snapshot) = synced.snapshot {
                let index = snapshot.metadata.as_ref().map(raftpb::SnapshotMetadata::index);
                tracing::info!("snapshot-index" = index, "applied incoming Raft snapshot");
                out.apply.push(ApplyInput::Install(snapshot));
            }
            synced.messages.into_iter().for_each(|message| send(message, out));
        }
    }

    pub(super) fn snapshot_record(&self, metadata: raftpb::SnapshotMetadata) -> walpb::Snapshot {
        let conf_state = metadata
            .conf_state
            .filter(|_| self.shared.state().cluster.effective_version().stores_raft_state());
        walpb::Snapshot { index: metadata.index, term: metadata.term, conf_state }
    }

    /// A leader sends while it syncs, and a follower answers afterwards.
    fn dispatch(
        &mut self,
        at_once: Vec<eraftpb::Message>,
        once_durable: Vec<eraftpb::Message>,
        out: &mut Outbox,
    ) {
        // A sole voter leads before its term is on disk, and could lead that term again after a crash.
        let term_is_durable = !self.unsynced.iter().any(|write| write.has_promise);
        let messages = at_once
            .into_iter()
            .map(|message| (message, true))
            .chain(once_durable.into_iter().map(|message| (message, false)));
        for (message, from_leader) in messages {
            // These say nothing of the log, so a slow disk need not make this member look dead.
            let is_logless = matches!(
                message.msg_type,
                MessageType::MsgHeartbeatResponse | MessageType::MsgPropose | MessageType::MsgReadIndex
            );
            match self.unsynced.back_mut() {
                Some(write) if !(term_is_durable && (from_leader || is_logless)) => {
                    write.messages.push(message)
                }
                _ => send(message, out),
            }
        }
    }

    fn announce_role(&mut self, out: &mut Outbox) {
        self.post_status();
        let raft = &self.node.raft;
        let (leader, leading_term) =
            (raft.leader_id, (raft.state == StateRole::Leader).then_some(self.term()));
        if leading_term != self.announced.1 {
            out.apply.push(ApplyInput::Leading(leading_term));
        }
        if (leader, leading_term) != self.announced {
            out.notices.push(Notice::LeaderChanged((leader != 0).then_some(MemberId(leader))));
            if leader != 0 {
                out.requests.push(RequestsInput::LeaderElected);
            }
        }
        self.announced = (leader, leading_term);
    }

    pub(super) fn post_follower_lags(&self) {
        let raft = &self.node.raft;
        let mut lags = BTreeMap::new();
        if raft.state == StateRole::Leader {
            for (id, progress) in raft.prs().iter().filter(|(id, _)| **id != raft.id) {
                lags.insert(MemberId(*id), raft.raft_log.committed.saturating_sub(progress.matched));
            }
        }
        self.shared.post_follower_lags(lags);
    }

    pub(super) fn post_status(&self) {
        let raft = &self.node.raft;
        let is_sole_leader =
            raft.state == StateRole::Leader && raft.prs().is_singleton() && raft.commit_to_current_term();
        self.shared.post_raft(self.term(), raft.leader_id, LogIndex(raft.raft_log.committed), is_sole_leader);
    }
}

fn send(mut message: eraftpb::Message, out: &mut Outbox) {
    let kind = message.msg_type;
    if kind == MessageType::MsgReadIndexResp {
        inbound::untag_read(&mut message);
    }
    match convert::message_out(message) {
        Some(message) if kind == MessageType::MsgSnapshot => {
            out.apply.push(ApplyInput::SendSnapshot(Box::new(message)))
        }
        message => out.peers.extend(message),
    }
}
