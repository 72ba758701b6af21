//! Reads all that can be read from a data dir, however damaged it is: the log, the `.snap` files, the db, and
//! a backup if one is given. It takes no lock and writes nothing.

use std::path::Path;
use std::sync::Arc;

use retcd_bolt::{DamagedDb, Db, Options};
use retcd_core::{BeforeTornTail, DataDir};
use retcd_disk::{Disk, SimDisk, Stat};
use retcd_formats::raftpb::Snapshot;
use retcd_formats::{LogIndex, Payload, Term, v2store};
use retcd_snap::{SnapName, verify_backup};
use retcd_wal::{DamagedLog, TornTail};

use crate::base::Base;
use crate::checksums::open_db;
use crate::damaged_pages::{DamagedPage, name_keys_from_log};
use crate::dir_contents::{DbFile, LogSummary, SnapFile};
use crate::entries::has_clear_password;
use crate::roots::{drop_implausible, roots};
use crate::verify::LoggedPuts;
use crate::{BaseOrigin, DirContents, Error, Finding, Result, membership};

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
            if let Some(tx) = &db.verified {
                name_keys_from_log(&mut db.damaged_pages, tx, &path, &dir_contents.log)?;
            }
        }
        if let Some(path) = backup {
            dir_contents.backup = Some(dir_contents.open_backup(disk, path)?);
        }
        Ok(dir_contents)
    }

    /// Reads a member of which only a backup, or a db, is left.
    pub fn of_backup(disk: Arc<dyn Disk>, path: &Path) -> Result<DirContents> {
        let nowhere = DataDir::new(Arc::new(SimDisk::new()), "/".as_ref(), None);
        let mut dir_contents = DirContents::gather(&nowhere, None)?;
        dir_contents.backup = Some(dir_contents.open_backup(&disk, path)?);
        Ok(dir_contents)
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
    fn open_backup(&self, disk: &Arc<dyn Disk>, path: &Path) -> Result<Base> {
        let refuse = |why: &str| Error::Impossible(format!("{} cannot be used: {why}", path.display()));
        verify_backup(&**disk, path)?;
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
        let disk = dir.disk();
        let opened = open_db(disk, path);
        let verified = opened.as_ref().ok().filter(|tx| tx.checksums().is_some()).cloned();
        let last_commit = Base::of_opened(BaseOrigin::Db, opened, path)?;
        let mut seen_by_etcd = last_commit.as_ref().ok().cloned();
        let mut damaged_pages = Vec::new();
        if let Some(tx) = &verified {
            damaged_pages = DamagedPage::found_in(&**disk, path, tx)?;
            let unverified = Db::open_on(&**disk, path, Options::default().read_only(true).lock(false));
            let unverified = unverified.map(|db| db.read());
            // The checksum file may know a commit whose meta page is lost. etcd then finds the one before it.
            let is_behind = unverified.as_ref().is_ok_and(|other| other.id() < tx.id());
            if last_commit.is_err() || is_behind {
                seen_by_etcd = Base::of_opened(BaseOrigin::Db, unverified, path)?.ok();
            }
        }
        let damaged_db = DamagedDb::open(&**disk, path)?;
        let is_whole = last_commit.is_ok() && damaged_db.commits().iter().all(Result::is_ok);
        let mut file =
            DbFile { damaged_db, verified, last_commit, seen_by_etcd, damaged_pages, roots: Vec::new() };
        if !is_whole {
            file.roots = roots(&file.damaged_db, &file.pages()?, path)?;
        }
        Ok(file)
    }
}
