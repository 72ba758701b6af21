//! From files to a member that is ready to run: a read-only [`Plan`], then its execution.

mod found;
mod plan;
mod reading;
mod replay;
mod resumed;
mod survey;
mod torn_tail;

use std::sync::Arc;
use std::time::Duration;

use prost::Message;
use retcd_formats::raftpb::{self, EntryType};
use retcd_formats::{EtcdVersion, Member, MemberChange, MemberId};
use retcd_mvcc::Committer;
use retcd_wal::{Log, Wal};

pub use self::found::{found, found_on_db, is_initialised};
pub use self::plan::{DbSource, Findings, Plan, check_received};
pub use self::reading::Reading;
pub use self::replay::Replay;
pub use self::resumed::Resumed;
pub use self::survey::Survey;
use self::survey::for_each_chunk;
pub use self::torn_tail::{BeforeTear, ProofOfSync};
use crate::consensus::Restart;
use crate::machine::{Audience, Machine};
use crate::{Applier, Board, Cluster, Consensus, Halt, Journal, Settings, SimpleTokens, Storage};

/// The parts of a member, for a driver to run.
pub struct Stages {
    pub board: Arc<Board>,
    pub raft: Consensus,
    pub journal: Journal,
    pub apply: Applier,
    pub storage: Storage,
}

/// Choices for one start.
#[derive(Clone, Debug, Default)]
pub struct Start {
    /// The source of all that is random in the member.
    pub seed: u64,
    /// How to act until the cluster has a version, in place of the oldest that the files fit.
    pub assumed_version: Option<EtcdVersion>,
    /// Drop every other member, and every entry not known to be committed. These URLs are used if
    /// this member is not in the cluster either.
    pub force_alone: Option<Vec<String>>,
    /// Defragment first if the db has at least this much free.
    pub defragment_free_bytes: Option<u64>,
}

impl Plan {
    /// Repairs what the plan found, and applies every entry that is known to be committed.
    pub fn execute(self, settings: &Settings, start: &Start) -> Result<Stages, Halt> {
        let Plan { findings, dir, scan, committer } = self;
        let Findings { identity, db, mut cluster, snapshot, log, .. } = findings;
        let (snaps, mut hard_state, mut seeds) =
            (dir.snaps(), scan.hard_state(), fastrand::Rng::with_seed(start.seed));
        cluster.assumed = start.assumed_version.unwrap_or(cluster.assumed);

        let mut wal = scan.resume(log, settings.wal_options())?;
        dir.disk().create_dir_all(snaps.path())?;
        snaps.remove_leftovers()?;
        // A killed process may have renamed files that a power cut would still undo.
        dir.disk().sync_dir(snaps.path())?;
        let mut committer = match (db, committer) {
            (DbSource::InPlace, Some(committer)) => committer,
            (DbSource::Received(_), _old_and_still_locked) => {
                snaps.install_db(snapshot.index())?;
                Committer::open(dir.disk().clone(), &snaps.db_path())?
            }
            _ => Committer::create(dir.disk().clone(), &snaps.db_path())?,
        };
        let tables = &committer.committed().tables;
        if start
            .defragment_free_bytes
            .is_some_and(|threshold| tables.size_bytes() - tables.in_use_bytes() >= threshold)
        {
            committer.defragment()??;
        }

        let (base, tokens) = (committer.committed().clone(), SimpleTokens::new(settings.token_ttl));
        let term = wal.log().term(base.applied.index).unwrap_or_default();
        let mut machine = Machine::load(base, cluster, term, tokens.clone(), settings, seeds.u64(..))?;
        replay(wal.log(), hard_state.commit(), &mut machine, &mut committer)?;
        if let Some(peer_urls) = &start.force_alone {
            let changes = changes_to_be_alone(&machine.cluster, identity.member, peer_urls);
            log_as_committed(&mut wal, &mut hard_state, machine.index, &changes, machine.cluster.rules())?;
            replay(wal.log(), hard_state.commit(), &mut machine, &mut committer)?;
        }
        // Tokens in the replayed entries would get a fresh life, however long ago they expired.
        tokens.revoke(|_| true);

        let (log, applied, mut unapplied) = (wal.log(), machine.index, Vec::new());
        for_each_chunk(log, applied + 1..log.last_index() + 1, |mut entries| {
            unapplied.append(&mut entries);
            Ok(())
        })?;
        let restart = Restart {
            hard_state,
            conf_state: machine.cluster.roster.conf_state(),
            terms: term_starts(log, applied),
            applied,
            unapplied,
        };
        let board = Arc::new(Board::new(identity, machine.state(), tokens));
        Ok(Stages {
            raft: Consensus::new(restart, Arc::clone(&board), settings, seeds.u64(..))?,
            journal: Journal::new(wal, snaps, settings),
            apply: Applier::new(machine, Arc::clone(&board), settings, snapshot.index(), seeds.u64(..)),
            storage: Storage::new(committer, dir, settings),
            board,
        })
    }
}

/// Applies and commits the entries up to `last`, straight from the WAL.
fn replay(log: &Log, last: u64, machine: &mut Machine, committer: &mut Committer) -> Result<(), Halt> {
    let mut apply = |entries: Vec<raftpb::Entry>, machine: &mut Machine| {
        entries
            .iter()
            .try_for_each(|entry| machine.apply(entry, Audience(None), Duration::ZERO).map(drop))?;
        replay::commit(machine, committer)
    };
    match machine.index + 1..last + 1 {
        // Loading alone may have left repairs to commit.
        missing if missing.is_empty() => apply(Vec::new(), machine),
        missing => for_each_chunk(log, missing, |entries| apply(entries, machine)),
    }
}

fn changes_to_be_alone(cluster: &Cluster, id: MemberId, peer_urls: &[String]) -> Vec<MemberChange> {
    let become_voter = match cluster.member(id) {
        None => Some(MemberChange::Add(Member { id, peer_urls: peer_urls.to_vec(), ..Member::default() })),
        Some(member) => member.is_learner.then_some(MemberChange::Promote(id)),
    };
    let others = cluster.roster.members.keys().filter(|other| **other != id);
    become_voter.into_iter().chain(others.map(|other| MemberChange::Remove(*other))).collect()
}

/// Replaces whatever follows `after`. An empty entry leads, so that this happens even with no changes.
fn log_as_committed(
    wal: &mut Wal,
    hard_state: &mut raftpb::HardState,
    after: u64,
    changes: &[MemberChange],
    rules: EtcdVersion,
) -> Result<(), Halt> {
    let (dialect, term) = (rules.dialect(), hard_state.term());
    let mut entries = vec![dialect.entry(EntryType::EntryNormal, term, after + 1, Default::default())];
    for (change, index) in changes.iter().zip(after + 2..) {
        entries.push(dialect.entry(
            EntryType::EntryConfChange,
            term,
            index,
            change.to_conf_change(0, dialect).encode_to_vec().into(),
        ));
    }
    hard_state.commit = Some(after + entries.len() as u64);
    wal.append(&entries, Some(hard_state))?;
    Ok(wal.sync()?)
}

fn term_starts(log: &Log, last: u64) -> Vec<(u64, u64)> {
    let mut starts: Vec<(u64, u64)> = Vec::new();
    for (index, term) in (log.first_index() - 1..=last).filter_map(|index| Some((index, log.term(index)?))) {
        if starts.last().is_none_or(|&(_, before)| before != term) {
            starts.push((index, term));
        }
    }
    starts
}
