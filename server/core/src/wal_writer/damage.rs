//! Makes damaged files of the log unneeded while the member runs, since a start would refuse them.
//!
//! The running member has in memory or in its db all that such a file held, so a snapshot can take its place:
//!
//! 1. If the segment in use is damaged, the next is begun. Its head repeats the hard state.
//! 2. Apply is asked for a snapshot, until one has been recorded beyond the damage.
//! 3. The segments up to the damaged one are removed, oldest first. A damaged `.snap` file is left to the
//!    usual purge, since a start reads only the newest.
//!
//! Nothing is removed before the snapshot is durable. So a crash at any point loses nothing that the damage
//! had not already taken. What is known of damage is kept only in memory, because the next start reads all
//! files.

use std::path::Path;
use std::time::Duration;

use retcd_formats::LogIndex;
use retcd_formats::etcdserverpb::AlarmRequest;
use retcd_formats::etcdserverpb::alarm_request::AlarmAction;
use retcd_formats::logpb::logged_request::StoreRequest;
use retcd_snap::SnapName;
use retcd_wal::{SegmentDamage, SegmentName};

use super::WalWriter;
use crate::inputs::{ApplyInput, RaftInput};
use crate::{FatalError, LoggedChange, Outbox, Proposal};

/// How many entries are proposed at once. One is enough, unless a new leader has cut off the end of the log.
const PROPOSALS_MAX: u64 = 1000;

impl WalWriter {
    /// Takes note of a damaged segment or `.snap` file, unless no start would read it.
    pub(super) fn note_damaged_file(&mut self, path: &Path, now: Duration) -> Result<(), FatalError> {
        if let Some(segment) = SegmentName::of_path(path) {
            return self.note_damaged_segment(segment, now);
        }
        if self.snap_file().as_deref() == Some(path) {
            self.is_snap_file_damaged = true;
            self.next_damage_step = Some(now);
        }
        Ok(())
    }

    /// Takes note of damage in the entries before `fetch_end` that a follower needs. Raft is made to forget
    /// them at once, so it sends that follower a snapshot and does not ask again.
    pub(super) fn give_up_fetch(
        &mut self,
        fetch_end: LogIndex,
        damage: &SegmentDamage,
        now: Duration,
        out: &mut Outbox,
    ) -> Result<(), FatalError> {
        tracing::error!(
            segment = %damage.segment,
            problem = %damage.what,
            "found damage in the log while reading entries for a follower, which gets a snapshot instead; \
             the member is making the segment unneeded. Check the disk"
        );
        // Raft has the entries from `fetch_end` on in memory, where they still serve the other followers.
        let first = self.wal.log().first_index_after(damage.segment).min(fetch_end);
        out.raft.push(RaftInput::Purged { first });
        self.note_damaged_segment(damage.segment, now)
    }

    /// Takes note of a snapshot whose record has become durable.
    pub(super) fn note_snapshot(&mut self, snapshot: SnapName, now: Duration) {
        self.last_snapshot = snapshot;
        self.lacks_snap_file = false;
        self.is_snap_file_damaged = false;
        if self.next_damage_step.is_some() {
            self.next_damage_step = Some(now);
        }
    }

    /// If a step is due, removes what the last snapshot allows, and asks for what is still missing.
    pub(super) fn step_damage(
        &mut self,
        now: Duration,
        closing: bool,
        out: &mut Outbox,
    ) -> Result<(), FatalError> {
        let is_due = self.next_damage_step.is_some_and(|due| due <= now || closing);
        if !is_due {
            return Ok(());
        }
        self.next_damage_step = None;
        self.remove_damaged_segments(out)?;
        let Some(needed) = self.snapshot_needed() else {
            tracing::info!(
                "snapshot-index" = self.last_snapshot.index.0,
                "a snapshot has replaced the damaged part of the log"
            );
            return Ok(());
        };
        if closing {
            tracing::error!(
                "stopping before a snapshot has replaced the damaged part of the log, so the next start may \
                 be refused; run `retcdutl check` on the data dir"
            );
            return Ok(());
        }
        if needed > self.last_snapshot.index {
            self.propose_entries_up_to(needed, out);
            out.apply.push(ApplyInput::TakeSnapshot);
        }
        // A proposal can be lost, and another process can hold the lock of a segment.
        self.next_damage_step = Some(now + 2 * self.settings.election_timeout());
        Ok(())
    }

    fn note_damaged_segment(&mut self, segment: SegmentName, now: Duration) -> Result<(), FatalError> {
        if self.wal.mark_damaged(segment)? {
            self.next_damage_step = Some(now);
        }
        Ok(())
    }

    fn remove_damaged_segments(&mut self, out: &mut Outbox) -> Result<(), FatalError> {
        let removed = self.wal.remove_damaged(self.last_snapshot.index)?;
        for path in &removed {
            tracing::info!(path = %path.display(), "purged");
        }
        if !removed.is_empty() {
            out.raft.push(RaftInput::Purged { first: self.wal.log().first_index() });
        }
        Ok(())
    }

    /// The index that a snapshot must reach to replace all damaged files, or `None` if there are none.
    fn snapshot_needed(&self) -> Option<LogIndex> {
        let for_snap_file = self.is_snap_file_damaged.then_some(self.last_snapshot.index + 1);
        self.wal.snapshot_needed().max(for_snap_file)
    }

    /// Proposes entries that change nothing, so that even an idle cluster's log reaches `index`.
    ///
    /// Each lists the alarms, which every release of etcd logs too, and applies under any alarm and for any
    /// caller. An empty entry would make an etcd leader renew all leases, and the member's attributes would
    /// tell its peers that it has restarted.
    fn propose_entries_up_to(&self, index: LogIndex, out: &mut Outbox) {
        let count = index.entries_ahead_of(self.wal.log().last_index()).min(PROPOSALS_MAX);
        if count == 0 || self.shared.leader().is_none() {
            return;
        }
        let request = AlarmRequest { action: AlarmAction::Get as i32, ..AlarmRequest::default() };
        let change = LoggedChange::Store(StoreRequest::Alarm(request));
        let proposals = (0..count).map(|_| Proposal::of_root(&self.shared, change.clone()));
        out.raft.push(RaftInput::Propose(proposals.collect()));
    }
}
