//! Takes this member's own snapshots, and installs those from the leader.
//!
//! The backend does the work on the files, behind the batches that it already has. No entry is applied
//! between the start of an installation and its end.

use std::sync::Arc;
use std::time::Duration;

use retcd_formats::{LogIndex, Term, raftpb, v2store};
use retcd_mvcc::{CommittedDb, Store};

use super::{Applier, Wait};
use crate::inputs::{BackendInput, RaftInput};
use crate::machine::StateMachine;
use crate::{Cluster, FatalError, Outbox, SimpleTokens};

/// The last snapshot that was taken or installed.
pub(super) struct LastSnapshot {
    pub index: LogIndex,
    /// When that happened, or `None` if it was before this start.
    pub time: Option<Duration>,
    /// Whether the next is to be taken as soon as it can be.
    pub is_next_wanted: bool,
}

impl Applier {
    pub(super) fn snapshot_if_due(&mut self, now: Duration, out: &mut Outbox) {
        if self.last_snapshot.is_next_wanted || self.is_snapshot_due(now) {
            self.snapshot(now, out);
        }
    }

    fn is_snapshot_due(&self, now: Duration) -> bool {
        let LastSnapshot { index, time, .. } = self.last_snapshot;
        // A member that is sent a contested entry much later could decide it otherwise, so a snapshot takes
        // its place in the log.
        let follows_contested = self.machine.contested.last_index > index;
        let is_wanted =
            follows_contested || self.machine.index.entries_ahead_of(index) > self.settings.snapshot_entries;
        is_wanted && time.is_none_or(|time| now >= time + self.settings.snapshot_gap)
    }

    /// Has the backend save a snapshot of the current state, if an entry has been applied since the last one.
    pub(super) fn snapshot(&mut self, now: Duration, out: &mut Outbox) {
        // A snapshot says that the db has the entries up to it, and lets them leave the WAL. A db that is about
        // to be fetched will need some of them.
        if !self.is_serving() || self.attempt.is_some() {
            return;
        }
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
            self.last_snapshot =
                LastSnapshot { index: self.machine.index, time: Some(now), is_next_wanted: false };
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
        self.end_attempt();
        self.shared.condition.update(|status| status.db_generation += 1);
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
        let store = Store::load(base, self.settings.store_options())?;
        self.replace_machine(store, cluster, metadata.raft_term())?;
        self.wait = None;
        self.catch_up = None;
        self.shared.set_installing(false);
        self.last_snapshot = LastSnapshot { index, time: Some(now), ..self.last_snapshot };

        self.stage_batch(out);
        self.serve_from_new_db(out);
        out.raft.push(RaftInput::Applied { index: self.machine.index, changes: Vec::new() });
        tracing::info!(
            "current-applied-index" = self.machine.index.0,
            "incoming-leader-snapshot-index" = index.0,
            "incoming-leader-snapshot-term" = metadata.term(),
            "applied snapshot"
        );
        Ok(())
    }

    /// Goes on with a new state machine around `store`. It keeps what no db holds: the counters, the record of
    /// contested entries, and the history of the alarms if they are still the same.
    pub(super) fn replace_machine(
        &mut self,
        store: Store,
        cluster: Cluster,
        term: Term,
    ) -> Result<(), FatalError> {
        let published = self.shared.state();
        published.pins.retire(&published.view);
        let counters = self.machine.store.counters;
        let contested = self.machine.contested;
        let alarms = Arc::clone(&self.machine.alarms);
        // Entries that are applied again must not bring a revoked token back, so the machine gets the member's
        // tokens only once it serves.
        let tokens = SimpleTokens::new(self.settings.token_ttl);
        self.machine =
            StateMachine::around(store, cluster, term, tokens, &self.settings, self.seeds.u64(..))?;
        self.overlay_bytes = 0;
        self.only_follows = false;
        self.shared.condition.update(|status| status.unwritable = None);
        self.machine.store.counters = counters;
        self.machine.contested = contested;
        if self.machine.alarms.list(0) == alarms.list(0) {
            self.machine.alarms = alarms;
        }
        Ok(())
    }
}
