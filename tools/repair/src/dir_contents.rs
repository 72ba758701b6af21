//! What could be read of a data dir, and what follows from it about the member. Checks and repairs both draw
//! their conclusions from this.

use std::ops::Range;
use std::path::PathBuf;

use retcd_bolt::{DamagedDb, ReadTx};
use retcd_core::{Cluster, ClusterEntries, DataDir, FatalError, Identity, StageSettings};
use retcd_formats::raftpb::{ConfState, Entry};
use retcd_formats::v2store::V2UserData;
use retcd_formats::{ClusterId, EtcdVersion, LogIndex, MemberId, Membership, Term};
use retcd_snap::SnapName;
use retcd_wal::{DamageKind, DamagedLog, WalOptions};

use crate::base::{Base, CheckedBase};
use crate::damaged_pages::DamagedPage;
use crate::roots::DbRoot;
use crate::{BaseOrigin, Finding, Result};

/// The readable contents of a data dir.
pub struct DirContents {
    pub(crate) dir: DataDir,
    pub log: DamagedLog,
    pub(crate) log_summary: LogSummary,
    /// The `.snap` files, newest first. A damaged one is given as its finding.
    pub(crate) snaps: Vec<(SnapName, Result<SnapFile, Finding>)>,
    /// The db file, or `None` if it is missing or empty.
    pub(crate) db: Option<DbFile>,
    pub(crate) backup: Option<Base>,
}

/// What one pass over the readable entries found.
#[derive(Default)]
pub(crate) struct LogSummary {
    pub cluster_entries: ClusterEntries,
    /// The index of the last v2 request, or 0.
    pub last_v2: LogIndex,
    /// The index of the last v2 request other than the two kinds that concern the cluster, or 0. The health
    /// check of etcd 3.4 makes such requests.
    pub last_v2_of_client: LogIndex,
    /// Whether any entry has a password in clear. etcd 3.4 logs those, and each member hashes them with its
    /// own salt.
    pub has_clear_passwords: bool,
    /// The error for the first entry that is intact, yet cannot be applied.
    pub first_unknown: Option<FatalError>,
}

pub(crate) struct SnapFile {
    pub membership: Membership,
    pub v2_data: V2UserData,
    pub conf_state: Option<ConfState>,
}

pub(crate) struct DbFile {
    /// The file as raw pages, which can be read without a sound meta page.
    pub damaged_db: DamagedDb,
    /// The last commit with its page checksums, if the dir has ones that know it.
    pub verified: Option<ReadTx>,
    /// The last commit, checked by itself and not yet against the log.
    pub last_commit: CheckedBase,
    /// The last commit as etcd finds it, without the checksums. It is `None` if that is damaged too.
    pub seen_by_etcd: Option<Base>,
    /// The pages of the last commit that fail their checksums.
    pub damaged_pages: Vec<DamagedPage>,
    /// The trees that may serve as a base. Empty if the last commit and both meta pages are sound.
    pub roots: Vec<DbRoot>,
}

impl DbFile {
    /// A transaction for reading pages by their ids. It has the checksums, if there are any.
    pub fn pages(&self) -> Result<ReadTx> {
        match &self.verified {
            Some(tx) => Ok(tx.clone()),
            None => Ok(self.damaged_db.rooted_at(0)?),
        }
    }
}

impl DirContents {
    /// The ids of the member and its cluster, or `None` if the log does not have them.
    pub fn identity(&self) -> Option<Identity> {
        let metadata = self.log.state.metadata?;
        Some(Identity { cluster: ClusterId(metadata.cluster_id()), member: MemberId(metadata.node_id()) })
    }

    /// The highest term that any file knows of.
    pub fn term(&self) -> Term {
        let state = &self.log.state;
        let stored = self.sound_db().and_then(|base| base.db.applied.term);
        let of_entries = state.terms().into_iter().map(|(term, _)| term);
        let of_snaps = self.sound_snaps().map(|(name, _)| name.term);
        of_entries.chain(of_snaps).chain(stored).fold(state.hard_state.raft_term(), Term::max)
    }

    /// Whether there is a db file with anything in it, sound or not.
    pub fn has_db(&self) -> bool {
        self.db.is_some()
    }

    /// The last entry in the db, if that is sound.
    pub fn applied(&self) -> Option<LogIndex> {
        self.sound_db().map(Base::applied)
    }

    /// The highest index that any file knows to be committed.
    pub fn committed(&self) -> LogIndex {
        let roots = self.db.iter().flat_map(|db| &db.roots).map(|root| root.applied);
        // A `.snap` that still has its db beside it came from the leader, and may never have been installed.
        let is_own = |index: &LogIndex| matches!(self.dir.snaps().received_db(*index), Ok(None));
        let snaps = self.sound_snaps().map(|(name, _)| name.index).filter(is_own);
        let known = roots.chain(snaps).chain(self.applied());
        known.fold(self.log.state.hard_state.commit_index(), LogIndex::max)
    }

    /// The highest index that this member is known to have had.
    pub fn highest_known_index(&self) -> LogIndex {
        self.committed().max(self.log.state.last_index())
    }

    /// Whether the member may have had entries beyond [`DirContents::highest_known_index`].
    pub fn lacks_end_of_log(&self) -> bool {
        let state = &self.log.state;
        let Some(last) = self.log.segments.last() else { return true };
        let is_torn = self.log.damages.iter().any(|damage| damage.kind == DamageKind::Torn);
        let full_bytes = WalOptions::default().segment_bytes;
        // A full segment is followed by another at once, and a crash does not shorten a preallocated one.
        let looks_cut = last.used_bytes >= full_bytes || (is_torn && last.file_bytes < full_bytes);
        // If the log had been cut, a db from after the last snapshot would be ahead of it.
        let roots = self.db.iter().flat_map(|db| &db.roots).map(|root| root.applied);
        let db_would_tell =
            roots.chain(self.applied()).any(|applied| applied >= self.snapshot_index().max(LogIndex::FIRST));
        state.may_lack_last_entry() || self.committed() > state.last_index() || looks_cut && !db_would_tell
    }

    /// Whether the files surely still hold every vote and entry that the member has promised to others.
    pub(crate) fn remembers_promises(&self) -> bool {
        !self.log.state.may_lack_hard_state() && !self.lacks_end_of_log() && self.identity().is_some()
    }

    pub(crate) fn has_at_most_torn_tail(&self) -> bool {
        self.log.damages.iter().all(|damage| damage.kind == DamageKind::Torn) && self.remembers_promises()
    }

    /// The index of the newest snapshot that the log confirms, or 0.
    pub(crate) fn snapshot_index(&self) -> LogIndex {
        self.log.state.newest_snapshot().map_or(LogIndex::ZERO, |record| record.log_index())
    }

    pub(crate) fn sound_db(&self) -> Option<&Base> {
        self.db.as_ref()?.last_commit.as_ref().ok()
    }

    pub(crate) fn sound_snaps(&self) -> impl Iterator<Item = (SnapName, &SnapFile)> {
        self.snaps.iter().filter_map(|(name, file)| Some((*name, file.as_ref().ok()?)))
    }

    /// The db that came with the newest snapshot, if that is still to be installed.
    pub(crate) fn received_db(&self) -> Result<Option<Base>> {
        let Some(path) = self.dir.snaps().received_db(self.snapshot_index())? else { return Ok(None) };
        Ok(Base::open(BaseOrigin::Received(PathBuf::clone(&path)), self.dir.disk(), &path)?.ok())
    }

    pub(crate) fn for_each_entry(
        &self,
        range: Range<LogIndex>,
        mut visit: impl FnMut(&Entry) -> Result<()>,
    ) -> Result<()> {
        self.log.for_each_entry(range, |entry| visit(&entry))
    }

    /// The settings for replaying this log. `--max-learners` is stored nowhere, but was at least the number
    /// of learners that the snapshots and the db show.
    pub(crate) fn settings(&self) -> StageSettings {
        let states = self.log.state.snapshots.iter().filter_map(|record| record.conf_state.as_ref());
        let stored =
            self.sound_db().and_then(|base| Cluster::load(&base.db.reader, EtcdVersion::OLDEST).ok());
        let stored = stored.map(|cluster| cluster.membership.conf_state().learners.len());
        let learners_max = states.map(|state| state.learners.len()).chain(stored).fold(1, usize::max);
        StageSettings { learners_max, ..StageSettings::default() }
    }
}

/// Adapts settings for a replay whose result is never stored. etcd 3.4 logs passwords, which apply must hash,
/// and then the cheapest hash will do.
pub fn for_reading(settings: StageSettings) -> StageSettings {
    StageSettings { bcrypt_cost: 4, ..settings }
}
