//! Reads all that can be read from a data dir, however damaged it is: the log, the `.snap` files, the db, and
//! a backup if one is given.
//!
//! It takes no lock and writes nothing. Checks and repairs both draw their conclusions from the result.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use retcd_bolt::DamagedDb;
use retcd_core::{
    BeforeTornTail, Cluster, ClusterEntries, DataDir, FatalError, Identity, Replay, StageSettings,
};
use retcd_disk::{Disk, SimDisk, Stat};
use retcd_formats::raftpb::{ConfState, Entry, Snapshot};
use retcd_formats::v2store::{self, V2UserData};
use retcd_formats::{ClusterId, EtcdVersion, LogIndex, MemberId, Membership, Payload, Term};
use retcd_snap::{SnapName, verify_backup};
use retcd_wal::{DamageKind, DamagedLog, TornTail, WalOptions};

use crate::base::{Base, CheckedBase};
use crate::entries::has_clear_password;
use crate::roots::{DbRoot, drop_implausible, roots};
use crate::verify::LoggedPuts;
use crate::{BaseOrigin, Error, Finding, Result, membership};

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
    /// The last commit, checked by itself and not yet against the log.
    pub last_commit: CheckedBase,
    /// The trees that may serve as a base. Empty if the last commit and both meta pages are sound.
    pub roots: Vec<DbRoot>,
}

impl DirContents {
    /// Reads the dir, without taking a lock. `backup` must be of the same cluster.
    pub fn gather(dir: &DataDir, backup: Option<&Path>) -> Result<DirContents> {
        let disk = dir.disk();
        let path = dir.snaps().db_path();
        // Beside a running member, a db that is opened first is never ahead of the log.
        let has_db = disk.stat(&path)?.is_some_and(|found| found != Stat::File { size: 0 });
        let db = if has_db { Some(DbFile::read(dir, &path)?) } else { None };
        let mut snaps = Vec::new();
        for name in dir.snaps().list()? {
            snaps.push((name, SnapFile::read(dir, name)?));
        }
        let log = DamagedLog::read(disk.clone(), dir.wal())?;
        let log_summary = LogSummary::of(&log)?;
        let mut dir_contents = DirContents { dir: dir.clone(), log, log_summary, snaps, db, backup: None };
        if dir_contents.has_synced_tear() {
            dir_contents.log = dir_contents.log.read_past_tear()?;
            dir_contents.log_summary = LogSummary::of(&dir_contents.log)?;
        }
        if let Some(db) = &mut dir_contents.db {
            drop_implausible(&mut db.roots, dir_contents.log.state.last_index());
        }
        if let Some(path) = backup {
            dir_contents.backup = Some(dir_contents.open_backup(&**disk, path)?);
        }
        Ok(dir_contents)
    }

    /// Reads a member of which only a backup, or a db, is left.
    pub fn of_backup(disk: Arc<dyn Disk>, path: &Path) -> Result<DirContents> {
        let nowhere = DataDir::new(Arc::new(SimDisk::new()), "/".as_ref(), None);
        let mut dir_contents = DirContents::gather(&nowhere, None)?;
        dir_contents.backup = Some(dir_contents.open_backup(&*disk, path)?);
        Ok(dir_contents)
    }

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
        Ok(Base::open(BaseOrigin::Received(PathBuf::clone(&path)), &**self.dir.disk(), &path)?.ok())
    }

    pub(crate) fn for_each_entry(
        &self,
        range: Range<LogIndex>,
        mut visit: impl FnMut(&Entry) -> Result<()>,
    ) -> Result<()> {
        self.log.for_each_entry(range, |entry| visit(&entry))
    }

    /// A base with the entries through `last` applied in memory, only to be read.
    pub(crate) fn replay(&self, base: &Base, last: LogIndex) -> Result<Replay> {
        let settings = for_reading(self.settings());
        let mut replay = Replay::new(base.db.clone(), membership::as_of(self, &base.db)?, &settings)?;
        self.for_each_entry(base.applied() + 1..last + 1, |entry| Ok(replay.apply(entry)?))?;
        Ok(replay)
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

    /// Whether the log's torn tail is a hole in what had been synced. If the dir's other files are sound, a
    /// start comes to the same answer.
    fn has_synced_tear(&self) -> bool {
        let Some(tail) = &self.log.torn_tail else { return false };
        let last_index = self.log.state.last_index();
        let term = self.log.state.hard_state.raft_term();
        if tail.later_entries == 0 && tail.later_term == Term::ZERO {
            return false;
        }
        if self.applied().is_some_and(|applied| applied > last_index) {
            return true;
        }
        // Without a db there is no telling how far the member had got, so no later commit or term is dropped.
        self.has_proof_of_sync(tail).unwrap_or(tail.later_commit > last_index || tail.later_term > term)
    }

    /// Applies the server's own test to a torn tail. Returns `None` if the files do not give the member's id
    /// and its cluster, which that test needs.
    fn has_proof_of_sync(&self, tail: &TornTail) -> Option<bool> {
        let base = self.sound_db()?;
        let last_index = self.log.state.last_index();
        let applied_cluster = membership::as_of(self, &base.db).ok()?;
        let final_cluster =
            membership::later(self, applied_cluster.clone(), base.applied(), last_index).ok()?;
        let before = BeforeTornTail {
            member: self.identity()?.member,
            last_index,
            term: self.log.state.hard_state.raft_term(),
            applied_cluster: &applied_cluster,
            final_cluster: &final_cluster,
        };
        Some(before.proof_of_sync(tail).is_some())
    }

    /// Opens a backup, and checks that it is of this member's history. A db names no cluster, and a restore
    /// keeps the ids but counts entries and terms afresh. So the backup's members, the term of its last entry
    /// and its last rows must all fit.
    fn open_backup(&self, disk: &dyn Disk, path: &Path) -> Result<Base> {
        let refuse = |why: &str| Error::Impossible(format!("{} cannot be used: {why}", path.display()));
        verify_backup(disk, path)?;
        let base = Base::open(BaseOrigin::Backup(path.to_owned()), disk, path)?
            .map_err(|flaws| refuse(&format!("{}; give another backup", flaws[0].what)))?;
        let theirs = membership::stored(&base.db)?;
        let ours = self
            .sound_snaps()
            .flat_map(|(_, file)| file.membership.members.keys().chain(&file.membership.removed));
        let ours = Vec::from_iter(ours.copied().chain(self.identity().map(|identity| identity.member)));
        let terms = base.db.applied.term.zip(self.log.state.term(base.applied()));
        let has_other_members = !ours.is_empty() && !ours.iter().any(|id| theirs.members.contains_key(id));
        let has_other_term = terms.is_some_and(|(stored, logged)| stored != logged);
        if has_other_members
            || has_other_term
            || LoggedPuts::around(self, &base.db)?.examine(self, &base.offline_store()?)?.is_foreign
        {
            return Err(refuse(
                "it is of another cluster, or from before a restore; `snapshot restore` takes it",
            ));
        }
        if self.remembers_promises() && base.applied() > self.highest_known_index() {
            return Err(refuse("it is newer than all in this dir; `snapshot restore` takes it"));
        }
        Ok(base)
    }
}

impl LogSummary {
    fn of(log: &DamagedLog) -> Result<LogSummary> {
        let mut found = LogSummary::default();
        log.for_each_entry(LogIndex::ZERO..LogIndex::MAX, |entry| {
            let payload = Payload::decode(&entry);
            found.has_clear_passwords |= payload.as_ref().is_ok_and(has_clear_password);
            if let Ok(Payload::V2(request)) = &payload {
                found.last_v2 = entry.log_index();
                if let Ok(None) = request.to_admin() {
                    found.last_v2_of_client = entry.log_index();
                }
            }
            if let Err(unknown) = found.cluster_entries.add(&entry) {
                found.first_unknown.get_or_insert(unknown);
            }
            Ok::<(), Error>(())
        })?;
        Ok(found)
    }
}

impl SnapFile {
    fn read(dir: &DataDir, name: SnapName) -> Result<Result<SnapFile, Finding>> {
        let path = dir.snaps().snap_path(name);
        SnapFile::of(dir.snaps().load(name), &path)
    }

    /// Parses a `.snap` file that has been read. The inner error is damage, and the outer one is an error of
    /// the disk.
    pub fn of(read: retcd_snap::Result<Snapshot>, path: &Path) -> Result<Result<SnapFile, Finding>> {
        let parsed = match read {
            Ok(snapshot) => match v2store::parse(snapshot.data()) {
                Ok((membership, v2_data)) => {
                    let conf_state = snapshot.metadata.and_then(|metadata| metadata.conf_state);
                    return Ok(Ok(SnapFile { membership, v2_data, conf_state }));
                }
                Err(cause) => Finding::damage("", path, cause, "etcd will not start on it"),
            },
            Err(error) => Finding::of_error(path, error)?,
        };
        Ok(Err(Finding { code: "snap-corrupt", ..parsed }))
    }
}

impl DbFile {
    fn read(dir: &DataDir, path: &Path) -> Result<DbFile> {
        let disk = &**dir.disk();
        let last_commit = Base::open(BaseOrigin::Db, disk, path)?;
        let damaged_db = DamagedDb::open(disk, path)?;
        let is_whole = last_commit.is_ok() && damaged_db.commits().iter().all(Result::is_ok);
        let roots = if is_whole { Vec::new() } else { roots(&damaged_db, path)? };
        Ok(DbFile { damaged_db, last_commit, roots })
    }
}

/// Adapts settings for a replay whose result is never stored. etcd 3.4 logs passwords, which apply must hash,
/// and then the cheapest hash will do.
pub fn for_reading(settings: StageSettings) -> StageSettings {
    StageSettings { bcrypt_cost: 4, ..settings }
}
