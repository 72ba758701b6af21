//! Keeps Raft's log in step with apply and with this member's snapshots.
//!
//! Applied entries leave memory once no live follower lacks them, or once they take too much of it. A
//! follower that needs them later gets them from the WAL, until a snapshot lets the log be compacted.

use raft::StateRole;
use retcd_formats::{LogIndex, MemberChange, raftpb};

use super::log_lines::StepCause;
use super::{Phase, RaftNode, convert};
use crate::inputs::WalWriterInput;
use crate::{FatalError, Outbox};

/// Entries that a follower lacks stay in memory up to this size. Older ones are read back from the WAL.
const RECENT_BYTES_MAX: usize = 32 << 20;

impl RaftNode {
    /// Takes note that apply has reached `index`, and gives Raft the changes of members that it has made.
    pub(super) fn applied(&mut self, index: LogIndex, changes: &[MemberChange]) -> Result<(), FatalError> {
        // Anything older than a snapshot is already part of its configuration.
        if self.installing.is_some_and(|snapshot| index < snapshot) {
            return Ok(());
        }
        self.installing = None;
        for change in changes {
            if *change == MemberChange::Remove(self.shared.identity.member) {
                // raft-rs would go on leading, and panic at the next commit. The server stops soon after.
                let term = self.node.raft.term;
                self.step_and_log(StepCause::Own, |raft| {
                    raft.node.raft.become_follower(term, raft::INVALID_ID)
                });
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

    /// Compacts the log behind a snapshot that the backend has saved, and has the WAL writer record it.
    pub(super) fn record_snapshot(&mut self, metadata: raftpb::SnapshotMetadata, out: &mut Outbox) {
        // etcd 3.7 restarts from the last record, which must not be older than the leader's snapshot.
        if self.installing.is_some() {
            return;
        }
        let index = metadata.log_index();
        // Contested entries are not kept for catching up, since a member that got one much later could
        // decide it otherwise.
        let last_contested = self.shared.state().contested.last_index.min(index);
        let last_dispensable = index.saturating_sub(self.settings.catch_up_entries).max(last_contested);
        let last_dropped = last_dispensable.min(self.slowest_live_follower());
        self.node.mut_store().compact(last_dropped);
        out.wal_writer.push(WalWriterInput::Snapshot {
            record: self.snapshot_record(metadata),
            hard_state: self.durable_hard_state(),
        });
    }

    /// Sends entries that were read back from the WAL to the followers that wait for them.
    pub(super) fn send_fetched(&mut self, first: LogIndex, entries: Vec<raftpb::Entry>) {
        let raft = &mut self.node.raft;
        let found = !entries.is_empty();
        raft.mut_store().finish_fetch(first, entries.into_iter().map(convert::entry_in).collect());
        if found && raft.state == StateRole::Leader {
            let waiting = raft.prs().iter().filter(|(_, progress)| progress.next_idx == first.0);
            let mut followers: Vec<_> = waiting.map(|(&id, _)| id).collect();
            followers.sort_unstable();
            for follower in followers {
                raft.send_append(follower);
            }
        }
        raft.mut_store().fetched = Vec::new();
    }

    /// The last entry that every follower which is answering has, or will have from a snapshot on its way.
    /// It is [`LogIndex::MAX`] if there is no such follower, or if this member does not lead.
    fn slowest_live_follower(&self) -> LogIndex {
        let raft = &self.node.raft;
        if raft.state != StateRole::Leader {
            return LogIndex::MAX;
        }
        let followers = raft.prs().iter().filter(|(id, _)| **id != raft.id).map(|(_, progress)| progress);
        let live = followers.filter(|progress| progress.state != raft::ProgressState::Probe);
        let slowest = live.map(|progress| progress.matched.max(progress.pending_snapshot)).min();
        slowest.map_or(LogIndex::MAX, LogIndex)
    }
}
