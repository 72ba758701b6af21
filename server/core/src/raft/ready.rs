//! Turns what raft-rs has ready into effects, without ever waiting for the disk.
//!
//! Safety rests on the order here. A message that vouches for this member's log, term or vote is held until
//! the write before it is durable, and so is the installation of a snapshot. In the hard states that go to
//! the WAL writer, neither the term nor the commit index ever falls. Committed entries go to apply in order.

use raft::eraftpb::{self, MessageType};
use raft::{Ready, StateRole};
use retcd_formats::{Dialect, LogIndex, raftpb, walpb};

use super::convert::IndexAndTerm;
use super::{RaftNode, convert, inbound};
use crate::Outbox;
use crate::inputs::{ApplyInput, RequestsInput, WalWrite, WalWriterInput};

/// A write that the WAL writer has been given, and what must wait until it is durable.
pub(super) struct UnsyncedWrite {
    number: u64,
    /// Whether the write holds a new term or vote.
    has_promise: bool,
    messages: Vec<eraftpb::Message>,
    snapshot: Option<raftpb::Snapshot>,
}

impl RaftNode {
    /// Passes on all that raft-rs has decided since the last call.
    pub(super) fn flush(&mut self, out: &mut Outbox) {
        self.announce_role(out);
        while self.node.has_ready() {
            let ready = self.node.ready();
            self.handle_ready(ready, out);
        }
        for range in self.node.mut_store().take_wanted() {
            out.wal_writer.push(WalWriterInput::Fetch(range));
        }
    }

    /// Releases what has waited for the writes up to `number`, which are now durable.
    pub(super) fn persisted(&mut self, number: u64, out: &mut Outbox) {
        assert!(
            self.unsynced.front().is_some_and(|oldest| oldest.number <= number),
            "syncs are reported in order, each once"
        );
        self.node.on_persist_ready(number);
        self.stalled_ticks = 0;
        while let Some(synced) = self.unsynced.pop_front_if(|write| write.number <= number) {
            if let Some(snapshot) = synced.snapshot {
                let index = snapshot.metadata.as_ref().map(raftpb::SnapshotMetadata::index);
                // The wording is etcd's. The apply stage has yet to install the snapshot.
                tracing::info!("snapshot-index" = index, "applied incoming Raft snapshot");
                out.apply.push(ApplyInput::Install(snapshot));
            }
            for message in synced.messages {
                send(message, out);
            }
        }
    }

    /// The last hard state written, with its commit index raised to the applied index. The applied entries
    /// are on disk already, whereas Raft's current commit index may name entries that the WAL writer has not
    /// been given yet.
    pub(super) fn durable_hard_state(&mut self) -> raftpb::HardState {
        self.written.commit = self.written.commit.max(Some(self.node.store().applied().0));
        self.written
    }

    /// The record of a snapshot for the WAL. It has the members only if the cluster's version stores them.
    pub(super) fn snapshot_record(&self, metadata: raftpb::SnapshotMetadata) -> walpb::Snapshot {
        let stores_raft_state = self.shared.state().cluster.effective_version().stores_raft_state();
        let conf_state = if stores_raft_state { metadata.conf_state } else { None };
        walpb::Snapshot { index: metadata.index, term: metadata.term, conf_state }
    }

    fn handle_ready(&mut self, mut ready: Ready, out: &mut Outbox) {
        self.set_shared_status();
        let dialect = self.shared.state().cluster.effective_version().dialect();
        for read in ready.take_read_states() {
            // The id of the round is at the end, behind any tag that this member has added as the leader.
            if let Some(id) = read.request_ctx.last_chunk() {
                let id = u64::from_be_bytes(*id);
                out.requests.push(RequestsInput::ReadIndex { id, index: LogIndex(read.index) });
            }
        }
        self.hand_to_apply(ready.take_committed_entries(), dialect, out);

        let mut snapshot = None;
        if !ready.snapshot().is_empty() {
            snapshot = Some(convert::snapshot_out(ready.snapshot()));
            let metadata = ready.snapshot().get_metadata();
            self.node.mut_store().restart_at(metadata.log_index(), metadata.raft_term());
            self.handed_to_apply = metadata.log_index();
        }
        self.node.mut_store().append(ready.entries());
        // A commit index that has moved alone is not worth a write. It goes with the next one.
        if ready.must_sync() {
            let entries = entries_out(ready.take_entries(), dialect);
            self.begin_write(ready.number(), snapshot, entries, out);
        }
        self.dispatch(ready.take_messages(), ready.take_persisted_messages(), out);

        let number = ready.number();
        self.node.advance_append_async(ready);
        // If this Ready wrote nothing, and no earlier write is outstanding, there is no sync to wait for.
        // Otherwise `persisted` tells raft-rs of each write once it is durable.
        if self.unsynced.is_empty() {
            self.node.on_persist_ready(number);
        }
    }

    fn hand_to_apply(&mut self, committed: Vec<eraftpb::Entry>, dialect: Dialect, out: &mut Outbox) {
        if committed.is_empty() {
            return;
        }
        for entry in &committed {
            assert_eq!(
                entry.log_index(),
                self.handed_to_apply.next(),
                "committed entries go to apply in order"
            );
            self.handed_to_apply = entry.log_index();
        }
        out.apply.push(ApplyInput::Entries(entries_out(committed, dialect)));
    }

    /// Gives the WAL writer a snapshot, entries, and the hard state if that has changed.
    fn begin_write(
        &mut self,
        number: u64,
        snapshot: Option<raftpb::Snapshot>,
        entries: Vec<raftpb::Entry>,
        out: &mut Outbox,
    ) {
        let current = convert::hard_state_out(&self.node.raft.hard_state());
        let previous = std::mem::replace(&mut self.written, current);
        assert!(current.raft_term() >= previous.raft_term(), "the stored term never falls");
        assert!(current.commit_index() >= previous.commit_index(), "the stored commit index never falls");
        if self.node.raft.state == StateRole::Leader {
            self.shared.revocations.note(&entries, self.shared.state().applied);
        }
        let snapshot_with_record = snapshot.clone().map(|snapshot| {
            let record = self.snapshot_record(snapshot.metadata.clone().unwrap_or_default());
            Box::new((snapshot, record))
        });
        out.wal_writer.push(WalWriterInput::Write(WalWrite {
            number,
            snapshot: snapshot_with_record,
            entries,
            hard_state: (current != previous).then_some(current),
        }));
        let has_promise = current.term != previous.term || current.vote != previous.vote;
        self.unsynced.push_back(UnsyncedWrite { number, has_promise, messages: Vec::new(), snapshot });
    }

    /// Sends each message, or holds it until the last write is durable. A leader sends while it syncs, and
    /// any other member answers only afterwards.
    fn dispatch(
        &mut self,
        of_leader: Vec<eraftpb::Message>,
        of_non_leader: Vec<eraftpb::Message>,
        out: &mut Outbox,
    ) {
        // A sole voter leads before its term is on disk, and could lead that term again after a crash. So
        // nothing at all is sent while a term or a vote is unsynced.
        let term_is_durable = !self.unsynced.iter().any(|write| write.has_promise);
        for message in of_leader {
            if term_is_durable {
                send(message, out);
            } else {
                self.send_once_durable(message, out);
            }
        }
        for message in of_non_leader {
            // These messages say nothing of the log, so a slow disk need not make this member look dead.
            let is_logless = matches!(
                message.msg_type,
                MessageType::MsgHeartbeatResponse | MessageType::MsgPropose | MessageType::MsgReadIndex
            );
            if term_is_durable && is_logless {
                send(message, out);
            } else {
                self.send_once_durable(message, out);
            }
        }
    }

    fn send_once_durable(&mut self, message: eraftpb::Message, out: &mut Outbox) {
        match self.unsynced.back_mut() {
            Some(last_write) => last_write.messages.push(message),
            None => send(message, out),
        }
    }
}

fn entries_out(entries: Vec<eraftpb::Entry>, dialect: Dialect) -> Vec<raftpb::Entry> {
    entries.into_iter().map(|entry| convert::entry_out(entry, dialect)).collect()
}

/// Sends a message to its peer. A snapshot goes by way of apply, which fills it in.
fn send(mut message: eraftpb::Message, out: &mut Outbox) {
    let kind = message.msg_type;
    if kind == MessageType::MsgReadIndexResp {
        inbound::untag_read(&mut message);
    }
    let Some(message) = convert::message_out(message) else { return };
    if kind == MessageType::MsgSnapshot {
        out.apply.push(ApplyInput::SendSnapshot(Box::new(message)));
    } else {
        out.peers.push(message);
    }
}
