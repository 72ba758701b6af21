//! Applies log entries to a db outside a running member. It uses the same state machine as the apply stage,
//! but answers no requests and knows no peers.

use std::sync::Arc;

use retcd_disk::SimDisk;
use retcd_formats::raftpb;
use retcd_mvcc::{CommittedDb, Committer, DbReader, Edits, OfflineStore};

use crate::machine::{ApplyContext, StateMachine};
use crate::{Alarms, AuthStore, Cluster, Contested, FatalError, PeerPrograms, SimpleTokens, StageSettings};

/// The state machine by itself. What it applies stays in memory until it is committed or read.
pub struct Replay {
    base: Arc<CommittedDb>,
    machine: StateMachine,
}

impl Replay {
    /// `cluster` must be the cluster as of the db's last entry. The db's own rows may be stale.
    pub fn new(
        base: Arc<CommittedDb>,
        cluster: Cluster,
        settings: &StageSettings,
    ) -> Result<Replay, FatalError> {
        let term = base.applied.term.unwrap_or_default();
        let tokens = SimpleTokens::new(settings.token_ttl);
        let machine =
            StateMachine::load(Arc::clone(&base), cluster, term, tokens, settings, fastrand::u64(..))?;
        Ok(Replay { base, machine })
    }

    /// A db that has applied nothing, in memory.
    pub fn empty_db() -> Result<Arc<CommittedDb>, FatalError> {
        Ok(Committer::create(Arc::new(SimDisk::new()), "/db".as_ref())?.committed_db().clone())
    }

    /// Fails if a member could not load the db's members, users, roles or alarms.
    pub fn check_tables(reader: &DbReader) -> Result<(), FatalError> {
        Cluster::load(reader, retcd_formats::EtcdVersion::OLDEST)?;
        AuthStore::load(reader, &mut Edits::default())?;
        Alarms::load(reader)?;
        Ok(())
    }

    /// Applies `entry`, which must be the next. A contested entry is decided as in a cluster of only retcd
    /// members, which need not be how it went: see [`Replay::contested`].
    pub fn apply(&mut self, entry: &raftpb::Entry) -> Result<(), FatalError> {
        let context = ApplyContext { peers: Some(&PeerPrograms::default()), ..ApplyContext::default() };
        self.machine.apply(entry, context)?;
        Ok(())
    }

    /// The entries so far whose outcome depends on which release of etcd applies them.
    pub fn contested(&self) -> Contested {
        self.machine.contested
    }

    /// Writes what was applied to the db that it began on.
    pub fn commit(&mut self, committer: &mut Committer) -> Result<(), FatalError> {
        commit(&mut self.machine, committer)?;
        self.base = committer.committed_db().clone();
        Ok(())
    }

    /// Returns the resulting store, including what has not been committed, and the resulting cluster.
    pub fn finish(mut self) -> Result<(OfflineStore, Cluster), FatalError> {
        let offline_store = OfflineStore::new(self.base, Some(self.machine.seal()))?;
        Ok((offline_store, Arc::unwrap_or_clone(self.machine.cluster)))
    }
}

pub(super) fn commit(machine: &mut StateMachine, committer: &mut Committer) -> Result<(), FatalError> {
    committer.stage(machine.seal());
    committer.commit(0)?;
    machine.store.rebase(committer.committed_db().clone());
    Ok(())
}
