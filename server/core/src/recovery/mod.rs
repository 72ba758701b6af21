//! Turns the files of a data dir into a member that is ready to run.
//!
//! A [`RecoveryPlan`] first reads and checks the files without changing them, so a dir that is refused stays
//! as it was. [`RecoveryPlan::execute`] then clears away what a crash has left, applies the committed entries
//! that the db lacks, and builds the stages.

mod alarm_history;
mod bootstrap;
mod bump;
mod checksums;
mod cluster_entries;
mod damaged_db;
mod first_start;
mod forced;
mod plan;
mod reading;
mod replay;
mod resumed;
mod torn_tail;

use std::sync::Arc;

use retcd_formats::{EtcdVersion, LogIndex, Term, raftpb};
use retcd_mvcc::Committer;
use retcd_wal::{Log, Wal};

pub use self::bootstrap::{bootstrap, bootstrap_on_db, is_initialised};
pub use self::bump::Bump;
pub use self::cluster_entries::ClusterEntries;
use self::cluster_entries::{CHUNK_BYTES, for_each_chunk};
pub use self::forced::ForceAlone;
use self::forced::ForcedMember;
pub(crate) use self::plan::check_readable;
pub use self::plan::{DbSource, RecoveryPlan, StartFindings, check_received};
pub use self::reading::MemberContents;
pub use self::replay::Replay;
pub use self::resumed::ResumedMember;
pub use self::torn_tail::BeforeTornTail;
use crate::healing::FenceFile;
use crate::machine::{ApplyContext, ApplyOutcome, StateMachine};
use crate::raft::Restart;
use crate::{
    AppliedState, Applier, Backend, Cluster, DataDir, FatalError, Fence, FenceCause, Identity, PeerPrograms,
    RaftNode, RequestsStage, SharedState, SimpleTokens, StageSettings, WalWriter,
};

/// The parts of a member, ready for a [`Scheduler`](crate::Scheduler).
pub struct Stages {
    pub shared: Arc<SharedState>,
    pub(crate) requests: RequestsStage,
    pub(crate) raft: RaftNode,
    pub(crate) wal_writer: WalWriter,
    pub(crate) apply: Applier,
    pub(crate) backend: Backend,
}

/// Choices for one start.
#[derive(Clone, Debug, Default)]
pub struct StartOptions {
    /// The source of all that is random in the member.
    pub seed: u64,
    /// The time of day. Request ids count up from it, so that they differ from those of earlier starts.
    pub unix_millis: u64,
    /// The version to act as until the cluster has one. The default is the oldest version that fits the
    /// files.
    pub assumed_version: Option<EtcdVersion>,
    /// If set, every other member is removed, as `--force-new-cluster` asks.
    pub force_alone: Option<ForceAlone>,
    /// If set, the db is defragmented before the start if it has at least this many bytes free.
    pub defragment_free_bytes: Option<u64>,
}

/// A member's files and state, once they agree with each other.
struct RecoveredMember {
    identity: Identity,
    dir: DataDir,
    wal: Wal,
    hard_state: raftpb::HardState,
    snapshot_index: LogIndex,
    committer: Committer,
    machine: StateMachine,
    state: AppliedState,
    tokens: SimpleTokens,
    fence: Option<Fence>,
}

impl RecoveryPlan {
    /// Repairs what the plan found, and applies every entry that is known to be committed.
    pub fn execute(self, settings: &StageSettings, start: &StartOptions) -> Result<Stages, FatalError> {
        if self.findings.db == DbSource::Damaged {
            return self.execute_without_db(settings, start);
        }
        // A damaged db stays locked until the one that came with a snapshot has replaced it.
        let RecoveryPlan { findings, dir, scan, committer, damaged_db } = self;
        let StartFindings { identity, db, mut cluster, mut final_cluster, snapshot, log, .. } = findings;
        let mut hard_state = scan.hard_state();
        let mut seeds = fastrand::Rng::with_seed(start.seed);
        cluster.assumed = start.assumed_version.unwrap_or(cluster.assumed);
        final_cluster.assumed = cluster.assumed;

        let is_in_place = db == DbSource::InPlace;
        let acts_on_alarm_history = !cluster.effective_version().release(0).apply_rules().combines_alarms;
        let recalled_alarms = match &committer {
            Some(committer) if is_in_place && acts_on_alarm_history => {
                alarm_history::recall(&scan, committer.committed_db())
            }
            _ => None,
        };

        let mut wal = scan.resume(log, settings.wal_options())?;
        clean_snap_dir(&dir, wal.log().last_index())?;
        let installs_db = matches!(db, DbSource::Received(_));
        if installs_db {
            checksums::keep_if_bad(&dir, damaged_db.is_some(), snapshot.log_index())?;
        }
        let mut committer = open_db(&dir, db, committer, snapshot.log_index())?;
        let overrides_fence = !settings.heals || start.force_alone.is_some();
        let fence = checksums::standing_fence(&dir, installs_db || overrides_fence)?;
        let reader = &committer.committed_db().reader;
        if let Some(threshold) = start.defragment_free_bytes
            && reader.size_bytes() - reader.in_use_bytes() >= threshold
        {
            committer.defragment()??;
        }

        let base = committer.committed_db().clone();
        let tokens = SimpleTokens::new(settings.token_ttl);
        let term = wal.log().term(base.applied.index).unwrap_or_default();
        let mut machine = StateMachine::load(base, cluster, term, tokens.clone(), settings, seeds.u64(..))?;
        if let Some(alarms) = recalled_alarms {
            machine.alarms = Arc::new(alarms);
        }
        // A contested entry stays unapplied until the member knows what its peers run. A member that is about
        // to remove its peers need not wait for them.
        let no_peers = PeerPrograms::default();
        let peers = start.force_alone.is_some().then_some(&no_peers);
        replay(wal.log(), hard_state.commit_index(), peers, &mut machine, &mut committer)?;
        if let Some(force) = &start.force_alone {
            let id = identity.member;
            if ForceAlone::may_lose_writes(&final_cluster, id) {
                let cluster = Cluster::clone(&machine.cluster);
                drop(machine);
                let forced_member =
                    ForcedMember { id, cluster, committer: &committer, wal: &mut wal, hard_state };
                force.leave_snapshot(forced_member, &dir, settings)?;
                // The second recovery installs that snapshot, and needs the locks that these two hold.
                drop(wal);
                drop(committer);
                drop(damaged_db);
                return RecoveryPlan::new(&dir, settings)?
                    .execute(settings, &StartOptions { force_alone: None, ..*start });
            }
            ForceAlone::remove_learners(&final_cluster, id, &mut wal, &mut hard_state)?;
            replay(wal.log(), hard_state.commit_index(), peers, &mut machine, &mut committer)?;
        }
        // Tokens in the replayed entries would get a fresh life, however long ago they expired.
        tokens.revoke(|_| true);

        let state = machine.state();
        let snapshot_index = snapshot.log_index();
        let member = RecoveredMember {
            identity,
            dir,
            wal,
            hard_state,
            snapshot_index,
            committer,
            machine,
            state,
            tokens,
            fence,
        };
        member.into_stages(settings, start, &mut seeds)
    }

    fn execute_without_db(
        self,
        settings: &StageSettings,
        start: &StartOptions,
    ) -> Result<Stages, FatalError> {
        let RecoveryPlan { findings, dir, scan, damaged_db, .. } = self;
        let StartFindings { identity, mut cluster, snapshot, log, .. } = findings;
        let damaged_db = damaged_db.expect("the plan has found the db damaged");
        if start.force_alone.is_some() {
            return Err(damaged_db.fault.into());
        }
        let damage = damaged_db.fault.to_string();
        cluster.assumed = start.assumed_version.unwrap_or(cluster.assumed);
        let hard_state = scan.hard_state();
        let wal = scan.resume(log, settings.wal_options())?;
        clean_snap_dir(&dir, wal.log().last_index())?;

        let committer = damaged_db::placeholder_db()?;
        let tokens = SimpleTokens::new(settings.token_ttl);
        let last = hard_state.commit_index();
        let machine = damaged_db::follow_log(&committer, cluster, wal.log(), last, tokens.clone(), settings)?;
        // The empty store has applied nothing, and no read may take it for more.
        let state = AppliedState { applied: LogIndex::ZERO, applied_term: Term::ZERO, ..machine.state() };
        let standing_fence = FenceFile(&dir).read()?;
        let fence = standing_fence.or(Some(Fence { cause: FenceCause::Damage, detail: damage.clone() }));
        let snapshot_index = snapshot.log_index();
        let member = RecoveredMember {
            identity,
            dir,
            wal,
            hard_state,
            snapshot_index,
            committer,
            machine,
            state,
            tokens,
            fence,
        };
        let mut stages = member.into_stages(settings, start, &mut fastrand::Rng::with_seed(start.seed))?;
        stages.backend.hold_damaged_db(damaged_db.lock, damage);
        Ok(stages)
    }
}

impl RecoveredMember {
    fn into_stages(
        self,
        settings: &StageSettings,
        start: &StartOptions,
        seeds: &mut fastrand::Rng,
    ) -> Result<Stages, FatalError> {
        let restart = restart_of_raft(self.wal.log(), self.hard_state, &self.machine)?;
        let shared = Arc::new(SharedState::new(self.identity, self.state, self.tokens, start.unix_millis));
        let raft = RaftNode::new(restart, Arc::clone(&shared), settings, seeds.u64(..))?;
        let mut apply =
            Applier::new(self.machine, Arc::clone(&shared), settings, self.snapshot_index, seeds.u64(..));
        if let Some(fence) = self.fence {
            apply.begin_following(fence);
        }
        Ok(Stages {
            requests: RequestsStage::new(Arc::clone(&shared), settings),
            raft,
            wal_writer: WalWriter::new(self.wal, self.dir.snaps(), Arc::clone(&shared), settings),
            apply,
            backend: Backend::new(self.committer, self.dir, Arc::clone(&shared), settings),
            shared,
        })
    }
}

/// Removes what a crash has left unfinished in the snap dir, and makes the rest durable. `last_index` is the
/// end of the log.
fn clean_snap_dir(dir: &DataDir, last_index: LogIndex) -> Result<(), FatalError> {
    let snaps = dir.snaps();
    dir.disk().create_dir_all(snaps.path())?;
    snaps.remove_leftovers()?;
    // etcd would take a snapshot beyond the end of the log for a real one, once the log had grown past it.
    snaps.remove_after(last_index)?;
    // A killed process may have renamed files that a power cut would still undo.
    dir.disk().sync_dir(snaps.path())?;
    Ok(())
}

/// Opens the db that the plan has chosen. `in_place` is the db that was in the dir, whose lock is held until
/// its replacement is open.
fn open_db(
    dir: &DataDir,
    source: DbSource,
    in_place: Option<Committer>,
    snapshot_index: LogIndex,
) -> Result<Committer, FatalError> {
    let snaps = dir.snaps();
    let mut committer = match (source, in_place) {
        (DbSource::InPlace, Some(committer)) => {
            checksums::log_checksums(&committer, dir);
            return Ok(committer);
        }
        (DbSource::Received(_), _old_and_still_locked) => {
            snaps.install_db(snapshot_index)?;
            Committer::open(dir.disk().clone(), &snaps.db_path())?
        }
        _ => Committer::create(dir.disk().clone(), &snaps.db_path())?,
    };
    FenceFile(dir).remove()?;
    committer.keep_checksums_in(&dir.checksums_path());
    Ok(committer)
}

/// Collects what Raft restarts with, which includes every entry that the machine has not applied.
fn restart_of_raft(
    log: &Log,
    hard_state: raftpb::HardState,
    machine: &StateMachine,
) -> Result<Restart, FatalError> {
    let applied = machine.index;
    let mut unapplied = Vec::new();
    for_each_chunk(log, applied + 1..log.last_index() + 1, |mut entries| {
        unapplied.append(&mut entries);
        Ok(())
    })?;
    Ok(Restart {
        hard_state,
        conf_state: machine.cluster.membership.conf_state(),
        terms: term_starts(log, applied),
        applied,
        unapplied,
    })
}

/// Applies and commits the entries up to `last`, straight from the WAL. Without `peers`, it stops before the
/// first contested one.
fn replay(
    log: &Log,
    last: LogIndex,
    peers: Option<&PeerPrograms>,
    machine: &mut StateMachine,
    committer: &mut Committer,
) -> Result<(), FatalError> {
    let context = ApplyContext { peers, ..ApplyContext::default() };
    let mut awaits_peers = false;
    while machine.index < last && !awaits_peers {
        for entry in log.entries(machine.index + 1..last + 1, CHUNK_BYTES)? {
            awaits_peers = matches!(machine.apply(&entry, context)?, ApplyOutcome::AwaitsPeers);
            if awaits_peers {
                break;
            }
        }
        if machine.index < last && !awaits_peers {
            replay::commit(machine, committer)?;
        }
    }
    // Even with no entry to apply, loading may have left repairs to commit.
    replay::commit(machine, committer)
}

/// The index at which each term begins, from the entry just before the log up to `last`.
fn term_starts(log: &Log, last: LogIndex) -> Vec<(LogIndex, Term)> {
    let mut starts: Vec<(LogIndex, Term)> = Vec::new();
    for index in LogIndex::each_in(log.first_index() - 1..last + 1) {
        let Some(term) = log.term(index) else { continue };
        if starts.last().is_none_or(|&(_, before)| before != term) {
            starts.push((index, term));
        }
    }
    starts
}
