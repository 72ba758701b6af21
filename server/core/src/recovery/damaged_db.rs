//! Starts a member whose db is damaged, so that it can vote and be healed.
//!
//! The keys on a bad page are not known, so no part of such a db can be served. The member starts fenced, on an
//! empty store in memory, and takes its cluster from the last snapshot and the log. That helps only if it has
//! other voters. Any other member is refused, with the damage as the cause.

use std::sync::Arc;

use retcd_disk::{Access, File, Lock, SimDisk};
use retcd_formats::{LogIndex, Term};
use retcd_mvcc::{Committer, StoreFault};
use retcd_wal::{Log, Scan};

use super::StartFindings;
use super::cluster_entries::CHUNK_BYTES;
use crate::machine::{ApplyContext, ApplyOutcome, StateMachine};
use crate::{Cluster, DataDir, FatalError, SimpleTokens, StageSettings};

/// A db that cannot be opened.
pub(super) struct DamagedDbFile {
    pub fault: StoreFault,
    /// The db's lock, which keeps etcd and the offline tools away as an open db would.
    pub lock: Box<dyn File>,
}

impl DamagedDbFile {
    pub fn lock(dir: &DataDir, fault: StoreFault) -> Result<DamagedDbFile, FatalError> {
        let lock = dir.disk().open(&dir.snaps().db_path(), Access::Write)?;
        lock.try_lock(Lock::Exclusive)?;
        Ok(DamagedDbFile { fault, lock })
    }
}

/// What a start without the db would find, if there is any point in one.
pub(super) fn findings_without_db(
    dir: &DataDir,
    scan: &Scan,
    settings: &StageSettings,
) -> Option<StartFindings> {
    // A member with no hard state has either never run, or has lost its log too.
    if !settings.heals || scan.hard_state().raft_term() == Term::ZERO {
        return None;
    }
    let findings = StartFindings::without_db(dir, scan, settings).ok()?;
    let mut voters = findings.final_cluster.membership.voters.iter();
    voters.any(|id| *id != findings.identity.member).then_some(findings)
}

/// An empty db in memory, which stands in for the damaged one.
pub(super) fn placeholder_db() -> Result<Committer, FatalError> {
    Ok(Committer::create(Arc::new(SimDisk::new()), "/db".as_ref())?)
}

/// A state machine that has followed the log up to `last`, or up to a contested change of members. `cluster` is
/// that of the snapshot at which `log` begins.
pub(super) fn follow_log(
    placeholder: &Committer,
    cluster: Cluster,
    log: &Log,
    last: LogIndex,
    tokens: SimpleTokens,
    settings: &StageSettings,
) -> Result<StateMachine, FatalError> {
    let snapshot_index = log.first_index() - 1;
    let term = log.term(snapshot_index).unwrap_or_default();
    let mut machine =
        StateMachine::load(Arc::clone(placeholder.committed_db()), cluster, term, tokens, settings, 0)?;
    machine.index = snapshot_index;
    let context = ApplyContext { only_follows: true, ..ApplyContext::default() };
    while machine.index < last {
        for entry in log.entries(machine.index + 1..last + 1, CHUNK_BYTES)? {
            if matches!(machine.apply(&entry, context)?, ApplyOutcome::AwaitsPeers) {
                return Ok(machine);
            }
        }
    }
    Ok(machine)
}
