//! Takes this member's own snapshots, and installs those from the leader.
//!
//! The backend does the work on the files, behind the batches that it already has. No entry is applied
//! between the start of an installation and its end.

use std::sync::Arc;
use std::time::Duration;

use retcd_formats::{LogIndex, Term, raftpb, v2store};
use retcd_mvcc::CommittedDb;

use super::{Applier, Wait, announce_state};
use crate::inputs::{BackendInput, RaftInput};
use crate::machine::StateMachine;
use crate::{Cluster, FatalError, Outbox};

/// The last snapshot that was taken or installed.
pub(super) struct LastSnapshot {
    pub index: LogIndex,
    /// When that happened, or `None` if it was before this start.
    pub time: Option<Duration>,
}

impl Applier {
    pub(super) fn is_snapshot_due(&self, now: Duration) -> bool {
        let LastSnapshot { index, time } = self.last_snapshot;
        // A member that is sent a contested entry much later could decide it otherwise, so a snapshot takes
        // its place in the log.
        let follows_contested = self.machine.contested.last_index > index;
        let is_wanted = follows_contested || self.machine.index - index > self.settings.snapshot_entries;
        is_wanted && time.is_none_or(|time| now >= time + self.settings.snapshot_gap)
    }

    /// Has the backend save a snapshot of the current state, if an entry has been applied since the last one.
    pub(super) fn snapshot(&mut self, now: Duration, out: &mut Outbox) {
        // A joiner that has not yet reached a voter in the log has nothing that Raft could restart from.
        if self.machine.index > self.last_snapshot.index
            && !self.machine.cluster.membership.members.is_empty()
        {
            tracing::info!(
                "local-member-id" = %self.shared.identity.member,
                "local-member-applied-index" = self.machine.index.0,
                "local-member-snapshot-index" = self.last_snapshot.index.0,
                "local-member-snapshot-count" = self.settings.snapshot_entries,
                "triggering snapshot"
            );
            self.last_snapshot = LastSnapshot { index: self.machine.index, time: Some(now) };
            out.backend.push(BackendInput::SaveSnapshot(self.machine.snapshot()));
        }
    }

    /// Has the backend put the db of a snapshot in place, and waits for that.
    pub(super) fn begin_install(&mut self, snapshot: raftpb::Snapshot, out: &mut Outbox) {
        let incoming = snapshot.metadata.clone().unwrap_or_default();
        tracing::info!(
            "current-snapshot-index" = self.last_snapshot.index.0,
            "current-applied-index" = self.machine.index.0,
            "incoming-leader-snapshot-index" = incoming.index(),
            "incoming-leader-snapshot-term" = incoming.term(),
            "applying snapshot"
        );
        self.wait = Some(Wait::Install);
        self.shared.set_installing(true);
        out.backend.push(BackendInput::Install(snapshot));
    }

    /// Goes on from the db that the backend has put in place, and exposes its state.
    pub(super) fn finish_install(
        &mut self,
        base: Arc<CommittedDb>,
        snapshot: &raftpb::Snapshot,
        now: Duration,
        out: &mut Outbox,
    ) -> Result<(), FatalError> {
        let metadata = snapshot.metadata.clone().unwrap_or_default();
        let index = metadata.log_index();
        let v2 = v2store::parse(snapshot.data()).map_err(|cause| FatalError::BadSnapshot { index, cause })?;
        let stored = Cluster::load(&base.reader, self.machine.cluster.assumed)?;
        let cluster = stored.corrected_by(Some(v2), metadata.conf_state.as_ref())?;
        let auth_revision = self.machine.auth.revision();
        self.replace_machine(base, cluster, metadata.raft_term())?;
        self.wait = None;
        self.shared.set_installing(false);
        self.overlay_bytes = 0;
        self.last_snapshot = LastSnapshot { index, time: Some(now) };
        // Any of the entries that the snapshot replaces may have revoked a token: a user may even have been
        // deleted and added again. Each such entry raises the auth revision. Clients just log in again.
        if self.machine.auth.revision() != auth_revision {
            self.shared.tokens.revoke(|_| true);
        }

        self.stage_batch(out);
        let state = self.machine.state();
        self.shared.watches.jump(Arc::clone(&state.view), || self.shared.publish(state));
        announce_state(out);
        out.raft.push(RaftInput::Applied { index: self.machine.index, changes: Vec::new() });
        tracing::info!(
            "current-applied-index" = self.machine.index.0,
            "incoming-leader-snapshot-index" = index.0,
            "incoming-leader-snapshot-term" = metadata.term(),
            "applied snapshot"
        );
        Ok(())
    }

    /// Loads a new state machine from `base`. It keeps what no db holds: the counters, the record of
    /// contested entries, and the history of the alarms if they are still the same.
    fn replace_machine(
        &mut self,
        base: Arc<CommittedDb>,
        cluster: Cluster,
        term: Term,
    ) -> Result<(), FatalError> {
        let counters = self.machine.store.counters;
        self.machine.store.pins().retire(self.machine.store.view());
        let contested = self.machine.contested;
        let alarms = Arc::clone(&self.machine.alarms);
        self.machine = StateMachine::load(
            base,
            cluster,
            term,
            self.shared.tokens.clone(),
            &self.settings,
            self.seeds.u64(..),
        )?;
        self.machine.store.counters = counters;
        self.machine.contested = contested;
        if self.machine.alarms.list(0) == alarms.list(0) {
            self.machine.alarms = alarms;
        }
        Ok(())
    }
}
